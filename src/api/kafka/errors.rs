//! Which of Kafka's error codes each failure gets. Clients decide by the code whether to retry.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;

use crate::api::causes::Causes;
use crate::broker::{BrokerError, GroupError, LEADER_EPOCH};
use crate::record::InvalidBatch;
use crate::storage::SequenceError;

/// Why one item of a request failed.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Broker(#[from] BrokerError),
    /// Something that only Kafka's protocol can ask for.
    #[error("{1}")]
    Protocol(Code, &'static str),
}

pub(super) type Outcome<T> = Result<T, Failure>;

impl Failure {
    pub(super) fn code(&self) -> i16 {
        match self {
            Self::Broker(error) => code(error),
            Self::Protocol(code, _) => *code,
        }
        .code()
    }
}

/// The code of an outcome, which is 0 for success.
pub(super) fn code_of<T>(outcome: &Outcome<T>) -> i16 {
    outcome.as_ref().err().map_or(0, Failure::code)
}

impl Causes {
    pub(super) fn message<T>(&mut self, outcome: &Outcome<T>) -> Option<StrBytes> {
        self.text(outcome.as_ref().err()?).map(Into::into)
    }
}

/// Fails if the client knows of a later leader than this node does.
pub(super) fn check_epoch(known_epoch: i32) -> Outcome<()> {
    let refusal = Failure::Protocol(Code::UnknownLeaderEpoch, "the leader epoch is not known here");
    (known_epoch <= LEADER_EPOCH).then_some(()).ok_or(refusal)
}

fn code(error: &BrokerError) -> Code {
    use BrokerError::*;
    match error {
        InvalidTopicName(_) | InternalTopic(_) => Code::InvalidTopicException,
        UnknownTopic(_) | TopicDeleted | UnknownPartition { .. } => Code::UnknownTopicOrPartition,
        TooMuchWork(_) => Code::InvalidRequest,
        UnknownTopicId => Code::UnknownTopicId,
        TopicExists(_) => Code::TopicAlreadyExists,
        InvalidPartitionCount(_) => Code::InvalidPartitions,
        InvalidReplicationFactor { .. } => Code::InvalidReplicationFactor,
        InvalidConfig(_) => Code::InvalidConfig,
        InvalidBatch(error) => batch_code(error),
        BatchTooLarge { .. } => Code::MessageTooLarge,
        InvalidTimestamp { .. } => Code::InvalidTimestamp,
        KeyRequired => Code::InvalidRecord,
        Sequence(SequenceError::OutOfOrder { .. }) => Code::OutOfOrderSequenceNumber,
        Sequence(SequenceError::StaleEpoch { .. }) => Code::InvalidProducerEpoch,
        OffsetOutOfRange { .. } => Code::OffsetOutOfRange,
        Group(error) => group_code(error),
        DamagedRecords { .. } => Code::CorruptMessage,
        Fenced => Code::ProducerFenced,
        NoRoom(_) | StorageFull | Storage(_) => Code::KafkaStorageError,
        // Unlike a change of leader, this tells a producer that its batch may have been stored.
        ShuttingDown => Code::RequestTimedOut,
    }
}

fn batch_code(error: &InvalidBatch) -> Code {
    match error {
        InvalidBatch::Checksum => Code::CorruptMessage,
        InvalidBatch::Magic(_) => Code::UnsupportedForMessageFormat,
        InvalidBatch::Codec(_) => Code::UnsupportedCompressionType,
        _ if error.is_too_large() => Code::MessageTooLarge,
        _ => Code::InvalidRecord,
    }
}

fn group_code(error: &GroupError) -> Code {
    use GroupError::*;
    match error {
        InvalidId(_) | IdTooLong => Code::InvalidGroupId,
        InvalidRequest(_) | MixedSubscriptions => Code::InvalidRequest,
        InvalidSessionTimeout => Code::InvalidSessionTimeout,
        UnknownGroup(_) => Code::GroupIdNotFound,
        UnknownMember | NotOwner => Code::UnknownMemberId,
        Rejoin => Code::RebalanceInProgress,
        NotEmpty(_) => Code::NonEmptyGroup,
        Full => Code::CoordinatorNotAvailable,
        OtherProtocol(_) | NoCommonProtocol => Code::InconsistentGroupProtocol,
        ConfirmId(_) => Code::MemberIdRequired,
        WrongGeneration => Code::IllegalGeneration,
        Fenced => Code::FencedInstanceId,
        TooManyMembers => Code::GroupMaxSizeReached,
        MetadataTooLarge => Code::OffsetMetadataTooLarge,
        Subscribed => Code::GroupSubscribedToTopic,
    }
}

/// The code of a coordinator's outcome. A client that is told that this node is not the
/// coordinator looks for it and tries again, which it does after no storage error.
pub(super) fn coordinator_code<T>(outcome: &Result<T, impl Clone + Into<Failure>>) -> i16 {
    use BrokerError::*;
    match outcome.as_ref().map_err(|error| error.clone().into()) {
        Ok(_) => 0,
        Err(Failure::Broker(ShuttingDown | StorageFull | Storage(_) | DamagedRecords { .. })) => {
            Code::NotCoordinator.code()
        }
        Err(failure) => failure.code(),
    }
}
