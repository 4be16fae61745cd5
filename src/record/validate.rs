//! The checks that a batch passes before it is stored.

use bytes::Bytes;

use super::header::{self, BatchHeader};
use super::records::Origin;
use super::{Batch, HEADERS_MAX, InvalidBatch, RECORDS_PER_BYTE_MAX, Record, Records, ValidBatch};

/// What a record has in place of a timestamp.
const NO_TIMESTAMP: i64 = -1;

/// What a topic needs to know of a batch's records, besides what its header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Summary {
    pub(super) all_keyed: bool,
    /// Among the records that have one.
    pub(super) min_timestamp_ms: i64,
}

impl Summary {
    pub(super) const EMPTY: Self = Self { all_keyed: true, min_timestamp_ms: i64::MAX };

    #[inline]
    pub(super) fn add(&mut self, timestamp_ms: i64, has_key: bool) {
        self.all_keyed &= has_key;
        if timestamp_ms < self.min_timestamp_ms && timestamp_ms != NO_TIMESTAMP {
            self.min_timestamp_ms = timestamp_ms;
        }
    }
}

/// Checks a batch's records, one after another.
pub(super) struct Census {
    base_offset: i64,
    count: u32,
    max_timestamp_ms: i64,
    summary: Summary,
}

impl Census {
    pub(super) fn new(header: BatchHeader<'_>) -> Self {
        let base_offset = header.base_offset();
        Self { base_offset, count: 0, max_timestamp_ms: i64::MIN, summary: Summary::EMPTY }
    }

    #[inline]
    pub(super) fn add(&mut self, record: &Record<'_>) -> Result<(), InvalidBatch> {
        if record.offset.wrapping_sub(self.base_offset) != i64::from(self.count) {
            return Err(InvalidBatch::Numbering);
        }
        if record.headers.exceed(HEADERS_MAX) {
            return Err(InvalidBatch::TooManyHeaders);
        }
        self.count += 1;
        self.max_timestamp_ms = self.max_timestamp_ms.max(record.timestamp_ms);
        self.summary.add(record.timestamp_ms, record.key.is_some());
        Ok(())
    }

    pub(super) fn finish(self, mut batch: Batch) -> Result<ValidBatch, InvalidBatch> {
        let (Self { count, max_timestamp_ms, summary, .. }, header) = (self, batch.header());
        if count == 0 || count != header.record_count() || count != header.offset_count() {
            return Err(InvalidBatch::Numbering);
        }
        // Some clients leave this field unset, and retention and lookups by time rely on it.
        if max_timestamp_ms != header.max_timestamp_ms() {
            batch = Batch::edited(batch.bytes().to_vec(), |batch| {
                header::set(batch, header::MAX_TIMESTAMP, max_timestamp_ms.to_be_bytes());
            });
        }
        Ok(ValidBatch { batch, summary })
    }
}

impl Batch {
    /// Checks that `bytes` are exactly one new batch that every consumer will be able to read.
    pub fn validate(bytes: Bytes) -> Result<ValidBatch, InvalidBatch> {
        let batch = Self::with_valid_header(bytes)?;
        let header = batch.header();
        let mut census = Census::new(header);
        let mut count = |mut records: Records<'_>| records.try_for_each(|one| census.add(&one?));
        if header.is_compressed() {
            batch.parts()?.try_for_each(|body| count(body?.records()))?;
        } else {
            count(Records::new(Origin::of(header), &batch.bytes()[BatchHeader::BYTES..]))?;
        }
        census.finish(batch)
    }

    #[inline]
    pub(super) fn with_valid_header(bytes: Bytes) -> Result<Self, InvalidBatch> {
        let header = Self::framed(&bytes)?;
        if header.batch_bytes() != bytes.len() {
            return Err(InvalidBatch::Length);
        }
        if !header.checksum_matches(&bytes) {
            return Err(InvalidBatch::Checksum);
        }
        if header.attributes() & header::TRANSACTIONAL_OR_CONTROL != 0 {
            return Err(InvalidBatch::Transactional);
        }
        if header.attributes() & !header::CODEC != 0 {
            return Err(InvalidBatch::Attributes(header.attributes()));
        }
        if header.producer().is_some_and(|p| p.epoch < 0 || p.sequence < 0) {
            return Err(InvalidBatch::Producer);
        }
        let count_max = bytes.len() as u64 * RECORDS_PER_BYTE_MAX;
        if header.codec()?.is_some() && u64::from(header.record_count()) > count_max {
            return Err(InvalidBatch::TooManyRecords);
        }
        Ok(Self(bytes))
    }
}
