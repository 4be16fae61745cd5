//! The workloads, as the shapes of the load that they make.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Workload {
    /// 1 KiB records in 256 KiB batches, 16 partitions, 4 producers
    Bulk,
    /// Keyed 200 B records, 8 to a request, 1,000 partitions, 16 producers
    Wide,
    /// 64 connections, each waiting for its one 100 B record, 64 partitions
    Chatty,
    /// 20,000 records of 1 KiB a second on a fixed schedule, producer to consumer
    Latency,
    /// `bulk` with three consumers at the tail
    Fanout,
    /// One partition, then all, read from the start with cold caches while writes go on
    Replay,
    /// 200 B records from 4 exactly-once producers over gRPC, 16 partitions. Runs only when named
    Ingest,
}

/// The workloads that can write what a replay reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Fill {
    Bulk,
    Wide,
}

/// The workloads that can go on during a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Background {
    Latency,
    Bulk,
    Wide,
    Chatty,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Contestant {
    /// A bare loop that only checksums, writes durably and replies; for `replay`, the disk and loopback
    Ceiling,
    /// `streamflow serve`, or the broker at --address
    Broker,
}

/// How a load writes to its topic and follows it.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(super) struct Shape {
    pub(super) partitions: u32,
    /// Of a record's value.
    pub(super) record_bytes: usize,
    pub(super) batch_records: u32,
    /// On a schedule, a request has only the batches that are due.
    pub(super) request_batches: u32,
    /// Whether a key picks each batch's partition. If not, producers share the partitions out.
    pub(super) keyed: bool,
    pub(super) idempotent: bool,
    pub(super) producers: u32,
    /// Requests, for each producer.
    pub(super) in_flight: u32,
    /// Consumers that each read every record as it arrives.
    pub(super) tails: u32,
    /// Records a second. `None` is as fast as replies allow.
    pub(super) rate: Option<u64>,
    /// Consumer groups that each commit an offset once a second.
    pub(super) committing_groups: u32,
}

const BULK: Shape = Shape {
    partitions: 16,
    record_bytes: 1024,
    batch_records: 256,
    request_batches: 1,
    keyed: false,
    idempotent: false,
    producers: 4,
    in_flight: 1,
    tails: 0,
    rate: None,
    committing_groups: 0,
};
const WIDE: Shape = Shape {
    partitions: 1000,
    record_bytes: 200,
    batch_records: 1,
    request_batches: 8,
    keyed: true,
    producers: 16,
    ..BULK
};
const CHATTY: Shape =
    Shape { partitions: 64, record_bytes: 100, batch_records: 1, producers: 64, ..BULK };
const LATENCY: Shape = Shape {
    batch_records: 1,
    request_batches: 64,
    producers: 16,
    tails: 1,
    rate: Some(20_000),
    ..BULK
};

const INGEST: Shape = Shape { record_bytes: 200, batch_records: 1, ..BULK };

impl Workload {
    /// Those that run when none is named.
    pub(super) const USUAL: [Self; 6] =
        [Self::Bulk, Self::Wide, Self::Chatty, Self::Latency, Self::Fanout, Self::Replay];

    /// The load that it writes with. For a replay, that is the one that fills the topic.
    pub(super) fn shape(self, fill: Fill) -> Shape {
        match (self, fill) {
            (Self::Bulk, _) | (Self::Replay, Fill::Bulk) => BULK,
            (Self::Wide, _) | (Self::Replay, Fill::Wide) => WIDE,
            (Self::Chatty, _) => CHATTY,
            (Self::Latency, _) => LATENCY,
            (Self::Fanout, _) => Shape { tails: 3, ..BULK },
            (Self::Ingest, _) => INGEST,
        }
    }
}

impl Background {
    pub(super) fn shape(self) -> Option<Shape> {
        match self {
            Self::Latency => Some(LATENCY),
            Self::Bulk => Some(BULK),
            Self::Wide => Some(WIDE),
            Self::Chatty => Some(CHATTY),
            Self::None => None,
        }
    }
}

/// One load against one contestant.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) workload: Workload,
    pub(super) shape: Shape,
    pub(super) server: Contestant,
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (workload, server) = (name(self.workload), name(self.server));
        write!(
            formatter,
            "{workload} against the {server}, partitions: {}",
            self.shape.partitions
        )?;
        match self.shape.committing_groups {
            0 => Ok(()),
            count => write!(formatter, ", committing groups: {count}"),
        }
    }
}

/// What the command line calls `value`.
pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
