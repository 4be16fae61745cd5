//! Which records may be missing, and which must be.

use std::ops::Range;
use std::time::Duration;

use streamflow::runtime;

use super::policy::Period;
use super::records::{BatchId, Key, Records, Sent};

/// A record whose offset is known.
#[derive(Clone, Copy)]
struct Known {
    id: BatchId,
    index: usize,
    offset: i64,
}

impl Sent {
    /// Whether it can have been stored, at `offset` or beyond, by `until_ms`.
    fn may_reach(&self, index: usize, offset: i64, until_ms: i64) -> bool {
        !self.is_refused
            && self.sent_at_ms <= until_ms
            && self.placed.is_none_or(|(start, _)| start + index as i64 >= offset)
    }
}

impl Period {
    fn end_ms(&self) -> i64 {
        self.until_ms.unwrap_or_else(runtime::unix_time_ms)
    }
}

impl Records {
    /// A client asks to delete the records before an offset, or all of them.
    pub fn begin_trim(&mut self, key: Key, before: Option<i64>) {
        let partition = self.partitions.entry(key).or_default();
        partition.trim_offset = partition.trim_offset.max(before.unwrap_or(0));
        partition.open_clearings += u32::from(before.is_none());
    }

    pub fn end_trim(&mut self, key: Key, before: Option<i64>) {
        if before.is_none() {
            let partition = self.partitions.entry(key).or_default();
            partition.open_clearings -= 1;
            partition.cleared_before = self.sent.len();
        }
    }

    /// No request outlives a crash. A compaction may be undone by one, but only as a whole.
    pub fn restart(&mut self) {
        for partition in self.partitions.values_mut() {
            if std::mem::take(&mut partition.open_clearings) > 0 {
                partition.cleared_before = self.sent.len();
            }
            partition.gone_tombstones.clear();
        }
    }

    pub fn start_offset(&self, key: Key) -> i64 {
        self.partitions.get(&key).map_or(0, |partition| partition.start_offset)
    }

    /// The broker says that a partition starts at `offset`. Returns whether only retention can
    /// have moved it there.
    pub fn show_start_offset(&mut self, key: Key, offset: i64, periods: &[Period]) -> bool {
        self.show_end_offset(key, offset);
        let (partition, mut by_retention) = (&self.partitions[&key], false);
        for record in self.known(key, partition.start_offset..offset) {
            let is_trimmed = record.offset < partition.trim_offset
                || record.id < partition.cleared_before
                || partition.open_clearings > 0;
            if !is_trimmed && !self.may_compact(record, periods) {
                let (id, lost) = (record.id, record.offset);
                assert!(
                    periods.iter().any(|period| self.may_expire(record, period)),
                    "{key:?} starts at {offset}, but {lost} in batch {id} had to stay: {periods:?}"
                );
                by_retention = true;
            }
        }
        let partition = self.partitions.entry(key).or_default();
        partition.start_offset = partition.start_offset.max(offset);
        by_retention
    }

    /// A reader was led past `offsets`. Returns how many tombstones are newly known to be gone.
    pub fn show_gap(&mut self, key: Key, offsets: Range<i64>, periods: &[Period]) -> usize {
        assert!(
            periods.iter().any(|period| period.policy.tombstone_retention_ms.is_some()),
            "{key:?} lacks {offsets:?}, and was never compacted"
        );
        let mut tombstones = Vec::new();
        for record in self.known(key, offsets) {
            let Known { id, index, offset } = record;
            assert!(
                self.may_compact(record, periods),
                "{key:?} lacks {offset} in batch {id}, which had to stay: {periods:?}"
            );
            let facts = self.sent[id].records[index];
            tombstones.extend(facts.is_tombstone.then_some((facts.key, offset)));
        }
        let gone = &mut self.partitions.entry(key).or_default().gone_tombstones;
        let count_before = gone.len();
        for tombstone in tombstones {
            gone.entry(tombstone).or_insert_with(runtime::now);
        }
        gone.len() - count_before
    }

    /// A fetch that began at `started_at` gave a record with this key.
    pub fn check_not_deleted(&self, key: Key, record_key: u16, offset: i64, started_at: Duration) {
        let gone = &self.partitions[&key].gone_tombstones;
        for ((_, later), since) in gone.range((record_key, offset)..=(record_key, i64::MAX)) {
            assert!(*since >= started_at, "{key:?} has {offset} without its tombstone at {later}");
        }
    }

    /// A lookup found `offset` as the first at or after `time_ms`, or else as the end.
    pub fn check_lookup(&self, key: Key, time_ms: i64, offset: i64, end: i64, periods: &[Period]) {
        let is_due = |r: &Known| self.sent[r.id].records[r.index].timestamp_ms >= time_ms;
        for record in self.known(key, self.start_offset(key)..offset.min(end)).filter(is_due) {
            let missed = record.offset;
            assert!(self.may_compact(record, periods), "a lookup in {key:?} missed {missed}");
        }
        let is_right = offset >= end || self.known(key, offset..offset + 1).all(|r| is_due(&r));
        assert!(is_right, "a lookup in {key:?} found {offset}, which is before {time_ms}");
    }

    fn known(&self, key: Key, offsets: Range<i64>) -> impl Iterator<Item = Known> {
        let partition = self.partitions.get(&key).filter(|_| !offsets.is_empty());
        let batches = partition.into_iter().flat_map(move |partition| {
            let first = partition.batches.range(..=offsets.start).next_back();
            partition.batches.range(first.map_or(0, |(start, _)| *start)..offsets.end)
        });
        let records = batches.flat_map(|(&start, &id)| {
            let known = move |index| Known { id, index, offset: start + index as i64 };
            (0..self.sent[id].records.len()).map(known)
        });
        records.filter(move |record| offsets.contains(&record.offset))
    }

    fn may_compact(&self, record: Known, periods: &[Period]) -> bool {
        let sent = &self.sent[record.id];
        let facts = sent.records[record.index];
        let namesakes = &self.partitions[&sent.key].by_record_key[&facts.key];
        periods.iter().any(|period| {
            let Some(retention_ms) = period.policy.tombstone_retention_ms else { return false };
            let replaces = |&(id, index): &(BatchId, usize)| {
                self.sent[id].may_reach(index, record.offset + 1, period.end_ms())
            };
            (facts.is_tombstone && sent.sent_at_ms + retention_ms <= period.end_ms())
                || namesakes.iter().rev().any(replaces)
        })
    }

    fn may_expire(&self, record: Known, period: &Period) -> bool {
        let (sent, end_ms) = (&self.sent[record.id], period.end_ms());
        let is_old = |age_ms| sent.batch.header().max_timestamp_ms() + age_ms < end_ms;
        let leaves_enough = |limit_bytes| {
            let later = self.sent.iter().filter(|other| {
                other.key == sent.key && other.may_reach(0, record.offset + 1, end_ms)
            });
            later.map(|other| other.batch.bytes().len() as i64).sum::<i64>() >= limit_bytes
        };
        sent.sent_at_ms <= end_ms
            && (period.policy.retention_ms.is_some_and(is_old)
                || period.policy.retention_bytes.is_some_and(leaves_enough))
    }
}
