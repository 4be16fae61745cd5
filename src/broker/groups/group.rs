//! One group on its coordinator: members of either protocol, offsets, and what must be stored.

use std::collections::BTreeMap;
use std::time::Duration;

use super::classic::{Classic, Summary};
use super::membership::{Lookup, Membership};
use super::offsets::Offsets;
use super::records::{Changes, StoredGroup};
use super::{Commit, GroupError, GroupState};
use crate::broker::Catalog;
use crate::storage::PartitionKey;

/// Each offset's record repeats the group's id, and all of a change is built at once.
const CHANGE_BYTES_MAX: usize = 16 << 20;

/// What is left of the memory for a shard's groups.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub(super) free_bytes: usize,
    /// The last of it is kept for what exists already, so that this can go on.
    pub(super) kept_bytes: usize,
}

impl Room {
    pub(super) fn is_full(self) -> bool {
        self.free_bytes <= self.kept_bytes
    }

    /// Whether something can grow to `new_bytes`. It is new if it has no old size.
    pub(super) fn check(
        self,
        old_bytes: Option<usize>,
        new_bytes: usize,
    ) -> Result<(), GroupError> {
        let fits = (old_bytes.is_some() || !self.is_full())
            && new_bytes <= old_bytes.unwrap_or(0) + self.free_bytes;
        fits.then_some(()).ok_or(GroupError::Full)
    }
}

/// At most one of `membership` and `classic` has members.
#[derive(Default)]
pub(super) struct Group {
    membership: Membership,
    pub(super) classic: Option<Box<Classic>>,
    offsets: Offsets,
    stored_generation: Option<i32>,
    stored_summary: Option<Summary>,
    /// The version of the catalog that the group was last compared with.
    catalog_version: u64,
    pub(super) size_bytes: usize,
}

impl Group {
    pub(super) fn new(native_generation: i32) -> Self {
        let mut group = Self::default();
        group.membership.generation = native_generation;
        group
    }

    pub(super) fn restore(id: &str, stored: StoredGroup, catalog: &Catalog, now: Duration) -> Self {
        let StoredGroup { generation, members, summary, classic_members, offsets } = stored;
        let classic = (summary.is_some() || !classic_members.is_empty()).then(|| {
            let summary = summary.clone().unwrap_or_default();
            Box::new(Classic::restore(summary, classic_members.into_values(), now))
        });
        let mut group = Self {
            membership: Membership::restore(generation.unwrap_or(0), members, lookup(catalog), now),
            classic,
            offsets,
            stored_generation: generation,
            stored_summary: summary,
            ..Self::default()
        };
        group.size_bytes = group.measure(id);
        group
    }

    fn exists(&self) -> bool {
        !self.membership.members().is_empty()
            || !self.offsets.commits().is_empty()
            || self.classic.as_ref().is_some_and(|classic| !classic.members().is_empty())
    }

    /// Unless it is, it can be forgotten.
    pub(super) fn is_in_use(&self) -> bool {
        self.exists() || self.classic.as_ref().is_some_and(|classic| classic.is_in_use())
    }

    fn classic_bytes(&self) -> usize {
        self.classic.as_ref().map_or(0, |classic| classic.size_bytes())
    }

    fn measure(&self, id: &str) -> usize {
        if !self.is_in_use() {
            return 0;
        }
        let members_bytes = self.membership.size_bytes() + self.classic_bytes();
        1024 + id.len() + members_bytes + self.offsets.size_bytes()
    }

    /// Brings the group up to date, runs `action`, and adds all that changed to `changes`.
    pub(super) fn visit<T>(
        &mut self,
        changes: &mut Changes,
        catalog: &Catalog,
        room: Room,
        now: Duration,
        action: impl FnOnce(&mut Visit<'_>) -> T,
    ) -> T {
        let classic_bytes = self.classic_bytes();
        let catalog_differs =
            std::mem::replace(&mut self.catalog_version, catalog.version) != catalog.version;
        self.membership.refresh(lookup(catalog), catalog_differs, now);
        self.classic.iter_mut().for_each(|classic| classic.advance(now));
        let Self { membership, classic, offsets, size_bytes, .. } = self;
        let size_bytes = *size_bytes;
        let mut visit =
            Visit { membership, classic, offsets, changes, catalog, now, room, size_bytes };
        if catalog_differs {
            visit.delete_offsets(|key| catalog.is_deleted(key.topic));
        }
        let outcome = action(&mut visit);

        // Members of one protocol go before those of the other come, should only a part be stored.
        if self.membership.members().is_empty() {
            self.record_native(changes);
            self.record_classic(changes);
        } else {
            self.record_classic(changes);
            self.record_native(changes);
        }
        if !changes.is_empty() || self.classic_bytes() != classic_bytes {
            self.size_bytes = self.measure(changes.group());
        }
        outcome
    }

    fn record_native(&mut self, changes: &mut Changes) {
        // Whoever lets go of partitions comes before whoever takes them, should only a part be stored.
        let changed = std::mem::take(&mut self.membership.changed);
        let mut changed: Vec<_> =
            changed.iter().map(|id| (id, self.membership.members().get(id))).collect();
        changed.sort_by_key(|(_, member)| member.is_some());
        changed.into_iter().for_each(|(id, member)| changes.member(id, member));
        let generation = self.exists().then_some(self.membership.generation);
        if std::mem::replace(&mut self.stored_generation, generation) != generation {
            changes.generation(generation);
        }
    }

    fn record_classic(&mut self, changes: &mut Changes) {
        let is_kept = self.exists() && self.membership.members().is_empty();
        let Some(classic) = &mut self.classic else { return };
        let summary = Some(classic.summary()).filter(|it| is_kept && !it.protocol_type.is_empty());
        let differs = self.stored_summary.as_ref() != summary;
        if differs {
            self.stored_summary = summary.cloned();
        }
        // However little of this is stored, a group that says it is stable has all its assignments.
        let summary = self.stored_summary.as_ref();
        let is_stable = summary.is_some_and(|summary| summary.is_stable);
        if differs && !is_stable {
            changes.summary(summary);
        }
        classic.take_changed().for_each(|(seat, member)| changes.classic_member(&seat, member));
        if differs && is_stable {
            changes.summary(summary);
        }
        if summary.is_none() && !classic.is_in_use() {
            self.classic = None;
        }
    }
}

/// One request's access to a group, which is empty if it does not exist.
pub(super) struct Visit<'a> {
    pub(super) membership: &'a mut Membership,
    classic: &'a mut Option<Box<Classic>>,
    offsets: &'a mut Offsets,
    changes: &'a mut Changes,
    pub(super) catalog: &'a Catalog,
    pub(super) now: Duration,
    pub(super) room: Room,
    /// Roughly the memory that the group took before this visit.
    pub(super) size_bytes: usize,
}

impl Visit<'_> {
    /// `None` if the group has native members, or has had none of the other kind since.
    pub(super) fn classic(&self) -> Option<&Classic> {
        self.classic.as_deref().filter(|_| self.membership.members().is_empty())
    }

    pub(super) fn classic_mut(&mut self) -> &mut Classic {
        self.classic.get_or_insert_default()
    }

    pub(super) fn check_no_classic_members(&self) -> Result<(), GroupError> {
        let has_none = self.classic().is_none_or(|classic| classic.members().is_empty());
        has_none.then_some(()).ok_or(GroupError::OtherProtocol("Kafka's"))
    }

    pub(super) fn member_count(&self) -> usize {
        self.classic().map_or(self.membership.members().len(), |classic| classic.members().len())
    }

    pub(super) fn state(&self) -> GroupState {
        self.classic().map_or_else(|| self.membership.state(), Classic::state)
    }

    pub(super) fn offsets(&self) -> &BTreeMap<PartitionKey, Commit> {
        self.offsets.commits()
    }

    /// The next offset to read, if the group has one.
    pub(super) fn offset(&self, key: PartitionKey) -> Option<i64> {
        self.offsets().get(&key).map(|commit| commit.offset).filter(|&offset| offset >= 0)
    }

    /// Fails unless there is room for a plain offset in each of the partitions.
    pub(super) fn check_room_for(
        &self,
        keys: impl Iterator<Item = PartitionKey>,
    ) -> Result<(), GroupError> {
        match keys.filter(|key| !self.offsets().contains_key(key)).count() {
            0 => Ok(()),
            count => self.room.check(None, count * Commit::from(0).size_bytes()),
        }
    }

    pub(super) fn commit(&mut self, key: PartitionKey, commit: Commit) -> Result<(), GroupError> {
        let old = self.offsets().get(&key);
        if old == Some(&commit) {
            return Ok(());
        }
        let id_bytes = self.changes.group().len() * self.offsets().len();
        if self.changes.size_bytes() > CHANGE_BYTES_MAX
            || (old.is_none() && id_bytes > CHANGE_BYTES_MAX)
        {
            return Err(GroupError::InvalidRequest(
                "a commit, and a group's id times its number of offsets, may each take at most 16 MiB",
            ));
        }
        let (old_bytes, new_bytes) = (old.map(Commit::size_bytes), commit.size_bytes());
        self.room.check(old_bytes, new_bytes)?;
        // A request that began with room is not cut short at the part that is kept.
        let growth_bytes = new_bytes.saturating_sub(old_bytes.unwrap_or(0));
        self.room.free_bytes -= growth_bytes;
        self.room.kept_bytes = self.room.kept_bytes.saturating_sub(growth_bytes);
        self.changes.offset(key, Some(&commit));
        self.offsets.set(key, Some(commit));
        Ok(())
    }

    pub(super) fn delete_offsets(&mut self, matches: impl Fn(PartitionKey) -> bool) {
        for key in Vec::from_iter(self.offsets().keys().copied().filter(|&key| matches(key))) {
            self.changes.offset(key, None);
            self.offsets.set(key, None);
        }
    }
}

pub(super) fn lookup(catalog: &Catalog) -> impl Lookup {
    |name: &str| catalog.topic(name).ok().map(|topic| (topic.id, topic.partition_count))
}
