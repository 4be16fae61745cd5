//! The invocations that are stored together: packing them, and dividing them by log group.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::broker::bundle::Bundle;
use crate::broker::error::Result;
use crate::broker::keys::{Claim, KeyHash};
use crate::broker::route::pack;
use crate::broker::schedule::WRAPPING_BYTES_MAX;
use crate::broker::{BrokerError, PartitionRef, Topic};
use crate::record::{BATCH_BYTES_MAX, BatchBuilder, Header, ValidBatch};
use crate::runtime::{self, Quota};
use crate::storage::PartitionKey;

const ROUND_BYTES_MAX: usize = 4 << 20;
pub(super) const ROUND_INVOCATIONS_MAX: usize = 32_768;
/// What a batch takes besides its records, in memory and in the journal.
const BATCH_OVERHEAD_BYTES: usize = 512;
/// What is noted of each record: its offset and its idempotency key.
const ORIGIN_BYTES: usize = 32;
const BYTES_PER_YIELD: usize = 1 << 20;

/// A record, and what says whether and when to store it.
#[derive(Clone, Copy, Debug)]
pub struct Invocation<'a> {
    /// Its place in its producer's sequence. It must be above that of the one before.
    pub offset: u64,
    /// Where it goes.
    pub topic: &'a Arc<Topic>,
    /// Picks the partition.
    pub key: Option<&'a [u8]>,
    /// The record's value.
    pub value: &'a [u8],
    /// The record's headers.
    pub headers: &'a [Header<'a>],
    /// It is dropped if one with the same has been stored lately.
    pub idempotency: Option<KeyHash>,
    /// When it appears in its topic, in milliseconds since the Unix epoch.
    pub due_ms: Option<i64>,
}

/// Successive invocations of one stream.
#[derive(Debug, Default)]
pub struct Round {
    /// Those of its first and last invocations.
    pub(super) offsets: Option<(u64, u64)>,
    /// When the first was added, which is the timestamp of them all.
    now_ms: Option<i64>,
    /// Those of one partition are in order.
    batches: Vec<Packed>,
    /// The index of each partition's last batch that is not scheduled.
    last_batches: FxHashMap<PartitionKey, usize>,
    /// In the order of their invocations.
    pub(super) keys: Vec<KeyHash>,
    size_bytes: usize,
    count: usize,
}

#[derive(Debug)]
struct Packed {
    topic: Arc<Topic>,
    partition: PartitionRef,
    records: BatchBuilder,
    /// The producer's offset for each record, and the index of its idempotency key.
    origins: Vec<(u64, Option<u32>)>,
    due_ms: Option<i64>,
}

/// One log group's share of a round.
pub(super) struct Part {
    pub(super) bundle: Bundle,
    pub(super) offsets: Vec<u64>,
    pub(super) keys: Vec<KeyHash>,
}

impl Part {
    pub(super) fn new(bundle: Bundle) -> Self {
        Self { bundle, offsets: Vec::new(), keys: Vec::new() }
    }
}

impl Round {
    /// The offset of the last invocation, whether it was added or dropped as a replay.
    pub fn last_offset(&self) -> Option<u64> {
        self.offsets.map(|(_, last)| last)
    }

    /// About the memory that it takes.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Counts an invocation, whether it has been added or dropped.
    pub(super) fn pass(&mut self, offset: u64) {
        self.offsets.get_or_insert((offset, offset)).1 = offset;
        self.count += 1;
    }

    /// Whether it should be stored before more is added.
    pub fn is_full(&self) -> bool {
        self.size_bytes >= ROUND_BYTES_MAX || self.count >= ROUND_INVOCATIONS_MAX
    }

    pub(super) fn add(&mut self, invocation: Invocation<'_>, partition: u32) -> Result<()> {
        let Invocation { offset, topic, key, value, headers, idempotency, due_ms } = invocation;
        let partition = topic.partition(partition as i32)?;
        let now_ms = *self.now_ms.get_or_insert_with(runtime::unix_time_ms);
        let due_ms = due_ms.filter(|&due_ms| due_ms > now_ms);
        let last = self.last_batches.get(&partition.key).copied().filter(|_| due_ms.is_none());
        let open = last.map(|index| &mut self.batches[index].records);
        let record_bytes = BatchBuilder::record_bytes_max(key, Some(value), headers);

        let index = match pack(topic, open, due_ms.unwrap_or(now_ms), key, Some(value), headers)? {
            None => last.expect("it went into that batch"),
            Some(records) => {
                let (size_bytes, size_bytes_max) =
                    (records.batch_bytes(), BATCH_BYTES_MAX - WRAPPING_BYTES_MAX);
                match due_ms {
                    Some(_) if size_bytes > size_bytes_max => {
                        return Err(BrokerError::BatchTooLarge { size_bytes, size_bytes_max });
                    }
                    Some(_) => {}
                    None => drop(self.last_batches.insert(partition.key, self.batches.len())),
                }
                self.size_bytes += BATCH_OVERHEAD_BYTES;
                self.batches.push(Packed {
                    topic: topic.clone(),
                    partition,
                    records,
                    origins: Vec::new(),
                    due_ms,
                });
                self.batches.len() - 1
            }
        };
        self.batches[index].origins.push((offset, idempotency.map(|_| self.keys.len() as u32)));
        self.keys.extend(idempotency);
        self.size_bytes += record_bytes + ORIGIN_BYTES;
        Ok(())
    }

    /// The parts by log group, without the invocations whose keys `claim` has seen before.
    pub(super) async fn into_parts(self, claim: Option<&Claim>) -> Result<BTreeMap<u8, Part>> {
        let (mut parts, mut quota) = (BTreeMap::new(), Quota::new(BYTES_PER_YIELD));
        let is_new = |&(_, key): &(u64, Option<u32>)| {
            key.zip(claim).is_none_or(|(index, claim)| claim.is_new(index as usize))
        };
        for Packed { topic, partition, records, mut origins, due_ms } in self.batches {
            quota.spend(BATCH_OVERHEAD_BYTES + records.batch_bytes()).await;
            let mut batch = records.finish(None);
            if !origins.iter().all(is_new) {
                batch = batch
                    .map(|batch| only(&batch, origins.iter().map(is_new)))
                    .transpose()?
                    .flatten();
                origins.retain(is_new);
            }
            let Some(batch) = batch else { continue };

            let group = partition.group;
            let part = parts.entry(group.0).or_insert_with(|| Part::new(Bundle::new(group)));
            match due_ms {
                Some(due_ms) => part.bundle.schedule(partition, &batch, due_ms),
                None => part.bundle.batches.push((partition, topic.accept(batch)?)),
            }
            part.offsets.extend(origins.iter().map(|(offset, _)| offset));
            part.keys.extend(origins.iter().filter_map(|&(_, key)| Some(self.keys[key? as usize])));
        }
        Ok(parts)
    }
}

/// A new batch of the records that are `wanted`, if any are.
fn only(batch: &ValidBatch, wanted: impl Iterator<Item = bool>) -> Result<Option<ValidBatch>> {
    let mut kept = BatchBuilder::default();
    for (record, _) in batch.body()?.records().zip(wanted).filter(|(_, is_wanted)| *is_wanted) {
        let record = record?;
        kept.push(record.timestamp_ms, record.key, record.value, &Vec::from_iter(record.headers));
    }
    Ok(kept.finish(None))
}
