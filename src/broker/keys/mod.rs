//! The idempotency keys that were stored within the window: all of them, in bounded memory.
//!
//! The truth is the *key logs*, one in each log group, so that a key is in the same commit as its
//! record. One shard has the index. It gathers settled keys in a *table*, and from time to time
//! writes that as a sorted *run*, of which only a small summary stays in memory. Then the key logs
//! can let go of them. Retention deletes from all these logs what is older than the window.

mod claim;
mod index;
mod key_log;
mod run;
mod summary;
#[cfg(test)]
mod tests;
mod upkeep;

pub(super) use claim::Claim;
pub(super) use index::Keys;

use super::{BrokerError, PartitionRef, Settings};
use crate::storage::{LogGroup, Policy, StorageError};

const KEY_LOGS_TOPIC: u32 = 3;
/// The pages of all runs. The shard that has them has the index.
const PAGES: PartitionRef = PartitionRef::new(5, LogGroup(0), 0);
const SUMMARIES: PartitionRef = PartitionRef::new(6, LogGroup(0), 0);

/// The id and partition count of each topic that holds keys.
pub(super) const KEY_TOPICS: [(u32, u32); 3] =
    [(KEY_LOGS_TOPIC, LogGroup::COUNT as u32), (PAGES.key.topic, 1), (SUMMARIES.key.topic, 1)];

const KEYS_PER_YIELD: usize = 1024;

/// Stands for an idempotency key and all that qualifies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyHash(u128);

impl KeyHash {
    const BYTES: usize = 16;

    /// Lists that differ in any way, even in where a part ends or whether it is empty or absent,
    /// have different hashes.
    pub fn of(parts: &[Option<&[u8]>]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&part.map_or(u64::MAX, |bytes| bytes.len() as u64).to_le_bytes());
            hasher.update(part.unwrap_or_default());
        }
        Self::from_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }

    fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(u128::from_be_bytes(bytes))
    }

    fn to_bytes(self) -> [u8; Self::BYTES] {
        self.0.to_be_bytes()
    }
}

/// The policy of a topic, if it holds keys. No record there is older than a key that it tells of.
pub(super) fn policy(topic: u32, settings: &Settings) -> Option<Policy> {
    let retention_ms = Some(window_ms(settings));
    KEY_TOPICS
        .iter()
        .any(|(id, _)| *id == topic)
        .then(|| Policy { retention_ms, ..Policy::default() })
}

fn window_ms(settings: &Settings) -> i64 {
    settings.idempotency_window.as_millis().try_into().unwrap_or(i64::MAX)
}

/// At `now_ms`, keys with this time or an earlier one are forgotten.
fn horizon_ms(settings: &Settings, now_ms: i64) -> i64 {
    now_ms.saturating_sub(window_ms(settings))
}

fn unreadable(log: PartitionRef, offset: i64) -> BrokerError {
    let file = "a record of idempotency keys".to_owned();
    let what = format!("it is lost or cannot be understood, at offset {offset} of {}", log.key);
    StorageError::Damaged { file, what }.into()
}
