//! Kafka's protocol, in versions that Apache Kafka 4 and StreamFlow both serve.
//!
//! Replies come in the order of their requests, so every correlation id is 0.

use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;

use anyhow::{Context, bail, ensure};
use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteTopicsRequest, FetchRequest, FindCoordinatorRequest,
    IncrementalAlterConfigsRequest, ListOffsetsRequest, OffsetCommitRequest, OffsetFetchRequest,
    ProduceRequest,
};
use kafka_protocol::protocol::{Decodable, Request, StrBytes};
use smallvec::SmallVec;

use super::{FetchLimits, Position, Protocol, read_frame};
use crate::bench::generator::STALL_MAX;
use crate::bench::outbox::Outbox;
use crate::record::BatchHeader;

/// How long the broker may take over a request.
pub(in crate::bench) const TIMEOUT_MS: i32 = STALL_MAX.as_millis() as i32;
const CLIENT_ID: &str = "bench";
const ACKS_ALL: i16 = -1;
const TIME_EARLIEST: i64 = -2;
const TIME_LATEST: i64 = -1;
/// A reply's size and correlation id.
const REPLY_HEADER_BYTES: usize = 8;

/// A request, and the version that is sent: the last without tagged fields, so all have one header.
pub(in crate::bench) trait Versioned: Request {
    const VERSION: i16;
}

macro_rules! versions {
    ($($request:ident $version:literal,)*) => {
        $(impl Versioned for $request {
            const VERSION: i16 = $version;
        })*
    };
}

versions! {
    ProduceRequest 8,
    FetchRequest 11,
    ListOffsetsRequest 5,
    OffsetCommitRequest 7,
    OffsetFetchRequest 5,
    FindCoordinatorRequest 2,
    CreateTopicsRequest 4,
    DeleteTopicsRequest 3,
    IncrementalAlterConfigsRequest 0,
}

pub(in crate::bench) struct Kafka;

impl Protocol for Kafka {
    fn greet(&self, _: &mut TcpStream) -> anyhow::Result<()> {
        Ok(())
    }

    fn stored_ranges(
        &self,
        socket: &mut TcpStream,
        topic: &str,
        partitions: u32,
    ) -> anyhow::Result<Vec<Range<i64>>> {
        let starts = list_offsets(socket, topic, partitions, TIME_EARLIEST)?;
        let ends = list_offsets(socket, topic, partitions, TIME_LATEST)?;
        Ok(starts.into_iter().zip(ends).map(|(start, end)| start..end).collect())
    }

    fn merges_batches(&self) -> bool {
        true
    }

    // The codec allocates for each message and copies each batch, so writes do without it.
    fn put_produce(
        &self,
        out: &mut Outbox,
        topic: &str,
        partitions: &[u32],
        put_batch: &mut dyn FnMut(&mut Outbox, usize),
    ) {
        put_frame::<ProduceRequest>(out, |out| {
            out.inline.put_i16(-1); // No transactional id.
            out.inline.put_i16(ACKS_ALL);
            out.inline.put_i32(TIMEOUT_MS);
            out.inline.put_u32(1);
            put_string(&mut out.inline, topic);
            out.inline.put_u32(partitions.len() as u32);
            for (index, &partition) in partitions.iter().enumerate() {
                out.inline.put_u32(partition);
                out.put_sized(|out| put_batch(out, index));
            }
        });
    }

    fn read_produced(&self, frame: Bytes, offsets: &mut Vec<i64>) -> anyhow::Result<()> {
        let Some(mut produced) = successes(&frame[REPLY_HEADER_BYTES..]) else {
            let topics = decode::<ProduceRequest>(frame)?.responses;
            for partition in topics.iter().flat_map(|topic| &topic.partition_responses) {
                check(partition.error_code, partition.error_message.as_ref())?;
            }
            bail!("the broker's reply does not match the request");
        };
        // Apache Kafka answers in an order of its own.
        produced.sort_unstable();
        offsets.extend(produced.iter().map(|(_, offset)| offset));
        Ok(())
    }

    fn put_fetch(
        &self,
        out: &mut Outbox,
        topic: &str,
        positions: &[Position],
        limits: FetchLimits,
    ) {
        let partitions = positions.iter().map(|&(partition, offset)| {
            FetchPartition::default()
                .with_partition(partition as i32)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(limits.partition_bytes)
        });
        let topic =
            FetchTopic::default().with_topic(text(topic)).with_partitions(partitions.collect());
        let fetch = FetchRequest::default()
            .with_max_wait_ms(limits.wait_ms)
            .with_min_bytes(1)
            .with_max_bytes(limits.bytes)
            .with_topics(vec![topic]);
        put_request(out, &fetch);
    }

    fn read_fetched(
        &self,
        frame: Bytes,
        asked: &[Position],
    ) -> anyhow::Result<Vec<(usize, Bytes)>> {
        let fetched = decode::<FetchRequest>(frame)?;
        check(fetched.error_code, None)?;
        let (mut runs, mut index) = (Vec::new(), 0);
        for partition in fetched.responses.into_iter().flat_map(|topic| topic.partitions) {
            check(partition.error_code, None)?;
            let Some(run) = partition.records.and_then(whole_batches) else { continue };
            // Replies mostly keep the request's order, so the search goes on from the last find.
            index = (index..asked.len())
                .chain(0..index)
                .find(|&index| asked[index].0 == partition.partition_index as u32)
                .context("a reply has a partition that was not fetched")?;
            runs.push((index, run));
        }
        Ok(runs)
    }

    fn put_commit(&self, out: &mut Outbox, group: &str, topic: &str, position: Position) {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(position.0 as i32)
            .with_committed_offset(position.1);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(text(topic))
            .with_partitions(vec![partition]);
        let commit = OffsetCommitRequest::default().with_group_id(text(group));
        put_request(out, &commit.with_topics(vec![topic]));
    }

    fn read_commit(&self, frame: Bytes) -> anyhow::Result<()> {
        let topics = decode::<OffsetCommitRequest>(frame)?.topics;
        let partition = topics.iter().flat_map(|topic| &topic.partitions).next();
        check(partition.context("the broker left the partition out")?.error_code, None)
    }

    fn committed(
        &self,
        socket: &mut TcpStream,
        group: &str,
        topic: &str,
        partition: u32,
    ) -> anyhow::Result<Option<i64>> {
        let topic = OffsetFetchRequestTopic::default()
            .with_name(text(topic))
            .with_partition_indexes(vec![partition as i32]);
        let fetch = OffsetFetchRequest::default().with_group_id(text(group));
        let reply = call(socket, &fetch.with_topics(Some(vec![topic])))?;
        check(reply.error_code, None)?;
        let partition = reply.topics.iter().flat_map(|topic| &topic.partitions).next();
        let partition = partition.context("the broker left the partition out")?;
        check(partition.error_code, None)?;
        Ok(Some(partition.committed_offset).filter(|offset| *offset >= 0))
    }
}

/// Apache Kafka cuts the last batch off at the byte limit. `None` if no batch is left.
fn whole_batches(mut run: Bytes) -> Option<Bytes> {
    let mut rest = &run[..];
    while let Some(header) = BatchHeader::new(rest)
        && let Some(after) = rest.get(header.batch_bytes().max(BatchHeader::BYTES)..)
    {
        rest = after;
    }
    run.truncate(run.len() - rest.len());
    (!run.is_empty()).then_some(run)
}

/// The partitions and offsets in a reply to a write, if it has one topic and no error.
fn successes(mut body: &[u8]) -> Option<SmallVec<[Position; 16]>> {
    fn skip_string(body: &mut &[u8]) -> Option<()> {
        let length = body.try_get_i16().ok()?;
        body.split_off(..length.max(0) as usize).map(drop)
    }
    (body.try_get_u32().ok()? == 1).then_some(())?;
    skip_string(&mut body)?;
    let mut produced = SmallVec::new();
    for _ in 0..body.try_get_u32().ok()? {
        let mut fields = body.split_off(..34)?;
        let (partition, error, offset) = (fields.get_u32(), fields.get_i16(), fields.get_i64());
        fields.advance(16); // The append time and the log's start.
        let refused_records = fields.get_u32();
        (error == 0 && offset >= 0 && refused_records == 0).then_some(())?;
        skip_string(&mut body)?;
        produced.push((partition, offset));
    }
    Some(produced)
}

fn list_offsets(
    socket: &mut TcpStream,
    topic: &str,
    partitions: u32,
    time: i64,
) -> anyhow::Result<Vec<i64>> {
    let asked = (0..partitions as i32).map(|index| {
        ListOffsetsPartition::default().with_partition_index(index).with_timestamp(time)
    });
    let topic = ListOffsetsTopic::default().with_name(text(topic)).with_partitions(asked.collect());
    let request = ListOffsetsRequest::default().with_replica_id((-1).into());
    let topics = call(socket, &request.with_topics(vec![topic]))?.topics;
    let mut found: Vec<_> = topics.into_iter().flat_map(|topic| topic.partitions).collect();
    ensure!(found.len() == partitions as usize, "the broker left partitions out");
    found.sort_unstable_by_key(|partition| partition.partition_index);
    found.iter().map(|found| check(found.error_code, None).map(|()| found.offset)).collect()
}

/// Any of the codec's kinds of string.
pub(in crate::bench) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.into()).into()
}

pub(in crate::bench) fn check(code: i16, message: Option<&StrBytes>) -> anyhow::Result<()> {
    let Some(error) = ResponseError::try_from_code(code) else { return Ok(()) };
    let message = message.map_or_else(|| error.to_string(), StrBytes::to_string);
    bail!("the broker answered: {message} (error {code})")
}

pub(in crate::bench) fn call<R: Versioned>(
    socket: &mut TcpStream,
    request: &R,
) -> anyhow::Result<R::Response> {
    let mut out = Outbox::default();
    put_request(&mut out, request);
    socket.write_all(&out.inline)?;
    decode::<R>(read_frame(socket)?)
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_u16(text.len() as u16);
    out.put_slice(text.as_bytes());
}

fn put_frame<R: Versioned>(out: &mut Outbox, put_body: impl FnOnce(&mut Outbox)) {
    out.put_sized(|out| {
        out.inline.put_i16(R::KEY);
        out.inline.put_i16(R::VERSION);
        out.inline.put_i32(0);
        put_string(&mut out.inline, CLIENT_ID);
        put_body(out);
    });
}

fn put_request<R: Versioned>(out: &mut Outbox, request: &R) {
    put_frame::<R>(out, |out| {
        request
            .encode(&mut out.inline, R::VERSION)
            .expect("its version has each field that is set");
    });
}

fn decode<R: Versioned>(mut frame: Bytes) -> anyhow::Result<R::Response> {
    frame.advance(REPLY_HEADER_BYTES);
    R::Response::decode(&mut frame, R::VERSION).context("the broker's reply is malformed")
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ProduceResponse;
    use kafka_protocol::messages::produce_response::{
        PartitionProduceResponse, TopicProduceResponse,
    };
    use kafka_protocol::protocol::Encodable;

    use super::*;

    fn read(partitions: [(i32, i16, i64); 2]) -> anyhow::Result<Vec<i64>> {
        let partitions = partitions.map(|(index, error, offset)| {
            let partition = PartitionProduceResponse::default().with_index(index);
            partition.with_error_code(error).with_base_offset(offset)
        });
        let topic = TopicProduceResponse::default().with_partition_responses(partitions.into());
        let reply = ProduceResponse::default().with_responses(vec![topic.with_name(text("a"))]);
        let (mut frame, mut offsets) = (vec![0; REPLY_HEADER_BYTES], Vec::new());
        reply.encode(&mut frame, ProduceRequest::VERSION)?;
        Kafka.read_produced(frame.into(), &mut offsets).map(|()| offsets)
    }

    #[test]
    fn a_batch_that_is_cut_off_is_dropped() {
        let batch = crate::record::Batch::placeholder(1, 1).bytes().clone();
        let two = Bytes::from(batch.repeat(2));
        for length in batch.len()..two.len() {
            assert_eq!(whole_batches(two.slice(..length)), Some(batch.clone()));
        }
        assert_eq!(whole_batches(batch.slice(..20)), None);
    }

    #[test]
    fn acknowledgements_are_put_in_order_and_an_error_is_named() {
        assert_eq!(read([(9, 0, 90), (4, 0, 400)]).unwrap(), [400, 90]);
        assert!(read([(9, 0, 90), (4, 6, -1)]).unwrap_err().to_string().contains("error 6"));
    }
}
