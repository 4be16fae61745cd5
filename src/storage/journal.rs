//! The commits that are being filled or wait to be written, and where in which segment they go.
//!
//! This does no I/O. Entries go into the open commit, and the writer takes whatever has gathered
//! each time it is free, so the size of a commit follows the load and there is no timer.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};

use super::checkpoint::{JournalPosition, ShardId};
use super::format::{CommitHeader, EntryHeader, EntryKind};
use super::segment::{DATA_POSITION, Segment, SegmentId, SegmentInfo};
use super::tail::{Arena, ArenaMeter};
use super::{LogGroup, PartitionKey, Settings};
use crate::runtime::{self, BLOCK_BYTES, pad_to_block};

/// A single node leads every group, for ever, in this term.
pub(super) const TERM: u32 = 1;

const ARENA_BYTES_MAX: usize = 2 << 20;

/// A segment of the journal that no checkpoint lists yet.
pub(super) struct Unsealed {
    pub(super) segment: Rc<Segment>,
    pub(super) first_sequence: u64,
    /// Where its next commit would go.
    pub(super) end_position: u32,
    entry_count: usize,
}

struct Commit {
    segment: Rc<Segment>,
    position: u32,
    sequence: u64,
    entry_bytes: u32,
    /// Whole blocks, with room for the header at the front.
    blocks: BytesMut,
    arena: Arena,
    ends: Vec<(PartitionKey, i64)>,
}

/// Commits that follow each other in one segment, for one write.
pub(super) struct Write {
    pub(super) segment: Rc<Segment>,
    pub(super) position: u32,
    pub(super) commits: Vec<Bytes>,
    pub(super) last_sequence: u64,
    /// The end offsets that partitions have once this is durable.
    pub(super) ends: Vec<(PartitionKey, i64)>,
}

pub(super) struct Journal {
    shard: ShardId,
    settings: Settings,
    meter: ArenaMeter,
    /// Oldest first. The last is the active one, and is always there.
    unsealed: VecDeque<Unsealed>,
    /// The segment after the active one, once its file is being prepared.
    upcoming: Option<SegmentInfo>,
    next_number: u64,
    /// Holds the open commit, or nothing. Its spare capacity is the rest of `arena`.
    open: BytesMut,
    open_ends: Vec<(PartitionKey, i64)>,
    arena: Arena,
    closed: VecDeque<Commit>,
    /// The sequence of the open commit, or of the next to be opened.
    next_sequence: u64,
    durable_sequence: u64,
    /// The latest commit with entries, if no later one says that it is durable.
    unvouched_sequence: Option<u64>,
    group_indexes: [u64; LogGroup::COUNT],
}

impl Journal {
    /// Goes on from a fully recovered `position`, in a new segment.
    pub(super) fn new(
        shard: ShardId,
        settings: Settings,
        position: &JournalPosition,
        meter: ArenaMeter,
    ) -> Self {
        let mut journal = Self {
            shard,
            settings,
            unsealed: VecDeque::new(),
            upcoming: None,
            next_number: position.next_number,
            open: BytesMut::new(),
            open_ends: Vec::new(),
            arena: meter.charge(0),
            meter,
            closed: VecDeque::new(),
            next_sequence: position.replay_sequence,
            durable_sequence: position.replay_sequence - 1,
            unvouched_sequence: None,
            group_indexes: position.group_indexes,
        };
        journal.roll();
        journal
    }

    pub(super) fn active(&self) -> &Unsealed {
        self.unsealed.back().expect("there is always an active segment")
    }

    fn active_mut(&mut self) -> &mut Unsealed {
        self.unsealed.back_mut().expect("there is always an active segment")
    }

    /// The segment that the next [`Self::roll`] makes active.
    pub(super) fn upcoming(&mut self) -> SegmentInfo {
        let info = self.upcoming.take().unwrap_or_else(|| {
            let id = self.new_segment_id(false);
            SegmentInfo::journal(id, runtime::random() as u32, self.shard.groups())
        });
        self.upcoming.insert(info).clone()
    }

    pub(super) fn new_segment_id(&mut self, sorted: bool) -> SegmentId {
        self.next_number += 1;
        SegmentId { shard: self.shard.index, number: self.next_number - 1, sorted }
    }

    /// Ends the active segment, so that it can be sealed once its commits are durable.
    pub(super) fn roll(&mut self) {
        self.close_commit();
        let segment = Rc::new(Segment::new(self.upcoming(), None));
        self.upcoming = None;
        self.unsealed.push_back(Unsealed {
            segment,
            first_sequence: self.next_sequence,
            end_position: DATA_POSITION,
            entry_count: 0,
        });
    }

    /// Whether nothing has been put into the active segment.
    pub(super) fn is_active_empty(&self) -> bool {
        self.open.is_empty() && self.active().end_position == DATA_POSITION
    }

    /// Whether the active segment must be rolled before an entry with this payload.
    pub(super) fn is_full_for(&self, payload_bytes: usize) -> bool {
        let (active, segment_bytes) = (self.active(), self.settings.segment_bytes);
        let used_bytes = active.end_position as usize + self.open.len();
        !self.is_active_empty()
            && (used_bytes + EntryHeader::BYTES + payload_bytes > segment_bytes
                || active.entry_count >= self.settings.segment_entries_max())
    }

    /// Adds an entry to the open commit, in the active segment, and returns its position. `finish`
    /// may change the copy of the payload.
    pub(super) fn push(
        &mut self,
        kind: EntryKind,
        (key, group): (PartitionKey, LogGroup),
        payload: &[u8],
        finish: impl FnOnce(&mut [u8]),
    ) -> u32 {
        self.make_room(EntryHeader::BYTES + payload.len());
        let index = &mut self.group_indexes[usize::from(group.0)];
        *index += 1;
        let header = EntryHeader { kind, key, group, term: TERM, index: *index };
        let active = self.active_mut();
        active.entry_count += 1;
        let place = active.segment.info.place(active.end_position).after(self.open.len());
        header.append(place, &mut self.open, payload, finish);
        self.unvouched_sequence = Some(self.next_sequence);
        place.position
    }

    /// Notes the end offset that a partition has once the last entry is durable.
    pub(super) fn note_end(&mut self, key: PartitionKey, end_offset: i64) {
        self.open_ends.push((key, end_offset));
    }

    /// Leaves a commit open with room for `bytes` more, and for its padding.
    pub(super) fn make_room(&mut self, bytes: usize) {
        let needed =
            |used: usize| (used.max(CommitHeader::BYTES) + bytes).next_multiple_of(BLOCK_BYTES);
        if needed(self.open.len()) > self.open.capacity() {
            self.close_commit();
            let usual_bytes = ARENA_BYTES_MAX.min(self.settings.tail_bytes / 4);
            let capacity = needed(0).max(usual_bytes.saturating_sub(BLOCK_BYTES));
            self.open = runtime::aligned_buffer(capacity);
            // Spare capacity depends on the address, which must not decide where commits end.
            drop(self.open.split_off(capacity));
            self.arena = self.meter.charge(capacity);
        }
        if self.open.is_empty() {
            self.open.resize(CommitHeader::BYTES, 0);
        }
    }

    fn close_commit(&mut self) {
        let Some(entry_bytes) = self.open.len().checked_sub(CommitHeader::BYTES) else { return };
        pad_to_block(&mut self.open);
        let blocks = self.open.split();
        let active = self.active_mut();
        let (segment, position) = (active.segment.clone(), active.end_position);
        active.end_position += blocks.len() as u32;
        let ends = Vec::with_capacity(self.open_ends.len());
        self.closed.push_back(Commit {
            segment,
            position,
            sequence: self.next_sequence,
            entry_bytes: entry_bytes as u32,
            blocks,
            arena: self.arena.clone(),
            ends: std::mem::replace(&mut self.open_ends, ends),
        });
        self.next_sequence += 1;
    }

    /// If the last entries are durable and nothing on disk says so, opens an empty commit that will.
    /// Without it, recovery could not tell damage to them from a torn write.
    pub(super) fn vouch(&mut self) {
        if self.unvouched_sequence.take_if(|last| *last <= self.durable_sequence).is_some() {
            self.make_room(0);
        }
    }

    /// Takes the oldest commits that are not written yet. One write is under way at a time.
    pub(super) fn take_write(&mut self) -> Option<Write> {
        self.close_commit();
        let first = self.closed.front()?;
        let mut write = Write {
            segment: first.segment.clone(),
            position: first.position,
            commits: Vec::new(),
            last_sequence: 0,
            ends: Vec::new(),
        };
        while let Some(mut commit) =
            self.closed.pop_front_if(|c| Rc::ptr_eq(&c.segment, &write.segment))
        {
            let header = CommitHeader {
                segment_number: commit.segment.info.id.number,
                sequence: commit.sequence,
                durable_sequence: self.durable_sequence,
                entry_bytes: commit.entry_bytes,
            };
            header.encode(commit.segment.info.place(commit.position), &mut commit.blocks);
            write.commits.push(commit.arena.freeze(commit.blocks));
            write.last_sequence = commit.sequence;
            if write.ends.is_empty() {
                write.ends = commit.ends;
            } else {
                write.ends.extend(commit.ends);
            }
        }
        Some(write)
    }

    pub(super) fn mark_durable(&mut self, sequence: u64) {
        self.durable_sequence = sequence;
    }

    pub(super) fn durable_sequence(&self) -> u64 {
        self.durable_sequence
    }

    /// The commit that holds the latest entry.
    pub(super) fn proposed_sequence(&self) -> u64 {
        self.next_sequence - u64::from(self.open.is_empty())
    }

    /// The oldest segment that has ended, if all its commits are durable.
    pub(super) fn sealable(&self) -> Option<&Unsealed> {
        let next = self.unsealed.get(1)?;
        self.unsealed.front().filter(|_| next.first_sequence <= self.durable_sequence + 1)
    }

    /// How many segments before one of `order` are waiting to be sealed.
    pub(super) fn unsealed_before(&self, order: u64) -> usize {
        self.unsealed.partition_point(|other| other.segment.info.order < order)
    }

    pub(super) fn mark_sealed(&mut self) {
        self.unsealed.pop_front();
    }

    /// Where recovery would have to start, given the segments that are sealed now.
    pub(super) fn position(&self) -> JournalPosition {
        let oldest = self.unsealed.front().unwrap_or_else(|| self.active());
        JournalPosition {
            replay_number: oldest.segment.info.id.number,
            replay_sequence: oldest.first_sequence,
            durable_sequence: self.proposed_sequence(),
            next_number: self.next_number,
            group_indexes: self.group_indexes,
        }
    }
}
