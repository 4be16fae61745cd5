//! Version 2 of StreamFlow's own protocol.

use std::io::Write;
use std::net::TcpStream;

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut, Bytes};

use super::{FetchLimits, Position, Protocol, read_frame};
use crate::bench::outbox::Outbox;
use crate::wire::{self, ApiKey, Chunks, FrameHeader, Request, Status, Wire, v2};

pub(in crate::bench) struct Native;

impl Protocol for Native {
    fn greet(&self, socket: &mut TcpStream) -> anyhow::Result<()> {
        check(&call(socket, &v2::Hello { client: "streamflow bench".into() })?.status)
    }

    fn stored_ranges(
        &self,
        socket: &mut TcpStream,
        topic: &str,
        partitions: u32,
    ) -> anyhow::Result<Vec<std::ops::Range<i64>>> {
        let (mut starts, mut ends) = (Vec::new(), Vec::new());
        for (time, offsets) in [(v2::TIME_EARLIEST, &mut starts), (v2::TIME_LATEST, &mut ends)] {
            let topics = one_topic(topic, (0..partitions).map(|partition| (partition, time)));
            read_offsets(call(socket, &v2::ListOffsets { topics })?, offsets)?;
            ensure!(offsets.len() == partitions as usize, "the broker left partitions out");
        }
        Ok(starts.into_iter().zip(ends).map(|(start, end)| start..end).collect())
    }

    fn merges_batches(&self) -> bool {
        false
    }

    // The codec takes only whole batches, so this one layout is written in place.
    fn put_produce(
        &self,
        out: &mut Outbox,
        topic: &str,
        partitions: &[u32],
        put_batch: &mut dyn FnMut(&mut Outbox, usize),
    ) {
        out.put_sized(|out| {
            out.inline.put_i16(ApiKey::PRODUCE.0);
            out.inline.put_i16(v2::Produce::VERSION);
            out.inline.put_u32(1);
            out.inline.put_u32(topic.len() as u32);
            out.inline.put_slice(topic.as_bytes());
            out.inline.put_u32(partitions.len() as u32);
            for (index, &partition) in partitions.iter().enumerate() {
                out.inline.put_u32(partition);
                out.put_sized(|out| put_batch(out, index));
            }
        });
    }

    fn read_produced(&self, frame: Bytes, offsets: &mut Vec<i64>) -> anyhow::Result<()> {
        read_offsets(decode(frame)?, offsets)
    }

    fn put_fetch(
        &self,
        out: &mut Outbox,
        topic: &str,
        positions: &[Position],
        limits: FetchLimits,
    ) {
        let fetch = v2::Fetch {
            wait_ms_max: limits.wait_ms,
            bytes_max: limits.bytes,
            partition_bytes_max: limits.partition_bytes,
            topics: one_topic(topic, positions.iter().copied()),
        };
        encode(&fetch).iter().for_each(|chunk| out.share(chunk));
    }

    fn read_fetched(&self, frame: Bytes, _: &[Position]) -> anyhow::Result<Vec<(usize, Bytes)>> {
        let fetched: v2::Fetched = decode(frame)?;
        check(&fetched.status)?;
        let mut runs = Vec::with_capacity(fetched.partitions.len());
        for partition in fetched.partitions {
            check(&partition.status)?;
            runs.extend(partition.batches.0.into_iter().map(|run| (partition.index as usize, run)));
        }
        Ok(runs)
    }

    fn put_commit(&self, out: &mut Outbox, group: &str, topic: &str, position: Position) {
        let topics = one_topic(topic, [position].into_iter());
        let commit = v2::OffsetCommit { group: group.into(), member: None, generation: 0, topics };
        encode(&commit).iter().for_each(|chunk| out.share(chunk));
    }

    fn read_commit(&self, frame: Bytes) -> anyhow::Result<()> {
        only_offset(decode(frame)?).map(drop)
    }

    fn committed(
        &self,
        socket: &mut TcpStream,
        group: &str,
        topic: &str,
        partition: u32,
    ) -> anyhow::Result<Option<i64>> {
        let topics = one_topic(topic, [(partition, 0)].into_iter());
        let offset = only_offset(call(socket, &v2::OffsetFetch { group: group.into(), topics })?)?;
        Ok((offset >= 0).then_some(offset))
    }
}

fn one_topic(topic: &str, positions: impl Iterator<Item = Position>) -> Vec<v2::TopicPositions> {
    let partitions =
        positions.map(|(partition, at)| v2::Position { partition: partition as i32, at });
    vec![v2::TopicPositions { name: topic.into(), partitions: partitions.collect() }]
}

fn read_offsets(reply: v2::Offsets, offsets: &mut Vec<i64>) -> anyhow::Result<()> {
    check(&reply.status)?;
    for partition in reply.partitions {
        check(&partition.status)?;
        ensure!(partition.offset >= 0, "the broker answered with a negative offset");
        offsets.push(partition.offset);
    }
    Ok(())
}

fn only_offset(reply: v2::Offsets) -> anyhow::Result<i64> {
    check(&reply.status)?;
    let partition = reply.partitions.first().context("the broker left the partition out")?;
    check(&partition.status).map(|()| partition.offset)
}

fn check(status: &Status) -> anyhow::Result<()> {
    ensure!(status.is_ok(), "the broker answered: {} (error {})", status.message, status.code.0);
    Ok(())
}

fn encode(request: &impl Request) -> Vec<Bytes> {
    let mut chunks = Chunks::default();
    wire::encode_request(&mut chunks, request);
    chunks.take()
}

fn decode<T: Wire>(mut frame: Bytes) -> anyhow::Result<T> {
    frame.advance(FrameHeader::BYTES);
    wire::decode(frame, usize::MAX).context("the broker's reply is malformed")
}

fn call<R: Request>(socket: &mut TcpStream, request: &R) -> anyhow::Result<R::Reply> {
    socket.write_all(&encode(request).concat())?;
    decode(read_frame(socket)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_produce_written_in_place_equals_the_codecs() {
        let batch = Bytes::from(vec![7; 20_000]);
        let mut out = Outbox::default();
        Native.put_produce(&mut out, "events", &[4, 2], &mut |out, _| out.share(&batch));

        let entry = |partition| v2::ProducePartition { partition, batch: batch.clone() };
        let topic =
            v2::ProduceTopic { name: "events".into(), partitions: vec![entry(4), entry(2)] };
        let expected = encode(&v2::Produce { topics: vec![topic] }).concat();
        assert_eq!(out.slices().collect::<Vec<_>>().concat(), expected);
    }
}
