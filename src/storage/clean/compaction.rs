//! Keeping only the latest record of each key.
//!
//! A pass reads some partitions to find the records that have been replaced. Then it copies what
//! survives of each, all of it, into new segments, and raises the partition's first order to them.
//! All the older copies die in that one step, so a tombstone cannot go while an older value of its
//! key is still to be read. And other partitions' data is not copied.

use std::ops::Range;
use std::rc::Rc;

use fixedbitset::FixedBitSet;

use super::gather::{Source, cost};
use super::sieve::Sieve;
use super::sorted::Outputs;
use super::{ITEMS_PER_YIELD, Policy, RETRY_DELAYS, Topics};
use crate::record::{Batch, Body, InvalidBatch, RECORDS_PER_BYTE_MAX, Record, Thinner};
use crate::runtime::{self, Quota};
use crate::storage::error::Result;
use crate::storage::partition::{Horizon, Partition};
use crate::storage::{Log, LogGroup, PartitionKey, StorageError};

/// A pass takes on further partitions until it has this many segments' worth.
const PASS_SEGMENTS_MAX: u64 = 4;
/// A partition is copied for its tombstones alone at no more than this rate, on average.
const TOMBSTONE_PASS_BYTES_PER_MS: u64 = 1000;

/// One partition in a pass.
struct Job {
    key: PartitionKey,
    group: LogGroup,
    policy: Policy,
    /// What it had when the pass began. The last record always stays, so that a reader can get to
    /// the end.
    offsets: Range<i64>,
    size_bytes: u64,
    started_at_ms: i64,
    /// From here on, records are too young to be replaced or to replace others.
    young_offset: i64,
    young_bytes: u64,
    /// Tombstones before this offset have been kept for long enough.
    expired_offset: i64,
    /// The numbers of its records in the sieve.
    numbers: Range<usize>,
    has_expired_tombstones: bool,
    has_other_tombstones: bool,
    /// The orders and size of its new copy, if it has got one.
    copy: Option<(Range<u64>, u64)>,
}

impl Job {
    /// A job for a partition that is at least half new, or whose new records or tombstones are due.
    fn new(key: PartitionKey, partition: &Partition, policy: Policy, now_ms: i64) -> Option<Self> {
        let retention_ms =
            policy.tombstone_retention_ms.filter(|_| partition.compact_from <= runtime::now())?;
        let age_ms = partition.horizon.map(|horizon| now_ms.saturating_sub(horizon.time_ms));
        let expired = partition.horizon.filter(|_| age_ms >= Some(retention_ms));
        let has_rested =
            age_ms >= Some((partition.size_bytes / TOMBSTONE_PASS_BYTES_PER_MS) as i64);
        let waited_ms = now_ms.saturating_sub(partition.compacted_at_ms).saturating_abs();
        let is_overdue = policy.compaction_lag_ms_max.is_some_and(|lag_ms| waited_ms >= lag_ms);
        let is_dirty = partition.compacted_offset < partition.end_offset
            && waited_ms >= policy.compaction_lag_ms_min
            && (is_overdue || partition.size_bytes >= 2 * partition.compacted_bytes);
        (is_dirty || (expired.is_some() && has_rested)).then(|| Self {
            key,
            group: partition.group,
            policy,
            offsets: partition.start_offset..partition.next_offset,
            size_bytes: partition.size_bytes,
            started_at_ms: now_ms,
            young_offset: partition.next_offset,
            young_bytes: 0,
            expired_offset: expired.map_or(0, |horizon| horizon.offset),
            numbers: 0..0,
            has_expired_tombstones: false,
            has_other_tombstones: false,
            copy: None,
        })
    }

    /// Whether a record is a tombstone that can go some day, and if so whether that is now.
    fn tombstone_expiry(&self, record: &Record<'_>) -> Option<bool> {
        let is_tombstone = record.key.is_some() && record.value.is_none();
        (is_tombstone && record.offset + 1 < self.offsets.end)
            .then_some(record.offset < self.expired_offset.min(self.young_offset))
    }

    /// Takes in the next batch. Returns whether it is one of those that are left alone for now.
    fn note_if_young(&mut self, batch: &Batch) -> bool {
        let (header, lag_ms) = (batch.header(), self.policy.compaction_lag_ms_min);
        if lag_ms > 0 && header.max_timestamp_ms() > self.started_at_ms.saturating_sub(lag_ms) {
            self.young_offset = self.young_offset.min(header.base_offset());
        }
        let is_young = header.base_offset() >= self.young_offset;
        self.young_bytes += if is_young { batch.bytes().len() as u64 } else { 0 };
        is_young
    }

    /// Whether the record with that number in the sieve stays.
    fn keeps(&self, record: &Record<'_>, number: usize, replaced: &FixedBitSet) -> bool {
        let is_last = record.offset + 1 == self.offsets.end;
        is_last
            || !(replaced.contains(number)
                || record.offset < self.offsets.start
                || self.tombstone_expiry(record) == Some(true))
    }

    fn apply(&self, partition: &mut Partition, now_ms: i64) {
        partition.compacted_at_ms = self.started_at_ms;
        partition.compacted_offset = self.young_offset;
        partition.compacted_bytes = self.size_bytes;
        if let Some((orders, size_bytes)) = &self.copy {
            partition.first_order = orders.start;
            partition.last_order = partition.last_order.max(orders.end - 1);
            partition.size_bytes =
                partition.size_bytes.saturating_sub(self.size_bytes) + size_bytes;
            partition.compacted_bytes = *size_bytes;
            partition.oldest = None;
        }
        partition.compacted_bytes = partition.compacted_bytes.saturating_sub(self.young_bytes);
        let pending = partition.horizon.filter(|horizon| horizon.offset > self.expired_offset);
        let fresh = Horizon { offset: self.young_offset, time_ms: now_ms };
        partition.horizon = self.has_other_tombstones.then_some(pending.unwrap_or(fresh));
    }
}

/// `jobs` are in order, and one of them is the partition's.
fn job_for(jobs: &mut [Job], key: PartitionKey) -> &mut Job {
    let index = jobs.partition_point(|job| job.key < key);
    &mut jobs[index]
}

fn source<'a>(log: &'a Log, jobs: &[Job]) -> Source<'a> {
    Source::new(log, jobs.iter().map(|job| (job.key, job.offsets.start, job.offsets.end)))
}

fn unreadable(key: PartitionKey) -> impl Fn(InvalidBatch) -> StorageError {
    move |cause| StorageError::damaged(key, cause)
}

impl Log {
    /// Compacts some of the partitions that are due. Returns whether there may be more.
    pub(super) async fn compact(self: &Rc<Self>, topics: &dyn Topics) -> Result<bool> {
        let (jobs, has_more) = self.choose_jobs(self.partitions_to_clean(topics).await);
        if jobs.is_empty() {
            return Ok(false);
        }
        let mut keys: Vec<_> = jobs.iter().map(|job| job.key).collect();
        let Err(error) = self.run_pass(jobs, topics).await else { return Ok(has_more) };
        if let StorageError::DamagedRecords { key, .. } = error {
            keys = vec![key];
        }
        self.put_off(error)?;
        keys.into_iter().for_each(|key| self.put_off_compaction(key));
        Ok(true)
    }

    fn put_off_compaction(&self, key: PartitionKey) {
        let retry_at = runtime::now() + self.settings.cleaning_delay * RETRY_DELAYS;
        self.with_partition(key, |partition| partition.compact_from = retry_at);
    }

    fn choose_jobs(&self, partitions: Vec<(PartitionKey, Policy)>) -> (Vec<Job>, bool) {
        let (mut jobs, mut size_bytes, now_ms) = (Vec::new(), 0, runtime::unix_time_ms());
        for (key, policy) in partitions {
            if size_bytes >= PASS_SEGMENTS_MAX * self.settings.segment_bytes as u64 {
                return (jobs, true);
            }
            let job =
                self.with_partition(key, |partition| Job::new(key, partition, policy, now_ms));
            jobs.extend(job.flatten().inspect(|job| size_bytes += job.size_bytes));
        }
        (jobs, false)
    }

    async fn run_pass(self: &Rc<Self>, mut jobs: Vec<Job>, topics: &dyn Topics) -> Result<()> {
        // Nothing has been appended since the jobs took their end offsets, so what is before them
        // is in this segment or an earlier one, and what comes after them will be in a later one.
        self.roll();
        let later_order = self.journal.borrow().active().segment.info.order;
        self.proposed();
        self.wait_until(|| self.journal.borrow().unsealed_before(later_order) == 0).await?;
        let orders: Vec<_> =
            self.segments.borrow().iter().map(|segment| segment.info.order).collect();
        let first_order =
            1 + orders.into_iter().filter(|&order| order < later_order).max().unwrap_or(0);

        let replaced = self.find_replaced(&mut jobs).await?;
        let removes = |job: &Job| {
            job.has_expired_tombstones || replaced.contains_any_in_range(job.numbers.clone())
        };
        let (mut copies, unchanged): (Vec<_>, Vec<_>) = jobs.into_iter().partition(removes);
        self.keep_what_fits(&mut copies, &replaced).await?;

        let mut outputs =
            Outputs::new(self, self.shard.groups(), first_order, self.settings.segment_bytes);
        let mut source = source(self, &copies);
        let copied = copy_survivors(&mut source, &mut copies, &replaced, &mut outputs).await;
        let no_checkpoint = self.upkeep.checkpointing.lock().await;
        // Once the end of compaction has been acknowledged, no record may go by it.
        let is_wanted =
            |job: &Job| topics.policy(job.key.topic).is_none_or(|policy| policy == job.policy);
        if copied.is_err() || !copies.iter().all(is_wanted) {
            drop(no_checkpoint);
            outputs.abandon().await;
            return copied;
        }

        let now_ms = runtime::unix_time_ms();
        for job in copies.iter().chain(&unchanged) {
            self.with_partition(job.key, |partition| job.apply(partition, now_ms));
        }
        tracing::debug!(copy_count = copies.len(), "compacted partitions");
        source.free_visited();
        self.replace_segments(&[], outputs.finished);
        drop(no_checkpoint);
        // Before any trim, whose record of the bytes it frees is true only of the new copy.
        self.checkpoint_now().await
    }

    /// Numbers the jobs' records, and returns the numbers of those that a later one replaces.
    async fn find_replaced(&self, jobs: &mut [Job]) -> Result<FixedBitSet> {
        let record_count_max = |job: &Job| {
            job.offsets
                .end
                .abs_diff(job.offsets.start)
                .min(job.size_bytes.saturating_mul(RECORDS_PER_BYTE_MAX))
        };
        let mut sieve = Sieve::new(self, jobs.iter().map(record_count_max).sum());
        let (mut source, mut quota) = (source(self, jobs), Quota::new(ITEMS_PER_YIELD));
        while let Some(entries) = source.next().await? {
            for (entry, mut payload) in entries {
                let job = job_for(jobs, entry.key);
                if job.numbers.is_empty() {
                    job.numbers.start = sieve.record_count();
                }
                while let Some(batch) = Batch::split(&mut payload).map_err(unreadable(job.key))? {
                    let is_young = job.note_if_young(&batch);
                    for body in batch.parts().map_err(unreadable(job.key))? {
                        let body = body.map_err(unreadable(job.key))?;
                        quota.spend(expansion_cost(&batch, &body)).await;
                        for record in body.records() {
                            let record = record.map_err(unreadable(job.key))?;
                            let expiry = job.tombstone_expiry(&record);
                            job.has_expired_tombstones |= expiry == Some(true);
                            job.has_other_tombstones |= expiry == Some(false);
                            sieve.add(job.key, record.key.filter(|_| !is_young)).await?;
                            quota.spend(1).await;
                        }
                    }
                }
                job.numbers.end = sieve.record_count();
            }
        }
        sieve.replaced().await
    }

    /// Puts off the jobs whose copies would take more of the disk's reserve than a rewrite does.
    async fn keep_what_fits(&self, jobs: &mut Vec<Job>, replaced: &FixedBitSet) -> Result<()> {
        let spare_bytes = self.measure_free_space().await?;
        let mut room_bytes = spare_bytes.max(self.settings.segment_bytes as u64);
        jobs.retain(|job| {
            let surviving =
                replaced.count_zeroes(job.numbers.clone()) as f64 / job.numbers.len() as f64;
            let needed_bytes = (job.size_bytes as f64 * surviving) as u64;
            let left = room_bytes.checked_sub(needed_bytes);
            room_bytes = left.unwrap_or(room_bytes);
            if left.is_none() {
                self.complain(format_args!(
                    "compacting {} needs {needed_bytes} bytes free",
                    job.key
                ));
                self.put_off_compaction(job.key);
            }
            left.is_some()
        });
        Ok(())
    }
}

async fn copy_survivors(
    source: &mut Source<'_>,
    jobs: &mut [Job],
    replaced: &FixedBitSet,
    outputs: &mut Outputs<'_>,
) -> Result<()> {
    let mut quota = Quota::new(ITEMS_PER_YIELD);
    while let Some(entries) = source.next().await? {
        for (entry, mut payload) in entries {
            let job = job_for(jobs, entry.key);
            while let Some(batch) = Batch::split(&mut payload).map_err(unreadable(job.key))? {
                copy_batch(&batch, job, replaced, outputs, &mut quota).await?;
            }
        }
    }
    outputs.finish().await
}

async fn copy_batch(
    batch: &Batch,
    job: &mut Job,
    replaced: &FixedBitSet,
    outputs: &mut Outputs<'_>,
    quota: &mut Quota,
) -> Result<()> {
    let (unreadable, record_count) = (unreadable(job.key), batch.header().record_count() as usize);
    let numbers = job.numbers.start..(job.numbers.start + record_count).min(replaced.len());
    job.numbers.start = numbers.end;
    quota.spend(cost(batch.bytes())).await;

    // Most batches lose nothing, and those stay as their producers compressed them.
    let mut is_whole = !replaced.contains_any_in_range(numbers.clone());
    let base_offset = batch.header().base_offset();
    let may_expire = job.has_expired_tombstones && base_offset < job.expired_offset;
    if is_whole && (may_expire || base_offset < job.offsets.start) {
        for body in batch.parts().map_err(&unreadable)? {
            let body = body.map_err(&unreadable)?;
            // None of them is replaced, so any of their numbers will do.
            is_whole &=
                body.records().flatten().all(|one| job.keeps(&one, numbers.start, replaced));
            quota.spend(expansion_cost(batch, &body) + record_count).await;
        }
    }
    if is_whole {
        return put_copy(batch, job, outputs).await;
    }

    let (mut thinner, mut number) = (Thinner::new(batch).map_err(&unreadable)?, numbers.start);
    for body in batch.parts().map_err(&unreadable)? {
        let body = body.map_err(&unreadable)?;
        quota.spend(expansion_cost(batch, &body)).await;
        for record in body.records() {
            let record = record.map_err(&unreadable)?;
            if job.keeps(&record, number, replaced)
                && let Some(full) = thinner.push(&record)
            {
                put_copy(&full, job, outputs).await?;
            }
            while thinner.work() {
                runtime::yield_now().await;
            }
            number += 1;
            quota.spend(1).await;
        }
    }
    let Some(kept) = thinner.finish() else { return Ok(()) };
    put_copy(&kept, job, outputs).await
}

async fn put_copy(batch: &Batch, job: &mut Job, outputs: &mut Outputs<'_>) -> Result<()> {
    let order = outputs.push(job.key, job.group, batch.bytes()).await?;
    let (orders, size_bytes) = job.copy.get_or_insert((order..order, 0));
    orders.end = order + 1;
    *size_bytes += batch.bytes().len() as u64;
    Ok(())
}

/// The items that expanding a part, and perhaps compressing it again, counts as. An empty part is a
/// whole step through a large record.
fn expansion_cost(batch: &Batch, part: &Body) -> usize {
    match part.size_bytes() {
        _ if !batch.header().is_compressed() => 0,
        0 => ITEMS_PER_YIELD,
        size_bytes => 32 + size_bytes / 128,
    }
}
