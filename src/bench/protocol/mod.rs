//! All that the generator knows of a wire protocol. Every frame starts with its size, as an `i32`.

pub(super) mod kafka;
mod native;

use std::io::Read;
use std::net::TcpStream;

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};

pub(super) use self::kafka::Kafka;
pub(super) use self::native::Native;
use super::outbox::Outbox;
use crate::wire::FrameHeader;

/// Above any request that the generator makes, and any reply that it asks for.
const FRAME_BYTES_MAX: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Dialect {
    /// Version 2 of StreamFlow's own protocol
    Native,
    /// Apache Kafka's protocol, with acks=all
    Kafka,
}

impl Dialect {
    pub(super) fn protocol(self) -> &'static dyn Protocol {
        match self {
            Self::Native => &Native,
            Self::Kafka => &Kafka,
        }
    }
}

/// The limits of one fetch.
#[derive(Clone, Copy, Debug)]
pub(super) struct FetchLimits {
    pub(super) wait_ms: i32,
    pub(super) bytes: i32,
    pub(super) partition_bytes: i32,
}

/// A partition, and the next offset to read from it.
pub(super) type Position = (u32, i64);

/// Methods that read a reply take its whole frame, and fail if it reports any error.
pub(super) trait Protocol {
    /// Does what a new connection must do first.
    fn greet(&self, socket: &mut TcpStream) -> anyhow::Result<()>;

    /// The offsets that each of a topic's partitions holds.
    fn stored_ranges(
        &self,
        socket: &mut TcpStream,
        topic: &str,
        partitions: u32,
    ) -> anyhow::Result<Vec<std::ops::Range<i64>>>;

    /// Whether a request has at most one batch for a partition. Its partitions must then ascend.
    fn merges_batches(&self) -> bool;

    /// Appends a request with one batch for each of `partitions`. `put_batch` appends the batch
    /// with that index.
    fn put_produce(
        &self,
        out: &mut Outbox,
        topic: &str,
        partitions: &[u32],
        put_batch: &mut dyn FnMut(&mut Outbox, usize),
    );

    /// Appends each batch's first offset to `offsets`, in the request's order.
    fn read_produced(&self, frame: Bytes, offsets: &mut Vec<i64>) -> anyhow::Result<()>;

    /// Appends a request to read from `positions`.
    fn put_fetch(&self, out: &mut Outbox, topic: &str, positions: &[Position], limits: FetchLimits);

    /// Returns runs of whole batches, each with the index of its position in `asked`.
    fn read_fetched(&self, frame: Bytes, asked: &[Position])
    -> anyhow::Result<Vec<(usize, Bytes)>>;

    /// Appends a request to store a group's position, from outside the group.
    fn put_commit(&self, out: &mut Outbox, group: &str, topic: &str, position: Position);

    /// Reads the reply to such a request.
    fn read_commit(&self, frame: Bytes) -> anyhow::Result<()>;

    /// A group's offset in one partition, if it has one.
    fn committed(
        &self,
        socket: &mut TcpStream,
        group: &str,
        topic: &str,
        partition: u32,
    ) -> anyhow::Result<Option<i64>>;
}

/// The size of the frame that starts `bytes`, once its size field is there.
pub(super) fn frame_bytes(mut bytes: &[u8]) -> anyhow::Result<Option<usize>> {
    let Ok(size) = bytes.try_get_u32() else { return Ok(None) };
    let range = FrameHeader::BYTES..=FRAME_BYTES_MAX;
    ensure!(range.contains(&(4 + size as usize)), "the peer sent a frame of {size} bytes");
    Ok(Some(4 + size as usize))
}

/// Waits for one whole frame.
fn read_frame(socket: &mut TcpStream) -> anyhow::Result<Bytes> {
    let mut frame = vec![0; 4];
    socket.read_exact(&mut frame).context("the broker did not answer")?;
    frame.resize(frame_bytes(&frame)?.unwrap_or_default(), 0);
    socket.read_exact(&mut frame[4..]).context("the broker did not finish its answer")?;
    Ok(frame.into())
}
