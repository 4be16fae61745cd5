//! How a call ends.

use std::fmt::Display;

use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// Encoded, it still fits the 8 KiB of headers that clients accept.
const MESSAGE_BYTES_MAX: usize = 1024;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The gRPC status codes that the broker uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    Cancelled = 1,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(super) struct Status {
    pub(super) code: Code,
    pub(super) message: String,
}

impl Status {
    pub(super) fn new(code: Code, message: impl Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES_MAX));
        Self { code, message }
    }

    pub(super) fn cancelled() -> Self {
        Self::new(Code::Cancelled, "the client has cancelled the call")
    }

    pub(super) fn shutting_down() -> Self {
        Self::new(Code::Unavailable, crate::broker::BrokerError::ShuttingDown)
    }

    pub(super) fn too_slow() -> Self {
        let message = "a large message moved too slowly for the memory that it held";
        Self::new(Code::Unavailable, message)
    }
}

impl From<h2::Error> for Status {
    fn from(error: h2::Error) -> Self {
        Self::new(Code::Cancelled, error)
    }
}

impl From<prost::DecodeError> for Status {
    fn from(error: prost::DecodeError) -> Self {
        Self::new(Code::Internal, error)
    }
}

pub(super) fn trailers(outcome: Result<(), Status>) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    let code = outcome.as_ref().err().map_or(0, |status| status.code as u16);
    trailers.insert("grpc-status", code.into());
    if let Err(Status { message, .. }) = outcome
        && let Ok(text) =
            HeaderValue::try_from(utf8_percent_encode(message.trim(), ESCAPED).to_string())
    {
        trailers.insert("grpc-message", text);
    }
    trailers
}
