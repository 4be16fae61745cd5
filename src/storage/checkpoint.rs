//! A shard's state at some moment, from which recovery starts.
//!
//! Partitions are captured one after another while appends go on, and the file is written only when
//! all that they include is durable. Recovery then replays some batches that a partition knows of
//! already, and tells them by their offsets.

use flatbuffers::FlatBufferBuilder;

use super::error::Result;
use super::files::{FileKind, Files};
use super::format::Magic;
use super::index::IndexSummary;
use super::key::GroupSet;
use super::partition::{Horizon, Partition, Partitions};
use super::producers::StampedBatch;
use super::segment::{SegmentId, SegmentInfo};
use super::{LogGroup, PartitionKey, StorageError};
use crate::generated::storage as stored;
use crate::record::ProducerStamp;

/// Which shard of which arrangement of shards.
#[derive(Clone, Copy, Debug)]
pub(super) struct ShardId {
    /// Rises with each change of core count.
    pub(super) generation: u64,
    pub(super) index: u16,
    pub(super) count: u16,
}

impl ShardId {
    pub(super) fn checkpoint_name(self) -> String {
        format!("{:03}-{:06}.checkpoint", self.index, self.generation)
    }

    pub(super) fn is_checkpoint_name(name: &str) -> bool {
        let numbers = name.strip_suffix(".checkpoint").and_then(|stem| stem.split_once('-'));
        numbers.is_some_and(|(index, generation)| {
            index.parse::<u16>().is_ok() && generation.parse::<u64>().is_ok()
        })
    }

    pub(super) fn groups(self) -> GroupSet {
        GroupSet::of_shard(self.index.into(), self.count.into())
    }
}

/// How far a shard's journal has come. `proto/storage.fbs` explains the fields.
#[derive(Clone, Debug)]
pub(super) struct JournalPosition {
    pub(super) replay_number: u64,
    pub(super) replay_sequence: u64,
    pub(super) durable_sequence: u64,
    pub(super) next_number: u64,
    pub(super) group_indexes: [u64; LogGroup::COUNT],
}

impl JournalPosition {
    /// A journal with nothing to replay, whose first segment will have `number`.
    pub(super) fn starting_at(number: u64) -> Self {
        Self {
            replay_number: number,
            replay_sequence: 1,
            durable_sequence: 0,
            next_number: number,
            group_indexes: [0; LogGroup::COUNT],
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Checkpoint {
    pub(super) shard: ShardId,
    pub(super) journal: JournalPosition,
    /// The sealed segments, in order.
    pub(super) segments: Vec<(SegmentInfo, IndexSummary)>,
    pub(super) partitions: Partitions,
}

impl Checkpoint {
    pub(super) async fn load(files: &Files, shard: ShardId) -> Result<Self> {
        let name = shard.checkpoint_name();
        let body = files.load(&name, Magic::CHECKPOINT, FileKind::Checkpoint).await?;
        let root = flatbuffers::root::<stored::Checkpoint<'_>>(&body)
            .map_err(|error| StorageError::damaged(&name, error))?;

        let mut group_indexes = [0; LogGroup::COUNT];
        group_indexes.iter_mut().zip(root.group_indexes()).for_each(|(to, from)| *to = from);
        let mut batches = root.producer_batches().iter();
        let partitions = root.partitions().iter().map(|partition| {
            let batches = batches.by_ref().take(partition.producer_batch_count() as usize);
            (decode_key(partition.key()), decode_partition(partition, batches))
        });
        Ok(Self {
            shard,
            partitions: partitions.collect(),
            segments: root.segments().iter().map(decode_segment).collect(),
            journal: JournalPosition {
                replay_number: root.replay_number(),
                replay_sequence: root.replay_sequence(),
                durable_sequence: root.durable_sequence(),
                next_number: root.next_number(),
                group_indexes,
            },
        })
    }

    pub(super) async fn store(&self, files: &Files) -> Result<()> {
        let mut writer = CheckpointWriter::default();
        self.segments.iter().for_each(|(info, summary)| writer.add_segment(info, summary));
        self.partitions.iter().for_each(|(key, partition)| writer.add_partition(*key, partition));
        writer.store(files, self.shard, &self.journal).await
    }
}

/// Gathers a checkpoint piece by piece.
#[derive(Default)]
pub(super) struct CheckpointWriter {
    segments: Vec<stored::Segment>,
    partitions: Vec<stored::Partition>,
    producer_batches: Vec<stored::ProducerBatch>,
}

impl CheckpointWriter {
    pub(super) fn add_segment(&mut self, info: &SegmentInfo, summary: &IndexSummary) {
        self.segments.push(stored::Segment::new(
            info.id.number,
            info.order,
            &info.groups.0,
            &encode_key(summary.first_key),
            &encode_key(summary.last_key),
            summary.max_timestamp_ms,
            info.salt,
            summary.position,
            summary.page_count,
            info.id.shard,
            info.id.sorted,
        ));
    }

    pub(super) fn add_partition(&mut self, key: PartitionKey, partition: &Partition) {
        let batches_before = self.producer_batches.len();
        self.producer_batches.extend(partition.producers.batches().map(|batch| {
            let StampedBatch { stamp, record_count, base_offset, seen_at_ms } = batch;
            let ProducerStamp { id, epoch, sequence } = stamp;
            stored::ProducerBatch::new(id, seen_at_ms, base_offset, sequence, record_count, epoch)
        }));
        self.partitions.push(stored::Partition::new(
            &encode_key(key),
            partition.start_offset,
            partition.next_offset,
            partition.compacted_offset,
            partition.size_bytes,
            partition.compacted_bytes,
            partition.horizon.map_or(0, |horizon| horizon.offset),
            partition.horizon.map_or(0, |horizon| horizon.time_ms),
            partition.first_order,
            partition.last_order,
            (self.producer_batches.len() - batches_before) as u32,
            partition.group.0,
            partition.producers.forgot_some,
        ));
    }

    pub(super) async fn store(
        &self,
        files: &Files,
        shard: ShardId,
        journal: &JournalPosition,
    ) -> Result<()> {
        let size_bytes = size_of_val(&self.segments[..])
            + size_of_val(&self.partitions[..])
            + size_of_val(&self.producer_batches[..]);
        let mut builder = FlatBufferBuilder::with_capacity(size_bytes + 4096);
        let fields = stored::CheckpointArgs {
            replay_number: journal.replay_number,
            replay_sequence: journal.replay_sequence,
            durable_sequence: journal.durable_sequence,
            next_number: journal.next_number,
            group_indexes: Some(builder.create_vector(&journal.group_indexes)),
            segments: Some(builder.create_vector(&self.segments)),
            partitions: Some(builder.create_vector(&self.partitions)),
            producer_batches: Some(builder.create_vector(&self.producer_batches)),
        };
        let root = stored::Checkpoint::create(&mut builder, &fields);
        builder.finish_minimal(root);
        files.store(shard.checkpoint_name(), Magic::CHECKPOINT, builder.finished_data()).await
    }
}

fn encode_key(key: PartitionKey) -> stored::Key {
    stored::Key::new(key.topic, key.partition)
}

fn decode_key(key: &stored::Key) -> PartitionKey {
    PartitionKey { topic: key.topic(), partition: key.partition() }
}

fn decode_segment(segment: &stored::Segment) -> (SegmentInfo, IndexSummary) {
    let info = SegmentInfo {
        id: SegmentId {
            shard: segment.shard(),
            number: segment.number(),
            sorted: segment.sorted(),
        },
        salt: segment.salt(),
        order: segment.order(),
        groups: GroupSet(segment.groups().into()),
        claim: Default::default(),
    };
    let summary = IndexSummary {
        position: segment.index_position(),
        page_count: segment.page_count(),
        first_key: decode_key(segment.first_key()),
        last_key: decode_key(segment.last_key()),
        max_timestamp_ms: segment.max_timestamp_ms(),
    };
    (info, summary)
}

fn decode_partition<'a>(
    stored: &stored::Partition,
    batches: impl Iterator<Item = &'a stored::ProducerBatch>,
) -> Partition {
    let mut partition = Partition {
        start_offset: stored.start_offset(),
        next_offset: stored.next_offset(),
        compacted_offset: stored.compacted_offset(),
        size_bytes: stored.size_bytes(),
        compacted_bytes: stored.compacted_bytes(),
        horizon: Some(Horizon { offset: stored.horizon_offset(), time_ms: stored.horizon_ms() })
            .filter(|horizon| horizon.offset > 0),
        first_order: stored.first_order(),
        last_order: stored.last_order(),
        ..Partition::new(LogGroup(stored.group()))
    };
    partition.producers.forgot_some = stored.forgot_producers();
    for batch in batches {
        let (id, epoch, sequence) = (batch.producer_id(), batch.epoch(), batch.sequence());
        partition.producers.record(StampedBatch {
            stamp: ProducerStamp { id, epoch, sequence },
            record_count: batch.record_count(),
            base_offset: batch.base_offset(),
            seen_at_ms: batch.seen_at_ms(),
        });
    }
    partition
}
