//! One `Ingest` call, on an HTTP/2 connection of its own.

use std::fmt::Display;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use percent_encoding::percent_decode;
use prost::Message;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Error;
use crate::proto::ingestion::IngestionResponse;
use crate::wire::grpc::{PREFIX_BYTES, prefix};

const PATH: &str = "/dev.restate.ingress.ingestion.v1.IngestionSvc/Ingest";
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const FINISH_TIMEOUT: Duration = Duration::from_secs(1);
const RESPONSE_BYTES_MAX: usize = 1 << 20;

/// Where calls go.
#[derive(Debug)]
pub(super) struct Endpoint {
    address: String,
    uri: Uri,
    headers: HeaderMap,
}

impl Endpoint {
    pub(super) fn new(url: &str, auth_token: Option<&str>) -> Result<Self, Error> {
        let (address, uri) = Self::locate(url)
            .ok_or(Error::Setting("the URL must be http://HOST:PORT, with no TLS, user or path"))?;
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(TE, HeaderValue::from_static("trailers"));
        if let Some(token) = auth_token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Error::Setting("the auth token has a control character"))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        Ok(Self { address, uri, headers })
    }

    fn locate(url: &str) -> Option<(String, Uri)> {
        let url: Uri = url.parse().ok()?;
        let (authority, host) = (url.authority()?.as_str(), url.host()?);
        if url.scheme_str()? != "http" || url.path_and_query()? != "/" || host.is_empty() {
            return None;
        }
        let port = match authority.strip_prefix(host)? {
            "" => 80,
            _ => url.port_u16()?,
        };
        Some((format!("{host}:{port}"), format!("http://{authority}{PATH}").parse().ok()?))
    }

    pub(super) fn lost(&self, cause: impl Display) -> Error {
        Error::Connection { address: self.address.clone(), cause: cause.to_string() }
    }

    /// Opens a call. `affinity` lets the server know a producer without an id when it returns.
    pub(super) async fn call(&self, affinity: u64) -> Result<Call, Error> {
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert("streamflow-affinity", affinity.into());
        let opening = async {
            let socket = TcpStream::connect(&self.address).await?;
            socket.set_nodelay(true)?;
            let (sender, connection) = h2::client::handshake(socket).await?;
            let mut task = JoinSet::new();
            task.spawn(connection);
            let (head, requests) = sender.ready().await?.send_request(request, false)?;
            let unread = BytesMut::new();
            Ok(Call { requests, head, body: None, unread, _connection: task })
        };
        let opened: Result<_, Box<dyn std::error::Error + Send + Sync>> =
            timeout(OPEN_TIMEOUT, opening).await.map_err(|cause| self.lost(cause))?;
        opened.map_err(|cause| self.lost(cause))
    }
}

/// Dropping it closes the connection.
pub(super) struct Call {
    requests: SendStream<Bytes>,
    head: ResponseFuture,
    body: Option<RecvStream>,
    unread: BytesMut,
    _connection: JoinSet<Result<(), h2::Error>>,
}

impl Call {
    /// Queues whole messages. The ingestion window bounds how many can wait.
    pub(super) fn write(&mut self, messages: Bytes) {
        // `receive` reports a broken stream, after the response that may say why it broke.
        let _ = self.requests.send_data(messages, false);
    }

    /// The next response, or why there are no more. Cancelling it loses nothing.
    pub(super) async fn receive(&mut self, from: &Endpoint) -> Result<IngestionResponse, Error> {
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let (head, body) = (&mut self.head).await.map_err(|e| from.lost(e))?.into_parts();
                check_head(&head, from)?;
                self.body.insert(body)
            }
        };
        loop {
            if let Some(response) = take_response(&mut self.unread)? {
                return Ok(response);
            }
            let Some(data) = body.data().await else {
                let trailers = body.trailers().await.map_err(|cause| from.lost(cause))?;
                trailers.as_ref().map(check_status).transpose()?;
                return Err(from.lost("the server ended the stream"));
            };
            let data = data.map_err(|cause| from.lost(cause))?;
            body.flow_control().release_capacity(data.len()).map_err(|cause| from.lost(cause))?;
            self.unread.extend_from_slice(&data);
        }
    }

    /// Ends the requests, and gives the server a moment to end the call.
    pub(super) async fn finish(mut self, with: &Endpoint) {
        // Everything is acknowledged, so a failure here loses nothing.
        let _ = self.requests.send_data(Bytes::new(), true);
        let _ = timeout(FINISH_TIMEOUT, async { while self.receive(with).await.is_ok() {} }).await;
    }
}

fn take_response(unread: &mut BytesMut) -> Result<Option<IngestionResponse>, Error> {
    let Some((flag, message_bytes)) = prefix(unread) else { return Ok(None) };
    if flag != 0 || message_bytes > RESPONSE_BYTES_MAX {
        return Err(Error::Protocol("a message is compressed or above 1 MiB".to_owned()));
    }
    if unread.len() < PREFIX_BYTES + message_bytes {
        return Ok(None);
    }
    unread.advance(PREFIX_BYTES);
    let response = IngestionResponse::decode(unread.split_to(message_bytes));
    response.map(Some).map_err(|cause| Error::Protocol(cause.to_string()))
}

fn check_head(head: &http::response::Parts, from: &Endpoint) -> Result<(), Error> {
    check_status(&head.headers)?;
    let described = || format!("HTTP status {}", head.status);
    match head.status {
        StatusCode::OK => Ok(()),
        StatusCode::TOO_MANY_REQUESTS
        | StatusCode::BAD_GATEWAY
        | StatusCode::SERVICE_UNAVAILABLE
        | StatusCode::GATEWAY_TIMEOUT => Err(from.lost(described())),
        _ => Err(Error::Protocol(described())),
    }
}

fn check_status(headers: &HeaderMap) -> Result<(), Error> {
    let Some(status) = headers.get("grpc-status").filter(|status| *status != "0") else {
        return Ok(());
    };
    let code = status.to_str().ok().and_then(|status| status.parse().ok());
    let code = code.ok_or_else(|| Error::Protocol(format!("the gRPC status is {status:?}")))?;
    let message = headers.get("grpc-message").map_or(&[][..], HeaderValue::as_bytes);
    Err(Error::Status { code, message: percent_decode(message).decode_utf8_lossy().into_owned() })
}
