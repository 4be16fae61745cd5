//! Writing batches: from a request, to the shards, and back once they are durable.

use std::rc::Rc;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::error::Result;
use super::handle::{Answer, answer_channel};
use super::shard::{Message, Shard};
use super::{Broker, BrokerError, PartitionRef, Topic, Totals};
use crate::record::{Batch, ValidBatch};
use crate::runtime::{Quota, Reservation};
use crate::storage::Sequence;

/// A request holds its memory while its batches are checked, which must not take minutes.
const EXPANDED_BYTES_MAX: usize = 1 << 30;

/// The batches of one request, gathered so that each shard gets one message.
#[derive(Debug)]
pub struct Appends {
    accepted: Vec<Append>,
    /// One for each batch. Those of accepted batches are placeholders until their shard answers.
    outcomes: Vec<Result<i64>>,
    quota: Quota,
    expanded_bytes: usize,
}

impl Default for Appends {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

#[derive(Debug)]
struct Append {
    /// Its place among the request's outcomes.
    slot: usize,
    partition: PartitionRef,
    batch: ValidBatch,
}

type Outcomes = Vec<(usize, Result<i64>)>;

pub(super) struct ShardAppend {
    appends: Vec<Append>,
    reservation: Option<Reservation>,
    answer: oneshot::Sender<Outcomes>,
}

pub(super) struct Unacknowledged {
    sequence: Sequence,
    outcomes: Outcomes,
    totals: Totals,
    _reservation: Option<Reservation>,
    answer: oneshot::Sender<Outcomes>,
}

/// Appends that are under way. They go on if this is dropped.
#[derive(Debug)]
pub struct Appending {
    outcomes: Vec<Result<i64>>,
    answers: SmallVec<[Answer<Outcomes>; 2]>,
}

impl Appends {
    /// Room for `count` batches.
    pub fn with_capacity(count: usize) -> Self {
        Self {
            accepted: Vec::with_capacity(count),
            outcomes: Vec::with_capacity(count),
            quota: Quota::new(Batch::SCAN_BYTES_PER_YIELD),
            expanded_bytes: 0,
        }
    }

    /// Checks a batch that a client has built, and adds it as [`Self::push`] does. If it is unfit,
    /// that is its outcome.
    pub async fn admit(&mut self, topic: &Topic, partition: i32, batch: Bytes) -> Option<i64> {
        let checked = match topic.check_size(batch.len()) {
            Ok(()) if self.expanded_bytes > EXPANDED_BYTES_MAX => Err(BrokerError::TooMuchWork(
                "the batches of one request may expand to at most 1 GiB",
            )),
            Ok(()) => Batch::validate_paced(batch, &mut self.quota, &mut self.expanded_bytes)
                .await
                .map_err(Into::into),
            Err(error) => Err(error),
        };
        let batch = checked.map_err(|error| self.refuse(error)).ok()?;
        self.push(topic, partition, batch)
    }

    /// Adds a batch. If the topic cannot take it, that is its outcome. Returns the time that its
    /// records were given, if the topic replaces their own.
    pub fn push(&mut self, topic: &Topic, partition: i32, batch: ValidBatch) -> Option<i64> {
        let accepted = topic.partition(partition).and_then(|at| Ok((at, topic.accept(batch)?)));
        let (partition, batch) = accepted.map_err(|error| self.refuse(error)).ok()?;
        let append_time_ms = batch.header().append_time_ms();
        self.accepted.push(Append { slot: self.outcomes.len(), partition, batch });
        self.outcomes.push(Err(BrokerError::ShuttingDown));
        append_time_ms
    }

    /// Keeps the place of a batch that has failed already.
    pub fn refuse(&mut self, error: BrokerError) {
        self.outcomes.push(Err(error));
    }
}

impl Broker {
    /// Starts appending. The batches of a partition get offsets in the order of these calls. The
    /// request's `reservation` is kept until they are written, even if the caller is gone by then.
    pub fn append(&self, appends: Appends, reservation: Option<Reservation>) -> Appending {
        let parts = self.by_shard(appends.accepted, |append| append.partition);
        let send = |(shard, appends)| {
            let (answer, answered) = answer_channel();
            self.send(
                shard,
                Message::Append(ShardAppend { appends, reservation: reservation.clone(), answer }),
            );
            answered
        };
        Appending { outcomes: appends.outcomes, answers: parts.into_iter().map(send).collect() }
    }
}

impl Appending {
    /// The first offset of each batch, in the order they were added, once it is on the device.
    pub async fn durable(mut self) -> Vec<Result<i64>> {
        for answer in self.answers {
            for (slot, outcome) in answer.await.unwrap_or_default() {
                self.outcomes[slot] = outcome;
            }
        }
        self.outcomes
    }
}

impl Shard {
    pub(super) fn handle_append(&self, append: ShardAppend, now_ms: i64) {
        let ShardAppend { appends, reservation, answer } = append;
        let mut totals = Totals::default();
        let propose = |Append { slot, partition, batch }: &Append| {
            let proposed = self.propose(*partition, batch, now_ms);
            if proposed.as_ref().is_ok_and(|proposed| !proposed.is_duplicate) {
                totals.record_count += u64::from(batch.header().record_count());
                totals.size_bytes += batch.bytes().len() as u64;
            }
            (*slot, proposed.map(|proposed| proposed.base_offset))
        };
        let outcomes = appends.iter().map(propose).collect();
        // A duplicate waits too, since its original may be in the commit that is being written.
        let sequence = self.log.proposed();
        let mut waiting = self.unacknowledged.borrow_mut();
        if waiting.is_empty() {
            self.has_unacknowledged.notify_one();
        }
        waiting.push_back(Unacknowledged {
            sequence,
            outcomes,
            totals,
            _reservation: reservation,
            answer,
        });
    }

    /// Answers appends as their commits become durable.
    pub(super) async fn acknowledge(self: Rc<Self>) {
        loop {
            let Some(sequence) = self.unacknowledged.borrow().front().map(|next| next.sequence)
            else {
                self.has_unacknowledged.notified().await;
                continue;
            };
            let written = self.log.durable(sequence).await;
            let mut waiting = self.unacknowledged.borrow_mut();
            while let Some(mut done) = waiting.pop_front_if(|next| next.sequence == sequence) {
                match &written {
                    Ok(()) => self.totals.update(|totals| totals + done.totals),
                    Err(error) => {
                        let proposed =
                            done.outcomes.iter_mut().filter(|(_, outcome)| outcome.is_ok());
                        proposed.for_each(|(_, outcome)| *outcome = Err(error.clone().into()));
                    }
                }
                let _ = done.answer.send(done.outcomes);
            }
        }
    }
}
