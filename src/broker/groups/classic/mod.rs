//! Kafka's classic group protocol, in which one member divides the work for all. This does no I/O,
//! and is given the time.
//!
//! | Phase | Ends when | Then |
//! |---|---|---|
//! | Empty | a member joins | Joining |
//! | Joining | all have joined, or the rebalance timeout is over | Syncing in a new generation, or Empty |
//! | Syncing | the leader sends the assignments | Stable |
//! | Syncing, Stable | a member comes, goes or changes | Joining |

mod join;
mod messages;
mod requests;
mod roster;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

pub use self::messages::{
    ClassicJoin, ClassicJoined, ClassicSync, ClassicSynced, Identity, Profile,
};
pub(super) use self::roster::{Member, Seat};
use self::roster::{Roster, Waiter};
use super::{GroupError, GroupState, Room};

/// For all of a member's protocols together, and for its assignment.
const PAYLOAD_BYTES_MAX: usize = 1 << 20;

/// Where an answer goes, at once or later. Whoever gets it must wait until the group is durable.
type Reply<T> = oneshot::Sender<Result<T, GroupError>>;

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    #[default]
    Empty,
    /// Joining, in a group that was empty: it waits for `quiet_at`, in case more are starting.
    Gathering {
        quiet_at: Duration,
        deadline: Duration,
    },
    Joining {
        deadline: Duration,
    },
    /// By the deadline, every member must have asked for its assignment.
    Syncing {
        deadline: Duration,
    },
    Stable {
        deadline: Option<Duration>,
    },
}

/// What is stored of a group besides its members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Summary {
    pub(super) generation: i32,
    pub(super) is_stable: bool,
    /// Empty until the group has had a member.
    pub(super) protocol_type: Arc<str>,
    pub(super) protocol: Arc<str>,
    pub(super) leader: Arc<str>,
}

#[derive(Debug, Default)]
pub(super) struct Classic {
    summary: Summary,
    phase: Phase,
    roster: Roster,
}

impl Classic {
    /// A group as it was stored. A rebalance that was under way starts again.
    pub(super) fn restore(
        summary: Summary,
        members: impl Iterator<Item = Member>,
        now: Duration,
    ) -> Self {
        let mut group = Self { summary, ..Self::default() };
        members.for_each(|member| group.roster.insert(member, now));
        group.roster.changed.clear();
        if group.summary.is_stable && group.members().contains_key(&group.summary.leader) {
            group.enter(Phase::Stable { deadline: None });
        } else if !group.members().is_empty() {
            group.rebalance(now);
        }
        group
    }

    pub(super) fn summary(&self) -> &Summary {
        &self.summary
    }

    pub(super) fn members(&self) -> &BTreeMap<Arc<str>, Member> {
        self.roster.members()
    }

    /// Whether it has members, or has handed out ids that may come back.
    pub(super) fn is_in_use(&self) -> bool {
        self.roster.head_count() > 0
    }

    pub(super) fn state(&self) -> GroupState {
        match self.phase {
            Phase::Empty => GroupState::Empty,
            Phase::Gathering { .. } | Phase::Joining { .. } => GroupState::Rebalancing,
            Phase::Syncing { .. } => GroupState::Assigning,
            Phase::Stable { .. } => GroupState::Stable,
        }
    }

    /// Roughly the memory that this takes.
    pub(super) fn size_bytes(&self) -> usize {
        let Summary { protocol_type, protocol, .. } = &self.summary;
        // The first node of each of the roster's trees.
        let trees_bytes = if self.is_in_use() { 4096 } else { 0 };
        512 + protocol_type.len() + protocol.len() + trees_bytes + self.roster.size_bytes()
    }

    /// The seats that have changed since this was last called, each with who has it now.
    pub(super) fn take_changed(&mut self) -> impl Iterator<Item = (Seat, Option<&Member>)> {
        std::mem::take(&mut self.roster.changed).into_iter().map(|seat| {
            let member = match &seat {
                Seat::Dynamic(id) => self.roster.members().get(id),
                Seat::Static(instance) => self.roster.by_instance(instance),
            };
            (seat, member)
        })
    }

    /// When [`Self::advance`] must be called, if a request is waiting. Otherwise it is enough to
    /// call it before each request.
    pub(super) fn alarm(&self) -> Option<Duration> {
        let expiry = self.roster.next_expiry().map(|(at, _)| *at);
        self.deadline().into_iter().chain(expiry).min().filter(|_| self.roster.waiting_count() > 0)
    }

    /// Puts out the members that are late, and ends a phase whose time is over.
    pub(super) fn advance(&mut self, now: Duration) {
        while let Some((_, id)) = self.roster.next_expiry().filter(|(at, _)| *at <= now).cloned() {
            self.expel(&id, now);
        }
        if let Phase::Syncing { deadline } | Phase::Stable { deadline: Some(deadline) } = self.phase
            && deadline <= now
        {
            if let Phase::Stable { deadline } = &mut self.phase {
                *deadline = None;
            }
            self.roster.ids(|member| member.owes_sync).iter().for_each(|id| self.expel(id, now));
        }
        self.try_finish_joining(now);
    }

    /// Drops the waiting requests unanswered, when nothing can be stored any more.
    pub(super) fn abandon(&mut self, now: Duration) {
        self.roster.release_all(now, |_, _| ());
    }

    pub(super) fn sync(
        &mut self,
        request: ClassicSync,
        reply: Reply<ClassicSynced>,
        room: Room,
        now: Duration,
    ) {
        if let Err(error) = self.check_sync(&request) {
            return drop(reply.send(Err(error)));
        }
        let id = request.identity.member;
        self.roster.renew(&id, now, |member| member.owes_sync = false);
        let Phase::Syncing { deadline } = self.phase else {
            return drop(reply.send(Ok(synced(&self.summary, &self.members()[&id]))));
        };
        if id != self.summary.leader {
            return self.roster.park(&id, Waiter::Sync(reply), now);
        }
        let mut assignments = BTreeMap::from_iter(request.assignments);
        assignments.retain(|id, _| self.members().contains_key(id));
        if let Err(error) = self.check_assignments(&assignments, room) {
            self.rebalance(now);
            return drop(reply.send(Err(error)));
        }
        self.roster.park(&id, Waiter::Sync(reply), now);
        self.roster.assign(assignments);
        self.enter(Phase::Stable { deadline: Some(deadline) });
        self.roster.release_all(now, |member, waiter| {
            if let Waiter::Sync(reply) = waiter {
                drop(reply.send(Ok(synced(&self.summary, member))));
            }
        });
    }

    pub(super) fn heartbeat(
        &mut self,
        identity: &Identity,
        generation: i32,
        now: Duration,
    ) -> Result<(), GroupError> {
        self.check_generation(identity, generation)?;
        self.roster.renew(&identity.member, now, |_| ());
        self.check_not_joining()
    }

    /// A member commits what it has read before it joins again, but not while it has no assignment.
    pub(super) fn allow_commit(
        &mut self,
        identity: &Identity,
        generation: i32,
        now: Duration,
    ) -> Result<(), GroupError> {
        self.check_generation(identity, generation)?;
        if let Phase::Syncing { .. } = self.phase {
            return Err(GroupError::Rejoin);
        }
        self.roster.renew(&identity.member, now, |_| ());
        Ok(())
    }

    /// A static member can be named by its instance alone.
    pub(super) fn leave(
        &mut self,
        leavers: &[Identity],
        now: Duration,
    ) -> Vec<Result<(), GroupError>> {
        let leave = |identity: &Identity| {
            let id = match &identity.instance {
                _ if self.roster.is_pending(&identity.member) => &identity.member,
                Some(instance) if identity.member.is_empty() => {
                    &self.roster.by_instance(instance).ok_or(GroupError::UnknownMember)?.id
                }
                _ => &self.find(identity)?.id,
            };
            self.expel(&id.clone(), now);
            Ok(())
        };
        let outcomes = leavers.iter().map(leave).collect();
        self.try_finish_joining(now);
        outcomes
    }

    fn find(&self, identity: &Identity) -> Result<&Member, GroupError> {
        let member = match &identity.instance {
            Some(instance) => self.roster.by_instance(instance),
            None => self.members().get(&identity.member),
        };
        let member = member.ok_or(GroupError::UnknownMember)?;
        (member.id == identity.member).then_some(member).ok_or(GroupError::Fenced)
    }

    fn check_generation(&self, identity: &Identity, generation: i32) -> Result<(), GroupError> {
        self.find(identity)?;
        (generation == self.summary.generation).then_some(()).ok_or(GroupError::WrongGeneration)
    }

    fn check_not_joining(&self) -> Result<(), GroupError> {
        (self.state() != GroupState::Rebalancing).then_some(()).ok_or(GroupError::Rejoin)
    }

    fn check_sync(&self, request: &ClassicSync) -> Result<(), GroupError> {
        self.check_generation(&request.identity, request.generation)?;
        if request.protocol_type.as_ref().is_some_and(|name| *name != self.summary.protocol_type)
            || request.protocol.as_ref().is_some_and(|name| *name != self.summary.protocol)
        {
            return Err(GroupError::NoCommonProtocol);
        }
        self.check_not_joining()
    }

    fn check_assignments(
        &self,
        assignments: &BTreeMap<Arc<str>, bytes::Bytes>,
        room: Room,
    ) -> Result<(), GroupError> {
        if assignments.values().any(|assignment| assignment.len() > PAYLOAD_BYTES_MAX) {
            return Err(GroupError::InvalidRequest("an assignment has at most 1 MiB"));
        }
        let old_bytes = self.members().values().map(|member| member.assignment.len()).sum();
        room.check(Some(old_bytes), assignments.values().map(|assignment| assignment.len()).sum())
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.summary.is_stable = matches!(phase, Phase::Stable { .. });
    }

    fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Empty => None,
            Phase::Gathering { quiet_at, deadline } => Some(quiet_at.min(deadline)),
            Phase::Joining { deadline } | Phase::Syncing { deadline } => Some(deadline),
            Phase::Stable { deadline } => deadline,
        }
    }

    /// The longest that any member asks for.
    fn rebalance_timeout(&self) -> Duration {
        let timeouts = self.members().values().map(|member| member.profile.rebalance_timeout);
        timeouts.max().unwrap_or_default()
    }

    /// Has all members join again, unless they are doing so.
    fn rebalance(&mut self, now: Duration) {
        if self.state() != GroupState::Rebalancing {
            self.roster.release_all(now, |_, waiter| waiter.refuse(GroupError::Rejoin));
            self.enter(Phase::Joining { deadline: now + self.rebalance_timeout() });
        }
    }

    fn expel(&mut self, id: &str, now: Duration) {
        self.roster.remove_pending(id);
        if self.roster.remove(id, GroupError::UnknownMember).is_some() {
            self.rebalance(now);
        }
    }
}

fn synced(summary: &Summary, member: &Member) -> ClassicSynced {
    ClassicSynced {
        protocol_type: summary.protocol_type.clone(),
        protocol: summary.protocol.clone(),
        assignment: member.assignment.clone(),
    }
}

#[cfg(test)]
mod tests;
