//! Which error code each failure gets.

use super::Refusal;
use crate::broker::BrokerError;
use crate::wire::{ErrorCode, Malformed, Status};

impl From<BrokerError> for Status {
    fn from(error: BrokerError) -> Self {
        use BrokerError::*;
        let code = match error {
            UnknownTopic(_) | TopicDeleted | UnknownPartition { .. } => {
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            }
            InvalidTopicName(_)
            | TopicExists(_)
            | InvalidPartitionCount(_)
            | InvalidReplicationFactor { .. }
            | InvalidConfig(_)
            | InvalidBatch(_) => ErrorCode::INVALID_MESSAGE,
            BatchTooLarge { .. } => ErrorCode::INVALID_MESSAGE_SIZE,
            Sequence(_) => ErrorCode::OUT_OF_SEQUENCE,
            OffsetOutOfRange { .. } => ErrorCode::OFFSET_OUT_OF_RANGE,
            StorageFull => ErrorCode::STORAGE_FULL,
            DamagedRecords { .. } | Storage(_) => ErrorCode::UNKNOWN,
            ShuttingDown => ErrorCode::LEADER_NOT_AVAILABLE,
        };
        Self::new(code, error)
    }
}

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::new(ErrorCode::INVALID_MESSAGE, error)
    }
}

/// The reply to a request that the broker does not know.
impl Refusal for Status {
    fn refusal(status: Status) -> Self {
        status
    }
}
