//! The groups of one shard: loading them, and storing whatever a request changes.
//!
//! A change takes effect in memory as it is proposed, so the next request builds on it. No answer
//! about a group leaves before the group's last change is durable.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;

use super::GroupError;
use super::membership::{Lookup, Membership};
use super::records::{self, Changes, StoredGroup};
use crate::broker::error::Result;
use crate::broker::shard::Shard;
use crate::broker::{Broker, Catalog, PartitionRef};
use crate::runtime;
use crate::storage::{LogGroup, PartitionKey, Sequence, StorageError};

const GROUPS_TOPIC: u32 = 1;
const LOG_COUNT: u32 = 64;
/// The id and partition count of the topic that holds the groups.
pub(in crate::broker) const GROUP_LOGS: (u32, u32) = (GROUPS_TOPIC, LOG_COUNT);
/// Any request finds out that a member has expired. This is for groups that get none.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const GROUPS_PER_YIELD: usize = 256;

type Groups = RefCell<BTreeMap<Arc<str>, Group>>;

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

#[derive(Default)]
struct Group {
    membership: Membership,
    offsets: BTreeMap<PartitionKey, i64>,
    stored_generation: Option<i32>,
    last_change: Option<Sequence>,
    /// The version of the catalog that the group was last compared with.
    catalog_version: u64,
    size_bytes: usize,
}

impl Group {
    fn exists(&self) -> bool {
        !self.membership.members().is_empty() || !self.offsets.is_empty()
    }

    fn measure(&self) -> usize {
        if self.exists() {
            1024 + self.membership.size_bytes() + 32 * self.offsets.len()
        } else {
            0
        }
    }
}

/// One request's access to a group, which is empty if it does not exist.
pub(super) struct Visit<'a> {
    pub(super) membership: &'a mut Membership,
    offsets: &'a mut BTreeMap<PartitionKey, i64>,
    changes: Changes,
    pub(super) catalog: &'a Catalog,
    pub(super) now: Duration,
    /// The shard's groups have used up their memory, so this one must not grow.
    pub(super) is_full: bool,
}

impl Visit<'_> {
    pub(super) fn offsets(&self) -> &BTreeMap<PartitionKey, i64> {
        self.offsets
    }

    pub(super) fn commit(&mut self, key: PartitionKey, offset: i64) -> Result<(), GroupError> {
        if self.is_full && !self.offsets.contains_key(&key) {
            return Err(GroupError::Full);
        }
        if self.offsets.insert(key, offset) != Some(offset) {
            self.changes.offset(key, Some(offset));
        }
        Ok(())
    }

    pub(super) fn delete_offsets(&mut self, matches: impl Fn(PartitionKey) -> bool) {
        for (key, _) in self.offsets.extract_if(.., |key, _| matches(*key)) {
            self.changes.offset(key, None);
        }
    }
}

pub(super) fn lookup(catalog: &Catalog) -> impl Lookup {
    |name: &str| catalog.topic(name).ok().map(|topic| (topic.id, topic.partition_count))
}

pub(super) fn check_id(kind: &'static str, id: &str) -> Result<Arc<str>, GroupError> {
    let is_valid =
        !matches!(id, "" | "." | "..") && id.len() <= 255 && !id.contains(char::is_control);
    is_valid.then(|| id.into()).ok_or(GroupError::InvalidId(kind))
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
        let (id, log) = (check_id("group", id)?, log_of(id));
        let job = async move |shard: Rc<Shard>| {
            let (outcome, last_change) = shard.visit(shard.groups_in(log).await?, &id, action)?;
            if let Some(sequence) = last_change {
                shard.log.durable(sequence).await?;
            }
            outcome
        };
        self.ask(self.shard_of(log), job).await?
    }
}

impl Shard {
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
        let restore = |(id, StoredGroup { generation, members, offsets })| {
            let membership = Membership::restore(
                generation.unwrap_or(0),
                members,
                lookup(&catalog),
                runtime::now(),
            );
            let mut group =
                Group { membership, offsets, stored_generation: generation, ..Group::default() };
            group.size_bytes = group.measure();
            self.coordinator.used_bytes.update(|bytes| bytes + group.size_bytes);
            (id, group)
        };
        Ok(RefCell::new(stored.into_iter().map(restore).collect()))
    }

    /// Brings a group up to date, runs `action`, and proposes the records of all that changed.
    /// Returns the commit that the answer must wait for.
    fn visit<T>(
        &self,
        groups: &Groups,
        id: &Arc<str>,
        action: impl FnOnce(&mut Visit<'_>) -> T,
    ) -> Result<(T, Option<Sequence>)> {
        self.check_writable()?;
        let (catalog, now, now_ms) =
            (self.shared.catalog.load(), runtime::now(), runtime::unix_time_ms());
        let mut groups = groups.borrow_mut();
        let group = groups.entry(id.clone()).or_insert_with(|| {
            // Each generation has added a record, so this is past all those of an earlier group of
            // the same id, whose members could otherwise pass for the new ones.
            let mut group = Group::default();
            group.membership.generation = self.log.next_offset(log_of(id).key) as i32 & i32::MAX;
            group
        });
        let mut visit = Visit {
            membership: &mut group.membership,
            offsets: &mut group.offsets,
            changes: Changes::new(id.clone(), now_ms),
            catalog: &catalog,
            now,
            is_full: self.coordinator.used_bytes.get() >= self.shared.settings.group_bytes_max,
        };
        let catalog_differs =
            std::mem::replace(&mut group.catalog_version, catalog.version) != catalog.version;
        visit.membership.refresh(lookup(&catalog), catalog_differs, now);
        if catalog_differs {
            visit.delete_offsets(|key| catalog.is_deleted(key.topic));
        }
        let outcome = action(&mut visit);

        let mut changes = visit.changes;
        // Whoever lets go of partitions comes before whoever takes them, should only a part be stored.
        let changed = std::mem::take(&mut group.membership.changed);
        let mut changed: Vec<_> =
            changed.iter().map(|id| (id, group.membership.members().get(id))).collect();
        changed.sort_by_key(|(_, member)| member.is_some());
        changed.into_iter().for_each(|(id, member)| changes.member(id, member));
        let generation = group.exists().then_some(group.membership.generation);
        if std::mem::replace(&mut group.stored_generation, generation) != generation {
            changes.generation(generation);
        }

        let batches = changes.finish();
        for batch in &batches {
            self.propose(log_of(id), batch, now_ms)?;
        }
        if !batches.is_empty() {
            let size_bytes = group.measure();
            self.coordinator.used_bytes.update(|bytes| bytes - group.size_bytes + size_bytes);
            (group.size_bytes, group.last_change) = (size_bytes, Some(self.log.proposed()));
        }
        if group.exists() {
            return Ok((outcome, group.last_change));
        }
        groups.remove(id);
        // Nothing remembers when it was deleted, so wait for everything.
        Ok((outcome, Some(self.log.proposed())))
    }

    /// Visits each of this shard's groups, and returns once what they showed is durable.
    pub(super) async fn visit_all_groups(
        &self,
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
            runtime::sleep(SWEEP_INTERVAL).await;
        }
    }
}
