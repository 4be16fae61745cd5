//! One partition's batches, from their first record to their outcome.
//!
//! A batch is stamped when it is first sent, and is sent again unchanged until the broker has
//! answered for it, so the broker can drop duplicates. Any answer but success pauses the partition.
//! When nothing is in flight any more, [`Partition::handle_tick`] decides how to go on:
//!
//! | The unsettled batches | What happens |
//! |---|---|
//! | One has an unknown outcome | It and those after it are sent again, unchanged |
//! | All are out of sequence | None is stored: they are stamped anew, under a higher epoch |

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::record::{NewRecord, Outcome, SharedOutcome};
use crate::client::Error;
use crate::record::{BatchBuilder, BatchHeader, ProducerStamp, ValidBatch};
use crate::wire::ErrorCode;

/// How many of a producer's batches the broker remembers for each partition.
const WINDOW_BATCHES_MAX: usize = 5;

/// The totals over all partitions.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// The size of every batch that is not settled.
    pub(super) buffered_bytes: usize,
    /// The first failure since the last flush.
    pub(super) failure: Option<Error>,
}

/// The callers' side of a batch.
#[derive(Debug)]
struct Promise {
    sender: Option<oneshot::Sender<Outcome>>,
    outcome: SharedOutcome,
    deadline: Duration,
}

impl Promise {
    fn new(deadline: Duration) -> Self {
        let (sender, receiver) = oneshot::channel();
        Self { sender: Some(sender), outcome: receiver.shared(), deadline }
    }

    fn settle(&mut self, outcome: Outcome, batch_bytes: usize, ledger: &mut Ledger) {
        let Some(sender) = self.sender.take() else { return };
        ledger.buffered_bytes -= batch_bytes;
        if let Err(error) = &outcome {
            ledger.failure.get_or_insert_with(|| error.clone());
        }
        sender.send(outcome).expect("the promise holds a receiver");
    }
}

/// A batch that has not been sent. It has at least one record.
#[derive(Debug)]
struct Gathering {
    builder: BatchBuilder,
    promise: Promise,
}

#[derive(Debug)]
struct Stamped {
    batch: ValidBatch,
    promise: Promise,
    stage: Stage,
    /// Some copy of it was sent and got no clear answer, so it may be stored, now or later.
    in_doubt: bool,
}

#[derive(Debug)]
enum Stage {
    Due,
    InFlight,
    OutOfSequence,
    Stored,
    Failed(Error),
}

impl Stamped {
    fn is_settled(&self) -> bool {
        matches!(self.stage, Stage::Stored | Stage::Failed(_))
    }

    fn is_due(&self) -> bool {
        matches!(self.stage, Stage::Due)
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.stage, Stage::InFlight)
    }

    fn fail(&mut self, cause: Error, ledger: &mut Ledger) {
        let error =
            if self.in_doubt { Error::Unconfirmed(cause.clone().into()) } else { cause.clone() };
        self.promise.settle(Err(error), self.batch.bytes().len(), ledger);
        self.stage = Stage::Failed(cause);
    }
}

#[derive(Debug)]
pub(super) struct Partition {
    /// Only the last takes more records.
    gathering: VecDeque<Gathering>,
    /// In sequence order. A settled batch keeps its place until it is the first, or else the broker
    /// could forget an earlier one that is still to be sent again.
    window: VecDeque<Stamped>,
    next_stamp: ProducerStamp,
    paused: bool,
    /// Why the batch before the window was given up, if it may yet be stored.
    abandoned: Option<Error>,
    /// The last retriable failure since the last success, to explain a timeout.
    setback: Option<Error>,
    /// Whether the pipeline has the partition in its line for the next request.
    pub(super) in_line: bool,
}

impl Partition {
    pub(super) fn new(producer_id: i64) -> Self {
        Self {
            gathering: VecDeque::new(),
            window: VecDeque::new(),
            next_stamp: ProducerStamp { id: producer_id, epoch: 0, sequence: 0 },
            paused: false,
            abandoned: None,
            setback: None,
            in_line: false,
        }
    }

    /// Whether there is an open batch that stays within `batch_bytes_max` with `record_bytes` more.
    pub(super) fn has_room(&self, record_bytes: usize, batch_bytes_max: usize) -> bool {
        let open = self.gathering.back();
        open.is_some_and(|open| open.builder.batch_bytes() + record_bytes <= batch_bytes_max)
    }

    /// Starts a batch for [`Self::push`], which must follow.
    pub(super) fn open(&mut self, record_bytes: usize, deadline: Duration, ledger: &mut Ledger) {
        // After a full batch, expect another.
        let previous_bytes = self.gathering.back().map_or(0, |full| full.builder.batch_bytes());
        let builder = BatchBuilder::with_capacity(record_bytes + previous_bytes);
        ledger.buffered_bytes += BatchHeader::BYTES;
        self.gathering.push_back(Gathering { builder, promise: Promise::new(deadline) });
    }

    /// Adds a record to the open batch. Returns the batch's outcome and the record's place in it.
    pub(super) fn push(
        &mut self,
        record: &NewRecord<'_>,
        timestamp_ms: i64,
        ledger: &mut Ledger,
    ) -> (SharedOutcome, u32) {
        let Gathering { builder, promise } = self.gathering.back_mut().expect("a batch is open");
        let (index, bytes_before) = (builder.record_count(), builder.batch_bytes());
        builder.push(timestamp_ms, record.key, record.value, record.headers);
        ledger.buffered_bytes += builder.batch_bytes() - bytes_before;
        (promise.outcome.clone(), index)
    }

    /// The size of the batch that [`Self::poll_batch`] would return.
    pub(super) fn sendable_bytes(&self) -> Option<usize> {
        if self.paused {
            return None;
        }
        match self.window.iter().find(|stamped| stamped.is_due()) {
            Some(due) => Some(due.batch.bytes().len()),
            None if self.window.len() == WINDOW_BATCHES_MAX => None,
            None => Some(self.gathering.front()?.builder.batch_bytes()),
        }
    }

    /// The next batch to send, and its deadline. Each needs one [`Self::handle_answer`], in order.
    pub(super) fn poll_batch(&mut self) -> Option<(Bytes, Duration)> {
        self.sendable_bytes()?;
        let due = self.window.iter().position(Stamped::is_due);
        let index = due.unwrap_or(self.window.len());
        if due.is_none() {
            let Gathering { builder, promise } = self.gathering.pop_front()?;
            let stamp = self.take_stamp(builder.record_count());
            let batch = builder.finish(Some(stamp)).expect("a batch opens with a record");
            self.window.push_back(Stamped { batch, promise, stage: Stage::Due, in_doubt: false });
        }
        let stamped = &mut self.window[index];
        stamped.stage = Stage::InFlight;
        Some((stamped.batch.bytes().clone(), stamped.promise.deadline))
    }

    fn take_stamp(&mut self, record_count: u32) -> ProducerStamp {
        let stamp = self.next_stamp;
        self.next_stamp = stamp.advanced(record_count);
        stamp
    }

    /// Takes the broker's answer for the oldest batch in flight.
    pub(super) fn handle_answer(&mut self, answer: Outcome, ledger: &mut Ledger) {
        let Some(stamped) = self.window.iter_mut().find(|stamped| stamped.is_in_flight()) else {
            return;
        };
        self.paused |= answer.is_err();
        match answer {
            Ok(offset) => {
                stamped.promise.settle(Ok(offset), stamped.batch.bytes().len(), ledger);
                stamped.stage = Stage::Stored;
                self.setback = None;
                // An earlier batch was out of sequence, but a copy of it must have arrived since.
                for earlier in &mut self.window {
                    if matches!(earlier.stage, Stage::OutOfSequence) {
                        (earlier.stage, self.paused) = (Stage::Due, true);
                    }
                }
            }
            Err(error) if error.code() == Some(ErrorCode::OUT_OF_SEQUENCE) => {
                stamped.stage = Stage::OutOfSequence;
                self.setback.get_or_insert(error);
            }
            Err(error) if error.is_retriable() => return self.handle_lost_answer(error),
            Err(error) => {
                // A broker that fails in the middle of a write cannot tell what it left.
                stamped.in_doubt |= error.code() == Some(ErrorCode::UNKNOWN);
                stamped.fail(error, ledger);
            }
        }
        self.slide_window();
    }

    /// Takes the news that the oldest batch in flight will get no answer.
    pub(super) fn handle_lost_answer(&mut self, cause: Error) {
        if let Some(stamped) = self.window.iter_mut().find(|stamped| stamped.is_in_flight()) {
            (stamped.stage, stamped.in_doubt) = (Stage::Due, true);
            (self.paused, self.setback) = (true, Some(cause));
        }
    }

    fn slide_window(&mut self) {
        while let Some(settled) = self.window.pop_front_if(|stamped| stamped.is_settled()) {
            match settled.stage {
                Stage::Failed(cause) if settled.in_doubt => self.abandoned = Some(cause),
                Stage::Stored => self.abandoned = None,
                _ => {}
            }
        }
    }

    /// Fails what is overdue and not in flight, and ends a pause if it can. `outage` is why there
    /// is no connection.
    pub(super) fn handle_tick(
        &mut self,
        now: Duration,
        outage: Option<&Error>,
        ledger: &mut Ledger,
    ) {
        let timed_out = || Error::timed_out(outage.or(self.setback.as_ref()).cloned());
        for stamped in &mut self.window {
            if stamped.promise.deadline <= now && !stamped.is_settled() && !stamped.is_in_flight() {
                stamped.fail(timed_out(), ledger);
            }
        }
        while let Some(mut late) = self.gathering.pop_front_if(|g| g.promise.deadline <= now) {
            late.promise.settle(Err(timed_out()), late.builder.batch_bytes(), ledger);
        }
        self.slide_window();
        if self.paused && !self.window.iter().any(Stamped::is_in_flight) {
            self.resume(ledger);
        }
    }

    fn resume(&mut self, ledger: &mut Ledger) {
        self.paused = false;
        let first_due = self.window.iter().position(Stamped::is_due);
        if first_due.is_none() {
            self.restamp(ledger);
        }
        // What is out of sequence before the first due batch would only be refused again.
        let resent = self.window.iter_mut().skip(first_due.unwrap_or(0));
        for stamped in resent.filter(|stamped| !stamped.is_settled()) {
            stamped.stage = Stage::Due;
        }
    }

    fn restamp(&mut self, ledger: &mut Ledger) {
        let ProducerStamp { id, epoch, .. } = self.next_stamp;
        self.next_stamp = match epoch.checked_add(1) {
            Some(epoch) => ProducerStamp { id, epoch, sequence: 0 },
            None => ProducerStamp { id: id.wrapping_add(1) & i64::MAX, epoch: 0, sequence: 0 },
        };
        let abandoned = self.abandoned.take();
        for mut stamped in std::mem::take(&mut self.window) {
            match &abandoned {
                _ if stamped.is_settled() => {}
                // A lost connection can still deliver the abandoned batch and then this one's old
                // copy, which a new stamp would duplicate.
                Some(cause) if stamped.in_doubt => stamped.fail(cause.clone(), ledger),
                _ => {
                    let stamp = self.take_stamp(stamped.batch.header().record_count());
                    let batch = stamped.batch.restamped(stamp);
                    self.window.push_back(Stamped { batch, ..stamped });
                }
            }
        }
    }

    /// The outcomes of the batches that the partition still holds.
    pub(super) fn outcomes(&self) -> impl Iterator<Item = SharedOutcome> {
        let stamped = self.window.iter().map(|stamped| &stamped.promise);
        let gathering = self.gathering.iter().map(|gathering| &gathering.promise);
        stamped.chain(gathering).map(|promise| promise.outcome.clone())
    }
}
