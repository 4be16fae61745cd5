//! Reading the records inside a batch.

use bytes::Bytes;

use super::header::{BASE_TIMESTAMP, BatchHeader};
use super::{Header, InvalidBatch, varint};

/// What a batch's records count their offsets and timestamps from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    offset: i64,
    timestamp_ms: i64,
    /// All ones, or zero if the records' own timestamps do not count.
    timestamp_mask: i64,
}

impl Origin {
    #[inline]
    pub(super) fn of(header: BatchHeader<'_>) -> Self {
        let (timestamp_ms, timestamp_mask) = match header.append_time_ms() {
            Some(time_ms) => (time_ms, 0),
            None => (i64::from_be_bytes(header.field(BASE_TIMESTAMP)), !0),
        };
        Self { offset: header.base_offset(), timestamp_ms, timestamp_mask }
    }
}

/// Some or all of the records of one batch, ready to be read.
#[derive(Debug)]
pub struct Body {
    origin: Origin,
    bytes: Bytes,
}

impl Body {
    pub(super) fn new(origin: Origin, bytes: Bytes) -> Self {
        Self { origin, bytes }
    }

    /// The records, in offset order. Ends after the first error.
    pub fn records(&self) -> Records<'_> {
        Records::new(self.origin, &self.bytes)
    }

    /// The size of the records, expanded.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Turns a key or value of one of [`Self::records`] into an owned buffer without copying it.
    ///
    /// # Panics
    /// If `part` is not from this body.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }
}

/// One record, borrowed from its batch.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    /// Its place in the partition.
    pub offset: i64,
    /// Milliseconds since the Unix epoch, as the producer or the broker gave them.
    pub timestamp_ms: i64,
    /// Null and empty are different keys.
    pub key: Option<&'a [u8]>,
    /// Null is a tombstone in a compacted topic.
    pub value: Option<&'a [u8]>,
    /// In the producer's order. A name can repeat.
    pub headers: Headers<'a>,
    pub(super) encoded: &'a [u8],
}

/// Iterates over a batch's records.
#[derive(Debug)]
pub struct Records<'a> {
    origin: Origin,
    rest: &'a [u8],
}

impl<'a> Records<'a> {
    pub(super) fn new(origin: Origin, rest: &'a [u8]) -> Self {
        Self { origin, rest }
    }

    #[inline]
    fn take(&mut self) -> Option<Record<'a>> {
        let start = self.rest;
        let mut fields = take_nullable(&mut self.rest)??;
        let _attributes = fields.split_off_first()?;
        let timestamp_delta = varint::take(&mut fields)? & self.origin.timestamp_mask;
        let timestamp_ms = self.origin.timestamp_ms.wrapping_add(timestamp_delta);
        let offset = self.origin.offset.wrapping_add(varint::take_i32(&mut fields)?.into());
        let key = take_nullable(&mut fields)?;
        let value = take_nullable(&mut fields)?;
        let header_count = u32::try_from(varint::take_i32(&mut fields)?).ok()?;
        let headers = Headers(fields);
        for _ in 0..header_count {
            take_header(&mut fields)?;
        }
        fields.is_empty().then(|| Record {
            offset,
            timestamp_ms,
            key,
            value,
            headers,
            encoded: &start[..start.len() - self.rest.len()],
        })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, InvalidBatch>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let record = self.take();
        if record.is_none() {
            self.rest = &[];
        }
        Some(record.ok_or(InvalidBatch::Record))
    }
}

/// Iterates over a record's headers.
#[derive(Clone, Debug)]
pub struct Headers<'a>(&'a [u8]);

impl Headers<'_> {
    /// Whether there are more than `count`. Each takes at least two bytes.
    #[inline]
    pub(super) fn exceed(&self, count: usize) -> bool {
        self.0.len() > 2 * count && self.clone().nth(count).is_some()
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    fn next(&mut self) -> Option<Header<'a>> {
        take_header(&mut self.0)
    }
}

fn take_header<'a>(input: &mut &'a [u8]) -> Option<Header<'a>> {
    let name = str::from_utf8(take_nullable(input)??).ok()?;
    Some((name, take_nullable(input)?))
}

/// The outer `None` means malformed, the inner one null.
#[inline]
fn take_nullable<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint::take_i32(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
