//! What consumers ask of their group.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::GroupError;
use super::coordinator::{Visit, check_id, lookup};
use super::membership::Subscription;
use crate::broker::error::Result;
use crate::broker::topic::check_name;
use crate::broker::{Broker, Catalog, PartitionRef};
use crate::storage::PartitionKey;

const SESSION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(500)..=Duration::from_secs(1800);
const SUBSCRIBED_TOPICS_MAX: usize = 1024;

/// A request to join a group, or to join it again.
#[derive(Clone, Debug)]
pub struct JoinGroup<'a> {
    /// Created if it is missing.
    pub group: &'a str,
    /// The client's own choice, unique in the group.
    pub member: &'a str,
    /// A topic that does not exist yet is divided when it appears.
    pub topics: Vec<&'a str>,
    /// How long the member may be silent.
    pub session_timeout: Duration,
    /// The member must get the same partition numbers of all its topics.
    pub by_number: bool,
}

/// Some partitions of one topic, each with a value.
pub type TopicPartitions<T> = (Arc<str>, Vec<(u32, T)>);

/// What a member holds after joining.
#[derive(Clone, Debug)]
pub struct Joined {
    /// To be named in its commits.
    pub generation: i32,
    /// Its partitions, each with the committed offset if there is one.
    pub topics: Vec<TopicPartitions<Option<i64>>>,
}

/// Who commits, which decides the partitions that it may commit.
#[derive(Clone, Debug)]
pub enum Committer {
    /// A client that cannot say. It may commit any.
    Unchecked,
    /// A consumer that picks its own partitions. It may commit those that no member holds.
    Outsider,
    /// A member. It may commit those that it holds, also while the group is changing.
    Member {
        /// Its id.
        id: String,
        /// The generation in which it last joined.
        generation: i32,
    },
}

/// Sorted partitions under their topics' names. Those of deleted topics are left out.
pub(super) fn by_topic<T>(
    catalog: &Catalog,
    partitions: &[PartitionKey],
    value: impl Fn(PartitionKey) -> T,
) -> Vec<TopicPartitions<T>> {
    let topics = partitions.chunk_by(|left, right| left.topic == right.topic).filter_map(|keys| {
        let name = catalog.topic_by_id(keys[0].topic)?.name.clone();
        Some((name, keys.iter().map(|&key| (key.partition, value(key))).collect()))
    });
    topics.collect()
}

impl Broker {
    /// Answers at once, durably. The member gives up whatever the answer no longer lists.
    pub async fn join_group(&self, request: JoinGroup<'_>) -> Result<Joined> {
        let JoinGroup { group, member, topics, session_timeout, by_number } = request;
        let member = check_id("member", member)?;
        if !SESSION_TIMEOUTS.contains(&session_timeout) {
            return Err(GroupError::InvalidRequest(
                "the session timeout must be from 500 ms to 30 minutes",
            )
            .into());
        }
        if !(1..=SUBSCRIBED_TOPICS_MAX).contains(&topics.len()) {
            return Err(
                GroupError::InvalidRequest("a member subscribes to 1 to 1,024 topics").into()
            );
        }
        topics.iter().try_for_each(|name| check_name(name))?;
        let topics = topics.into_iter().map(Into::into).collect();
        let subscription = Subscription { topics, session_timeout, by_number };

        self.visit_group(group, move |visit| {
            let known = visit.membership.members().get(&member);
            if visit.is_full && known.is_none_or(|known| known.subscription != subscription) {
                return Err(GroupError::Full.into());
            }
            let joined =
                visit.membership.join(&member, subscription, lookup(visit.catalog), visit.now)?;
            let (generation, held) = (joined.generation, joined.held.clone());
            let topics = by_topic(visit.catalog, &held, |key| visit.offsets().get(&key).copied());
            Ok(Joined { generation, topics })
        })
        .await
    }

    /// Keeps a member in its group. [`GroupError::Rejoin`] does that too.
    pub async fn heartbeat(&self, group: &str, member: &str) -> Result<()> {
        let member = check_id("member", member)?;
        self.visit_group(group, move |visit| Ok(visit.membership.heartbeat(&member, visit.now)?))
            .await
    }

    /// Takes a member out of its group, and frees its partitions for the others.
    pub async fn leave_group(&self, group: &str, member: &str) -> Result<()> {
        let member = check_id("member", member)?;
        self.visit_group(group, move |visit| {
            Ok(visit.membership.leave(&member, lookup(visit.catalog), visit.now)?)
        })
        .await
    }

    /// Durably stores the next offset to read in each partition. Returns each one's outcome.
    pub async fn commit_offsets(
        &self,
        group: &str,
        committer: Committer,
        offsets: Vec<(PartitionRef, i64)>,
    ) -> Result<Vec<Result<i64>>> {
        self.visit_group(group, move |visit| {
            if let Committer::Member { id, .. } = &committer {
                visit.membership.members().get(&**id).ok_or(GroupError::UnknownMember)?;
            }
            let commit = |(partition, offset): (PartitionRef, i64)| {
                check_commit(visit, &committer, partition.key, offset)?;
                visit.commit(partition.key, offset)?;
                Ok(offset)
            };
            Ok(offsets.into_iter().map(commit).collect())
        })
        .await
    }

    /// The group's offset in each partition, if it has one.
    pub async fn committed_offsets(
        &self,
        group: &str,
        partitions: Vec<PartitionRef>,
    ) -> Result<Vec<Option<i64>>> {
        self.visit_group(group, move |visit| {
            Ok(partitions
                .iter()
                .map(|partition| visit.offsets().get(&partition.key).copied())
                .collect())
        })
        .await
    }
}

fn check_commit(
    visit: &Visit<'_>,
    committer: &Committer,
    key: PartitionKey,
    offset: i64,
) -> Result<()> {
    if offset < 0 {
        return Err(GroupError::InvalidRequest("a committed offset cannot be negative").into());
    }
    if visit.catalog.is_deleted(key.topic) {
        return Err(crate::broker::BrokerError::TopicDeleted);
    }
    let may_commit = match committer {
        Committer::Unchecked => true,
        Committer::Outsider => !visit.membership.is_held(key),
        Committer::Member { id, generation } => {
            let member = visit.membership.members().get(&**id);
            member.is_some_and(|member| member.generation == *generation && member.holds(key))
        }
    };
    Ok(may_commit.then_some(()).ok_or(GroupError::NotOwner)?)
}
