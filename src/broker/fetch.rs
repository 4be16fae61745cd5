//! Reading batches from many partitions, with a wait if there are none.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, select_all};

use super::error::Result;
use super::shard::Shard;
use super::{Broker, BrokerError, PartitionRef, PartitionStatus};
use crate::record::BatchHeader;
use crate::runtime::{self, Budget, Reservation};

const FETCH_BYTES_MAX: usize = 8 << 20;
const FETCH_WAIT_MAX: Duration = Duration::from_secs(30);
/// A fetch of many partitions holds memory while it waits, so it gives others a turn sooner.
const WIDE_FETCH_WAIT_MAX: Duration = Duration::from_secs(1);
const WIDE_FETCH_PARTITIONS_MIN: usize = 256;
const PARTITIONS_PER_YIELD: usize = 512;

/// A read. Limits above the broker's own are lowered to them.
#[derive(Clone, Debug)]
pub struct Fetch {
    /// Earlier ones are served first, so a reader of many partitions should rotate them.
    pub targets: Vec<FetchTarget>,
    /// How many bytes of batches end the wait.
    pub bytes_min: usize,
    /// The most bytes of batches to return, unless the first alone is larger.
    pub bytes_max: usize,
    /// How long to wait for them.
    pub wait_max: Duration,
}

/// One partition of a [`Fetch`].
#[derive(Clone, Copy, Debug)]
pub struct FetchTarget {
    /// The caller's name for this target. It comes back with the result.
    pub tag: usize,
    /// Where to read.
    pub partition: PartitionRef,
    /// The first offset wanted.
    pub offset: i64,
    /// The most bytes from this partition, unless they start with the first batch of the fetch.
    pub bytes_max: usize,
}

/// What a [`Fetch`] found.
#[derive(Debug, Default)]
pub struct Fetched {
    /// One for each target, with its tag, by tag.
    pub partitions: Vec<(usize, Result<FetchedPartition>)>,
    /// Keep these for as long as the batches.
    pub reservations: Vec<Reservation>,
}

/// What a [`Fetch`] found in one partition.
#[derive(Debug)]
pub struct FetchedPartition {
    /// The partition's extent.
    pub status: PartitionStatus,
    /// Durable batches, a whole number in each buffer. The first can start before the offset.
    pub batches: Vec<Bytes>,
}

/// How much of a fetch is left for the next shard.
#[derive(Clone, Copy)]
struct Allowance {
    bytes: usize,
    /// Nothing has been found, so the first batch is taken whatever its size, and nothing is
    /// reserved, so waiting for memory cannot deadlock.
    is_first: bool,
    /// Only the spare half of the budget may be used, and nothing is waited for.
    is_sparing: bool,
    /// There were batches to return, but no memory for them.
    fell_short: bool,
}

impl Broker {
    /// Reads batches, within `budget`.
    pub async fn fetch(&self, fetch: Fetch, budget: &Arc<Budget>) -> Result<Fetched> {
        Ok(self.fetch_within(&fetch, budget, false).await?.0)
    }

    /// Like [`Self::fetch`], for a reader that may be slow to let go of the batches. `None` if there
    /// are some, but no [spare](Budget::try_reserve_spare) memory for them.
    pub async fn fetch_if_spare(
        &self,
        fetch: &Fetch,
        budget: &Arc<Budget>,
    ) -> Result<Option<Fetched>> {
        let (fetched, left) = self.fetch_within(fetch, budget, true).await?;
        Ok(Some(fetched).filter(|fetched| !left.fell_short || !fetched.reservations.is_empty()))
    }

    async fn fetch_within(
        &self,
        fetch: &Fetch,
        budget: &Arc<Budget>,
        is_sparing: bool,
    ) -> Result<(Fetched, Allowance)> {
        let is_wide = fetch.targets.len() >= WIDE_FETCH_PARTITIONS_MIN;
        let parts = self.by_shard(fetch.targets.iter().copied(), |target| target.partition);
        let parts: Vec<(usize, Arc<[FetchTarget]>)> =
            parts.into_iter().map(|(shard, targets)| (shard, targets.into())).collect();

        let bytes_max = fetch.bytes_max.min(FETCH_BYTES_MAX);
        let wait_max =
            fetch.wait_max.min(if is_wide { WIDE_FETCH_WAIT_MAX } else { FETCH_WAIT_MAX });
        if !wait_max.is_zero() && !parts.is_empty() {
            let missing_bytes = Arc::new(AtomicUsize::new(fetch.bytes_min.min(bytes_max).max(1)));
            let waits = parts.iter().cloned().map(|(shard, targets)| {
                let missing_bytes = missing_bytes.clone();
                self.query(shard, async move |shard| {
                    let enough = shard.wait_for_batches(&targets, &missing_bytes);
                    runtime::timeout_at(runtime::now() + wait_max, enough).await;
                })
            });
            select_all(waits).await.0?;
        }

        let mut fetched = Fetched::default();
        let mut allowance =
            Allowance { bytes: bytes_max, is_first: true, is_sparing, fell_short: false };
        for (shard, targets) in parts {
            let budget = budget.clone();
            let read = async move |shard: Rc<Shard>| shard.read(&targets, allowance, &budget).await;
            let part;
            (part, allowance) = self.ask(shard, read).await?;
            fetched.partitions.extend(part.partitions);
            fetched.reservations.extend(part.reservations);
        }
        fetched.partitions.sort_by_key(|(tag, _)| *tag);
        Ok((fetched, allowance))
    }
}

impl Shard {
    /// The target's partition, if its offset is in it or at its end.
    fn status_for(&self, target: &FetchTarget) -> Result<PartitionStatus> {
        self.check_exists(target.partition.key)?;
        let status = self.log.status(target.partition.key);
        BrokerError::check_offset(target.offset, &status)?;
        Ok(status)
    }

    /// Takes what the targets hold off `missing_bytes`, which other shards do too. Returns once
    /// none are missing, or there is an error to report.
    async fn wait_for_batches(&self, targets: &[FetchTarget], missing_bytes: &AtomicUsize) {
        let mut uncounted = Cow::Borrowed(targets);
        loop {
            let at_end =
                |target| self.status_for(target).is_ok_and(|s| s.end_offset == target.offset);
            if uncounted.iter().all(at_end) {
                self.log.changed(targets.iter().map(|target| target.partition.key)).await;
            }
            if missing_bytes.load(Relaxed) <= BatchHeader::BYTES {
                return;
            }
            for target in uncounted.to_mut() {
                if self.count_batches(target, missing_bytes).await.is_none() {
                    return;
                }
            }
        }
    }

    /// Moves `target` past its batches. `None` if that has ended the wait.
    async fn count_batches(
        &self,
        target: &mut FetchTarget,
        missing_bytes: &AtomicUsize,
    ) -> Option<()> {
        while target.offset < self.status_for(target).ok()?.end_offset {
            let plan = self.log.plan(
                target.partition.key,
                target.offset,
                missing_bytes.load(Relaxed),
                true,
            );
            let plan = plan.await.ok()?;
            target.offset = plan.end_offset()?;
            let take =
                |missing: usize| missing.checked_sub(plan.size_bytes()).filter(|&left| left > 0);
            missing_bytes.fetch_update(Relaxed, Relaxed, take).ok()?;
            runtime::yield_now().await;
        }
        Some(())
    }

    async fn read(
        &self,
        targets: &[FetchTarget],
        mut allowance: Allowance,
        budget: &Budget,
    ) -> (Fetched, Allowance) {
        let may_wait = allowance.is_first;
        let (mut partitions, mut plans) = (Vec::with_capacity(targets.len()), Vec::new());
        for (index, target) in targets.iter().enumerate() {
            let mut found = self.status_for(target);
            let has_room = allowance.is_first || allowance.bytes > 0;
            if has_room && found.as_ref().is_ok_and(|status| target.offset < status.end_offset) {
                let (key, bytes_max) =
                    (target.partition.key, target.bytes_max.min(allowance.bytes));
                match self.log.plan(key, target.offset, bytes_max, allowance.is_first).await {
                    // The fetch is as good as full, and looking further would only cost index reads.
                    Ok(plan) if plan.size_bytes() == 0 && bytes_max == allowance.bytes => {
                        allowance.bytes = 0
                    }
                    Ok(plan) => {
                        allowance.bytes = allowance.bytes.saturating_sub(plan.size_bytes());
                        allowance.is_first &= plan.size_bytes() == 0;
                        plans.push((index, plan));
                    }
                    Err(error) => found = Err(self.explain(error)),
                }
            }
            let found = found.map(|status| FetchedPartition { status, batches: Vec::new() });
            partitions.push((target.tag, found));
            if (index + 1).is_multiple_of(PARTITIONS_PER_YIELD) {
                runtime::yield_now().await;
            }
        }

        let size_bytes = plans.iter().map(|(_, plan)| plan.size_bytes()).sum();
        let reservation = match size_bytes {
            0 => None,
            _ if allowance.is_sparing => budget.try_reserve_spare(size_bytes),
            _ if may_wait => Some(budget.reserve(size_bytes).await),
            _ => budget.try_reserve(size_bytes),
        };
        allowance.fell_short |= size_bytes > 0 && reservation.is_none();
        if reservation.is_some() {
            let loads =
                plans.into_iter().map(async |(index, plan)| (index, self.log.load(plan).await));
            for (index, loaded) in join_all(loads).await {
                // The partition can have grown past the status from before the plan.
                let status = self.log.status(targets[index].partition.key);
                partitions[index].1 =
                    self.check_exists(targets[index].partition.key).and_then(|()| {
                        Ok(FetchedPartition {
                            status,
                            batches: loaded.map_err(|error| self.explain(error))?,
                        })
                    });
            }
        }
        (Fetched { partitions, reservations: reservation.into_iter().collect() }, allowance)
    }
}
