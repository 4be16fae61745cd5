//! Consumer groups, in all versions.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Native;
use super::v2::offsets_of_known;
use crate::broker::{BrokerError, Committer, JoinGroup};
use crate::wire::{ErrorCode, Status, v1, v2};

/// Versions 0 and 1 cannot choose their own.
const V1_SESSION_TIMEOUT: Duration = Duration::from_secs(30);

const DONE: v1::Done = v1::Done { error: ErrorCode::NONE };

impl Native<'_> {
    pub(super) async fn commit_v1(&self, request: v1::OffsetCommit) -> Result<v1::Done, Status> {
        let partition =
            self.broker.catalog().topic(&request.topic)?.partition(request.partition)?;
        let offsets = vec![(partition, request.offset)];
        let outcomes =
            self.broker.commit_offsets(&request.group, Committer::Unchecked, offsets).await?;
        outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(DONE)
    }

    pub(super) async fn commit_v2(&self, request: v2::OffsetCommit) -> Result<v2::Offsets, Status> {
        let committer = request.member.map_or(Committer::Outsider, |id| Committer::Member {
            id: id.to_string(),
            generation: request.generation,
        });
        let commit =
            async |offsets| self.broker.commit_offsets(&request.group, committer, offsets).await;
        offsets_of_known(self.resolve(&request.topics), commit).await
    }

    pub(super) async fn committed_v1(
        &self,
        request: v1::OffsetFetch,
    ) -> Result<v1::Committed, Status> {
        let partition =
            self.broker.catalog().topic(&request.topic)?.partition(request.partition)?;
        let offset =
            self.broker.committed_offsets(&request.group, vec![partition]).await?.pop().flatten();
        Ok(v1::Committed { error: ErrorCode::NONE, offset: offset.unwrap_or(-1) })
    }

    pub(super) async fn committed_v2(
        &self,
        request: v2::OffsetFetch,
    ) -> Result<v2::Offsets, Status> {
        offsets_of_known(self.resolve(&request.topics), async |known| {
            let partitions = known.into_iter().map(|(partition, _)| partition).collect();
            let offsets = self.broker.committed_offsets(&request.group, partitions).await?;
            Ok(offsets.into_iter().map(|offset| Ok(offset.unwrap_or(-1))).collect())
        })
        .await
    }

    pub(super) async fn join_v1(&self, request: v1::JoinGroup) -> Result<v1::Joined, Status> {
        let catalog = self.broker.catalog();
        request.topics.iter().try_for_each(|name| catalog.topic(name).map(drop))?;
        let join = JoinGroup {
            group: &request.group,
            member: &request.member,
            topics: request.topics.iter().map(|name| &**name).collect(),
            session_timeout: V1_SESSION_TIMEOUT,
            by_number: true,
        };
        let joined = self.broker.join_group(join).await?;
        let partitions = joined.topics.iter().flat_map(|(_, partitions)| partitions);
        let numbers: BTreeSet<_> = partitions.map(|(partition, _)| *partition as i32).collect();
        Ok(v1::Joined {
            error: ErrorCode::NONE,
            generation: joined.generation,
            partitions: Vec::from_iter(numbers),
        })
    }

    pub(super) async fn join_v2(&self, request: v2::JoinGroup) -> Result<v2::Joined, Status> {
        let join = JoinGroup {
            group: &request.group,
            member: &request.member,
            topics: request.topics.iter().map(|name| &**name).collect(),
            session_timeout: Duration::from_millis(request.session_timeout_ms.max(0) as u64),
            by_number: false,
        };
        let joined = self.broker.join_group(join).await?;
        let position = |(partition, committed): (u32, Option<i64>)| v2::Position {
            partition: partition as i32,
            at: committed.unwrap_or(-1),
        };
        let topics = joined.topics.into_iter().map(|(name, partitions)| v2::TopicPositions {
            name: (*name).into(),
            partitions: partitions.into_iter().map(position).collect(),
        });
        Ok(v2::Joined {
            status: Status::default(),
            generation: joined.generation,
            topics: topics.collect(),
        })
    }
}

/// The reply of a request that returns nothing, in any version.
pub(super) fn done<T: Default>(outcome: Result<(), BrokerError>) -> Result<T, Status> {
    Ok(outcome.map(|()| T::default())?)
}
