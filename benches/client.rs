//! The Rust client against a broker on one core: `cargo bench --bench client`.
//!
//! The client runs on one thread, on another core if there is one.

#[path = "../tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use common::Server;
use streamflow::client::{GroupConsumer, Message, NewRecord, Producer, Seek};

const VALUE: [u8; 100] = [b'x'; 100];
const POLL_RECORDS_MAX: usize = 4096;
const WAIT: Duration = Duration::from_secs(30);
/// Lets the consumer's next fetch reach the broker, so that each record finds it waiting.
const PAUSE: Duration = Duration::from_millis(1);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // `cargo test --benches` passes no `--bench`, and only checks that this works.
    let is_measuring = std::env::args().any(|argument| argument == "--bench");
    let (records, probes) = if is_measuring { (10_000_000, 2000) } else { (50_000, 50) };

    let cpus = core_affinity::get_core_ids().context("cannot list the processors")?;
    let (broker_cpu, client_cpu) = (cpus[0], cpus[cpus.len() - 1]);
    // The broker inherits this thread's affinity.
    ensure!(core_affinity::set_for_current(broker_cpu), "cannot pin the broker");
    let server = Server::start(&["--cores", "1"]);
    ensure!(core_affinity::set_for_current(client_cpu), "cannot pin the client");
    println!("broker on processor {}, client on {}", broker_cpu.id, client_cpu.id);
    server.create_topic("rate", 3);
    server.create_topic("latency", 1);

    // Latency goes first, while the device has nothing else to do.
    measure_latency(&server.address, probes).await?;
    print_rate("producer", records, produce(&server.address, records).await?);
    print_rate("consumer", records, consume(&server.address, records).await?);
    Ok(())
}

/// How long it takes until all are acknowledged.
async fn produce(address: &str, records: usize) -> Result<Duration> {
    let producer = Producer::connect(address).await?;
    let started_at = Instant::now();
    for _ in 0..records {
        producer.send("rate", NewRecord::new(&VALUE)).await?;
    }
    producer.close().await?;
    Ok(started_at.elapsed())
}

/// How long it takes until all are read and committed.
async fn consume(address: &str, records: usize) -> Result<Duration> {
    let mut consumer = member(address, "rate").await?;
    let started_at = Instant::now();
    let mut value_bytes = 0;
    while value_bytes < records * VALUE.len() {
        let messages = poll(&mut consumer).await?;
        value_bytes += messages.iter().flat_map(|m| &m.value).map(|v| v.len()).sum::<usize>();
    }
    consumer.commit().await?;
    let elapsed = started_at.elapsed();
    ensure!(value_bytes == records * VALUE.len(), "more was read than was written");
    consumer.close().await?;
    Ok(elapsed)
}

/// Sends one record at a time to a consumer that is waiting.
async fn measure_latency(address: &str, probes: usize) -> Result<()> {
    let producer = Producer::connect(address).await?;
    let mut consumer = member(address, "latency").await?;
    producer.partition_count("latency").await?;
    let (mut from_send_ms, mut from_acknowledgement_ms) = (Vec::new(), Vec::new());
    for _ in 0..probes {
        ensure!(consumer.poll(1, PAUSE).await?.is_empty(), "a record came that was not sent");
        let sent_at = Instant::now();
        let elapsed_ms = || sent_at.elapsed().as_secs_f64() * 1e3;
        let acknowledged = async {
            producer.send("latency", NewRecord::new(&VALUE)).await?.await?;
            anyhow::Ok(elapsed_ms())
        };
        let delivered = async { poll(&mut consumer).await.map(|_| elapsed_ms()) };
        let (acknowledged_ms, delivered_ms) = tokio::try_join!(acknowledged, delivered)?;
        from_send_ms.push(delivered_ms);
        // Below zero if the consumer heard first.
        from_acknowledgement_ms.push(delivered_ms - acknowledged_ms);
    }
    print_latency("send to delivery", from_send_ms);
    print_latency("acknowledgement to delivery", from_acknowledgement_ms);
    Ok(consumer.close().await?)
}

async fn member(address: &str, topic: &str) -> Result<GroupConsumer> {
    let mut consumer = GroupConsumer::connect(address, topic).await?;
    consumer.subscribe(&[topic], Seek::Start).await?;
    Ok(consumer)
}

async fn poll(consumer: &mut GroupConsumer) -> Result<Vec<Message>> {
    let messages = consumer.poll(POLL_RECORDS_MAX, WAIT).await?;
    ensure!(!messages.is_empty(), "no record came");
    Ok(messages)
}

fn print_rate(name: &str, records: usize, elapsed: Duration) {
    let (rate, bytes) = (records as f64 / elapsed.as_secs_f64(), VALUE.len());
    println!("{name}: {rate:.0} records/s ({records} records of {bytes} B in {elapsed:.2?})");
}

fn print_latency(name: &str, mut samples_ms: Vec<f64>) {
    samples_ms.sort_by(f64::total_cmp);
    let count = samples_ms.len();
    let (median, p99) = (samples_ms[count / 2], samples_ms[count * 99 / 100]);
    println!("{name}: median {median:.3} ms, p99 {p99:.3} ms ({count} records)");
}
