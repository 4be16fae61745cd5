//! Writing what can be saved into new segments, under a new generation of checkpoints.
//!
//! No file is changed, and nothing new counts until the layout is replaced. So after a crash the
//! directory is either as damaged as it was, or wholly repaired.

use std::collections::BTreeMap;

use super::{Inspection, Verdict, read_file};
use crate::record::{Batch, BatchHeader, ValidBatch};
use crate::runtime::{BLOCK_BYTES, aligned_buffer, pad_to_block};
use crate::storage::clean::SortedWriter;
use crate::storage::error::{Context, Result};
use crate::storage::files::Files;
use crate::storage::index::IndexSummary;
use crate::storage::journal::TERM;
use crate::storage::key::GroupSet;
use crate::storage::partition::Partition;
use crate::storage::segment::{ORDER_STEP_BITS, SegmentId, SegmentInfo};
use crate::storage::{LogGroup, PartitionKey, format, layout};

type Listed = (SegmentInfo, IndexSummary);
/// The batches to add at the end of each partition.
type Endings = BTreeMap<PartitionKey, Vec<u8>>;

impl Verdict {
    /// Repairs the directory and, in the same atomic step, appends `addition` to its partition.
    /// Returns the names under which the damaged files are kept.
    pub async fn repair(
        mut self,
        addition: Option<(PartitionKey, LogGroup, ValidBatch)>,
    ) -> Result<Vec<String>> {
        let files = self.inspection.files.clone();
        // A killed process can leave a renaming that is visible and not durable.
        files.sync().await?;
        let kept = self.inspection.keep_originals().await?;
        let mut listed = self.replace_segments().await?;

        let mut endings = self.settle_partitions();
        let mut state = self.inspection.state;
        if let Some((key, group, batch)) = addition {
            let partition = state.partitions.entry(key).or_insert_with(|| Partition::new(group));
            let mut bytes = batch.bytes().to_vec();
            BatchHeader::assign(&mut bytes, partition.next_offset, TERM as i32);
            partition.next_offset += i64::from(batch.header().offset_count());
            endings.entry(key).or_default().extend(bytes);
        }
        let id = new_id(&mut state.journal.next_number);
        let order = id.number << ORDER_STEP_BITS;
        let mut batches = Vec::new();
        for (key, bytes) in &endings {
            let partition = state.partitions.get_mut(key).expect("an ending has a partition");
            partition.last_order = order;
            partition.size_bytes += bytes.len() as u64;
            batches.push((*key, partition.group, &bytes[..]));
        }
        listed.extend(write(&files, id, order, GroupSet::of_shard(0, 1), batches).await?);

        state.segments = listed;
        let checkpoints = layout::redistribute(vec![state], self.inspection.shard_count);
        layout::store_generation(&files, &checkpoints).await?;
        // A copy has zeros for blocks that could not be read, and those may be readable one day.
        for (name, copy) in kept.iter().filter(|(name, _)| name != layout::LAYOUT_FILE) {
            files.0.rename(name, copy).await.context("rename", name)?;
        }
        files.sync().await?;
        layout::remove_leftovers(&files, &layout::load(&files).await?).await?;
        Ok(kept.into_iter().map(|(_, copy)| copy).collect())
    }

    /// The list of segments, with a sound one in the place of each that is damaged or unsealed.
    async fn replace_segments(&mut self) -> Result<Vec<Listed>> {
        let (inspection, mut listed) = (&mut self.inspection, Vec::new());
        for segment in &inspection.segments {
            let info = &segment.info;
            if !self.replaced.contains(&info.id) {
                listed.extend(segment.summary().map(|summary| (info.clone(), summary)));
                continue;
            }
            let contents = inspection.examine(segment, None).await?;
            let batches = contents.pieces.iter().flat_map(|piece| {
                let key = piece.entry.key;
                let partition = &inspection.state.partitions[&key];
                let batches = piece.saved.iter().flat_map(|bytes| format::batches(bytes));
                let live = batches.filter(|(batch, _)| batch.end_offset() > partition.start_offset);
                live.map(move |(_, batch)| (key, partition.group, batch))
            });
            let batches = batches.collect();
            let id = new_id(&mut inspection.state.journal.next_number);
            listed.extend(write(&inspection.files, id, info.order, info.groups, batches).await?);
        }
        Ok(listed)
    }

    /// Gives each partition its true size and a safe end. Readers get to the end only by way of a
    /// batch that ends there, so this returns one for each partition that has lost its own.
    fn settle_partitions(&mut self) -> Endings {
        let Inspection { state, findings, .. } = &mut self.inspection;
        let mut endings = Endings::new();
        for (key, partition) in &mut state.partitions {
            let tally = self.tallies.get(key).copied().unwrap_or_default();
            partition.size_bytes = tally.size_bytes;
            partition.compacted_bytes = tally.compacted_bytes;
            if let Some((end_offset, _)) = findings.unknown_ends.get(*key, partition) {
                partition.next_offset = end_offset;
            }
            let gap = partition.next_offset - tally.stored_offset.max(partition.start_offset);
            if gap > 0 {
                // One is enough for any gap: readers pass over the offsets before it.
                let batch =
                    Batch::placeholder(partition.next_offset, gap.try_into().unwrap_or(i32::MAX));
                endings.insert(*key, batch.bytes().to_vec());
            }
        }
        endings
    }
}

impl Inspection {
    /// Copies rather than renames: the old names are needed until the layout is replaced, and from
    /// then on a starting broker removes them. Returns each name with that of its copy.
    async fn keep_originals(&self) -> Result<Vec<(String, String)>> {
        let mut kept = Vec::new();
        for (name, kind) in &self.findings.originals {
            let Some(content) = read_file(self.files.clone(), name.clone(), *kind).await? else {
                continue;
            };
            let mut blocks = aligned_buffer(content.bytes.len() + BLOCK_BYTES);
            blocks.extend_from_slice(&content.bytes);
            pad_to_block(&mut blocks);
            let copy = format!("{name}.damaged-{}", self.state.shard.generation);
            self.files.replace(&copy, vec![blocks.freeze()]).await?;
            kept.push((name.clone(), copy));
        }
        Ok(kept)
    }
}

fn new_id(next_number: &mut u64) -> SegmentId {
    *next_number += 1;
    SegmentId { shard: 0, number: *next_number - 1, sorted: true }
}

/// Writes a segment, unless there are no batches for it.
async fn write(
    files: &Files,
    id: SegmentId,
    order: u64,
    groups: GroupSet,
    batches: Vec<(PartitionKey, LogGroup, &[u8])>,
) -> Result<Option<Listed>> {
    if batches.is_empty() {
        return Ok(None);
    }
    let mut writer = SortedWriter::offline(files, id, order, groups).await?;
    for (key, group, batch) in batches {
        writer.push(key, group, batch).await?;
    }
    let segment = writer.finish().await?;
    Ok(segment.summary().map(|summary| (segment.info.clone(), summary)))
}
