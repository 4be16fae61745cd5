//! Whole batches, and the checks that one passes before it is stored.

use std::ops::Deref;

use bytes::Bytes;

use super::HEADERS_MAX;
use super::header::{self, BatchHeader, ProducerStamp};
use super::records::{Body, Record};

const COMPRESSION_MASK: u16 = 0b111;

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
    /// The batch is compressed, transactional, or marked as only a broker may mark it.
    #[error("the batch's attributes {0:#06x} are not supported")]
    Attributes(u16),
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

/// One batch whose length and format have been checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch(Bytes);

impl Batch {
    /// Takes the first batch off `bytes`, or `None` if they are empty. Does not verify the checksum.
    pub fn split(bytes: &mut Bytes) -> Result<Option<Self>, InvalidBatch> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let size = Self::framed(bytes)?.batch_bytes();
        Ok(Some(Self(bytes.split_to(size))))
    }

    fn framed(bytes: &[u8]) -> Result<BatchHeader<'_>, InvalidBatch> {
        if let Some(&magic) = bytes.get(header::MAGIC).filter(|&&magic| magic != 2) {
            return Err(InvalidBatch::Magic(magic));
        }
        BatchHeader::new(bytes)
            .filter(|header| (BatchHeader::BYTES..=bytes.len()).contains(&header.batch_bytes()))
            .ok_or(InvalidBatch::Length)
    }

    /// Checks that `bytes` are exactly one new batch that every consumer will be able to read.
    pub fn validate(bytes: Bytes) -> Result<ValidBatch, InvalidBatch> {
        let header = Self::framed(&bytes)?;
        if header.batch_bytes() != bytes.len() {
            return Err(InvalidBatch::Length);
        }
        if !header.checksum_matches(&bytes) {
            return Err(InvalidBatch::Checksum);
        }
        if header.attributes() != 0 {
            return Err(InvalidBatch::Attributes(header.attributes()));
        }
        if header.producer().is_some_and(|p| p.epoch < 0 || p.sequence < 0) {
            return Err(InvalidBatch::Producer);
        }

        let (mut count, mut max_timestamp_ms, mut all_keyed) = (0u32, i64::MIN, true);
        for record in super::Records::new(header, &bytes[BatchHeader::BYTES..]) {
            let record = record?;
            if record.offset.wrapping_sub(header.base_offset()) != i64::from(count) {
                return Err(InvalidBatch::Numbering);
            }
            if record.headers.exceed(HEADERS_MAX) {
                return Err(InvalidBatch::TooManyHeaders);
            }
            count += 1;
            max_timestamp_ms = max_timestamp_ms.max(record.timestamp_ms);
            all_keyed &= record.key.is_some();
        }
        if count == 0 || count != header.record_count() || count != header.offset_count() {
            return Err(InvalidBatch::Numbering);
        }

        // Some clients leave this field unset, and retention and lookups by time rely on it.
        let batch = if max_timestamp_ms == header.max_timestamp_ms() {
            Self(bytes)
        } else {
            Self::edited(bytes.to_vec(), |batch| {
                header::set(batch, header::MAX_TIMESTAMP, max_timestamp_ms.to_be_bytes());
            })
        };
        Ok(ValidBatch { batch, all_keyed })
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

    /// Opens the batch's records for reading.
    pub fn body(&self) -> Result<Body<'_>, InvalidBatch> {
        let header = self.header();
        if header.attributes() & COMPRESSION_MASK != 0 {
            return Err(InvalidBatch::Attributes(header.attributes()));
        }
        Ok(Body::new(header, self.0.slice(BatchHeader::BYTES..)))
    }

    /// The same batch with only the records that `keep` accepts, each still at its offset.
    /// `None` if that removes the last of them. A [`Self::placeholder`] stays.
    pub fn retain(
        &self,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Option<Self>, InvalidBatch> {
        let mut kept = self.header().as_bytes().to_vec();
        let mut count = 0u32;
        for record in self.body()?.records() {
            let record = record?;
            if keep(&record) {
                kept.extend_from_slice(record.encoded);
                count += 1;
            }
        }
        Ok(match count {
            _ if count == self.header().record_count() => Some(self.clone()),
            0 => None,
            _ => Some(Self::edited(kept, |batch| {
                header::set(batch, header::RECORD_COUNT, count.to_be_bytes());
            })),
        })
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
    pub(super) all_keyed: bool,
}

impl ValidBatch {
    /// Whether every record has a key, as a compacted topic requires.
    pub fn all_keyed(&self) -> bool {
        self.all_keyed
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
