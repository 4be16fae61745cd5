//! What a shard keeps in memory for each partition that has ever been written to.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::format::Trim;
use super::index::IndexEntry;
use super::producers::{Producers, StampedBatch};
use super::{LogGroup, PartitionKey};
use crate::record::BatchHeader;

pub(super) type Partitions = FxHashMap<PartitionKey, Partition>;

/// The extent of a partition, as readers see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartitionStatus {
    /// Records before this offset have been deleted.
    pub start_offset: i64,
    /// The offset after the last durable record.
    pub end_offset: i64,
    /// The size of the stored batches.
    pub size_bytes: u64,
}

/// Compaction had seen all the tombstones before `offset` by `time_ms`. Their retention counts from
/// then, and not from their timestamps, which their producers chose.
#[derive(Clone, Copy, Debug)]
pub(super) struct Horizon {
    pub(super) offset: i64,
    pub(super) time_ms: i64,
}

/// Except for `end_offset`, this includes batches that are proposed and not yet durable.
#[derive(Clone, Debug, Default)]
pub(super) struct Partition {
    pub(super) group: LogGroup,
    pub(super) start_offset: i64,
    pub(super) end_offset: i64,
    pub(super) next_offset: i64,
    pub(super) size_bytes: u64,
    /// Before this offset, no key occurs twice.
    pub(super) compacted_offset: i64,
    /// The size of the batches before `compacted_offset`.
    pub(super) compacted_bytes: u64,
    /// When the last pass of compaction began, or 0 if there has been none since the start.
    pub(super) compacted_at_ms: i64,
    /// Set while compaction has tombstones to remove.
    pub(super) horizon: Option<Horizon>,
    /// Compaction has failed, and is not to be tried again before this.
    pub(super) compact_from: Duration,
    /// The timestamp and size of the first entry, once retention has found that it stays.
    pub(super) oldest: Option<(i64, u32)>,
    /// Only segments of an order from `first_order` to `last_order` hold batches that count.
    pub(super) first_order: u64,
    pub(super) last_order: u64,
    /// The order of the sealed segment last read from, where the next cold read probably starts.
    pub(super) read_order: u64,
    pub(super) producers: Producers,
}

impl Partition {
    pub(super) fn new(group: LogGroup) -> Self {
        Self { group, ..Self::default() }
    }

    pub(super) fn status(&self) -> PartitionStatus {
        let Self { start_offset, end_offset, size_bytes, .. } = *self;
        PartitionStatus { start_offset, end_offset, size_bytes }
    }

    /// Takes in a batch that `entry` describes, in a segment of `order`. Recovery can repeat one
    /// that the checkpoint knows of already, which changes nothing.
    pub(super) fn add(
        &mut self,
        entry: &IndexEntry,
        batch: BatchHeader<'_>,
        order: u64,
        now_ms: i64,
    ) {
        if entry.base_offset < self.next_offset {
            return;
        }
        if self.start_offset == self.next_offset {
            self.first_order = order;
        }
        self.last_order = order;
        self.next_offset = entry.end_offset;
        self.size_bytes += u64::from(entry.payload_bytes);
        if let Some(stamp) = batch.producer() {
            self.producers.record(StampedBatch {
                stamp,
                record_count: batch.offset_count(),
                base_offset: entry.base_offset,
                seen_at_ms: now_ms,
            });
        }
    }

    /// Like [`Self::add`], this can be repeated.
    pub(super) fn trim(&mut self, trim: Trim) {
        if trim.start_offset > self.start_offset {
            self.start_offset = trim.start_offset;
            self.oldest = None;
            self.size_bytes = self.size_bytes.saturating_sub(trim.freed_bytes);
            self.compacted_bytes = self.compacted_bytes.saturating_sub(trim.freed_bytes);
        }
    }
}
