//! Writing a batch.

use super::codec::Encoder;
use super::header::{self, BatchHeader, ProducerStamp};
use super::validate::Summary;
use super::{Batch, Codec, Header, ValidBatch, varint};

/// Collects records into one batch. The caller keeps it within its topic's size limit.
#[derive(Debug)]
pub struct BatchBuilder {
    bytes: Vec<u8>,
    record_count: u32,
    base_timestamp_ms: i64,
    max_timestamp_ms: i64,
    summary: Summary,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl BatchBuilder {
    /// An empty batch with room for `record_bytes` of records.
    pub fn with_capacity(record_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(BatchHeader::BYTES + record_bytes);
        bytes.resize(BatchHeader::BYTES, 0);
        Self {
            bytes,
            record_count: 0,
            base_timestamp_ms: 0,
            max_timestamp_ms: i64::MIN,
            summary: Summary::EMPTY,
        }
    }

    /// The most that [`Self::push`] can add to a batch for such a record.
    pub fn record_bytes_max(
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) -> usize {
        // The record's length, attributes, timestamp and offset, each at its longest.
        5 + 1 + 10 + 5 + content_bytes(key, value, headers)
    }

    /// Adds a record after those already there.
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) {
        if self.record_count == 0 {
            self.base_timestamp_ms = timestamp_ms;
        }
        let timestamp_delta = timestamp_ms.wrapping_sub(self.base_timestamp_ms);
        let offset_delta = i64::from(self.record_count);
        let length = 1
            + varint::size(timestamp_delta)
            + varint::size(offset_delta)
            + content_bytes(key, value, headers);

        let out = &mut self.bytes;
        out.reserve(varint::size(length as i64) + length);
        varint::put(out, length as i64);
        out.push(0);
        varint::put(out, timestamp_delta);
        varint::put(out, offset_delta);
        put_nullable(out, key);
        put_nullable(out, value);
        varint::put(out, headers.len() as i64);
        for (name, value) in headers {
            put_nullable(out, Some(name.as_bytes()));
            put_nullable(out, *value);
        }

        self.record_count += 1;
        self.max_timestamp_ms = self.max_timestamp_ms.max(timestamp_ms);
        self.summary.add(timestamp_ms, key.is_some());
    }

    /// How many records have been added.
    pub fn record_count(&self) -> u32 {
        self.record_count
    }

    /// The size of the batch so far, header included.
    pub fn batch_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The finished batch, or `None` if it has no records.
    pub fn finish(self, producer: Option<ProducerStamp>) -> Option<ValidBatch> {
        self.finish_with(None, producer)
    }

    /// Like [`Self::finish`], with the records compressed if there is a `codec`. The caller keeps
    /// them within [`EXPANDED_BYTES_MAX`](super::EXPANDED_BYTES_MAX).
    pub fn finish_with(
        mut self,
        codec: Option<Codec>,
        producer: Option<ProducerStamp>,
    ) -> Option<ValidBatch> {
        let last_offset_delta = self.record_count.checked_sub(1)?;
        if let Some(codec) = codec {
            let (header, records) = self.bytes.split_at(BatchHeader::BYTES);
            self.bytes = Encoder::compress(codec, header, records);
        }
        let batch = Batch::edited(self.bytes, |batch| {
            BatchHeader::assign(batch, 0, -1);
            header::set(batch, header::MAGIC, [2]);
            header::set(batch, header::LAST_OFFSET_DELTA, last_offset_delta.to_be_bytes());
            header::set(batch, header::BASE_TIMESTAMP, self.base_timestamp_ms.to_be_bytes());
            header::set(batch, header::MAX_TIMESTAMP, self.max_timestamp_ms.to_be_bytes());
            header::set_codec(batch, codec);
            header::set_producer(batch, producer);
            header::set(batch, header::RECORD_COUNT, self.record_count.to_be_bytes());
        });
        Some(ValidBatch { batch, summary: self.summary })
    }
}

fn content_bytes(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header<'_>]) -> usize {
    let header_bytes = headers
        .iter()
        .map(|(name, value)| nullable_bytes(Some(name.as_bytes())) + nullable_bytes(*value));
    nullable_bytes(key)
        + nullable_bytes(value)
        + varint::size(headers.len() as i64)
        + header_bytes.sum::<usize>()
}

fn nullable_bytes(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| varint::size(bytes.len() as i64) + bytes.len())
}

fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    varint::put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}
