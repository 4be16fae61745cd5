//! What is intact in one segment file, and what can be saved of the rest.

use std::ops::Range;

use bytes::Bytes;

use crate::record::BatchHeader;
use crate::runtime::BLOCK_BYTES;
use crate::storage::cursor::index_damage;
use crate::storage::format::{self, Entry, EntryHeader, EntryKind};
use crate::storage::index::{self, IndexEntry, IndexSummary};
use crate::storage::journal::TERM;
use crate::storage::read::verified;
use crate::storage::scan::salvage;
use crate::storage::segment::{DATA_POSITION, Segment};
use crate::storage::{PartitionKey, StorageError};

/// The least that a device can lose at once.
const SECTOR_BYTES: usize = 512;
/// Where an entry's header has its partition, and its kind.
const KEY_FIELD: Range<usize> = 8..16;
const KIND_FIELD: Range<usize> = 30..32;

/// A live entry.
pub(super) struct Piece {
    pub(super) entry: IndexEntry,
    /// Whether a broker can read it as it is.
    pub(super) is_readable: bool,
    /// Its intact batches, a whole number in each buffer.
    pub(super) saved: Vec<Bytes>,
}

#[derive(Default)]
pub(super) struct Contents {
    /// What is wrong with the file, apart from its entries.
    pub(super) faults: Vec<StorageError>,
    /// It may have had entries of which nothing is known any more.
    pub(super) is_incomplete: bool,
    /// By partition and offset.
    pub(super) pieces: Vec<Piece>,
}

impl Contents {
    /// `start_offset` says from where on a partition's entries are live here, if any are.
    pub(super) async fn new(
        segment: &Segment,
        file: Option<Bytes>,
        start_offset: impl Fn(PartitionKey) -> Option<i64>,
    ) -> Self {
        let (id, mut contents) = (segment.info.id, Self::default());
        let Some(file) = file else {
            let faults = vec![StorageError::damaged(id, "it is missing")];
            return Self { faults, is_incomplete: true, ..contents };
        };
        let mut entries = Vec::new();
        match segment.summary() {
            Some(summary) => entries = contents.read_index(segment, &summary, &file),
            None => segment.visit_open_index(|entry| entries.push((*entry, true))).await,
        }
        entries.retain(|(entry, _)| start_offset(entry.key).is_some_and(|s| entry.end_offset > s));
        let piece = |(entry, is_indexed)| match verified(segment, &entry, 0, &file) {
            Ok(payload) => {
                Piece { entry, is_readable: is_indexed, saved: vec![file.slice_ref(payload)] }
            }
            Err(_) => {
                Piece { entry, is_readable: false, saved: save_batches(segment, &entry, &file) }
            }
        };
        contents.pieces = entries.into_iter().map(piece).collect();
        contents
    }

    pub(super) fn is_damaged(&self) -> bool {
        !self.faults.is_empty() || self.pieces.iter().any(|piece| !piece.is_readable)
    }

    /// A repair changes no file in place, so it copies an unsealed segment rather than sealing it.
    pub(super) fn is_to_be_replaced(&self, segment: &Segment) -> bool {
        segment.summary().is_none() || self.is_damaged()
    }

    /// A sealed segment's entries in order, each with whether the index leads a reader to it.
    fn read_index(
        &mut self,
        segment: &Segment,
        summary: &IndexSummary,
        file: &Bytes,
    ) -> Vec<(IndexEntry, bool)> {
        let info = &segment.info;
        if info.id.salt(file.clone()).ok() != Some(info.salt) {
            self.faults.push(StorageError::damaged(info.id, "its header is not intact"));
        }
        let place = info.place(summary.directory_position());
        let directory = part(file, place.position, summary.directory_bytes());
        let has_directory = index::decode_directory(place, directory, summary.page_count).is_some();
        self.faults.extend((!has_directory).then(|| index_damage(segment, place.position)));

        let (mut entries, mut bad_page) = (Vec::new(), None);
        for position in (0..summary.page_count).map(|page| summary.page_position(page)) {
            match index::decode_page(info.place(position), part(file, position, BLOCK_BYTES)) {
                Some(page) => entries.extend(page.into_iter().map(|entry| (entry, has_directory))),
                None => bad_page = bad_page.or(Some(position)),
            }
        }
        let Some(position) = bad_page else { return entries };
        self.faults.push(index_damage(segment, position));

        let data = part(file, DATA_POSITION, (summary.position - DATA_POSITION) as usize);
        let found: Vec<_> = salvage(info.place(DATA_POSITION), data).collect();
        self.is_incomplete = unexplained_bytes(file, DATA_POSITION..summary.position, &found) > 0;
        let found = found.iter().filter(|entry| entry.header.kind == EntryKind::Batches);
        entries.extend(found.map(|entry| {
            (IndexEntry::describe(entry.header.key, entry.position, entry.payload), false)
        }));
        entries.sort_by_key(|(entry, _)| entry.bound());
        entries.dedup_by_key(|(entry, _)| entry.position);
        entries
    }
}

/// As much of `length` bytes at `position` as the file has.
pub(super) fn part(file: &[u8], position: u32, length: usize) -> &[u8] {
    let rest = file.get(position as usize..).unwrap_or_default();
    &rest[..length.min(rest.len())]
}

/// How many bytes at `positions` could have been entries other than those `found` there.
pub(super) fn unexplained_bytes(file: &[u8], positions: Range<u32>, found: &[Entry<'_>]) -> u64 {
    let starts = found.iter().map(|entry| entry.position).chain([positions.end]);
    let ends = found.iter().map(|entry| entry.position + entry.size_bytes() as u32);
    let holes = [positions.start].into_iter().chain(ends).zip(starts).map(|(start, end)| {
        // Zeros that begin within an intact sector were written as zeros: they are padding.
        let padding_bytes = (start as usize).next_multiple_of(BLOCK_BYTES) - start as usize;
        let padding = part(file, start, padding_bytes);
        let is_padded = padding_bytes % SECTOR_BYTES >= EntryHeader::BYTES
            && padding.len() == padding_bytes
            && padding.iter().all(|&byte| byte == 0);
        let hole_bytes = end.saturating_sub(start) as usize;
        hole_bytes.saturating_sub(if is_padded { padding_bytes } else { 0 })
    });
    holes.filter(|&bytes| bytes >= EntryHeader::BYTES + BatchHeader::BYTES).sum::<usize>() as u64
}

/// The batches of a damaged entry whose records are intact, and whose offsets are certain.
fn save_batches(segment: &Segment, entry: &IndexEntry, file: &Bytes) -> Vec<Bytes> {
    let bytes = part(file, entry.position, entry.size_bytes() as usize);
    let place = segment.info.place(entry.position);
    if let Some(found) = Entry::decode(place, bytes) {
        let intact = format::batches(found.payload).filter(|(h, batch)| h.checksum_matches(batch));
        return intact.map(|(_, batch)| file.slice_ref(batch)).collect();
    }

    let Some((head, payload)) = bytes.split_at_checked(EntryHeader::BYTES) else {
        return Vec::new();
    };

    // A batch's own checksum covers neither its offset nor whose it is, so a misdirected or stale
    // block passes it. Where the bytes contradict the index, only the entry's salted checksum can
    // tell a changed field from another entry's content.
    let key = entry.key.packed().to_le_bytes();
    let mut is_contradicted =
        head[KIND_FIELD] == (EntryKind::Batches as u16).to_le_bytes() && head[KEY_FIELD] != key;
    let mut corrected = bytes.to_vec();
    corrected[KEY_FIELD].copy_from_slice(&key);
    let (mut saved, mut previous_end) = (Vec::new(), entry.base_offset);
    for (start, header, batch) in find_batches(payload) {
        let (count, end) = (i64::from(header.offset_count()), start + batch.len());
        let is_last = end == entry.payload_bytes as usize;
        let possible = previous_end..=entry.end_offset - count;
        // The index vouches for the first offset and the last. For the others, two of the batch,
        // the one before and the one after must agree.
        let by_next =
            BatchHeader::new(&payload[end..]).map(|n| n.base_offset().wrapping_sub(count));
        let base_offset = match header.base_offset() {
            _ if start == 0 => entry.base_offset,
            _ if is_last => entry.end_offset - count,
            own if own == previous_end || by_next == Some(own) => own,
            _ if by_next == Some(previous_end) => previous_end,
            own => {
                is_contradicted |= !possible.contains(&own);
                continue;
            }
        };
        if !possible.contains(&base_offset) {
            is_contradicted = true;
            continue;
        }
        previous_end = base_offset + count;
        is_contradicted |= base_offset != header.base_offset()
            || is_last != (previous_end == entry.end_offset)
            || header.max_timestamp_ms() > entry.max_timestamp_ms
            || (start == 0 && is_last && header.max_timestamp_ms() != entry.max_timestamp_ms);
        let positions = EntryHeader::BYTES + start..EntryHeader::BYTES + end;
        BatchHeader::assign(&mut corrected[positions.clone()], base_offset, TERM as i32);
        saved.push(positions);
    }
    if is_contradicted && Entry::decode(place, &corrected).is_none() {
        return Vec::new();
    }
    let corrected = Bytes::from(corrected);
    saved.into_iter().map(|positions| corrected.slice(positions)).collect()
}

/// The batches with good checksums that lengths lead to from the payload's start, or that lead to
/// its end. One that is only the value of a record does neither.
fn find_batches(payload: &[u8]) -> Vec<(usize, BatchHeader<'_>, &[u8])> {
    let is_intact = |(header, batch): &(BatchHeader<'_>, &[u8])| {
        header.has_known_format() && header.checksum_matches(batch)
    };
    let leads_to_end = |start: &usize| {
        let chain = format::batches(&payload[*start..]).take_while(|(h, _)| h.has_known_format());
        chain.map(|(_, batch)| batch.len()).sum::<usize>() == payload.len() - start
    };
    let (mut found, mut next) = (Vec::new(), Some(0));
    while let Some(start) = next {
        next = match format::batches(&payload[start..]).next().filter(is_intact) {
            Some((header, batch)) => {
                found.push((start, header, batch));
                Some(start + batch.len())
            }
            None => (start + 1..payload.len()).find(leads_to_end),
        };
    }
    found
}
