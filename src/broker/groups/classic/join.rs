//! Taking members into a classic group, and starting a generation once they are all there.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::roster::{PENDING_BYTES, Waiter};
use super::{
    Classic, ClassicJoin, ClassicJoined, GroupError, GroupState, Identity, Member,
    PAYLOAD_BYTES_MAX, Phase, Reply, Room, Summary,
};
use crate::broker::groups::{NAME_BYTES_MAX, check_session_timeout};

const MEMBERS_MAX: usize = 10_000;
const PROTOCOLS_MAX: usize = 64;
/// A group that was empty waits until nobody new has come for this long,
pub(super) const GATHERING_QUIET: Duration = Duration::from_millis(300);
/// but no longer than this in all.
pub(super) const GATHERING_MAX: Duration = Duration::from_secs(3);

enum Admitted {
    /// The current generation can go on.
    AtOnce(ClassicJoined),
    ToNextGeneration(Arc<str>),
}

impl Classic {
    /// A newcomer is given `fresh_id`.
    pub(in crate::broker::groups) fn join(
        &mut self,
        request: ClassicJoin,
        fresh_id: Arc<str>,
        reply: Reply<ClassicJoined>,
        room: Room,
        now: Duration,
    ) {
        match self.admit(request, fresh_id, room, now) {
            Err(error) => drop(reply.send(Err(error))),
            Ok(Admitted::AtOnce(joined)) => drop(reply.send(Ok(joined))),
            Ok(Admitted::ToNextGeneration(id)) => {
                self.rebalance(now);
                self.roster.park(&id, Waiter::Join(reply), now);
                self.try_finish_joining(now);
            }
        }
    }

    fn admit(
        &mut self,
        mut request: ClassicJoin,
        fresh_id: Arc<str>,
        room: Room,
        now: Duration,
    ) -> Result<Admitted, GroupError> {
        check_limits(&mut request)?;
        let identity =
            Identity { member: request.member.clone(), instance: request.profile.instance.clone() };
        let known = match &identity.instance {
            Some(instance) if identity.member.is_empty() => self.roster.by_instance(instance),
            None if identity.member.is_empty() || self.roster.is_pending(&identity.member) => None,
            _ => Some(self.find(&identity)?),
        };
        self.check_protocols(&request, known)?;
        let Some(known) = known else { return self.admit_newcomer(request, fresh_id, room, now) };

        // A member stays static even if it rejoins in a version that cannot say so.
        request.profile.instance.clone_from(&known.profile.instance);
        room.check(Some(known.profile.size_bytes()), request.profile.size_bytes())?;
        let (old_id, state) = (known.id.clone(), self.state());
        let is_unchanged = known.profile.protocols == request.profile.protocols
            && self.summary.protocol_type == request.protocol_type;
        if identity.member.is_empty() {
            return Ok(self.admit_successor(request, old_id, fresh_id, now));
        }
        if known.profile != request.profile {
            self.replace(&old_id, old_id.clone(), request.profile, now);
        }
        self.summary.protocol_type = request.protocol_type;
        // A leader rejoins a stable group when it sees that the work has changed. Anybody else who
        // has nothing new to say has merely lost the answer.
        let is_repeat = state == GroupState::Assigning
            || (state == GroupState::Stable && old_id != self.summary.leader);
        if is_unchanged && is_repeat {
            self.roster.renew(&old_id, now, |_| ());
            return Ok(Admitted::AtOnce(self.joined(&old_id)));
        }
        Ok(Admitted::ToNextGeneration(old_id))
    }

    fn admit_newcomer(
        &mut self,
        request: ClassicJoin,
        fresh_id: Arc<str>,
        room: Room,
        now: Duration,
    ) -> Result<Admitted, GroupError> {
        let ClassicJoin { member, protocol_type, profile, can_confirm_id, .. } = request;
        let is_pending = !member.is_empty();
        if !is_pending && self.roster.head_count() >= MEMBERS_MAX {
            return Err(GroupError::TooManyMembers);
        }
        room.check(is_pending.then_some(PENDING_BYTES), profile.size_bytes())?;
        if !is_pending && can_confirm_id && profile.instance.is_none() {
            self.roster.add_pending(fresh_id.clone(), now + profile.session_timeout);
            return Err(GroupError::ConfirmId(fresh_id));
        }

        let quiet_at = now + GATHERING_QUIET;
        match self.phase {
            Phase::Empty => {
                let deadline = now + GATHERING_MAX.min(profile.rebalance_timeout);
                self.enter(Phase::Gathering { quiet_at, deadline });
            }
            Phase::Gathering { deadline, .. } => {
                self.enter(Phase::Gathering { quiet_at, deadline })
            }
            _ => {}
        }
        let id = if is_pending { member } else { fresh_id };
        self.summary.protocol_type = protocol_type;
        self.roster.remove_pending(&id);
        self.roster.insert(Member::new(id.clone(), profile, Bytes::new()), now);
        Ok(Admitted::ToNextGeneration(id))
    }

    /// A static member's new process takes over from the old one, if possible unnoticed.
    fn admit_successor(
        &mut self,
        request: ClassicJoin,
        old_id: Arc<str>,
        id: Arc<str>,
        now: Duration,
    ) -> Admitted {
        let old_names = self.members()[&old_id].profile.protocol_names();
        let votes_alike = old_names.eq(request.profile.protocol_names());
        let is_same_type = self.summary.protocol_type == request.protocol_type;
        self.summary.protocol_type = request.protocol_type;
        self.replace(&old_id, id.clone(), request.profile, now);
        let is_leader = self.summary.leader == old_id;
        if is_leader {
            self.summary.leader = id.clone();
        }
        // While assigning, the leader would address the share to the old id.
        if self.state() != GroupState::Stable
            || !is_same_type
            || !(votes_alike || self.roster.vote().as_ref() == Some(&self.summary.protocol))
        {
            return Admitted::ToNextGeneration(id);
        }
        let joined = self.joined(&id);
        Admitted::AtOnce(match is_leader {
            false => joined,
            true if request.can_skip_assignment => {
                ClassicJoined { skip_assignment: true, ..joined }
            }
            // If it knew that it leads, it would make assignments that nobody gets.
            true => ClassicJoined { leader: old_id, members: Vec::new(), ..joined },
        })
    }

    fn replace(&mut self, old_id: &str, id: Arc<str>, profile: super::Profile, now: Duration) {
        let error = if *id == *old_id { GroupError::Rejoin } else { GroupError::Fenced };
        if let Some(mut member) = self.roster.remove(old_id, error) {
            (member.id, member.profile) = (id, profile);
            self.roster.insert(member, now);
        }
    }

    /// There must always be a protocol that every member knows.
    fn check_protocols(
        &self,
        request: &ClassicJoin,
        known: Option<&Member>,
    ) -> Result<(), GroupError> {
        let other_count = self.members().len() - usize::from(known.is_some());
        let is_common = |name: &Arc<str>| {
            let is_own = known.is_some_and(|known| known.profile.payload(name).is_some());
            self.roster.support(name) - usize::from(is_own) == other_count
        };
        let fits = !request.protocol_type.is_empty()
            && (other_count == 0 || request.protocol_type == self.summary.protocol_type)
            && request.profile.protocol_names().any(is_common);
        fits.then_some(()).ok_or(GroupError::NoCommonProtocol)
    }

    pub(super) fn try_finish_joining(&mut self, now: Duration) {
        let is_over = self.deadline().is_some_and(|deadline| deadline <= now);
        let has_all = matches!(self.phase, Phase::Joining { .. })
            && self.roster.waiting_count() == self.roster.head_count();
        if self.state() != GroupState::Rebalancing
            || !(is_over || has_all || self.members().is_empty())
        {
            return;
        }
        // A static member keeps its place for as long as its session lasts.
        for id in self.roster.ids(|it| it.waiter.is_none() && it.profile.instance.is_none()) {
            self.roster.remove(&id, GroupError::UnknownMember);
        }
        let generation = self.summary.generation.checked_add(1).unwrap_or(1);
        if self.members().is_empty() {
            let protocol_type = self.summary.protocol_type.clone();
            self.summary = Summary { generation, protocol_type, ..Summary::default() };
            return self.enter(Phase::Empty);
        }
        let deadline = now + self.rebalance_timeout();
        let incumbent = self.members().get(&self.summary.leader);
        let mut candidates = incumbent.into_iter().chain(self.members().values());
        let Some(leader) = candidates.find(|member| member.waiter.is_some()) else {
            return self.enter(Phase::Joining { deadline });
        };
        self.summary.leader = leader.id.clone();
        self.summary.protocol = self.roster.vote().unwrap_or_default();
        self.summary.generation = generation;
        self.enter(Phase::Syncing { deadline });
        self.roster.expect_syncs();

        let waiting = self.roster.ids(|member| member.waiter.is_some());
        let answers: Vec<_> = waiting.iter().map(|id| self.joined(id)).collect();
        let mut answers = answers.into_iter();
        self.roster.release_all(now, |_, waiter| {
            if let (Some(joined), Waiter::Join(reply)) = (answers.next(), waiter) {
                drop(reply.send(Ok(joined)));
            }
        });
    }

    fn joined(&self, id: &Arc<str>) -> ClassicJoined {
        let Summary { generation, protocol, leader, .. } = self.summary.clone();
        let introduce = |Member { id, profile, .. }: &Member| {
            let identity = Identity { member: id.clone(), instance: profile.instance.clone() };
            (identity, profile.payload(&protocol).cloned().unwrap_or_default())
        };
        let members = match *id == leader {
            true => self.members().values().map(introduce).collect(),
            false => Vec::new(),
        };
        let member = id.clone();
        ClassicJoined { member, generation, protocol, leader, skip_assignment: false, members }
    }
}

/// Also drops the repeats of a protocol, which would otherwise count as several members' support.
fn check_limits(request: &mut ClassicJoin) -> Result<(), GroupError> {
    let ClassicJoin { protocol_type, profile, .. } = request;
    check_session_timeout(profile.session_timeout)?;
    let payload_bytes: usize = profile.protocols.iter().map(|(_, payload)| payload.len()).sum();
    if profile.protocols.len() > PROTOCOLS_MAX || payload_bytes > PAYLOAD_BYTES_MAX {
        return Err(GroupError::InvalidRequest(
            "a member has at most 64 protocols, of 1 MiB in all",
        ));
    }
    let names = profile.protocol_names().chain(&profile.instance).chain([&*protocol_type]);
    if names.map(|name| name.len()).max() > Some(NAME_BYTES_MAX) {
        return Err(GroupError::InvalidRequest("a name has at most 1,024 bytes"));
    }
    for (name, payload) in std::mem::take(&mut profile.protocols) {
        if profile.payload(&name).is_none() {
            profile.protocols.push((name, payload));
        }
    }
    Ok(())
}
