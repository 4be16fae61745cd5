//! Where in a segment each partition's batches are.
//!
//! While a segment is written its index is an [`OpenIndex`] in memory. Sealing appends it to the
//! file as pages of one block each, sorted by partition and offset, and then a directory with the
//! last entry of each page.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rustc_hash::FxHashMap;

use super::PartitionKey;
use super::format::{self, EntryHeader, Place};
use crate::record::varint;
use crate::runtime::{BLOCK_BYTES, aligned_buffer, pad_to_block};

/// A page starts with its checksum and how many entries it has.
const PAGE_HEADER_BYTES: usize = 6;
/// Six integers of up to ten bytes.
const ENCODED_ENTRY_BYTES_MAX: usize = 60;

/// Describes one entry of batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct IndexEntry {
    pub(super) key: PartitionKey,
    pub(super) base_offset: i64,
    pub(super) end_offset: i64,
    pub(super) max_timestamp_ms: i64,
    /// Where the entry's header is.
    pub(super) position: u32,
    pub(super) payload_bytes: u32,
}

/// What the index is sorted by: a partition, and the offset at which an entry of it ends.
pub(super) type Bound = (PartitionKey, i64);

impl IndexEntry {
    /// Describes a payload of whole batches.
    pub(super) fn describe(key: PartitionKey, position: u32, payload: &[u8]) -> Self {
        let mut entry = Self {
            key,
            base_offset: i64::MAX,
            end_offset: 0,
            max_timestamp_ms: i64::MIN,
            position,
            payload_bytes: payload.len() as u32,
        };
        for (batch, _) in format::batches(payload) {
            entry.base_offset = entry.base_offset.min(batch.base_offset());
            entry.end_offset = batch.end_offset();
            entry.max_timestamp_ms = entry.max_timestamp_ms.max(batch.max_timestamp_ms());
        }
        entry
    }

    pub(super) fn bound(&self) -> Bound {
        (self.key, self.end_offset)
    }

    /// The size of the entry with its header.
    pub(super) fn size_bytes(&self) -> u64 {
        (self.end_position() - self.position).into()
    }

    /// The position just after the entry.
    pub(super) fn end_position(&self) -> u32 {
        self.position + EntryHeader::BYTES as u32 + self.payload_bytes
    }

    /// Writes the entry as its differences from `previous`, which are mostly one byte each.
    fn encode(&self, previous: &Self, out: &mut Vec<u8>) {
        varint::put(out, self.key.packed().wrapping_sub(previous.key.packed()) as i64);
        varint::put(out, self.base_offset.wrapping_sub(previous.end_offset));
        varint::put(out, self.end_offset.wrapping_sub(self.base_offset));
        varint::put(out, self.max_timestamp_ms.wrapping_sub(previous.max_timestamp_ms));
        varint::put(out, i64::from(self.position) - i64::from(previous.position));
        varint::put(out, i64::from(self.payload_bytes) - i64::from(previous.payload_bytes));
    }

    fn decode(previous: &Self, input: &mut &[u8]) -> Option<Self> {
        let mut after = |base: i64| Some(base.wrapping_add(varint::take(input)?));
        let key = PartitionKey::unpack(after(previous.key.packed() as i64)? as u64);
        let base_offset = after(previous.end_offset)?;
        Some(Self {
            key,
            base_offset,
            end_offset: after(base_offset)?,
            max_timestamp_ms: after(previous.max_timestamp_ms)?,
            position: after(previous.position.into())?.try_into().ok()?,
            payload_bytes: after(previous.payload_bytes.into())?.try_into().ok()?,
        })
    }
}

/// The index of a segment that is not sealed yet.
#[derive(Debug, Default)]
pub(super) struct OpenIndex {
    partitions: FxHashMap<PartitionKey, Vec<IndexEntry>>,
}

impl OpenIndex {
    pub(super) fn push(&mut self, entry: IndexEntry) {
        self.partitions.entry(entry.key).or_default().push(entry);
    }

    /// A partition's entries, in offset order.
    pub(super) fn entries(&self, key: PartitionKey) -> &[IndexEntry] {
        self.partitions.get(&key).map_or(&[], Vec::as_slice)
    }

    pub(super) fn sorted_keys(&self) -> Vec<PartitionKey> {
        let mut keys: Vec<_> = self.partitions.keys().copied().collect();
        keys.sort_unstable_by_key(|key| key.packed());
        keys
    }
}

/// Where a sealed segment's index is, and the little about it that stays in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IndexSummary {
    /// The first page. All the entries are before it.
    pub(super) position: u32,
    pub(super) page_count: u32,
    pub(super) first_key: PartitionKey,
    pub(super) last_key: PartitionKey,
    pub(super) max_timestamp_ms: i64,
}

impl IndexSummary {
    pub(super) fn page_position(&self, page: u32) -> u32 {
        self.position + page * BLOCK_BYTES as u32
    }

    pub(super) fn directory_position(&self) -> u32 {
        self.page_position(self.page_count)
    }

    pub(super) fn directory_bytes(&self) -> usize {
        (4 + 16 * self.page_count as usize).next_multiple_of(BLOCK_BYTES)
    }

    /// The length of the whole segment file.
    pub(super) fn file_bytes(&self) -> u64 {
        u64::from(self.directory_position()) + self.directory_bytes() as u64
    }
}

/// Encodes an index from entries that arrive in order.
#[derive(Default)]
pub(super) struct IndexWriter {
    pages: Vec<Vec<u8>>,
    /// The last entry of each page.
    directory: Vec<Bound>,
    previous: IndexEntry,
    first_key: PartitionKey,
    max_timestamp_ms: Option<i64>,
}

impl IndexWriter {
    pub(super) fn push(&mut self, entry: &IndexEntry) {
        if self.pages.is_empty() {
            self.first_key = entry.key;
        }
        if self.pages.last().is_none_or(|page| page.len() + ENCODED_ENTRY_BYTES_MAX > BLOCK_BYTES) {
            let mut page = Vec::with_capacity(BLOCK_BYTES);
            page.resize(PAGE_HEADER_BYTES, 0);
            self.pages.push(page);
            self.directory.push(entry.bound());
            self.previous = IndexEntry::default();
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        entry.encode(&self.previous, page);
        let count = u16::from_le_bytes([page[4], page[5]]) + 1;
        page[4..6].copy_from_slice(&count.to_le_bytes());
        self.directory[last] = entry.bound();
        self.previous = *entry;
        self.max_timestamp_ms = self.max_timestamp_ms.max(Some(entry.max_timestamp_ms));
    }

    /// The blocks to write at `place`, or `None` if there are no entries.
    pub(super) fn finish(self, place: Place) -> Option<(IndexSummary, Bytes)> {
        let summary = IndexSummary {
            position: place.position,
            page_count: self.pages.len() as u32,
            first_key: self.first_key,
            last_key: self.previous.key,
            max_timestamp_ms: self.max_timestamp_ms?,
        };
        let mut out = aligned_buffer(self.pages.len() * BLOCK_BYTES + summary.directory_bytes());
        let mut stamped = |fill: &dyn Fn(&mut BytesMut)| {
            let start = out.len();
            fill(&mut out);
            pad_to_block(&mut out);
            place.after(start).stamp(&mut out[start..]);
        };
        for page in &self.pages {
            stamped(&|out| out.put_slice(page));
        }
        stamped(&|out| {
            out.put_u32_le(0);
            for (key, end_offset) in &self.directory {
                out.put_u64_le(key.packed());
                out.put_i64_le(*end_offset);
            }
        });
        Some((summary, out.freeze()))
    }
}

/// `None` if the page is damaged.
pub(super) fn decode_page(place: Place, block: &[u8]) -> Option<Vec<IndexEntry>> {
    let mut input = place.verify(block)?;
    let count = input.try_get_u16_le().ok()?;
    let mut entries = Vec::with_capacity(count.into());
    let mut entry = IndexEntry::default();
    for _ in 0..count {
        entry = IndexEntry::decode(&entry, &mut input)?;
        entries.push(entry);
    }
    Some(entries)
}

/// `None` if the directory is damaged.
pub(super) fn decode_directory(place: Place, blocks: &[u8], page_count: u32) -> Option<Vec<Bound>> {
    let mut input = place.verify(blocks)?;
    let mut bound =
        || Some((PartitionKey::unpack(input.try_get_u64_le().ok()?), input.try_get_i64_le().ok()?));
    (0..page_count).map(|_| bound()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entries() -> impl Strategy<Value = Vec<IndexEntry>> {
        let entry = any::<(u64, i64, i64, i64, u32, u32)>().prop_map(|fields| IndexEntry {
            key: PartitionKey::unpack(fields.0),
            base_offset: fields.1,
            end_offset: fields.2,
            max_timestamp_ms: fields.3,
            position: fields.4,
            payload_bytes: fields.5,
        });
        prop::collection::vec(entry, 1..300)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(32))]

        #[test]
        fn an_index_reads_back_and_only_at_its_place(entries in entries()) {
            let place = Place { salt: 7, position: 8192 };
            let mut writer = IndexWriter::default();
            entries.iter().for_each(|entry| writer.push(entry));
            let (summary, bytes) = writer.finish(place).unwrap();
            prop_assert_eq!(summary.file_bytes(), 8192 + bytes.len() as u64);

            let (pages, directory) = bytes.split_at(summary.page_count as usize * BLOCK_BYTES);
            let directory = decode_directory(place.after(pages.len()), directory, summary.page_count);
            let mut read = Vec::new();
            for (number, page) in pages.chunks(BLOCK_BYTES).enumerate() {
                read.extend(decode_page(place.after(number * BLOCK_BYTES), page).unwrap());
                prop_assert_eq!(directory.as_ref().unwrap()[number], read.last().unwrap().bound());
                prop_assert_eq!(decode_page(place.after(1), page), None);
            }
            prop_assert_eq!(read, entries);
        }
    }
}
