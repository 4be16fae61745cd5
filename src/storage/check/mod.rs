//! Verifying a data directory that no broker is using, and repairing it.
//!
//! [`Inspection::open`] finds the state that recovery would reach. The caller then reads the
//! catalog and says which partitions count, and [`Inspection::verify`] reads every segment. None of
//! that writes anything: only [`Verdict::repair`] does.

mod contents;
mod journal;
mod ledger;
mod repair;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use self::contents::Contents;
use self::journal::UnknownEnds;
use self::ledger::{Doubt, Ledger};
use super::checkpoint::Checkpoint;
use super::error::Result;
use super::files::{FileContent, FileKind, Files};
use super::format::Magic;
use super::layout::{self, LAYOUT_FILE};
use super::partition::Partition;
use super::recovery::rehearse;
use super::segment::{Segment, SegmentId};
use super::{LogGroup, PartitionKey, ShardFiles, StorageError};
use crate::record::Batch;
use crate::runtime::{self, Disk};

/// One is verified while the other is read.
const SEGMENTS_IN_FLIGHT: usize = 2;

/// Something that is not as it was written.
#[derive(Clone, Debug)]
pub enum Damage {
    /// A file, or a part of it other than records. What that costs is listed separately.
    Structure(StorageError),
    /// Some of a partition's records.
    Records {
        /// The name of the file that has them, or had.
        file: String,
        /// Whose they are.
        key: PartitionKey,
        /// They are within this range.
        offsets: Range<i64>,
        /// What a repair does with them.
        fate: Fate,
    },
}

/// What a repair does with records that cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// They are intact, and become readable again.
    Saved,
    /// They are gone, and readers pass over their offsets.
    Lost,
    /// Lost bytes may have held records with these offsets, so the partition's end moves past them.
    Unknown,
}

/// What [`Inspection::read`] could not visit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Missing {
    /// Some records before the partition's known end are lost.
    pub has_lost: bool,
    /// There may have been records after that end.
    pub has_unknown: bool,
    /// No record that the partition ever had is at or after this offset.
    pub end_offset: i64,
}

/// A data directory, as it would be after recovery.
pub struct Inspection {
    files: Files,
    shard_count: u16,
    /// The state of all the shards as one. Its segments are in `segments`.
    state: Checkpoint,
    /// Sealed or not, in order.
    segments: Vec<Segment>,
    findings: Findings,
}

/// What the layout, the checkpoints and the journals have shown.
#[derive(Default)]
struct Findings {
    damage: Vec<Damage>,
    doubts: Vec<Doubt>,
    unknown_ends: UnknownEnds,
    /// The files that a repair keeps a copy of.
    originals: BTreeMap<String, FileKind>,
}

/// The outcome of [`Inspection::verify`].
pub struct Verdict {
    /// Empty if all is well.
    pub damage: Vec<Damage>,
    /// How many segments there are.
    pub segment_count: usize,
    /// The size of the live batches that are intact.
    pub intact_bytes: u64,
    inspection: Inspection,
    tallies: ledger::Tallies,
    /// The segments that a repair writes anew.
    replaced: BTreeSet<SegmentId>,
}

impl Inspection {
    /// Fails if the layout or a checkpoint is beyond repair. A new directory gives `None`.
    pub async fn open(disk: Arc<dyn Disk>) -> Result<Option<Self>> {
        let files = Files(disk);
        let shards = layout::load(&files).await?;
        if shards.is_empty() {
            return Ok(None);
        }
        let mut findings = Findings::default();
        findings.check_copies(&files, LAYOUT_FILE, Magic::LAYOUT, FileKind::Layout).await?;
        let (mut checkpoints, mut segments) = (Vec::new(), Vec::new());
        for shard in shards {
            let name = shard.checkpoint.shard.checkpoint_name();
            findings.check_copies(&files, &name, Magic::CHECKPOINT, FileKind::Checkpoint).await?;
            let (checkpoint, unsealed) = findings.replay(shard).await?;
            checkpoints.push(checkpoint);
            segments.extend(unsealed);
        }

        let (shard, shard_count) = (checkpoints[0].shard, checkpoints.len() as u16);
        let mut state = layout::redistribute(checkpoints, 1).remove(0);
        state.shard.generation = shard.generation;
        let sealed = state.segments.drain(..);
        segments.extend(sealed.map(|(info, summary)| Segment::new(info, Some(summary))));
        segments.sort_by_key(|segment| segment.info.order);
        Ok(Some(Self { files, shard_count, state, segments, findings }))
    }

    /// Starts at 1, and rises with each repair and each change of core count.
    pub fn generation(&self) -> u64 {
        self.state.shard.generation
    }

    /// The partitions that have been written to.
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionKey, LogGroup)> {
        self.state.partitions.iter().map(|(key, partition)| (*key, partition.group))
    }

    /// Says that a partition exists. All that was ever written to it may be among what is lost.
    pub fn expect(&mut self, key: PartitionKey, group: LogGroup) {
        let partition = Partition::new(group);
        if self.findings.unknown_ends.get(key, &partition).is_some() {
            self.state.partitions.entry(key).or_insert(partition);
        }
    }

    /// Says that the data of the topics that `is_deleted` names does not count.
    pub fn drop_topics(&mut self, is_deleted: impl Fn(u32) -> bool) {
        self.state.partitions.retain(|key, _| !is_deleted(key.topic));
    }

    /// Visits a partition's intact batches in order.
    pub async fn read(&self, key: PartitionKey, mut visit: impl FnMut(Batch)) -> Result<Missing> {
        let Some(partition) = self.state.partitions.get(&key) else {
            return Ok(Missing::default());
        };
        let mut ledger = Ledger::new(&self.state.partitions, &self.findings);
        let may_hold = |segment: &&Segment| {
            segment.info.groups.contains(partition.group)
                && segment.info.order >= partition.first_order
                && segment.summary().is_none_or(|s| (s.first_key..=s.last_key).contains(&key))
        };
        for segment in self.segments.iter().filter(may_hold) {
            let contents = self.examine(segment, Some(key)).await?;
            ledger.add(segment, &contents);
            for mut bytes in contents.pieces.into_iter().flat_map(|piece| piece.saved) {
                std::iter::from_fn(|| Batch::split(&mut bytes).ok().flatten()).for_each(&mut visit);
            }
        }
        ledger.close(key);
        let is_loss = |damage: &Damage| matches!(damage, Damage::Records { fate: Fate::Lost, .. });
        let unknown = self.findings.unknown_ends.get(key, partition);
        Ok(Missing {
            has_lost: ledger.damage.iter().any(is_loss),
            has_unknown: unknown.is_some(),
            end_offset: unknown.map_or(partition.next_offset, |(end_offset, _)| end_offset),
        })
    }

    /// Reads every segment.
    pub async fn verify(mut self) -> Result<Verdict> {
        let mut ledger = Ledger::new(&self.state.partitions, &self.findings);
        let (mut replaced, mut originals) = (BTreeSet::new(), Vec::new());
        let examined = stream::iter(&self.segments)
            .map(async |segment| (segment, self.examine(segment, None).await));
        let mut examined = examined.buffered(SEGMENTS_IN_FLIGHT);
        while let Some((segment, contents)) = examined.next().await {
            let contents = contents?;
            ledger.add(segment, &contents);
            originals.extend(contents.is_damaged().then(|| file_of(segment)));
            replaced.extend(contents.is_to_be_replaced(segment).then_some(segment.info.id));
        }
        drop(examined);
        let keys: BTreeSet<_> = self.state.partitions.keys().copied().collect();
        keys.into_iter().for_each(|key| ledger.close(key));

        let Ledger { damage, tallies, .. } = ledger;
        self.findings.originals.extend(originals);
        Ok(Verdict {
            damage: self.findings.damage.drain(..).chain(damage).collect(),
            segment_count: self.segments.len(),
            intact_bytes: tallies.values().map(|tally| tally.size_bytes).sum(),
            inspection: self,
            tallies,
            replaced,
        })
    }

    /// What a segment has of the live entries of one partition, or of all.
    async fn examine(&self, segment: &Segment, only: Option<PartitionKey>) -> Result<Contents> {
        // A task of its own, so that the read goes on while another segment is verified.
        let (name, kind) = file_of(segment);
        let read = runtime::start(read_file(self.files.clone(), name, kind));
        let start_offset = |key| {
            let partition = self.state.partitions.get(&key)?;
            let counts = only.is_none_or(|only| only == key)
                && segment.info.groups.contains(partition.group)
                && segment.info.order >= partition.first_order;
            counts.then_some(partition.start_offset)
        };
        Ok(Contents::new(segment, read.await?.map(|file| file.bytes), start_offset).await)
    }
}

impl Findings {
    async fn check_copies(
        &mut self,
        files: &Files,
        name: &str,
        magic: Magic,
        kind: FileKind,
    ) -> Result<()> {
        if files.copies(name, magic, kind).await?.iter().any(Result::is_err) {
            let error = StorageError::damaged(name, "one of its two copies is not intact");
            self.damage.push(Damage::Structure(error));
            self.originals.insert(name.to_owned(), kind);
        }
        Ok(())
    }

    /// A shard's state at the end of its journal, and the segments of that journal.
    async fn replay(&mut self, shard: ShardFiles) -> Result<(Checkpoint, Vec<Segment>)> {
        let journal_file = |id: &SegmentId| (id.to_string(), FileKind::Journal);
        match rehearse(&shard.files, shard.checkpoint.clone(), &shard.journals).await {
            Ok((checkpoint, rehearsal)) => {
                self.originals.extend(rehearsal.torn.iter().map(journal_file));
                Ok((checkpoint, rehearsal.segments))
            }
            Err(error) if error.is_damage() => {
                self.damage.push(Damage::Structure(error));
                self.originals.extend(shard.journals.iter().map(journal_file));
                journal::salvage_journal(shard, self).await
            }
            Err(error) => Err(error),
        }
    }
}

fn file_of(segment: &Segment) -> (String, FileKind) {
    let sealed = segment.summary().map(|s| FileKind::Sealed { file_bytes: s.file_bytes() });
    (segment.info.id.to_string(), sealed.unwrap_or(FileKind::Journal))
}

/// `None` if the file is missing.
async fn read_file(files: Files, name: String, kind: FileKind) -> Result<Option<FileContent>> {
    match files.open(name).await {
        Err(StorageError::Damaged { .. }) => Ok(None),
        file => file?.read_all(kind).await.map(Some),
    }
}
