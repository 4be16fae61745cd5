//! The commits most recently written, kept for readers at the tail.
//!
//! Commits are cut from larger buffers, the arenas, and readers get slices of them without a copy.
//! An arena counts against the cache for as long as anybody holds a byte of it, so a stalled reader
//! makes the cache smaller and not the process larger.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};

use super::format::EntryHeader;
use super::index::IndexEntry;
use super::segment::SegmentId;

/// While nobody reads, so little is kept that the same buffers stay in the processor's cache.
const UNREAD_BYTES_MAX: usize = 4 << 20;
/// How many calls of [`Tail::age`] the last read is remembered for.
const READ_MEMORY_TICKS: u32 = 20;

/// Adds up the arenas that are alive.
#[derive(Clone, Default)]
pub(super) struct ArenaMeter(Arc<AtomicUsize>);

impl ArenaMeter {
    pub(super) fn charge(&self, bytes: usize) -> Arena {
        self.0.fetch_add(bytes, Relaxed);
        Arena(Arc::new(Charge { meter: self.clone(), bytes }))
    }
}

struct Charge {
    meter: ArenaMeter,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.bytes, Relaxed);
    }
}

/// Keeps one arena on the meter.
#[derive(Clone)]
pub(super) struct Arena(Arc<Charge>);

impl Arena {
    /// Shares a part of this arena. The arena stays on the meter while any slice of it is alive.
    pub(super) fn freeze(self, part: BytesMut) -> Bytes {
        struct Part {
            bytes: BytesMut,
            _charge: Arc<Charge>,
        }
        impl AsRef<[u8]> for Part {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(Part { bytes: part, _charge: self.0 })
    }
}

pub(super) struct Tail {
    meter: ArenaMeter,
    capacity_bytes: usize,
    /// Each with its segment and position, which only rise.
    commits: VecDeque<((SegmentId, u32), Bytes)>,
    read_memory_ticks: u32,
}

impl Tail {
    pub(super) fn new(meter: ArenaMeter, capacity_bytes: usize) -> Self {
        Self { meter, capacity_bytes, commits: VecDeque::new(), read_memory_ticks: 0 }
    }

    /// Adds a durable commit.
    pub(super) fn insert(&mut self, segment: SegmentId, position: u32, commit: Bytes) {
        self.commits.push_back(((segment, position), commit));
        self.evict();
    }

    fn evict(&mut self) {
        let limit_bytes = match self.read_memory_ticks {
            0 => self.capacity_bytes.min(UNREAD_BYTES_MAX),
            _ => self.capacity_bytes,
        };
        while self.meter.0.load(Relaxed) > limit_bytes && self.commits.pop_front().is_some() {}
    }

    /// Notes that some time has passed.
    pub(super) fn age(&mut self) {
        self.read_memory_ticks = self.read_memory_ticks.saturating_sub(1);
        self.evict();
    }

    /// The payload of an entry, if it is here.
    pub(super) fn payload(&mut self, segment: SegmentId, entry: &IndexEntry) -> Option<Bytes> {
        self.read_memory_ticks = READ_MEMORY_TICKS;
        let after = self.commits.partition_point(|(start, _)| *start <= (segment, entry.position));
        let ((found, position), commit) = self.commits.get(after.checked_sub(1)?)?;
        let start = entry.position.checked_sub(*position)? as usize + EntryHeader::BYTES;
        let end = start + entry.payload_bytes as usize;
        (*found == segment && end <= commit.len()).then(|| commit.slice(start..end))
    }
}
