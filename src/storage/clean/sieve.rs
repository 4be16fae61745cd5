//! Finding the records that a later one with the same key replaces, in bounded memory.
//!
//! Each key's hash goes into one of many buckets, which spill to a file when they fill. Afterwards
//! the buckets are taken one at a time, and each has few enough keys for a map. So the time grows
//! with the number of records, however many keys they have.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::ITEMS_PER_YIELD;
use crate::runtime::{self, BLOCK_BYTES, Quota, aligned_buffer, pad_to_block};
use crate::storage::error::Result;
use crate::storage::files::NamedFile;
use crate::storage::format::Place;
use crate::storage::{Log, PartitionKey, StorageError};

/// A 128-bit hash, and the record's number.
const NOTE_BYTES: usize = 24;
const CHECKSUM_BYTES: usize = 4;
/// A map with this many keys grows without holding up the shard.
const BUCKET_KEYS: u64 = 16_384;
const CHUNK_BYTES_MAX: usize = 128 << 10;

#[derive(Default)]
struct Bucket {
    /// Empty, or room for a checksum and then notes.
    chunk: BytesMut,
    /// Where its full chunks are in the file.
    spilled: Vec<u64>,
}

pub(super) struct Sieve<'a> {
    log: &'a Log,
    /// Nobody outside can make two keys collide without it.
    seed: u64,
    buckets: Vec<Bucket>,
    chunk_bytes: usize,
    file: Option<NamedFile>,
    file_bytes: u64,
    record_count: usize,
}

impl<'a> Sieve<'a> {
    /// A sieve for about `record_count_max` records or fewer.
    pub(super) fn new(log: &'a Log, record_count_max: u64) -> Self {
        let memory_bytes = log.settings.rewrite_bytes / 2;
        // Aligning a chunk can take a block more.
        let bucket_count_max = (memory_bytes / (2 * BLOCK_BYTES)).max(1);
        let bucket_count =
            (record_count_max.div_ceil(BUCKET_KEYS) as usize).clamp(1, bucket_count_max);
        let chunk_blocks = (memory_bytes / bucket_count / BLOCK_BYTES).saturating_sub(1).max(1);
        Self {
            log,
            seed: runtime::random(),
            buckets: (0..bucket_count).map(|_| Bucket::default()).collect(),
            chunk_bytes: CHUNK_BYTES_MAX.min(chunk_blocks * BLOCK_BYTES),
            file: None,
            file_bytes: 0,
            record_count: 0,
        }
    }

    /// How many records have been added, which is the number of the next.
    pub(super) fn record_count(&self) -> usize {
        self.record_count
    }

    /// Adds the next record. One without a key replaces nothing.
    pub(super) async fn add(&mut self, partition: PartitionKey, key: Option<&[u8]>) -> Result<()> {
        self.record_count += 1;
        let Some(key) = key else { return Ok(()) };
        let hash = xxh3_128_with_seed(key, self.seed ^ partition.packed())
            ^ u128::from(partition.packed());
        let index = (hash >> 64) as usize % self.buckets.len();
        let chunk = &mut self.buckets[index].chunk;
        if chunk.is_empty() {
            *chunk = aligned_buffer(self.chunk_bytes);
            chunk.put_bytes(0, CHECKSUM_BYTES);
        }
        chunk.put_u128_le(hash);
        chunk.put_u64_le(self.record_count as u64 - 1);
        if chunk.len() + NOTE_BYTES > self.chunk_bytes {
            self.spill(index).await?;
        }
        Ok(())
    }

    fn place(&self, position: u64) -> Place {
        Place { salt: self.seed as u32, position: (position / BLOCK_BYTES as u64) as u32 }
    }

    async fn spill(&mut self, index: usize) -> Result<()> {
        let (mut chunk, position) =
            (std::mem::take(&mut self.buckets[index].chunk), self.file_bytes);
        pad_to_block(&mut chunk);
        self.place(position).stamp(&mut chunk);
        self.buckets[index].spilled.push(position);
        self.file_bytes += chunk.len() as u64;

        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(self.log.create_nameless().await?),
        };
        file.allocate(position, chunk.len() as u64).await?;
        self.log.upkeep.note_space_used();
        file.write_at(position, vec![chunk.freeze()]).await
    }

    async fn read_chunk(&self, position: u64) -> Result<Bytes> {
        let file = self.file.as_ref().expect("a chunk has been spilled");
        let chunk = file.read_at(position, self.chunk_bytes).await?;
        let notes = self.place(position).verify(&chunk);
        let notes =
            notes.ok_or_else(|| StorageError::damaged(&file.name, "a checksum does not match"))?;
        Ok(chunk.slice_ref(notes))
    }

    /// The numbers of the records that a later one replaces.
    pub(super) async fn replaced(mut self) -> Result<FixedBitSet> {
        let mut replaced = FixedBitSet::with_capacity(self.record_count);
        let (mut latest, mut quota) = (FxHashMap::default(), Quota::new(4 * ITEMS_PER_YIELD));
        for Bucket { chunk, spilled } in std::mem::take(&mut self.buckets) {
            let mut last = Some(chunk.freeze()).filter(|chunk| !chunk.is_empty());
            for position in spilled.into_iter().map(Some).chain([None]) {
                let mut notes = match position {
                    Some(position) => self.read_chunk(position).await?,
                    None => {
                        last.take().map(|chunk| chunk.slice(CHECKSUM_BYTES..)).unwrap_or_default()
                    }
                };
                while notes.len() >= NOTE_BYTES {
                    let hash = [notes.get_u64_le(), notes.get_u64_le()];
                    replaced.extend(latest.insert(hash, notes.get_u64_le() as usize));
                    quota.spend(1).await;
                }
            }
            latest.clear();
        }
        tracing::debug!(spilled_bytes = self.file_bytes, "found the replaced records");
        Ok(replaced)
    }
}
