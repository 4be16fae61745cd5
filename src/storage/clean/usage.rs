//! How much of each segment is still live, and which are worth rewriting.
//!
//! These figures only steer the choice. A rewrite finds out for itself what is live.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use crate::runtime;
use crate::storage::segment::DATA_POSITION;

/// Less than this is not worth a rewrite, whatever part of a segment it is.
const WASTE_BYTES_MIN: u64 = 16 << 10;
/// A read costs about a block more than it returns, which is a quarter of a run of this size.
const RUN_BYTES_MIN: u64 = 16 << 10;
/// This many small segments in a row are merged, for the sake of there being fewer.
const SMALL_SEGMENTS_MIN: usize = 8;
const INPUTS_MAX: usize = 64;

/// What a look through a segment's index found.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Survey {
    /// The size of this shard's live entries.
    pub(super) live_bytes: u64,
    pub(super) live_count: u64,
    /// The size of other shards' entries.
    pub(super) foreign_bytes: u64,
    /// How many times a partition's next entry is not right after its last.
    pub(super) jump_count: u64,
}

/// What the cleaner keeps for each segment.
#[derive(Debug, Default)]
pub(in crate::storage) struct Usage {
    pub(super) survey: Cell<Option<Survey>>,
    /// When it was sealed, and when it last lost records. Zero if that was before start-up.
    pub(super) sealed_at: Cell<Duration>,
    pub(super) shrunk_at: Cell<Duration>,
    /// Set once a survey or a rewrite of it has failed.
    pub(super) retry_at: Cell<Option<Duration>>,
}

impl Usage {
    pub(in crate::storage) fn note_sealed(&self) {
        self.sealed_at.set(runtime::now());
        self.forget();
    }

    /// Has the segment surveyed again.
    pub(in crate::storage) fn forget(&self) {
        self.survey.set(None);
    }

    pub(super) fn free(&self, bytes: u64) {
        self.shrunk_at.set(runtime::now());
        self.survey.update(|survey| {
            survey.map(|survey| Survey {
                live_bytes: survey.live_bytes.saturating_sub(bytes),
                ..survey
            })
        });
    }
}

/// A segment, as far as the choice of what to rewrite goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) survey: Survey,
    /// Where its entries end.
    pub(super) end_position: u32,
    /// Other shards still list it.
    pub(super) is_shared: bool,
    /// It has been sealed for long enough that readers at the tail and short retentions are past it.
    pub(super) is_settled: bool,
    /// It has lost no records for a while, so waiting is not going to empty it.
    pub(super) is_steady: bool,
    /// A rewrite of it has failed, so it must not take others down with it.
    pub(super) is_suspect: bool,
    /// The next segment has the same order, so no merged segment may end here.
    pub(super) is_tied: bool,
}

impl Candidate {
    /// Whether a quarter of it is padding or dead. On a full disk, a sixteenth is enough.
    pub(super) fn is_wasteful(&self, is_full: bool) -> bool {
        let foreign_bytes = if self.is_shared { self.survey.foreign_bytes } else { 0 };
        let own_bytes = u64::from(self.end_position - DATA_POSITION).saturating_sub(foreign_bytes);
        let waste_bytes = own_bytes.saturating_sub(self.survey.live_bytes);
        waste_bytes >= WASTE_BYTES_MIN.max(own_bytes / if is_full { 16 } else { 4 })
    }

    pub(super) fn is_scattered(&self) -> bool {
        self.survey.jump_count * RUN_BYTES_MIN > self.survey.live_bytes
    }

    fn is_due(&self, is_full: bool) -> bool {
        match self.is_wasteful(is_full) {
            true => is_full || (self.is_settled && self.is_steady),
            false => !is_full && self.is_settled && self.is_scattered(),
        }
    }
}

/// Which neighbours to rewrite into one segment next. `None` stands for a segment to leave alone.
pub(super) fn choose(
    segments: &[Option<Candidate>],
    segment_bytes: u64,
    entry_count_max: u64,
    is_full: bool,
) -> Option<Range<usize>> {
    let is_dead = |segment: &Option<Candidate>| segment.is_some_and(|s| s.survey.live_bytes == 0);
    if let Some(dead) = segments.iter().position(is_dead) {
        return Some(dead..dead + 1);
    }

    let is_small = |s: &Candidate| {
        s.is_settled && s.survey.live_bytes < segment_bytes / SMALL_SEGMENTS_MIN as u64
    };
    for (start, first) in segments.iter().enumerate() {
        let Some(first) = first.filter(|first| first.is_due(is_full) || is_small(first)) else {
            continue;
        };
        let (mut live_bytes, mut live_count, mut count) = (0, 0, 1);
        for (index, segment) in segments[start..].iter().take(INPUTS_MAX).enumerate() {
            let joins = |s: &Candidate| !s.is_suspect && (s.is_due(is_full) || is_small(s));
            let Some(segment) = segment.filter(joins) else { break };
            live_bytes += segment.survey.live_bytes;
            live_count += segment.survey.live_count;
            if live_bytes > segment_bytes || live_count > entry_count_max {
                break;
            }
            count = if segment.is_tied { count } else { index + 1 };
        }
        if first.is_due(is_full) || count >= SMALL_SEGMENTS_MIN {
            return Some(start..start + count);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn segment(size_mib: u64, live_mib: u64) -> Candidate {
        Candidate {
            survey: Survey { live_bytes: live_mib * MIB, ..Survey::default() },
            end_position: DATA_POSITION + (size_mib * MIB) as u32,
            is_shared: false,
            is_settled: true,
            is_steady: true,
            is_suspect: false,
            is_tied: false,
        }
    }

    fn chosen(segments: &[Candidate]) -> Option<Range<usize>> {
        choose(&segments.iter().copied().map(Some).collect::<Vec<_>>(), 64 * MIB, u64::MAX, false)
    }

    #[test]
    fn large_batches_are_left_alone_and_scattered_ones_are_not() {
        let with_jumps = |jump_count| Candidate {
            survey: Survey { jump_count, ..segment(64, 60).survey },
            ..segment(64, 60)
        };
        assert_eq!(chosen(&[with_jumps(250)]), None);
        assert_eq!(chosen(&[with_jumps(250), with_jumps(200_000)]), Some(1..2));
    }

    #[test]
    fn the_dead_go_first_and_the_dying_are_waited_for() {
        let dying = Candidate { is_steady: false, ..segment(64, 20) };
        assert_eq!(chosen(&[segment(64, 20), segment(64, 0)]), Some(1..2));
        assert_eq!(chosen(&[dying]), None);
        assert_eq!(choose(&[Some(dying)], 64 * MIB, u64::MAX, true), Some(0..1));
    }

    #[test]
    fn neighbours_are_merged_as_far_as_fits_a_segment() {
        assert_eq!(chosen(&[segment(64, 30); 3]), Some(0..2));
        assert_eq!(chosen(&[segment(1, 1); 7]), None);
        assert_eq!(chosen(&[segment(1, 1); 9]), Some(0..9));
    }

    #[test]
    fn a_merge_ends_neither_in_a_tie_nor_past_a_suspect() {
        let tied = Candidate { is_tied: true, ..segment(64, 9) };
        let suspect = Candidate { is_suspect: true, ..segment(64, 9) };
        assert_eq!(chosen(&[segment(64, 9), tied, segment(64, 64)]), Some(0..1));
        assert_eq!(chosen(&[segment(64, 9), suspect]), Some(0..1));
        assert_eq!(chosen(&[suspect, segment(64, 9)]), Some(0..1));
    }

    #[test]
    fn another_shard_s_part_is_waste_only_once_that_has_let_go() {
        let survey = Survey { foreign_bytes: 32 * MIB, ..segment(64, 32).survey };
        assert_eq!(chosen(&[Candidate { survey, is_shared: true, ..segment(64, 32) }]), None);
        assert_eq!(chosen(&[Candidate { survey, ..segment(64, 32) }]), Some(0..1));
    }
}
