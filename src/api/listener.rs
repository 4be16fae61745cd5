//! Accepting connections to the binary port, and dealing them out to the cores.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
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

/// Serves the native protocol and Kafka's until `stop` completes, then lets the connections finish the writes
/// that they have read. Runs on Tokio. The connections run on the broker's cores.
pub async fn serve_binary(
    listener: TcpListener,
    broker: Broker,
    node: Arc<Node>,
    stop: impl Future<Output = ()>,
) {
    let draining = watch::Sender::new(false);
    tokio::select! {
        () = accept(listener, &broker, &node, &draining) => {}
        () = stop => {}
    }
    draining.send_replace(true);
    // Each connection holds a receiver.
    let _ = tokio::time::timeout(DRAIN_PATIENCE, draining.closed()).await;
}

async fn accept(
    listener: TcpListener,
    broker: &Broker,
    node: &Arc<Node>,
    draining: &watch::Sender<bool>,
) {
    let settings = broker.settings();
    let slots = Arc::new(Semaphore::new(settings.connections_max));
    let mut was_refusing = false;
    for shard in (0..settings.shard_count).cycle() {
        let stream = match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_ERROR_PAUSE).await;
                continue;
            }
        };
        let slot = slots.clone().try_acquire_owned();
        if slot.is_err() && !was_refusing {
            let limit = settings.connections_max;
            tracing::warn!("closing new connections: there are {limit}, which is the limit");
        }
        was_refusing = slot.is_err();
        let Ok(slot) = slot else { continue };

        let (own_broker, node, draining) = (broker.clone(), node.clone(), draining.subscribe());
        broker.spawn_on(shard, async move || {
            let _slot = slot;
            if let Err(error) = serve_connection(stream, &own_broker, shard, &node, draining).await
            {
                tracing::debug!("a connection ended: {error}");
            }
        });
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
