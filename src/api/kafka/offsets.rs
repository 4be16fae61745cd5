//! Committing, fetching and deleting a group's offsets.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    GroupId, OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse, TopicName,
};

use super::Kafka;
use super::call::{Call, Refused, text};
use super::errors::coordinator_code;
use super::group_admin::{check_group_count, each_group};
use super::groups::identity;
use super::partitions::{resolve, serve_sound};
use crate::broker::{BrokerError, COMMIT_METADATA_BYTES_MAX, Commit, Committer, GroupError};

/// The partitions that a request asks one group about, each once. `None` stands for all.
type Wanted = Option<BTreeMap<TopicName, BTreeSet<i32>>>;

impl Kafka<'_> {
    pub(super) async fn offset_commit(
        &self,
        call: &Call<'_>,
        request: OffsetCommitRequest,
    ) -> Result<(), Refused> {
        let identity = identity(&request.member_id, &request.group_instance_id);
        let committer = match request.generation_id_or_member_epoch {
            ..0 if identity.member.is_empty() => Committer::Outsider,
            generation => Committer::Classic(identity, generation),
        };
        let catalog = self.broker.catalog();
        let commits = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|given| {
                let metadata = given.committed_metadata.as_deref().filter(|text| !text.is_empty());
                let commit = Commit {
                    offset: given.committed_offset,
                    leader_epoch: given.committed_leader_epoch,
                    metadata: metadata.map(Into::into).unwrap_or_default(),
                };
                Ok((resolve(&catalog, &topic.name, given.partition_index)?, commit))
            })
        });
        let store = async |commits| {
            match self.broker.store_commits(&request.group_id, committer, commits).await {
                // This is how Kafka tells an outsider that the group has members.
                Err(BrokerError::Group(GroupError::OtherProtocol(_))) => {
                    Err(GroupError::UnknownMember.into())
                }
                outcome => outcome,
            }
        };
        let mut next = serve_sound(commits, store).await;

        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|given| {
                OffsetCommitResponsePartition::default()
                    .with_partition_index(given.partition_index)
                    .with_error_code(coordinator_code(&next()))
            });
            OffsetCommitResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        call.reply(&OffsetCommitResponse::default().with_topics(topics.collect()))
    }

    pub(super) async fn offset_fetch(
        &self,
        call: &Call<'_>,
        request: OffsetFetchRequest,
    ) -> Result<(), Refused> {
        check_group_count(request.groups.len())?;
        let wanted = wanted_by_group(request, call.version());
        let size_bytes = async |(group, wanted): (&GroupId, &Wanted)| {
            let count = wanted.as_ref().map(|topics| topics.values().map(BTreeSet::len).sum());
            let asked_bytes = count.map_or(usize::MAX, |n: usize| n * COMMIT_METADATA_BYTES_MAX);
            asked_bytes.min(self.broker.group_size_bytes(group).await.unwrap_or(0))
        };
        // It is held as fetched, as a response, and encoded.
        let size_bytes = 3 * each_group(&wanted, size_bytes).await.iter().sum::<usize>();
        self.reserve_group_reply(call, size_bytes).await;

        let mut groups = each_group(wanted, |(id, wanted)| self.fetch_offsets(id, wanted)).await;
        match groups.pop_if(|_| call.version() < 8) {
            Some(group) => call.reply(&single_group_response(group)),
            None => call.reply(&OffsetFetchResponse::default().with_groups(groups)),
        }
    }

    /// A partition that does not exist has no offset, which is not an error.
    async fn fetch_offsets(&self, group: GroupId, wanted: Wanted) -> OffsetFetchResponseGroup {
        let catalog = self.broker.catalog();
        let known = wanted.as_ref().map(|topics| {
            let topics = topics
                .iter()
                .filter_map(|(name, it)| Some((catalog.readable_topic(name).ok()?, it)));
            let known = topics.flat_map(|(topic, it)| it.iter().flat_map(|&n| topic.partition(n)));
            known.collect()
        });
        let stored = self.broker.stored_commits(&group, known).await;
        let code = coordinator_code(&stored);

        let mut topics = BTreeMap::<TopicName, BTreeMap<i32, Commit>>::new();
        for (name, numbers) in wanted.into_iter().flatten() {
            topics.insert(name, numbers.into_iter().map(|n| (n, Commit::from(-1))).collect());
        }
        for (name, commits) in stored.unwrap_or_default() {
            let commits = commits.into_iter().map(|(number, commit)| (number as i32, commit));
            topics.entry(text(&name).into()).or_default().extend(commits);
        }
        let topics = topics.into_iter().map(|(name, commits)| {
            let partitions = commits.into_iter().map(|(number, commit)| {
                OffsetFetchResponsePartitions::default()
                    .with_partition_index(number)
                    .with_committed_offset(commit.offset)
                    .with_committed_leader_epoch(commit.leader_epoch)
                    .with_metadata(Some(text(&commit.metadata)))
                    .with_error_code(code)
            });
            OffsetFetchResponseTopics::default()
                .with_name(name)
                .with_partitions(partitions.collect())
        });
        OffsetFetchResponseGroup::default()
            .with_group_id(group)
            .with_error_code(code)
            .with_topics(topics.collect())
    }

    pub(super) async fn offset_delete(
        &self,
        call: &Call<'_>,
        request: OffsetDeleteRequest,
    ) -> Result<(), Refused> {
        let catalog = self.broker.catalog();
        let partitions = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| resolve(&catalog, &topic.name, it.partition_index))
        });
        let mut code = 0;
        let delete = async |partitions| {
            let outcome = self.broker.delete_offsets(&request.group_id, partitions).await;
            code = coordinator_code(&outcome);
            outcome
        };
        let mut next = serve_sound(partitions, delete).await;

        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|wanted| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(wanted.partition_index)
                    .with_error_code(coordinator_code(&next()))
            });
            OffsetDeleteResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        let response = OffsetDeleteResponse::default().with_topics(topics.collect());
        drop(next);
        call.reply(&response.with_error_code(code))
    }
}

/// Merges whatever a request repeats, so that the reply has no offset twice.
fn wanted_by_group(request: OffsetFetchRequest, version: i16) -> BTreeMap<GroupId, Wanted> {
    let mut wanted = BTreeMap::<GroupId, Wanted>::new();
    let mut add = |group, topics: Option<Vec<(TopicName, Vec<i32>)>>| {
        let merged = wanted.entry(group).or_insert(Some(BTreeMap::new()));
        let (Some(merged), Some(topics)) = (merged.as_mut(), topics) else { return *merged = None };
        topics.into_iter().for_each(|(name, it)| merged.entry(name).or_default().extend(it));
    };
    if version < 8 {
        let topics = request.topics.map(|it| it.into_iter().map(|t| (t.name, t.partition_indexes)));
        add(request.group_id, topics.map(Iterator::collect));
    }
    for group in request.groups {
        let topics = group.topics.map(|it| it.into_iter().map(|t| (t.name, t.partition_indexes)));
        add(group.group_id, topics.map(Iterator::collect));
    }
    wanted
}

/// The layout of versions up to 7.
fn single_group_response(group: OffsetFetchResponseGroup) -> OffsetFetchResponse {
    let topics = group.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_metadata(partition.metadata)
                .with_error_code(partition.error_code)
        });
        OffsetFetchResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_error_code(group.error_code).with_topics(topics.collect())
}
