//! What may be deleted: the topics' policies, as storage asks for them, and deleting on request.

use std::sync::Arc;

use super::catalog::CATALOG_LOG;
use super::error::Result;
use super::groups::GROUP_LOGS;
use super::handle::{Shared, gather};
use super::ingest::MARKS_TOPIC;
use super::keys::{self, KEY_TOPICS};
use super::schedule::TIMERS_TOPIC;
use super::shard::Shard;
use super::{Broker, BrokerError, PartitionRef};
use crate::storage::{LogGroup, PartitionKey, Policy, Topics};

/// Tombstones in the broker's own logs need only outlast the loading of those logs at start-up.
const INTERNAL_POLICY: Policy = Policy {
    retention_ms: None,
    retention_bytes: None,
    tombstone_retention_ms: Some(600_000),
    compaction_lag_ms_min: 0,
    compaction_lag_ms_max: None,
};

pub(super) struct Policies(pub(super) Arc<Shared>);

impl Topics for Policies {
    fn to_clean(&self) -> Vec<(u32, u32)> {
        let catalog = self.0.catalog.load();
        let topics = catalog.topics().filter(|topic| topic.config.policy() != Policy::default());
        let topics = topics.map(|topic| (topic.id, topic.partition_count));
        let by_group = [MARKS_TOPIC, TIMERS_TOPIC].map(|id| (id, LogGroup::COUNT as u32));
        topics
            .chain([(CATALOG_LOG.key.topic, 1), GROUP_LOGS])
            .chain(by_group)
            .chain(KEY_TOPICS)
            .collect()
    }

    fn policy(&self, topic: u32) -> Option<Policy> {
        if topic == TIMERS_TOPIC {
            // Tombstones are too small to make the log look worth compacting.
            return Some(Policy { compaction_lag_ms_max: Some(3_600_000), ..INTERNAL_POLICY });
        }
        if topic < PartitionKey::FIRST_USER_TOPIC {
            return keys::policy(topic, &self.0.settings).or(Some(INTERNAL_POLICY));
        }
        self.0.catalog.load().topic_by_id(topic).map(|topic| topic.config.policy())
    }
}

impl Broker {
    /// Durably deletes each partition's records before an offset, or all of them for `None`.
    /// Returns each one's start offset.
    pub async fn delete_records(
        &self,
        partitions: Vec<(PartitionRef, Option<i64>)>,
    ) -> Result<Vec<Result<i64>>> {
        let parts =
            self.by_shard(partitions.into_iter().enumerate(), |(_, (partition, _))| *partition);
        let ask = |(shard, items): (usize, Vec<_>)| {
            self.ask(shard, async move |shard| shard.delete_records(items).await)
        };
        gather(parts.into_iter().map(ask).collect()).await
    }
}

impl Shard {
    async fn delete_records(
        &self,
        items: Vec<(usize, (PartitionRef, Option<i64>))>,
    ) -> Vec<(usize, Result<i64>)> {
        let check =
            |&(_, (PartitionRef { key, .. }, before)): &(usize, (PartitionRef, Option<i64>))| {
                self.check_writable()?;
                self.check_exists(key)?;
                let status = self.log.status(key);
                let offset = before.unwrap_or(status.end_offset);
                // What is deleted already is no error.
                if !(0..status.start_offset).contains(&offset) {
                    BrokerError::check_offset(offset, &status)?;
                }
                Ok((key, offset))
            };
        let checked: Vec<Result<_>> = items.iter().map(check).collect();
        let deleted = self.log.delete_before(checked.iter().flatten().copied()).await;
        let deleted = deleted.map_err(|error| self.explain(error));
        let outcomes = checked.into_iter().map(|checked| {
            let (key, _) = checked?;
            deleted
                .clone()
                .and_then(|()| self.check_exists(key))
                .map(|()| self.log.status(key).start_offset)
        });
        items.iter().map(|(index, _)| *index).zip(outcomes).collect()
    }
}
