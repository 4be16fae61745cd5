//! The bytes of file headers, commits and entries. Integers are little-endian.
//!
//! Every checksum in a segment starts from the segment's random salt and the position of what it
//! covers. So neither the leftovers in a reused file nor a record's content can pass for structure.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use crc32c::{crc32c, crc32c_append};

use super::error::Result;
use super::{LogGroup, PartitionKey, StorageError};
use crate::record::BatchHeader;
use crate::runtime::{aligned_buffer, pad_to_block};

const FORMAT_VERSION: u32 = 1;
const FILE_HEADER_BYTES: usize = 24;

/// The first eight bytes of each kind of file.
#[derive(Clone, Copy)]
pub(super) struct Magic(&'static [u8; 8]);

impl Magic {
    pub(super) const LAYOUT: Self = Self(b"SFLAYOUT");
    pub(super) const CHECKPOINT: Self = Self(b"SFCHECKP");
    pub(super) const SEGMENT: Self = Self(b"SFSEGMNT");
    pub(super) const CUT: Self = Self(b"SFCUTOFF");

    /// `body` behind a header, in whole blocks.
    pub(super) fn wrap(self, body: &[u8]) -> Bytes {
        let mut file = aligned_buffer(FILE_HEADER_BYTES + body.len() + crate::runtime::BLOCK_BYTES);
        file.put_slice(self.0);
        file.put_u32_le(FORMAT_VERSION);
        file.put_u32_le(crc32c(body));
        file.put_u64_le(body.len() as u64);
        file.put_slice(body);
        pad_to_block(&mut file);
        file.freeze()
    }

    /// The body that [`Self::wrap`] was given.
    pub(super) fn unwrap(self, file: impl ToString, mut bytes: Bytes) -> Result<Bytes> {
        if bytes.len() < FILE_HEADER_BYTES || bytes.split_to(8) != self.0[..] {
            return Err(StorageError::damaged(file, "it does not start with its magic number"));
        }
        let (version, checksum, length) =
            (bytes.get_u32_le(), bytes.get_u32_le(), bytes.get_u64_le());
        if version != FORMAT_VERSION {
            return Err(StorageError::Version { file: file.to_string(), version });
        }
        if length > bytes.len() as u64 || crc32c(&bytes[..length as usize]) != checksum {
            return Err(StorageError::damaged(file, "its header's checksum does not match"));
        }
        Ok(bytes.split_to(length as usize))
    }
}

/// A position in a segment, with that segment's salt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) salt: u32,
    pub(super) position: u32,
}

impl Place {
    #[must_use]
    pub(super) fn after(self, bytes: usize) -> Self {
        Self { position: self.position + bytes as u32, ..self }
    }

    fn checksum(self, bytes: &[u8]) -> u32 {
        crc32c_append(self.salt ^ self.position, bytes)
    }

    /// The salt under which [`Self::stamp`] would have given `stamped` at `position`. A CRC can be
    /// run backwards, from its result to what it started from.
    pub(super) fn salt_of(position: u32, mut stamped: &[u8]) -> u32 {
        const POLYNOMIAL: u32 = 0x82f6_3b78;
        let unshift = |state: u32| match state >> 31 {
            1 => (state ^ POLYNOMIAL) << 1 | 1,
            _ => state << 1,
        };
        let mut state = !stamped.get_u32_le();
        for &byte in stamped.iter().rev() {
            state = (0..8).fold(state, |state, _| unshift(state)) ^ u32::from(byte);
        }
        !state ^ position
    }

    /// Fills the first four bytes of `bytes` with the checksum of the rest.
    pub(super) fn stamp(self, bytes: &mut [u8]) {
        let checksum = self.checksum(&bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    }

    /// What follows the checksum that [`Self::stamp`] wrote, if it still matches.
    pub(super) fn verify(self, bytes: &[u8]) -> Option<&[u8]> {
        let (checksum, rest) = bytes.split_first_chunk()?;
        (u32::from_le_bytes(*checksum) == self.checksum(rest)).then_some(rest)
    }
}

/// Starts each commit, on a fresh block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CommitHeader {
    pub(super) segment_number: u64,
    /// Counts a shard's commits from 1, across its segments.
    pub(super) sequence: u64,
    /// Every commit up to this one was durable before this one was written.
    pub(super) durable_sequence: u64,
    /// The size of the entries that follow, without padding.
    pub(super) entry_bytes: u32,
}

impl CommitHeader {
    pub(super) const BYTES: usize = 36;
    const MAGIC: u32 = u32::from_le_bytes(*b"CMIT");

    /// Overwrites the front of `commit`.
    pub(super) fn encode(self, place: Place, commit: &mut [u8]) {
        let mut fields = &mut commit[4..Self::BYTES];
        fields.put_u32_le(Self::MAGIC);
        fields.put_u64_le(self.segment_number);
        fields.put_u64_le(self.sequence);
        fields.put_u64_le(self.durable_sequence);
        fields.put_u32_le(self.entry_bytes);
        place.stamp(&mut commit[..Self::BYTES]);
    }

    pub(super) fn decode(place: Place, commit: &[u8]) -> Option<Self> {
        let mut fields = place.verify(commit.get(..Self::BYTES)?)?;
        (fields.get_u32_le() == Self::MAGIC).then(|| Self {
            segment_number: fields.get_u64_le(),
            sequence: fields.get_u64_le(),
            durable_sequence: fields.get_u64_le(),
            entry_bytes: fields.get_u32_le(),
        })
    }
}

/// What an entry's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EntryKind {
    /// One batch in the journal, or a run of them in a sorted segment.
    Batches = 1,
    /// A [`Trim`].
    Trim = 2,
}

/// Starts each entry. Its checksum also covers the batch headers in the payload, and these hold
/// the checksums of the rest, so every byte is checked and none twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EntryHeader {
    pub(super) kind: EntryKind,
    pub(super) key: PartitionKey,
    pub(super) group: LogGroup,
    /// The group's term, and the entry's index in the group's log. Both are 0 once rewritten.
    pub(super) term: u32,
    pub(super) index: u64,
}

impl EntryHeader {
    pub(super) const BYTES: usize = 32;

    /// Appends an entry to `out`, once `finish` has made its last changes to the copied payload.
    pub(super) fn append(
        self,
        place: Place,
        out: &mut BytesMut,
        payload: &[u8],
        finish: impl FnOnce(&mut [u8]),
    ) {
        let mut header = [0; Self::BYTES];
        let mut fields = &mut header[4..];
        fields.put_u32_le(payload.len() as u32);
        fields.put_u64_le(self.key.packed());
        fields.put_u64_le(self.index);
        fields.put_u32_le(self.term);
        fields.put_u16_le(self.group.0.into());
        fields.put_u16_le(self.kind as u16);

        let start = out.len();
        out.extend_from_slice(&header);
        out.extend_from_slice(payload);
        let entry = &mut out[start..];
        finish(&mut entry[Self::BYTES..]);
        let checksum = entry_checksum(place, self.kind, entry).unwrap_or_default();
        entry[..4].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// `None` if the payload is not what `kind` says.
fn entry_checksum(place: Place, kind: EntryKind, entry: &[u8]) -> Option<u32> {
    if kind != EntryKind::Batches {
        return Some(place.checksum(&entry[4..]));
    }
    let mut rest = &entry[EntryHeader::BYTES..];
    take_batch(&mut rest)?;
    let mut checksum = place.checksum(&entry[4..EntryHeader::BYTES + BatchHeader::BYTES]);
    while !rest.is_empty() {
        checksum = crc32c_append(checksum, take_batch(&mut rest)?.0.as_bytes());
    }
    Some(checksum)
}

fn take_batch<'a>(rest: &mut &'a [u8]) -> Option<(BatchHeader<'a>, &'a [u8])> {
    let header = BatchHeader::new(rest).filter(|h| h.batch_bytes() >= BatchHeader::BYTES)?;
    Some((header, rest.split_off(..header.batch_bytes())?))
}

/// The batches of an entry's payload, each with its header.
pub(super) fn batches(mut payload: &[u8]) -> impl Iterator<Item = (BatchHeader<'_>, &[u8])> {
    std::iter::from_fn(move || take_batch(&mut payload))
}

/// An entry whose header, and whose batches' headers, are as they were written.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry<'a> {
    pub(super) header: EntryHeader,
    pub(super) position: u32,
    pub(super) payload: &'a [u8],
}

impl<'a> Entry<'a> {
    /// Reads the entry at the front of `bytes`.
    pub(super) fn decode(place: Place, bytes: &'a [u8]) -> Option<Self> {
        let mut fields = bytes.get(..EntryHeader::BYTES)?;
        let (checksum, payload_bytes) = (fields.get_u32_le(), fields.get_u32_le());
        let header = EntryHeader {
            key: PartitionKey::unpack(fields.get_u64_le()),
            index: fields.get_u64_le(),
            term: fields.get_u32_le(),
            group: LogGroup(fields.get_u16_le().try_into().ok()?),
            kind: match fields.get_u16_le() {
                1 => EntryKind::Batches,
                2 if payload_bytes as usize == Trim::BYTES => EntryKind::Trim,
                _ => return None,
            },
        };
        let entry = bytes.get(..EntryHeader::BYTES + payload_bytes as usize)?;
        (entry_checksum(place, header.kind, entry)? == checksum).then(|| Self {
            header,
            position: place.position,
            payload: &entry[EntryHeader::BYTES..],
        })
    }

    pub(super) fn size_bytes(&self) -> usize {
        EntryHeader::BYTES + self.payload.len()
    }

    /// Whether the records are as they were written, too.
    pub(super) fn is_intact(&self) -> bool {
        self.header.kind != EntryKind::Batches
            || batches(self.payload).all(|(header, batch)| header.checksum_matches(batch))
    }
}

/// Deletes a partition's records before an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Trim {
    pub(super) start_offset: i64,
    /// How much smaller that makes the partition.
    pub(super) freed_bytes: u64,
}

impl Trim {
    const BYTES: usize = 16;

    pub(super) fn encode(self) -> [u8; Self::BYTES] {
        let mut payload = [0; Self::BYTES];
        let mut fields = &mut payload[..];
        fields.put_i64_le(self.start_offset);
        fields.put_u64_le(self.freed_bytes);
        payload
    }

    /// Reads the payload of an [`EntryKind::Trim`].
    pub(super) fn decode(mut payload: &[u8]) -> Self {
        Self { start_offset: payload.get_i64_le(), freed_bytes: payload.get_u64_le() }
    }
}
