//! `streamflow serve`: starting the cores and the listeners, and stopping them in order.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use super::print_line;
use super::settings::ServeSettings;
use crate::api;
use crate::broker::{Broker, BrokerError, Settings};
use crate::runtime::host::{self, Directory};

const BACKLOG: u32 = 4096;
/// Descriptors that connections must leave for each shard's files, so that storage never runs out.
const DESCRIPTORS_PER_SHARD: u64 = 192;
const DESCRIPTORS_PER_PROCESS: u64 = 64 + api::HTTP_CONNECTIONS_MAX as u64;

pub(super) fn run(given: ServeSettings) -> anyhow::Result<()> {
    let given = given.with_config_file()?;
    // A log that cannot be written, as on a full disk, must not stop the broker.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .with_target(false)
        .init();
    let cpus = core_affinity::get_core_ids().context("cannot list the processors")?;
    let settings = broker_settings(&given, cpus.len())?;
    let directory = Arc::new(Directory::lock(&given.data_dir, given.allow_tmpfs)?);

    // Listening and REST stay off the shards' threads.
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = tokio.enter();
    let listeners = (
        listen(given.listen, "--listen")?,
        listen(given.http, "--http")?,
        listen(given.stef, "--stef")?,
    );
    let node = Arc::new(api::Node {
        listening: listeners.0.local_addr()?,
        advertised: given.advertise,
        data_dir: std::path::absolute(given.data_dir)?,
    });
    let stef_topics = api::StefTopics {
        metrics: given.stef_metrics_topic,
        spans: given.stef_spans_topic,
        records: given.stef_records_topic,
        dead_letters: given.stef_dead_letter_topic,
    };
    let stop = stop_signal()?;

    let (shards, starting) = Broker::start(settings, directory);
    let start = |(shard, cpu): (crate::broker::ShardMain, core_affinity::CoreId)| {
        host::start_core(cpu.id, || shard.run())
    };
    let cores = shards.into_iter().zip(cpus).map(start).collect::<Result<Vec<_>, _>>()?;
    tokio.block_on(serve(starting, listeners, node, given.ingest_topic, stef_topics, stop))?;
    cores.into_iter().for_each(host::CoreThread::join);
    Ok(())
}

async fn serve(
    starting: impl Future<Output = Result<Broker, BrokerError>>,
    (binary, http, stef): (TcpListener, TcpListener, TcpListener),
    node: Arc<api::Node>,
    ingest_topic: String,
    stef_topics: api::StefTopics,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let broker = starting.await.map_err(super::check::explain_refusal)?;
    let (address, http_at, stef_at) = (node.listening, http.local_addr()?, stef.local_addr()?);
    // A broker whose output nobody reads still serves.
    let _ =
        print_line(format_args!("listening on {address}, http on {http_at}, stef on {stef_at}"));

    let (stop, dealer) = (stop.shared(), api::Dealer::new(broker.clone()));
    let grpc = api::Grpc::new(broker.clone(), dealer.clone(), ingest_topic, stef_topics);
    tokio::join!(
        api::serve_binary(binary, dealer, node.clone(), stop.clone()),
        grpc.clone().serve(stef, stop.clone()),
        api::serve_http(http, broker.clone(), node, grpc, stop),
    );
    broker.shutdown().await.context("cannot shut down cleanly; the next start will recover")?;
    tracing::info!("stopped");
    Ok(())
}

fn broker_settings(given: &ServeSettings, cpu_count: usize) -> anyhow::Result<Settings> {
    let memory_bytes = given.memory.as_u64() as usize;
    let core_count = given.cores.unwrap_or(cpu_count.min(Settings::cores_max(memory_bytes)));
    ensure!(
        core_count <= cpu_count,
        "--cores is {core_count}, but this process may use only {cpu_count}"
    );
    let mut settings = Settings::new(core_count, memory_bytes)?;
    settings.auto_create_topics = given.auto_create_topics;
    settings.idempotency_window = given.idempotency_window;
    settings.storage.cleaning_delay = given.cleaning_delay;
    if let Some(reserve) = given.disk_reserve {
        settings.storage.disk_reserve_bytes = reserve.as_u64();
    }

    let limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })
        .context("cannot raise the limit on open files")?;
    let needed = DESCRIPTORS_PER_PROCESS + DESCRIPTORS_PER_SHARD * core_count as u64;
    let spare = limit.unwrap_or(u64::MAX).saturating_sub(needed);
    ensure!(
        spare > 0,
        "the limit on open files is too low: raise it above {needed} (`ulimit -Hn`)"
    );
    settings.connections_max = settings.connections_max.min(spare as usize);
    Ok(settings)
}

fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address} (set another with {flag})"))
}

fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping: finishing the writes that have been received");
    })
}
