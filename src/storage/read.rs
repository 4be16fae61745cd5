//! Reading batches: from the tail if they are there, and otherwise from disk, verified.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, StreamExt, stream};

use super::error::Result;
use super::format::{self, Entry};
use super::index::IndexEntry;
use super::segment::Segment;
use super::spans::Span;
use super::{Log, PartitionKey, StorageError};
use crate::record::{Batch, BatchHeader};
use crate::runtime::{self, BLOCK_BYTES, Priority};

/// Reading over a gap this small is cheaper than a second read.
const SPAN_GAP_BYTES_MAX: u32 = 16 << 10;
const SPAN_BYTES_MAX: u32 = 1 << 20;
const SPANS_IN_FLIGHT_MAX: usize = 16;
/// Bounds the time that one read of tiny batches takes.
const PLAN_ENTRIES_MAX: usize = 8192;
const VERIFY_BYTES_PER_YIELD: usize = 128 << 10;

/// Which of a partition's batches a read will return. It keeps their files from being removed.
#[derive(Default)]
pub struct ReadPlan {
    offset: i64,
    parts: Vec<(Rc<Segment>, Vec<IndexEntry>)>,
    size_bytes: usize,
}

impl ReadPlan {
    /// The most memory that the batches will take.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// The offset after the last batch, if there are any.
    pub fn end_offset(&self) -> Option<i64> {
        Some(self.parts.last()?.1.last()?.end_offset)
    }

    /// The segments and entries in order, cut into stretches that are worth one read each.
    fn stretches(&self) -> impl Iterator<Item = (&Rc<Segment>, &[IndexEntry])> {
        self.parts
            .iter()
            .flat_map(|(segment, entries)| stretches(entries).map(move |s| (segment, s)))
    }
}

/// Cuts entries that are in file order where a gap or the length makes another read better.
pub(super) fn stretches(mut entries: &[IndexEntry]) -> impl Iterator<Item = &[IndexEntry]> {
    std::iter::from_fn(move || {
        let start = entries.first()?.position;
        let joined = entries.windows(2).take_while(|pair| {
            pair[1].position.wrapping_sub(pair[0].end_position()) <= SPAN_GAP_BYTES_MAX
                && pair[1].end_position() - start <= SPAN_BYTES_MAX
        });
        entries.split_off(..joined.count() + 1)
    })
}

/// The blocks that hold a stretch.
pub(super) fn blocks_of(stretch: &[IndexEntry]) -> Range<u32> {
    let block = BLOCK_BYTES as u32;
    let start = stretch.first().map_or(0, |entry| entry.position / block * block);
    start..stretch.last().map_or(0, |entry| entry.end_position().next_multiple_of(block))
}

/// The payload of `entry` in `blocks`, which were read from `position`, if it is as it was written.
pub(super) fn verified<'a>(
    segment: &Segment,
    entry: &IndexEntry,
    position: u32,
    blocks: &'a [u8],
) -> Result<&'a [u8]> {
    let bytes = blocks.get((entry.position - position) as usize..).unwrap_or_default();
    Entry::decode(segment.info.place(entry.position), bytes)
        .filter(|found| found.header.key == entry.key && found.is_intact())
        .map(|found| found.payload)
        .filter(|payload| payload.len() == entry.payload_bytes as usize)
        .ok_or_else(|| StorageError::DamagedRecords {
            file: segment.info.id.to_string(),
            key: entry.key,
            offsets: entry.base_offset..entry.end_offset,
        })
}

impl Log {
    /// Plans to read from the batch that has `offset`, or the next, as far as fits in `bytes_max`.
    /// With `at_least_one`, it reaches a record however large that makes it: some of Kafka's clients
    /// ask again for ever if compaction has left them only batches with nothing from `offset` on.
    pub async fn plan(
        &self,
        key: PartitionKey,
        offset: i64,
        bytes_max: usize,
        mut at_least_one: bool,
    ) -> Result<ReadPlan> {
        let mut plan = ReadPlan { offset, ..ReadPlan::default() };
        let Some(mut cursor) = self.cursor(key, offset) else { return Ok(plan) };
        let compacted_offset = self.with_partition(key, |partition| partition.compacted_offset);
        let may_be_hollow = |entry: &IndexEntry| {
            entry.payload_bytes as usize == BatchHeader::BYTES
                || (entry.base_offset < offset && Some(entry.base_offset) < compacted_offset)
        };
        let mut entry_count = 0;
        while entry_count < PLAN_ENTRIES_MAX {
            let (segment, mut entries) = match cursor.next().await {
                Ok(Some(step)) => step,
                Err(error) if plan.parts.is_empty() => return Err(error),
                // The reader meets the error when it gets that far.
                Ok(None) | Err(_) => break,
            };
            let fitting = entries.iter().take_while(|entry| {
                let size_bytes = plan.size_bytes + entry.payload_bytes as usize;
                let fits = size_bytes <= bytes_max || at_least_one;
                at_least_one &= may_be_hollow(entry);
                plan.size_bytes = if fits { size_bytes } else { plan.size_bytes };
                fits
            });
            let (fitting, offered) = (fitting.count(), entries.len());
            entries.truncate(fitting);
            entries.shrink_to_fit();
            entry_count += fitting;
            if fitting > 0 {
                plan.parts.push((segment, entries));
            }
            if fitting < offered || (plan.size_bytes >= bytes_max && !at_least_one) {
                break;
            }
        }
        Ok(plan)
    }

    /// Returns the planned batches, in buffers that each hold whole ones. If some cannot be read,
    /// it returns those before them, or the error if there are none.
    pub async fn load(self: &Rc<Self>, plan: ReadPlan) -> Result<Vec<Bytes>> {
        let offset = plan.offset;
        let in_tail =
            plan.stretches().map(|(segment, entries)| self.load_from_tail(segment, entries));
        let mut payloads = match in_tail.collect::<Option<Vec<_>>>() {
            Some(stretches) => stretches.into_iter().flatten().collect(),
            None => runtime::start_at(Priority::Background, self.clone().load_cold(plan)).await?,
        };
        if let Some(first) = payloads.first_mut() {
            let earlier =
                format::batches(first).take_while(|(batch, _)| batch.end_offset() <= offset);
            first.advance(earlier.map(|(_, batch)| batch.len()).sum());
        }
        Ok(payloads)
    }

    /// Reads about `bytes_max` of batches from `offset` on, and at least one if there is one.
    pub async fn read(
        self: &Rc<Self>,
        key: PartitionKey,
        offset: i64,
        bytes_max: usize,
    ) -> Result<Vec<Batch>> {
        let mut batches = Vec::new();
        for mut payload in self.load(self.plan(key, offset, bytes_max, true).await?).await? {
            batches.extend(std::iter::from_fn(|| Batch::split(&mut payload).ok().flatten()));
        }
        Ok(batches)
    }

    fn load_from_tail(&self, segment: &Segment, entries: &[IndexEntry]) -> Option<Vec<Bytes>> {
        let mut tail = self.tail.borrow_mut();
        entries.iter().map(|entry| tail.payload(segment.info.id, entry)).collect()
    }

    async fn load_cold(self: Rc<Self>, plan: ReadPlan) -> Result<Vec<Bytes>> {
        let loads = plan.stretches().map(|(segment, entries)| self.load_stretch(segment, entries));
        let mut loads = stream::iter(loads).buffered(SPANS_IN_FLIGHT_MAX);
        let mut payloads = Vec::new();
        while let Some((intact, outcome)) = loads.next().await {
            payloads.extend(intact);
            if let Err(error) = outcome {
                return if payloads.is_empty() { Err(error) } else { Ok(payloads) };
            }
        }
        if let Some((segment, [.., last])) = plan.stretches().last() {
            self.with_partition(last.key, |partition| partition.read_order = segment.info.order);
            runtime::spawn_background(self.clone().read_ahead(*last, plan.size_bytes));
        }
        Ok(payloads)
    }

    /// The payloads before the first that cannot be read, and why that cannot.
    async fn load_stretch(
        self: &Rc<Self>,
        segment: &Rc<Segment>,
        mut entries: &[IndexEntry],
    ) -> (Vec<Bytes>, Result<()>) {
        if let Some(payloads) = self.load_from_tail(segment, entries) {
            return (payloads, Ok(()));
        }
        let _reading = self.spans.reading.reserve(blocks_of(entries).len()).await;
        let (id, mut payloads) = (segment.info.id, Vec::new());
        while !entries.is_empty() {
            let span = self.spans.find(id, &blocks_of(&entries[..1]));
            let span = span.unwrap_or_else(|| self.start_read(segment, entries));
            let count = entries.partition_point(|entry| entry.end_position() <= span.positions.end);
            let covered = entries.split_off(..count).unwrap_or_default();
            if let Err(error) = take_apart(segment, &span, covered, &mut payloads).await {
                self.spans.forget(id, &span);
                return (payloads, Err(error));
            }
            self.spans.keep_used(id, span);
        }
        (payloads, Ok(()))
    }

    fn start_read(self: &Rc<Self>, segment: &Rc<Segment>, stretch: &[IndexEntry]) -> Span {
        let (log, segment, positions) = (self.clone(), segment.clone(), blocks_of(stretch));
        let (position, length) = (positions.start.into(), positions.len());
        let read = async move {
            let _turn = log.spans.device.reserve(length).await;
            log.index_cache.file(&segment).await?.read_at(position, length).await
        };
        Span { positions, bytes: runtime::start(read).shared() }
    }

    /// Starts reading what a reader that has just got `last` will probably ask for next.
    async fn read_ahead(self: Rc<Self>, last: IndexEntry, bytes: usize) {
        let Ok(plan) = self.plan(last.key, last.end_offset, bytes, true).await else { return };
        for (segment, stretch) in plan.stretches() {
            let (id, blocks) = (segment.info.id, blocks_of(stretch));
            if self.spans.find(id, &blocks).is_some() {
                continue;
            }
            if self.load_from_tail(segment, &stretch[..1]).is_some()
                || !self.spans.make_room(blocks.len())
            {
                return;
            }
            self.spans.keep_ahead(id, self.start_read(segment, stretch));
        }
    }

    /// The first offset whose record has a timestamp at or after `time_ms`, and that timestamp.
    pub async fn offset_at_time(
        self: &Rc<Self>,
        key: PartitionKey,
        time_ms: i64,
    ) -> Result<Option<(i64, i64)>> {
        let Some(mut cursor) = self.cursor(key, 0) else { return Ok(None) };
        let start_offset = self.status(key).start_offset;
        cursor.skip_search();
        cursor.timestamp_ms_min = time_ms;
        let mut quota = runtime::Quota::new(Batch::SCAN_BYTES_PER_YIELD);
        while let Some((segment, entries)) = cursor.next().await? {
            for entry in entries.into_iter().filter(|entry| entry.max_timestamp_ms >= time_ms) {
                let plan =
                    ReadPlan { parts: vec![(segment.clone(), vec![entry])], ..ReadPlan::default() };
                runtime::yield_now().await;
                let mut payload = self.load(plan).await?.pop().unwrap_or_default();
                while let Ok(Some(batch)) = Batch::split(&mut payload) {
                    if batch.header().max_timestamp_ms() < time_ms {
                        continue;
                    }
                    let found = batch.scan(&mut quota, |record| {
                        (record.timestamp_ms >= time_ms && record.offset >= start_offset)
                            .then_some((record.offset, record.timestamp_ms))
                    });
                    if let Ok(Some(found)) = found.await {
                        return Ok(Some(found));
                    }
                }
            }
            runtime::yield_now().await;
        }
        Ok(None)
    }
}

/// Verifies `entries` in a span, and adds their payloads to `payloads`.
async fn take_apart(
    segment: &Segment,
    span: &Span,
    entries: &[IndexEntry],
    payloads: &mut Vec<Bytes>,
) -> Result<()> {
    let blocks = span.bytes.clone().await?;
    // A slice keeps the whole span in memory, which must not be much more than was reserved for it.
    let wanted_bytes: usize = entries.iter().map(|entry| entry.payload_bytes as usize).sum();
    let worth_sharing = wanted_bytes * 4 >= blocks.len() * 3;
    let mut quota = runtime::Quota::new(VERIFY_BYTES_PER_YIELD);
    for entry in entries {
        let payload = verified(segment, entry, span.positions.start, &blocks)?;
        payloads.push(if worth_sharing {
            blocks.slice_ref(payload)
        } else {
            Bytes::copy_from_slice(payload)
        });
        quota.spend(payload.len()).await;
    }
    Ok(())
}
