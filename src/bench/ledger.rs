//! What was acknowledged at which offset, in memory that barely grows with the length of a run.
//!
//! Each partition's offsets are cut into spans, and a span holds the sum of a hash of each of its
//! batches' offset and content. Reading the batches back takes the same hashes off again, which
//! must leave zero. Spans merge as they age, so wherever retention cuts the partition, a span
//! starts soon after.

use anyhow::ensure;

/// Spans start at multiples of this many offsets.
const SPAN_OFFSETS_MIN: i64 = 256;
/// How many spans are kept for each doubling of age.
const SPANS_PER_DOUBLING: i64 = 16;

#[derive(Clone, Copy, Debug, Default)]
struct Span {
    start: i64,
    sum: u64,
}

/// One partition's part of the ledger.
#[derive(Clone, Debug)]
pub(super) struct Account {
    end: i64,
    /// In order. The first starts at 0.
    spans: Vec<Span>,
}

impl Default for Account {
    fn default() -> Self {
        Self { end: 0, spans: vec![Span::default()] }
    }
}

impl Account {
    /// The offset after the last that was acknowledged.
    pub(super) fn end(&self) -> i64 {
        self.end
    }

    /// Notes a batch of `records` that was acknowledged at `offset`. The order does not matter.
    pub(super) fn acknowledge(&mut self, offset: i64, records: u32, fingerprint: u64) {
        self.end = self.end.max(offset.saturating_add(records.into()));
        let start = offset - offset % SPAN_OFFSETS_MIN;
        if self.spans.last().is_some_and(|last| last.start < start) {
            self.merge_old_spans(start);
            self.spans.push(Span { start, sum: 0 });
        }
        self.add(offset, hash(offset, fingerprint));
    }

    /// Notes a batch that was read back at `offset`.
    pub(super) fn read_back(&mut self, offset: i64, fingerprint: u64) {
        self.add(offset, hash(offset, fingerprint).wrapping_neg());
    }

    /// Checks that what was read back from `start` on is what was acknowledged. Returns how many
    /// offsets could not be compared, because their span begins before `start`.
    pub(super) fn settle(&self, start: i64) -> anyhow::Result<i64> {
        let whole = &self.spans[self.spans.partition_point(|span| span.start < start)..];
        for (index, span) in whole.iter().enumerate() {
            let end = whole.get(index + 1).map_or(self.end, |next| next.start);
            let range = span.start..end;
            ensure!(span.sum == 0, "offsets {range:?} do not hold what was acknowledged there");
        }
        Ok(whole.first().map_or(self.end, |span| span.start) - start)
    }

    fn add(&mut self, offset: i64, hash: u64) {
        if let Some(span) = self.spans.iter_mut().rfind(|span| span.start <= offset) {
            span.sum = span.sum.wrapping_add(hash);
        }
    }

    fn merge_old_spans(&mut self, newest: i64) {
        self.spans.dedup_by(|span, previous| {
            let width = 1 << ((newest - span.start) / SPANS_PER_DOUBLING).max(1).ilog2();
            let merge = span.start / width == previous.start / width;
            if merge {
                previous.sum = previous.sum.wrapping_add(span.sum);
            }
            merge
        });
    }
}

fn hash(offset: i64, fingerprint: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&fingerprint.to_le_bytes(), offset as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Batch `n` has the fingerprint `n`. Neighbours are acknowledged out of order.
    fn acknowledged(batches: i64, records: u32) -> Account {
        let mut account = Account::default();
        for batch in (0..batches).map(|batch| batch ^ 3) {
            account.acknowledge(batch * i64::from(records), records, batch as u64);
        }
        account
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn an_intact_partition_settles_from_any_start(records in 1..600u32, first in 0..2000i64) {
            let mut account = acknowledged(2000, records);
            for batch in first..2000 {
                account.read_back(batch * i64::from(records), batch as u64);
            }
            let start = first * i64::from(records);
            let unmatched = account.settle(start).unwrap();
            let slack = 4 * (SPAN_OFFSETS_MIN + i64::from(records));
            prop_assert!(unmatched <= (account.end() - start) / 8 + slack);
        }

        #[test]
        fn two_swapped_batches_are_found(records in 1..600u32, swapped in 0..1000i64) {
            let mut account = acknowledged(2000, records);
            for batch in 0..2000 {
                let content = if batch / 2 == swapped { batch ^ 1 } else { batch };
                account.read_back(batch * i64::from(records), content as u64);
            }
            prop_assert!(account.settle(0).is_err());
        }
    }

    #[test]
    fn a_long_run_keeps_few_spans() {
        assert!(acknowledged(20_000, 256).spans.len() < 200);
    }
}
