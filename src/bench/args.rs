//! The command line, and the cases that it asks for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use bytesize::ByteSize;
use clap::{ValueEnum, value_parser};

use super::batches::LABEL_BYTES;
use super::protocol::Dialect;
use super::workload::{Background, Case, Contestant, Fill, Shape, Workload};
use crate::record::BATCH_BYTES_MAX;

const FETCH_BYTES_MAX: u64 = 64 << 20;

/// Measures a broker under load, beside the most that the machine can do.
#[derive(Clone, Debug, clap::Args)]
pub struct BenchArgs {
    /// What to run [default: all but ingest]
    #[arg(value_name = "WORKLOAD")]
    pub(super) workloads: Vec<Workload>,
    /// Who takes the load [default: both, or the broker alone with --address]
    #[arg(long, value_delimiter = ',', value_name = "WHO")]
    pub(super) against: Vec<Contestant>,
    /// What the load speaks
    #[arg(long, default_value = "native")]
    pub(super) protocol: Dialect,
    /// Run everything this many times, in turn, and report medians
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub(super) rounds: u32,
    /// How long to write
    #[arg(long, default_value = "3s", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(super) duration: Duration,
    /// How long to write before the measurement starts
    #[arg(long, default_value = "500ms", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(super) warmup: Duration,
    /// After writing, wait until the broker has written nothing for this long, and count its rewrites
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    pub(super) settle: Duration,

    /// Stop after this many bytes of batches [default: half the free space, unless the topic has retention]
    #[arg(long, value_name = "SIZE")]
    pub(super) bytes_max: Option<ByteSize>,
    /// Stop after this many records
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(super) records_max: Option<u64>,
    /// Print throughput, memory and disk use this often
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(super) progress: Option<Duration>,
    /// Print JSON, with every round, in place of tables
    #[arg(long)]
    pub(super) json: bool,

    /// Partitions of the topic. Several counts, such as 1,5000, are compared
    #[arg(long, help_heading = "Load", value_delimiter = ',', value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub(super) partitions: Vec<u32>,
    /// The size of a record's value
    #[arg(long, help_heading = "Load", value_name = "SIZE")]
    pub(super) record_bytes: Option<ByteSize>,
    /// Records in a batch
    #[arg(long, help_heading = "Load", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) batch_records: Option<u32>,
    /// Batches in a request. For `wide`, that is its records in a request
    #[arg(long, help_heading = "Load", value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub(super) request_batches: Option<u32>,
    /// Connections that write
    #[arg(long, help_heading = "Load", value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub(super) producers: Option<u32>,
    /// Requests that each producer keeps in flight
    #[arg(long, help_heading = "Load", default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pub(super) in_flight: u32,
    /// Consumers that each read everything at the tail, or that share the partitions in `replay`
    #[arg(long, help_heading = "Load", value_name = "N", value_parser = value_parser!(u32).range(0..=1000))]
    pub(super) consumers: Option<u32>,
    /// Write this many records a second, on a fixed schedule
    #[arg(long, help_heading = "Load", value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub(super) rate: Option<u64>,
    /// Groups that each commit an offset once a second. Several counts, such as 0,10000, are compared
    #[arg(long, help_heading = "Load", value_delimiter = ',', default_value = "0", value_name = "N", value_parser = value_parser!(u32).range(0..=1_000_000))]
    pub(super) committing_groups: Vec<u32>,
    /// Give each batch a producer id and a sequence. For `ingest`, give each record an idempotency key
    #[arg(long, help_heading = "Load")]
    pub(super) idempotent: bool,
    /// The most that one fetch asks for
    #[arg(long, help_heading = "Load", default_value = "4MiB", value_name = "SIZE")]
    pub(super) fetch_bytes: ByteSize,
    /// The most that one fetch asks of each partition
    #[arg(long, help_heading = "Load", default_value = "1MiB", value_name = "SIZE")]
    pub(super) partition_fetch_bytes: ByteSize,
    /// The workload that writes what `replay` reads
    #[arg(long, help_heading = "Load", default_value = "bulk", value_name = "WORKLOAD")]
    pub(super) fill: Fill,
    /// The workload that goes on while `replay` reads
    #[arg(long, help_heading = "Load", default_value = "latency", value_name = "WORKLOAD")]
    pub(super) during: Background,

    /// Give each record one of 10,000 keys
    #[arg(long, help_heading = "Ingestion")]
    pub(super) keyed: bool,
    /// Send to this service's handler `ingest`, with gRPC at --address. No topic is made or read back
    #[arg(
        long,
        help_heading = "Ingestion",
        value_name = "NAME",
        requires = "address",
        conflicts_with = "http"
    )]
    pub(super) service: Option<String>,
    /// Schedule each invocation of that service this far ahead
    #[arg(long, help_heading = "Ingestion", value_name = "TIME", requires = "service", value_parser = humantime::parse_duration)]
    pub(super) delay: Option<Duration>,

    /// Where to make data directories. Each is deleted after its run
    #[arg(long, help_heading = "Broker", default_value = ".", value_name = "DIR")]
    pub(super) dir: PathBuf,
    /// Cores for the broker. The load takes the last core
    #[arg(long, help_heading = "Broker", default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) cores: u32,
    /// A setting of the topic, such as max.message.bytes=2000000. May be repeated
    #[arg(long, help_heading = "Broker", value_name = "NAME=VALUE", value_parser = setting)]
    pub(super) topic_config: Vec<(String, String)>,
    /// Use the broker that listens here, and start none
    #[arg(long, help_heading = "Broker", value_name = "HOST:PORT", conflicts_with = "serve_flags")]
    pub(super) address: Option<String>,
    /// That broker's REST address, which the native protocol needs to create topics
    #[arg(long, help_heading = "Broker", value_name = "HOST:PORT", requires = "address")]
    pub(super) http: Option<String>,
    /// That broker's process, if it is on this machine, to report its CPU, memory and I/O
    #[arg(long, help_heading = "Broker", requires = "address", value_parser = value_parser!(i32).range(1..))]
    pub(super) pid: Option<i32>,
    /// A shell command to run once the topic is ready, just before the warm-up
    #[arg(long, help_heading = "Broker", value_name = "COMMAND")]
    pub(super) before_writing: Option<String>,
    /// A shell command that empties that broker's caches, to run before each pass of `replay`
    #[arg(long, help_heading = "Broker", value_name = "COMMAND", requires = "address")]
    pub(super) before_replay: Option<String>,
    /// More flags for `streamflow serve`
    #[arg(last = true, value_name = "SERVE_FLAG")]
    pub(super) serve_flags: Vec<String>,

    /// Be the ceiling's server, writing to this directory
    #[arg(long, hide = true, value_name = "DIR")]
    pub(super) serve_ceiling: Option<PathBuf>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl BenchArgs {
    /// What one round measures, in order.
    pub(super) fn cases(&self) -> anyhow::Result<Vec<Case>> {
        ensure!(!self.duration.is_zero(), "--duration must be above zero");
        self.check_ingestion()?;
        ensure!(
            self.address.is_none()
                || self.http.is_some()
                || self.service.is_some()
                || self.protocol == Dialect::Kafka,
            "--address needs --http, or --protocol kafka"
        );
        for bytes in [self.fetch_bytes, self.partition_fetch_bytes] {
            ensure!((1..=FETCH_BYTES_MAX).contains(&bytes.0), "a fetch is from 1 B to 64 MiB");
        }
        let contestants = match self.address {
            Some(_) => given_or(&self.against, &[Contestant::Broker]),
            None => given_or(&self.against, Contestant::value_variants()),
        };
        let mut cases = Vec::new();
        for &workload in given_or(&self.workloads, &Workload::USUAL) {
            let shape = self.shape(workload)?;
            for &partitions in given_or(&self.partitions, &[shape.partitions]) {
                for &server in contestants {
                    let group_counts = match server {
                        Contestant::Ceiling if workload == Workload::Ingest => &[][..],
                        Contestant::Ceiling => &[0],
                        Contestant::Broker => &self.committing_groups,
                    };
                    cases.extend(group_counts.iter().map(|&committing_groups| {
                        let shape = Shape { partitions, committing_groups, ..shape };
                        Case { workload, shape, server }
                    }));
                }
            }
        }
        Ok(cases)
    }

    /// Refuses the options that only `ingest` takes without it, and those that it cannot follow.
    fn check_ingestion(&self) -> anyhow::Result<()> {
        ensure!(
            self.workloads == [Workload::Ingest] || !self.keyed && self.service.is_none(),
            "--keyed and --service are for `ingest` alone"
        );
        let unsupported = [
            ("--against ceiling", self.against == [Contestant::Ceiling]),
            ("--batch-records", self.batch_records.is_some()),
            ("--request-batches", self.request_batches.is_some()),
            ("--in-flight", self.in_flight != 1),
            ("--consumers", self.consumers.is_some()),
            ("--rate", self.rate.is_some()),
            ("--committing-groups", self.committing_groups != [0]),
            ("--progress", self.progress.is_some()),
            ("retention", self.has_retention()),
        ];
        for (option, is_given) in unsupported {
            ensure!(
                !is_given || !self.workloads.contains(&Workload::Ingest),
                "`ingest` does not take {option}"
            );
        }
        Ok(())
    }

    /// The workload's own shape, with the options laid over it.
    fn shape(&self, workload: Workload) -> anyhow::Result<Shape> {
        let base = workload.shape(self.fill);
        let record_bytes = self.record_bytes.map_or(base.record_bytes as u64, |size| size.0);
        ensure!(
            (LABEL_BYTES as u64..=BATCH_BYTES_MAX as u64).contains(&record_bytes),
            "--record-bytes must be from {LABEL_BYTES} B to 10 MiB"
        );
        let record_bytes = record_bytes as usize;
        // Batches of many records keep their size when the records change theirs.
        let batch_records = match base.batch_records as usize {
            1 => 1,
            count => (count * base.record_bytes / record_bytes).max(1) as u32,
        };
        let mut shape = Shape {
            record_bytes,
            batch_records: self.batch_records.unwrap_or(batch_records),
            request_batches: self.request_batches.unwrap_or(base.request_batches),
            producers: self.producers.unwrap_or(base.producers),
            in_flight: self.in_flight,
            idempotent: self.idempotent,
            keyed: self.keyed || base.keyed,
            ..base
        };
        if workload != Workload::Replay {
            shape.tails = self.consumers.unwrap_or(base.tails);
            shape.rate = self.rate.or(base.rate);
        }
        let batch_bytes = record_bytes as u64 * u64::from(shape.batch_records);
        ensure!(batch_bytes <= BATCH_BYTES_MAX as u64, "a batch would be above 10 MiB");
        let batches_max = (BATCH_BYTES_MAX as u64 / batch_bytes) as u32;
        ensure!(
            self.request_batches.is_none_or(|count| count <= batches_max),
            "a request would be above 10 MiB"
        );
        shape.request_batches = shape.request_batches.min(batches_max);
        Ok(shape)
    }

    /// Whether the broker may drop records before they are read back.
    pub(super) fn has_retention(&self) -> bool {
        self.topic_config
            .iter()
            .any(|(name, value)| name.starts_with("retention.") && value != "-1")
    }
}

fn given_or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}
