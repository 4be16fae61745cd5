//! What a partition remembers of its producers, so that a batch sent twice is stored once.

use std::collections::BTreeMap;

use arrayvec::ArrayVec;

use crate::record::ProducerStamp;

/// A producer may have this many batches unacknowledged in one partition, as in Kafka.
const RECENT_BATCHES_MAX: usize = 5;

/// Why a stamped batch cannot be appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SequenceError {
    /// A batch before it is missing.
    #[error("the batch has sequence {found}, but its producer's next is {expected}")]
    OutOfOrder {
        /// The sequence that would be accepted.
        expected: i32,
        /// The batch's.
        found: i32,
    },
    /// The producer has since moved to a later epoch.
    #[error("the batch has epoch {found}, but its producer has reached {current}")]
    StaleEpoch {
        /// The latest that the partition has seen.
        current: i16,
        /// The batch's.
        found: i16,
    },
}

/// One stamped batch that a partition holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StampedBatch {
    pub(super) stamp: ProducerStamp,
    pub(super) record_count: u32,
    pub(super) base_offset: i64,
    pub(super) seen_at_ms: i64,
}

#[derive(Clone, Copy, Debug)]
struct Recent {
    sequence: i32,
    record_count: u32,
    base_offset: i64,
}

#[derive(Clone, Debug)]
struct Producer {
    epoch: i16,
    seen_at_ms: i64,
    /// Oldest first, and never empty.
    recent: ArrayVec<Recent, RECENT_BATCHES_MAX>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Producers {
    /// By id. Boxed, since most partitions have one producer and a node has room for eleven.
    known: BTreeMap<i64, Box<Producer>>,
    /// Some producer has been forgotten, so a stranger may be one that is well under way.
    pub(super) forgot_some: bool,
}

impl Producers {
    pub(super) fn count(&self) -> usize {
        self.known.len()
    }

    /// The offset that the batch has already, or `None` if it is new and next in line.
    pub(super) fn check(
        &self,
        stamp: ProducerStamp,
        record_count: u32,
    ) -> Result<Option<i64>, SequenceError> {
        let expected = match self.known.get(&stamp.id) {
            None if self.forgot_some => return Ok(None),
            None => 0,
            Some(producer) if stamp.epoch > producer.epoch => 0,
            Some(producer) if stamp.epoch < producer.epoch => {
                let (current, found) = (producer.epoch, stamp.epoch);
                return Err(SequenceError::StaleEpoch { current, found });
            }
            Some(producer) => {
                let mut next = 0;
                for batch in &producer.recent {
                    if (batch.sequence, batch.record_count) == (stamp.sequence, record_count) {
                        return Ok(Some(batch.base_offset));
                    }
                    let earlier = ProducerStamp { sequence: batch.sequence, ..stamp };
                    next = earlier.advanced(batch.record_count).sequence;
                }
                next
            }
        };
        if stamp.sequence != expected {
            return Err(SequenceError::OutOfOrder { expected, found: stamp.sequence });
        }
        Ok(None)
    }

    /// Notes a batch that has been given its offsets.
    pub(super) fn record(&mut self, batch: StampedBatch) {
        let StampedBatch { stamp, record_count, base_offset, seen_at_ms } = batch;
        let new = || Box::new(Producer { epoch: stamp.epoch, seen_at_ms, recent: ArrayVec::new() });
        let producer = self.known.entry(stamp.id).or_insert_with(new);
        if producer.epoch != stamp.epoch {
            producer.epoch = stamp.epoch;
            producer.recent.clear();
        } else if producer.recent.is_full() {
            producer.recent.remove(0);
        }
        producer.seen_at_ms = seen_at_ms;
        producer.recent.push(Recent { sequence: stamp.sequence, record_count, base_offset });
    }

    pub(super) fn seen_times_ms(&self) -> impl Iterator<Item = i64> {
        self.known.values().map(|producer| producer.seen_at_ms)
    }

    /// Forgets the producers that have been silent since `time_ms`.
    pub(super) fn forget_until(&mut self, time_ms: i64) {
        let before = self.known.len();
        self.known.retain(|_, producer| producer.seen_at_ms > time_ms);
        self.forgot_some |= self.known.len() < before;
    }

    /// Batches that rebuild this state when given to [`Self::record`] in order.
    pub(super) fn batches(&self) -> impl Iterator<Item = StampedBatch> {
        self.known.iter().flat_map(|(&id, producer)| {
            let Producer { epoch, seen_at_ms, ref recent } = **producer;
            recent.iter().map(move |&Recent { sequence, record_count, base_offset }| StampedBatch {
                stamp: ProducerStamp { id, epoch, sequence },
                record_count,
                base_offset,
                seen_at_ms,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stamp(epoch: i16, sequence: i32) -> ProducerStamp {
        ProducerStamp { id: 9, epoch, sequence }
    }

    fn record(producers: &mut Producers, stamp: ProducerStamp, record_count: u32, offset: i64) {
        producers.record(StampedBatch { stamp, record_count, base_offset: offset, seen_at_ms: 5 });
    }

    #[test]
    fn a_stranger_starts_at_zero_unless_it_may_have_been_forgotten() {
        let mut producers = Producers::default();
        let refusal = SequenceError::OutOfOrder { expected: 0, found: 3 };
        assert_eq!(producers.check(stamp(0, 3), 1), Err(refusal));
        record(&mut producers, stamp(0, 0), 1, 0);
        producers.forget_until(5);
        assert_eq!(producers.check(stamp(0, 3), 1), Ok(None));
    }

    #[test]
    fn a_new_epoch_starts_again_and_fences_the_old() {
        let mut producers = Producers::default();
        record(&mut producers, stamp(0, 0), 4, 0);
        assert!(producers.check(stamp(1, 4), 1).is_err());
        assert_eq!(producers.check(stamp(1, 0), 4), Ok(None));
        record(&mut producers, stamp(1, 0), 4, 4);
        let refusal = SequenceError::StaleEpoch { current: 1, found: 0 };
        assert_eq!(producers.check(stamp(0, 4), 1), Err(refusal));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn the_last_five_batches_are_duplicates_also_after_a_rebuild(
            first in prop_oneof![Just(0), i32::MAX - 40..i32::MAX],
            counts in prop::collection::vec(1..9u32, 1..12),
        ) {
            let mut producers = Producers { forgot_some: true, ..Producers::default() };
            let (mut next, mut sent) = (stamp(0, first), Vec::new());
            for (offset, count) in (0..).zip(counts) {
                prop_assert_eq!(producers.check(next, count), Ok(None));
                record(&mut producers, next, count, offset);
                sent.push((next, count, offset));
                next = next.advanced(count);
            }
            let mut rebuilt = Producers::default();
            producers.batches().for_each(|batch| rebuilt.record(batch));
            for (age, (stamp, count, offset)) in sent.into_iter().rev().enumerate() {
                prop_assert_eq!(rebuilt.check(stamp, count).ok(), (age < 5).then_some(Some(offset)));
            }
            prop_assert!(rebuilt.check(next.advanced(1), 1).is_err());
        }
    }
}
