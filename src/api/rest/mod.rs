//! The REST API, under `/api`. It runs on Tokio, so that JSON never holds up a shard.

mod connection;
mod error;
mod monitoring;
mod pace;
mod reply;
mod request;
mod topics;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::extract::OriginalUri;
use axum::http::{Method, StatusCode};
use axum::{Router, middleware};
use tokio::net::TcpListener;

use self::error::{ApiError, Result};
use crate::broker::{Broker, RequestMemory};
use crate::runtime::{Budget, Reservation};

/// The most HTTP connections at one time.
pub const HTTP_CONNECTIONS_MAX: usize = 256;

/// How long a request waits for memory before it is refused.
const MEMORY_PATIENCE: Duration = Duration::from_secs(30);
/// A broker is a cluster of one, which leads every partition.
const NODE_ID: u16 = 0;

/// What all requests share.
struct Api {
    broker: Broker,
    binary_address: SocketAddr,
    started: Instant,
    /// A new connection is waiting for one of the others to close.
    is_crowded: AtomicBool,
}

impl Api {
    fn memory(&self) -> &RequestMemory {
        self.broker.memory(0)
    }

    fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }
}

/// Serves HTTP until `stop` completes, then lets the requests that are under way finish.
/// `binary_address` is where producers and consumers connect.
pub async fn serve_http(
    listener: TcpListener,
    broker: Broker,
    binary_address: SocketAddr,
    stop: impl Future<Output = ()>,
) {
    let api = Arc::new(Api {
        broker,
        binary_address,
        started: Instant::now(),
        is_crowded: AtomicBool::new(false),
    });
    connection::serve(listener, &api, routes().with_state(api.clone()), stop).await;
}

fn routes() -> Router<Arc<Api>> {
    let endpoints = topics::routes()
        .merge(monitoring::routes())
        .route_layer(middleware::map_request(request::refuse_parameters_of_change));
    Router::new()
        .nest("/api", endpoints)
        .fallback(unknown_path)
        .method_not_allowed_fallback(wrong_method)
}

async fn unknown_path(OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!("there is no endpoint at {}", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!("{} does not take {method}: see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

async fn reserve(budget: &Budget, bytes: usize) -> Result<Reservation> {
    tokio::time::timeout(MEMORY_PATIENCE, budget.reserve(bytes)).await.map_err(|_| {
        let message = "the broker's memory is taken up by other requests: try again";
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
    })
}
