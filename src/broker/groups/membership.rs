//! One group's members and their partitions. This does no I/O, and is given the time.
//!
//! Each member has a *target*, which the assignor decides whenever something changes, and what it
//! *holds*, which is what its last join told it. A join gives a member the part of its target that
//! nobody else holds, and takes away the rest of what it held. So no partition is ever held twice,
//! and one moves only after its old reader has joined again, left or expired.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::GroupError;
use super::assignor::{self, Pool};
use crate::storage::PartitionKey;

const MEMBERS_MAX: usize = 1024;
/// How long a member that sends heartbeats may keep partitions that are wanted elsewhere.
const REJOIN_PATIENCE: Duration = Duration::from_secs(300);

/// The id and partition count of each subscribed topic that exists.
type Topics = BTreeMap<Arc<str>, (u32, u32)>;

/// Looks up a topic's id and partition count.
pub(super) trait Lookup: Fn(&str) -> Option<(u32, u32)> {}
impl<F: Fn(&str) -> Option<(u32, u32)>> Lookup for F {}

/// What a group is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    /// It has no members.
    Empty,
    /// Some member has yet to join again.
    Rebalancing,
    /// All members of a classic group have joined, and its leader has yet to divide the work.
    Assigning,
    /// Every member has its partitions.
    Stable,
}

/// What a member asks for when it joins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Subscription {
    pub(super) topics: BTreeSet<Arc<str>>,
    pub(super) session_timeout: Duration,
    /// It speaks in partition numbers, so it must get the same ones of all its topics.
    pub(super) by_number: bool,
}

#[derive(Debug)]
pub(super) struct Member {
    pub(super) subscription: Subscription,
    /// The generation in which it last joined.
    pub(super) generation: i32,
    /// Sorted.
    pub(super) held: Vec<PartitionKey>,
    /// Sorted.
    target: Vec<PartitionKey>,
    silent_at: Duration,
    /// Set while it holds partitions outside its target.
    overdue_at: Option<Duration>,
}

impl Member {
    /// A member as it was stored.
    pub(super) fn new(
        subscription: Subscription,
        generation: i32,
        held: Vec<PartitionKey>,
        now: Duration,
    ) -> Self {
        let silent_at = now + subscription.session_timeout;
        Self { subscription, generation, target: held.clone(), held, silent_at, overdue_at: None }
    }

    fn expires_at(&self) -> Duration {
        self.overdue_at.map_or(self.silent_at, |overdue_at| overdue_at.min(self.silent_at))
    }

    pub(super) fn holds(&self, partition: PartitionKey) -> bool {
        self.held.binary_search(&partition).is_ok()
    }
}

#[derive(Debug, Default)]
pub(super) struct Membership {
    pub(super) generation: i32,
    members: BTreeMap<Arc<str>, Member>,
    topics: Topics,
    /// What all members hold together.
    held: BTreeSet<PartitionKey>,
    /// The members that have joined or gone since this was last taken, to be stored.
    pub(super) changed: BTreeSet<Arc<str>>,
}

impl Membership {
    /// A group as it was stored.
    pub(super) fn restore(
        generation: i32,
        members: BTreeMap<Arc<str>, Member>,
        lookup: impl Lookup,
        now: Duration,
    ) -> Self {
        let held = members.values().flat_map(|member| member.held.iter().copied()).collect();
        let mut group = Self { generation, members, held, ..Self::default() };
        group.retarget(lookup, now);
        // Unless somebody has to give up partitions, the members need not notice the restart.
        if group.members.values().all(|member| member.overdue_at.is_none()) {
            group.generation = generation;
        }
        group
    }

    pub(super) fn members(&self) -> &BTreeMap<Arc<str>, Member> {
        &self.members
    }

    pub(super) fn is_held(&self, partition: PartitionKey) -> bool {
        self.held.contains(&partition)
    }

    pub(super) fn state(&self) -> GroupState {
        let is_settled =
            |member: &Member| member.generation == self.generation && member.held == member.target;
        match self.members.is_empty() {
            true => GroupState::Empty,
            false if self.members.values().all(is_settled) => GroupState::Stable,
            false => GroupState::Rebalancing,
        }
    }

    /// Puts out the members that have expired, and notices topics that came, went or grew.
    pub(super) fn refresh(&mut self, lookup: impl Lookup, topics_may_differ: bool, now: Duration) {
        let expired = self.members.iter().filter(|(_, member)| member.expires_at() <= now);
        let expired: Vec<_> = expired.map(|(id, _)| id.clone()).collect();
        expired.iter().for_each(|id| self.remove(id));
        if !expired.is_empty()
            || (topics_may_differ && self.subscribed_topics(&lookup) != self.topics)
        {
            self.retarget(lookup, now);
        }
    }

    pub(super) fn join(
        &mut self,
        id: &Arc<str>,
        subscription: Subscription,
        lookup: impl Lookup,
        now: Duration,
    ) -> Result<&Member, GroupError> {
        let others =
            || self.members.iter().filter(|(other, _)| *other != id).map(|(_, m)| &m.subscription);
        let by_number = subscription.by_number || others().any(|other| other.by_number);
        if by_number && others().any(|other| other.topics != subscription.topics) {
            return Err(GroupError::MixedSubscriptions);
        }
        if others().count() >= MEMBERS_MAX {
            return Err(GroupError::InvalidRequest("a group can have at most 1,024 members"));
        }

        if self.members.get(id).is_none_or(|member| member.subscription != subscription) {
            let new = || Member::new(subscription.clone(), 0, Vec::new(), now);
            self.members
                .entry(id.clone())
                .or_insert_with(new)
                .subscription
                .clone_from(&subscription);
            self.retarget(lookup, now);
        }
        self.changed.insert(id.clone());
        let member = self.members.get_mut(id).expect("it was there, or has just been added");
        for partition in &member.held {
            self.held.remove(partition);
        }
        member.held = available(member, &self.held);
        self.held.extend(&member.held);
        member.generation = self.generation;
        member.silent_at = now + subscription.session_timeout;
        member.overdue_at = None;
        Ok(member)
    }

    pub(super) fn heartbeat(&mut self, id: &str, now: Duration) -> Result<(), GroupError> {
        let member = self.members.get_mut(id).ok_or(GroupError::UnknownMember)?;
        member.silent_at = now + member.subscription.session_timeout;
        let is_waiting = member.held.len() < member.target.len();
        if member.generation != self.generation
            || (is_waiting && !available(member, &self.held).iter().all(|key| member.holds(*key)))
        {
            return Err(GroupError::Rejoin);
        }
        Ok(())
    }

    pub(super) fn leave(
        &mut self,
        id: &str,
        lookup: impl Lookup,
        now: Duration,
    ) -> Result<(), GroupError> {
        self.members.get(id).ok_or(GroupError::UnknownMember)?;
        self.remove(id);
        self.retarget(lookup, now);
        Ok(())
    }

    fn remove(&mut self, id: &str) {
        if let Some((id, member)) = self.members.remove_entry(id) {
            for partition in &member.held {
                self.held.remove(partition);
            }
            self.changed.insert(id);
        }
    }

    fn subscribed_topics(&self, lookup: &impl Lookup) -> Topics {
        let names = self.members.values().flat_map(|member| &member.subscription.topics);
        let names: BTreeSet<_> = names.collect();
        names.into_iter().filter_map(|name| Some((name.clone(), lookup(name)?))).collect()
    }

    /// Starts a generation, with new targets.
    fn retarget(&mut self, lookup: impl Lookup, now: Duration) {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.topics = self.subscribed_topics(&lookup);
        let by_number = self.members.values().any(|member| member.subscription.by_number);
        // Topics that must be divided alike share a pool.
        let pool_of = |index: usize| if by_number { 0 } else { index };

        let mut pools: Vec<Pool> = Vec::new();
        let mut pool_by_topic = BTreeMap::new();
        for (index, (name, &(id, count))) in self.topics.iter().enumerate() {
            if pools.len() == pool_of(index) {
                let members = self.members.values().enumerate();
                let subscribers =
                    members.filter(|(_, member)| member.subscription.topics.contains(name));
                pools.push(Pool {
                    subscribers: subscribers.map(|(index, _)| index).collect(),
                    owners: Vec::new(),
                });
            }
            let owners = &mut pools[pool_of(index)].owners;
            owners.resize(owners.len().max(count as usize), None);
            pool_by_topic.insert(id, (pool_of(index), count));
        }
        for (index, member) in self.members.values_mut().enumerate() {
            for PartitionKey { topic, partition } in member.target.drain(..) {
                if let Some(&(pool, _)) =
                    pool_by_topic.get(&topic).filter(|(_, count)| partition < *count)
                {
                    pools[pool].owners[partition as usize] = Some(index);
                }
            }
        }

        assignor::assign(&mut pools, self.members.len());
        let mut members: Vec<_> = self.members.values_mut().collect();
        for (topic, (pool, count)) in pool_by_topic {
            for (partition, owner) in (0..count).zip(&pools[pool].owners) {
                owner.iter().for_each(|&index| {
                    members[index].target.push(PartitionKey { topic, partition })
                });
            }
        }
        for member in members {
            let has_surplus =
                member.held.iter().any(|held| member.target.binary_search(held).is_err());
            member.overdue_at =
                has_surplus.then(|| member.overdue_at.unwrap_or(now + REJOIN_PATIENCE));
        }
    }

    /// Roughly the memory that this takes.
    pub(super) fn size_bytes(&self) -> usize {
        let member_bytes = |member: &Member| {
            let topic_bytes: usize =
                member.subscription.topics.iter().map(|name| 64 + name.len()).sum();
            512 + topic_bytes + 8 * member.target.len() + 24 * member.held.len()
        };
        self.members.values().map(member_bytes).sum()
    }
}

/// The part of a member's target that nobody else has `taken`.
fn available(member: &Member, taken: &BTreeSet<PartitionKey>) -> Vec<PartitionKey> {
    let (mut free, blocked): (Vec<PartitionKey>, Vec<_>) = member
        .target
        .iter()
        .partition(|&&partition| !taken.contains(&partition) || member.holds(partition));
    if member.subscription.by_number {
        let blocked: BTreeSet<_> = blocked.iter().map(|key| key.partition).collect();
        free.retain(|key| !blocked.contains(&key.partition));
    }
    free
}
