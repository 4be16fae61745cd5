//! Which error code each failure gets.

use super::Refusal;
use crate::api::causes::Causes;
use crate::broker::{BrokerError, GroupError};
use crate::wire::{ErrorCode, Malformed, Status};

impl Causes {
    pub(super) fn status(&mut self, error: BrokerError) -> Status {
        Status::new((&error).into(), self.text(&error).unwrap_or_default())
    }
}

impl From<BrokerError> for Status {
    fn from(error: BrokerError) -> Self {
        Self::new((&error).into(), error)
    }
}

impl From<&BrokerError> for ErrorCode {
    fn from(error: &BrokerError) -> Self {
        use BrokerError::*;
        match error {
            UnknownTopic(_) | UnknownTopicId | TopicDeleted | UnknownPartition { .. } => {
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            }
            InvalidBatch(error) if error.is_too_large() => ErrorCode::INVALID_MESSAGE_SIZE,
            InvalidTopicName(_)
            | TooMuchWork(_)
            | InternalTopic(_)
            | TopicExists(_)
            | InvalidPartitionCount(_)
            | InvalidReplicationFactor { .. }
            | InvalidConfig(_)
            | KeyRequired
            | InvalidTimestamp { .. }
            | InvalidBatch(_) => ErrorCode::INVALID_MESSAGE,
            Group(GroupError::UnknownMember | GroupError::UnknownGroup(_)) => {
                ErrorCode::UNKNOWN_MEMBER
            }
            Group(GroupError::Rejoin | GroupError::NotOwner) => ErrorCode::REJOIN_GROUP,
            Group(GroupError::Full) => ErrorCode::STORAGE_FULL,
            Group(_) => ErrorCode::INVALID_MESSAGE,
            BatchTooLarge { .. } => ErrorCode::INVALID_MESSAGE_SIZE,
            Sequence(_) | Fenced => ErrorCode::OUT_OF_SEQUENCE,
            OffsetOutOfRange { .. } => ErrorCode::OFFSET_OUT_OF_RANGE,
            NoRoom(_) | StorageFull => ErrorCode::STORAGE_FULL,
            DamagedRecords { .. } | Storage(_) => ErrorCode::UNKNOWN,
            ShuttingDown => ErrorCode::LEADER_NOT_AVAILABLE,
        }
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
