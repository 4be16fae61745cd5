//! Accepting HTTP connections, and closing those that keep others waiting.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, header};
use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::pace::{self, Pace};
use super::{Api, HTTP_CONNECTIONS_MAX};
use crate::api::grpc::PREFACE;

/// How long a connection may take to bring the headers of its next request.
const HEADERS_PATIENCE: Duration = Duration::from_secs(10);
/// What a connection may buffer each way, and so the limit on a request's headers.
const BUFFER_BYTES_MAX: usize = 32 << 10;
/// How long requests get to finish when the broker stops.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
/// How long to discard a refused client's input, so that closing does not destroy the refusal.
const LINGER: Duration = Duration::from_secs(5);

pub(super) async fn serve(
    listener: TcpListener,
    api: &Arc<Api>,
    router: Router,
    stop: impl Future<Output = ()>,
) {
    let draining = watch::Sender::new(false);
    tokio::select! {
        () = accept(listener, api, router, &draining) => {}
        () = stop => {}
    }
    draining.send_replace(true);
    // Each connection holds a receiver.
    let _ = timeout(DRAIN_PATIENCE, draining.closed()).await;
}

async fn accept(
    mut listener: TcpListener,
    api: &Arc<Api>,
    router: Router,
    draining: &watch::Sender<bool>,
) {
    let slots = Arc::new(Semaphore::new(HTTP_CONNECTIONS_MAX));
    loop {
        // This `accept` pauses and tries again after an error.
        let (stream, _) = Listener::accept(&mut listener).await;
        api.is_crowded.store(slots.available_permits() == 0, Relaxed);
        let Ok(slot) = slots.clone().acquire_owned().await else { return };
        api.is_crowded.store(false, Relaxed);

        let (api, router, draining) = (api.clone(), router.clone(), draining.subscribe());
        tokio::spawn(async move {
            let (_slot, activity) = (slot, Activity::default());
            tokio::select! {
                biased;
                () = converse(stream, &api, router, &activity, draining) => {}
                () = activity.becomes_a_burden(&api) => {}
            }
        });
    }
}

async fn converse(
    mut stream: TcpStream,
    api: &Api,
    router: Router,
    activity: &Activity,
    mut draining: watch::Receiver<bool>,
) {
    let start = tokio::select! {
        biased;
        start = timeout(HEADERS_PATIENCE, read_start(&mut stream)) => start,
        _ = draining.changed() => return,
    };
    let Ok(Ok(start)) = start else { return };
    if start == PREFACE {
        if let Ok(stream) = stream.into_std() {
            api.grpc.adopt(stream, start, draining);
        }
        return;
    }

    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| {
        let (serving, response) = (activity.serving.clone(), router.call(request));
        async move {
            let Ok(mut response) = response.await;
            if api.is_crowded() {
                // Otherwise busy clients would keep their places for ever.
                let close = HeaderValue::from_static("close");
                response.headers_mut().insert(header::CONNECTION, close);
            }
            let keep_serving = move |error| {
                let _until_the_body_ends = &serving;
                error
            };
            Ok::<_, Infallible>(response.map(|body| body.map_err(keep_serving)))
        }
    });
    let _ = stream.set_nodelay(true);
    let outcome = {
        let socket = TokioIo::new(Watched { start: &start, stream: &mut stream, activity });
        let mut connection = pin!(protocol().serve_connection(socket, service));
        tokio::select! {
            biased;
            outcome = &mut connection => outcome,
            _ = draining.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
                return;
            }
        }
    };
    if outcome.err().is_none_or(|error| error.is_parse()) {
        let mut nowhere = tokio::io::sink();
        tokio::select! {
            _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere)) => {}
            _ = draining.changed() => {}
        }
    }
}

/// Reads until it is clear whether the client has sent the preface of HTTP/2.
async fn read_start(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (mut start, mut length) = ([0; PREFACE.len()], 0);
    while length < PREFACE.len() && PREFACE.starts_with(&start[..length]) {
        match stream.read(&mut start[length..]).await? {
            0 => break,
            count => length += count,
        }
    }
    Ok(start[..length].to_vec())
}

fn protocol() -> http1::Builder {
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(HEADERS_PATIENCE);
    protocol.max_header_size(BUFFER_BYTES_MAX);
    // A client that has only stopped sending still gets its reply.
    protocol.half_close(true);
    // Vectored writes send a reply from its own buffer, which holds its reservation.
    protocol.max_buf_size(BUFFER_BYTES_MAX).writev(true);
    protocol
}

/// What a connection is doing.
#[derive(Default)]
struct Activity {
    /// A request holds a clone from its headers to the end of its reply.
    serving: Arc<()>,
    /// In this period.
    sent_bytes: AtomicUsize,
    /// The client has yet to take what was sent before.
    is_blocked: AtomicBool,
}

impl Activity {
    /// Completes when the client takes a reply too slowly, or is idle in a place that is wanted.
    async fn becomes_a_burden(&self, api: &Api) {
        let (mut periods, mut pace) = (pace::periods(), Pace::default());
        loop {
            periods.tick().await;
            let sent_bytes = self.sent_bytes.swap(0, Relaxed);
            let is_burden = if self.is_blocked.load(Relaxed) {
                let others_wait = api.is_crowded() || api.memory().replies.is_contended();
                pace.is_too_slow(sent_bytes, others_wait)
            } else {
                pace = Pace::default();
                api.is_crowded() && sent_bytes == 0 && Arc::strong_count(&self.serving) == 1
            };
            if is_burden {
                return;
            }
        }
    }
}

/// A socket that reports how its writes fare.
struct Watched<'a> {
    /// Read from the socket already.
    start: &'a [u8],
    stream: &'a mut TcpStream,
    activity: &'a Activity,
}

impl AsyncRead for Watched<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.start {
            [] => Pin::new(&mut self.stream).poll_read(context, buffer),
            _ => Pin::new(&mut self.start).poll_read(context, buffer),
        }
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write_vectored(context, buffers);
        self.activity.is_blocked.store(poll.is_pending(), Relaxed);
        if let Poll::Ready(Ok(sent_bytes)) = poll {
            self.activity.sent_bytes.fetch_add(sent_bytes, Relaxed);
        }
        poll
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
