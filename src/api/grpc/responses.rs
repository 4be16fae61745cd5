//! A call's headers, response messages and trailers.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::SendStream;
use h2::server::SendResponse;
use http::{HeaderValue, Response, StatusCode, header};

use super::framing;
use super::head::ACCEPTED_ENCODINGS;
use super::memory::Memory;
use super::status::{self, Status};
use crate::api::frames::{BUFFER_BYTES, Pace};

pub(super) struct Responses {
    respond: RefCell<SendResponse<Bytes>>,
    /// There once the headers have been sent, which is with the first message.
    body: RefCell<Option<SendStream<Bytes>>>,
    memory: Arc<Memory>,
}

impl Responses {
    pub(super) fn new(respond: SendResponse<Bytes>, memory: Arc<Memory>) -> Self {
        Self { respond: respond.into(), body: None.into(), memory }
    }

    /// Waits for the client's window to take the message. One at a time.
    pub(super) async fn send(&self, message: &impl prost::Message) -> Result<(), Status> {
        let size_bytes = message.encoded_len();
        let mut paced = None;
        if size_bytes > BUFFER_BYTES {
            let reservation = self.memory.requests().replies.reserve(size_bytes).await;
            paced = Some((Pace::new(|| self.memory.is_contended(), size_bytes), reservation));
        }
        let mut bytes = framing::encode(message);
        while !bytes.is_empty() {
            let step = poll_fn(|context| self.poll_send(context, &mut bytes));
            let sent = match &mut paced {
                Some((pace, _)) => pace.step(step).await,
                None => step.await.map(drop),
            };
            sent.map_err(|error| match error.kind() {
                io::ErrorKind::TimedOut => Status::too_slow(),
                _ => Status::cancelled(),
            })?;
        }
        Ok(())
    }

    fn poll_send(&self, context: &mut Context<'_>, bytes: &mut Bytes) -> Poll<io::Result<usize>> {
        let mut body = self.body.borrow_mut();
        let body = match &mut *body {
            Some(body) => body,
            none => {
                let sent = self.respond.borrow_mut().send_response(headers(), false);
                none.insert(sent.map_err(io::Error::other)?)
            }
        };
        body.reserve_capacity(bytes.len());
        while body.capacity() == 0 {
            let capacity = ready!(body.poll_capacity(context));
            capacity.ok_or(io::ErrorKind::BrokenPipe)?.map_err(io::Error::other)?;
        }
        let count = body.capacity().min(bytes.len());
        Poll::Ready(
            body.send_data(bytes.split_to(count), false).map_err(io::Error::other).and(Ok(count)),
        )
    }

    /// Completes if the client resets the call, or the connection ends.
    pub(super) async fn cancelled(&self) {
        let reset = poll_fn(|context| match &mut *self.body.borrow_mut() {
            Some(body) => body.poll_reset(context),
            None => self.respond.borrow_mut().poll_reset(context),
        });
        let _ = reset.await;
    }

    /// Sending fails only if nobody is left to tell.
    pub(super) fn finish(self, outcome: Result<(), Status>) {
        let trailers = status::trailers(outcome);
        if let Some(mut body) = self.body.into_inner() {
            let _ = body.send_trailers(trailers);
        } else {
            let mut response = headers();
            response.headers_mut().extend(trailers);
            let _ = self.respond.into_inner().send_response(response, true);
        }
    }

    /// Answers a request that is not gRPC.
    pub(super) fn refuse(self, method: &http::Method) {
        const TEXT: &[u8] = b"HTTP/2 is only for gRPC here: POST with the content type \
            application/grpc. Use HTTP/1.1 for the REST API.\n";
        let mut response = Response::new(());
        *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        let has_body = method != http::Method::HEAD;
        if let Ok(mut body) = self.respond.into_inner().send_response(response, !has_body)
            && has_body
        {
            let _ = body.send_data(Bytes::from_static(TEXT), true);
        }
    }
}

fn headers() -> Response<()> {
    let mut response = Response::new(());
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-accept-encoding", HeaderValue::from_static(ACCEPTED_ENCODINGS));
    response
}
