//! What consumers ask of their group.

use std::sync::Arc;
use std::time::Duration;

use super::group::lookup;
use super::membership::Subscription;
use super::{GroupError, check_id, check_session_timeout};
use crate::broker::error::Result;
use crate::broker::topic::check_name;
use crate::broker::{Broker, Catalog};
use crate::storage::PartitionKey;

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
        check_id("group", group)?;
        let member = check_id("member", member)?;
        check_session_timeout(session_timeout)?;
        if !(1..=SUBSCRIBED_TOPICS_MAX).contains(&topics.len()) {
            return Err(
                GroupError::InvalidRequest("a member subscribes to 1 to 1,024 topics").into()
            );
        }
        topics.iter().try_for_each(|name| check_name(name))?;
        let topics = topics.into_iter().map(Into::into).collect();
        let subscription = Subscription { topics, session_timeout, by_number };

        self.visit_group(group, move |visit| {
            visit.check_no_classic_members()?;
            let known = visit.membership.members().get(&member);
            if visit.room.is_full() && known.is_none_or(|known| known.subscription != subscription)
            {
                return Err(GroupError::Full.into());
            }
            let joined =
                visit.membership.join(&member, subscription, lookup(visit.catalog), visit.now)?;
            let (generation, held) = (joined.generation, joined.held.clone());
            let topics = by_topic(visit.catalog, &held, |key| visit.offset(key));
            Ok(Joined { generation, topics })
        })
        .await
    }

    /// Keeps a member in its group. [`GroupError::Rejoin`] does that too.
    pub async fn heartbeat(&self, group: &str, member: &str) -> Result<()> {
        check_id("group", group)?;
        let member = check_id("member", member)?;
        self.visit_group(group, move |visit| Ok(visit.membership.heartbeat(&member, visit.now)?))
            .await
    }

    /// Takes a member out of its group, and frees its partitions for the others.
    pub async fn leave_group(&self, group: &str, member: &str) -> Result<()> {
        check_id("group", group)?;
        let member = check_id("member", member)?;
        self.visit_group(group, move |visit| {
            Ok(visit.membership.leave(&member, lookup(visit.catalog), visit.now)?)
        })
        .await
    }
}
