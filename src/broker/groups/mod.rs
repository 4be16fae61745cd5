//! Consumer groups: who reads which partitions, and how far they have got.
//!
//! A group's id picks one of the groups' logs, and the shard with that log coordinates the group.
//! Members and offsets are records there, so a restart of the broker disturbs neither.

mod admin;
mod assignor;
mod classic;
mod consumer_protocol;
mod coordinator;
mod group;
mod membership;
mod offsets;
mod records;
mod requests;
mod view;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

pub use admin::{GroupDescription, GroupOffset, MemberDescription, OffsetReset};
pub use classic::{ClassicJoin, ClassicJoined, ClassicSync, ClassicSynced, Identity, Profile};
pub(super) use coordinator::{Coordinator, GROUP_LOGS};
use group::Room;
pub use membership::GroupState;
pub use offsets::{COMMIT_METADATA_BYTES_MAX, Commit, Committer};
pub use records::CommitRecord;
pub use requests::{JoinGroup, Joined, TopicPartitions};
pub use view::{GroupListing, GroupView, MemberView};

/// For a group's id, and the other names that Kafka's clients choose.
const NAME_BYTES_MAX: usize = 1024;
const SESSION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(500)..=Duration::from_secs(1800);

/// Why a group did not do something.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    /// A group or member id breaks the rules.
    #[error("a {0} id has 1 to 255 bytes and no control characters, and is not \".\" or \"..\"")]
    InvalidId(&'static str),
    /// A number or list in the request is out of bounds.
    #[error("{0}")]
    InvalidRequest(&'static str),
    /// Bare partition numbers mean something only if all members read the same topics.
    #[error(
        "in a group with members that use version 0 or 1, all must subscribe to the same topics"
    )]
    MixedSubscriptions,
    /// It has neither members nor offsets.
    #[error("consumer group {0:?} does not exist")]
    UnknownGroup(String),
    /// It never joined, has left, or was put out. It must drop its partitions, and can join anew.
    #[error("the group has no such member: it has left, or was silent for too long")]
    UnknownMember,
    /// It is still a member, and keeps its partitions until it has joined again.
    #[error("the group has changed, and the member must join it again")]
    Rejoin,
    /// The commit could overwrite that of the partition's rightful reader.
    #[error("the partition is not the committer's to read, in the generation that it names")]
    NotOwner,
    /// It must be empty for this.
    #[error("the group has {0} member(s): stop them first")]
    NotEmpty(usize),
    /// The groups have used up their share of memory.
    #[error(
        "there is no memory for more groups, members or offsets: delete groups, or raise --memory"
    )]
    Full,
    /// Not even Kafka's clients can have a group of that id.
    #[error("a group id has at most 1,024 bytes")]
    IdTooLong,
    /// It is out of bounds.
    #[error("the session timeout must be from 500 ms to 30 minutes")]
    InvalidSessionTimeout,
    /// A group has native or classic members, never both.
    #[error("the group has members that use {0} protocol: stop them, or use another group")]
    OtherProtocol(&'static str),
    /// A classic member cannot work with the others.
    #[error("the member has no protocol in common with the group")]
    NoCommonProtocol,
    /// A newcomer to a classic group must join again, with this id.
    #[error("the member must join with the id {0:?}")]
    ConfirmId(Arc<str>),
    /// The classic member has missed a rebalance.
    #[error("the group is in another generation")]
    WrongGeneration,
    /// The static member must stop.
    #[error("another process has joined the group with the same instance id")]
    Fenced,
    /// The classic group takes no more.
    #[error("a group can have at most 10,000 members")]
    TooManyMembers,
    /// The offset was not stored.
    #[error("an offset's metadata has at most 4,096 bytes")]
    MetadataTooLarge,
    /// The offset is in use, and cannot be deleted.
    #[error("a member of the group subscribes to the topic")]
    Subscribed,
}

/// The rule for ids in the native protocol.
fn check_id(kind: &'static str, id: &str) -> Result<Arc<str>, GroupError> {
    let is_valid =
        !matches!(id, "" | "." | "..") && id.len() <= 255 && !id.contains(char::is_control);
    is_valid.then(|| id.into()).ok_or(GroupError::InvalidId(kind))
}

fn check_session_timeout(timeout: Duration) -> Result<(), GroupError> {
    SESSION_TIMEOUTS.contains(&timeout).then_some(()).ok_or(GroupError::InvalidSessionTimeout)
}

#[cfg(test)]
mod tests;
