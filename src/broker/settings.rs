//! What a broker is started with, and how its memory is divided.

use std::sync::Arc;
use std::time::Duration;

use super::ingest;
use super::schedule::TIMER_BYTES;
use crate::runtime::Budget;
use crate::storage::{self, LogGroup};

/// For code, stacks, the allocator and REST.
const PROCESS_BYTES: usize = 32 << 20;
/// A core must be able to receive, store and serve the largest batch.
const SHARD_BYTES_MIN: usize = 96 << 20;
const SEGMENT_BYTES_MAX: usize = 64 << 20;
const TAIL_BYTES_MAX: usize = 64 << 20;
/// What a partition remembers of one producer, with its place in the map.
const PRODUCER_BYTES: usize = 160;
/// An idempotency key and its time, in a tree whose nodes are partly empty.
const TABLE_KEY_BYTES: usize = 48;
/// Each idempotency key on disk takes 2¼ bytes of memory, so they get 7.5% of it.
const MEMORY_BYTES_PER_KEY: usize = 30;
/// A parsed schema takes a few times its text, and some tens of times at worst.
const MEMORY_BYTES_PER_SCHEMA_BYTE: usize = 512;

/// Why settings cannot work.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    /// There are no cores, or more than can be given work.
    #[error("--cores must be from 1 to {}", LogGroup::COUNT)]
    Cores,
    /// The memory is too little for the cores.
    #[error("{core_count} core(s) need --memory {needed_mib}MiB or more")]
    Memory {
        /// How many cores were asked for.
        core_count: usize,
        /// The least that would do.
        needed_mib: usize,
    },
}

/// A broker's settings. [`Settings::new`] derives them all, and any can be changed afterwards.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How many shards there are, each on a core of its own.
    pub shard_count: usize,
    /// Whether writing to a missing topic creates it.
    pub auto_create_topics: bool,
    /// The most partitions that all topics may have together.
    pub partitions_max: u64,
    /// The most topics.
    pub topics_max: usize,
    /// The most text that all registered schemas may have together.
    pub schema_text_bytes_max: usize,
    /// The most client connections at one time.
    pub connections_max: usize,
    /// The memory for each shard's consumer groups, with their members and offsets.
    pub group_bytes_max: usize,
    /// The most producer ids whose ingested offsets are remembered.
    pub ingest_producers_max: usize,
    /// A producer id is forgotten only to make room, and only after this long a silence.
    pub ingest_silence_min: Duration,
    /// The most scheduled records that wait on each shard.
    pub timers_max: usize,
    /// How long an idempotency key is remembered.
    pub idempotency_window: Duration,
    /// The most idempotency keys. Further ones are refused until some have expired.
    pub idempotency_keys_max: usize,
    /// How many idempotency keys are sorted and written at a time. Memory holds twice as many.
    pub idempotency_table_keys_max: usize,
    /// What the whole process may use.
    pub memory_bytes: usize,
    /// Each core's share of the memory, from which its [`RequestMemory`] is cut.
    pub shard_bytes: usize,
    /// Each shard's storage.
    pub storage: storage::Settings,
}

impl Settings {
    /// The most cores that `memory_bytes` is enough for, and at least one.
    pub fn cores_max(memory_bytes: usize) -> usize {
        (memory_bytes.saturating_sub(PROCESS_BYTES) / SHARD_BYTES_MIN).clamp(1, LogGroup::COUNT)
    }

    /// Divides `memory_bytes` between `shard_count` cores. `docs/limits.md` lists the shares.
    pub fn new(shard_count: usize, memory_bytes: usize) -> Result<Self, SettingsError> {
        if !(1..=LogGroup::COUNT).contains(&shard_count) {
            return Err(SettingsError::Cores);
        }
        let needed_bytes = PROCESS_BYTES + shard_count * SHARD_BYTES_MIN;
        if memory_bytes < needed_bytes {
            let (core_count, needed_mib) = (shard_count, needed_bytes >> 20);
            return Err(SettingsError::Memory { core_count, needed_mib });
        }
        let shard_bytes = (memory_bytes - PROCESS_BYTES) / shard_count;
        let percent = |share: usize| shard_bytes / 100 * share;
        let segment_bytes = SEGMENT_BYTES_MAX.min((shard_bytes / 7) >> 20 << 20);
        Ok(Self {
            shard_count,
            memory_bytes,
            auto_create_topics: true,
            partitions_max: memory_bytes as u64 / 4096,
            topics_max: memory_bytes / 16_384,
            schema_text_bytes_max: memory_bytes / MEMORY_BYTES_PER_SCHEMA_BYTE,
            connections_max: memory_bytes / 65_536,
            group_bytes_max: percent(6),
            ingest_producers_max: memory_bytes / 100 * 3 / ingest::PRODUCER_BYTES,
            ingest_silence_min: Duration::from_secs(7 * 24 * 3600),
            timers_max: percent(5) / TIMER_BYTES,
            idempotency_window: Duration::from_secs(24 * 3600),
            idempotency_keys_max: memory_bytes / MEMORY_BYTES_PER_KEY,
            idempotency_table_keys_max: memory_bytes / 100 * 2 / TABLE_KEY_BYTES,
            shard_bytes,
            storage: storage::Settings {
                segment_bytes,
                tail_bytes: TAIL_BYTES_MAX.min(percent(8)),
                index_cache_bytes: percent(4),
                read_cache_bytes: percent(3),
                rewrite_bytes: percent(7).min(SEGMENT_BYTES_MAX * 5 / 4),
                cleaning_delay: Duration::from_secs(10),
                producers_max: percent(3) / PRODUCER_BYTES,
                // Room for each shard to finish what it has accepted, and then to rewrite.
                disk_reserve_bytes: (4 * segment_bytes * shard_count) as u64,
            },
        })
    }
}

/// What the connections on one core may hold between reading a request and sending its reply.
///
/// Each kind of traffic has a budget of its own, so when one runs out the others do not wait.
#[derive(Debug)]
pub struct RequestMemory {
    /// For writes of up to 4 KiB, of up to 2 MiB, and larger.
    writes: [Budget; 3],
    /// For large requests other than writes.
    pub queries: Budget,
    /// For the batches in replies.
    pub replies: Arc<Budget>,
}

impl RequestMemory {
    pub(super) fn new(shard_bytes: usize) -> Self {
        let percent = |share: usize| Budget::new(shard_bytes / 100 * share);
        Self { writes: [3, 8, 6].map(percent), queries: percent(4), replies: percent(8).into() }
    }

    /// The budget for a write of `size_bytes`.
    pub fn writes(&self, size_bytes: usize) -> &Budget {
        &self.writes[usize::from(size_bytes > 4 << 10) + usize::from(size_bytes > 2 << 20)]
    }

    /// Whether any request or reply is waiting for memory.
    pub fn is_contended(&self) -> bool {
        self.writes.iter().chain([&self.queries, &*self.replies]).any(Budget::is_contended)
    }
}
