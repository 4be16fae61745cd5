//! Errors as `{"status", "error", "message"}`.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::broker::BrokerError;

#[derive(Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    message: String,
}

impl From<BrokerError> for ApiError {
    fn from(error: BrokerError) -> Self {
        use BrokerError::*;
        let status = match error {
            UnknownTopic(_) | TopicDeleted | UnknownPartition { .. } => StatusCode::NOT_FOUND,
            TopicExists(_) => StatusCode::CONFLICT,
            InvalidTopicName(_)
            | InvalidPartitionCount(_)
            | InvalidReplicationFactor { .. }
            | InvalidConfig(_)
            | InvalidBatch(_)
            | Sequence(_)
            | OffsetOutOfRange { .. } => StatusCode::BAD_REQUEST,
            BatchTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            DamagedRecords { .. } | Storage(_) => StatusCode::INTERNAL_SERVER_ERROR,
            ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self { status, message: error.to_string() }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self { status, message } = self;
        let error = status.canonical_reason();
        (status, Json(json!({"status": status.as_u16(), "error": error, "message": message})))
            .into_response()
    }
}
