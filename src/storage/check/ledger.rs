//! Following each partition's offsets through the segments, to say which of them are damaged.

use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;

use super::contents::{Contents, Piece};
use super::journal::UnknownEnds;
use super::{Damage, Fate, Findings};
use crate::storage::key::GroupSet;
use crate::storage::partition::Partitions;
use crate::storage::segment::Segment;
use crate::storage::{PartitionKey, format};

/// Where entries may have gone without a trace. Elsewhere, a gap in the offsets is the work of
/// compaction or of an earlier repair.
#[derive(Clone)]
pub(super) struct Doubt {
    pub(super) file: String,
    pub(super) orders: RangeInclusive<u64>,
    pub(super) groups: GroupSet,
    pub(super) keys: RangeInclusive<PartitionKey>,
}

/// What has been seen of a partition.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// The end of its last entry, and the order of the segment that has it.
    seen_offset: i64,
    seen_order: u64,
    /// The end of its last intact batch.
    pub(super) stored_offset: i64,
    /// The sizes that it has after a repair.
    pub(super) size_bytes: u64,
    pub(super) compacted_bytes: u64,
}

pub(super) type Tallies = FxHashMap<PartitionKey, Tally>;

pub(super) struct Ledger<'a> {
    partitions: &'a Partitions,
    unknown_ends: &'a UnknownEnds,
    doubts: Vec<Doubt>,
    pub(super) tallies: Tallies,
    pub(super) damage: Vec<Damage>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(partitions: &'a Partitions, findings: &'a Findings) -> Self {
        Self {
            partitions,
            unknown_ends: &findings.unknown_ends,
            doubts: findings.doubts.clone(),
            tallies: Tallies::default(),
            damage: Vec::new(),
        }
    }

    /// Takes in the next segment in order.
    pub(super) fn add(&mut self, segment: &Segment, contents: &Contents) {
        let (file, order) = (segment.info.id.to_string(), segment.info.order);
        self.damage.extend(contents.faults.iter().cloned().map(Damage::Structure));
        if let Some(summary) = segment.summary().filter(|_| contents.is_incomplete) {
            let (groups, keys) = (segment.info.groups, summary.first_key..=summary.last_key);
            self.doubts.push(Doubt { file: file.clone(), orders: order..=order, groups, keys });
        }
        let is_replaced = contents.is_to_be_replaced(segment);
        for piece in &contents.pieces {
            let key = piece.entry.key;
            self.note_gap(key, piece.entry.base_offset, order);
            if !piece.is_readable {
                self.note_unreadable(&file, piece);
            }
            let (partition, tally) = (&self.partitions[&key], self.tallies.entry(key).or_default());
            (tally.seen_offset, tally.seen_order) = (piece.entry.end_offset, order);
            for (header, batch) in piece.saved.iter().flat_map(|bytes| format::batches(bytes)) {
                let end_offset = header.end_offset();
                let is_kept = !is_replaced || end_offset > partition.start_offset;
                let size_bytes = if is_kept { batch.len() as u64 } else { 0 };
                tally.stored_offset = end_offset;
                tally.size_bytes += size_bytes;
                if end_offset <= partition.compacted_offset {
                    tally.compacted_bytes += size_bytes;
                }
            }
        }
    }

    /// Accounts for the end of a partition, once all its segments have been added.
    pub(super) fn close(&mut self, key: PartitionKey) {
        let partition = &self.partitions[&key];
        let end_offset = partition.next_offset;
        self.note_gap(key, end_offset, partition.last_order);
        if let Some((safe_offset, file)) = self.unknown_ends.get(key, partition) {
            self.note(file, key, end_offset..safe_offset, Fate::Unknown);
        }
    }

    /// The partition goes on at `offset` in a segment of `order`.
    fn note_gap(&mut self, key: PartitionKey, offset: i64, order: u64) {
        let (partition, tally) = (&self.partitions[&key], self.tallies.entry(key).or_default());
        let offsets = tally.seen_offset..offset;
        if offsets.is_empty() {
            return;
        }
        let since_order = tally.seen_order.max(partition.first_order);
        let doubts = self.doubts.iter().filter(|doubt| {
            *doubt.orders.start() <= order
                && *doubt.orders.end() >= since_order
                && doubt.groups.contains(partition.group)
                && doubt.keys.contains(&key)
        });
        let files: Vec<_> = doubts.map(|doubt| doubt.file.as_str()).collect();
        if !files.is_empty() {
            self.note(&files.join(" or "), key, offsets, Fate::Lost);
        }
    }

    fn note_unreadable(&mut self, file: &str, Piece { entry, saved, .. }: &Piece) {
        if saved.iter().map(|bytes| bytes.len()).sum::<usize>() == entry.payload_bytes as usize {
            return self.note(file, entry.key, entry.base_offset..entry.end_offset, Fate::Saved);
        }
        let mut offset = entry.base_offset;
        for (header, _) in saved.iter().flat_map(|bytes| format::batches(bytes)) {
            self.note(file, entry.key, offset..header.base_offset(), Fate::Lost);
            offset = header.end_offset();
            self.note(file, entry.key, header.base_offset()..offset, Fate::Saved);
        }
        self.note(file, entry.key, offset..entry.end_offset, Fate::Lost);
    }

    /// Adds the part of `offsets` that has not been deleted, to the last finding if it continues it.
    fn note(&mut self, file: &str, key: PartitionKey, offsets: Range<i64>, fate: Fate) {
        let offsets = offsets.start.max(self.partitions[&key].start_offset)..offsets.end;
        match self.damage.last_mut() {
            _ if offsets.is_empty() => {}
            Some(Damage::Records {
                file: last_file,
                key: last_key,
                offsets: last,
                fate: last_fate,
            }) if (last_file.as_str(), *last_key, last.end, *last_fate)
                == (file, key, offsets.start, fate) =>
            {
                last.end = offsets.end;
            }
            _ => self.damage.push(Damage::Records { file: file.to_owned(), key, offsets, fate }),
        }
    }
}
