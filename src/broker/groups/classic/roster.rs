//! A classic group's members, indexed so that no request has to look at them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{ClassicJoined, ClassicSynced, GroupError, Profile, Reply};

pub(super) const PENDING_BYTES: usize = 512;

/// A request that is answered when others have done their part.
#[derive(Debug)]
pub(super) enum Waiter {
    Join(Reply<ClassicJoined>),
    Sync(Reply<ClassicSynced>),
}

impl Waiter {
    pub(super) fn refuse(self, error: GroupError) {
        match self {
            Self::Join(reply) => drop(reply.send(Err(error))),
            Self::Sync(reply) => drop(reply.send(Err(error))),
        }
    }
}

/// What a member is stored under. A static one's successor replaces it in a single record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::broker::groups) enum Seat {
    Dynamic(Arc<str>),
    Static(Arc<str>),
}

#[derive(Debug)]
pub(in crate::broker::groups) struct Member {
    pub(in crate::broker::groups) id: Arc<str>,
    pub(in crate::broker::groups) profile: Profile,
    /// From the latest generation that was stable.
    pub(in crate::broker::groups) assignment: Bytes,
    pub(super) waiter: Option<Waiter>,
    /// It has joined this generation, and not yet asked for its assignment.
    pub(super) owes_sync: bool,
    /// Does not count while it waits.
    expires_at: Duration,
}

impl Member {
    pub(in crate::broker::groups) fn new(
        id: Arc<str>,
        profile: Profile,
        assignment: Bytes,
    ) -> Self {
        Self { id, profile, assignment, waiter: None, owes_sync: false, expires_at: Duration::ZERO }
    }

    pub(super) fn seat(&self) -> Seat {
        self.profile.instance.clone().map_or_else(|| Seat::Dynamic(self.id.clone()), Seat::Static)
    }
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    members: BTreeMap<Arc<str>, Member>,
    /// The id of each static member.
    instances: BTreeMap<Arc<str>, Arc<str>>,
    /// Ids that were handed out and have not come back, with when they expire.
    pending: BTreeMap<Arc<str>, Duration>,
    /// Pending ids, and the members that are not waiting.
    expiries: BTreeSet<(Duration, Arc<str>)>,
    /// How many members know each protocol.
    support: BTreeMap<Arc<str>, usize>,
    size_bytes: usize,
    /// To be stored.
    pub(super) changed: BTreeSet<Seat>,
}

impl Roster {
    pub(super) fn members(&self) -> &BTreeMap<Arc<str>, Member> {
        &self.members
    }

    pub(super) fn ids(&self, matches: impl Fn(&Member) -> bool) -> Vec<Arc<str>> {
        let members = self.members.values().filter(|member| matches(member));
        members.map(|member| member.id.clone()).collect()
    }

    pub(super) fn by_instance(&self, instance: &str) -> Option<&Member> {
        self.members.get(self.instances.get(instance)?)
    }

    pub(super) fn support(&self, protocol: &str) -> usize {
        self.support.get(protocol).copied().unwrap_or(0)
    }

    /// Members and pending ids.
    pub(super) fn head_count(&self) -> usize {
        self.members.len() + self.pending.len()
    }

    pub(super) fn waiting_count(&self) -> usize {
        self.head_count() - self.expiries.len()
    }

    pub(super) fn next_expiry(&self) -> Option<&(Duration, Arc<str>)> {
        self.expiries.first()
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.size_bytes + PENDING_BYTES * self.pending.len()
    }

    pub(super) fn is_pending(&self, id: &str) -> bool {
        self.pending.contains_key(id)
    }

    pub(super) fn add_pending(&mut self, id: Arc<str>, expires_at: Duration) {
        self.pending.insert(id.clone(), expires_at);
        self.expiries.insert((expires_at, id));
    }

    pub(super) fn remove_pending(&mut self, id: &str) -> bool {
        let removed = self.pending.remove_entry(id);
        removed.is_some_and(|(id, expires_at)| self.expiries.remove(&(expires_at, id)))
    }

    /// Neither its id nor its instance may be there, and it must not be waiting.
    pub(super) fn insert(&mut self, member: Member, now: Duration) {
        let id = member.id.clone();
        for name in member.profile.protocol_names() {
            *self.support.entry(name.clone()).or_default() += 1;
        }
        self.instances.extend(member.profile.instance.clone().map(|name| (name, id.clone())));
        self.size_bytes += member.profile.size_bytes() + member.assignment.len();
        self.changed.insert(member.seat());
        self.members.insert(id.clone(), member);
        self.renew(&id, now, |_| ());
    }

    /// A request that it has waiting fails with `error`.
    pub(super) fn remove(&mut self, id: &str, error: GroupError) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.waiter.take().into_iter().for_each(|waiter| waiter.refuse(error.clone()));
        for name in member.profile.protocol_names() {
            match self.support.get_mut(name) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.support.remove(name)),
            }
        }
        if let Some(instance) = &member.profile.instance {
            self.instances.remove(instance);
        }
        self.expiries.remove(&(member.expires_at, member.id.clone()));
        self.size_bytes -= member.profile.size_bytes() + member.assignment.len();
        self.changed.insert(member.seat());
        Some(member)
    }

    /// Starts a member's session anew, after a `change` to what it waits for or owes.
    pub(super) fn renew(&mut self, id: &str, now: Duration, change: impl FnOnce(&mut Member)) {
        let Some(member) = self.members.get_mut(id) else { return };
        self.expiries.remove(&(member.expires_at, member.id.clone()));
        change(member);
        member.expires_at = now + member.profile.session_timeout;
        if member.waiter.is_none() {
            self.expiries.insert((member.expires_at, member.id.clone()));
        }
    }

    /// Has a member wait, in place of any earlier request, which its client has given up on.
    pub(super) fn park(&mut self, id: &str, waiter: Waiter, now: Duration) {
        self.renew(id, now, |member| {
            if let Some(earlier) = member.waiter.replace(waiter) {
                earlier.refuse(GroupError::Rejoin);
            }
        });
    }

    /// Hands `answer` each waiting request. Its member's session starts anew.
    pub(super) fn release_all(&mut self, now: Duration, mut answer: impl FnMut(&Member, Waiter)) {
        for id in self.ids(|member| member.waiter.is_some()) {
            self.renew(&id, now, |member| {
                member.waiter.take().into_iter().for_each(|waiter| answer(member, waiter));
            });
        }
    }

    pub(super) fn expect_syncs(&mut self) {
        self.members.values_mut().for_each(|member| member.owes_sync = true);
    }

    /// Members that are left out get nothing.
    pub(super) fn assign(&mut self, mut assignments: BTreeMap<Arc<str>, Bytes>) {
        for member in self.members.values_mut() {
            let assignment = assignments.remove(&member.id).unwrap_or_default();
            if assignment != member.assignment {
                self.size_bytes = self.size_bytes - member.assignment.len() + assignment.len();
                member.assignment = assignment;
                self.changed.insert(member.seat());
            }
        }
    }

    /// Of the protocols that all members know, the one that most of them like best.
    pub(super) fn vote(&self) -> Option<Arc<str>> {
        let mut votes = BTreeMap::<_, usize>::new();
        for member in self.members.values() {
            let mut names = member.profile.protocol_names();
            *votes
                .entry(names.find(|name| self.support(name) == self.members.len())?)
                .or_default() += 1;
        }
        votes.into_iter().max_by_key(|&(_, count)| count).map(|(name, _)| name.clone())
    }
}
