//! One HTTP/2 connection: starting its calls, feeding them, and ending it.

use std::future::{pending, poll_fn};
use std::io;
use std::net::TcpStream;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::task::{self, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server::{self, SendResponse};
use h2::{Ping, PingPong, RecvStream};
use http::Request;

use super::Context;
use super::call::Call;
use super::head::{self, Head};
use super::inbox::Inbox;
use super::responses::Responses;
use super::status::{Code, Status};
use super::transport::{Ration, Transport};
use super::windows::{NARROW_BYTES, Windows};
use crate::api::frames::FrameReader;
use crate::runtime::{self, host::Socket};

const CALLS_MAX: usize = 100;
const HEADERS_BYTES_MAX: u32 = 8 << 10;
/// How many calls may be reset before they have started, and how many that the broker has ended
/// are remembered, so that their late frames are no error.
const RESETS_MAX: usize = 32;
/// What `h2` may hold of one call's responses.
const SEND_BYTES_MAX: usize = 16 << 10;
/// A connection whose calls have received this much has use for wide windows.
const BULK_BYTES: usize = 64 << 10;

/// With narrow windows and with wide ones: the size of a receive, and how much of it `h2` reads
/// before the frames that it has queued are collected.
const RECEIVE_BYTES: [usize; 2] = [16 << 10, 128 << 10];
const FEED_BYTES: [usize; 2] = [1 << 10, 8 << 10];
/// `h2` charges up to 256 bytes for each queued frame, and a frame takes at least 10 of a feed.
const QUEUED_FRAMES_BYTES_MAX: usize = FEED_BYTES[1] * 32;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_PATIENCE: Duration = Duration::from_secs(20);
/// How long a client without calls gets to answer GOAWAY. An idle one may not be reading at all.
const FAREWELL_PATIENCE: Duration = Duration::from_secs(1);

pub(super) async fn serve(stream: TcpStream, start: &[u8], context: Context) -> io::Result<()> {
    let (socket, ration) = (Socket::adopt(stream)?, Ration::default());
    ration.receive_bytes.set(RECEIVE_BYTES[0]);
    ration.feed_bytes.set(FEED_BYTES[0]);
    let handshake = protocol().handshake(Transport::new(&socket, &ration, start));
    let h2 = runtime::timeout_at(runtime::now() + HANDSHAKE_PATIENCE, handshake).await;
    let connection = Connection {
        h2: h2.ok_or(io::ErrorKind::TimedOut)?.map_err(io::Error::other)?,
        ration: &ration,
        context: &context,
        inboxes: Vec::new(),
        windows: Windows::new(),
        announced_call_bytes: NARROW_BYTES,
        received_bytes: 0,
    };
    let outcome = connection.run().await;
    if !*context.draining.borrow() || socket.has_unread() {
        FrameReader::new(&socket, context.memory.requests()).linger().await;
    }
    outcome
}

fn protocol() -> server::Builder {
    let mut protocol = server::Builder::new();
    protocol.max_concurrent_streams(CALLS_MAX as u32).max_header_list_size(HEADERS_BYTES_MAX);
    protocol.max_concurrent_reset_streams(RESETS_MAX).max_pending_accept_reset_streams(CALLS_MAX);
    protocol.initial_window_size(NARROW_BYTES as u32).data_frame_budget(QUEUED_FRAMES_BYTES_MAX);
    protocol.max_send_buffer_size(SEND_BYTES_MAX);
    protocol
}

struct Connection<'a> {
    h2: server::Connection<Transport<'a>, Bytes>,
    ration: &'a Ration,
    context: &'a Context,
    /// One for each call, whose task owns it.
    inboxes: Vec<Weak<Inbox>>,
    windows: Windows,
    announced_call_bytes: usize,
    received_bytes: usize,
}

impl Connection<'_> {
    async fn run(mut self) -> io::Result<()> {
        let (context, mut silence) = (self.context, pin!(silence(self.h2.ping_pong())));
        tokio::select! {
            biased;
            outcome = poll_fn(|task| self.poll(task)) => return outcome,
            () = &mut silence => return Err(io::Error::other("the client does not answer pings")),
            () = context.draining() => self.h2.graceful_shutdown(),
        }
        loop {
            let (had_calls, check_at) = (self.has_calls(), runtime::now() + FAREWELL_PATIENCE);
            match runtime::timeout_at(check_at, poll_fn(|task| self.poll(task))).await {
                Some(outcome) => return outcome,
                None if had_calls || self.has_calls() => {}
                None => return Ok(()),
            }
        }
    }

    fn has_calls(&self) -> bool {
        self.inboxes.iter().any(|inbox| inbox.strong_count() > 0)
    }

    fn poll(&mut self, task: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let width = usize::from(self.windows.is_wide());
            self.ration.receive_bytes.set(RECEIVE_BYTES[width]);
            self.ration.feed_bytes.set(FEED_BYTES[width]);
            let mut has_started = false;
            while let Poll::Ready(accepted) = self.h2.poll_accept(task) {
                let Some(accepted) = accepted else { return Poll::Ready(Ok(())) };
                let (request, respond) = accepted.map_err(io::Error::other)?;
                self.start(request, respond);
                has_started = true;
            }
            self.fill_inboxes();
            if self.adjust_windows() || has_started {
                // New calls run before more are read, and new settings are yet to be sent.
                task.waker().wake_by_ref();
                return Poll::Pending;
            }
            if self.ration.feed_bytes.get() > 0 {
                return Poll::Pending;
            }
        }
    }

    fn start(&mut self, request: Request<RecvStream>, respond: SendResponse<Bytes>) {
        let (request, body) = request.into_parts();
        let responses = Responses::new(respond, self.context.memory.clone());
        if !head::is_grpc(&request) {
            return responses.refuse(&request.method);
        }
        match Head::parse(&request).and_then(|head| self.admit().and(Ok(head))) {
            Ok(head) => {
                let (context, inbox) = (self.context.clone(), Rc::new(Inbox::new(body)));
                self.inboxes.push(Rc::downgrade(&inbox));
                runtime::spawn(Call::run(context, head, request.headers, inbox, responses));
            }
            Err(status) => responses.finish(Err(status)),
        }
    }

    fn admit(&mut self) -> Result<(), Status> {
        self.inboxes.retain(|inbox| inbox.strong_count() > 0);
        let unread_bytes = self.inboxes.iter().filter_map(Weak::upgrade).map(|inbox| inbox.len());
        if !self.windows.admit(unread_bytes, &self.context.memory.windows) {
            let message = "the broker has no memory for another call on this connection: \
                use a new connection, or raise --memory";
            return Err(Status::new(Code::ResourceExhausted, message));
        }
        self.h2.set_target_window_size(self.windows.connection_bytes as u32);
        Ok(())
    }

    fn fill_inboxes(&mut self) {
        self.inboxes.retain(|inbox| {
            inbox.upgrade().map(|inbox| self.received_bytes += inbox.fill()).is_some()
        });
    }

    /// Returns whether there is a new setting to send.
    fn adjust_windows(&mut self) -> bool {
        if self.received_bytes >= BULK_BYTES && !self.windows.is_wide() {
            self.received_bytes = 0;
            self.windows.widen(self.inboxes.len().max(1), &self.context.memory.windows);
            self.h2.set_target_window_size(self.windows.connection_bytes as u32);
        }
        // This fails until the client has acknowledged the setting before.
        let call_bytes = self.windows.call_bytes;
        let is_new = call_bytes != self.announced_call_bytes
            && self.h2.set_initial_window_size(call_bytes as u32).is_ok();
        if is_new {
            self.announced_call_bytes = call_bytes;
        }
        is_new
    }
}

/// Completes when the client has left a ping unanswered.
async fn silence(pings: Option<PingPong>) {
    let Some(mut pings) = pings else { return pending().await };
    loop {
        runtime::sleep(PING_INTERVAL).await;
        let pong = pings.ping(Ping::opaque()).map(|pong| pong.is_ok());
        if runtime::timeout_at(runtime::now() + PING_PATIENCE, pong).await != Some(true) {
            return;
        }
    }
}
