//! Which batch is at which offset.
//!
//! An acknowledgement and a read say the same thing: this batch is here, for good. So both go
//! through [`Records::place`], and reading a whole partition back checks every promise about it.

use std::collections::BTreeMap;
use std::time::Duration;

use streamflow::record::{Batch, ValidBatch};
use streamflow::runtime;

/// Counts batches in the order they were first sent. It is the key of each of a batch's records.
pub type BatchId = usize;
/// A topic's id and a partition's number.
type Key = (u32, i32);

/// Before this come the fields that the broker assigns, and the batch's length.
const CONTENT_POSITION: usize = 16;

struct Sent {
    key: Key,
    producer: usize,
    batch: ValidBatch,
    /// The offsets below this were taken before it was sent.
    offset_min: i64,
    /// Its offset, and when that became known.
    placed: Option<(i64, Duration)>,
}

#[derive(Default)]
struct Partition {
    /// By first offset. There are gaps where a batch was stored and nobody has heard of it yet.
    batches: BTreeMap<i64, BatchId>,
    /// The highest that anybody has been told of.
    end_offset: i64,
}

#[derive(Default)]
pub struct Records {
    sent: Vec<Sent>,
    partitions: BTreeMap<Key, Partition>,
}

impl Records {
    pub fn next_id(&self) -> BatchId {
        self.sent.len()
    }

    /// Notes the batch with [`Self::next_id`], before it is first sent.
    pub fn send(&mut self, key: Key, producer: usize, batch: ValidBatch) {
        let offset_min = self.end_offset(key);
        self.sent.push(Sent { key, producer, batch, offset_min, placed: None });
    }

    pub fn end_offset(&self, key: Key) -> i64 {
        self.partitions.get(&key).map_or(0, |partition| partition.end_offset)
    }

    pub fn show_end_offset(&mut self, key: Key, end_offset: i64) {
        let partition = self.partitions.entry(key).or_default();
        partition.end_offset = partition.end_offset.max(end_offset);
    }

    /// A reader was given `batch`. Returns since when it has been known to be there.
    pub fn show(&mut self, key: Key, batch: &Batch) -> Duration {
        let offset = batch.header().base_offset();
        let sent = id_of(batch).and_then(|id| Some((id, self.sent.get(id)?)));
        let sent = sent.filter(|(_, sent)| {
            sent.key == key
                && sent.batch.bytes()[CONTENT_POSITION..] == batch.bytes()[CONTENT_POSITION..]
        });
        let Some((id, _)) = sent else {
            panic!("offset {offset} of {key:?} has a batch that was never sent there");
        };
        self.place(id, offset)
    }

    /// The broker says that a batch starts at `offset`. Returns when it first said so.
    pub fn place(&mut self, id: BatchId, offset: i64) -> Duration {
        let Sent { key, producer, offset_min, placed, .. } = self.sent[id];
        if let Some((known, since)) = placed {
            assert!(known == offset, "batch {id} is at both {known} and {offset} of {key:?}");
            return since;
        }
        let end_of = |id: BatchId, offset: i64| {
            offset + i64::from(self.sent[id].batch.header().record_count())
        };
        let end_offset = end_of(id, offset);
        assert!(offset >= offset_min, "batch {id} reuses offset {offset} of {key:?}");

        let batches = &mut self.partitions.entry(key).or_default().batches;
        if let Some((&start, &other)) = batches.range(..end_offset).next_back() {
            let overlaps = end_of(other, start) > offset;
            assert!(
                !overlaps,
                "batch {id} at {offset} of {key:?} overlaps batch {other} at {start}"
            );
        }
        let own = |other: &BatchId| self.sent[*other].producer == producer;
        let before = batches.range(..offset).map(|(_, other)| *other).rfind(own);
        let after = batches.range(offset..).map(|(_, other)| *other).find(own);
        let order: Vec<_> = [before, Some(id), after].into_iter().flatten().collect();
        assert!(order.is_sorted(), "{key:?} has one producer's batches in the order {order:?}");

        batches.insert(offset, id);
        self.show_end_offset(key, end_offset);
        self.sent[id].placed.insert((offset, runtime::now())).1
    }
}

fn id_of(batch: &Batch) -> Option<BatchId> {
    let body = batch.body().ok()?;
    let key = body.records().next()?.ok()?.key?;
    Some(BatchId::from_be_bytes(key.try_into().ok()?))
}
