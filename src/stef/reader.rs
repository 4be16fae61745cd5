//! One stream, from its bytes to its records.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::StefError::{self, Corrupt, OlderFormat};
use super::column::take_uvarint;
use super::decode::Decoder;
use super::frames::{Frames, RESTART_CODECS, RESTART_DICTIONARIES};
use super::json::JsonWriter;
use super::plan::Plan;
use super::{Invalid, Schema, Value};

/// About how many nanoseconds a step of each kind takes.
const WORK_PER_VALUE: usize = 8;
const WORK_PER_FEED: usize = 200;

/// Reads a stream. [`Self::feed`] it, [`Self::advance`] until that says no, and feed it again.
/// After an error it must be dropped.
pub struct Reader {
    schema: Arc<Schema>,
    root: usize,
    frames: Frames,
    /// For the reader's own schema, until the header has been read.
    decoder: Decoder,
    has_header: bool,
    record_id: u64,
    frame_ids: RangeInclusive<u64>,
    work: usize,
}

impl Reader {
    /// `None` unless the schema has that root.
    pub fn new(schema: Arc<Schema>, root: &str) -> Option<Self> {
        let root = schema.root(root)?;
        Some(Self {
            decoder: Decoder::new(Plan::new(&schema, root, None).ok()?),
            schema,
            root,
            frames: Frames::default(),
            has_header: false,
            record_id: 0,
            frame_ids: RangeInclusive::new(1, 0),
            work: 0,
        })
    }

    /// Takes bytes off the front of `input`: a bounded step's worth, and never past the end of a
    /// frame. It takes none while the frame before has records left.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<(), StefError> {
        if self.record_id < *self.frame_ids.end() {
            return Ok(());
        }
        self.frame_ids = self.record_id + 1..=self.record_id;
        let (offered_bytes, filled_bytes) = (input.len(), self.frames.content.len());
        let is_whole = self.frames.feed(input)?;
        let made_bytes = self.frames.content.len().abs_diff(filled_bytes);
        self.work += WORK_PER_FEED + offered_bytes - input.len() + made_bytes;
        if !is_whole {
            return Ok(());
        }
        let Frames { flags, content, size_bytes, .. } = &self.frames;
        if !std::mem::replace(&mut self.has_header, true) {
            if let Some(counts) = senders_field_counts(&content[..*size_bytes])? {
                self.decoder = Decoder::new(Plan::new(&self.schema, self.root, Some(&counts))?);
            }
            return Ok(());
        }
        if flags & RESTART_DICTIONARIES != 0 {
            self.decoder.restart_dictionaries();
        }
        if flags & RESTART_CODECS != 0 {
            self.decoder.restart_codecs();
        }
        let record_count = self.decoder.start_frame(content, *size_bytes).map_err(Clone::clone)?;
        if record_count > 8 * *size_bytes as u64 {
            return Err(Corrupt("a frame has more records than bits"));
        }
        self.work += WORK_PER_VALUE * self.decoder.plan.nodes.len();
        self.frame_ids = self.record_id + 1..=self.record_id + record_count;
        Ok(())
    }

    /// Decodes the frame's next record. False if it has no more.
    #[inline]
    pub fn advance(&mut self) -> Result<bool, StefError> {
        if self.record_id >= *self.frame_ids.end() {
            return Ok(false);
        }
        let value_count = self.decoder.next_record(&self.frames.content).map_err(Clone::clone)?;
        self.work += WORK_PER_VALUE * (1 + value_count);
        self.record_id += 1;
        Ok(true)
    }

    /// The latest record.
    pub fn record(&self) -> &Value {
        &self.decoder.record
    }

    /// The number of the latest record, from 1.
    pub fn record_id(&self) -> u64 {
        self.record_id
    }

    /// The numbers of the records in the frame that is being read. Empty until it has all arrived.
    pub fn frame_ids(&self) -> RangeInclusive<u64> {
        self.frame_ids.clone()
    }

    /// About how many nanoseconds of work it has done since the last call.
    pub fn take_work(&mut self) -> usize {
        std::mem::take(&mut self.work)
    }

    /// About the memory that it holds.
    pub fn memory_bytes(&self) -> usize {
        self.frames.memory_bytes() + self.decoder.memory_bytes()
    }

    /// Whether the stream could end here.
    pub fn is_between_frames(&self) -> bool {
        self.frames.is_between_frames()
    }

    /// Appends the latest record as JSON, or nothing if that would take more than `bytes_max`.
    pub fn write_json(&self, out: &mut Vec<u8>, bytes_max: usize) -> Result<(), Invalid> {
        let start = out.len();
        let (schema, nodes, end_max) =
            (&self.schema, &self.decoder.plan.nodes, start.saturating_add(bytes_max));
        JsonWriter { schema, nodes, out, end_max }
            .write(0, self.record(), 0)
            .inspect_err(|_| out.truncate(start))
    }
}

/// The wire schema in the first frame, unless the sender leaves it to the handshake.
fn senders_field_counts(mut header: &[u8]) -> Result<Option<Vec<u64>>, StefError> {
    const NAMED: StefError = OlderFormat("its header names the schema's types");
    if header.starts_with(b"{\"") {
        return Err(OlderFormat("its header is JSON"));
    }
    let length = take_uvarint(&mut header).and_then(|length| usize::try_from(length).ok());
    let mut wire =
        length.and_then(|length| header.get(..length)).ok_or(Corrupt("its header is cut short"))?;
    if wire.is_empty() {
        return Ok(None);
    }
    let count = take_uvarint(&mut wire).filter(|&count| count <= 1024).ok_or(NAMED)?;
    let counts: Option<Vec<_>> = (0..count).map(|_| take_uvarint(&mut wire)).collect();
    counts.filter(|_| wire.is_empty()).map(Some).ok_or(NAMED)
}
