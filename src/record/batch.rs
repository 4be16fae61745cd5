//! Whole batches.

use std::ops::Deref;

use bytes::Bytes;

use super::header::{self, BatchHeader, ProducerStamp};
use super::validate::Summary;
use super::{BATCH_BYTES_MAX, Codec, EXPANDED_BYTES_MAX, Flaw, HEADERS_MAX, RECORDS_PER_BYTE_MAX};

/// Why some bytes are not an acceptable batch. Sending them again cannot help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidBatch {
    /// The length field disagrees with the bytes that are there.
    #[error("the batch's length field does not match its size")]
    Length,
    /// The batch is in one of Kafka's older formats, or is no batch.
    #[error("the batch is in format {0}, and only format 2 is supported")]
    Magic(u8),
    /// The bytes changed on their way.
    #[error("the batch's checksum does not match its content")]
    Checksum,
    /// The batch is marked as only a broker may mark it.
    #[error("the batch's attributes {0:#06x} are not supported")]
    Attributes(u16),
    /// The batch is part of a transaction, or marks the end of one.
    #[error("the batch's attributes mark it as part of a transaction, which is not supported")]
    Transactional,
    /// The attributes name no [`Codec`].
    #[error("the batch's compression type {0} is none of gzip, snappy, lz4 and zstd")]
    Codec(u16),
    /// Some consumer could not expand the records.
    #[error("the batch's {0} data {1}")]
    Compression(Codec, Flaw),
    /// The records expand to more than [`EXPANDED_BYTES_MAX`].
    #[error("the batch expands to more than {} MiB", EXPANDED_BYTES_MAX >> 20)]
    ExpandsTooFar,
    /// A compressed record is larger than a plain one can be.
    #[error("a record in the batch expands to more than {} MiB", BATCH_BYTES_MAX >> 20)]
    RecordTooLarge,
    /// The batch claims more than [`RECORDS_PER_BYTE_MAX`].
    #[error("the batch has more than {RECORDS_PER_BYTE_MAX} records for each of its bytes")]
    TooManyRecords,
    /// The header's counts disagree with the records, or there are none.
    #[error("the batch's records are missing or are not numbered from 0 without gaps")]
    Numbering,
    /// The batch has a producer id but a negative epoch or sequence.
    #[error("the batch has a producer id with a negative epoch or sequence")]
    Producer,
    /// A record has more than [`HEADERS_MAX`] headers.
    #[error("a record in the batch has more than {HEADERS_MAX} headers")]
    TooManyHeaders,
    /// A record's fields overrun it or fall short of it, or a header's name is not UTF-8.
    #[error("a record in the batch is malformed")]
    Record,
}

impl InvalidBatch {
    /// Whether the batch is past a limit on size, so that smaller ones might pass.
    pub fn is_too_large(self) -> bool {
        use InvalidBatch::*;
        matches!(
            self,
            ExpandsTooFar | RecordTooLarge | TooManyRecords | Compression(_, Flaw::History)
        )
    }
}

/// One batch whose length and format have been checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch(pub(super) Bytes);

impl Batch {
    /// Takes the first batch off `bytes`, or `None` if they are empty. Does not verify the checksum.
    pub fn split(bytes: &mut Bytes) -> Result<Option<Self>, InvalidBatch> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let size = Self::framed(bytes)?.batch_bytes();
        Ok(Some(Self(bytes.split_to(size))))
    }

    /// Whether any of the batches in `bytes` is compressed.
    pub fn any_compressed(mut bytes: &[u8]) -> bool {
        while let Ok(header) = Self::framed(bytes) {
            if header.is_compressed() {
                return true;
            }
            bytes = &bytes[header.batch_bytes()..];
        }
        false
    }

    pub(super) fn framed(bytes: &[u8]) -> Result<BatchHeader<'_>, InvalidBatch> {
        if let Some(&magic) = bytes.get(header::MAGIC).filter(|&&magic| magic != 2) {
            return Err(InvalidBatch::Magic(magic));
        }
        BatchHeader::new(bytes)
            .filter(|header| (BatchHeader::BYTES..=bytes.len()).contains(&header.batch_bytes()))
            .ok_or(InvalidBatch::Length)
    }

    /// A batch without records or timestamp that takes readers past `offset_count` offsets, which
    /// must be at least 1, before `end_offset`.
    pub fn placeholder(end_offset: i64, offset_count: i32) -> Self {
        Self::edited(vec![0; BatchHeader::BYTES], |batch| {
            BatchHeader::assign(batch, end_offset - i64::from(offset_count), -1);
            header::set(batch, header::MAGIC, [2]);
            header::set(batch, header::LAST_OFFSET_DELTA, (offset_count - 1).to_be_bytes());
            header::set(batch, header::BASE_TIMESTAMP, (-1i64).to_be_bytes());
            header::set(batch, header::MAX_TIMESTAMP, (-1i64).to_be_bytes());
            header::set_producer(batch, None);
        })
    }

    pub(super) fn edited(mut bytes: Vec<u8>, edit: impl FnOnce(&mut [u8])) -> Self {
        edit(&mut bytes);
        header::seal(&mut bytes);
        Self(bytes.into())
    }

    /// The batch's fixed fields.
    #[inline]
    pub fn header(&self) -> BatchHeader<'_> {
        BatchHeader::new(&self.0).expect("every constructor checks the length")
    }

    /// Fails if the bytes changed since the batch was built.
    pub fn verify_checksum(&self) -> Result<(), InvalidBatch> {
        let intact = self.header().checksum_matches(&self.0);
        intact.then_some(()).ok_or(InvalidBatch::Checksum)
    }

    /// The batch as it is sent and stored.
    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}

/// A new batch that is fit to be stored: it came from a builder or through [`Batch::validate`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValidBatch {
    pub(super) batch: Batch,
    pub(super) summary: Summary,
}

impl ValidBatch {
    /// Whether every record has a key, as a compacted topic requires.
    pub fn all_keyed(&self) -> bool {
        self.summary.all_keyed
    }

    /// The earliest and the latest timestamp, unless every record has -1, which means none.
    pub fn timestamps_ms(&self) -> Option<[i64; 2]> {
        let (min, max) = (self.summary.min_timestamp_ms, self.header().max_timestamp_ms());
        (min <= max).then_some([min, max])
    }

    /// The same records, which readers will see at `time_ms`. Only the header changes.
    #[must_use]
    pub fn appended_at(self, time_ms: i64) -> Self {
        let attributes = self.header().attributes() | header::APPEND_TIME;
        let batch = Batch::edited(self.batch.0.into(), |batch| {
            header::set(batch, header::ATTRIBUTES, attributes.to_be_bytes());
            header::set(batch, header::MAX_TIMESTAMP, time_ms.to_be_bytes());
        });
        Self { batch, summary: Summary { min_timestamp_ms: time_ms, ..self.summary } }
    }

    /// The same records under another stamp.
    #[must_use]
    pub fn restamped(self, stamp: ProducerStamp) -> Self {
        let batch = Batch::edited(self.batch.0.into(), |b| header::set_producer(b, Some(stamp)));
        Self { batch, ..self }
    }
}

impl Deref for ValidBatch {
    type Target = Batch;

    fn deref(&self) -> &Batch {
        &self.batch
    }
}
