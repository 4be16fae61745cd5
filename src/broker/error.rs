//! Why the broker did not do something. Each protocol maps these to its own codes.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::{GroupError, PartitionStatus};
use crate::record::InvalidBatch;
use crate::storage::{AppendError, SequenceError, StorageError};

pub(super) type Result<T, E = BrokerError> = std::result::Result<T, E>;

/// A refusal or a failure, with a message that is fit to show to the client.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BrokerError {
    /// The name breaks the rules for topic names.
    #[error(
        "{0:?} is not a topic name: use 1 to 249 letters, digits, dots, underscores and hyphens, \
         other than \".\" and \"..\""
    )]
    InvalidTopicName(Arc<str>),
    /// The name is that of a topic with the broker's own state.
    #[error("topic {0:?} is the broker's own, and can only be read, by Kafka clients")]
    InternalTopic(Arc<str>),
    /// There is no such topic.
    #[error("topic {0:?} does not exist")]
    UnknownTopic(Arc<str>),
    /// No topic has the id, or has it any more.
    #[error("no topic has that id")]
    UnknownTopicId,
    /// The topic was deleted while the request was under way.
    #[error("the topic has been deleted")]
    TopicDeleted,
    /// The topic has no such partition.
    #[error(
        "topic {topic:?} has no partition {partition}: it has {partition_count}, counted from 0"
    )]
    UnknownPartition {
        /// The topic.
        topic: Arc<str>,
        /// The partition that was asked for.
        partition: i32,
        /// How many it has.
        partition_count: u32,
    },
    /// The name is taken.
    #[error("topic {0:?} already exists")]
    TopicExists(String),
    /// The count is zero, too high, or lower than the topic has.
    #[error("{0}")]
    InvalidPartitionCount(String),
    /// There are not that many nodes.
    #[error(
        "the replication factor is {requested}, but it must be from 1 to the number of nodes, \
         which is {node_count}"
    )]
    InvalidReplicationFactor {
        /// The factor that was asked for.
        requested: i64,
        /// How many nodes there are.
        node_count: u16,
    },
    /// A topic setting is unknown, or its value is not allowed.
    #[error("{0}")]
    InvalidConfig(String),
    /// The batch is malformed.
    #[error(transparent)]
    InvalidBatch(#[from] InvalidBatch),
    /// The batch is above the topic's `max.message.bytes`.
    #[error(
        "the batch has {size_bytes} bytes, but the topic's max.message.bytes is {size_bytes_max}"
    )]
    BatchTooLarge {
        /// Its size.
        size_bytes: usize,
        /// The limit.
        size_bytes_max: usize,
    },
    /// Compaction could not tell what replaces such a record.
    #[error("the topic is compacted, so every record needs a key")]
    KeyRequired,
    /// A record's timestamp is too far from the broker's clock.
    #[error(
        "a record has the timestamp {timestamp_ms}, but the topic's message.timestamp.before.max.ms \
         and message.timestamp.after.max.ms now allow {} to {}",
        allowed_ms.start(), allowed_ms.end()
    )]
    InvalidTimestamp {
        /// The timestamp.
        timestamp_ms: i64,
        /// What the topic would have taken.
        allowed_ms: RangeInclusive<i64>,
    },
    /// The batch is out of its producer's order. Nothing was stored.
    #[error(transparent)]
    Sequence(#[from] SequenceError),
    /// The offset is not in the partition, nor at its end.
    #[error("offset {offset} is out of range: the partition starts at {} and ends at {}", range.start, range.end)]
    OffsetOutOfRange {
        /// The offset that was asked for.
        offset: i64,
        /// What the partition holds.
        range: Range<i64>,
    },
    /// This part of a request is past a limit on the whole. It can be sent again by itself.
    #[error("{0}")]
    TooMuchWork(&'static str),
    /// The memory for something that the broker must remember is used up. Nothing was stored.
    #[error("{0}")]
    NoRoom(&'static str),
    /// The stream must stop. Nothing was stored.
    #[error("a newer stream has the same producer id")]
    Fenced,
    /// A consumer group refused.
    #[error(transparent)]
    Group(#[from] GroupError),
    /// Nothing was stored. Writes work again by themselves once there is space.
    #[error("the broker's disk is nearly full: free some space, or delete records or topics")]
    StorageFull,
    /// Stored records fail their checksums.
    #[error(
        "offsets {} to {} of partition {partition} of topic {topic:?} are damaged in {file}",
        offsets.start, offsets.end - 1
    )]
    DamagedRecords {
        /// The topic.
        topic: Arc<str>,
        /// The partition.
        partition: u32,
        /// They are within this range.
        offsets: Range<i64>,
        /// The file's name in the data directory.
        file: String,
    },
    /// The disk failed. A write that gets this may have been stored or not.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The broker is stopping. A write that gets this may have been stored or not.
    #[error("the broker is shutting down")]
    ShuttingDown,
}

impl From<AppendError> for BrokerError {
    fn from(error: AppendError) -> Self {
        match error {
            AppendError::Sequence(error) => error.into(),
            AppendError::Full => Self::StorageFull,
            AppendError::Failed(error) => error.into(),
        }
    }
}

impl BrokerError {
    /// Fails unless `offset` is in the partition or at its end.
    pub(super) fn check_offset(offset: i64, status: &PartitionStatus) -> Result<()> {
        let range = status.start_offset..status.end_offset;
        let is_within = (range.start..=range.end).contains(&offset);
        is_within.then_some(()).ok_or(Self::OffsetOutOfRange { offset, range })
    }
}

/// At most the first 300 bytes of a client's text, to quote in an error.
pub(super) fn excerpt(text: &str) -> Arc<str> {
    text[..text.floor_char_boundary(300)].into()
}
