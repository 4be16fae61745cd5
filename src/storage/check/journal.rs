//! Replaying a journal that recovery refuses: every entry that can be found counts.
//!
//! No index says what the lost bytes held. A log group whose indexes run on without a gap had
//! nothing there, and a partition's next batch shows where it had got to. For any other partition,
//! all that is known is how many records would have fitted.

use rustc_hash::FxHashMap;

use super::contents::{part, unexplained_bytes};
use super::ledger::Doubt;
use super::{Findings, read_file};
use crate::record::{BATCH_BYTES_MAX, RECORDS_PER_BYTE_MAX};
use crate::runtime::BLOCK_BYTES;
use crate::storage::checkpoint::Checkpoint;
use crate::storage::error::Result;
use crate::storage::files::{FileContent, FileKind, JOURNAL_BYTES_MAX};
use crate::storage::format::{CommitHeader, Entry, EntryKind, Place};
use crate::storage::partition::Partition;
use crate::storage::recovery::apply;
use crate::storage::scan::salvage;
use crate::storage::segment::{DATA_POSITION, ORDER_STEP_BITS, Segment, SegmentId, SegmentInfo};
use crate::storage::{LogGroup, PartitionKey, ShardFiles};

const COMMIT_BYTES_MAX: u64 = (BATCH_BYTES_MAX + 2 * BLOCK_BYTES) as u64;

#[derive(Default)]
struct GroupLoss {
    /// Lost bytes that had some of the group's entries.
    certain_bytes: u64,
    /// Bytes lost since the group's last entry.
    possible_bytes: u64,
    /// Where the first of either were.
    file: String,
}

/// How far partitions may have got beyond their last batches that were found.
#[derive(Default)]
pub(super) struct UnknownEnds {
    groups: FxHashMap<u8, GroupLoss>,
    /// Its group's `certain_bytes` at each partition's last batch.
    settled_bytes: FxHashMap<PartitionKey, u64>,
}

impl UnknownEnds {
    /// The furthest that a partition's end can have got unseen, and in which file.
    pub(super) fn get(&self, key: PartitionKey, partition: &Partition) -> Option<(i64, &str)> {
        let loss = self.groups.get(&partition.group.0)?;
        let settled_bytes = self.settled_bytes.get(&key).copied().unwrap_or(0);
        let lost_bytes = loss.certain_bytes + loss.possible_bytes - settled_bytes;
        // However many repairs there are, each leaves half of the remaining offsets for appends.
        let count_max = i64::MAX.abs_diff(partition.next_offset) / 2;
        let count = lost_bytes.saturating_mul(RECORDS_PER_BYTE_MAX).min(count_max);
        (count > 0).then_some((partition.next_offset + count as i64, &loss.file))
    }
}

struct Salvage<'a> {
    checkpoint: Checkpoint,
    ends: &'a mut UnknownEnds,
    next_sequence: u64,
    vouched_sequence: u64,
    /// The file in which something was first lost.
    first_loss: Option<String>,
}

/// Returns the shard's state, and its journal's segments with indexes of what was found.
pub(super) async fn salvage_journal(
    ShardFiles { files, checkpoint, journals }: ShardFiles,
    findings: &mut Findings,
) -> Result<(Checkpoint, Vec<Segment>)> {
    let mut salvage = Salvage {
        ends: &mut findings.unknown_ends,
        next_sequence: checkpoint.journal.replay_sequence,
        vouched_sequence: checkpoint.journal.durable_sequence,
        first_loss: None,
        checkpoint,
    };
    let (shard, mut segments) = (salvage.checkpoint.shard, Vec::new());
    let somewhere = format!("the journal of shard {}", shard.index);
    for id in journals {
        let file = read_file(files.clone(), id.to_string(), FileKind::Journal).await?;
        let file = file.unwrap_or_default();
        let salt = id.salt(file.bytes.clone()).ok().or_else(|| deduce_salt(id, &file.bytes));
        let Some(salt) = salt else {
            // Neither its zeros nor its length show that it was empty.
            salvage.lose(JOURNAL_BYTES_MAX, &id.to_string());
            continue;
        };
        let segment = Segment::new(SegmentInfo::journal(id, salt, shard.groups()), None);
        salvage.replay(&segment, &file, &somewhere);
        segments.push(segment);
    }
    let missing_count = (salvage.vouched_sequence + 1).saturating_sub(salvage.next_sequence);
    if missing_count > 0 {
        // Nothing is left to tell of the commits that followed those that are vouched for.
        salvage.lose(salvage.commit_bytes_max(missing_count) + JOURNAL_BYTES_MAX, &somewhere);
    }

    let Salvage { mut checkpoint, first_loss, .. } = salvage;
    for partition in checkpoint.partitions.values_mut() {
        partition.next_offset = partition.next_offset.max(partition.start_offset);
    }
    findings.doubts.push(Doubt {
        file: first_loss.unwrap_or(somewhere),
        orders: checkpoint.journal.replay_number << ORDER_STEP_BITS..=u64::MAX,
        groups: shard.groups(),
        keys: PartitionKey::unpack(0)..=PartitionKey::unpack(u64::MAX),
    });
    Ok((checkpoint, segments))
}

impl Salvage<'_> {
    fn replay(&mut self, segment: &Segment, content: &FileContent, somewhere: &str) {
        let file = &content.bytes[..];
        let (info, name) = (&segment.info, segment.info.id.to_string());
        let mut end = DATA_POSITION;
        for position in (DATA_POSITION..file.len() as u32).step_by(BLOCK_BYTES) {
            let header = CommitHeader::decode(info.place(position), &file[position as usize..]);
            let Some(header) = header.filter(|_| position >= end) else { continue };
            let missing_count = header.sequence.saturating_sub(self.next_sequence);
            if end == DATA_POSITION && missing_count > 0 {
                // They can be at the end of the last file, or in one that is gone.
                let is_here = position > DATA_POSITION && missing_count == 1;
                self.lose(
                    if is_here { 0 } else { self.commit_bytes_max(missing_count) },
                    somewhere,
                );
            }
            self.take(segment, file, end..position, Some(&name));
            let start = position + CommitHeader::BYTES as u32;
            self.take(segment, file, start..start + header.entry_bytes, Some(&name));
            end = (start + header.entry_bytes).next_multiple_of(BLOCK_BYTES as u32);
            self.next_sequence = header.sequence + 1;
            self.vouched_sequence = self.vouched_sequence.max(header.durable_sequence);
        }
        // What is lost after the last commit header shows in the sequence of the next. But there
        // may be no next, so blocks that cannot be read must not pass for unused ones.
        let is_unreadable = content.unreadable_end > end as usize;
        self.take(segment, file, end..file.len() as u32, is_unreadable.then_some(&name));
    }

    /// The most that `count` commits can have held, in the files that the journal can have had.
    fn commit_bytes_max(&self, count: u64) -> u64 {
        let journal = &self.checkpoint.journal;
        let file_count = journal.next_number.saturating_sub(journal.replay_number) + 1;
        count.saturating_mul(COMMIT_BYTES_MAX).min(file_count.saturating_mul(JOURNAL_BYTES_MAX))
    }

    /// Applies the entries at `positions`. With a `name`, what lies between them counts as lost.
    fn take(
        &mut self,
        segment: &Segment,
        file: &[u8],
        positions: std::ops::Range<u32>,
        name: Option<&str>,
    ) {
        let bytes = part(file, positions.start, positions.len());
        let mut previous: Option<Entry<'_>> = None;
        for entry in salvage(segment.info.place(positions.start), bytes).map(Some).chain([None]) {
            if let Some(name) = name {
                let start = previous.map_or(positions.start, |previous| previous.position);
                let end = entry.map_or(positions.end, |entry| entry.position);
                self.lose(unexplained_bytes(file, start..end, previous.as_slice()), name);
            }
            entry.inspect(|entry| self.keep(segment, entry));
            previous = entry;
        }
    }

    fn keep(&mut self, segment: &Segment, entry: &Entry<'_>) {
        let header = entry.header;
        let last_index = self.checkpoint.journal.group_indexes[usize::from(header.group.0)];
        if let Some(loss) = self.ends.groups.get_mut(&header.group.0) {
            let possible_bytes = std::mem::take(&mut loss.possible_bytes);
            loss.certain_bytes += if header.index > last_index + 1 { possible_bytes } else { 0 };
            if header.kind == EntryKind::Batches {
                self.ends.settled_bytes.insert(header.key, loss.certain_bytes);
            }
        }
        apply(&mut self.checkpoint, segment, entry);
    }

    fn lose(&mut self, bytes: u64, file: &str) {
        if bytes == 0 {
            return;
        }
        self.first_loss.get_or_insert_with(|| file.to_owned());
        let groups = self.checkpoint.shard.groups();
        for group in (0..=u8::MAX).filter(|&group| groups.contains(LogGroup(group))) {
            let loss = self.ends.groups.entry(group).or_default();
            if loss.certain_bytes + loss.possible_bytes == 0 {
                loss.file = file.to_owned();
            }
            loss.possible_bytes += bytes;
        }
    }
}

/// Finds the salt of a segment whose header is lost, from a commit header and the entry after it.
fn deduce_salt(id: SegmentId, file: &[u8]) -> Option<u32> {
    (DATA_POSITION..file.len() as u32).step_by(BLOCK_BYTES).find_map(|position| {
        let (stamped, entries) = file[position as usize..].split_at_checked(CommitHeader::BYTES)?;
        let place = Place { salt: Place::salt_of(position, stamped), position };
        CommitHeader::decode(place, stamped).filter(|header| header.segment_number == id.number)?;
        Entry::decode(place.after(CommitHeader::BYTES), entries).map(|_| place.salt)
    })
}
