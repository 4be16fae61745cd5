//! How far a group has got in each partition, whichever protocol said so.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::admin::check_exists;
use super::group::Visit;
use super::requests::{TopicPartitions, by_topic};
use super::{GroupError, Identity, check_id, consumer_protocol};
use crate::broker::error::Result;
use crate::broker::{Broker, BrokerError, PartitionRef};
use crate::storage::PartitionKey;

/// The most text that can be stored with an offset.
pub const COMMIT_METADATA_BYTES_MAX: usize = 4096;

/// What a group has stored for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    /// The next to read. Kafka's clients store a negative one to say that there is none.
    pub offset: i64,
    /// That of the last record read, or -1.
    pub leader_epoch: i32,
    /// Whatever the client wants back.
    pub metadata: Arc<str>,
}

impl From<i64> for Commit {
    fn from(offset: i64) -> Self {
        Self { offset, leader_epoch: -1, metadata: Arc::default() }
    }
}

impl Commit {
    pub(super) fn size_bytes(&self) -> usize {
        64 + if self.metadata.is_empty() { 0 } else { 32 + self.metadata.len() }
    }
}

/// Who commits, which decides the partitions that it may commit.
#[derive(Clone, Debug)]
pub enum Committer {
    /// A client that cannot say. It may commit any, unless the group has classic members.
    Unchecked,
    /// A consumer that picks its own partitions. It may commit those that no member holds, and
    /// none if the group has classic members.
    Outsider,
    /// A member. It may commit those that it holds, also while the group is changing.
    Member {
        /// Its id.
        id: String,
        /// The generation in which it last joined.
        generation: i32,
    },
    /// A member of a classic group, in the generation given. It may commit any. A negative
    /// generation is good only in an empty group.
    Classic(Identity, i32),
}

impl Broker {
    /// Durably stores the next offset to read in each partition. Returns each one's outcome.
    pub async fn commit_offsets(
        &self,
        group: &str,
        committer: Committer,
        offsets: Vec<(PartitionRef, i64)>,
    ) -> Result<Vec<Result<i64>>> {
        check_id("group", group)?;
        self.visit_group(group, move |visit| {
            check_committer(visit, &committer)?;
            let commit = |(partition, offset): (PartitionRef, i64)| {
                if offset < 0 {
                    let error = GroupError::InvalidRequest("a committed offset cannot be negative");
                    return Err(error.into());
                }
                commit(visit, &committer, partition.key, offset.into()).map(|()| offset)
            };
            Ok(offsets.into_iter().map(commit).collect())
        })
        .await
    }

    /// Like [`Self::commit_offsets`], with all that Kafka's clients store.
    pub async fn store_commits(
        &self,
        group: &str,
        committer: Committer,
        commits: Vec<(PartitionRef, Commit)>,
    ) -> Result<Vec<Result<()>>> {
        self.visit_group(group, move |visit| {
            check_committer(visit, &committer)?;
            let commits = commits.into_iter();
            Ok(commits.map(|(at, value)| commit(visit, &committer, at.key, value)).collect())
        })
        .await
    }

    /// The group's offset in each partition, if it has one.
    pub async fn committed_offsets(
        &self,
        group: &str,
        partitions: Vec<PartitionRef>,
    ) -> Result<Vec<Option<i64>>> {
        check_id("group", group)?;
        self.visit_group(group, move |visit| {
            Ok(partitions.iter().map(|partition| visit.offset(partition.key)).collect())
        })
        .await
    }

    /// What the group has stored for those partitions, or for all if none are given. A partition
    /// for which it has nothing is left out.
    pub async fn stored_commits(
        &self,
        group: &str,
        partitions: Option<Vec<PartitionRef>>,
    ) -> Result<Vec<TopicPartitions<Commit>>> {
        self.visit_group(group, move |visit| {
            let mut keys: Vec<_> = match partitions {
                Some(partitions) => partitions.iter().map(|partition| partition.key).collect(),
                None => visit.offsets().keys().copied().collect(),
            };
            keys.retain(|key| visit.offsets().contains_key(key));
            keys.sort_unstable();
            Ok(by_topic(visit.catalog, &keys, |key| visit.offsets()[&key].clone()))
        })
        .await
    }

    /// Forgets offsets in topics that no member subscribes to. Returns each partition's outcome.
    pub async fn delete_offsets(
        &self,
        group: &str,
        partitions: Vec<PartitionRef>,
    ) -> Result<Vec<Result<()>>> {
        let id = group.to_owned();
        self.visit_group(group, move |visit| {
            check_exists(&id, visit)?;
            let subscribed = subscribed_topics(visit)?;
            let is_free = |key: PartitionKey| !subscribed.contains(&key.topic);
            let keys = partitions.iter().map(|partition| partition.key);
            let doomed: BTreeSet<_> = keys.clone().filter(|&key| is_free(key)).collect();
            visit.delete_offsets(|key| doomed.contains(&key));
            let outcome = |key| is_free(key).then_some(()).ok_or(GroupError::Subscribed.into());
            Ok(keys.map(outcome).collect())
        })
        .await
    }
}

/// A group's commits, and roughly the memory that they take.
#[derive(Default)]
pub(super) struct Offsets {
    commits: BTreeMap<PartitionKey, Commit>,
    size_bytes: usize,
}

impl Offsets {
    pub(super) fn commits(&self) -> &BTreeMap<PartitionKey, Commit> {
        &self.commits
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub(super) fn set(&mut self, key: PartitionKey, commit: Option<Commit>) {
        self.size_bytes += commit.as_ref().map_or(0, Commit::size_bytes);
        let old = match commit {
            Some(commit) => self.commits.insert(key, commit),
            None => self.commits.remove(&key),
        };
        self.size_bytes -= old.as_ref().map_or(0, Commit::size_bytes);
    }
}

fn check_committer(visit: &mut Visit<'_>, committer: &Committer) -> Result<(), GroupError> {
    let now = visit.now;
    match committer {
        Committer::Classic(_, ..0) if visit.member_count() == 0 => Ok(()),
        Committer::Classic(identity, generation) => {
            visit.classic_mut().allow_commit(identity, *generation, now)
        }
        Committer::Member { id, .. } => {
            visit.membership.members().get(&**id).map(drop).ok_or(GroupError::UnknownMember)
        }
        Committer::Unchecked | Committer::Outsider => visit.check_no_classic_members(),
    }
}

fn commit(
    visit: &mut Visit<'_>,
    committer: &Committer,
    key: PartitionKey,
    commit: Commit,
) -> Result<()> {
    if commit.metadata.len() > COMMIT_METADATA_BYTES_MAX {
        return Err(GroupError::MetadataTooLarge.into());
    }
    if visit.catalog.is_deleted(key.topic) {
        return Err(BrokerError::TopicDeleted);
    }
    let may_commit = match committer {
        Committer::Unchecked | Committer::Classic(..) => true,
        Committer::Outsider => !visit.membership.is_held(key),
        Committer::Member { id, generation } => {
            let member = visit.membership.members().get(&**id);
            member.is_some_and(|member| member.generation == *generation && member.holds(key))
        }
    };
    may_commit.then_some(()).ok_or(GroupError::NotOwner)?;
    Ok(visit.commit(key, commit)?)
}

/// The ids of the topics that members subscribe to. Fails if a member does not say.
fn subscribed_topics(visit: &Visit<'_>) -> Result<BTreeSet<u32>, GroupError> {
    let id_of = |name: &str| visit.catalog.topic(name).ok().map(|topic| topic.id);
    let native = visit.membership.members().values().flat_map(|it| &it.subscription.topics);
    let mut ids: BTreeSet<_> = native.filter_map(|name| id_of(name)).collect();
    let Some(classic) = visit.classic() else { return Ok(ids) };
    let is_consumer = *classic.summary().protocol_type == *consumer_protocol::PROTOCOL_TYPE;
    for (_, payload) in classic.members().values().flat_map(|member| &member.profile.protocols) {
        let names = consumer_protocol::read_subscription(payload).filter(|_| is_consumer);
        let names = names.ok_or(GroupError::NotEmpty(classic.members().len()))?;
        ids.extend(names.into_iter().filter_map(id_of));
    }
    Ok(ids)
}
