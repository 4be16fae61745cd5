//! Loading the index, and turning its tables into runs.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::index::Table;
use super::key_log::Extents;
use super::run::Run;
use super::{KEYS_PER_YIELD, horizon_ms};
use crate::broker::Broker;
use crate::broker::error::Result;
use crate::broker::shard::Shard;
use crate::runtime::{self, Quota};

/// Even a table that is not full is written this often, so that the key logs stay quick to load.
const RUNS_PER_WINDOW: u32 = 24;
const TABLE_AGE_MIN: Duration = Duration::from_secs(1);
const TABLE_AGE_MAX: Duration = Duration::from_secs(24 * 3600);

impl Shard {
    /// There are no claims yet, so nothing is adding to the logs.
    pub(super) async fn load_keys(self: &Rc<Self>, broker: &Broker) -> Result<()> {
        let horizon_ms = horizon_ms(&self.shared.settings, runtime::unix_time_ms());
        let runs = Run::load_all(self, horizon_ms).await?;
        let table = RefCell::new(Table::default());
        let insert = |key, time_ms| {
            if time_ms > horizon_ms {
                table.borrow_mut().insert(key, time_ms);
            }
        };
        Extents::now(broker).await?.read(broker, insert).await?;
        self.keys.change(|index| (index.runs, index.table) = (runs, table.take()));

        // A handle that was kept here would keep the broker running for ever.
        let (shared, mailboxes) = (self.shared.clone(), Arc::downgrade(&broker.mailboxes));
        let broker =
            move || Some(Broker { shared: shared.clone(), mailboxes: mailboxes.upgrade()? });
        runtime::spawn(self.clone().write_runs(broker));
        Ok(())
    }

    async fn write_runs(self: Rc<Self>, broker: impl Fn() -> Option<Broker>) {
        let settings = &self.shared.settings;
        let age_max =
            (settings.idempotency_window / RUNS_PER_WINDOW).clamp(TABLE_AGE_MIN, TABLE_AGE_MAX);
        let keys_max = settings.idempotency_table_keys_max.max(1);
        loop {
            let full = self.keys.wait_until(|index| index.table.len() >= keys_max);
            runtime::timeout_at(runtime::now() + age_max, full).await;
            let Some(broker) = broker() else { return };
            let horizon_ms = horizon_ms(settings, runtime::unix_time_ms());
            self.keys.index.borrow_mut().drop_runs_until(horizon_ms);
            if self.keys.index.borrow().table.len() > 0
                && let Err(error) = self.write_run(&broker).await
            {
                return self.keys.change(|index| index.failure = Some(error));
            }
        }
    }

    /// Fails only if this shard takes no more writes, or the broker is stopping.
    async fn write_run(self: &Rc<Self>, broker: &Broker) -> Result<()> {
        let extents = Extents::now(broker).await?;
        let next_id = self.keys.index.borrow().next_id();
        self.keys.wait_until(|index| !index.has_claim_before(next_id)).await;
        let rescued = self.rescue_doubted(broker, &extents).await;

        // Each key within the extents is now in this table or in an earlier run.
        let table = Rc::new(std::mem::take(&mut self.keys.index.borrow_mut().table));
        self.keys.index.borrow_mut().frozen = Some(table.clone());
        let run = Rc::new(Run::write(self, &table).await?);
        self.keys.change(|index| {
            index.runs.push(run);
            index.frozen = None;
        });
        let mut quota = Quota::new(KEYS_PER_YIELD);
        // Freeing it all at once would hold up the shard.
        for _ in Rc::into_inner(table).unwrap_or_default().times_ms {
            quota.spend(1).await;
        }

        // A trim waits for the cleaner, which can take minutes. A later one covers one left out.
        let Ok(only_trim) = self.keys.trimming.clone().try_lock_owned() else { return Ok(()) };
        let (shard, broker) = (self.clone(), broker.clone());
        runtime::spawn(async move {
            let trimmed = async { rescued.and(Ok(extents))?.delete(&broker).await }.await;
            if let (Err(error), Ok(())) = (trimmed, shard.check_writable()) {
                tracing::warn!("cannot trim the logs of idempotency keys for now: {error}");
            }
            drop(only_trim);
        });
        Ok(())
    }

    /// Adds to the table those keys of abandoned claims that were stored after all.
    async fn rescue_doubted(&self, broker: &Broker, extents: &Extents) -> Result<()> {
        if self.keys.index.borrow().doubted.is_empty() {
            return Ok(());
        }
        let rescue = |key, time_ms| {
            let mut index = self.keys.index.borrow_mut();
            if index.doubted.contains(&key) {
                index.table.insert(key, time_ms);
            }
        };
        extents.read(broker, rescue).await
    }
}
