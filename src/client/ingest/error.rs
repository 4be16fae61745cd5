//! What can go wrong in ingestion.

use super::ErrorKind;

const GRPC_UNAVAILABLE: u32 = 14;

/// Why a call failed. The first five leave the producer as it was. The others end it: each later
/// call fails the same way, and what was not acknowledged may or may not be stored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The window is full or the producer is reconnecting. Await `wait_ready`, and try again.
    #[error("the producer is not ready for another invocation")]
    NotReady,
    /// Offsets must rise strictly.
    #[error("offset {offset} is not above {last_sent}, the last that was sent")]
    OffsetNotIncreasing {
        /// What the caller gave.
        offset: u64,
        /// What it must exceed.
        last_sent: u64,
    },
    /// An acknowledgement was awaited for an offset beyond the last that was sent.
    #[error("offset {0} has not been sent")]
    NotSent(u64),
    /// No server takes an invocation of this many bytes.
    #[error("the invocation has {0} bytes, and the limit is 32 MiB")]
    TooLarge(usize),
    /// A setting or a producer id cannot be used.
    #[error("{0}")]
    Setting(&'static str),
    /// The server ended the stream with an error.
    #[error("{message} ({kind:?}{})", .offset.map(|at| format!(" at offset {at}")).unwrap_or_default())]
    Refused {
        /// What a program should act on. A fenced producer gets [`ErrorKind::GoAway`].
        kind: ErrorKind,
        /// The invocation that was refused, if it was one.
        offset: Option<u64>,
        /// The server's words.
        message: String,
    },
    /// The call failed in gRPC itself.
    #[error("{message} (gRPC status {code})")]
    Status {
        /// gRPC's status code.
        code: u32,
        /// The server's words.
        message: String,
    },
    /// The server could not be reached, closed the connection or fell silent.
    #[error("no connection to a server at {address}: {cause}")]
    Connection {
        /// The URL's host and port.
        address: String,
        /// What happened.
        cause: String,
    },
    /// What came back is not the ingestion protocol.
    #[error("the reply is not in the ingestion protocol: {0}")]
    Protocol(String),
    /// There was no progress for the retry timeout. Holds the last failure on the way, if any.
    #[error("timed out{}", .0.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default())]
    TimedOut(Option<Box<Error>>),
    /// The runtime that the producer was started on has ended.
    #[error("the producer has stopped")]
    Stopped,
}

impl Error {
    /// Whether a new stream may succeed.
    pub(super) fn is_retriable(&self) -> bool {
        matches!(
            self,
            Self::Connection { .. }
                | Self::Status { code: GRPC_UNAVAILABLE, .. }
                | Self::Refused { kind: ErrorKind::ShuttingDown | ErrorKind::Unknown, .. }
        )
    }
}
