//! The fixed fields at the front of a batch.

use super::{Codec, InvalidBatch};

pub(super) const BASE_OFFSET: usize = 0;
pub(super) const LENGTH: usize = 8;
pub(super) const LEADER_EPOCH: usize = 12;
pub(super) const MAGIC: usize = 16;
pub(crate) const CRC: usize = 17;
/// The checksum covers everything from here to the end of the batch.
pub(crate) const ATTRIBUTES: usize = 21;
pub(super) const LAST_OFFSET_DELTA: usize = 23;
pub(crate) const BASE_TIMESTAMP: usize = 27;
pub(super) const MAX_TIMESTAMP: usize = 35;
pub(super) const PRODUCER_ID: usize = 43;
pub(super) const PRODUCER_EPOCH: usize = 51;
pub(super) const BASE_SEQUENCE: usize = 53;
pub(super) const RECORD_COUNT: usize = 57;

/// Bits of the attributes.
pub(super) const CODEC: u16 = 0b111;
pub(super) const APPEND_TIME: u16 = 0b1000;
pub(super) const TRANSACTIONAL_OR_CONTROL: u16 = 0b11_0000;

/// What lets the broker recognise a batch that is sent twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStamp {
    /// Names the producer. Never negative.
    pub id: i64,
    /// A producer raises this to start its sequences again at 0.
    pub epoch: i16,
    /// How many records the producer has sent to this partition before, modulo 2³¹.
    pub sequence: i32,
}

impl ProducerStamp {
    /// The stamp of the batch that follows one of `record_count` records.
    #[must_use]
    pub fn advanced(self, record_count: u32) -> Self {
        let sequence = self.sequence.wrapping_add_unsigned(record_count) & i32::MAX;
        Self { sequence, ..self }
    }
}

/// A view of a batch's header. Nothing in it has been checked.
#[derive(Clone, Copy, Debug)]
pub struct BatchHeader<'a>(&'a [u8; BatchHeader::BYTES]);

impl<'a> BatchHeader<'a> {
    /// The size of a header.
    pub const BYTES: usize = 61;

    /// Views the front of `bytes`, if there are enough of them.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        bytes.first_chunk().map(Self)
    }

    #[inline]
    pub(super) fn field<const N: usize>(self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    /// The header as it is stored.
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The size that the batch claims, this header included.
    #[inline]
    pub fn batch_bytes(self) -> usize {
        LEADER_EPOCH + u32::from_be_bytes(self.field(LENGTH)) as usize
    }

    /// The first offset that the batch spans.
    #[inline]
    pub fn base_offset(self) -> i64 {
        i64::from_be_bytes(self.field(BASE_OFFSET))
    }

    /// How many offsets the batch spans. Compaction can leave fewer records than that.
    #[inline]
    pub fn offset_count(self) -> u32 {
        u32::from_be_bytes(self.field(LAST_OFFSET_DELTA)).wrapping_add(1)
    }

    /// The offset after the last that the batch spans.
    #[inline]
    pub fn end_offset(self) -> i64 {
        self.base_offset().wrapping_add(self.offset_count().into())
    }

    /// How many records the batch holds.
    #[inline]
    pub fn record_count(self) -> u32 {
        u32::from_be_bytes(self.field(RECORD_COUNT))
    }

    /// The latest timestamp among the records, in milliseconds since the Unix epoch.
    #[inline]
    pub fn max_timestamp_ms(self) -> i64 {
        i64::from_be_bytes(self.field(MAX_TIMESTAMP))
    }

    /// The producer's stamp, if it asked for duplicates to be dropped.
    #[inline]
    pub fn producer(self) -> Option<ProducerStamp> {
        let id = i64::from_be_bytes(self.field(PRODUCER_ID));
        (id >= 0).then(|| ProducerStamp {
            id,
            epoch: i16::from_be_bytes(self.field(PRODUCER_EPOCH)),
            sequence: i32::from_be_bytes(self.field(BASE_SEQUENCE)),
        })
    }

    /// Whether the batch says that it is in format 2. Its checksum does not cover that.
    pub fn has_known_format(self) -> bool {
        self.field(MAGIC) == [2]
    }

    /// Whether the records are compressed.
    #[inline]
    pub fn is_compressed(self) -> bool {
        self.attributes() & CODEC != 0
    }

    /// How the records are compressed, if they are.
    #[inline]
    pub fn codec(self) -> Result<Option<Codec>, InvalidBatch> {
        let number = self.attributes() & CODEC;
        let Some(index) = usize::from(number).checked_sub(1) else { return Ok(None) };
        Codec::ALL.get(index).map(|&codec| Some(codec)).ok_or(InvalidBatch::Codec(number))
    }

    /// The time that the broker gave every record in place of its own, if it did.
    #[inline]
    pub fn append_time_ms(self) -> Option<i64> {
        (self.attributes() & APPEND_TIME != 0).then(|| self.max_timestamp_ms())
    }

    #[inline]
    pub(super) fn attributes(self) -> u16 {
        u16::from_be_bytes(self.field(ATTRIBUTES))
    }

    /// Whether `batch`, which starts with this header, has the checksum that the header names.
    #[inline]
    pub fn checksum_matches(self, batch: &[u8]) -> bool {
        let covered = batch.get(ATTRIBUTES..).unwrap_or_default();
        checksum(covered) == u32::from_be_bytes(self.field(CRC))
    }

    /// Gives the batch at the front of `batch` its place in a partition. Neither field is under the
    /// batch's checksum.
    ///
    /// # Panics
    /// If `batch` is shorter than a header.
    pub fn assign(batch: &mut [u8], base_offset: i64, leader_epoch: i32) {
        set(batch, BASE_OFFSET, base_offset.to_be_bytes());
        set(batch, LEADER_EPOCH, leader_epoch.to_be_bytes());
    }
}

/// CRC32C. Carry-less multiplication takes longer to start than the CRC instruction, and is faster.
#[inline]
fn checksum(bytes: &[u8]) -> u32 {
    if bytes.len() < 512 { crc32c::crc32c(bytes) } else { crc_fast::crc32_iscsi(bytes) }
}

pub(super) fn set<const N: usize>(batch: &mut [u8], at: usize, value: [u8; N]) {
    batch[at..at + N].copy_from_slice(&value);
}

pub(super) fn set_producer(batch: &mut [u8], stamp: Option<ProducerStamp>) {
    let (id, epoch, sequence) = stamp.map_or((-1, -1, -1), |s| (s.id, s.epoch, s.sequence));
    set(batch, PRODUCER_ID, id.to_be_bytes());
    set(batch, PRODUCER_EPOCH, epoch.to_be_bytes());
    set(batch, BASE_SEQUENCE, sequence.to_be_bytes());
}

pub(super) fn set_codec(batch: &mut [u8], codec: Option<Codec>) {
    let low_bits = &mut batch[ATTRIBUTES + 1];
    *low_bits = *low_bits & !(CODEC as u8) | codec.map_or(0, |codec| codec as u8);
}

/// Fills in the length and the checksum, once everything else is final.
pub(super) fn seal(batch: &mut [u8]) {
    set(batch, LENGTH, ((batch.len() - LEADER_EPOCH) as u32).to_be_bytes());
    set(batch, CRC, checksum(&batch[ATTRIBUTES..]).to_be_bytes());
}
