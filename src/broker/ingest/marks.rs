//! Which of a producer's offsets are stored, and the records that say so. This does no I/O.
//!
//! A round starts only when the fate of the one before is known, and each of its marks repeats
//! that. So only the marks of the latest round matter:
//!
//! | Of its marks | Stored                                             |
//! |--------------|----------------------------------------------------|
//! | all exist    | everything up to its last offset                   |
//! | some exist   | what was before it, and what those marks list      |
//! | none exist   | the round before is the latest, and has all of its |

use std::collections::BTreeSet;

use flatbuffers::FlatBufferBuilder;

use crate::generated::ingest as stored;
use crate::record::varint;
use crate::storage::LogGroup;

pub(in crate::broker) const MARKS_TOPIC: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    /// The latest round that may have marks, or 0.
    pub(super) round: u64,
    /// Every offset up to this one is stored, or was skipped by the producer.
    floor: Option<u64>,
    /// What is stored above the floor.
    scattered: BTreeSet<u64>,
}

impl Progress {
    pub(super) fn has(&self, offset: u64) -> bool {
        self.is_past(offset) || self.scattered.contains(&offset)
    }

    pub(super) fn is_past(&self, offset: u64) -> bool {
        Some(offset) <= self.floor
    }

    /// Whether a round that starts at `first_offset` leaves marks of a bounded size. A producer
    /// that resumes after its last acknowledgement has at most `count_max` offsets scattered.
    pub(super) fn make_room(&mut self, first_offset: u64, count_max: usize) -> bool {
        if self.scattered.len() > count_max {
            first_offset.checked_sub(1).into_iter().for_each(|skipped| self.complete(skipped));
        }
        self.scattered.len() <= count_max
    }

    /// The value of the mark for one part of the current round.
    pub(super) fn mark(&self, last_offset: u64, part_count: usize, offsets: &[u64]) -> Vec<u8> {
        let mut builder = FlatBufferBuilder::with_capacity(128 + offsets.len());
        let fields = stored::MarkArgs {
            round: self.round,
            part_count: part_count as u16,
            last_offset,
            floor: self.floor,
            scattered: Some(builder.create_vector(&encode_offsets(&self.scattered))),
            offsets: Some(builder.create_vector(&encode_offsets(offsets))),
        };
        let root = stored::Mark::create(&mut builder, &fields);
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    }

    /// One part of the current round is stored.
    pub(super) fn add_part(&mut self, offsets: impl IntoIterator<Item = u64>) {
        self.scattered.extend(offsets);
    }

    /// All parts of the current round are stored.
    pub(super) fn complete(&mut self, last_offset: u64) {
        self.floor = self.floor.max(Some(last_offset));
        self.scattered.retain(|&offset| offset > last_offset);
    }
}

fn encode_offsets<'a>(offsets: impl IntoIterator<Item = &'a u64>) -> Vec<u8> {
    let (mut bytes, mut previous) = (Vec::new(), 0);
    for &offset in offsets {
        varint::put(&mut bytes, offset.wrapping_sub(previous) as i64);
        previous = offset;
    }
    bytes
}

fn decode_offsets(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || varint::take(&mut bytes)).scan(0u64, |offset, step| {
        *offset = offset.wrapping_add_signed(step);
        Some(*offset)
    })
}

/// Rebuilds one producer's progress from its marks, given in any order.
#[derive(Default)]
pub(super) struct Recollection {
    progress: Progress,
    /// Those with a mark of the latest round.
    groups: BTreeSet<u8>,
}

impl Recollection {
    /// `None` if the mark cannot be understood.
    pub(super) fn add(&mut self, group: LogGroup, mark: &[u8]) -> Option<()> {
        let mark = flatbuffers::root::<stored::Mark<'_>>(mark).ok()?;
        if mark.round() > self.progress.round {
            self.groups.clear();
            self.progress = Progress {
                round: mark.round(),
                floor: mark.floor(),
                scattered: decode_offsets(mark.scattered().bytes()).collect(),
            };
        }
        if mark.round() == self.progress.round && self.groups.insert(group.0) {
            match self.groups.len() == usize::from(mark.part_count()) {
                true => self.progress.complete(mark.last_offset()),
                false => self.progress.add_part(decode_offsets(mark.offsets().bytes())),
            }
        }
        Some(())
    }

    pub(super) fn finish(self) -> Progress {
        self.progress
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        /// Each attempt sends some offsets by random ways, and loses the parts of some groups.
        #[test]
        fn replays_by_other_ways_store_each_offset_once(
            first in prop_oneof![Just(0), Just(u64::MAX - 4000)],
            attempts in vec((vec(0..4u8, 1..30), prop_oneof![Just(0), 0..16u8], 0..5u64), 1..25),
        ) {
            let (mut marks, mut stored) = (BTreeMap::<u8, Vec<u8>>::new(), BTreeSet::<u64>::new());
            let mut acknowledged_count = 0u64;
            for (ways, lost_groups, rewind) in attempts {
                let mut recollection = Recollection::default();
                marks.iter().for_each(|(group, mark)| recollection.add(LogGroup(*group), mark).unwrap());
                let mut progress = recollection.finish();

                let start = acknowledged_count.saturating_sub(rewind);
                let (end, offset_of) = (start + ways.len() as u64, |number: u64| first + 3 * number);
                let mut parts = BTreeMap::<u8, Vec<u64>>::new();
                for (offset, group) in (start..).map(offset_of).zip(ways) {
                    prop_assert_eq!(progress.has(offset), stored.contains(&offset));
                    if !progress.has(offset) {
                        parts.entry(group).or_default().push(offset);
                    }
                }
                progress.round += 1;
                let is_kept = |group: &u8| lost_groups >> group & 1 == 0;
                for (group, offsets) in parts.iter().filter(|(group, _)| is_kept(group)) {
                    marks.insert(*group, progress.mark(offset_of(end - 1), parts.len(), offsets));
                    stored.extend(offsets);
                }
                if parts.keys().all(is_kept) {
                    acknowledged_count = acknowledged_count.max(end);
                }
            }
        }
    }
}
