//! Replies that count against the broker's memory until the client has taken them.

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;

use super::error::{ApiError, Result};
use super::{Api, wait_for_memory};
use crate::runtime::Reservation;

/// A reply this small is part of what every connection may buffer, and never waits for memory.
const UNRESERVED_BYTES_MAX: usize = 32 << 10;

/// Memory for a reply, or for one part of it.
pub(super) struct Room(Option<Reservation>);

impl Room {
    /// The caller must hold no batches from a fetch, which come from the same budget.
    pub(super) async fn reserve(api: &Api, size_bytes: usize) -> Result<Self> {
        if size_bytes <= UNRESERVED_BYTES_MAX {
            return Ok(Self(None));
        }
        Ok(Self(Some(wait_for_memory(api.memory().replies.reserve(size_bytes)).await?)))
    }

    /// A buffer that gives the memory back when it has been sent.
    pub(super) fn fill(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(Filled { bytes, _reservation: self.0 })
    }
}

struct Filled {
    bytes: Vec<u8>,
    _reservation: Option<Reservation>,
}

impl AsRef<[u8]> for Filled {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Adds `value` to `out`, as JSON.
pub(super) fn put(out: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(out, value).map_err(ApiError::internal)
}

/// A reply whose body is JSON already.
pub(super) fn json(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}
