//! Writing a segment that is sorted by partition.

use std::rc::Rc;

use bytes::BytesMut;

use crate::record::BatchHeader;
use crate::runtime::{self, BLOCK_BYTES, aligned_buffer, pad_to_block};
use crate::storage::error::Result;
use crate::storage::files::{Files, NamedFile};
use crate::storage::format::{self, EntryHeader, EntryKind};
use crate::storage::index::{IndexEntry, IndexWriter};
use crate::storage::key::GroupSet;
use crate::storage::segment::{DATA_POSITION, Segment, SegmentId, SegmentInfo};
use crate::storage::{Log, LogGroup, PartitionKey};

/// Neighbouring batches share an entry up to this size, which is the least that a read takes.
const RUN_BYTES_MAX: usize = 64 << 10;
/// An entry expires as a whole, so its batches must be about as old as each other.
const RUN_SPAN_MS_MAX: u64 = 10_000;
/// A commit can have to wait for one write of this size.
const PIECE_BYTES: usize = 128 << 10;
const GROWTH_BYTES: u64 = 4 << 20;

/// Batches of one partition that will be one entry.
struct Run {
    header: EntryHeader,
    first_timestamp_ms: i64,
}

pub(in crate::storage) struct SortedWriter<'a> {
    /// The running log that it shares the disk with, if there is one.
    log: Option<&'a Log>,
    files: &'a Files,
    info: SegmentInfo,
    file: NamedFile,
    index: IndexWriter,
    run: Option<Run>,
    run_payload: Vec<u8>,
    /// Entries that are not written yet, and where in the file they go.
    piece: BytesMut,
    piece_position: u32,
    allocated_bytes: u64,
}

impl<'a> SortedWriter<'a> {
    pub(super) async fn create(log: &'a Log, order: u64, groups: GroupSet) -> Result<Self> {
        let id = log.journal.borrow_mut().new_segment_id(true);
        Ok(Self { log: Some(log), ..Self::offline(&log.files, id, order, groups).await? })
    }

    pub(in crate::storage) async fn offline(
        files: &'a Files,
        id: SegmentId,
        order: u64,
        groups: GroupSet,
    ) -> Result<Self> {
        let info = SegmentInfo {
            id,
            salt: runtime::random() as u32,
            order,
            groups,
            claim: Default::default(),
        };
        let file = files.create_temporary(id).await?;
        let mut piece = aligned_buffer(DATA_POSITION as usize);
        piece.extend_from_slice(&id.header(info.salt));
        Ok(Self {
            log: None,
            files,
            info,
            file,
            index: IndexWriter::default(),
            run: None,
            run_payload: Vec::new(),
            piece,
            piece_position: 0,
            allocated_bytes: 0,
        })
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.piece_position as usize + self.piece.len() + self.run_payload.len()
    }

    /// Adds whole batches. They must come in the order of their partitions and offsets.
    pub(in crate::storage) async fn push(
        &mut self,
        key: PartitionKey,
        group: LogGroup,
        payload: &[u8],
    ) -> Result<()> {
        for (header, batch) in format::batches(payload) {
            if !self.extends_run(key, header) {
                self.end_run();
                if self.piece.len() >= PIECE_BYTES {
                    self.write_whole_blocks().await?;
                }
                let first_timestamp_ms = header.max_timestamp_ms();
                let header =
                    EntryHeader { kind: EntryKind::Batches, key, group, term: 0, index: 0 };
                self.run = Some(Run { header, first_timestamp_ms });
            }
            self.run_payload.extend_from_slice(batch);
        }
        Ok(())
    }

    fn extends_run(&self, key: PartitionKey, batch: BatchHeader<'_>) -> bool {
        self.run.as_ref().is_some_and(|run| {
            run.header.key == key
                && self.run_payload.len() + batch.batch_bytes() <= RUN_BYTES_MAX
                && run.first_timestamp_ms.abs_diff(batch.max_timestamp_ms()) <= RUN_SPAN_MS_MAX
        })
    }

    fn end_run(&mut self) {
        let Some(Run { header, .. }) = self.run.take() else { return };
        let needed = self.piece.len() + EntryHeader::BYTES + self.run_payload.len() + BLOCK_BYTES;
        if needed > self.piece.capacity() {
            // Growing in place could move the buffer off its block boundary.
            let mut larger = aligned_buffer(needed + PIECE_BYTES);
            larger.extend_from_slice(&self.piece);
            self.piece = larger;
        }
        let place = self.info.place(self.piece_position).after(self.piece.len());
        header.append(place, &mut self.piece, &self.run_payload, |_| {});
        self.index.push(&IndexEntry::describe(header.key, place.position, &self.run_payload));
        self.run_payload.clear();
    }

    async fn write_whole_blocks(&mut self) -> Result<()> {
        let mut blocks = self.piece.split_to(self.piece.len() / BLOCK_BYTES * BLOCK_BYTES).freeze();
        let end = u64::from(self.piece_position) + blocks.len() as u64;
        if end > self.allocated_bytes {
            let ahead = GROWTH_BYTES.min(self.allocated_bytes);
            self.file.allocate(self.allocated_bytes, end + ahead - self.allocated_bytes).await?;
            self.allocated_bytes = end + ahead;
            self.log.inspect(|log| log.upkeep.note_space_used());
        }
        while !blocks.is_empty() {
            // Taking turns with the journal keeps the device's queue short for it.
            if let Some(log) = self.log {
                log.durable(log.proposed()).await?;
            }
            let piece = blocks.split_to(blocks.len().min(2 * PIECE_BYTES));
            let position = self.piece_position;
            self.piece_position += piece.len() as u32;
            self.file.write_at(position.into(), vec![piece]).await?;
        }
        Ok(())
    }

    /// Makes the segment durable under its name. At least one batch must have been pushed.
    pub(in crate::storage) async fn finish(&mut self) -> Result<Rc<Segment>> {
        self.end_run();
        pad_to_block(&mut self.piece);
        self.write_whole_blocks().await?;
        let summary = self
            .file
            .seal(&self.info, self.piece_position, std::mem::take(&mut self.index))
            .await?;
        self.file = self.files.publish(self.file.clone(), self.info.id).await?;
        Ok(Rc::new(Segment::new(self.info.clone(), Some(summary.expect("a batch was pushed")))))
    }
}

/// The segments that one rewrite or compaction makes.
pub(super) struct Outputs<'a> {
    log: &'a Log,
    groups: GroupSet,
    /// The order of the first. Each of the others comes right after the one before.
    first_order: u64,
    segment_bytes_max: usize,
    writer: Option<SortedWriter<'a>>,
    pub(super) finished: Vec<Rc<Segment>>,
}

impl<'a> Outputs<'a> {
    pub(super) fn new(
        log: &'a Log,
        groups: GroupSet,
        first_order: u64,
        segment_bytes_max: usize,
    ) -> Self {
        Self { log, groups, first_order, segment_bytes_max, writer: None, finished: Vec::new() }
    }

    /// Like [`SortedWriter::push`]. Returns the order of the segment that the batches are in.
    pub(super) async fn push(
        &mut self,
        key: PartitionKey,
        group: LogGroup,
        payload: &[u8],
    ) -> Result<u64> {
        if self.writer.as_ref().is_some_and(|writer| writer.size_bytes() >= self.segment_bytes_max)
        {
            self.finish().await?;
        }
        let order = self.first_order + self.finished.len() as u64;
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(SortedWriter::create(self.log, order, self.groups).await?),
        };
        writer.push(key, group, payload).await.map(|()| order)
    }

    /// Finishes the segment that is being written, if there is one.
    pub(super) async fn finish(&mut self) -> Result<()> {
        if let Some(writer) = &mut self.writer {
            self.finished.push(writer.finish().await?);
            self.writer = None;
        }
        Ok(())
    }

    /// Removes the files. Any that stay are removed at the next start.
    pub(super) async fn abandon(self) {
        let finished = self.finished.iter().map(|segment| segment.info.id.to_string());
        for name in finished.chain(self.writer.iter().map(|writer| writer.file.name.to_string())) {
            let _ = self.log.files.remove(name).await;
        }
    }
}
