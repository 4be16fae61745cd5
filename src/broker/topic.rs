//! A topic, as the catalog describes it.

use std::sync::Arc;

use super::error::{Result, excerpt};
use super::{BrokerError, TopicConfig};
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
}

impl Topic {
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

    /// All the topic's partitions, in order.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionRef> {
        (0..self.partition_count).map(|number| PartitionRef::new(self.id, self.first_group, number))
    }
}

pub(super) fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !matches!(name, "" | "." | "..") && name.len() <= NAME_BYTES_MAX && name.bytes().all(allowed)
    {
        return Ok(());
    }
    Err(BrokerError::InvalidTopicName(excerpt(name)))
}
