//! Claiming keys: finding out which are new, and keeping others from them until they are stored.

use std::rc::Rc;

use super::index::Index;
use super::{KEYS_PER_YIELD, KeyHash, PAGES, horizon_ms, key_log};
use crate::broker::error::Result;
use crate::broker::shard::{Message, Shard};
use crate::broker::{Broker, PartitionRef};
use crate::record::ValidBatch;
use crate::runtime::{self, Quota};
use crate::storage::LogGroup;

/// The sole right to store some keys.
///
/// Dropping it unsettled means that nobody knows whether they were stored, as after a failed write.
/// Claims of those keys then fail until a restart.
pub(in crate::broker) struct Claim {
    broker: Broker,
    id: u64,
    time_ms: i64,
    is_new: Vec<bool>,
    /// What the index is told when this is dropped. `None` leaves the keys in doubt.
    stored: Option<Vec<KeyHash>>,
}

impl Claim {
    /// False if the key at `index` was stored within the window, or came earlier in this claim.
    pub(in crate::broker) fn is_new(&self, index: usize) -> bool {
        self.is_new[index]
    }

    /// What to append in the same commit as the records that `keys` belong to, which are in `group`.
    pub(in crate::broker) fn record(
        &self,
        group: LogGroup,
        keys: &[KeyHash],
    ) -> (PartitionRef, ValidBatch) {
        (key_log::of(group), key_log::batch(self.time_ms, keys))
    }

    /// `stored` are durable, and the claim's other new keys were certainly not stored.
    pub(in crate::broker) fn settle(mut self, stored: Vec<KeyHash>) {
        self.stored = Some(stored);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (id, time_ms, stored) = (self.id, self.time_ms, self.stored.take());
        let end = move |shard: Rc<Shard>| match stored {
            Some(stored) => runtime::spawn(async move { shard.settle(id, time_ms, stored).await }),
            None => shard.keys.change(|index| index.abandon(id)),
        };
        self.broker.send(self.broker.shard_of(PAGES), Message::Run(Box::new(end)));
    }
}

impl Broker {
    /// Waits until nobody else has a claim on any of `keys`, and then takes them all. The caller
    /// must not hold another claim meanwhile, since this can be waiting for that one.
    pub(in crate::broker) async fn claim_keys(&self, keys: Vec<KeyHash>) -> Result<Claim> {
        let broker = self.clone();
        let claiming =
            self.ask(self.shard_of(PAGES), async move |shard| shard.claim(broker, keys).await);
        let mut claim = claiming.await??;
        // Until here, a caller that went away cannot have stored anything.
        claim.stored = None;
        Ok(claim)
    }
}

impl Shard {
    async fn claim(self: &Rc<Self>, broker: Broker, keys: Vec<KeyHash>) -> Result<Claim> {
        let settings = &self.shared.settings;
        self.keys.loaded.get_or_try_init(|| Box::pin(self.load_keys(&broker))).await?;
        let (id, is_new) = loop {
            if let Some(taken) = self.keys.index.borrow_mut().take(&keys, settings)? {
                break taken;
            }
            self.keys.changed.notified().await;
        };
        let time_ms = runtime::unix_time_ms();
        let mut claim = Claim { broker, id, time_ms, is_new, stored: Some(Vec::new()) };

        let horizon_ms = horizon_ms(settings, time_ms);
        self.find_repeats(&keys, horizon_ms, &mut claim.is_new).await?;
        let new = keys.iter().zip(&claim.is_new).filter(|(_, is_new)| **is_new);
        let grant = |index: &mut Index| {
            index.drop_runs_until(horizon_ms);
            index.grant(id, new.map(|(key, _)| *key), settings)
        };
        self.keys.change(grant)?;
        Ok(claim)
    }

    /// Clears `is_new` for each key that has a time after `horizon_ms`.
    async fn find_repeats(
        &self,
        keys: &[KeyHash],
        horizon_ms: i64,
        is_new: &mut [bool],
    ) -> Result<()> {
        let mut quota = Quota::new(KEYS_PER_YIELD);
        let mut sought = Vec::new();
        for (place, key) in keys.iter().enumerate() {
            is_new[place] &= self.keys.index.borrow().time_in_tables_ms(*key) <= Some(horizon_ms);
            sought.extend(is_new[place].then_some((*key, place)));
            quota.spend(1).await;
        }
        // Nobody else can add these keys, and they move only from tables to runs: so none is missed.
        let runs = self.keys.index.borrow().runs_after(horizon_ms);
        if !runs.is_empty() {
            sought.sort_unstable();
        }
        for run in runs.iter().rev() {
            for (place, time_ms) in run.find(&self.log, &sought, &mut quota).await? {
                is_new[place] &= time_ms <= horizon_ms;
            }
            sought.retain(|(_, place)| is_new[*place]);
        }
        Ok(())
    }

    async fn settle(&self, id: u64, time_ms: i64, stored: Vec<KeyHash>) {
        let mut quota = Quota::new(KEYS_PER_YIELD);
        for key in stored {
            self.keys.index.borrow_mut().insert_granted(id, key, time_ms);
            quota.spend(1).await;
        }
        self.keys.change(|index| index.release(id));
    }
}
