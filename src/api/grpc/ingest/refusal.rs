//! Why a stream ends early, in the terms of its Error message.

use std::fmt::Display;

use crate::broker::BrokerError;
use crate::proto::ingestion::{Error, ErrorKind};

pub(super) type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Refusal(pub(super) Box<Error>);

impl Refusal {
    #[cold]
    fn new(kind: ErrorKind, message: impl Display) -> Self {
        let (kind, message) = (kind.into(), message.to_string());
        Self(Box::new(Error { invocation_offset: None, kind, message }))
    }

    /// The client has broken the protocol.
    pub(super) fn go_away(message: impl Display) -> Self {
        Self::new(ErrorKind::GoAway, message)
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self::new(ErrorKind::BadRequest, message)
    }

    /// A service has no topic, and none could be created.
    pub(super) fn no_topic(error: BrokerError) -> Self {
        match error {
            BrokerError::ShuttingDown | BrokerError::StorageFull | BrokerError::Storage(_) => {
                error.into()
            }
            _ => Self::new(ErrorKind::NotFound, error),
        }
    }

    /// Blames the invocation at `offset`, if this is a kind that one can be blamed for.
    pub(super) fn at(mut self, offset: u64) -> Self {
        if matches!(self.0.kind(), ErrorKind::BadRequest | ErrorKind::NotFound) {
            self.0.invocation_offset = Some(offset);
        }
        self
    }
}

impl From<BrokerError> for Refusal {
    fn from(error: BrokerError) -> Self {
        use BrokerError::*;
        let kind = match error {
            ShuttingDown => ErrorKind::ShuttingDown,
            Fenced => ErrorKind::GoAway,
            UnknownTopic(_) | UnknownTopicId | TopicDeleted => ErrorKind::NotFound,
            InvalidBatch(_) | BatchTooLarge { .. } | KeyRequired | InvalidTimestamp { .. } => {
                ErrorKind::BadRequest
            }
            _ => ErrorKind::Unknown,
        };
        Self::new(kind, error)
    }
}

impl From<prost::DecodeError> for Refusal {
    fn from(error: prost::DecodeError) -> Self {
        Self::go_away(error)
    }
}
