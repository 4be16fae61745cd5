//! What can go wrong in a client.

use std::io;
use std::sync::Arc;

use crate::record::InvalidBatch;
use crate::wire::{ErrorCode, Name, Status};

/// Why a call or a delivery failed. A record that failed is not stored, and never will be, unless
/// its error is [`Error::Unconfirmed`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker could not be reached, closed the connection or fell silent.
    #[error("no connection to a broker at {address}: {cause}")]
    Connection {
        /// As the caller gave it.
        address: Arc<str>,
        /// What the socket reported.
        cause: Arc<io::Error>,
    },
    /// What came back is not the native protocol.
    #[error("the reply is not in StreamFlow's native protocol: {0}")]
    Protocol(String),
    /// The broker answered with an error.
    #[error("{message}")]
    Refused {
        /// What a program should act on.
        code: ErrorCode,
        /// The broker's words.
        message: String,
    },
    /// The record does not fit in a batch of its topic.
    #[error("the record needs {bytes} bytes, and the topic's max.message.bytes is {bytes_max}")]
    RecordTooLarge {
        /// The record in a batch of its own.
        bytes: usize,
        /// The topic's limit.
        bytes_max: usize,
    },
    /// The record names a partition that its topic does not have.
    #[error("there is no partition {partition}: the topic has {partition_count}, counted from 0")]
    NoSuchPartition {
        /// What was asked for.
        partition: u32,
        /// What there is.
        partition_count: u32,
    },
    /// The time allowed ran out. Holds the last failure on the way, if there was one.
    #[error("timed out{}", .0.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default())]
    TimedOut(Option<Box<Error>>),
    /// The record was sent and may be stored, but no acknowledgement came.
    #[error("{0} (the record may or may not be stored)")]
    Unconfirmed(Box<Error>),
    /// A partition cannot be read. Polling tries the same offset again, until a seek moves it.
    #[error("cannot read partition {partition} of {topic} at offset {offset}: {cause}")]
    Unreadable {
        /// The partition's topic.
        topic: Name,
        /// The partition.
        partition: u32,
        /// The first offset that was not delivered.
        offset: i64,
        /// [`Error::Refused`] or [`Error::Damaged`].
        cause: Box<Error>,
    },
    /// A fetched batch failed its checks.
    #[error(transparent)]
    Damaged(#[from] InvalidBatch),
    /// The runtime that the producer was started on, or a member's heartbeat thread, has ended.
    #[error("the client has stopped")]
    Stopped,
    /// The system refused what a member's heartbeats need.
    #[error("cannot start the thread for heartbeats: {0}")]
    NoThread(Arc<io::Error>),
    /// The call does not fit what the consumer is doing.
    #[error("{0}")]
    Usage(&'static str),
}

impl Error {
    /// The broker's error code, if a refusal is behind this error.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::TimedOut(Some(cause))
            | Self::Unconfirmed(cause)
            | Self::Unreadable { cause, .. } => cause.code(),
            _ => None,
        }
    }

    /// Whether the group refused a commit because the partition is not, or no longer, the
    /// consumer's. Its next reader gets the uncommitted records again.
    pub fn is_fenced(&self) -> bool {
        matches!(self.code(), Some(ErrorCode::UNKNOWN_MEMBER | ErrorCode::REJOIN_GROUP))
    }

    /// Whether the same request may succeed in a moment.
    pub(super) fn is_retriable(&self) -> bool {
        matches!(
            self,
            Self::Connection { .. }
                | Self::Refused {
                    code: ErrorCode::LEADER_NOT_AVAILABLE
                        | ErrorCode::NOT_LEADER_FOR_PARTITION
                        | ErrorCode::REQUEST_TIMED_OUT,
                    ..
                }
        )
    }

    pub(super) fn check(status: &Status) -> Result<(), Self> {
        if status.is_ok() {
            return Ok(());
        }
        Err(Self::Refused { code: status.code, message: status.message.to_string() })
    }

    pub(super) fn timed_out(cause: Option<Self>) -> Self {
        Self::TimedOut(cause.map(Box::new))
    }

    pub(super) fn mismatched_reply() -> Self {
        Self::Protocol("it does not list what the request did".to_owned())
    }
}
