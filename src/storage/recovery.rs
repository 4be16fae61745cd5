//! Bringing a shard's checkpoint up to the end of its journal.
//!
//! Commits are replayed in sequence until one is missing or imperfect. What happens then depends on
//! whether it is *vouched for*: whether a later commit, or the checkpoint, says that it was durable.
//!
//! | The commit                 | Not vouched for          | Vouched for                        |
//! |----------------------------|--------------------------|------------------------------------|
//! | is missing                 | the end of the journal   | refuse to start                    |
//! | has a bad entry header     | torn: save it and cut it | refuse to start: its offsets are   |
//! |                            |                          | unknown, and could be reused       |
//! | has only bad records       | torn: save it and cut it | keep it: reading them is an error  |
//!
//! Everything kept is flushed and sealed, and the journal goes on in a new segment.

use std::ops::Range;

use super::StorageError;
use super::checkpoint::Checkpoint;
use super::error::Result;
use super::files::Files;
use super::format::{Entry, EntryKind, Magic, Place, Trim};
use super::index::IndexEntry;
use super::partition::Partition;
use super::scan::{Condition, Scanner, WINDOW_BYTES, salvage};
use super::segment::{DATA_POSITION, Segment, SegmentId, SegmentInfo};
use crate::record::BatchHeader;
use crate::runtime::{self, BLOCK_BYTES};

/// Replays `journals` onto `checkpoint`, and stores the result as the shard's new checkpoint.
pub(super) async fn recover(
    files: &Files,
    checkpoint: Checkpoint,
    journals: &[SegmentId],
) -> Result<Checkpoint> {
    let mut recovery = Recovery::new(files, checkpoint, None);
    let empty = recovery.replay(journals).await?;
    let Recovery { mut checkpoint, next_sequence, .. } = recovery;

    // After a clean stop nothing is written, so even a full disk can be opened and read.
    if next_sequence > checkpoint.journal.replay_sequence {
        let journal = &mut checkpoint.journal;
        journal.replay_number = journal.next_number;
        journal.replay_sequence = next_sequence;
        journal.durable_sequence = next_sequence - 1;
        checkpoint.store(files).await?;
    }
    for id in empty {
        files.remove(id).await?;
    }
    for partition in checkpoint.partitions.values_mut() {
        partition.end_offset = partition.next_offset;
    }
    Ok(checkpoint)
}

/// What recovery would make of a journal.
#[derive(Default)]
pub(super) struct Rehearsal {
    /// Unsealed, each with the index of what it keeps.
    pub(super) segments: Vec<Segment>,
    /// The segments that end in an incomplete write.
    pub(super) torn: Vec<SegmentId>,
}

/// Like [`recover`], and fails where that does, but writes nothing.
pub(super) async fn rehearse(
    files: &Files,
    checkpoint: Checkpoint,
    journals: &[SegmentId],
) -> Result<(Checkpoint, Rehearsal)> {
    let mut recovery = Recovery::new(files, checkpoint, Some(Rehearsal::default()));
    recovery.replay(journals).await?;
    Ok((recovery.checkpoint, recovery.rehearsal.unwrap_or_default()))
}

struct Recovery<'a> {
    /// If set, it takes the place of every write.
    rehearsal: Option<Rehearsal>,
    files: &'a Files,
    checkpoint: Checkpoint,
    next_sequence: u64,
    /// The latest commit that is known to have been durable.
    vouched_sequence: u64,
}

impl<'a> Recovery<'a> {
    fn new(files: &'a Files, checkpoint: Checkpoint, rehearsal: Option<Rehearsal>) -> Self {
        Self {
            rehearsal,
            files,
            next_sequence: checkpoint.journal.replay_sequence,
            vouched_sequence: checkpoint.journal.durable_sequence,
            checkpoint,
        }
    }

    /// Returns the segments that have no batches.
    async fn replay(&mut self, journals: &[SegmentId]) -> Result<Vec<SegmentId>> {
        let mut empty = Vec::new();
        for (index, &id) in journals.iter().enumerate() {
            if !self.replay_segment(id, &journals[index + 1..]).await? {
                empty.push(id);
            }
        }
        if self.is_next_vouched_for() {
            let what = format!("the journal segment with commit {} is missing", self.next_sequence);
            return Err(StorageError::damaged(self.checkpoint.shard.checkpoint_name(), what));
        }
        Ok(empty)
    }

    /// Replays and seals one segment. Returns whether it has any batches.
    async fn replay_segment(&mut self, id: SegmentId, later: &[SegmentId]) -> Result<bool> {
        let mut scanner = Scanner::open(self.files, id).await?;
        let info = SegmentInfo::journal(id, scanner.salt, self.checkpoint.shard.groups());
        let segment = Segment::new(info, None);

        let (mut position, mut last_write_position) = (DATA_POSITION, DATA_POSITION);
        while let Some(commit) = scanner.commit_at(position).await?
            && commit.header.sequence == self.next_sequence
        {
            let (entries, condition) = commit.entries();
            if condition == Condition::BadRecords && !self.is_next_vouched_for() {
                self.search(&mut scanner, position, later).await?;
                self.store_vouch().await?;
            }
            match condition {
                Condition::Intact => {}
                Condition::BadRecords if self.is_next_vouched_for() => report(id, &entries),
                _ => break,
            }
            entries.iter().for_each(|entry| apply(&mut self.checkpoint, &segment, entry));
            if commit.header.durable_sequence + 1 == self.next_sequence {
                last_write_position = position;
            }
            self.next_sequence += 1;
            position = commit.end_position();
        }

        if !self.continues_in(later.first()).await? {
            self.end_at(&mut scanner, position, later).await?;
            if self.rehearsal.is_none() && self.vouched_sequence + 1 < self.next_sequence {
                write_again(&mut scanner, last_write_position..position).await?;
            }
        }
        if let Some(rehearsal) = &mut self.rehearsal {
            rehearsal.segments.push(segment);
            return Ok(true);
        }
        let summary =
            scanner.file.seal(&segment.info, position, segment.encode_index().await).await?;
        self.checkpoint.segments.extend(summary.map(|summary| (segment.info, summary)));
        Ok(summary.is_some())
    }

    /// The commit that vouches may itself be cut, and a crash must not lose its word with it.
    async fn store_vouch(&self) -> Result<()> {
        if !self.is_next_vouched_for() || self.rehearsal.is_some() {
            return Ok(());
        }
        let mut stored = Checkpoint::load(self.files, self.checkpoint.shard).await?;
        stored.journal.durable_sequence = self.vouched_sequence;
        stored.store(self.files).await
    }

    fn is_next_vouched_for(&self) -> bool {
        self.vouched_sequence >= self.next_sequence
    }

    async fn continues_in(&self, next: Option<&SegmentId>) -> Result<bool> {
        let Some(&next) = next else { return Ok(false) };
        let first = Scanner::open(self.files, next).await?.commit_at(DATA_POSITION).await?;
        Ok(first.is_some_and(|commit| commit.header.sequence == self.next_sequence))
    }

    /// Makes sure that nothing acknowledged lies at or after `position`, and saves what does.
    async fn end_at(
        &mut self,
        scanner: &mut Scanner,
        position: u32,
        later: &[SegmentId],
    ) -> Result<()> {
        let mut end = self.search(scanner, position, later).await?;
        if self.is_next_vouched_for() {
            let what = format!(
                "commit {} was acknowledged, and is not intact at byte {position} or in the next segment",
                self.next_sequence
            );
            return Err(StorageError::damaged(scanner.id, what));
        }
        // Entries whose commit header is lost are torn too. Without them, nothing shows a write.
        loop {
            let (place, bytes) = (
                Place { salt: scanner.salt, position: end },
                scanner.read(end, WINDOW_BYTES).await?,
            );
            let Some(last) = salvage(place, &bytes).last() else { break };
            end = (last.position + last.size_bytes() as u32).next_multiple_of(BLOCK_BYTES as u32);
        }
        if let Some(rehearsal) = &mut self.rehearsal {
            rehearsal.torn.extend((end > position).then_some(scanner.id));
        } else if end > position {
            let name = format!("{}.cut-{position}", scanner.id);
            let torn = scanner.read(position, (end - position) as usize).await?;
            self.files.replace(&name, vec![Magic::CUT.wrap(&torn)]).await?;
            tracing::warn!(
                "cut {} bytes of an incomplete write off {}; they are saved in {name}",
                torn.len(),
                scanner.id
            );
        }
        Ok(())
    }

    /// Looks at every block from `position` on for commits that vouch for earlier ones. Returns
    /// where the last commit of this segment ends.
    async fn search(
        &mut self,
        scanner: &mut Scanner,
        position: u32,
        later: &[SegmentId],
    ) -> Result<u32> {
        for &id in later {
            self.search_segment(&mut Scanner::open(self.files, id).await?, DATA_POSITION).await?;
        }
        self.search_segment(scanner, position).await
    }

    async fn search_segment(&mut self, scanner: &mut Scanner, mut position: u32) -> Result<u32> {
        let mut end = position;
        while position < scanner.length {
            if let Some(commit) = scanner.commit_at(position).await? {
                self.vouched_sequence = self.vouched_sequence.max(commit.header.durable_sequence);
                end = end.max(commit.end_position());
            }
            position = end.max(position + BLOCK_BYTES as u32);
        }
        Ok(end)
    }
}

/// Takes one entry of `segment` into the partitions and the segment's index.
pub(super) fn apply(checkpoint: &mut Checkpoint, segment: &Segment, entry: &Entry<'_>) {
    let (key, group) = (entry.header.key, entry.header.group);
    let index = &mut checkpoint.journal.group_indexes[usize::from(group.0)];
    *index = entry.header.index.max(*index);
    let partition = checkpoint.partitions.entry(key).or_insert_with(|| Partition::new(group));
    match (entry.header.kind, BatchHeader::new(entry.payload)) {
        (EntryKind::Batches, Some(batch)) => {
            let described = IndexEntry::describe(key, entry.position, entry.payload);
            partition.add(&described, batch, segment.info.order, runtime::unix_time_ms());
            segment.open_index.borrow_mut().push(described);
        }
        (EntryKind::Batches, None) => {}
        (EntryKind::Trim, _) => partition.trim(Trim::decode(entry.payload)),
    }
}

/// A write that failed can be readable without being durable, and no flush makes it so. Nothing says
/// that the last one did not fail, so its bytes are written once more, unchanged.
async fn write_again(scanner: &mut Scanner, positions: Range<u32>) -> Result<()> {
    for position in positions.clone().step_by(WINDOW_BYTES) {
        let blocks =
            scanner.read(position, WINDOW_BYTES.min((positions.end - position) as usize)).await?;
        scanner.file.write_durably_at(position.into(), vec![blocks]).await?;
    }
    Ok(())
}

fn report(id: SegmentId, entries: &[Entry<'_>]) {
    for entry in entries.iter().filter(|entry| !entry.is_intact()) {
        let IndexEntry { key, base_offset, end_offset, .. } =
            IndexEntry::describe(entry.header.key, entry.position, entry.payload);
        let offsets = base_offset..end_offset;
        tracing::error!("{}", StorageError::DamagedRecords { file: id.to_string(), key, offsets });
    }
}
