//! Records that are durable now and appear in their topics later.
//!
//! Each waits in the timers' log of its partition's log group, so delivering it and deleting it
//! there are one bundle. Only where and when is kept in memory.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::future::join_all;
use tokio::sync::{Notify, OnceCell};

use super::bundle::Bundle;
use super::error::Result;
use super::shard::Shard;
use super::{BrokerError, PartitionRef, Totals};
use crate::record::{Batch, BatchBuilder, Record, ValidBatch};
use crate::runtime;
use crate::storage::{LogGroup, PartitionKey, StorageError};

pub(super) const TIMERS_TOPIC: u32 = 4;
/// What one timer takes in memory.
pub(super) const TIMER_BYTES: usize = 48;
/// The most that a timer's own batch adds to the one that it holds.
pub(super) const WRAPPING_BYTES_MAX: usize = 128;

/// The wall clock can be set, so no sleep relies on it for longer.
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// How long a timer that cannot be read is put off.
const DAMAGE_PAUSE: Duration = Duration::from_secs(60);
const STEP_TIMERS_MAX: usize = 256;
const STEP_BYTES_MAX: usize = 1 << 20;

/// Timers that are due together fire in the order in which they were stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    due_ms: i64,
    group: u8,
    offset: i64,
    topic: u32,
}

impl Timer {
    /// The timer that a record of `group`'s log stands for, at `offset`.
    fn of(group: LogGroup, offset: i64, record: &Record<'_>) -> Self {
        let topic =
            record.key.and_then(<[u8]>::first_chunk).map_or(0, |id| u32::from_be_bytes(*id));
        Self { due_ms: record.timestamp_ms, group: group.0, offset, topic }
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    timers: OnceCell<RefCell<BTreeSet<Timer>>>,
    /// Proposed, and not yet durable.
    expected_count: Rc<Cell<usize>>,
    changed: Notify,
}

/// The timers of a bundle that is not durable yet. They count against the limit.
#[derive(Default)]
pub(super) struct Expected {
    timers: Vec<Timer>,
    count: Option<Rc<Cell<usize>>>,
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.count.iter().for_each(|count| count.update(|count| count - self.timers.len()));
    }
}

impl Bundle {
    /// Adds a batch that `partition`, which is in the bundle's group, gets at `due_ms`.
    pub(super) fn schedule(&mut self, partition: PartitionRef, batch: &ValidBatch, due_ms: i64) {
        let mut key = Vec::with_capacity(24);
        key.put_u32(partition.key.topic);
        key.put_u32(partition.key.partition);
        key.put_u64(runtime::random());
        key.put_u64(runtime::random());
        self.note(TIMERS_TOPIC, lone_record(due_ms, &key, Some(batch.bytes())));
    }
}

pub(super) fn lone_record(timestamp_ms: i64, key: &[u8], value: Option<&[u8]>) -> ValidBatch {
    let mut batch =
        BatchBuilder::with_capacity(BatchBuilder::record_bytes_max(Some(key), value, &[]));
    batch.push(timestamp_ms, Some(key), value, &[]);
    batch.finish(None).expect("it has a record")
}

fn log_of(timer: Timer) -> PartitionKey {
    PartitionRef::of_group(TIMERS_TOPIC, LogGroup(timer.group)).key
}

impl Shard {
    async fn timers(&self) -> Result<&RefCell<BTreeSet<Timer>>> {
        self.schedule.timers.get_or_try_init(|| Box::pin(self.load_timers())).await
    }

    async fn load_timers(&self) -> Result<RefCell<BTreeSet<Timer>>> {
        let mut timers = BTreeSet::new();
        let groups = (0..=u8::MAX).map(LogGroup);
        for group in
            groups.filter(|group| group.shard(self.shared.settings.shard_count) == self.index)
        {
            let (log, mut by_key) = (PartitionRef::of_group(TIMERS_TOPIC, group), BTreeMap::new());
            self.replay(log, |record| {
                let key = record.key.map(<[u8]>::to_vec);
                match record.value {
                    Some(_) => by_key.insert(key, Timer::of(group, record.offset, &record)),
                    None => by_key.remove(&key),
                };
                Ok(())
            })
            .await?;
            timers.extend(by_key.into_values());
        }
        Ok(timers.into())
    }

    /// Makes room for the timers of a bundle, which must be proposed before anything else is.
    pub(super) async fn expect_timers(&self, bundle: &Bundle) -> Result<Expected> {
        let mut batches =
            bundle.batches.iter().filter(|(at, _)| at.key.topic == TIMERS_TOPIC).peekable();
        let Some((log, _)) = batches.peek() else { return Ok(Expected::default()) };
        let waiting_count = self.timers().await?.borrow().len();
        let (mut timers, count) = (Vec::new(), self.schedule.expected_count.clone());
        for (offset, (_, batch)) in (self.log.next_offset(log.key)..).zip(batches) {
            timers.extend(
                batch.body()?.records().flatten().map(|it| Timer::of(bundle.group, offset, &it)),
            );
        }
        if self.log.is_full() {
            return Err(BrokerError::StorageFull);
        }
        if waiting_count + count.get() + timers.len() > self.shared.settings.timers_max {
            return Err(BrokerError::NoRoom(
                "there is no memory for more scheduled records: wait until some are due, or raise --memory",
            ));
        }
        count.update(|count| count + timers.len());
        Ok(Expected { timers, count: Some(count) })
    }

    /// Their bundle has become durable.
    pub(super) fn start_timers(&self, expected: Expected) {
        if let Some(timers) = self.schedule.timers.get().filter(|_| !expected.timers.is_empty()) {
            timers.borrow_mut().extend(&expected.timers);
            self.schedule.changed.notify_one();
        }
    }

    /// Delivers records as they become due.
    pub(super) async fn run_schedule(self: Rc<Self>) {
        let mut deleted_count = 0;
        while self.check_writable().is_ok() {
            let timers = match self.timers().await {
                Ok(timers) => timers,
                Err(error) => {
                    tracing::error!("cannot load the scheduled records: {error}");
                    runtime::sleep(DAMAGE_PAUSE).await;
                    continue;
                }
            };
            let catalog = self.shared.catalog.load_full();
            if std::mem::replace(&mut deleted_count, catalog.deleted_count()) != deleted_count {
                // Delivering these only deletes them, which frees their memory and space.
                let mut timers = timers.borrow_mut();
                let orphans =
                    Vec::from_iter(timers.extract_if(.., |timer| catalog.is_deleted(timer.topic)));
                timers.extend(orphans.into_iter().map(|timer| Timer { due_ms: 0, ..timer }));
            }
            drop(catalog);
            let next_ms = timers
                .borrow()
                .first()
                .map(|next| next.due_ms.saturating_sub(runtime::unix_time_ms()));
            match next_ms {
                None => self.schedule.changed.notified().await,
                Some(wait_ms @ 1..) => {
                    let wait = Duration::from_millis(wait_ms as u64).min(SLEEP_MAX);
                    runtime::timeout_at(runtime::now() + wait, self.schedule.changed.notified())
                        .await;
                }
                Some(_) if self.deliver_some(timers).await.is_ok() => runtime::yield_now().await,
                Some(_) => runtime::sleep(SLEEP_MAX).await,
            }
        }
    }

    async fn deliver_some(&self, timers: &RefCell<BTreeSet<Timer>>) -> Result<()> {
        let now_ms = runtime::unix_time_ms();
        let due = Vec::from_iter(timers.borrow().iter().copied().take(STEP_TIMERS_MAX));
        let (mut loads, mut size_bytes) = (Vec::new(), 0);
        for timer in due.into_iter().take_while(|timer| timer.due_ms <= now_ms) {
            let plan = self.log.plan(log_of(timer), timer.offset, 0, true).await;
            size_bytes += plan.as_ref().map_or(0, |plan| plan.size_bytes());
            loads.push(async move { (timer, async { self.log.load(plan?).await }.await) });
            if size_bytes >= STEP_BYTES_MAX {
                break;
            }
        }

        let (mut totals, mut outcome) = (Totals::default(), Ok(()));
        for (timer, stored) in join_all(loads).await {
            match stored.map_err(Into::into).and_then(|stored| self.delivery(timer, stored)) {
                Ok(bundle) => match self.propose_bundle(&bundle) {
                    Ok(added) => totals = totals + added,
                    Err(error) => {
                        outcome = Err(error);
                        break;
                    }
                },
                Err(error) => {
                    tracing::error!("cannot deliver a scheduled record yet: {error}");
                    let due_ms = now_ms + DAMAGE_PAUSE.as_millis() as i64;
                    timers.borrow_mut().insert(Timer { due_ms, ..timer });
                }
            }
            timers.borrow_mut().remove(&timer);
        }
        self.log.durable(self.log.proposed()).await?;
        self.totals.update(|sum| sum + totals);
        outcome
    }

    /// What delivers the timer whose batch is at the front of `stored`, and deletes it.
    fn delivery(&self, timer: Timer, stored: Vec<Bytes>) -> Result<Bundle> {
        let unreadable = || StorageError::Damaged {
            file: "a scheduled record".to_owned(),
            what: format!(
                "it cannot be understood, at offset {} of {}",
                timer.offset,
                log_of(timer)
            ),
        };
        let batch = Batch::split(&mut stored.into_iter().next().unwrap_or_default())?;
        let body = batch.ok_or_else(unreadable)?.body()?;
        let record = body.records().flatten().find(|record| record.offset == timer.offset);
        let (key, value) =
            record.and_then(|record| record.key.zip(record.value)).ok_or_else(unreadable)?;
        let mut place = key.get(..8).ok_or_else(unreadable)?;
        let (topic_id, number) = (place.get_u32(), place.get_i32());

        let mut bundle = Bundle::new(LogGroup(timer.group));
        if let Some(topic) = self.shared.catalog.load().topic_by_id(topic_id) {
            // It has been acknowledged, so it is stored even if the topic has since become stricter.
            let batch = Batch::validate(body.share(value))?;
            bundle
                .batches
                .push((topic.partition(number)?, topic.accept(batch.clone()).unwrap_or(batch)));
        }
        bundle.note(TIMERS_TOPIC, lone_record(runtime::unix_time_ms(), key, None));
        Ok(bundle)
    }
}
