//! Finding a partition's entries among a shard's segments.
//!
//! No table says which segments hold a partition, since that would grow with partitions times
//! segments. The segments are in offset order, so a cursor searches them by their indexes.

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::Shared;
use lru::LruCache;

use super::error::Result;
use super::files::{Files, NamedFile};
use super::index::{self, Bound, IndexEntry, IndexSummary};
use super::log::SegmentList;
use super::segment::{Segment, SegmentId};
use super::{Log, LogGroup, PartitionKey, StorageError};
use crate::runtime::{self, BLOCK_BYTES, Pending};

const OPEN_FILES_MAX: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const PAGES_PER_READ: usize = 32;
/// The most entries that one step of a cursor returns from an open index.
const STEP_ENTRIES_MAX: usize = 256;

/// Keeps the most recently used values that fit in a number of bytes.
struct Weighed<T> {
    values: LruCache<(SegmentId, u32), Rc<[T]>, rustc_hash::FxBuildHasher>,
    used_bytes: usize,
    capacity_bytes: usize,
}

impl<T> Weighed<T> {
    const OVERHEAD_BYTES: usize = 128;

    fn new(capacity_bytes: usize) -> RefCell<Self> {
        let values = LruCache::unbounded_with_hasher(rustc_hash::FxBuildHasher);
        RefCell::new(Self { values, used_bytes: 0, capacity_bytes })
    }

    fn insert(&mut self, key: (SegmentId, u32), value: Vec<T>) -> Rc<[T]> {
        let weight = |value: &[T]| size_of_val(value) + Self::OVERHEAD_BYTES;
        let value: Rc<[T]> = value.into();
        self.used_bytes += weight(&value);
        self.used_bytes -= self.values.put(key, value.clone()).map_or(0, |old| weight(&old));
        while self.used_bytes > self.capacity_bytes
            && let Some((_, old)) = self.values.pop_lru()
        {
            self.used_bytes -= weight(&old);
        }
        value
    }
}

/// The open files and index pages of sealed segments.
pub(super) struct IndexCache {
    files: Files,
    /// Shared from the start of opening, so that many readers at once use one descriptor.
    open_files: RefCell<LruCache<SegmentId, Shared<Pending<Result<NamedFile>>>>>,
    directories: RefCell<Weighed<Bound>>,
    pages: RefCell<Weighed<IndexEntry>>,
}

impl IndexCache {
    pub(super) fn new(files: Files, capacity_bytes: usize) -> Self {
        Self {
            files,
            open_files: RefCell::new(LruCache::new(OPEN_FILES_MAX)),
            directories: Weighed::new(capacity_bytes / 8),
            pages: Weighed::new(capacity_bytes / 8 * 7),
        }
    }

    pub(super) async fn file(&self, segment: &Segment) -> Result<NamedFile> {
        let id = segment.info.id;
        let open = || {
            let files = self.files.clone();
            runtime::start(async move { files.open(id).await }).shared()
        };
        let opening = self.open_files.borrow_mut().get_or_insert(id, open).clone();
        opening.await.inspect_err(|_| self.close_file(id))
    }

    pub(super) fn close_file(&self, id: SegmentId) {
        self.open_files.borrow_mut().pop(&id);
    }

    async fn load<T>(
        &self,
        cache: &RefCell<Weighed<T>>,
        segment: &Segment,
        (position, length): (u32, usize),
        decode: impl FnOnce(&[u8]) -> Option<Vec<T>>,
    ) -> Result<Rc<[T]>> {
        let key = (segment.info.id, position);
        if let Some(value) = cache.borrow_mut().values.get(&key) {
            return Ok(value.clone());
        }
        let read = async { self.file(segment).await?.read_at(position.into(), length).await };
        // Boxed, because readers at the tail carry this future and never get here.
        let value =
            decode(&Box::pin(read).await?).ok_or_else(|| index_damage(segment, position))?;
        Ok(cache.borrow_mut().insert(key, value))
    }

    async fn directory(&self, segment: &Segment, summary: &IndexSummary) -> Result<Rc<[Bound]>> {
        let place = segment.info.place(summary.directory_position());
        let decode = |blocks: &[u8]| index::decode_directory(place, blocks, summary.page_count);
        self.load(&self.directories, segment, (place.position, summary.directory_bytes()), decode)
            .await
    }

    /// Visits a whole index in order, past the cache. If the segment is sealed meanwhile, or is
    /// still being written, this can miss entries.
    pub(super) async fn visit_index(
        &self,
        segment: &Segment,
        mut visit: impl FnMut(&IndexEntry),
    ) -> Result<()> {
        let Some(summary) = segment.summary() else {
            segment.visit_open_index(visit).await;
            return Ok(());
        };
        for first in (0..summary.page_count).step_by(PAGES_PER_READ) {
            let count = PAGES_PER_READ.min((summary.page_count - first) as usize);
            let place = segment.info.place(summary.page_position(first));
            let pages = self
                .file(segment)
                .await?
                .read_at(place.position.into(), count * BLOCK_BYTES)
                .await?;
            for start in (0..count).map(|page| page * BLOCK_BYTES) {
                let (place, page) = (place.after(start), pages.get(start..start + BLOCK_BYTES));
                let entries = page.and_then(|page| index::decode_page(place, page));
                entries
                    .ok_or_else(|| index_damage(segment, place.position))?
                    .iter()
                    .for_each(&mut visit);
                runtime::yield_now().await;
            }
        }
        Ok(())
    }

    async fn page(&self, segment: &Segment, position: u32) -> Result<Rc<[IndexEntry]>> {
        let decode = |block: &[u8]| index::decode_page(segment.info.place(position), block);
        self.load(&self.pages, segment, (position, BLOCK_BYTES), decode).await
    }
}

pub(super) fn index_damage(segment: &Segment, position: u32) -> StorageError {
    StorageError::damaged(segment.info.id, format!("its index is not intact at byte {position}"))
}

/// What one segment has of a partition, seen from an offset.
#[derive(Default)]
struct Probe {
    /// It has entries that end at or before the offset.
    has_earlier: bool,
    /// The first few entries that end after it.
    later: Vec<IndexEntry>,
}

impl Probe {
    /// `entries` are sorted, and `previous` is what comes before them in the index.
    fn new(entries: &[IndexEntry], previous: Option<Bound>, from: Bound) -> Self {
        let first = entries.partition_point(|entry| entry.bound() <= from);
        let previous = first.checked_sub(1).map(|index| entries[index].bound()).or(previous);
        let later = &entries[first..entries.len().min(first + STEP_ENTRIES_MAX)];
        Self {
            has_earlier: previous.is_some_and(|(key, _)| key == from.0),
            later: later[..later.partition_point(|entry| entry.key == from.0)].to_vec(),
        }
    }
}

/// Walks over the entries that one partition had when the cursor was made, in offset order.
pub(super) struct Cursor<'a> {
    log: &'a Log,
    key: PartitionKey,
    group: LogGroup,
    segments: SegmentList,
    /// The segments that can hold what is still to come.
    candidates: Range<usize>,
    /// Until the first step, where to look first. Afterwards the first candidate is the place.
    hint_order: Option<u64>,
    offset: i64,
    end_offset: i64,
    /// Sealed segments with nothing this late are passed over unread.
    pub(super) timestamp_ms_min: i64,
}

impl Log {
    /// A cursor at the first durable entry of a partition that ends after `offset`.
    pub(super) fn cursor(&self, key: PartitionKey, offset: i64) -> Option<Cursor<'_>> {
        let partitions = self.partitions.borrow();
        let partition = partitions.get(&key)?;
        let segments = self.segments.borrow().clone();
        let first = segments.partition_point(|segment| segment.info.order < partition.first_order);
        let end = segments.partition_point(|segment| segment.info.order <= partition.last_order);
        Some(Cursor {
            log: self,
            key,
            group: partition.group,
            segments,
            candidates: first..end,
            hint_order: Some(partition.read_order),
            offset: offset.max(partition.start_offset),
            end_offset: partition.end_offset,
            timestamp_ms_min: i64::MIN,
        })
    }
}

impl Cursor<'_> {
    /// The next few entries, which are all in one segment.
    pub(super) async fn next(&mut self) -> Result<Option<(Rc<Segment>, Vec<IndexEntry>)>> {
        if self.offset >= self.end_offset {
            return Ok(None);
        }
        let mut found = match self.hint_order.take() {
            Some(order) => self.search(order).await,
            None => None,
        };
        // An unreadable index matters only if the offset is not found right after it.
        let mut unreadable = None;
        while found.is_none() && !self.candidates.is_empty() {
            match self.probe(self.candidates.start).await {
                Ok(probe) if !probe.later.is_empty() => found = Some(probe.later),
                outcome => {
                    unreadable = unreadable.or(outcome.err());
                    self.candidates.start += 1;
                }
            }
        }
        let mut entries = found.unwrap_or_default();
        let resumes_at = entries.first().map_or(self.end_offset, |entry| entry.base_offset);
        if let Some(error) = unreadable.filter(|_| resumes_at > self.offset) {
            return Err(error.affecting(self.key, self.offset..resumes_at));
        }
        entries.truncate(entries.partition_point(|entry| entry.base_offset < self.end_offset));
        self.offset = entries.last().map_or(self.end_offset, |entry| entry.end_offset);
        Ok((!entries.is_empty()).then(|| (self.segments[self.candidates.start].clone(), entries)))
    }

    /// Starts from the first candidate rather than searching, as a walk by time has to.
    pub(super) fn skip_search(&mut self) {
        self.hint_order = None;
    }

    /// Bisects the candidates, and drops those that are wholly before the offset. Returns the
    /// entries of the first that is left, if it happened to see them.
    async fn search(&mut self, hint_order: u64) -> Option<Vec<IndexEntry>> {
        let mut high = self.candidates.end;
        let hinted = self.segments.partition_point(|segment| segment.info.order < hint_order);
        let hinted = hinted.max(self.candidates.start);
        let last = high.checked_sub(1).filter(|&last| self.segments[last].summary().is_none());
        // Most readers are at the tail, or go on from where the last one was.
        let mut guesses = last.into_iter().chain([hinted, hinted + 1]);

        while self.candidates.start < high {
            let range = self.candidates.start..high;
            let guess = guesses.find(|guess| range.contains(guess));
            let middle = guess.unwrap_or(range.start.midpoint(range.end));
            high = middle;
            // A segment without the partition says nothing, so the next one is asked.
            for index in middle..range.end {
                let Ok(probe) = self.probe(index).await else { continue };
                match probe.later.first() {
                    Some(first) if probe.has_earlier || first.base_offset <= self.offset => {
                        self.candidates.start = index;
                        return Some(probe.later);
                    }
                    Some(_) => {}
                    None if probe.has_earlier => {
                        (self.candidates.start, high) = (index + 1, range.end)
                    }
                    None => continue,
                }
                break;
            }
        }
        None
    }

    async fn probe(&self, index: usize) -> Result<Probe> {
        let (segment, from) = (&self.segments[index], (self.key, self.offset));
        if !segment.info.groups.contains(self.group) {
            return Ok(Probe::default());
        }
        let Some(summary) = segment.summary() else {
            return Ok(Probe::new(segment.open_index().entries(self.key), None, from));
        };
        if !(summary.first_key..=summary.last_key).contains(&self.key)
            || summary.max_timestamp_ms < self.timestamp_ms_min
        {
            return Ok(Probe::default());
        }
        let cache = &self.log.index_cache;
        let directory = cache.directory(segment, &summary).await?;
        let page = directory.partition_point(|last| *last <= from);
        let previous = page.checked_sub(1).map(|page| directory[page]);
        if page == directory.len() {
            return Ok(Probe::new(&[], previous, from));
        }
        let entries = cache.page(segment, summary.page_position(page as u32)).await?;
        Ok(Probe::new(&entries, previous, from))
    }
}
