//! The producer's state machine: records go in, requests come out. It does no I/O and has no clock.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::ProducerConfig;
use super::partition::{Ledger, Partition};
use super::record::{Delivery, NewRecord, Outcome, SharedOutcome};
use crate::client::Error;
use crate::client::link::TopicShape;
use crate::record::{BatchBuilder, BatchHeader, partition_for_key};
use crate::wire::{ErrorCode, Name, v2};

const REQUESTS_IN_FLIGHT_MAX: usize = 5;
/// Exceeded only by a request of one batch.
const REQUEST_BYTES_MAX: usize = 2 << 20;
const REQUEST_BATCHES_MAX: usize = 4096;

/// Why a record was not taken.
#[derive(Debug)]
pub(super) enum Rejection {
    /// Try again after [`Pipeline::handle_shape`].
    UnknownTopic,
    /// Try again when a batch has been settled.
    Full,
    /// The topic, as it was last described, cannot take the record.
    Unfit(Error),
}

#[derive(Debug)]
struct Topic {
    name: Name,
    /// `None` after a refusal that suggests that the topic has changed.
    shape: Option<TopicShape>,
    /// Never shrinks, since a topic that is created again may have fewer.
    partitions: Vec<Partition>,
    /// Where records without a key go, until the batch there is full or sent.
    sticky: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PartitionId {
    topic: usize,
    partition: usize,
}

#[derive(Debug)]
struct SentRequest {
    partitions: Vec<PartitionId>,
    /// The earliest of its batches' deadlines.
    deadline: Duration,
}

/// After [`Self::push`] and each `handle_*`, send whatever [`Self::poll_request`] returns. While
/// [`Self::is_busy`], call [`Self::handle_tick`] regularly: it paces retries and enforces deadlines.
#[derive(Debug)]
pub(super) struct Pipeline {
    config: ProducerConfig,
    producer_id: i64,
    topics: Vec<Topic>,
    topic_indexes: FxHashMap<Name, usize>,
    /// The partitions with something to send, longest waiting first.
    line: VecDeque<PartitionId>,
    in_flight: VecDeque<SentRequest>,
    /// Why the last connection failed, until a reply comes over a new one.
    outage: Option<Error>,
    ledger: Ledger,
}

impl Pipeline {
    pub(super) fn new(config: ProducerConfig, producer_id: i64) -> Self {
        Self {
            config,
            producer_id,
            topics: Vec::new(),
            topic_indexes: FxHashMap::default(),
            line: VecDeque::new(),
            in_flight: VecDeque::new(),
            outage: None,
            ledger: Ledger::default(),
        }
    }

    pub(super) fn handle_shape(&mut self, name: &str, shape: TopicShape) {
        let index = *self.topic_indexes.entry(name.into()).or_insert_with_key(|name| {
            // Short-lived producers must not all start at the same partition.
            let sticky = self.producer_id as u32 >> 1;
            self.topics.push(Topic { name: name.clone(), shape: None, partitions: vec![], sticky });
            self.topics.len() - 1
        });
        let topic = &mut self.topics[index];
        let count = topic.partitions.len().max(shape.partition_count as usize);
        topic.partitions.resize_with(count, || Partition::new(self.producer_id));
        topic.sticky %= shape.partition_count;
        topic.shape = Some(shape);
    }

    /// Adds a record to a batch. `now` is called only if that is a new one.
    pub(super) fn push(
        &mut self,
        topic: &str,
        record: &NewRecord<'_>,
        timestamp_ms: i64,
        now: impl FnOnce() -> Duration,
    ) -> Result<Delivery, Rejection> {
        let topic_index = *self.topic_indexes.get(topic).ok_or(Rejection::UnknownTopic)?;
        let topic = &mut self.topics[topic_index];
        let shape = topic.shape.ok_or(Rejection::UnknownTopic)?;
        let record_bytes = BatchBuilder::record_bytes_max(record.key, record.value, record.headers);
        check_fit(record, record_bytes, shape).map_err(Rejection::Unfit)?;
        let buffered_bytes = self.ledger.buffered_bytes;
        let needed_bytes = buffered_bytes + BatchHeader::BYTES + record_bytes;
        if buffered_bytes > 0 && needed_bytes > self.config.buffer_bytes_max {
            return Err(Rejection::Full);
        }

        let batch_bytes_max = self.config.batch_bytes_max.min(shape.batch_bytes_max);
        let number = match (record.partition, record.key) {
            (Some(number), _) => number,
            (None, Some(key)) => partition_for_key(key, shape.partition_count),
            (None, None) => {
                if !topic.partitions[topic.sticky as usize].has_room(record_bytes, batch_bytes_max)
                {
                    topic.sticky = (topic.sticky + 1) % shape.partition_count;
                }
                topic.sticky
            }
        };
        let partition = &mut topic.partitions[number as usize];
        if !partition.has_room(record_bytes, batch_bytes_max) {
            let deadline = now().saturating_add(self.config.delivery_timeout);
            partition.open(record_bytes, deadline, &mut self.ledger);
        }
        let (batch, index) = partition.push(record, timestamp_ms, &mut self.ledger);
        if index == 0 {
            self.line_up(PartitionId { topic: topic_index, partition: number as usize });
        }
        Ok(Delivery { batch, partition: number, index })
    }

    fn line_up(&mut self, id: PartitionId) {
        let partition = &mut self.topics[id.topic].partitions[id.partition];
        if !partition.in_line && partition.sendable_bytes().is_some() {
            partition.in_line = true;
            self.line.push_back(id);
        }
    }

    /// The next request to send, if there is something to send and room for it in flight.
    pub(super) fn poll_request(&mut self) -> Option<v2::Produce> {
        if self.in_flight.len() == REQUESTS_IN_FLIGHT_MAX {
            return None;
        }
        let (mut batches, mut request_bytes, mut deadline) = (Vec::new(), 0, Duration::MAX);
        while let Some(&id) = self.line.front() {
            let partition = &mut self.topics[id.topic].partitions[id.partition];
            request_bytes += partition.sendable_bytes().unwrap_or(0);
            let full = request_bytes > REQUEST_BYTES_MAX || batches.len() == REQUEST_BATCHES_MAX;
            if full && !batches.is_empty() {
                break;
            }
            self.line.pop_front();
            partition.in_line = false;
            if let Some((batch, batch_deadline)) = partition.poll_batch() {
                batches.push((id, batch));
                deadline = deadline.min(batch_deadline);
            }
        }
        if batches.is_empty() {
            return None;
        }

        batches.sort_unstable_by_key(|&(id, _)| id);
        let partitions: Vec<_> = batches.iter().map(|&(id, _)| id).collect();
        partitions.iter().for_each(|&id| self.line_up(id));
        self.in_flight.push_back(SentRequest { partitions, deadline });
        let topics = batches.chunk_by(|a, b| a.0.topic == b.0.topic).map(|batches| {
            let partitions = batches.iter().map(|(id, batch)| v2::ProducePartition {
                partition: id.partition as i32,
                batch: batch.clone(),
            });
            let name = self.topics[batches[0].0.topic].name.clone();
            v2::ProduceTopic { name, partitions: partitions.collect() }
        });
        Some(v2::Produce { topics: topics.collect() })
    }

    /// Takes the reply to the oldest request. After an error, the connection must be given up.
    pub(super) fn handle_reply(&mut self, reply: &v2::Offsets) -> Result<(), Error> {
        let whole = Error::check(&reply.status);
        let matches = |sent: &mut SentRequest| {
            whole.is_err() || sent.partitions.len() == reply.partitions.len()
        };
        let sent = self.in_flight.pop_front_if(matches).ok_or_else(Error::mismatched_reply)?;
        self.outage = None;
        for (index, id) in sent.partitions.into_iter().enumerate() {
            let answer = whole.clone().and_then(|()| {
                let v2::Offset { status, offset } = &reply.partitions[index];
                Error::check(status).map(|()| *offset)
            });
            self.handle_answer(id, answer);
        }
        Ok(())
    }

    fn handle_answer(&mut self, id: PartitionId, answer: Outcome) {
        let topic = &mut self.topics[id.topic];
        if let Some(
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            | ErrorCode::INVALID_MESSAGE_SIZE
            | ErrorCode::OUT_OF_SEQUENCE,
        ) = answer.as_ref().err().and_then(Error::code)
        {
            topic.shape = None;
        }
        topic.partitions[id.partition].handle_answer(answer, &mut self.ledger);
        self.line_up(id);
    }

    /// Takes the news that the connection is lost, or could not be opened.
    pub(super) fn handle_disconnect(&mut self, cause: Error) {
        for id in self.in_flight.drain(..).flat_map(|sent| sent.partitions) {
            self.topics[id.topic].partitions[id.partition].handle_lost_answer(cause.clone());
        }
        self.outage = Some(cause);
    }

    pub(super) fn handle_tick(&mut self, now: Duration) {
        for topic in 0..self.topics.len() {
            for partition in 0..self.topics[topic].partitions.len() {
                let state = &mut self.topics[topic].partitions[partition];
                state.handle_tick(now, self.outage.as_ref(), &mut self.ledger);
                self.line_up(PartitionId { topic, partition });
            }
        }
    }

    /// Whether a batch in flight is overdue. Only giving up the connection lets it fail.
    pub(super) fn is_stalled(&self, now: Duration) -> bool {
        self.in_flight.iter().any(|sent| sent.deadline <= now)
    }

    /// Whether any record is waiting for its outcome.
    pub(super) fn is_busy(&self) -> bool {
        self.ledger.buffered_bytes > 0
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.ledger.buffered_bytes
    }

    pub(super) fn topic_names(&self) -> Vec<Name> {
        self.topics.iter().map(|topic| topic.name.clone()).collect()
    }

    /// What must resolve for every record so far to be settled.
    pub(super) fn outcomes(&self) -> Vec<SharedOutcome> {
        let partitions = self.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.flat_map(Partition::outcomes).collect()
    }

    /// The first failure since this was last called.
    pub(super) fn take_failure(&mut self) -> Option<Error> {
        self.ledger.failure.take()
    }

    /// Drops every batch, which fails its deliveries.
    pub(super) fn abort(&mut self) {
        let lost = self.is_busy().then(|| Error::Unconfirmed(Error::Stopped.into()));
        let failure = self.take_failure().or(lost);
        *self = Self::new(self.config, self.producer_id);
        self.ledger.failure = failure;
    }
}

fn check_fit(record: &NewRecord<'_>, record_bytes: usize, shape: TopicShape) -> Result<(), Error> {
    let TopicShape { partition_count, batch_bytes_max: bytes_max } = shape;
    let bytes = BatchHeader::BYTES + record_bytes;
    match record.partition {
        _ if bytes > bytes_max => Err(Error::RecordTooLarge { bytes, bytes_max }),
        Some(partition) if partition >= partition_count => {
            Err(Error::NoSuchPartition { partition, partition_count })
        }
        _ => Ok(()),
    }
}
