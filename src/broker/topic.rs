//! A topic, as the catalog describes it.

use std::sync::Arc;

use super::catalog::GROUPS_TOPIC;
use super::config::Timestamps;
use super::error::{Result, excerpt};
use super::{BrokerError, TopicConfig};
use crate::record::ValidBatch;
use crate::runtime;
use crate::storage::{LogGroup, PartitionKey};

/// The same as Kafka's.
const NAME_BYTES_MAX: usize = 249;

/// One version of a topic. Changing the topic makes a new one.
#[derive(Clone, Debug)]
pub struct Topic {
    /// Unique among the topics that exist.
    pub name: Arc<str>,
    /// Never reused, even by a later topic of the same name.
    pub id: u32,
    /// Only ever rises.
    pub partition_count: u32,
    /// What it was created with. A choice among these partitions does not change when it grows.
    pub(super) original_partition_count: u32,
    /// How many nodes hold each partition.
    pub replication_factor: u16,
    /// Its settings.
    pub config: TopicConfig,
    /// Successive partitions are in successive log groups, and so on successive shards.
    pub(super) first_group: LogGroup,
}

/// Says where a partition is. It exists, or did when this was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionRef {
    pub(super) key: PartitionKey,
    pub(super) group: LogGroup,
}

impl PartitionRef {
    pub(super) const fn new(topic: u32, first_group: LogGroup, partition: u32) -> Self {
        let group = LogGroup(first_group.0.wrapping_add(partition as u8));
        Self { key: PartitionKey { topic, partition }, group }
    }

    /// A log group's partition of one of the broker's own topics that has one in each.
    pub(super) const fn of_group(topic: u32, group: LogGroup) -> Self {
        Self::new(topic, LogGroup(0), group.0 as u32)
    }
}

impl Topic {
    /// Whether the topic holds the broker's own state, which only the broker may change.
    pub fn is_internal(&self) -> bool {
        self.id < PartitionKey::FIRST_USER_TOPIC
    }

    /// One of the topic's partitions, by a number that a client gave.
    pub fn partition(&self, partition: i32) -> Result<PartitionRef> {
        match u32::try_from(partition) {
            Ok(number) if number < self.partition_count => {
                Ok(PartitionRef::new(self.id, self.first_group, number))
            }
            _ => Err(BrokerError::UnknownPartition {
                topic: self.name.clone(),
                partition,
                partition_count: self.partition_count,
            }),
        }
    }

    /// Fails if the topic is compacted and not all records have keys.
    pub(super) fn check_keyed(&self, all_keyed: bool) -> Result<()> {
        (all_keyed || !self.config.compacts).then_some(()).ok_or(BrokerError::KeyRequired)
    }

    pub(super) fn check_size(&self, size_bytes: usize) -> Result<()> {
        let size_bytes_max = self.config.batch_bytes_max;
        if size_bytes > size_bytes_max {
            return Err(BrokerError::BatchTooLarge { size_bytes, size_bytes_max });
        }
        Ok(())
    }

    /// The batch as the topic stores it, if its settings allow it.
    pub(super) fn accept(&self, batch: ValidBatch) -> Result<ValidBatch> {
        self.check_keyed(batch.all_keyed())?;
        self.check_size(batch.bytes().len())?;
        match self.config.timestamps {
            Timestamps::Any => Ok(batch),
            Timestamps::AppendTime => Ok(batch.appended_at(runtime::unix_time_ms())),
            Timestamps::Near { before_ms_max, after_ms_max } => {
                let now_ms = runtime::unix_time_ms();
                let allowed_ms =
                    now_ms.saturating_sub(before_ms_max)..=now_ms.saturating_add(after_ms_max);
                match batch
                    .timestamps_ms()
                    .into_iter()
                    .flatten()
                    .find(|ms| !allowed_ms.contains(ms))
                {
                    Some(timestamp_ms) => {
                        Err(BrokerError::InvalidTimestamp { timestamp_ms, allowed_ms })
                    }
                    None => Ok(batch),
                }
            }
        }
    }

    /// All the topic's partitions, in order.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionRef> {
        (0..self.partition_count).map(|number| PartitionRef::new(self.id, self.first_group, number))
    }
}

/// Fails unless a topic may have this name.
pub(crate) fn check_name(name: &str) -> Result<()> {
    if name == &*GROUPS_TOPIC.name {
        return Err(BrokerError::InternalTopic(name.into()));
    }
    is_name(name).then_some(()).ok_or_else(|| BrokerError::InvalidTopicName(excerpt(name)))
}

/// Whether a topic or a schema may be called that.
pub(super) fn is_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !matches!(name, "" | "." | "..") && name.len() <= NAME_BYTES_MAX && name.bytes().all(allowed)
}
