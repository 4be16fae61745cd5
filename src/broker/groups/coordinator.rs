//! The groups of one shard: loading them, and storing whatever a request changes.
//!
//! A change takes effect in memory as it is proposed, so the next request builds on it. No answer
//! about a group leaves before the group's last change is durable.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OnceCell, oneshot};

use super::group::{Group, Room, Visit};
use super::records::{self, Changes};
use super::{GroupError, NAME_BYTES_MAX};
use crate::broker::error::Result;
use crate::broker::shard::Shard;
use crate::broker::{Broker, BrokerError, PartitionRef};
use crate::runtime::{self, Reservation};
use crate::storage::{LogGroup, Sequence, StorageError};

const GROUPS_TOPIC: u32 = 1;
const LOG_COUNT: u32 = 64;
/// The id and partition count of the topic that holds the groups.
pub(in crate::broker) const GROUP_LOGS: (u32, u32) = (GROUPS_TOPIC, LOG_COUNT);
/// Any request finds out that a member has expired. This is for groups that get none.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const GROUPS_PER_YIELD: usize = 256;

type Later<T> = oneshot::Receiver<Result<T, GroupError>>;
type Groups = RefCell<BTreeMap<Arc<str>, Box<Entry>>>;

pub(in crate::broker) struct Coordinator {
    /// By partition of the groups' topic. Only those on this shard are ever loaded.
    logs: [OnceCell<Groups>; LOG_COUNT as usize],
    used_bytes: Cell<usize>,
}

impl Default for Coordinator {
    fn default() -> Self {
        Self { logs: std::array::from_fn(|_| OnceCell::new()), used_bytes: Cell::new(0) }
    }
}

struct Entry {
    group: Group,
    last_change: Option<Sequence>,
    /// When a task will visit the group for its waiting requests. Dropping this ends the task.
    alarm: Option<(Duration, oneshot::Sender<()>)>,
}

impl Entry {
    fn new(group: Group) -> Box<Self> {
        Box::new(Self { group, last_change: None, alarm: None })
    }
}

const fn log(partition: u32) -> PartitionRef {
    PartitionRef::new(GROUPS_TOPIC, LogGroup(0), partition)
}

fn log_of(group: &str) -> PartitionRef {
    log(crc32c::crc32c(group.as_bytes()) % LOG_COUNT)
}

impl Broker {
    /// Runs `action` on a group's coordinator, and answers once what it saw and did is durable.
    pub(super) async fn visit_group<T: Send + 'static>(
        &self,
        id: &str,
        action: impl FnOnce(&mut Visit<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.on_coordinator(id, async move |shard, id| shard.visit_durably(&id, action).await).await
    }

    /// Like [`Self::visit_group`], for an action whose answer can come from a later visit. The
    /// request's `reservation` ends before that wait, since the requests waited for may need it.
    pub(super) async fn wait_in_group<T: Send + 'static>(
        &self,
        id: &str,
        reservation: Option<Reservation>,
        action: impl FnOnce(&mut Visit<'_>) -> Result<Later<T>> + Send + 'static,
    ) -> Result<T> {
        self.on_coordinator(id, async move |shard, id| {
            let answer = shard.visit_durably(&id, action).await?;
            drop(reservation);
            let answer = answer.await;
            shard.visit_durably(&id, |_| Ok(())).await?;
            Ok(answer.map_err(|_| BrokerError::ShuttingDown)??)
        })
        .await
    }

    async fn on_coordinator<T: Send + 'static, F: Future<Output = Result<T>> + 'static>(
        &self,
        id: &str,
        job: impl FnOnce(Rc<Shard>, Arc<str>) -> F + Send + 'static,
    ) -> Result<T> {
        if id.len() > NAME_BYTES_MAX {
            return Err(GroupError::IdTooLong.into());
        }
        let id: Arc<str> = id.into();
        self.ask(self.shard_of(log_of(&id)), move |shard| job(shard, id)).await?
    }
}

impl Shard {
    async fn visit_durably<T>(
        self: &Rc<Self>,
        id: &Arc<str>,
        action: impl FnOnce(&mut Visit<'_>) -> Result<T>,
    ) -> Result<T> {
        let (outcome, last_change) = self.visit(self.groups_in(log_of(id)).await?, id, action)?;
        if let Some(sequence) = last_change {
            self.log.durable(sequence).await?;
        }
        outcome
    }

    async fn groups_in(&self, log: PartitionRef) -> Result<&Groups> {
        self.coordinator.logs[log.key.partition as usize]
            .get_or_try_init(|| Box::pin(self.load_groups(log)))
            .await
    }

    async fn load_groups(&self, log: PartitionRef) -> Result<Groups> {
        let mut stored = BTreeMap::new();
        self.replay(log, |record| {
            let applied = records::apply(
                &mut stored,
                record.key.unwrap_or_default(),
                record.value,
                runtime::now(),
            );
            let what =
                || format!("it cannot be understood, at offset {} of {}", record.offset, log.key);
            Ok(applied.ok_or_else(|| StorageError::Damaged {
                file: "a group record".to_owned(),
                what: what(),
            })?)
        })
        .await?;

        let catalog = self.shared.catalog.load();
        let restore = |(id, stored): (Arc<str>, _)| {
            let group = Group::restore(&id, stored, &catalog, runtime::now());
            self.coordinator.used_bytes.update(|bytes| bytes + group.size_bytes);
            (id, Entry::new(group))
        };
        Ok(RefCell::new(stored.into_iter().map(restore).collect()))
    }

    /// Brings a group up to date, runs `action`, and proposes the records of all that changed.
    /// Returns the commit that the answer must wait for.
    fn visit<T>(
        self: &Rc<Self>,
        groups: &Groups,
        id: &Arc<str>,
        action: impl FnOnce(&mut Visit<'_>) -> T,
    ) -> Result<(T, Option<Sequence>)> {
        self.check_writable()?;
        let (catalog, now, now_ms) =
            (self.shared.catalog.load(), runtime::now(), runtime::unix_time_ms());
        let mut groups = groups.borrow_mut();
        let entry = groups.entry(id.clone()).or_insert_with(|| {
            // Each generation has added a record, so this is past all those of an earlier group of
            // the same id, whose members could otherwise pass for the new ones.
            Entry::new(Group::new(self.log.next_offset(log_of(id).key) as i32 & i32::MAX))
        });
        let (mut changes, old_bytes) = (Changes::new(id.clone(), now_ms), entry.group.size_bytes);
        let outcome = entry.group.visit(&mut changes, &catalog, self.room(), now, action);
        self.coordinator.used_bytes.update(|bytes| bytes - old_bytes + entry.group.size_bytes);
        self.set_alarm(id, entry);

        for batch in &changes.finish() {
            self.propose(log_of(id), batch, now_ms)?;
            entry.last_change = Some(self.log.proposed());
        }
        if entry.group.is_in_use() {
            return Ok((outcome, entry.last_change));
        }
        groups.remove(id);
        // Nothing remembers when it was deleted, so wait for everything.
        Ok((outcome, Some(self.log.proposed())))
    }

    fn room(&self) -> Room {
        let bytes_max = self.shared.settings.group_bytes_max;
        let free_bytes = bytes_max.saturating_sub(self.coordinator.used_bytes.get());
        Room { free_bytes, kept_bytes: bytes_max / 16 }
    }

    /// Makes sure that a group with waiting requests is visited in time. Too early does no harm.
    fn set_alarm(self: &Rc<Self>, id: &Arc<str>, entry: &mut Entry) {
        let Some(due) = entry.group.classic.as_ref().and_then(|classic| classic.alarm()) else {
            entry.alarm = None;
            return;
        };
        if entry.alarm.as_ref().is_some_and(|(at, task)| *at <= due && !task.is_closed()) {
            return;
        }
        let (task, cancelled) = oneshot::channel();
        entry.alarm = Some((due, task));
        let (shard, id) = (self.clone(), id.clone());
        runtime::spawn(async move {
            if runtime::timeout_at(due, cancelled).await.is_none()
                && let Ok(groups) = shard.groups_in(log_of(&id)).await
                && shard.visit(groups, &id, |_| ()).is_err()
                && let Some(entry) = groups.borrow_mut().get_mut(&id)
            {
                entry.group.classic.iter_mut().for_each(|classic| classic.abandon(runtime::now()));
            }
        });
    }

    /// Visits each of this shard's groups, and returns once what they showed is durable.
    pub(super) async fn visit_all_groups(
        self: &Rc<Self>,
        mut action: impl FnMut(&Arc<str>, &mut Visit<'_>),
    ) -> Result<()> {
        let shard_count = self.shared.settings.shard_count;
        for log in (0..LOG_COUNT).map(log).filter(|log| log.group.shard(shard_count) == self.index)
        {
            let groups = self.groups_in(log).await?;
            let ids: Vec<_> = groups.borrow().keys().cloned().collect();
            for ids in ids.chunks(GROUPS_PER_YIELD) {
                for id in ids {
                    self.visit(groups, id, |visit| action(id, visit))?;
                }
                runtime::yield_now().await;
            }
        }
        Ok(self.log.durable(self.log.proposed()).await?)
    }

    /// Loads the shard's groups, and from then on clears out what has expired.
    pub(in crate::broker) async fn sweep_groups(self: Rc<Self>) {
        while self.check_writable().is_ok() {
            if let Err(error) = self.visit_all_groups(|_, _| {}).await
                && self.check_writable().is_ok()
            {
                tracing::error!("cannot load some consumer groups: {error}");
            }
            // Kafka's protocol has no way to tell a client why.
            if self.room().is_full() {
                tracing::warn!("{}", GroupError::Full);
            }
            runtime::sleep(SWEEP_INTERVAL).await;
        }
    }
}
