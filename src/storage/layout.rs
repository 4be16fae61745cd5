//! Opening a data directory: which shards it has, and which files are whose.
//!
//! The layout file names the generation of checkpoints that counts. To change the number of shards,
//! the old ones are recovered, their state is dealt out by log group into a new generation, and the
//! layout is replaced. No segment is copied: several shards can list the same one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use flatbuffers::FlatBufferBuilder;

use super::checkpoint::{Checkpoint, JournalPosition, ShardId};
use super::error::Result;
use super::files::{FileKind, Files, TEMPORARY_SUFFIX};
use super::format::Magic;
use super::recovery::recover;
use super::segment::{Claim, SegmentId, SegmentInfo};
use super::{LogGroup, StorageError};
use crate::generated::storage as stored;
use crate::runtime::Disk;

pub(super) const LAYOUT_FILE: &str = "layout";

/// One shard's part of a data directory, not yet recovered. It can be sent to the shard's core.
pub struct ShardFiles {
    pub(super) files: Files,
    pub(super) checkpoint: Checkpoint,
    /// The segments that the checkpoint does not cover, oldest first.
    pub(super) journals: Vec<SegmentId>,
}

impl ShardFiles {
    pub(super) async fn recover(self) -> Result<Checkpoint> {
        recover(&self.files, self.checkpoint, &self.journals).await
    }
}

/// Prepares a data directory, new or used, for `shard_count` shards.
pub async fn open(disk: Arc<dyn Disk>, shard_count: u16) -> Result<Vec<ShardFiles>> {
    let files = Files(disk);
    // A killed process can leave a renaming that is visible and not durable.
    files.sync().await?;
    let mut shards = load(&files).await?;
    if shards.len() != usize::from(shard_count) {
        let mut old = Vec::new();
        for shard in shards {
            old.push(shard.recover().await?);
        }
        store_generation(&files, &redistribute(old, shard_count)).await?;
        shards = load(&files).await?;
    }
    remove_leftovers(&files, &shards).await?;
    Ok(shards)
}

/// Reads the checkpoints in force, and changes nothing. A new directory has none.
pub(super) async fn load(files: &Files) -> Result<Vec<ShardFiles>> {
    let names = files.list().await?;
    let present: BTreeSet<_> = names.iter().filter_map(|name| SegmentId::parse(name)).collect();
    if !names.iter().any(|name| name == LAYOUT_FILE) {
        if !present.is_empty() {
            return Err(StorageError::damaged(
                LAYOUT_FILE,
                "it is missing, but there are segments",
            ));
        }
        return Ok(Vec::new());
    }
    let body = files.load(LAYOUT_FILE, Magic::LAYOUT, FileKind::Layout).await?;
    let layout = flatbuffers::root::<stored::Layout<'_>>(&body)
        .map_err(|error| StorageError::damaged(LAYOUT_FILE, error))?;

    let (generation, count) = (layout.generation(), layout.shard_count());
    let mut shards = Vec::new();
    for index in 0..count {
        let mut checkpoint = Checkpoint::load(files, ShardId { generation, index, count }).await?;
        let journal = &mut checkpoint.journal;
        let own = present.iter().copied().filter(|id| id.shard == index);
        journal.next_number =
            own.clone().map(|id| id.number + 1).fold(journal.next_number, u64::max);
        let journals = own.filter(|id| !id.sorted && id.number >= journal.replay_number).collect();
        shards.push(ShardFiles { files: files.clone(), checkpoint, journals });
    }
    share_claims(shards.iter_mut().map(|shard| &mut shard.checkpoint));
    Ok(shards)
}

/// Gives each segment one claim, which counts the checkpoints that list it.
fn share_claims<'a>(checkpoints: impl Iterator<Item = &'a mut Checkpoint>) {
    let mut claims = BTreeMap::new();
    for (info, _) in checkpoints.flat_map(|checkpoint| &mut checkpoint.segments) {
        info.claim = claims.get(&info.id).map_or_else(Claim::default, Claim::share);
        claims.insert(info.id, info.claim.clone());
    }
}

/// Deals out fully recovered shards' state to `count` new ones.
pub(super) fn redistribute(old: Vec<Checkpoint>, count: u16) -> Vec<Checkpoint> {
    let generation = old.first().map_or(1, |checkpoint| checkpoint.shard.generation + 1);
    let next_number = old.iter().map(|checkpoint| checkpoint.journal.next_number).fold(1, u64::max);
    let mut journal = JournalPosition::starting_at(next_number);
    let mut segments = BTreeMap::new();
    for checkpoint in &old {
        for (index, old_index) in
            journal.group_indexes.iter_mut().zip(checkpoint.journal.group_indexes)
        {
            *index = old_index.max(*index);
        }
        for (info, summary) in &checkpoint.segments {
            let (merged, _) =
                segments.entry((info.order, info.id)).or_insert_with(|| (info.clone(), *summary));
            merged.groups = merged.groups.union(info.groups);
        }
    }

    let new_shard = |index| {
        let shard = ShardId { generation, index, count };
        let groups = shard.groups();
        let listed = segments.values().map(|(info, summary)| {
            (SegmentInfo { groups: info.groups.intersection(groups), ..info.clone() }, *summary)
        });
        let segments = listed.filter(|(info, _)| !info.groups.is_empty()).collect();
        Checkpoint { shard, journal: journal.clone(), segments, partitions: Default::default() }
    };
    let mut new: Vec<_> = (0..count).map(new_shard).collect();
    for (key, partition) in old.into_iter().flat_map(|checkpoint| checkpoint.partitions) {
        new[LogGroup::shard(partition.group, count.into())].partitions.insert(key, partition);
    }
    new
}

pub(super) async fn store_generation(files: &Files, checkpoints: &[Checkpoint]) -> Result<()> {
    let mut fields = stored::LayoutArgs::default();
    for checkpoint in checkpoints {
        checkpoint.store(files).await?;
        fields.generation = checkpoint.shard.generation;
        fields.shard_count = checkpoint.shard.count;
    }
    let mut builder = FlatBufferBuilder::new();
    let root = stored::Layout::create(&mut builder, &fields);
    builder.finish_minimal(root);
    files.store(LAYOUT_FILE, Magic::LAYOUT, builder.finished_data()).await
}

/// Removes our own files that nothing refers to: what a crash left half made, or not yet removed.
pub(super) async fn remove_leftovers(files: &Files, shards: &[ShardFiles]) -> Result<()> {
    let mut needed = BTreeSet::from([LAYOUT_FILE.to_owned()]);
    for ShardFiles { checkpoint, journals, .. } in shards {
        needed.insert(checkpoint.shard.checkpoint_name());
        needed.extend(checkpoint.segments.iter().map(|(info, _)| info.id.to_string()));
        needed.extend(journals.iter().map(SegmentId::to_string));
    }
    for name in files.list().await? {
        let stem = name.strip_suffix(TEMPORARY_SUFFIX).unwrap_or(&name);
        let ours = stem == LAYOUT_FILE
            || SegmentId::parse(stem).is_some()
            || ShardId::is_checkpoint_name(stem);
        if ours && !needed.contains(&name) {
            files.remove(name).await?;
        }
    }
    Ok(())
}
