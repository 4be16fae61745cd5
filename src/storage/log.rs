//! One shard's storage: its state, and appending to it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use tokio::sync::Notify;

use super::checkpoint::ShardId;
use super::clean::Cleaning;
use super::cursor::IndexCache;
use super::error::Result;
use super::files::Files;
use super::format::{EntryHeader, EntryKind};
use super::index::IndexEntry;
use super::journal::Journal;
use super::partition::{Partition, Partitions};
use super::segment::Segment;
use super::space::Space;
use super::spans::Spans;
use super::tail::{ArenaMeter, Tail};
use super::upkeep::Upkeep;
use super::watch::Watchers;
use super::{
    AppendError, LEADER_EPOCH, LogGroup, PartitionKey, PartitionStatus, Settings, ShardFiles,
    StorageError,
};
use crate::record::{BatchHeader, ValidBatch};
use crate::runtime;

/// Names a commit. All appends before [`Log::proposed`] returned it are durable when it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(u64);

/// A batch that has its offsets.
#[derive(Clone, Copy, Debug)]
pub struct Proposed {
    /// The first of them.
    pub base_offset: i64,
    /// Its producer had sent it before, and the offsets are the original's.
    pub is_duplicate: bool,
}

/// A shard's segments, by order. A reader keeps the list that it started with.
pub(super) type SegmentList = Rc<Vec<Rc<Segment>>>;

/// The partitions of one shard. It stays on the core that opened it.
pub struct Log {
    pub(super) shard: ShardId,
    pub(super) settings: Settings,
    pub(super) files: Files,
    pub(super) partitions: RefCell<Partitions>,
    pub(super) segments: RefCell<SegmentList>,
    pub(super) journal: RefCell<Journal>,
    pub(super) tail: RefCell<Tail>,
    pub(super) index_cache: IndexCache,
    pub(super) spans: Spans,
    pub(super) watchers: Watchers,
    pub(super) upkeep: Upkeep,
    pub(super) cleaning: Cleaning,
    /// The journal has something to write.
    pub(super) proposed: Notify,
    /// A commit became durable, a segment was sealed, or the log failed.
    pub(super) progressed: Notify,
    pub(super) space: Space,
    failure: OnceCell<StorageError>,
}

impl Log {
    /// Recovers a shard, and starts the tasks that write and look after it on this core.
    pub async fn open(shard_files: ShardFiles, settings: Settings) -> Result<Rc<Self>> {
        let files = shard_files.files.clone();
        let checkpoint = shard_files.recover().await?;
        let meter = ArenaMeter::default();
        let journal = Journal::new(checkpoint.shard, settings, &checkpoint.journal, meter.clone());
        let sealed = checkpoint.segments.into_iter();
        let segments = sealed
            .map(|(info, summary)| Rc::new(Segment::new(info, Some(summary))))
            .chain([journal.active().segment.clone()]);
        let log = Rc::new(Self {
            shard: checkpoint.shard,
            settings,
            index_cache: IndexCache::new(files.clone(), settings.index_cache_bytes),
            spans: Spans::new(settings.read_cache_bytes),
            files,
            upkeep: Upkeep::new(&checkpoint.partitions),
            partitions: RefCell::new(checkpoint.partitions),
            segments: RefCell::new(Rc::new(segments.collect())),
            journal: RefCell::new(journal),
            tail: RefCell::new(Tail::new(meter, settings.tail_bytes)),
            watchers: Watchers::default(),
            cleaning: Cleaning::default(),
            proposed: Notify::new(),
            progressed: Notify::new(),
            space: Space::default(),
            failure: OnceCell::new(),
        });
        log.measure_free_space().await?;
        runtime::spawn(log.clone().until_failure(log.clone().write_journal()));
        runtime::spawn(log.clone().until_failure(log.clone().keep_up()));
        runtime::spawn(log.clone().until_failure(log.clone().checkpoint_when_due()));
        runtime::spawn(log.clone().until_failure(log.clone().remove_when_due()));
        Ok(log)
    }

    /// Proposes a batch. Its producer may be told only after [`Self::durable`].
    pub fn append(
        &self,
        key: PartitionKey,
        group: LogGroup,
        batch: &ValidBatch,
        now_ms: i64,
    ) -> Result<Proposed, AppendError> {
        self.health()?;
        let header = batch.header();
        let mut partitions = self.partitions.borrow_mut();
        let partition = partitions.entry(key).or_insert_with(|| Partition::new(group));
        if let Some(stamp) = header.producer()
            && let Some(base_offset) = partition.producers.check(stamp, header.record_count())?
        {
            return Ok(Proposed { base_offset, is_duplicate: true });
        }

        if self.is_full() && !key.is_internal() {
            return Err(AppendError::Full);
        }

        let mut journal = self.journal_with_room(batch.bytes().len());
        let base_offset = self.place(&mut journal, key, partition, batch, now_ms);
        Ok(Proposed { base_offset, is_duplicate: false })
    }

    /// Proposes batches without stamps in one commit, so that recovery keeps all of them or none.
    pub fn append_together<'a>(
        &self,
        group: LogGroup,
        batches: impl Iterator<Item = (PartitionKey, &'a ValidBatch)> + Clone,
        now_ms: i64,
    ) -> Result<(), AppendError> {
        self.health()?;
        if self.is_full() && batches.clone().any(|(key, _)| !key.is_internal()) {
            return Err(AppendError::Full);
        }
        let size_bytes =
            batches.clone().map(|(_, batch)| EntryHeader::BYTES + batch.bytes().len()).sum();
        let (mut journal, mut partitions) =
            (self.journal_with_room(size_bytes), self.partitions.borrow_mut());
        journal.make_room(size_bytes);
        for (key, batch) in batches {
            let partition = partitions.entry(key).or_insert_with(|| Partition::new(group));
            self.place(&mut journal, key, partition, batch, now_ms);
        }
        Ok(())
    }

    /// Puts a batch into the active segment, and returns its first offset.
    #[inline]
    fn place(
        &self,
        journal: &mut Journal,
        key: PartitionKey,
        partition: &mut Partition,
        batch: &ValidBatch,
        now_ms: i64,
    ) -> i64 {
        let (base_offset, header, payload) = (partition.next_offset, batch.header(), batch.bytes());
        let position = journal.push(EntryKind::Batches, (key, partition.group), payload, |copy| {
            BatchHeader::assign(copy, base_offset, LEADER_EPOCH);
        });
        let entry = IndexEntry {
            key,
            base_offset,
            end_offset: base_offset + i64::from(header.record_count()),
            max_timestamp_ms: header.max_timestamp_ms(),
            position,
            payload_bytes: payload.len() as u32,
        };
        journal.note_end(key, entry.end_offset);
        let segment = &journal.active().segment;
        segment.open_index.borrow_mut().push(entry);
        let producers_before = partition.producers.count();
        partition.add(&entry, header, segment.info.order, now_ms);
        if partition.producers.count() > producers_before {
            self.note_new_producer();
        }
        base_offset
    }

    /// The journal, with an active segment that can take an entry with this payload.
    pub(super) fn journal_with_room(&self, payload_bytes: usize) -> std::cell::RefMut<'_, Journal> {
        if self.journal.borrow().is_full_for(payload_bytes) {
            self.roll();
        }
        self.journal.borrow_mut()
    }

    /// Ends the active segment, unless it is empty.
    pub(super) fn roll(&self) {
        let mut journal = self.journal.borrow_mut();
        if !journal.is_active_empty() {
            journal.roll();
            Rc::make_mut(&mut self.segments.borrow_mut()).push(journal.active().segment.clone());
            self.upkeep.wake();
            self.proposed.notify_one();
        }
    }

    /// Has everything proposed so far written, and names the commit to wait for.
    pub fn proposed(&self) -> Sequence {
        self.proposed.notify_one();
        Sequence(self.journal.borrow().proposed_sequence())
    }

    /// Whether a commit is on the device.
    pub fn is_durable(&self, sequence: Sequence) -> bool {
        self.journal.borrow().durable_sequence() >= sequence.0
    }

    /// Waits until a commit is on the device. After an error it may be there or not.
    pub async fn durable(&self, sequence: Sequence) -> Result<()> {
        self.wait_until(|| self.is_durable(sequence)).await
    }

    pub(super) async fn wait_until(&self, done: impl Fn() -> bool) -> Result<()> {
        while !done() {
            self.health()?;
            self.progressed.notified().await;
        }
        Ok(())
    }

    /// The failed write or flush that stopped this log, if there was one. Reads go on.
    pub fn health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// After a failed write or flush, what the disk holds is unknown, and only recovery can tell.
    pub(super) async fn until_failure(self: Rc<Self>, work: impl Future<Output = Result<()>>) {
        if let Err(error) = work.await {
            self.fail(error);
        }
    }

    pub(super) fn fail(&self, error: StorageError) {
        self.failure.get_or_init(|| {
            tracing::error!(
                "shard {} takes no more writes until a restart: {error}",
                self.shard.index
            );
            error
        });
        self.progressed.notify_waiters();
    }

    /// A partition that was never written to is empty.
    pub fn status(&self, key: PartitionKey) -> PartitionStatus {
        self.partitions.borrow().get(&key).map(Partition::status).unwrap_or_default()
    }

    /// `None` if the partition was never written to, or has been dropped.
    pub(super) fn with_partition<T>(
        &self,
        key: PartitionKey,
        action: impl FnOnce(&mut Partition) -> T,
    ) -> Option<T> {
        self.partitions.borrow_mut().get_mut(&key).map(action)
    }

    /// The offset that the next batch will get, which counts those that are not durable yet.
    pub fn next_offset(&self, key: PartitionKey) -> i64 {
        self.with_partition(key, |partition| partition.next_offset).unwrap_or(0)
    }

    /// Whether anything was ever proposed for a partition that has not been dropped since.
    pub fn has_partition(&self, key: PartitionKey) -> bool {
        self.partitions.borrow().contains_key(&key)
    }

    /// Calls `visit` for each partition that was ever written to.
    pub fn for_each_partition(&self, mut visit: impl FnMut(PartitionKey, PartitionStatus)) {
        self.partitions
            .borrow()
            .iter()
            .for_each(|(key, partition)| visit(*key, partition.status()));
    }

    /// Completes when one of the partitions next grows or is dropped.
    pub async fn changed(&self, keys: impl Iterator<Item = PartitionKey> + Clone) {
        self.watchers.changed(keys).await;
    }

    /// Drops the partitions of the topics that `is_deleted` names. Their deletion must be durable,
    /// and this must be repeated after each start, since recovery can bring them back.
    pub fn drop_topics(&self, is_deleted: impl Fn(u32) -> bool) {
        let mut partitions = self.partitions.borrow_mut();
        let dropped = partitions.extract_if(|key, _| is_deleted(key.topic));
        let dropped: BTreeSet<_> = dropped.map(|(key, _)| key.topic).collect();
        for segment in self.segments.borrow().iter() {
            let topics =
                segment.summary().map_or(0..=u32::MAX, |s| s.first_key.topic..=s.last_key.topic);
            if dropped.range(topics).next().is_some() {
                segment.usage.forget();
            }
        }
        self.watchers.wake_where(|key| is_deleted(key.topic));
    }
}
