//! Turning decoded records into batches: OTLP requests or JSON, and dead letters.

use std::mem;
use std::ops::RangeInclusive;

use super::target::Root;
use crate::api::grpc::status::{Code, Status};
use crate::record::{BatchBuilder, BatchHeader, Header};
use crate::runtime;
use crate::stef::{OtlpWriter, Reader};

/// Compressing this much takes about a millisecond, for which the core does nothing else.
const BATCH_BYTES: usize = 256 << 10;
/// An unchanged record takes a few bits of its frame, however large it is.
const FRAME_OUTPUT_BYTES_MAX: usize = 1 << 30;
const CAUSE_BYTES_MAX: usize = 512;

/// A batch that takes no more records.
pub(super) struct Sealed<Batch> {
    pub(super) batch: Batch,
    /// The ids of its records, if they are dead letters.
    pub(super) bad_ids: Vec<RangeInclusive<u64>>,
}

/// Fills batches for one topic.
struct Packer {
    open: BatchBuilder,
    timestamp_ms: i64,
    bad_ids: Vec<RangeInclusive<u64>>,
    /// What a batch may have before it is compressed, so that it fits however that turns out.
    batch_bytes_max: usize,
    sealed: Vec<Sealed<BatchBuilder>>,
}

impl Packer {
    fn new(stored_bytes_max: usize) -> Self {
        let batch_bytes_max = stored_bytes_max.saturating_sub(stored_bytes_max / 256 + 64);
        let (open, timestamp_ms, bad_ids, sealed) = Default::default();
        Self { open, timestamp_ms, bad_ids, batch_bytes_max, sealed }
    }

    fn value_bytes_max(&self, headers: &[Header<'_>]) -> usize {
        // The value's length can take four bytes more than that of a null.
        let around = BatchHeader::BYTES + BatchBuilder::record_bytes_max(None, None, headers) + 4;
        self.batch_bytes_max.saturating_sub(around)
    }

    /// Returns about how many bytes that has added.
    fn push(&mut self, value: &[u8], headers: &[Header<'_>], bad_id: Option<u64>) -> usize {
        let record_bytes = BatchBuilder::record_bytes_max(None, Some(value), headers);
        let bytes_max = self.batch_bytes_max.min(BATCH_BYTES);
        if self.open.batch_bytes() + record_bytes > bytes_max {
            self.seal();
        }
        if self.open.record_count() == 0 {
            self.timestamp_ms = runtime::unix_time_ms();
        }
        self.open.push(self.timestamp_ms, None, Some(value), headers);
        if let Some(id) = bad_id {
            let last = self.bad_ids.pop_if(|ids| ids.end() + 1 == id);
            self.bad_ids.push(last.map_or(id, |ids| *ids.start())..=id);
        }
        if self.open.batch_bytes() >= bytes_max {
            self.seal();
        }
        record_bytes
    }

    fn seal(&mut self) {
        if self.open.record_count() > 0 {
            let (batch, bad_ids) = (mem::take(&mut self.open), mem::take(&mut self.bad_ids));
            self.sealed.push(Sealed { batch, bad_ids });
        }
    }

    fn memory_bytes(&self) -> usize {
        let sealed = self.sealed.iter().map(|sealed| sealed.batch.batch_bytes());
        // A buffer doubles as it grows, and compressing makes a copy.
        2 * (self.open.batch_bytes() + sealed.sum::<usize>())
    }
}

pub(super) struct Output {
    /// Without one, each record is stored as JSON.
    otlp: Option<OtlpWriter>,
    json: Vec<u8>,
    records: Packer,
    dead_letters: Packer,
    root: String,
    topic: String,
    frame_bytes: usize,
}

impl Output {
    /// `limits` are the largest batches that `topic` and the topic for dead letters take.
    pub(super) fn new(root: &Root, topic: &str, limits: [usize; 2]) -> Self {
        let [records, dead_letters] = limits.map(Packer::new);
        let bytes_max = records.value_bytes_max(&[]);
        let writer = |signal| OtlpWriter::new(signal, BATCH_BYTES.min(bytes_max), bytes_max);
        Self {
            otlp: root.signal().map(writer),
            json: Vec::new(),
            records,
            dead_letters,
            root: root.name.clone(),
            topic: topic.to_owned(),
            frame_bytes: 0,
        }
    }

    /// Adds the reader's current record. After an error, its frame cannot be stored in full.
    #[inline]
    pub(super) fn push(&mut self, reader: &Reader) -> Result<(), Status> {
        let pushed = match &mut self.otlp {
            Some(writer) => writer
                .push(reader.record())
                .map(|full| full.map_or(0, |request| self.records.push(&request, &[], None))),
            None => {
                self.json.clear();
                let written = reader.write_json(&mut self.json, self.records.value_bytes_max(&[]));
                written.map(|()| self.records.push(&self.json, &[], None))
            }
        };
        self.frame_bytes += pushed.or_else(|cause| self.bury(reader, &cause.to_string()))?;
        if self.frame_bytes > FRAME_OUTPUT_BYTES_MAX {
            let message = "the records of one frame come to more than 1 GiB, the limit";
            return Err(Status::new(Code::ResourceExhausted, message));
        }
        Ok(())
    }

    #[cold]
    fn bury(&mut self, reader: &Reader, cause: &str) -> Result<usize, Status> {
        let id = reader.record_id();
        let (id_text, cause) =
            (id.to_string(), &cause[..cause.floor_char_boundary(CAUSE_BYTES_MAX)]);
        let headers = [
            ("stef.error", cause),
            ("stef.root", &self.root),
            ("stef.topic", &self.topic),
            ("stef.record_id", &id_text),
        ]
        .map(|(name, text)| (name, Some(text.as_bytes())));
        self.json.clear();
        let written =
            reader.write_json(&mut self.json, self.dead_letters.value_bytes_max(&headers));
        // Acknowledging a record that is kept nowhere would lose it.
        written.map_err(|error| {
            let message =
                format!("record {id} is invalid ({cause}), and cannot be a dead letter: {error}");
            Status::new(Code::ResourceExhausted, message)
        })?;
        Ok(self.dead_letters.push(&self.json, &headers, Some(id)))
    }

    pub(super) fn end_frame(&mut self) {
        if let Some(request) = self.otlp.as_mut().and_then(OtlpWriter::finish) {
            self.records.push(&request, &[], None);
        }
        self.records.seal();
        self.dead_letters.seal();
        (self.json, self.frame_bytes) = (Vec::new(), 0);
    }

    #[inline]
    pub(super) fn has_sealed(&self) -> bool {
        !(self.records.sealed.is_empty() && self.dead_letters.sealed.is_empty())
    }

    /// The earliest of a topic's full batches.
    pub(super) fn take_sealed(&mut self) -> Option<Sealed<BatchBuilder>> {
        let mut queues = [&mut self.records.sealed, &mut self.dead_letters.sealed].into_iter();
        Some(queues.find(|queue| !queue.is_empty())?.remove(0))
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.otlp.as_ref().map_or(0, OtlpWriter::memory_bytes)
            + self.json.capacity()
            + self.records.memory_bytes()
            + self.dead_letters.memory_bytes()
    }
}
