//! The writing side of a load.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::batches::{Label, Templates, checksum};
use super::figures::Flow;
use super::ledger::Account;
use super::outbox::Outbox;
use super::protocol::Protocol;
use super::ring::Ring;
use super::workload::Shape;
use crate::record::{ProducerStamp, partition_for_key};

const SECOND_NS: u128 = 1_000_000_000;

/// A topic and what has been written to it, over any number of runs.
pub(super) struct Stream {
    pub(super) topic: String,
    pub(super) shape: Shape,
    pub(super) templates: Templates,
    /// One for each partition.
    pub(super) ledger: Vec<Account>,
    next_serial: u64,
}

impl Stream {
    pub(super) fn new(shape: Shape) -> Self {
        Self {
            topic: format!("bench-{:08x}", fastrand::u32(..)),
            shape,
            templates: Templates::new(&shape),
            ledger: vec![Account::default(); shape.partitions as usize],
            next_serial: 0,
        }
    }
}

/// When to stop writing: at whichever comes first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limit {
    pub(super) duration: Duration,
    pub(super) batches: u64,
}

/// A batch, or a part of a merged one, that awaits its acknowledgement.
struct Sent {
    partition: u32,
    fingerprint: u64,
    due: Duration,
    /// The size of the batch, or `None` if an earlier part has that.
    batch_bytes: Option<usize>,
}

struct Producer {
    id: i64,
    /// Of its next batch without a key.
    partition: u32,
    /// Of its next batch to each partition, if the load is idempotent.
    stamps: FxHashMap<u32, ProducerStamp>,
    sent: VecDeque<Sent>,
    /// For each request in flight, how many of `sent` it has, and in how many batches.
    requests: VecDeque<(usize, usize)>,
}

/// Producer `n` writes to link `n`. Times count from the start of the run.
pub(super) struct Producers<'a> {
    protocol: &'a dyn Protocol,
    stream: &'a mut Stream,
    limit: Limit,
    producers: Vec<Producer>,
    /// A producer is here once for each further request that it may send.
    idle: VecDeque<usize>,
    batches_sent: u64,
    requests_in_flight: usize,
    /// The request that is being made: its parts, each with its partition.
    parts: Vec<(u32, Label)>,
    /// The partition of each of its batches.
    partitions: Vec<u32>,
    offsets: Vec<i64>,
    /// What has been acknowledged.
    pub(super) flow: Flow,
}

impl<'a> Producers<'a> {
    pub(super) fn new(protocol: &'a dyn Protocol, stream: &'a mut Stream, limit: Limit) -> Self {
        let shape = stream.shape;
        let producers = (0..shape.producers).map(|index| Producer {
            id: fastrand::i64(0..),
            partition: index % shape.partitions,
            stamps: FxHashMap::default(),
            sent: VecDeque::new(),
            requests: VecDeque::new(),
        });
        Self {
            protocol,
            stream,
            limit,
            producers: producers.collect(),
            idle: (0..shape.in_flight).flat_map(|_| 0..shape.producers as usize).collect(),
            batches_sent: 0,
            requests_in_flight: 0,
            parts: Vec::new(),
            partitions: Vec::new(),
            offsets: Vec::new(),
            flow: Flow::default(),
        }
    }

    /// Sends nothing that is due from `now` on.
    pub(super) fn stop(&mut self, now: Duration) {
        self.limit.duration = self.limit.duration.min(now);
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.requests_in_flight > 0
    }

    pub(super) fn is_done(&self, now: Duration) -> bool {
        !self.is_waiting() && self.due(self.batches_sent, now).is_none()
    }

    /// When the run's batch with this number is due, or `None` if it is past the limit.
    fn due(&self, batch: u64, now: Duration) -> Option<Duration> {
        let Shape { rate, batch_records, .. } = self.stream.shape;
        let due = rate.map_or(now, |rate| {
            let records = u128::from(batch) * u128::from(batch_records);
            Duration::from_nanos((records * SECOND_NS / u128::from(rate)) as u64)
        });
        (batch < self.limit.batches && due < self.limit.duration).then_some(due)
    }

    /// Sends what is due and has a producer free. Returns when to call again if no reply comes.
    pub(super) fn poll(&mut self, ring: &mut Ring, now: Duration) -> Option<Duration> {
        let timestamp_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        while let Some(&link) = self.idle.front() {
            let count = (self.batches_sent..)
                .take(self.stream.shape.request_batches as usize)
                .take_while(|&batch| self.due(batch, now).is_some_and(|due| due <= now))
                .count();
            if count == 0 {
                return self.due(self.batches_sent, now);
            }
            self.idle.pop_front();
            self.pick_parts(link, count, now);
            self.send(ring.outbox(link), link, timestamp_ms);
        }
        None
    }

    fn pick_parts(&mut self, link: usize, count: usize, now: Duration) {
        let shape = self.stream.shape;
        self.parts.clear();
        for _ in 0..count {
            let due_ns = self.due(self.batches_sent, now).unwrap_or(now).as_nanos() as u64;
            let label = Label { serial: self.stream.next_serial, due_ns };
            let partition = if shape.keyed {
                partition_for_key(&label.key(), shape.partitions)
            } else {
                let next = &mut self.producers[link].partition;
                let following = Some(*next + shape.producers).filter(|&p| p < shape.partitions);
                std::mem::replace(next, following.unwrap_or(link as u32 % shape.partitions))
            };
            self.parts.push((partition, label));
            self.stream.next_serial += 1;
            self.batches_sent += 1;
        }
    }

    fn send(&mut self, out: &mut Outbox, link: usize, timestamp_ms: i64) {
        let merges = self.protocol.merges_batches();
        if merges {
            self.parts.sort_unstable_by_key(|(partition, label)| (*partition, label.serial));
        }
        let mut batches = self.parts.chunk_by(|a, b| merges && a.0 == b.0);
        self.partitions.clear();
        self.partitions.extend(self.parts.iter().map(|(partition, _)| partition));
        if merges {
            self.partitions.dedup();
        }

        let Stream { topic, shape, templates, .. } = &*self.stream;
        let Producer { id, stamps, sent, requests, .. } = &mut self.producers[link];
        let first_stamp = ProducerStamp { id: *id, epoch: 0, sequence: 0 };
        let mut put_batch = |out: &mut Outbox, index: usize| {
            let (partition, parts) = (self.partitions[index], batches.next().unwrap_or_default());
            let stamp = shape.idempotent.then(|| {
                let next = stamps.entry(partition).or_insert(first_stamp);
                std::mem::replace(next, next.advanced(shape.batch_records * parts.len() as u32))
            });
            let (checksum, mut batch_bytes) = if let [(_, label)] = parts {
                (templates.put(out, *label, timestamp_ms, stamp), Some(templates.batch_bytes()))
            } else {
                let batch = templates.merge(parts.iter().map(|part| part.1), timestamp_ms, stamp);
                out.share(batch.bytes());
                (checksum(&batch), Some(batch.bytes().len()))
            };
            sent.extend(parts.iter().map(|(_, label)| Sent {
                partition,
                fingerprint: label.fingerprint(checksum),
                due: Duration::from_nanos(label.due_ns),
                batch_bytes: batch_bytes.take(),
            }));
        };
        self.protocol.put_produce(out, topic, &self.partitions, &mut put_batch);
        requests.push_back((self.parts.len(), self.partitions.len()));
        self.requests_in_flight += 1;
    }

    pub(super) fn handle_reply(
        &mut self,
        link: usize,
        frame: Bytes,
        now: Duration,
    ) -> anyhow::Result<()> {
        let producer = &mut self.producers[link];
        let (parts, batches) =
            producer.requests.pop_front().context("a reply came without a request")?;
        self.offsets.clear();
        self.protocol.read_produced(frame, &mut self.offsets)?;
        ensure!(self.offsets.len() == batches, "a reply does not answer each batch of its request");

        let records = self.stream.shape.batch_records;
        let (mut offsets, mut offset) = (self.offsets.iter(), 0);
        for sent in producer.sent.drain(..parts) {
            let batch_offset = sent.batch_bytes.and_then(|_| offsets.next().copied());
            offset = batch_offset.unwrap_or(offset + i64::from(records));
            let account = &mut self.stream.ledger[sent.partition as usize];
            account.acknowledge(offset, records, sent.fingerprint);
            self.flow.count_batch(records, sent.batch_bytes.unwrap_or_default(), now);
            self.flow.count_latency(sent.due, now);
        }
        self.flow.requests += 1;
        self.requests_in_flight -= 1;
        self.idle.push_back(link);
        Ok(())
    }
}
