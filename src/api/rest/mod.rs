//! The REST API, under `/api`. It runs on Tokio, so that JSON never holds up a shard.

mod error;
mod topics;

use std::net::SocketAddr;

use axum::Router;
use tokio::net::TcpListener;

use crate::broker::Broker;

/// The most HTTP connections at one time.
pub const HTTP_CONNECTIONS_MAX: usize = 256;

/// Serves HTTP until `stop` completes. `binary_address` is where producers and consumers connect.
pub async fn serve_http(
    listener: TcpListener,
    broker: Broker,
    _binary_address: SocketAddr,
    stop: impl Future<Output = ()>,
) {
    let router = Router::new().nest("/api", topics::routes()).with_state(broker);
    tokio::select! {
        _ = axum::serve(listener, router).into_future() => {}
        () = stop => {}
    }
}
