//! Taking a request apart: its path, its parameters and its body.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use bytesize::ByteSize;
use http_body_util::BodyExt;
use mime::Mime;
use serde::de::{DeserializeOwned, DeserializeSeed};
use serde_path_to_error::Track;
use tokio::time::Instant;

use super::error::{ApiError, Result};
use super::pace::{self, Pace};
use super::{Api, wait_for_memory};
use crate::runtime::{Budget, Reservation};

/// The limit on a body that carries no records.
const SETTINGS_BYTES_MAX: usize = 64 << 10;
/// Nothing is reserved for a body until this much of it has arrived, or all of it.
const UNRESERVED_BYTES_MAX: usize = 16 << 10;
/// A body is held as received, as parsed, in its batches and in its commit.
const BODY_COST_FACTOR: usize = 4;
/// How long a body may take to arrive.
const BODY_PATIENCE: Duration = Duration::from_secs(120);

/// The one variable part of the path, decoded.
pub(super) struct Name(pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(name)| Self(name)).map_err(ApiError::bad_request)
    }
}

/// A change that ignored `?partition=1` or `?dryRun=true` would do what its client did not mean.
pub(super) async fn refuse_parameters_of_change(request: Request) -> Result<Request> {
    match request.uri().query() {
        Some(query) if !query.is_empty() && !request.method().is_safe() => {
            let method = request.method();
            Err(ApiError::bad_request(format_args!("{method} takes no parameters: drop ?{query}")))
        }
        _ => Ok(request),
    }
}

/// A small JSON body, parsed.
pub(super) struct Parsed<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequest<Arc<Api>> for Parsed<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self> {
        JsonBody::read(api, request, SETTINGS_BYTES_MAX).await?.parse(PhantomData).map(Self)
    }
}

/// A whole body that is declared to be JSON, with memory for all that is made of it.
pub(super) struct JsonBody {
    text: String,
    pub(super) reservation: Reservation,
}

impl JsonBody {
    pub(super) async fn read(api: &Api, request: Request, bytes_max: usize) -> Result<Self> {
        check_content_type(request.headers())?;
        let (bytes, reservation) = read_body(api, request, bytes_max).await?;
        let text = String::from_utf8(bytes).map_err(|error| {
            ApiError::bad_request(format_args!("the body must be JSON in UTF-8: {error}"))
        })?;
        Ok(Self { text, reservation })
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.text.len()
    }

    /// Fails with the path of the value that is wrong, such as `[2].headers[0].key`.
    pub(super) fn parse<'a, S: DeserializeSeed<'a>>(&'a self, seed: S) -> Result<S::Value> {
        let text = self.text.strip_prefix('\u{feff}').unwrap_or(&self.text);
        let (mut json, mut track) = (serde_json::Deserializer::from_str(text), Track::new());
        let parsed =
            seed.deserialize(serde_path_to_error::Deserializer::new(&mut json, &mut track));
        parsed.and_then(|value| json.end().map(|()| value)).map_err(|error| {
            let path = track.path();
            let subject = match (error.is_data(), path.iter().len()) {
                (false, _) => "the body is not valid JSON".to_owned(),
                (true, 0) => "in the body".to_owned(),
                (true, _) => format!("in {path}"),
            };
            ApiError::bad_request(error).about(subject)
        })
    }
}

/// A whole body, with memory for all that is made of it.
pub(super) async fn read_body(
    api: &Api,
    request: Request,
    bytes_max: usize,
) -> Result<(Vec<u8>, Reservation)> {
    let body = request.into_body();
    let declared_bytes = body.size_hint().exact().map(|bytes| bytes as usize);
    let too_large = || {
        let limit = ByteSize(bytes_max as u64);
        ApiError::too_large(format_args!("the body is above this endpoint's limit of {limit}"))
    };
    if declared_bytes.is_some_and(|bytes| bytes > bytes_max) {
        return Err(too_large());
    }

    let mut upload = Upload { api, body, bytes: Vec::new() };
    let is_whole = upload.receive(UNRESERVED_BYTES_MAX, None).await?;
    let size_bytes =
        if is_whole { upload.bytes.len() } else { declared_bytes.unwrap_or(bytes_max) };
    let budget = api.memory().writes(size_bytes);
    let reservation = wait_for_memory(budget.reserve(size_bytes * BODY_COST_FACTOR)).await?;
    if !is_whole && !upload.receive(bytes_max, Some(budget)).await? {
        return Err(too_large());
    }
    Ok((upload.bytes, reservation))
}

/// A page on another site cannot make a browser send this type without the server's consent.
fn check_content_type(headers: &HeaderMap) -> Result<()> {
    let given = headers.get(header::CONTENT_TYPE);
    let is_json = |mime: Mime| {
        mime.type_() == mime::APPLICATION
            && (mime.subtype() == mime::JSON || mime.suffix() == Some(mime::JSON))
    };
    if given.and_then(|value| value.to_str().ok()?.parse().ok()).is_some_and(is_json) {
        return Ok(());
    }
    let given = given.map_or_else(|| "none".to_owned(), |value| format!("{value:?}"));
    let message =
        format!("send the header Content-Type: application/json; this request has {given}");
    Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message))
}

/// A body on its way in.
struct Upload<'a> {
    api: &'a Api,
    body: Body,
    bytes: Vec<u8>,
}

impl Upload<'_> {
    /// Receives until the end, or until there are more than `bytes_max`. Returns whether it ended.
    /// `held` is the budget that the request has a reservation from.
    async fn receive(&mut self, bytes_max: usize, held: Option<&Budget>) -> Result<bool> {
        let (mut periods, mut pace) = (pace::periods(), Pace::default());
        let (deadline, mut judged_bytes) = (Instant::now() + BODY_PATIENCE, self.bytes.len());
        while self.bytes.len() <= bytes_max {
            tokio::select! {
                biased;
                frame = self.body.frame() => {
                    let frame = frame.transpose().map_err(|error| {
                        ApiError::bad_request(error).about("the body is incomplete")
                    })?;
                    let Some(frame) = frame else { return Ok(true) };
                    self.bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
                }
                now = periods.tick() => {
                    let others_wait = self.api.is_crowded() || held.is_some_and(Budget::is_contended);
                    let size_bytes = self.bytes.len();
                    if now >= deadline || pace.is_too_slow(size_bytes - judged_bytes, others_wait) {
                        let message = format!("the body came too slowly: {size_bytes} bytes so far");
                        return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
                    }
                    judged_bytes = size_bytes;
                }
            }
        }
        Ok(false)
    }
}
