//! What follows behind the writer: sealing, checkpoints, removing files, and watching free space.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::Log;
use super::checkpoint::CheckpointWriter;
use super::error::Result;
use super::partition::{Partition, Partitions};
use super::segment::Segment;
use crate::runtime;

const TICK: Duration = Duration::from_millis(500);
/// Bounds what recovery has to read, whatever the rate of writes.
const SEALS_PER_CHECKPOINT_MAX: u32 = 4;
const PARTITIONS_PER_YIELD: usize = 512;
/// As in Kafka, a producer that has been silent for a day is forgotten.
const PRODUCER_EXPIRY: Duration = Duration::from_secs(24 * 3600);
const PRODUCER_SWEEP_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Upkeep {
    wanted: Notify,
    checkpoint_due: Notify,
    removal_due: Notify,
    /// Held while a checkpoint is taken, and by whatever must be wholly in it or wholly out of it.
    pub(super) checkpointing: Mutex<()>,
    seals_since_checkpoint: Cell<u32>,
    space_used: Cell<bool>,
    /// Not less than the number of (producer, partition) pairs.
    producer_count: Cell<usize>,
    /// Out of the list, but the checkpoint on disk may still need them.
    unlisted: RefCell<Vec<Rc<Segment>>>,
    /// Needed only by the readers that still hold them.
    obsolete: RefCell<Vec<Rc<Segment>>>,
}

impl Upkeep {
    pub(super) fn new(partitions: &Partitions) -> Self {
        let producer_count = partitions.values().map(|p| p.producers.count()).sum::<usize>().into();
        Self { producer_count, ..Self::default() }
    }

    pub(super) fn wake(&self) {
        self.wanted.notify_one();
    }

    pub(super) fn note_space_used(&self) {
        self.space_used.set(true);
        self.wake();
    }
}

impl Log {
    pub(super) async fn keep_up(self: Rc<Self>) -> Result<()> {
        let upkeep = &self.upkeep;
        let (mut tick_at, mut sweep_at) = (runtime::now() + TICK, runtime::now());
        let mut sequence_at_tick = self.proposed();
        loop {
            runtime::timeout_at(tick_at, upkeep.wanted.notified()).await;
            self.health()?;
            let now = runtime::now();
            let ticked = now >= tick_at;
            if ticked {
                tick_at = now + TICK;
                self.tail.borrow_mut().age();
                self.spans.age();
                if self.proposed() == sequence_at_tick {
                    self.journal.borrow_mut().vouch();
                }
                sequence_at_tick = self.proposed();
            }
            if upkeep.space_used.take() || ticked {
                self.keep_ballast(self.measure_free_space().await?).await?;
            }
            if self.seal_oldest().await? {
                upkeep.wake();
            }
            let seals = upkeep.seals_since_checkpoint.get();
            if seals >= SEALS_PER_CHECKPOINT_MAX || (ticked && seals > 0) {
                upkeep.checkpoint_due.notify_one();
            }
            if now >= sweep_at || upkeep.producer_count.get() > self.settings.producers_max {
                sweep_at = now + PRODUCER_SWEEP_INTERVAL;
                self.forget_producers().await;
            }
        }
    }

    /// A task of its own, because a checkpoint waits for the writer, which can be waiting for a seal.
    pub(super) async fn checkpoint_when_due(self: Rc<Self>) -> Result<()> {
        loop {
            self.upkeep.checkpoint_due.notified().await;
            if self.upkeep.seals_since_checkpoint.get() > 0 {
                self.checkpoint().await?;
            }
        }
    }

    /// Makes durable all that is proposed, and leaves nothing for recovery to read. Nothing may be
    /// appended afterwards.
    pub async fn close(&self) -> Result<()> {
        self.roll();
        self.durable(self.proposed()).await?;
        self.wait_until(|| self.journal.borrow().sealable().is_none()).await?;
        self.checkpoint().await
    }

    /// Returns whether there was a segment to seal.
    async fn seal_oldest(&self) -> Result<bool> {
        let sealable =
            self.journal.borrow().sealable().map(|s| (s.segment.clone(), s.end_position));
        let Some((segment, end_position)) = sealable else { return Ok(false) };
        let file = self.files.open(segment.info.id).await?;
        let seal =
            async || file.seal(&segment.info, end_position, segment.encode_index().await).await;
        match self.patiently(seal).await? {
            Some(summary) => segment.mark_sealed(summary),
            None => self.replace_segments(&[segment], Vec::new()),
        }
        self.journal.borrow_mut().mark_sealed();
        self.upkeep.seals_since_checkpoint.update(|seals| seals + 1);
        self.progressed.notify_waiters();
        Ok(true)
    }

    /// Takes `old` out of the list and puts `new` in. The next checkpoint makes that durable.
    pub(super) fn replace_segments(&self, old: &[Rc<Segment>], new: Vec<Rc<Segment>>) {
        let mut list = self.segments.borrow_mut();
        let list = Rc::make_mut(&mut list);
        let ids: rustc_hash::FxHashSet<_> = old.iter().map(|segment| segment.info.id).collect();
        list.retain(|segment| !ids.contains(&segment.info.id));
        list.extend(new);
        list.sort_by_key(|segment| segment.info.order);
        self.upkeep.unlisted.borrow_mut().extend_from_slice(old);
    }

    /// Stores the shard's state, and so lets go of the journal and segments that it replaces.
    pub(super) async fn checkpoint(&self) -> Result<()> {
        let _exclusive = self.upkeep.checkpointing.lock().await;
        let mut writer = CheckpointWriter::default();
        let mut position = self.journal.borrow().position();
        for segment in self.segments.borrow().iter() {
            segment.summary().inspect(|summary| writer.add_segment(&segment.info, summary));
        }
        let unlisted = self.upkeep.unlisted.take();
        self.upkeep.seals_since_checkpoint.set(0);
        self.visit_partitions(|key, partition| writer.add_partition(key, partition)).await;

        position.durable_sequence = self.journal.borrow().proposed_sequence();
        self.durable(self.proposed()).await?;
        self.health()?;
        self.patiently(async || writer.store(&self.files, self.shard, &position).await).await?;
        self.upkeep.obsolete.borrow_mut().extend(unlisted);
        self.upkeep.removal_due.notify_one();
        Ok(())
    }

    /// Visits the partitions that exist now, and lets requests run in between.
    pub(super) async fn visit_partitions(
        &self,
        mut visit: impl FnMut(super::PartitionKey, &mut Partition),
    ) {
        let keys: Vec<_> = self.partitions.borrow().keys().copied().collect();
        let mut quota = runtime::Quota::new(PARTITIONS_PER_YIELD);
        for key in keys {
            let producer_count = self.with_partition(key, |partition| {
                visit(key, partition);
                partition.producers.count()
            });
            quota.spend(1 + producer_count.unwrap_or(0)).await;
        }
    }

    /// A task of its own, because all the others can be waiting for the space that it frees.
    pub(super) async fn remove_when_due(self: Rc<Self>) -> Result<()> {
        loop {
            if self.upkeep.obsolete.borrow().is_empty() {
                self.upkeep.removal_due.notified().await;
            } else {
                runtime::timeout_at(runtime::now() + TICK, self.upkeep.removal_due.notified())
                    .await;
            }
            self.remove_obsolete().await?;
        }
    }

    async fn remove_obsolete(&self) -> Result<()> {
        for segment in self.upkeep.obsolete.take() {
            match Rc::try_unwrap(segment) {
                Err(still_read) => self.upkeep.obsolete.borrow_mut().push(still_read),
                Ok(Segment { info, .. }) => {
                    self.index_cache.close_file(info.id);
                    if info.claim.release() {
                        self.files.remove(info.id).await?;
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn note_new_producer(&self) {
        self.upkeep.producer_count.update(|count| count + 1);
        if self.upkeep.producer_count.get() > self.settings.producers_max {
            self.upkeep.wake();
        }
    }

    /// Forgets the producers that have expired and, if there are still too many, the longest silent.
    async fn forget_producers(&self) {
        self.upkeep.producer_count.set(0);
        let mut times_ms = Vec::new();
        self.visit_partitions(|_, partition| times_ms.extend(partition.producers.seen_times_ms()))
            .await;
        let mut until_ms = runtime::unix_time_ms() - PRODUCER_EXPIRY.as_millis() as i64;
        if times_ms.len() > self.settings.producers_max {
            let excess = times_ms.len() - self.settings.producers_max * 3 / 4;
            until_ms = until_ms.max(*times_ms.select_nth_unstable(excess - 1).1);
        }
        self.visit_partitions(|_, partition| partition.producers.forget_until(until_ms)).await;
        let kept = times_ms.iter().filter(|&&time_ms| time_ms > until_ms).count();
        self.upkeep.producer_count.update(|count| count + kept);
    }
}
