//! A table on disk: its keys in order, in pages, and then its summary, in pieces.
//!
//! A run counts once the last piece is durable. All its records have the time of its latest key.

use std::rc::Rc;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream};

use super::index::Table;
use super::summary::Summary;
use super::{KEYS_PER_YIELD, KeyHash, PAGES, SUMMARIES, unreadable};
use crate::broker::PartitionRef;
use crate::broker::error::Result;
use crate::broker::shard::Shard;
use crate::record::{BatchBuilder, Record};
use crate::runtime::{self, Quota};
use crate::storage::Log;

/// A hash and its time.
const ENTRY_BYTES: usize = KeyHash::BYTES + 8;
/// With its headers, a page is just under 4 KiB.
const PAGE_KEYS: usize = 166;
const PIECE_BYTES: usize = if cfg!(test) { 128 } else { 64 << 10 };
const UNWRITTEN_BYTES_MAX: usize = 256 << 10;
const READS_IN_FLIGHT_MAX: usize = 16;

pub(super) struct Run {
    pub(super) latest_ms: i64,
    /// The offset of its first page. The others follow.
    first_page: i64,
    summary: Summary,
}

/// A position in a run at which a key may be.
struct Candidate {
    position: usize,
    key: KeyHash,
    tag: usize,
}

impl Run {
    pub(super) fn key_count(&self) -> usize {
        self.summary.key_count()
    }

    /// Stores a table that is not empty, durably. Only one may be written at a time.
    pub(super) async fn write(shard: &Shard, table: &Table) -> Result<Self> {
        let (latest_ms, first_page) = (table.latest_ms, shard.log.next_offset(PAGES.key));
        let mut writer = Writer { shard, time_ms: latest_ms, unwritten_bytes: 0 };
        let (mut summary, mut page) = (Summary::blank(table.len()), Vec::new());
        let (mut entries, mut quota) =
            (table.times_ms.iter().enumerate().peekable(), Quota::new(KEYS_PER_YIELD));
        while let Some((position, (key, time_ms))) = entries.next() {
            let next = entries.peek().map(|(_, (next, _))| **next);
            summary.add(position, *key, next);
            page.put_slice(&key.to_bytes());
            page.put_i64_le(*time_ms);
            if page.len() == PAGE_KEYS * ENTRY_BYTES || next.is_none() {
                writer.append(PAGES, None, &page).await?;
                page.clear();
                quota.spend(PAGE_KEYS).await;
            }
        }
        writer.flush().await?;

        for (number, piece) in summary.bytes().chunks(PIECE_BYTES).enumerate() {
            let mut key = Vec::new();
            key.put_i64_le(first_page);
            key.put_u32_le(table.len() as u32);
            key.put_u64_le((number * PIECE_BYTES) as u64);
            writer.append(SUMMARIES, Some(&key), piece).await?;
        }
        writer.flush().await?;
        Ok(Self { latest_ms, first_page, summary })
    }

    /// The complete runs that have a key with a time after `horizon_ms`, oldest first.
    pub(super) async fn load_all(shard: &Shard, horizon_ms: i64) -> Result<Vec<Rc<Self>>> {
        let mut loader = Loader::default();
        let add = |record: Record<'_>| {
            let added =
                if record.timestamp_ms > horizon_ms { loader.add(&record) } else { Some(()) };
            added.ok_or_else(|| unreadable(SUMMARIES, record.offset))
        };
        shard.replay(SUMMARIES, add).await?;
        Ok(loader.runs)
    }

    /// The tag and time of each of the `sought` keys that it has. They must be sorted.
    pub(super) async fn find(
        &self,
        log: &Rc<Log>,
        sought: &[(KeyHash, usize)],
        quota: &mut Quota,
    ) -> Result<Vec<(usize, i64)>> {
        let mut candidates = Vec::new();
        for sought in sought.chunks(KEYS_PER_YIELD) {
            for &(key, tag) in sought {
                let positions = self.summary.positions(key);
                candidates.extend(positions.map(|position| Candidate { position, key, tag }));
            }
            quota.spend(sought.len()).await;
        }
        let by_page = candidates.chunk_by(|a, b| a.position / PAGE_KEYS == b.position / PAGE_KEYS);
        let reads = by_page.map(async |on_page| {
            (on_page, self.read_page(log, on_page[0].position / PAGE_KEYS).await)
        });
        let (mut reads, mut found) =
            (stream::iter(reads).buffered(READS_IN_FLIGHT_MAX), Vec::new());
        while let Some((on_page, page)) = reads.next().await {
            let Some(page) = page? else { continue };
            for Candidate { position, key, tag } in on_page {
                let mut entry = &page[position % PAGE_KEYS * ENTRY_BYTES..];
                found.extend((entry.get_u128() == key.0).then(|| (*tag, entry.get_i64_le())));
            }
            quota.spend(PAGE_KEYS).await;
        }
        Ok(found)
    }

    /// The entries of a page, or `None` if retention has deleted it, because they have all expired.
    async fn read_page(&self, log: &Rc<Log>, number: usize) -> Result<Option<Bytes>> {
        let offset = self.first_page + number as i64;
        let batches = log.read(PAGES.key, offset, 1).await;
        if offset < log.status(PAGES.key).start_offset {
            return Ok(None);
        }
        let body = batches?.first().ok_or_else(|| unreadable(PAGES, offset))?.body()?;
        let size_bytes = PAGE_KEYS.min(self.key_count() - number * PAGE_KEYS) * ENTRY_BYTES;
        let record = body.records().next().transpose()?;
        let record = record.filter(|it| (it.offset, it.timestamp_ms) == (offset, self.latest_ms));
        let page = record.and_then(|record| record.value).filter(|page| page.len() == size_bytes);
        Ok(Some(body.share(page.ok_or_else(|| unreadable(PAGES, offset))?)))
    }
}

/// Appends records, each in a batch of its own, no faster than the disk takes them.
struct Writer<'a> {
    shard: &'a Shard,
    time_ms: i64,
    unwritten_bytes: usize,
}

impl Writer<'_> {
    async fn append(&mut self, log: PartitionRef, key: Option<&[u8]>, value: &[u8]) -> Result<()> {
        let mut batch = BatchBuilder::default();
        batch.push(self.time_ms, key, Some(value), &[]);
        let batch = batch.finish(None).expect("it has a record");
        self.shard.propose(log, &batch, runtime::unix_time_ms())?;
        self.unwritten_bytes += value.len();
        if self.unwritten_bytes >= UNWRITTEN_BYTES_MAX {
            self.flush().await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        self.unwritten_bytes = 0;
        Ok(self.shard.log.durable(self.shard.log.proposed()).await?)
    }
}

/// Puts summaries together. One with a piece missing was cut short by a crash, and then its keys
/// are still in the key logs, or by retention.
#[derive(Default)]
struct Loader {
    runs: Vec<Rc<Run>>,
    /// With how many bytes of its summary there are so far.
    partial: Option<(Run, usize)>,
}

impl Loader {
    /// Returns `None` if the record makes no sense.
    fn add(&mut self, record: &Record<'_>) -> Option<()> {
        let (mut key, piece) = (record.key?, record.value?);
        let first_page = key.try_get_i64_le().ok()?;
        let key_count = key.try_get_u32_le().ok().filter(|count| *count > 0)? as usize;
        let start = key.try_get_u64_le().ok()? as usize;
        if start == 0 {
            let (latest_ms, summary) = (record.timestamp_ms, Summary::blank(key_count));
            self.partial = Some((Run { latest_ms, first_page, summary }, 0));
        }
        let is_next = |(run, end): &(Run, usize)| (run.first_page, *end) == (first_page, start);
        if let Some((mut run, _)) = self.partial.take().filter(is_next) {
            let end = start + piece.len();
            run.summary.bytes_mut().get_mut(start..end)?.copy_from_slice(piece);
            if end == run.summary.bytes().len() {
                self.runs.push(Rc::new(run));
            } else {
                self.partial = Some((run, end));
            }
        }
        Some(())
    }
}
