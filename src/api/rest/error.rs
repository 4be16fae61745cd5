//! Errors as `{"status", "error", "message"}`.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

use crate::broker::{BrokerError, GroupError, SchemaError};

/// A message can quote the client's input, which can be megabytes.
const MESSAGE_BYTES_MAX: usize = 1000;

pub(super) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    message: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        let mut message = message.to_string();
        if message.len() > MESSAGE_BYTES_MAX {
            // The end says what was expected, and where.
            let start = &message[..message.floor_char_boundary(MESSAGE_BYTES_MAX / 2)];
            let end = &message[message.ceil_char_boundary(message.len() - MESSAGE_BYTES_MAX / 2)..];
            message = format!("{start}…{end}");
        }
        Self { status, message }
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub(super) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// The same error, led by what it is about.
    pub(super) fn about(self, subject: impl Display) -> Self {
        Self::new(self.status, format_args!("{subject}: {self}"))
    }
}

impl From<BrokerError> for ApiError {
    fn from(error: BrokerError) -> Self {
        use BrokerError::*;
        let status = match error {
            UnknownTopic(_) | UnknownTopicId | TopicDeleted | UnknownPartition { .. } => {
                StatusCode::NOT_FOUND
            }
            TopicExists(_) | Fenced => StatusCode::CONFLICT,
            InvalidTopicName(_)
            | TooMuchWork(_)
            | InternalTopic(_)
            | InvalidPartitionCount(_)
            | InvalidReplicationFactor { .. }
            | InvalidConfig(_)
            | KeyRequired
            | InvalidTimestamp { .. }
            | InvalidBatch(_)
            | Sequence(_)
            | OffsetOutOfRange { .. } => StatusCode::BAD_REQUEST,
            Group(GroupError::UnknownGroup(_)) => StatusCode::NOT_FOUND,
            Group(GroupError::NotEmpty(_)) => StatusCode::CONFLICT,
            Group(GroupError::Full) => StatusCode::INSUFFICIENT_STORAGE,
            Group(_) => StatusCode::BAD_REQUEST,
            BatchTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            NoRoom(_) | StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            DamagedRecords { .. } | Storage(_) => StatusCode::INTERNAL_SERVER_ERROR,
            ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

impl From<SchemaError> for ApiError {
    fn from(error: SchemaError) -> Self {
        match error {
            SchemaError::InvalidName(_) | SchemaError::Invalid(_) => Self::bad_request(error),
            SchemaError::TooLarge => Self::too_large(error),
            SchemaError::Unknown(_) => Self::new(StatusCode::NOT_FOUND, error),
            SchemaError::Broker(error) => error.into(),
        }
    }
}

impl Serialize for ApiError {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("ApiError", 3)?;
        fields.serialize_field("status", &self.status.as_u16())?;
        fields.serialize_field("error", &self.status.canonical_reason())?;
        fields.serialize_field("message", &self.message)?;
        fields.end()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
