//! The durable log of each shard. `docs/disk-format.md` describes the files.
//!
//! A shard appends the batches of all its partitions to one journal, so one flush serves them all.
//! An append is *proposed* ([`Log::append`] assigns its offsets and copies it into the open commit),
//! becomes *durable* (the writer's direct write returns), and only then is *applied*: shown to
//! readers and reported by [`Log::durable`].
//!
//! The journal is the data, not a copy of it. A full segment is sealed with an index, and a
//! checkpoint lists the sealed ones, so recovery reads only what came after it.

mod check;
mod checkpoint;
mod clean;
mod cursor;
mod error;
mod files;
mod format;
mod index;
mod journal;
mod key;
mod layout;
mod log;
mod partition;
mod producers;
mod read;
mod recovery;
mod scan;
mod segment;
mod space;
mod spans;
mod tail;
mod upkeep;
mod watch;
mod writer;

use std::time::Duration;

pub use check::{Damage, Fate, Inspection, Missing, Verdict};
pub use clean::{Policy, Topics};
pub use error::{AppendError, StorageError};
pub use key::{LogGroup, PartitionKey};
pub use layout::{ShardFiles, open};
pub use log::{Log, Proposed, Sequence};
pub use partition::PartitionStatus;
pub use producers::SequenceError;
pub use read::ReadPlan;

/// The leader epoch that batches are stored with.
pub const LEADER_EPOCH: i32 = journal::TERM as i32;

/// The sizes that one shard's storage works within.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// A segment is closed when the next entry would take it past this.
    pub segment_bytes: usize,
    /// For the buffers most recently written, which serve readers at the tail.
    pub tail_bytes: usize,
    /// For pages of sealed segments' indexes.
    pub index_cache_bytes: usize,
    /// For cold data that has been read ahead, and again for reads under way.
    pub read_cache_bytes: usize,
    /// For the batches that a rewrite or a compaction holds at one time.
    pub rewrite_bytes: usize,
    /// How long a segment is left alone before it is rewritten, and the pause between compactions.
    pub cleaning_delay: Duration,
    /// Beyond this many (producer, partition) pairs, those silent for longest are forgotten.
    pub producers_max: usize,
    /// Records are refused while the file system has less than this free.
    pub disk_reserve_bytes: u64,
}

impl Settings {
    /// Bounds the memory of a segment's index, however small its batches are.
    fn segment_entries_max(&self) -> usize {
        self.segment_bytes / 256
    }
}
