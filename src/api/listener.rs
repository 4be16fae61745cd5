//! Accepting connections to the binary port, and dealing them out to the cores.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use super::connection::Connection;
use super::native::Native;
use crate::broker::Broker;
use crate::runtime::host::Socket;

/// How long connections get to finish the requests that they have read.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of descriptors, and trying again at once would spin.
const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(100);

/// Serves the native protocol until `stop` completes, then lets the connections finish the writes
/// that they have read. Runs on Tokio. The connections run on the broker's cores.
pub async fn serve_binary(listener: TcpListener, broker: Broker, stop: impl Future<Output = ()>) {
    let draining = watch::Sender::new(false);
    tokio::select! {
        () = accept(listener, &broker, &draining) => {}
        () = stop => {}
    }
    draining.send_replace(true);
    // Each connection holds a receiver.
    let _ = tokio::time::timeout(DRAIN_PATIENCE, draining.closed()).await;
}

async fn accept(listener: TcpListener, broker: &Broker, draining: &watch::Sender<bool>) {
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

        let (own_broker, draining) = (broker.clone(), draining.subscribe());
        broker.spawn_on(shard, async move || {
            let _slot = slot;
            let Ok(socket) = Socket::adopt(stream) else { return };
            let memory = own_broker.memory(shard);
            let protocol = Native::new(&socket, &own_broker, memory);
            if let Err(error) = Connection::new(&socket, memory, protocol).serve(draining).await {
                tracing::debug!("a connection ended: {error}");
            }
        });
    }
}
