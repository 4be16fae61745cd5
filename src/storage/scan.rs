//! Reading a journal segment from its start, without an index.

use bytes::Bytes;

use super::error::Result;
use super::files::{Files, NamedFile};
use super::format::{CommitHeader, Entry, Place};
use super::segment::SegmentId;
use crate::runtime::BLOCK_BYTES;

pub(super) const WINDOW_BYTES: usize = 2 << 20;

/// Reads a segment file through a window that moves forward.
pub(super) struct Scanner {
    pub(super) id: SegmentId,
    pub(super) salt: u32,
    pub(super) file: NamedFile,
    pub(super) length: u32,
    window: Bytes,
    window_position: u32,
}

/// A commit whose header is as it was written. Its entries may not be.
pub(super) struct ScannedCommit {
    pub(super) header: CommitHeader,
    /// Where the first entry is.
    place: Place,
    entries: Bytes,
}

/// How much of a commit is as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Intact,
    /// Some records are not, but it is known whose they are and which offsets they have.
    BadRecords,
    BadStructure,
}

impl Scanner {
    pub(super) async fn open(files: &Files, id: SegmentId) -> Result<Self> {
        let file = files.open(id).await?;
        let salt = id.salt(file.read_at(0, BLOCK_BYTES).await?)?;
        let length = u32::try_from(file.length().await?).unwrap_or(u32::MAX).min(1 << 31);
        Ok(Self { id, salt, file, length, window: Bytes::new(), window_position: 0 })
    }

    /// `length` bytes from the block at `position`, or fewer at the end of the file.
    pub(super) async fn read(&mut self, position: u32, length: usize) -> Result<Bytes> {
        let length = length.min(self.length.saturating_sub(position) as usize);
        let start = position.wrapping_sub(self.window_position) as usize;
        if position >= self.window_position && start + length <= self.window.len() {
            return Ok(self.window.slice(start..start + length));
        }
        let window_bytes = length.max(WINDOW_BYTES).next_multiple_of(BLOCK_BYTES);
        self.window = self.file.read_at(position.into(), window_bytes).await?;
        self.window_position = position;
        Ok(self.window.slice(..length.min(self.window.len())))
    }

    /// The commit that starts at the block at `position`, if one does.
    pub(super) async fn commit_at(&mut self, position: u32) -> Result<Option<ScannedCommit>> {
        let place = Place { salt: self.salt, position };
        let header = CommitHeader::decode(place, &self.read(position, CommitHeader::BYTES).await?);
        let Some(header) = header.filter(|header| header.segment_number == self.id.number) else {
            return Ok(None);
        };
        let commit = self.read(position, CommitHeader::BYTES + header.entry_bytes as usize).await?;
        let entries = commit.slice(CommitHeader::BYTES.min(commit.len())..);
        Ok(Some(ScannedCommit { header, place: place.after(CommitHeader::BYTES), entries }))
    }
}

/// Every entry in `bytes`, which were read at `place`, whatever lies between them. Their checksums
/// are what finds them, so this works where commit headers or an index are lost.
pub(super) fn salvage(place: Place, bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let entry =
            (start..bytes.len()).find_map(|at| Entry::decode(place.after(at), &bytes[at..]))?;
        start = (entry.position - place.position) as usize + entry.size_bytes();
        Some(entry)
    })
}

impl ScannedCommit {
    /// Where the next commit starts.
    pub(super) fn end_position(&self) -> u32 {
        (self.place.position + self.header.entry_bytes).next_multiple_of(BLOCK_BYTES as u32)
    }

    /// The entries before the first whose structure is bad, and the condition of the whole.
    pub(super) fn entries(&self) -> (Vec<Entry<'_>>, Condition) {
        let (mut entries, mut done) = (Vec::new(), 0);
        while let Some(entry) = Entry::decode(self.place.after(done), &self.entries[done..]) {
            done += entry.size_bytes();
            entries.push(entry);
        }
        let condition = if done != self.header.entry_bytes as usize {
            Condition::BadStructure
        } else if entries.iter().all(Entry::is_intact) {
            Condition::Intact
        } else {
            Condition::BadRecords
        };
        (entries, condition)
    }
}
