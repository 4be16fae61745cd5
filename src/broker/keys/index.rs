//! What is known of the keys in memory, and who has a claim on which.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::FxHashSet;
use tokio::sync::{Notify, OnceCell};

use super::KeyHash;
use super::run::Run;
use crate::broker::error::Result;
use crate::broker::{BrokerError, Settings};
use crate::storage::StorageError;

const NO_ROOM: &str = "there is no memory for more idempotency keys, of which the broker keeps one \
                       for each 30 bytes of --memory: raise --memory, or shorten --idempotency-window";

/// A shard's part in the keys. Only that of the shard with the index is ever loaded.
#[derive(Default)]
pub(in crate::broker) struct Keys {
    pub(super) loaded: OnceCell<()>,
    pub(super) index: RefCell<Index>,
    pub(super) changed: Notify,
    pub(super) trimming: std::sync::Arc<tokio::sync::Mutex<()>>,
}

impl Keys {
    /// Makes a change that somebody may be waiting for.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Index) -> T) -> T {
        let outcome = change(&mut self.index.borrow_mut());
        self.changed.notify_waiters();
        outcome
    }

    pub(super) async fn wait_until(&self, done: impl Fn(&Index) -> bool) {
        while !done(&self.index.borrow()) {
            self.changed.notified().await;
        }
    }
}

/// Stored keys with their times. As a tree, it never stops the shard to grow or to be sorted.
#[derive(Default)]
pub(super) struct Table {
    pub(super) times_ms: BTreeMap<KeyHash, i64>,
    pub(super) latest_ms: i64,
}

impl Table {
    pub(super) fn insert(&mut self, key: KeyHash, time_ms: i64) {
        let known_ms = self.times_ms.entry(key).or_insert(time_ms);
        *known_ms = time_ms.max(*known_ms);
        self.latest_ms = self.latest_ms.max(time_ms);
    }

    pub(super) fn len(&self) -> usize {
        self.times_ms.len()
    }
}

#[derive(Default)]
struct OpenClaim {
    keys: Vec<KeyHash>,
    /// How many keys it may yet add to the table.
    granted_count: usize,
}

#[derive(Default)]
pub(super) struct Index {
    pub(super) table: Table,
    /// The table before that one, while it is being written.
    pub(super) frozen: Option<Rc<Table>>,
    /// Oldest first.
    pub(super) runs: Vec<Rc<Run>>,
    /// Why no more runs will be written.
    pub(super) failure: Option<BrokerError>,
    /// The keys of abandoned claims.
    pub(super) doubted: FxHashSet<KeyHash>,
    claims: BTreeMap<u64, OpenClaim>,
    claimed: FxHashSet<KeyHash>,
    next_id: u64,
}

impl Index {
    /// Opens a claim on all of `keys`, unless that has to wait. Returns its id, and whether each key
    /// is the first of its kind in the list.
    pub(super) fn take(
        &mut self,
        keys: &[KeyHash],
        settings: &Settings,
    ) -> Result<Option<(u64, Vec<bool>)>> {
        let table_keys_max = settings.idempotency_table_keys_max.max(1);
        if self.doubted.len() > table_keys_max || keys.iter().any(|key| self.doubted.contains(key))
        {
            return Err(in_doubt());
        }
        if self.count_in_tables() >= 2 * table_keys_max {
            return self.failure.clone().map_or(Ok(None), Err);
        }
        if keys.iter().any(|key| self.claimed.contains(key)) {
            return Ok(None);
        }
        let is_first = keys.iter().map(|key| self.claimed.insert(*key)).collect();
        let id = self.next_id;
        self.next_id += 1;
        self.claims.insert(id, OpenClaim { keys: keys.to_vec(), granted_count: 0 });
        Ok(Some((id, is_first)))
    }

    /// Narrows a claim to those of its keys that are new, if there is room for them.
    pub(super) fn grant(
        &mut self,
        id: u64,
        new: impl Iterator<Item = KeyHash>,
        settings: &Settings,
    ) -> Result<()> {
        let keys: Vec<_> = new.collect();
        if !keys.is_empty() && self.count() + keys.len() > settings.idempotency_keys_max {
            return Err(BrokerError::NoRoom(NO_ROOM));
        }
        let claim = self.claims.entry(id).or_default();
        claim.granted_count = keys.len();
        if keys.len() < claim.keys.len() {
            claim.keys.iter().for_each(|key| _ = self.claimed.remove(key));
            self.claimed.extend(&keys);
            claim.keys = keys;
        }
        Ok(())
    }

    pub(super) fn insert_granted(&mut self, id: u64, key: KeyHash, time_ms: i64) {
        self.table.insert(key, time_ms);
        if let Some(claim) = self.claims.get_mut(&id) {
            claim.granted_count = claim.granted_count.saturating_sub(1);
        }
    }

    /// Closes a claim, and returns its keys.
    pub(super) fn release(&mut self, id: u64) -> Vec<KeyHash> {
        let keys = self.claims.remove(&id).unwrap_or_default().keys;
        keys.iter().for_each(|key| _ = self.claimed.remove(key));
        keys
    }

    pub(super) fn abandon(&mut self, id: u64) {
        let keys = self.release(id);
        self.doubted.extend(keys);
    }

    /// All claims so far have lower ids.
    pub(super) fn next_id(&self) -> u64 {
        self.next_id
    }

    pub(super) fn has_claim_before(&self, id: u64) -> bool {
        self.claims.range(..id).next().is_some()
    }

    pub(super) fn time_in_tables_ms(&self, key: KeyHash) -> Option<i64> {
        self.tables().filter_map(|table| table.times_ms.get(&key).copied()).max()
    }

    /// The runs that have a key with a time after `horizon_ms`.
    pub(super) fn runs_after(&self, horizon_ms: i64) -> Vec<Rc<Run>> {
        self.runs.iter().filter(|run| run.latest_ms > horizon_ms).cloned().collect()
    }

    pub(super) fn drop_runs_until(&mut self, horizon_ms: i64) {
        self.runs.retain(|run| run.latest_ms > horizon_ms);
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        [&self.table].into_iter().chain(self.frozen.as_deref())
    }

    fn count_in_tables(&self) -> usize {
        self.tables().map(Table::len).sum()
    }

    /// How many keys are in a summary, or are going to be.
    fn count(&self) -> usize {
        let in_runs = self.runs.iter().map(|run| run.key_count());
        let granted = self.claims.values().map(|claim| claim.granted_count);
        in_runs.chain(granted).sum::<usize>() + self.count_in_tables()
    }
}

fn in_doubt() -> BrokerError {
    let cause = "an earlier write of it may have failed, and only a restart can tell";
    let (file, cause) = ("an idempotency key".to_owned(), std::io::Error::other(cause).into());
    StorageError::Io { action: "look up", file, cause }.into()
}
