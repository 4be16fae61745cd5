//! Keeping only the latest record of each key.
//!
//! A pass notes the latest offset of each key among the records added since the last pass. Then it
//! copies what survives of each partition, all of it, into new segments, and raises the partition's
//! first order to them. All the older copies die in that one step, so a tombstone cannot go while
//! an older value of its key is still to be read. And other partitions' data is not copied.

use std::rc::Rc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::gather::{Window, cost};
use super::sorted::Outputs;
use super::{ITEMS_PER_YIELD, Policy, Topics};
use crate::record::{Batch, InvalidBatch, Record};
use crate::runtime::{self, Quota};
use crate::storage::error::Result;
use crate::storage::index::IndexEntry;
use crate::storage::partition::{Horizon, Partition};
use crate::storage::segment::Segment;
use crate::storage::{Log, LogGroup, PartitionKey, StorageError};

/// What a key takes in the map, with the map's slack.
const KEY_BYTES: usize = 48;
/// A pass takes on further partitions until it has this many segments' worth.
const PASS_SEGMENTS_MAX: u64 = 4;

/// One partition in a pass.
struct Job {
    key: PartitionKey,
    group: LogGroup,
    policy: Policy,
    start_offset: i64,
    /// Where the records added since the last pass start, and how far their keys have been noted.
    dirty_offset: i64,
    noted_offset: i64,
    /// The partition's end when the pass began. The record before it always stays, so that a reader
    /// can get there.
    end_offset: i64,
    /// Tombstones before this offset have been kept for long enough.
    expired_offset: i64,
    old_bytes: u64,
    new_bytes: u64,
    /// The part of `new_bytes` before `noted_offset`.
    compacted_bytes: u64,
    has_tombstones: bool,
    first_order: Option<u64>,
    last_order: u64,
}

impl Job {
    /// A job for a partition that is at least half dirty, or whose tombstones are due.
    fn new(key: PartitionKey, partition: &Partition, policy: Policy, now_ms: i64) -> Option<Self> {
        let retention_ms = policy.tombstone_retention_ms?;
        let expired = partition
            .horizon
            .filter(|horizon| now_ms.saturating_sub(horizon.time_ms) >= retention_ms);
        let dirty_offset = partition.compacted_offset.max(partition.start_offset);
        let is_dirty = dirty_offset < partition.end_offset
            && partition.size_bytes >= 2 * partition.compacted_bytes;
        (is_dirty || expired.is_some()).then(|| Self {
            key,
            group: partition.group,
            policy,
            start_offset: partition.start_offset,
            dirty_offset,
            noted_offset: dirty_offset,
            end_offset: partition.next_offset,
            expired_offset: expired.map_or(0, |horizon| horizon.offset),
            old_bytes: 0,
            new_bytes: 0,
            compacted_bytes: 0,
            has_tombstones: false,
            first_order: None,
            last_order: 0,
        })
    }

    fn keeps(&mut self, record: &Record<'_>, latest: &LatestOffsets) -> bool {
        if record.offset < self.start_offset {
            return false;
        }
        // A record without a key is from before the topic was compacted. Nothing replaces it.
        let Some(key) = record.key.filter(|_| record.offset + 1 < self.end_offset) else {
            return true;
        };
        if latest.get(self.key, key).is_some_and(|offset| offset > record.offset) {
            return false;
        }
        let is_tombstone = record.value.is_none() && record.offset < self.noted_offset;
        let is_expired = is_tombstone && record.offset < self.expired_offset;
        self.has_tombstones |= is_tombstone && !is_expired;
        !is_expired
    }

    fn apply(&self, partition: &mut Partition, first_order: u64, now_ms: i64) {
        partition.first_order = self.first_order.unwrap_or(first_order);
        partition.last_order = partition.last_order.max(self.last_order);
        partition.size_bytes =
            (partition.size_bytes + self.new_bytes).saturating_sub(self.old_bytes);
        partition.compacted_offset = self.noted_offset;
        partition.compacted_bytes = self.compacted_bytes;
        partition.oldest_timestamp_ms = None;
        let pending = partition.horizon.filter(|horizon| horizon.offset > self.expired_offset);
        let fresh = Horizon { offset: self.noted_offset, time_ms: now_ms };
        partition.horizon = self.has_tombstones.then_some(pending.unwrap_or(fresh));
    }
}

/// The latest offset of each key, by a 128-bit hash that nobody outside can predict.
struct LatestOffsets {
    seed: u64,
    offsets: FxHashMap<[u64; 2], i64>,
}

impl LatestOffsets {
    fn hash(&self, partition: PartitionKey, key: &[u8]) -> [u64; 2] {
        let hash = xxh3_128_with_seed(key, self.seed) ^ u128::from(partition.packed());
        [hash as u64, (hash >> 64) as u64]
    }

    fn get(&self, partition: PartitionKey, key: &[u8]) -> Option<i64> {
        self.offsets.get(&self.hash(partition, key)).copied()
    }
}

/// Loads the entries of each job in turn, from an offset to the job's end, a window at a time.
struct Source<'a> {
    log: &'a Log,
    /// What is left, last first: partition, offset and end offset.
    ranges: Vec<(PartitionKey, i64, i64)>,
    /// The size of the entries so far in each segment.
    visited: FxHashMap<*const Segment, (Rc<Segment>, u64)>,
}

impl<'a> Source<'a> {
    fn new(log: &'a Log, jobs: &[Job], from: impl Fn(&Job) -> i64) -> Self {
        let ranges = jobs.iter().rev().map(|job| (job.key, from(job), job.end_offset)).collect();
        Self { log, ranges, visited: FxHashMap::default() }
    }

    async fn next(&mut self) -> Result<Option<impl Iterator<Item = (IndexEntry, Bytes)> + use<>>> {
        let mut window = Window::default();
        while let Some((key, offset, end_offset)) = self.ranges.last_mut() {
            let mut cursor = self.log.cursor(*key, *offset);
            while let Some(cursor) = cursor.as_mut().filter(|_| offset < end_offset)
                && let Some((segment, entries)) = cursor.next().await?
            {
                let visited = self
                    .visited
                    .entry(Rc::as_ptr(&segment))
                    .or_insert_with(|| (segment.clone(), 0));
                for entry in entries {
                    if entry.base_offset >= *end_offset {
                        *offset = *end_offset;
                        break;
                    }
                    if window.size_bytes() >= self.log.settings.rewrite_bytes / 2 {
                        return window.load(self.log).await.map(Some);
                    }
                    window.push(&segment, entry);
                    visited.1 += entry.size_bytes();
                    *offset = entry.end_offset;
                }
                runtime::yield_now().await;
            }
            self.ranges.pop();
        }
        if window.size_bytes() == 0 { Ok(None) } else { window.load(self.log).await.map(Some) }
    }
}

fn job_for(jobs: &mut [Job], key: PartitionKey) -> &mut Job {
    let index = jobs.partition_point(|job| job.key < key);
    &mut jobs[index]
}

fn unreadable(key: PartitionKey) -> impl Fn(InvalidBatch) -> StorageError {
    move |cause| StorageError::damaged(key, cause)
}

impl Log {
    /// Compacts some of the partitions that are due. Returns whether there may be more.
    pub(super) async fn compact(self: &Rc<Self>, topics: &dyn Topics) -> Result<bool> {
        let (mut jobs, mut has_more) = self.choose_jobs(self.partitions_to_clean(topics).await);
        if jobs.is_empty() {
            return Ok(false);
        }
        // Nothing has been appended since the jobs took their end offsets, so what is before them
        // is in this segment or an earlier one, and what comes after them will be in a later one.
        self.roll();
        let later_order = self.journal.borrow().active().segment.info.order;
        self.proposed();
        self.wait_until(|| self.journal.borrow().unsealed_before(later_order) == 0).await?;
        let orders =
            self.segments.borrow().iter().map(|segment| segment.info.order).collect::<Vec<_>>();
        let first_order =
            orders.into_iter().filter(|&order| order < later_order).max().unwrap_or(0) + 1;

        let latest = self.note_keys(&mut jobs).await?;
        has_more |= jobs.iter().any(|job| job.noted_offset < job.end_offset);
        jobs.retain(|job| job.noted_offset > job.dirty_offset || job.expired_offset > 0);

        let mut outputs =
            Outputs::new(self, self.shard.groups(), first_order, self.settings.segment_bytes);
        let mut source = Source::new(self, &jobs, |job| job.start_offset);
        let copied = self.copy_survivors(&mut source, &mut jobs, &latest, &mut outputs).await;
        let no_checkpoint = self.upkeep.checkpointing.lock().await;
        // Once the end of compaction has been acknowledged, no record may go by it.
        let is_wanted =
            jobs.iter().all(|job| topics.policy(job.key.topic).is_none_or(|now| now == job.policy));
        if !matches!(copied, Ok(true)) || !is_wanted {
            drop(no_checkpoint);
            outputs.abandon().await;
            return copied.map(|_| false);
        }

        let now_ms = runtime::unix_time_ms();
        for job in &jobs {
            self.with_partition(job.key, |partition| job.apply(partition, first_order, now_ms));
        }
        source.visited.into_values().for_each(|(segment, bytes)| segment.usage.free(bytes));
        self.replace_segments(&[], outputs.finished);
        drop(no_checkpoint);
        // Before any trim, whose record of the bytes it frees is true only of the new copy.
        self.checkpoint_now().await?;
        Ok(has_more)
    }

    fn choose_jobs(&self, partitions: Vec<(PartitionKey, Policy)>) -> (Vec<Job>, bool) {
        let (mut jobs, mut size_bytes, now_ms) = (Vec::new(), 0, runtime::unix_time_ms());
        for (key, policy) in partitions {
            if size_bytes >= PASS_SEGMENTS_MAX * self.settings.segment_bytes as u64 {
                return (jobs, true);
            }
            if let Some(job) = self
                .with_partition(key, |partition| Job::new(key, partition, policy, now_ms))
                .flatten()
            {
                size_bytes += self.status(key).size_bytes;
                jobs.push(job);
            }
        }
        (jobs, false)
    }

    /// Reads the jobs' dirty records, for as long as there is memory for their keys.
    async fn note_keys(&self, jobs: &mut [Job]) -> Result<LatestOffsets> {
        let key_count_max = self.settings.rewrite_bytes / 2 / KEY_BYTES;
        let dirty_count: i64 = jobs.iter().map(|job| job.end_offset - job.dirty_offset).sum();
        // Growing later would stall the shard for as long as it takes to move every key.
        let offsets = FxHashMap::with_capacity_and_hasher(
            key_count_max.min(dirty_count as usize),
            Default::default(),
        );
        let mut latest = LatestOffsets { seed: runtime::random(), offsets };

        let (mut source, mut quota) =
            (Source::new(self, jobs, |job| job.dirty_offset), Quota::new(ITEMS_PER_YIELD));
        while let Some(entries) = source.next().await? {
            for (entry, mut payload) in entries {
                while let Some(batch) = Batch::split(&mut payload).map_err(unreadable(entry.key))? {
                    let room = key_count_max.saturating_sub(latest.offsets.len());
                    if !latest.offsets.is_empty() && batch.header().record_count() as usize > room {
                        return Ok(latest);
                    }
                    for record in batch.body().map_err(unreadable(entry.key))?.records() {
                        let record = record.map_err(unreadable(entry.key))?;
                        latest.offsets.extend(
                            record.key.map(|key| (latest.hash(entry.key, key), record.offset)),
                        );
                        quota.spend(1).await;
                    }
                    let job = job_for(jobs, entry.key);
                    job.noted_offset = job.noted_offset.max(batch.header().end_offset());
                }
            }
        }
        Ok(latest)
    }

    /// Returns false if it gave up, to leave the disk's reserve to rewrites.
    async fn copy_survivors(
        &self,
        source: &mut Source<'_>,
        jobs: &mut [Job],
        latest: &LatestOffsets,
        outputs: &mut Outputs<'_>,
    ) -> Result<bool> {
        let mut quota = Quota::new(ITEMS_PER_YIELD);
        while let Some(entries) = source.next().await? {
            for (entry, mut payload) in entries {
                if self.is_full() && !outputs.finished.is_empty() {
                    return Ok(false);
                }
                let job = job_for(jobs, entry.key);
                job.old_bytes += u64::from(entry.payload_bytes);
                while let Some(batch) = Batch::split(&mut payload).map_err(unreadable(entry.key))? {
                    quota.spend(cost(batch.bytes()) + batch.header().record_count() as usize).await;
                    let kept = batch
                        .retain(|record| job.keeps(record, latest))
                        .map_err(unreadable(entry.key))?;
                    let Some(kept) = kept else { continue };
                    job.last_order = outputs.push(job.key, job.group, kept.bytes()).await?;
                    job.first_order.get_or_insert(job.last_order);
                    job.new_bytes += kept.bytes().len() as u64;
                    if kept.header().end_offset() <= job.noted_offset {
                        job.compacted_bytes = job.new_bytes;
                    }
                }
            }
        }
        outputs.finish().await.map(|()| true)
    }
}
