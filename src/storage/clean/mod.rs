//! Giving space back and keeping reads quick: retention, the rewrite, and key compaction.
//!
//! One background task for each shard does all three, a step at a time. Retention only moves start
//! offsets. A rewrite copies what is still live in some segments into one that is sorted by
//! partition. Compaction copies what survives of some partitions into new segments, which leaves
//! their old copies dead for a rewrite to drop.
//!
//! New segments count only once a checkpoint lists them, and old ones go only after that. So a crash
//! at any step leaves either the old state or the new, and some files for the next start to remove.

mod compaction;
mod gather;
mod retention;
mod rewrite;
mod sieve;
mod sorted;
mod usage;

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

pub(super) use sorted::SortedWriter;
use tokio::sync::Mutex;
pub(super) use usage::Usage;

use super::error::Result;
use super::{Log, PartitionKey, StorageError};
use crate::runtime::{self, Priority};

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// How long work that met damage or a full disk is left alone, in cleaning delays.
const RETRY_DELAYS: u32 = 6;
/// About how many entries or records are handled between yields.
const ITEMS_PER_YIELD: usize = 512;

/// What may be removed from a topic. The default keeps everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Batches go once their latest timestamp is this old.
    pub retention_ms: Option<i64>,
    /// A partition's oldest batches go for as long as that leaves it at least this large.
    pub retention_bytes: Option<u64>,
    /// Set if only the latest record of each key stays: how long a tombstone does.
    pub tombstone_retention_ms: Option<i64>,
    /// Compaction stops at the first batch whose latest timestamp is younger than this.
    pub compaction_lag_ms_min: i64,
    /// New records wait no longer than this for compaction, however few they are.
    pub compaction_lag_ms_max: Option<i64>,
}

/// What the cleaner needs to know about topics. Every answer must be current.
pub trait Topics {
    /// The id and partition count of each topic whose policy is not the default.
    fn to_clean(&self) -> Vec<(u32, u32)>;
    /// A topic's policy, or `None` if it has been deleted.
    fn policy(&self, topic: u32) -> Option<Policy>;
}

/// A shard's cleaning state, which outsiders can reach.
#[derive(Default)]
pub(super) struct Cleaning {
    /// Held while start offsets move or segments are replaced, so that only one happens at a time.
    exclusive: Mutex<()>,
    /// The order and end of the active segment when it was last surveyed.
    surveyed_end: Cell<(u64, u32)>,
    complained_at: Cell<Option<Duration>>,
}

impl Log {
    /// Starts cleaning. Deleted topics must have been dropped first.
    pub fn start_cleaning(self: &Rc<Self>, topics: impl Topics + 'static) {
        let log = self.clone();
        let clean = async move { log.clean(&topics).await };
        runtime::spawn_background(self.clone().until_failure(clean));
    }

    async fn clean(self: Rc<Self>, topics: &dyn Topics) -> Result<()> {
        let delay = self.settings.cleaning_delay;
        let (mut round_at, mut compact_at) = (runtime::now(), runtime::now() + delay);
        let mut rewrote = false;
        let mut quiet_since = (self.proposed(), runtime::now());
        loop {
            self.health()?;
            let exclusive = self.cleaning.exclusive.lock().await;
            let now = runtime::now();
            if now >= round_at {
                round_at = now + ROUND_INTERVAL.min(delay);
                self.apply_retention(topics).await?;
                if self.proposed() != quiet_since.0 {
                    quiet_since = (self.proposed(), now);
                } else if now >= quiet_since.1 + delay || self.is_full() {
                    self.roll_if_wasteful(topics).await;
                }
            }
            // A pass leaves dead copies behind, which should go before the next makes more.
            if now >= compact_at && (!rewrote || now >= compact_at + delay * RETRY_DELAYS) {
                let pause = if self.compact(topics).await? { Duration::ZERO } else { delay };
                compact_at = runtime::now() + pause;
            }
            rewrote = self.rewrite_some(topics).await?;
            drop(exclusive);
            if !rewrote {
                runtime::sleep_until(round_at.min(compact_at)).await;
            }
            runtime::yield_now().await;
        }
    }

    /// Says how long to wait after an error that has harmed nothing, and passes on any other.
    fn put_off(&self, error: StorageError) -> Result<Duration> {
        if error.is_failed_write() {
            return Err(error);
        }
        self.complain(error);
        Ok(self.settings.cleaning_delay * RETRY_DELAYS)
    }

    /// Logs why space is not being freed, unless something has been logged lately.
    fn complain(&self, cause: impl Display) {
        let (now, pause) = (runtime::now(), self.settings.cleaning_delay * RETRY_DELAYS);
        if self.cleaning.complained_at.get().is_none_or(|then| now >= then + pause) {
            self.cleaning.complained_at.set(Some(now));
            tracing::error!("shard {} cannot free some space: {cause}", self.shard.index);
        }
    }

    /// This shard's partitions, among those of topics that have something to clean, in order.
    async fn partitions_to_clean(&self, topics: &dyn Topics) -> Vec<(PartitionKey, Policy)> {
        let (mut found, mut quota) = (Vec::new(), runtime::Quota::new(8 * ITEMS_PER_YIELD));
        let mut counts = topics.to_clean();
        counts.sort_unstable();
        for (topic, partition_count) in counts {
            let policy = topics.policy(topic).unwrap_or_default();
            for key in (0..partition_count).map(|partition| PartitionKey { topic, partition }) {
                if self.status(key).size_bytes > 0 {
                    found.push((key, policy));
                }
                quota.spend(1).await;
            }
        }
        found
    }

    /// Stores a checkpoint. It runs at full priority, because sealing's checkpoints wait for it.
    async fn checkpoint_now(self: &Rc<Self>) -> Result<()> {
        let log = self.clone();
        runtime::start_at(Priority::Request, async move { log.checkpoint().await }).await
    }
}
