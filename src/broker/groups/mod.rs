//! Consumer groups: who reads which partitions, and how far they have got.
//!
//! A group's id picks one of the groups' logs, and the shard with that log coordinates the group.
//! Members and offsets are records there, so a restart of the broker disturbs neither.

mod admin;
mod assignor;
mod coordinator;
mod membership;
mod records;
mod requests;

pub use admin::{GroupDescription, GroupOffset, MemberDescription, OffsetReset};
pub(super) use coordinator::{Coordinator, GROUP_LOGS};
pub use membership::GroupState;
pub use requests::{Committer, JoinGroup, Joined, TopicPartitions};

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
}

#[cfg(test)]
mod tests;
