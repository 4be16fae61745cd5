//! The `ingest` workload: exactly-once producers of the Rust client, over gRPC.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut};
use fixedbitset::FixedBitSet;
use futures_util::future::try_join_all;
use rustc_hash::FxHashMap;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use super::batches::LABEL_BYTES;
use super::figures::{Figures, Flow, Outcome};
use super::generator::STALL_MAX;
use super::producers::Limit;
use super::workload::Shape;
use crate::client::ingest::{
    ExactlyOnceProducer, IntegrationClient, Invocation, InvocationMetadata,
};
use crate::client::{Consumer, Message, Seek};

const HANDLER: &str = "ingest";
const KEY_COUNT: usize = 10_000;
/// One record in this many is timed, so that the clock is no part of the load.
const SAMPLE_RECORDS: u64 = 64;
/// Values are cut from this much noise, so that they do not compress.
const NOISE_BYTES: usize = 1 << 20;
const POLL_RECORDS_MAX: usize = 10_000;

/// Each record follows from its producer and its offset, which its value starts with.
struct Records {
    shape: Shape,
    noise: Vec<u8>,
    keys: Vec<String>,
}

impl Records {
    fn new(shape: Shape) -> Self {
        let mut noise = vec![0; NOISE_BYTES + shape.record_bytes];
        fastrand::fill(&mut noise);
        Self { shape, noise, keys: (0..KEY_COUNT).map(|key| format!("key-{key:04}")).collect() }
    }

    /// Fills `value`, and returns the key.
    fn make(&self, producer: u64, offset: u64, value: &mut Vec<u8>) -> Option<&str> {
        value.clear();
        value.put_u64(producer);
        value.put_u64(offset);
        let hash = xxhash_rust::xxh3::xxh3_64(value) as usize;
        value.put_slice(&self.noise[hash % NOISE_BYTES..][..self.shape.record_bytes - LABEL_BYTES]);
        self.shape.keyed.then(|| &*self.keys[hash % KEY_COUNT])
    }
}

/// Producers that stay connected from the warm-up to the end.
pub(super) struct Ingestion<'a> {
    producers: Vec<ExactlyOnceProducer>,
    runtime: Runtime,
    load: Load<'a>,
}

struct Load<'a> {
    records: Records,
    /// Keeps the producer ids and idempotency keys apart from those of other runs.
    run_id: String,
    delay: Option<Duration>,
    interrupted: &'a AtomicBool,
}

impl<'a> Ingestion<'a> {
    pub(super) fn connect(
        address: &str,
        service: &str,
        shape: Shape,
        delay: Option<Duration>,
        interrupted: &'a AtomicBool,
    ) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let url = format!("http://{address}");
        let client = IntegrationClient::builder(&url).retry_timeout(STALL_MAX).build()?;
        let defaults = InvocationMetadata::new().service_name(service).handler_name(HANDLER);
        let run_id = format!("{:08x}", fastrand::u32(..));
        let ids: Vec<_> = (0..shape.producers).map(|n| format!("bench-{run_id}-{n}")).collect();
        let opening = ids.iter().map(|id| client.new_exactly_once_producer(id, defaults));
        let producers = runtime.block_on(try_join_all(opening))?;
        let load = Load { records: Records::new(shape), run_id, delay, interrupted };
        Ok(Self { producers, runtime, load })
    }

    /// Writes until `limit`, whose batches are records, and waits for the acknowledgements.
    pub(super) fn run(&mut self, limit: Limit) -> anyhow::Result<Outcome> {
        let (start, count) = (Instant::now(), self.producers.len() as u64);
        let runs = (0..).zip(&mut self.producers).map(|(index, producer)| {
            let batches = limit.batches / count + u64::from(index < limit.batches % count);
            self.load.produce(index, producer, start, Limit { batches, ..limit })
        });
        let results = self.runtime.block_on(try_join_all(runs))?;
        let (elapsed, mut written) = (start.elapsed(), Flow::default());
        for (records, latencies) in results {
            written.records += records;
            latencies.into_iter().for_each(|time| written.count_latency(Duration::ZERO, time));
        }
        written.batch_bytes = written.records * self.load.records.shape.record_bytes as u64;
        Ok(Outcome { elapsed, written, tailed: Flow::default(), read: None, committed: None })
    }

    /// Reads `topic` from the broker at `address`, and checks that it has each record once.
    pub(super) fn verify(&self, address: &str, topic: &str) -> anyhow::Result<Figures> {
        let counts = self.producers.iter().map(next_offset);
        let mut audit = Audit::new(&self.load.records, counts.clone());
        let (start, acknowledged) = (Instant::now(), counts.sum::<u64>());
        self.runtime.block_on(async {
            let mut consumer = Consumer::connect(address).await?;
            consumer.assign_all(topic, Seek::End).await?;
            let stored = consumer.positions().map(|(_, _, end)| end as u64).sum::<u64>();
            ensure!(stored == acknowledged, "{stored} records are stored, of {acknowledged}");
            consumer.assign_all(topic, Seek::Start).await?;
            let mut read = 0;
            while read < stored {
                ensure!(!self.load.interrupted.load(Relaxed), "interrupted");
                let messages = consumer.poll(POLL_RECORDS_MAX, STALL_MAX).await?;
                ensure!(!messages.is_empty(), "only {read} of {stored} records can be read");
                messages.iter().try_for_each(|message| audit.check(message))?;
                read += messages.len() as u64;
            }
            Ok(())
        })?;
        Ok(Figures::from([
            ("verified_records".into(), acknowledged as f64),
            ("verify_seconds".into(), start.elapsed().as_secs_f64()),
        ]))
    }
}

impl Load<'_> {
    /// Returns how many records were acknowledged, and how long the sampled ones took.
    async fn produce(
        &self,
        index: u64,
        producer: &mut ExactlyOnceProducer,
        start: Instant,
        limit: Limit,
    ) -> anyhow::Result<(u64, Vec<Duration>)> {
        let (samples, mut sampled) = mpsc::unbounded_channel();
        let sending = async move {
            let (first, mut value, mut id) = (next_offset(producer), Vec::new(), String::new());
            for count in 0..limit.batches {
                let sent_at = (count % SAMPLE_RECORDS == 0).then(Instant::now);
                if sent_at.is_some_and(|now| now - start >= limit.duration) {
                    break;
                }
                ensure!(!self.interrupted.load(Relaxed), "interrupted");
                let offset = first + count;
                producer.send(offset, self.invocation(index, offset, &mut value, &mut id)?).await?;
                if let Some(sent_at) = sent_at {
                    // Only a failure, which is reported, ends the receiver early.
                    let _ = samples.send((sent_at, producer.wait_acknowledged_through(offset)));
                }
            }
            producer.wait_acknowledged().await?;
            Ok(next_offset(producer) - first)
        };
        let timing = async {
            let mut latencies = Vec::new();
            while let Some((sent_at, acknowledgement)) = sampled.recv().await {
                acknowledgement.await?;
                latencies.push(sent_at.elapsed());
            }
            anyhow::Ok(latencies)
        };
        tokio::try_join!(sending, timing)
    }

    fn invocation<'b>(
        &'b self,
        producer: u64,
        offset: u64,
        value: &'b mut Vec<u8>,
        id: &'b mut String,
    ) -> anyhow::Result<Invocation<'b>> {
        let key = self.records.make(producer, offset, value);
        let mut invocation = Invocation::new(value);
        if let Some(key) = key {
            invocation = invocation.key(key);
        }
        if self.records.shape.idempotent {
            id.clear();
            write!(id, "{}-{producer}-{offset}", self.run_id)?;
            invocation = invocation.idempotency_key(id);
        }
        Ok(self.delay.map_or(invocation, |delay| invocation.delay(delay)))
    }
}

fn next_offset(producer: &ExactlyOnceProducer) -> u64 {
    producer.last_sent_offset().map_or(0, |last| last + 1)
}

/// What has been read back.
struct Audit<'a> {
    records: &'a Records,
    /// For each producer, a bit for each offset that it sent.
    seen: Vec<FixedBitSet>,
    /// The last offset of each producer in each partition.
    latest: FxHashMap<(u64, u32), u64>,
    expected: Vec<u8>,
}

impl<'a> Audit<'a> {
    fn new(records: &'a Records, counts: impl Iterator<Item = u64>) -> Self {
        let seen = counts.map(|count| FixedBitSet::with_capacity(count as usize)).collect();
        Self { records, seen, latest: FxHashMap::default(), expected: Vec::new() }
    }

    fn check(&mut self, message: &Message) -> anyhow::Result<()> {
        let (key, value) = (message.key.as_deref(), message.value.as_deref().unwrap_or_default());
        self.check_record(message.partition, key, value).with_context(|| {
            format!("at offset {} of partition {}", message.offset, message.partition)
        })
    }

    fn check_record(
        &mut self,
        partition: u32,
        key: Option<&[u8]>,
        value: &[u8],
    ) -> anyhow::Result<()> {
        let mut label = value.get(..LABEL_BYTES).context("no label")?;
        let (producer, offset) = (label.get_u64(), label.get_u64());
        let seen = self.seen.get_mut(producer as usize).filter(|seen| offset < seen.len() as u64);
        let seen = seen.context("the record was never sent")?;
        let expected_key = self.records.make(producer, offset, &mut self.expected);
        let is_intact = value == self.expected && key == expected_key.map(str::as_bytes);
        ensure!(is_intact, "the record is not as it was written");
        ensure!(!seen.put(offset as usize), "the record is stored twice");
        let previous = self.latest.insert((producer, partition), offset);
        ensure!(previous < Some(offset), "the record is out of order");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::workload::{Fill, Workload};

    #[test]
    fn repeated_moved_foreign_and_damaged_records_fail() {
        let records = Records::new(Workload::Ingest.shape(Fill::Bulk));
        let mut audit = Audit::new(&records, [4].into_iter());
        let mut check = |partition, offset, damage| {
            let mut value = Vec::new();
            records.make(0, offset, &mut value);
            value[100] ^= damage;
            audit.check_record(partition, None, &value).map_err(|error| error.to_string())
        };
        assert_eq!(check(0, 1, 0), Ok(()));
        assert!(check(1, 1, 0).unwrap_err().contains("twice"));
        assert!(check(0, 0, 0).unwrap_err().contains("out of order"));
        assert!(check(0, 4, 0).unwrap_err().contains("never sent"));
        assert!(check(0, 2, 1).unwrap_err().contains("not as it was written"));
    }
}
