//! Which batch is at which offset.
//!
//! An acknowledgement and a read say the same thing: this batch is here, for good. So both go
//! through [`Records::place`], and reading a whole partition back checks every promise about it.

use std::collections::BTreeMap;
use std::time::Duration;

use streamflow::record::{Batch, Record, ValidBatch};
use streamflow::runtime;

/// Counts batches in the order they were first sent. Each of a batch's records has it in a header.
pub type BatchId = usize;
/// A topic's id and a partition's number.
pub type Key = (u32, i32);

pub const BATCH_HEADER: &str = "b";

/// Before this come the fields that the broker assigns, and the batch's length.
const CONTENT_POSITION: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct RecordFacts {
    pub key: u16,
    pub is_tombstone: bool,
    pub timestamp_ms: i64,
}

pub(super) struct Sent {
    pub key: Key,
    producer: usize,
    pub batch: ValidBatch,
    pub records: Vec<RecordFacts>,
    pub sent_at_ms: i64,
    /// The offsets below this were taken before it was sent.
    offset_min: i64,
    /// Its offset, and when that became known.
    pub placed: Option<(i64, Duration)>,
    /// The broker said that it was not stored, and it is not sent again.
    pub is_refused: bool,
}

#[derive(Default)]
pub(super) struct Partition {
    /// By first offset. There are gaps where a batch was stored and nobody has heard of it yet.
    pub batches: BTreeMap<i64, BatchId>,
    /// Every record that was sent, as its batch and its index in that.
    pub by_record_key: BTreeMap<u16, Vec<(BatchId, usize)>>,
    /// For both, the highest that anybody has been told of.
    pub start_offset: i64,
    end_offset: i64,
    /// The highest offset that a trim has named.
    pub trim_offset: i64,
    /// How many trims of everything are under way, and the first batch sent after the last.
    pub open_clearings: u32,
    pub cleared_before: BatchId,
    /// By record key and offset: when this broker was first seen not to have it.
    pub gone_tombstones: BTreeMap<(u16, i64), Duration>,
}

#[derive(Default)]
pub struct Records {
    pub(super) sent: Vec<Sent>,
    pub(super) partitions: BTreeMap<Key, Partition>,
}

impl Records {
    pub fn next_id(&self) -> BatchId {
        self.sent.len()
    }

    /// Notes the batch with [`Self::next_id`], before it is first sent.
    pub fn send(&mut self, key: Key, producer: usize, batch: ValidBatch) {
        let offset_min = self.end_offset(key);
        let (body, mut records) = (batch.body().unwrap(), Vec::new());
        let by_record_key = &mut self.partitions.entry(key).or_default().by_record_key;
        for (index, record) in body.records().map(Result::unwrap).enumerate() {
            let (key, timestamp_ms) = (key_of(&record), record.timestamp_ms);
            by_record_key.entry(key).or_default().push((self.sent.len(), index));
            records.push(RecordFacts { key, is_tombstone: record.value.is_none(), timestamp_ms });
        }
        let (sent_at_ms, placed, is_refused) = (runtime::unix_time_ms(), None, false);
        self.sent.push(Sent {
            key,
            producer,
            batch,
            records,
            sent_at_ms,
            offset_min,
            placed,
            is_refused,
        });
    }

    pub fn refuse(&mut self, id: BatchId) {
        assert!(self.sent[id].placed.is_none(), "batch {id} was both stored and refused");
        self.sent[id].is_refused = true;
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
        let sent = sent.filter(|(_, sent)| sent.key == key && is_part_of(batch, &sent.batch));
        let Some((id, _)) = sent else {
            panic!("offset {offset} of {key:?} has a batch that was never sent there");
        };
        self.place(id, offset)
    }

    /// The broker says that a batch starts at `offset`. Returns when it first said so.
    pub fn place(&mut self, id: BatchId, offset: i64) -> Duration {
        let Sent { key, producer, offset_min, placed, is_refused, .. } = self.sent[id];
        assert!(!is_refused, "batch {id} was both refused and stored");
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

pub fn key_of(record: &Record<'_>) -> u16 {
    u16::from_be_bytes(record.key.unwrap().try_into().unwrap())
}

fn id_of(batch: &Batch) -> Option<BatchId> {
    let body = batch.body().ok()?;
    let (_, id) = body.records().next()?.ok()?.headers.next()?;
    Some(BatchId::from_be_bytes(id?.try_into().ok()?))
}

/// Whether `shown` is `sent`, or what compaction could leave of it.
fn is_part_of(shown: &Batch, sent: &Batch) -> bool {
    let (header, original) = (shown.header(), sent.header());
    if header.record_count() == original.record_count() {
        return shown.bytes()[CONTENT_POSITION..] == sent.bytes()[CONTENT_POSITION..];
    }
    let (shown_body, sent_body) = (shown.body().unwrap(), sent.body().unwrap());
    let mut originals = sent_body.records().map(Result::unwrap);
    let is_original = |record: Record<'_>| {
        let index = record.offset - header.base_offset();
        originals.find(|other| other.offset - original.base_offset() == index).is_some_and(
            |other| {
                (other.key, other.value, other.timestamp_ms)
                    == (record.key, record.value, record.timestamp_ms)
            },
        )
    };
    shown.verify_checksum().is_ok()
        && header.offset_count() == original.offset_count()
        && shown_body.records().map(Result::unwrap).all(is_original)
}
