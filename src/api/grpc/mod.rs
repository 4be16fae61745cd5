//! gRPC, as thin framing over `h2` on the broker's cores.
//!
//! A connection is one task and each of its calls another. To add a service, write an
//! `async fn(&Call) -> Result<(), Status>` for each method and list it in [`ROUTES`].

mod call;
mod connection;
mod framing;
mod head;
mod health;
mod inbox;
mod ingest;
mod memory;
mod reflection;
mod requests;
mod responses;
mod status;
mod stef;
mod transport;
mod windows;

use std::net::TcpStream;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::call::Call;
use self::memory::Memory;
use self::status::Status;
pub use self::stef::StefTopics;
use super::listener::{Dealer, serve_port};
use crate::broker::Broker;

/// What an HTTP/2 client sends first.
pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// HTTP/2's buffers and first window make a connection as costly as this many binary ones.
const CONNECTION_WEIGHT: u32 = 8;
/// The limit for requests that only name something.
const SMALL_BYTES_MAX: usize = 4 << 10;

/// Its future is dropped if the call is cancelled or passes its deadline.
type Handler = for<'a> fn(&'a Call) -> LocalBoxFuture<'a, Result<(), Status>>;

struct Route {
    /// The service's full name, a slash, and the method.
    method: &'static str,
    /// For each request, as sent and as expanded.
    message_bytes_max: usize,
    handler: Handler,
}

macro_rules! routes {
    ($($method:literal => $handler:path, $bytes_max:expr;)*) => {
        &[$(Route {
            method: $method,
            message_bytes_max: $bytes_max,
            handler: |call| Box::pin($handler(call)),
        }),*]
    };
}

const ROUTES: &[Route] = routes! {
    "STEFDestination/Stream" => stef::serve, stef::MESSAGE_BYTES_MAX;
    "stef.STEFDestination/Stream" => stef::serve, stef::MESSAGE_BYTES_MAX;
    "dev.restate.ingress.ingestion.v1.IngestionSvc/Ingest" => ingest::serve, ingest::MESSAGE_BYTES_MAX;
    "grpc.health.v1.Health/Check" => health::check, SMALL_BYTES_MAX;
    "grpc.health.v1.Health/List" => health::list, SMALL_BYTES_MAX;
    "grpc.health.v1.Health/Watch" => health::watch, SMALL_BYTES_MAX;
    "grpc.reflection.v1.ServerReflection/ServerReflectionInfo" => reflection::serve, SMALL_BYTES_MAX;
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => reflection::serve, SMALL_BYTES_MAX;
};

fn service_names() -> std::collections::BTreeSet<&'static str> {
    ROUTES.iter().filter_map(|route| Some(route.method.split_once('/')?.0)).collect()
}

/// The gRPC services, and what all their connections share.
pub struct Grpc {
    broker: Broker,
    dealer: Arc<Dealer>,
    /// By shard.
    memory: Vec<Arc<Memory>>,
    ingest_topic: String,
    stef_topics: StefTopics,
    stef_memory: Arc<stef::StreamMemory>,
}

impl Grpc {
    /// `ingest_topic` takes the invocations that name no service.
    pub fn new(
        broker: Broker,
        dealer: Arc<Dealer>,
        ingest_topic: String,
        stef_topics: StefTopics,
    ) -> Arc<Self> {
        let of_shard = |shard| Arc::new(Memory::new(broker.clone(), shard));
        let memory = (0..broker.settings().shard_count).map(of_shard).collect();
        let stef_memory = Arc::new(stef::StreamMemory::new(broker.settings()));
        Arc::new(Self { broker, dealer, memory, ingest_topic, stef_topics, stef_memory })
    }

    /// Serves a port that has nothing but gRPC, until `stop` completes and the calls have ended.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        serve_port(listener, stop, |stream, draining| self.adopt(stream, Vec::new(), draining))
            .await;
    }

    /// Serves a connection, from which `start` has been read, on the next core. It holds
    /// `draining` until it ends.
    pub(super) fn adopt(
        self: &Arc<Self>,
        stream: TcpStream,
        start: Vec<u8>,
        draining: watch::Receiver<bool>,
    ) {
        let grpc = self.clone();
        self.dealer.deal(CONNECTION_WEIGHT, async move |shard| {
            let memory = grpc.memory[shard].clone();
            connection::serve(stream, &start, Context { grpc, memory, draining }).await
        });
    }
}

/// What a connection gives each of its calls.
#[derive(Clone)]
struct Context {
    grpc: Arc<Grpc>,
    memory: Arc<Memory>,
    draining: watch::Receiver<bool>,
}

impl Context {
    /// Completes once the broker has begun to stop.
    async fn draining(&self) {
        let _ = self.draining.clone().wait_for(|draining| *draining).await;
    }
}
