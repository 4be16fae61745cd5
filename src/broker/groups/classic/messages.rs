//! What members of a classic group say, and what they are told.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

/// What a member tells about itself when it joins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    /// A name that outlives the process, which makes the member *static*.
    pub instance: Option<Arc<str>>,
    /// What the client calls itself.
    pub client_id: Arc<str>,
    /// Where it connected from.
    pub client_host: Arc<str>,
    /// How long it may be silent.
    pub session_timeout: Duration,
    /// How long it may take to join again.
    pub rebalance_timeout: Duration,
    /// The ways of dividing work that it knows, best first, each with a payload for the leader.
    pub protocols: Vec<(Arc<str>, Bytes)>,
}

impl Profile {
    pub(in crate::broker::groups) fn payload(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| **name == *protocol).map(|(_, payload)| payload)
    }

    pub(super) fn protocol_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.protocols.iter().map(|(name, _)| name)
    }

    /// Roughly the memory that a member takes, but for its assignment.
    pub(super) fn size_bytes(&self) -> usize {
        let protocols =
            self.protocols.iter().map(|(name, payload)| 192 + name.len() + payload.len());
        let instance_bytes = self.instance.as_deref().map_or(0, str::len);
        1024 + instance_bytes + self.client_id.len() + protocols.sum::<usize>()
    }
}

/// Who a request says that it is from.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Given by the group. Empty if the client has none.
    pub member: Arc<str>,
    /// The name of a static member.
    pub instance: Option<Arc<str>>,
}

/// A request to join a classic group, or to join it again.
#[derive(Clone, Debug)]
pub struct ClassicJoin {
    /// Empty for a newcomer.
    pub member: Arc<str>,
    /// What kind of work the group divides, such as `consumer` or `connect`.
    pub protocol_type: Arc<str>,
    /// The rest of what it tells.
    pub profile: Profile,
    /// A newcomer can be sent back with its id, so that its retries do not add members.
    pub can_confirm_id: bool,
    /// A leader can be told that the work is divided already.
    pub can_skip_assignment: bool,
}

/// A member's place in a generation.
#[derive(Clone, Debug)]
pub struct ClassicJoined {
    /// The member's id.
    pub member: Arc<str>,
    /// To be named in its other requests.
    pub generation: i32,
    /// The protocol that won the vote.
    pub protocol: Arc<str>,
    /// The member that divides the work.
    pub leader: Arc<str>,
    /// The leader need not do so this time.
    pub skip_assignment: bool,
    /// For the leader alone: every member, with its payload for the protocol.
    pub members: Vec<(Identity, Bytes)>,
}

/// A request for a member's share of the work.
#[derive(Clone, Debug, Default)]
pub struct ClassicSync {
    /// Who asks.
    pub identity: Identity,
    /// The generation that it has joined.
    pub generation: i32,
    /// Must be the group's, if given.
    pub protocol_type: Option<Arc<str>>,
    /// Must be the group's, if given.
    pub protocol: Option<Arc<str>>,
    /// From the leader: each member's share.
    pub assignments: Vec<(Arc<str>, Bytes)>,
}

/// A member's share of the work.
#[derive(Clone, Debug)]
pub struct ClassicSynced {
    /// The group's.
    pub protocol_type: Arc<str>,
    /// The group's.
    pub protocol: Arc<str>,
    /// As the leader wrote it.
    pub assignment: Bytes,
}
