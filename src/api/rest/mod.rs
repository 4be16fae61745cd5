//! The REST API, under `/api`. It runs on Tokio, so that JSON never holds up a shard.

mod connection;
mod error;
mod groups;
mod metrics;
mod monitoring;
mod pace;
mod records;
mod reply;
mod request;
mod schemas;
mod topics;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::extract::OriginalUri;
use axum::http::{Method, StatusCode};
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use self::error::{ApiError, Result};
use super::grpc::Grpc;
use super::node::{NODE_ID, Node};
use crate::broker::{Broker, RequestMemory};

/// The most HTTP connections at one time.
pub const HTTP_CONNECTIONS_MAX: usize = 256;

/// How long a request waits for memory before it is refused.
const MEMORY_PATIENCE: Duration = Duration::from_secs(30);
/// Up to this size, records are converted on the thread that serves all connections.
const INLINE_BYTES_MAX: usize = 64 << 10;

/// What all requests share.
struct Api {
    broker: Broker,
    node: Arc<Node>,
    /// Takes over the connections that speak HTTP/2.
    grpc: Arc<Grpc>,
    started: Instant,
    /// A new connection is waiting for one of the others to close.
    is_crowded: AtomicBool,
    /// Held while a page of records is made.
    page_maker: Mutex<()>,
    /// Held while a large conversion runs, so that they take one thread between them.
    converter: Mutex<()>,
    /// Held while a copy of consumer groups' state is in memory, so that there is only one.
    group_reader: Mutex<()>,
    /// Held while a schema is parsed and stored.
    schema_writer: Mutex<()>,
}

impl Api {
    fn memory(&self) -> &RequestMemory {
        self.broker.memory(0)
    }

    fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }

    /// Runs a `job` that turns `size_bytes` to or from text, without holding up others.
    async fn convert<T: Send + 'static>(
        &self,
        size_bytes: usize,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if size_bytes <= INLINE_BYTES_MAX {
            return job();
        }
        let _only_job = self.converter.lock().await;
        tokio::task::spawn_blocking(job).await.map_err(ApiError::internal)?
    }
}

/// Serves REST and gRPC until `stop` completes, then lets the requests that are under way finish.
pub async fn serve_http(
    listener: TcpListener,
    broker: Broker,
    node: Arc<Node>,
    grpc: Arc<Grpc>,
    stop: impl Future<Output = ()>,
) {
    let api = Arc::new(Api {
        broker,
        node,
        grpc,
        started: Instant::now(),
        is_crowded: AtomicBool::new(false),
        page_maker: Mutex::new(()),
        converter: Mutex::new(()),
        group_reader: Mutex::new(()),
        schema_writer: Mutex::new(()),
    });
    connection::serve(listener, &api, routes().with_state(api.clone()), stop).await;
}

fn routes() -> Router<Arc<Api>> {
    let endpoints = topics::routes()
        .merge(records::routes())
        .merge(schemas::routes())
        .merge(groups::routes())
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

async fn wait_for_memory<T>(waiting: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(MEMORY_PATIENCE, waiting).await.map_err(|_| {
        let message = "the broker's memory is taken up by other requests: try again";
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
    })
}
