//! Loading many entries in partition order, while reading their files in file order.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustc_hash::FxHashMap;

use super::ITEMS_PER_YIELD;
use crate::runtime::{self, Quota};
use crate::storage::error::Result;
use crate::storage::index::IndexEntry;
use crate::storage::read::{blocks_of, stretches, verified};
use crate::storage::segment::{Segment, SegmentId};
use crate::storage::{Log, PartitionKey};

/// Entries are sorted by position within parts of a file this large, so that no sort takes long.
const BUCKET_BYTES: u32 = 256 << 10;
const ZEROED_BYTES_PER_YIELD: usize = 1 << 20;
const READS_IN_FLIGHT_MAX: usize = 4;
/// What an entry takes in a window besides its payload.
const ENTRY_OVERHEAD_BYTES: usize = 2 * size_of::<IndexEntry>() + 16;

struct Bucket {
    segment: Rc<Segment>,
    /// Each with the place of its payload in the window.
    entries: Vec<(IndexEntry, usize)>,
}

/// Entries that are loaded together.
#[derive(Default)]
pub(super) struct Window {
    entries: Vec<IndexEntry>,
    buckets: BTreeMap<(SegmentId, u32), Bucket>,
    payload_bytes: usize,
}

impl Window {
    pub(super) fn push(&mut self, segment: &Rc<Segment>, entry: IndexEntry) {
        let bucket = self.buckets.entry((segment.info.id, entry.position / BUCKET_BYTES));
        let bucket =
            bucket.or_insert_with(|| Bucket { segment: segment.clone(), entries: Vec::new() });
        bucket.entries.push((entry, self.payload_bytes));
        self.entries.push(entry);
        self.payload_bytes += entry.payload_bytes as usize;
    }

    /// The memory that loading it takes.
    pub(super) fn size_bytes(&self) -> usize {
        self.payload_bytes + self.entries.len() * ENTRY_OVERHEAD_BYTES
    }

    /// The entries in the order they were pushed, each with its verified payload.
    pub(super) async fn load(
        self,
        log: &Log,
    ) -> Result<impl Iterator<Item = (IndexEntry, Bytes)> + use<>> {
        let reads = self.buckets.into_values().flat_map(|Bucket { segment, mut entries }| {
            entries.sort_unstable_by_key(|(entry, _)| entry.position);
            let sorted: Vec<_> = entries.iter().map(|(entry, _)| *entry).collect();
            let mut entries = entries.into_iter();
            let read = |stretch: &[IndexEntry]| {
                (
                    segment.clone(),
                    blocks_of(stretch),
                    Vec::from_iter(entries.by_ref().take(stretch.len())),
                )
            };
            stretches(&sorted).map(read).collect::<Vec<_>>()
        });
        let reads = stream::iter(reads).map(async |(segment, blocks, entries)| {
            let file = log.index_cache.file(&segment).await?;
            let bytes = file.read_at(blocks.start.into(), blocks.len()).await?;
            Result::<_>::Ok((segment, blocks.start, bytes, entries))
        });

        let (mut reads, mut quota) =
            (reads.buffered(READS_IN_FLIGHT_MAX), Quota::new(ITEMS_PER_YIELD));
        let mut payloads = zeroed(self.payload_bytes).await;
        while let Some((segment, position, blocks, entries)) = reads.try_next().await? {
            for (entry, start) in entries {
                let payload = verified(&segment, &entry, position, &blocks)?;
                payloads[start..start + payload.len()].copy_from_slice(payload);
                quota.spend(cost(payload)).await;
            }
        }
        let mut payloads = Bytes::from(payloads);
        Ok(self
            .entries
            .into_iter()
            .map(move |entry| (entry, payloads.split_to(entry.payload_bytes as usize))))
    }
}

/// Loads the entries of some partitions in turn, a window at a time.
pub(super) struct Source<'a> {
    log: &'a Log,
    /// What is left, last first: partition, offset and end offset.
    ranges: Vec<(PartitionKey, i64, i64)>,
    /// The size of the entries so far in each segment.
    visited: FxHashMap<SegmentId, (Rc<Segment>, u64)>,
}

impl<'a> Source<'a> {
    /// Each range is a partition, a first offset and an end offset.
    pub(super) fn new(
        log: &'a Log,
        ranges: impl DoubleEndedIterator<Item = (PartitionKey, i64, i64)>,
    ) -> Self {
        Self { log, ranges: ranges.rev().collect(), visited: FxHashMap::default() }
    }

    /// Counts all that has been loaded as dead.
    pub(super) fn free_visited(self) {
        self.visited.into_values().for_each(|(segment, bytes)| segment.usage.free(bytes));
    }

    pub(super) async fn next(
        &mut self,
    ) -> Result<Option<impl Iterator<Item = (IndexEntry, Bytes)> + use<>>> {
        let mut window = Window::default();
        while let Some((key, offset, end_offset)) = self.ranges.last_mut() {
            let mut cursor = self.log.cursor(*key, *offset);
            while let Some(cursor) = cursor.as_mut().filter(|_| offset < end_offset)
                && let Some((segment, entries)) = cursor.next().await?
            {
                let visited =
                    self.visited.entry(segment.info.id).or_insert_with(|| (segment.clone(), 0));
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

/// Clearing memory, or touching it for the first time, takes too long to do for a window at once.
async fn zeroed(size_bytes: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_bytes);
    for start in (0..size_bytes).step_by(ZEROED_BYTES_PER_YIELD) {
        if start > 0 {
            runtime::yield_now().await;
        }
        bytes.resize(size_bytes.min(start + ZEROED_BYTES_PER_YIELD), 0);
    }
    bytes
}

/// What checking or copying a payload counts as, against [`ITEMS_PER_YIELD`].
pub(super) fn cost(payload: &[u8]) -> usize {
    2 + payload.len() / 256
}
