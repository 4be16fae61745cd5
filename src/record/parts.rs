//! Reading a batch a part at a time, so that a compressed one is never whole in memory.

use std::fmt;

use bytes::Bytes;

use super::codec::Decoder;
use super::records::Origin;
use super::{BATCH_BYTES_MAX, Batch, BatchHeader, Body, InvalidBatch, varint};

/// A compressed record may be as large as a plain one.
const RECORD_BYTES_MAX: usize = BATCH_BYTES_MAX - BatchHeader::BYTES;

/// No step of a decoder makes more than this.
const STEP_BYTES_MAX: usize = 1 << 20;

/// Iterates over runs of a batch's records, and ends after the first error. Each takes about a
/// millisecond at most to expand, and may be empty. A plain batch has one.
pub struct Parts {
    origin: Origin,
    /// `None` once the last part has been taken.
    source: Option<Source>,
    /// The last part, of `given_bytes`, and then the start of a record.
    buffer: Bytes,
    given_bytes: usize,
    /// The size of that record, if it is known.
    next_bytes: usize,
}

enum Source {
    Plain(Bytes),
    Compressed(Decoder),
}

impl Batch {
    /// Opens the batch's records for reading in bounded time and memory.
    pub fn parts(&self) -> Result<Parts, InvalidBatch> {
        let (header, stored) = (self.header(), self.bytes().slice(BatchHeader::BYTES..));
        let source = match header.codec()? {
            None => Source::Plain(stored),
            Some(codec) => Source::Compressed(Decoder::new(codec, stored)?),
        };
        Ok(Parts {
            origin: Origin::of(header),
            source: Some(source),
            buffer: Bytes::new(),
            given_bytes: 0,
            next_bytes: 0,
        })
    }

    /// Opens all the batch's records at once. A compressed batch can take long, and
    /// [`EXPANDED_BYTES_MAX`](super::EXPANDED_BYTES_MAX) of memory.
    pub fn body(&self) -> Result<Body, InvalidBatch> {
        let (header, mut bytes) = (self.header(), self.bytes().slice(BatchHeader::BYTES..));
        if let Some(codec) = header.codec()? {
            let (mut decoder, mut expanded) = (Decoder::new(codec, bytes)?, Vec::new());
            while !decoder.step(&mut expanded)? {}
            bytes = expanded.into();
        }
        Ok(Body::new(Origin::of(header), bytes))
    }
}

impl Parts {
    /// Whether there are no more parts.
    pub fn is_done(&self) -> bool {
        self.source.is_none()
    }

    /// The size of the record that the next part starts with, or 0 if that is not known.
    pub fn next_record_bytes(&self) -> usize {
        self.next_bytes
    }

    fn expand(&mut self, mut decoder: Decoder) -> Result<Bytes, InvalidBatch> {
        // Unless the caller has kept some of the last part, one buffer serves for all.
        let mut buffer = match std::mem::take(&mut self.buffer).try_into_mut() {
            Ok(unique) => {
                let mut buffer = Vec::from(unique);
                buffer.drain(..self.given_bytes);
                buffer
            }
            Err(shared) => shared[self.given_bytes..].to_vec(),
        };
        if self.next_bytes > 0 {
            // All at once, so that a large record is not moved as it grows.
            let size_bytes = (self.next_bytes + STEP_BYTES_MAX).next_multiple_of(STEP_BYTES_MAX);
            buffer.reserve_exact(size_bytes - buffer.len());
        }
        if decoder.step(&mut buffer)? {
            return Ok(buffer.into());
        }
        (self.given_bytes, self.next_bytes) = whole_records(&buffer)?;
        (self.buffer, self.source) = (buffer.into(), Some(Source::Compressed(decoder)));
        Ok(self.buffer.slice(..self.given_bytes))
    }
}

/// The size of the whole records that `bytes` start with, and of the next if that is known.
fn whole_records(bytes: &[u8]) -> Result<(usize, usize), InvalidBatch> {
    const LENGTH_BYTES_MAX: usize = 5;
    let mut rest = bytes;
    while rest.len() >= LENGTH_BYTES_MAX {
        let mut fields = rest;
        let length = varint::take_i32(&mut fields).and_then(|length| usize::try_from(length).ok());
        let size_bytes = rest.len() - fields.len() + length.ok_or(InvalidBatch::Record)?;
        if size_bytes > RECORD_BYTES_MAX {
            return Err(InvalidBatch::RecordTooLarge);
        }
        if rest.split_off(..size_bytes).is_none() {
            return Ok((bytes.len() - rest.len(), size_bytes));
        }
    }
    Ok((bytes.len() - rest.len(), 0))
}

impl Iterator for Parts {
    type Item = Result<Body, InvalidBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let bytes = match self.source.take()? {
            Source::Plain(bytes) => Ok(bytes),
            Source::Compressed(decoder) => self.expand(decoder),
        };
        Some(bytes.map(|bytes| Body::new(self.origin, bytes)))
    }
}

impl fmt::Debug for Parts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Parts").field("origin", &self.origin).finish_non_exhaustive()
    }
}
