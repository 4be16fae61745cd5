//! What is known about a segment without reading it.

use std::cell::{Cell, Ref, RefCell};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Buf, BufMut, Bytes};

use super::StorageError;
use super::clean::Usage;
use super::error::Result;
use super::format::{Magic, Place};
use super::index::{IndexEntry, IndexSummary, IndexWriter, OpenIndex};
use super::key::GroupSet;
use crate::runtime::{BLOCK_BYTES, Quota};

/// A segment's first block is its header.
pub(super) const DATA_POSITION: u32 = BLOCK_BYTES as u32;

/// Leaves room between the orders of journal segments for those that compaction puts there.
pub(super) const ORDER_STEP_BITS: u32 = 20;
const INDEX_ENTRIES_PER_YIELD: usize = 1024;

/// Names a segment, and displays as the name of its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SegmentId {
    /// The shard that wrote it. After a change of core count, others may read it.
    pub(super) shard: u16,
    pub(super) number: u64,
    /// Made by a rewrite, as opposed to written as journal.
    pub(super) sorted: bool,
}

impl SegmentId {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.split_once('.')?;
        let (shard, number) = stem.split_once('-')?;
        let sorted = extension == "sorted";
        let id = Self { shard: shard.parse().ok()?, number: number.parse().ok()?, sorted };
        (id.to_string() == name).then_some(id)
    }

    /// The segment's first block.
    pub(super) fn header(self, salt: u32) -> Bytes {
        let mut body = Vec::new();
        body.put_u64_le(self.number);
        body.put_u16_le(self.shard);
        body.put_u32_le(salt);
        Magic::SEGMENT.wrap(&body)
    }

    /// The salt in the segment's first block.
    pub(super) fn salt(self, header: Bytes) -> Result<u32> {
        // The layout has settled the format version, so another one here is damage too.
        let body = Magic::SEGMENT.unwrap(self, header);
        let mut body = body.map_err(|_| StorageError::damaged(self, "its header is not intact"))?;
        if body.len() != 14 || (body.get_u64_le(), body.get_u16_le()) != (self.number, self.shard) {
            return Err(StorageError::damaged(self, "its header is that of another segment"));
        }
        Ok(body.get_u32_le())
    }
}

impl fmt::Display for SegmentId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extension = if self.sorted { "sorted" } else { "journal" };
        write!(formatter, "{:03}-{:012}.{extension}", self.shard, self.number)
    }
}

/// What never changes about a segment, for the shard that lists it.
#[derive(Clone, Debug)]
pub(super) struct SegmentInfo {
    pub(super) id: SegmentId,
    pub(super) salt: u32,
    /// A partition's offsets rise with the order of the segments that hold them. Segments of equal
    /// order have no group in common.
    pub(super) order: u64,
    /// The groups whose entries count. Others' are another shard's, or have been copied elsewhere.
    pub(super) groups: GroupSet,
    pub(super) claim: Claim,
}

/// Counts the shards whose checkpoints list a segment. The last to let go removes the file.
///
/// Dropping it lets go of nothing, because a shard that fails or stops still has its checkpoint.
#[derive(Clone, Debug, Default)]
pub(super) struct Claim {
    /// How many there are besides one.
    others: Arc<AtomicUsize>,
}

impl Claim {
    /// The claim of one more shard.
    pub(super) fn share(&self) -> Self {
        self.others.fetch_add(1, Ordering::AcqRel);
        self.clone()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.others.load(Ordering::Acquire) > 0
    }

    /// Returns whether this was the last.
    pub(super) fn release(self) -> bool {
        self.others.fetch_update(Ordering::AcqRel, Ordering::Acquire, |n| n.checked_sub(1)).is_err()
    }
}

impl SegmentInfo {
    pub(super) fn journal(id: SegmentId, salt: u32, groups: GroupSet) -> Self {
        Self { id, salt, order: id.number << ORDER_STEP_BITS, groups, claim: Claim::default() }
    }

    pub(super) fn place(&self, position: u32) -> Place {
        Place { salt: self.salt, position }
    }
}

/// A segment in a shard's list. Its file stays for as long as somebody holds this.
#[derive(Debug)]
pub(super) struct Segment {
    pub(super) info: SegmentInfo,
    /// Empty once sealed.
    pub(super) open_index: RefCell<OpenIndex>,
    pub(super) usage: Usage,
    /// Set once sealed.
    summary: Cell<Option<IndexSummary>>,
}

impl Segment {
    pub(super) fn new(info: SegmentInfo, summary: Option<IndexSummary>) -> Self {
        Self {
            info,
            open_index: RefCell::default(),
            usage: Usage::default(),
            summary: Cell::new(summary),
        }
    }

    pub(super) fn summary(&self) -> Option<IndexSummary> {
        self.summary.get()
    }

    pub(super) fn open_index(&self) -> Ref<'_, OpenIndex> {
        self.open_index.borrow()
    }

    /// Visits the open index in order, and lets other tasks run in between.
    pub(super) async fn visit_open_index(&self, mut visit: impl FnMut(&IndexEntry)) {
        let mut quota = Quota::new(INDEX_ENTRIES_PER_YIELD);
        let keys = self.open_index().sorted_keys();
        for key in keys {
            for start in (0..).step_by(INDEX_ENTRIES_PER_YIELD) {
                let count = {
                    let index = self.open_index();
                    let entries =
                        index.entries(key).iter().skip(start).take(INDEX_ENTRIES_PER_YIELD);
                    entries.map(&mut visit).count()
                };
                quota.spend(count).await;
                if count < INDEX_ENTRIES_PER_YIELD {
                    break;
                }
            }
        }
    }

    /// Encodes the open index, to which nothing is added any more.
    pub(super) async fn encode_index(&self) -> IndexWriter {
        let mut writer = IndexWriter::default();
        self.visit_open_index(|entry| writer.push(entry)).await;
        writer
    }

    /// Switches readers to the index in the file.
    pub(super) fn mark_sealed(&self, summary: IndexSummary) {
        self.summary.set(Some(summary));
        self.open_index.take();
        self.usage.note_sealed();
    }
}
