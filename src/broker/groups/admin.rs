//! What operators ask about groups, and do to them.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use super::classic::Classic;
use super::group::Visit;
use super::requests::{TopicPartitions, by_topic};
use super::{GroupError, GroupState, check_id, consumer_protocol};
use crate::broker::error::Result;
use crate::broker::shard::Shard;
use crate::broker::{
    Broker, BrokerError, Catalog, OffsetQuery, PartitionRef, PartitionStatus, Topic,
};
use crate::storage::PartitionKey;

/// A group at one moment.
#[derive(Clone, Debug)]
pub struct GroupDescription {
    /// Its id.
    pub id: Arc<str>,
    /// What it is doing.
    pub state: GroupState,
    /// Rises whenever the group is divided anew.
    pub generation: i32,
    /// By id.
    pub members: Vec<MemberDescription>,
    /// Each partition that has a committed offset or is held by a member.
    pub offsets: Vec<GroupOffset>,
}

/// One member of a group.
#[derive(Clone, Debug)]
pub struct MemberDescription {
    /// Its id.
    pub id: Arc<str>,
    /// The partitions that it holds.
    pub topics: Vec<TopicPartitions<()>>,
}

/// How far a group has got in one partition.
#[derive(Clone, Debug)]
pub struct GroupOffset {
    /// The topic.
    pub topic: Arc<Topic>,
    /// The partition.
    pub partition: u32,
    /// The next offset that the group will read, if it has committed one.
    pub committed: Option<i64>,
    /// The partition's extent.
    pub status: PartitionStatus,
}

impl GroupOffset {
    /// How many stored offsets the group has yet to read.
    pub fn lag(&self) -> i64 {
        let position = self.committed.unwrap_or(0).max(self.status.start_offset);
        (self.status.end_offset - position).max(0)
    }
}

/// Where to move a group's offset.
#[derive(Clone, Copy, Debug)]
pub enum OffsetReset {
    /// To the start, the end or a time.
    Query(OffsetQuery),
    /// To this offset, which must be in the partition or at its end.
    Offset(i64),
}

impl Broker {
    /// The id of every group that has members or offsets, in order.
    pub async fn group_ids(&self) -> Result<Vec<Arc<str>>> {
        let mut ids = self.map_groups(|id, _| id.clone()).await?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// A group's members, offsets and lag.
    pub async fn describe_group(&self, id: &str) -> Result<GroupDescription> {
        let owned_id: Arc<str> = id.into();
        let describe = move |visit: &mut Visit<'_>| {
            check_known_or_valid(&owned_id, visit)?;
            check_exists(&owned_id, visit)?;
            Ok(describe(&owned_id, visit))
        };
        let mut group = self.visit_group(id, describe).await?;
        self.fill_in_statuses(group.offsets.iter_mut().collect()).await?;
        Ok(group)
    }

    /// Like [`Self::describe_group`], for all groups, in order.
    pub async fn describe_groups(&self) -> Result<Vec<GroupDescription>> {
        let mut groups = self.map_groups(describe).await?;
        groups.sort_unstable_by(|left, right| left.id.cmp(&right.id));
        self.fill_in_statuses(groups.iter_mut().flat_map(|group| &mut group.offsets).collect())
            .await?;
        Ok(groups)
    }

    /// Deletes a group that has no members, with its offsets.
    pub async fn delete_group(&self, id: &str) -> Result<()> {
        let owned_id = id.to_owned();
        self.visit_group(id, move |visit| {
            check_exists(&owned_id, visit)?;
            check_empty(visit)?;
            visit.delete_offsets(|_| true);
            Ok(())
        })
        .await
    }

    /// Moves the offsets of a group that has no members, and returns where to. It creates the
    /// group if need be. If any partition cannot be moved, none is.
    pub async fn reset_offsets(
        &self,
        id: &str,
        partitions: Vec<PartitionRef>,
        to: OffsetReset,
    ) -> Result<Vec<i64>> {
        let offsets: Vec<i64> = match to {
            OffsetReset::Query(query) => {
                let queries = partitions.iter().map(|&partition| (partition, query)).collect();
                let found = self.find_offsets(queries).await?;
                found.into_iter().map(|found| Ok(found?.offset)).collect::<Result<_>>()?
            }
            OffsetReset::Offset(offset) => {
                let statuses = self.partition_statuses(partitions.clone()).await?;
                statuses.iter().try_for_each(|status| BrokerError::check_offset(offset, status))?;
                vec![offset; partitions.len()]
            }
        };
        let owned_id = id.to_owned();
        self.visit_group(id, move |visit| {
            check_known_or_valid(&owned_id, visit)?;
            check_empty(visit)?;
            visit.check_room_for(partitions.iter().map(|partition| partition.key))?;
            partitions
                .iter()
                .zip(&offsets)
                .try_for_each(|(partition, &offset)| visit.commit(partition.key, offset.into()))?;
            Ok(offsets)
        })
        .await
    }

    pub(super) async fn map_groups<T: Send + 'static>(
        &self,
        map: fn(&Arc<str>, &Visit<'_>) -> T,
    ) -> Result<Vec<T>> {
        let job = async move |shard: Rc<Shard>| {
            let mut mapped = Vec::new();
            let visited = shard.visit_all_groups(|id, visit| {
                mapped.extend(check_exists(id, visit).ok().map(|()| map(id, visit)));
            });
            visited.await.map(|()| mapped)
        };
        let by_shard = self.ask_all(job).await?.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(by_shard.into_iter().flatten().collect())
    }

    async fn fill_in_statuses(&self, offsets: Vec<&mut GroupOffset>) -> Result<()> {
        let partitions =
            offsets.iter().map(|offset| offset.topic.partition(offset.partition as i32));
        let statuses = self.partition_statuses(partitions.collect::<Result<_>>()?).await?;
        offsets.into_iter().zip(statuses).for_each(|(offset, status)| offset.status = status);
        Ok(())
    }
}

pub(super) fn check_exists(id: &str, visit: &Visit<'_>) -> Result<(), GroupError> {
    let exists = visit.member_count() > 0 || !visit.offsets().is_empty();
    exists.then_some(()).ok_or_else(|| GroupError::UnknownGroup(id.to_owned()))
}

/// Only Kafka's clients can bring in an id that breaks the native rule.
fn check_known_or_valid(id: &str, visit: &Visit<'_>) -> Result<(), GroupError> {
    check_exists(id, visit).or_else(|_| check_id("group", id).map(drop))
}

fn check_empty(visit: &Visit<'_>) -> Result<(), GroupError> {
    match visit.member_count() {
        0 => Ok(()),
        count => Err(GroupError::NotEmpty(count)),
    }
}

/// All but the partitions' extents, which other shards know.
fn describe(id: &Arc<str>, visit: &Visit<'_>) -> GroupDescription {
    let (generation, members): (_, Vec<_>) = match visit.classic() {
        Some(classic) => (classic.summary().generation, assigned(classic, visit.catalog)),
        None => {
            let members = visit.membership.members().iter();
            (visit.membership.generation, members.map(|(id, it)| (id, it.held.clone())).collect())
        }
    };
    let held = members.iter().flat_map(|(_, held)| held);
    let offsets =
        held.chain(visit.offsets().keys()).collect::<BTreeSet<_>>().into_iter().filter_map(|key| {
            Some(GroupOffset {
                topic: visit.catalog.topic_by_id(key.topic)?.clone(),
                partition: key.partition,
                committed: visit.offset(*key),
                status: PartitionStatus::default(),
            })
        });
    let members = members.iter().map(|(id, held)| MemberDescription {
        id: Arc::clone(id),
        topics: by_topic(visit.catalog, held, |_| ()),
    });
    GroupDescription {
        id: id.clone(),
        state: visit.state(),
        generation,
        members: members.collect(),
        offsets: offsets.collect(),
    }
}

/// Each member with the partitions that its leader last gave it, if it is a consumer.
fn assigned<'a>(classic: &'a Classic, catalog: &Catalog) -> Vec<(&'a Arc<str>, Vec<PartitionKey>)> {
    let is_consumer = *classic.summary().protocol_type == *consumer_protocol::PROTOCOL_TYPE;
    let members = classic.members().iter().map(|(id, member)| {
        let topics = consumer_protocol::read_assignment(&member.assignment).filter(|_| is_consumer);
        let mut keys = BTreeSet::new();
        for (name, numbers) in topics.unwrap_or_default() {
            let Ok(topic) = catalog.topic(name) else { continue };
            let known = numbers.into_iter().filter(|&number| number < topic.partition_count);
            keys.extend(known.map(|partition| PartitionKey { topic: topic.id, partition }));
        }
        (id, Vec::from_iter(keys))
    });
    members.collect()
}
