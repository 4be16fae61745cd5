//! Writing a batch again without some of its records.

use std::ops::Range;

use super::codec::Encoder;
use super::header::{self, BatchHeader};
use super::{BATCH_BYTES_MAX, Batch, Codec, InvalidBatch, Record, varint};

/// Up to this size, the records are gathered and then compressed knowing their size.
const GATHERED_BYTES_MAX: usize = 64 << 10;

/// Collects some of a batch's records, each still at its offset, under the batch's codec.
///
/// They may compress less well than they did, so the result can be more than one batch. To bound the
/// time of a call, [`Self::push`] only takes a record in, and [`Self::work`] compresses.
pub struct Thinner {
    header: [u8; BatchHeader::BYTES],
    original_codec: Option<Codec>,
    /// These are all of the batch that is being written.
    codec: Option<Codec>,
    offsets: Range<i64>,
    record_count: u32,
    encoder: Option<Encoder>,
    /// What the encoder has not had, after `written_bytes`. Without a codec, the whole batch.
    pending: Vec<u8>,
    written_bytes: usize,
}

impl Thinner {
    /// No records of `batch` yet.
    pub fn new(batch: &Batch) -> Result<Self, InvalidBatch> {
        let header = batch.header();
        let codec = header.codec()?;
        Ok(Self {
            header: header.field(0),
            original_codec: codec,
            codec,
            offsets: header.base_offset()..header.end_offset(),
            record_count: 0,
            encoder: None,
            pending: Vec::new(),
            written_bytes: 0,
        })
    }

    /// Adds a record, once [`Self::work`] has returned false. Returns the batch before it, if it
    /// has to start another.
    pub fn push(&mut self, record: &Record<'_>) -> Option<Batch> {
        let mut full = None;
        if self.original_codec.is_some() {
            // Snappy has the worst bound, of a sixth more.
            let needed_bytes = Encoder::HELD_BYTES_MAX + record.encoded.len() / 6 * 7;
            let size_bytes = self.encoder.as_ref().map_or(self.pending.len(), Encoder::size_bytes);
            if size_bytes + needed_bytes > BATCH_BYTES_MAX {
                full = self.cut(record.offset);
            }
            if self.record_count == 0 {
                self.codec = self.original_codec.filter(|_| needed_bytes <= BATCH_BYTES_MAX);
            }
        }
        if self.record_count == 0 && self.codec.is_none() {
            self.pending.extend_from_slice(&self.header);
        }
        self.record_count += 1;
        if self.offsets.start == self.original().base_offset() {
            self.pending.extend_from_slice(record.encoded);
        } else {
            put_renumbered(&mut self.pending, record.encoded, record.offset - self.offsets.start);
        }
        full
    }

    /// Compresses for about a millisecond at most. Returns false if there was too little to do.
    pub fn work(&mut self) -> bool {
        let waiting = &self.pending[self.written_bytes..];
        let Some(codec) = self.codec.filter(|_| waiting.len() >= GATHERED_BYTES_MAX) else {
            self.pending.drain(..std::mem::take(&mut self.written_bytes));
            return false;
        };
        let new = || {
            // Large records get room for all, so that they are not moved as it grows.
            let mut out = Vec::with_capacity(if waiting.len() > Encoder::HELD_BYTES_MAX {
                BATCH_BYTES_MAX
            } else {
                0
            });
            out.extend_from_slice(&self.header);
            Encoder::new(codec, out)
        };
        self.encoder.get_or_insert_with(new).write(&waiting[..GATHERED_BYTES_MAX]);
        self.written_bytes += GATHERED_BYTES_MAX;
        true
    }

    /// The last batch, or `None` if no record was added.
    pub fn finish(mut self) -> Option<Batch> {
        self.cut(self.offsets.end)
    }

    fn original(&self) -> BatchHeader<'_> {
        BatchHeader::new(&self.header).expect("it has a header's size")
    }

    /// Ends the current batch before `end_offset`, unless it is empty.
    fn cut(&mut self, end_offset: i64) -> Option<Batch> {
        let record_count = Some(std::mem::take(&mut self.record_count)).filter(|&n| n > 0)?;
        let pending = std::mem::take(&mut self.pending);
        let bytes = match (self.encoder.take(), self.codec) {
            (Some(mut encoder), _) => {
                encoder.write(&pending[std::mem::take(&mut self.written_bytes)..]);
                encoder.finish()
            }
            (None, Some(codec)) => Encoder::compress(codec, &self.header, &pending),
            (None, None) => pending,
        };

        let base_offset = std::mem::replace(&mut self.offsets.start, end_offset);
        let original = self.original();
        let skipped_count = base_offset.wrapping_sub(original.base_offset()) as u32;
        let last_offset_delta = (end_offset.wrapping_sub(base_offset) as u32).wrapping_sub(1);
        Some(Batch::edited(bytes, |batch| {
            header::set(batch, header::BASE_OFFSET, base_offset.to_be_bytes());
            header::set(batch, header::LAST_OFFSET_DELTA, last_offset_delta.to_be_bytes());
            header::set(batch, header::RECORD_COUNT, record_count.to_be_bytes());
            header::set_codec(batch, self.codec);
            if let Some(stamp) = original.producer() {
                header::set_producer(batch, Some(stamp.advanced(skipped_count)));
            }
        }))
    }
}

/// Appends a record that has been read, with another distance from its batch's first offset.
fn put_renumbered(out: &mut Vec<u8>, mut encoded: &[u8], offset_delta: i64) {
    varint::take(&mut encoded);
    let mut rest = &encoded[1..];
    varint::take(&mut rest);
    let attributes_and_timestamp = &encoded[..encoded.len() - rest.len()];
    varint::take(&mut rest);
    let length = attributes_and_timestamp.len() + varint::size(offset_delta) + rest.len();
    varint::put(out, length as i64);
    out.extend_from_slice(attributes_and_timestamp);
    varint::put(out, offset_delta);
    out.extend_from_slice(rest);
}

impl std::fmt::Debug for Thinner {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Thinner").field("offsets", &self.offsets).finish_non_exhaustive()
    }
}

#[cfg(test)]
impl Batch {
    /// The same batch with only the records that `keep` accepts, if that leaves any.
    pub(crate) fn retain(
        &self,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Option<Self>, InvalidBatch> {
        let mut thinner = Thinner::new(self)?;
        for record in self.body()?.records().flatten().filter(|record| keep(record)) {
            assert_eq!(thinner.push(&record), None);
            while thinner.work() {}
        }
        Ok(thinner.finish())
    }
}
