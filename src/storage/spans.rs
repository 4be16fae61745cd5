//! Stretches of segment files that have been read, or are being read, for cold readers.
//!
//! They are kept apart from the tail, which a replay therefore cannot evict. What was read ahead is
//! safe for a while, and when all of the cache is, nothing more is read ahead: so many readers at
//! once do not push out each other's data before it is used.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::Shared;

use super::error::Result;
use super::segment::SegmentId;
use crate::runtime::{self, Budget, Pending};

const READ_AHEAD_PATIENCE: Duration = Duration::from_secs(1);
/// Enough to keep a fast device busy, and no more than it reads in a millisecond or two.
const DEVICE_BYTES_MAX: usize = 4 << 20;

type Key = (SegmentId, u32);

/// Whole blocks of a segment.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) positions: Range<u32>,
    pub(super) bytes: Shared<Pending<Result<Bytes>>>,
}

pub(super) struct Spans {
    capacity_bytes: usize,
    /// For the reads that are under way or not yet taken apart.
    pub(super) reading: Budget,
    /// For the reads at the device, behind which a commit can have to wait.
    pub(super) device: Budget,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// Each with the time from which it may be evicted.
    spans: BTreeMap<Key, (Span, Duration)>,
    by_time: BTreeSet<(Duration, Key)>,
    used_bytes: usize,
}

impl State {
    fn insert(&mut self, segment: SegmentId, span: Span, evictable_at: Duration) {
        let key = (segment, span.positions.start);
        self.remove(key);
        self.used_bytes += span.positions.len();
        self.by_time.insert((evictable_at, key));
        self.spans.insert(key, (span, evictable_at));
    }

    fn remove(&mut self, key: Key) {
        if let Some((span, evictable_at)) = self.spans.remove(&key) {
            self.used_bytes -= span.positions.len();
            self.by_time.remove(&(evictable_at, key));
        }
    }

    /// Evicts what may be evicted at `now`, until at most `bytes_max` are left.
    fn shrink(&mut self, bytes_max: usize, now: Duration) -> bool {
        while self.used_bytes > bytes_max {
            match self.by_time.first() {
                Some(&(evictable_at, key)) if evictable_at <= now => self.remove(key),
                _ => return false,
            }
        }
        true
    }
}

impl Spans {
    pub(super) fn new(capacity_bytes: usize) -> Self {
        Self {
            capacity_bytes,
            reading: Budget::new(capacity_bytes),
            device: Budget::new(DEVICE_BYTES_MAX),
            state: RefCell::default(),
        }
    }

    /// A span that covers `positions`.
    pub(super) fn find(&self, segment: SegmentId, positions: &Range<u32>) -> Option<Span> {
        let state = self.state.borrow();
        let (_, (span, _)) =
            state.spans.range((segment, 0)..=(segment, positions.start)).next_back()?;
        (span.positions.end >= positions.end).then(|| span.clone())
    }

    /// Whether `bytes` more fit, after evicting what can be.
    pub(super) fn make_room(&self, bytes: usize) -> bool {
        let left = self.capacity_bytes.checked_sub(bytes);
        left.is_some_and(|left| self.state.borrow_mut().shrink(left, runtime::now()))
    }

    /// Keeps a span that no reader has asked for yet. [`Self::make_room`] comes first.
    pub(super) fn keep_ahead(&self, segment: SegmentId, span: Span) {
        self.state.borrow_mut().insert(segment, span, runtime::now() + READ_AHEAD_PATIENCE);
    }

    /// Keeps a span that has been used, until the room is needed.
    pub(super) fn keep_used(&self, segment: SegmentId, span: Span) {
        self.forget(segment, &span);
        if self.make_room(span.positions.len()) {
            self.state.borrow_mut().insert(segment, span, runtime::now());
        }
    }

    pub(super) fn forget(&self, segment: SegmentId, span: &Span) {
        self.state.borrow_mut().remove((segment, span.positions.start));
    }

    /// Gives back the memory of spans that nobody has wanted for a while.
    pub(super) fn age(&self) {
        self.state.borrow_mut().shrink(0, runtime::now().saturating_sub(READ_AHEAD_PATIENCE));
    }
}
