//! Accepting connections, and dealing them out to the cores.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use super::connection::Connection;
use super::dialect::Dialect;
use super::frames::FrameReader;
use super::kafka::Kafka;
use super::native::Native;
use super::node::Node;
use crate::broker::Broker;
use crate::runtime::host::Socket;

/// How long connections get to finish the requests that they have read.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of descriptors, and trying again at once would spin.
const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(100);

/// Gives the connections of every port to the cores in turn, up to one limit.
pub struct Dealer {
    broker: Broker,
    slots: Arc<Semaphore>,
    dealt_count: AtomicUsize,
    was_refusing: AtomicBool,
}

impl Dealer {
    /// A dealer with no connections yet.
    pub fn new(broker: Broker) -> Arc<Self> {
        let slots = Arc::new(Semaphore::new(broker.settings().connections_max));
        Arc::new(Self { broker, slots, dealt_count: 0.into(), was_refusing: false.into() })
    }

    /// Runs `serve` on the next shard, as `weight` connections. At the limit, it is dropped.
    pub(super) fn deal<F: Future<Output = io::Result<()>> + 'static>(
        &self,
        weight: u32,
        serve: impl FnOnce(usize) -> F + Send + 'static,
    ) {
        let settings = self.broker.settings();
        let slots = self.slots.clone().try_acquire_many_owned(weight);
        if !self.was_refusing.swap(slots.is_err(), Relaxed) && slots.is_err() {
            let limit = settings.connections_max;
            tracing::warn!("closing new connections: there are {limit}, which is the limit");
        }
        let Ok(slots) = slots else { return };
        let shard = self.dealt_count.fetch_add(1, Relaxed) % settings.shard_count;
        self.broker.spawn_on(shard, async move || {
            let _slots = slots;
            if let Err(error) = serve(shard).await {
                tracing::debug!("a connection ended: {error}");
            }
        });
    }
}

/// Serves the native protocol and Kafka's until `stop` completes, then lets the connections finish the writes
/// that they have read. Runs on Tokio. The connections run on the broker's cores.
pub async fn serve_binary(
    listener: TcpListener,
    dealer: Arc<Dealer>,
    node: Arc<Node>,
    stop: impl Future<Output = ()>,
) {
    serve_port(listener, stop, |stream, draining| {
        let (broker, node) = (dealer.broker.clone(), node.clone());
        dealer.deal(1, async move |shard| {
            serve_connection(stream, &broker, shard, &node, draining).await
        });
    })
    .await;
}

/// Gives each connection to `adopt` until `stop` completes, then waits a while for them to end.
pub(super) async fn serve_port(
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    adopt: impl Fn(TcpStream, watch::Receiver<bool>),
) {
    let draining = watch::Sender::new(false);
    tokio::select! {
        () = accept(listener, |stream| adopt(stream, draining.subscribe())) => {}
        () = stop => {}
    }
    draining.send_replace(true);
    // Each connection holds a receiver.
    let _ = tokio::time::timeout(DRAIN_PATIENCE, draining.closed()).await;
}

async fn accept(listener: TcpListener, adopt: impl Fn(TcpStream)) {
    loop {
        match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => adopt(stream),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_ERROR_PAUSE).await;
            }
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    broker: &Broker,
    shard: usize,
    node: &Node,
    mut draining: watch::Receiver<bool>,
) -> io::Result<()> {
    let (socket, memory) = (&Socket::adopt(stream)?, broker.memory(shard));
    let mut frames = FrameReader::new(socket, memory);
    let dialect = tokio::select! {
        biased;
        _ = draining.wait_for(|draining| *draining) => return Ok(()),
        dialect = Dialect::detect(&mut frames) => dialect?,
    };
    match dialect {
        Dialect::Native => {
            Connection::new(socket, memory, Native::new(socket, broker, memory))
                .serve(frames, draining)
                .await
        }
        Dialect::Kafka => {
            let protocol = Kafka::new(socket, broker, memory, node).await?;
            Connection::new(socket, memory, protocol).serve(frames, draining).await
        }
    }
}
