//! Reading the records inside a batch.

use bytes::Bytes;

use super::header::{BASE_TIMESTAMP, BatchHeader};
use super::{Header, InvalidBatch, varint};

/// The records of one batch, ready to be read.
#[derive(Debug)]
pub struct Body<'a> {
    header: BatchHeader<'a>,
    bytes: Bytes,
}

impl<'a> Body<'a> {
    pub(super) fn new(header: BatchHeader<'a>, bytes: Bytes) -> Self {
        Self { header, bytes }
    }

    /// The records, in offset order. Ends after the first error.
    pub fn records(&self) -> Records<'_> {
        Records::new(self.header, &self.bytes)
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
    /// Milliseconds since the Unix epoch, as the producer gave them.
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
    base_offset: i64,
    base_timestamp_ms: i64,
    rest: &'a [u8],
}

impl<'a> Records<'a> {
    pub(super) fn new(header: BatchHeader<'_>, rest: &'a [u8]) -> Self {
        Self {
            base_offset: header.base_offset(),
            base_timestamp_ms: i64::from_be_bytes(header.field(BASE_TIMESTAMP)),
            rest,
        }
    }

    #[inline]
    fn take(&mut self) -> Option<Record<'a>> {
        let start = self.rest;
        let mut fields = take_nullable(&mut self.rest)??;
        let _attributes = fields.split_off_first()?;
        let timestamp_ms = self.base_timestamp_ms.wrapping_add(varint::take(&mut fields)?);
        let offset = self.base_offset.wrapping_add(varint::take_i32(&mut fields)?.into());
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
