//! A blocking client of the native protocol that sends just what it is told to, and never retries.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::Bytes;
use streamflow::record::{Batch, BatchBuilder, ProducerStamp};
use streamflow::wire::{self, Chunks, ErrorCode, FrameHeader, Request, v2};

/// Turns a hang into a failure. It is shorter than the longest wait that a fetch can ask for.
const PATIENCE: Duration = Duration::from_secs(25);

pub struct Client {
    pub stream: TcpStream,
}

impl Client {
    /// Opens with HELLO, as a client of version 2 must.
    pub fn connect(address: &str) -> Self {
        let mut client = Self::connect_silently(address);
        client.call(&v2::Hello::default());
        client
    }

    pub fn connect_silently(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream }
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    pub fn send(&mut self, request: &impl Request) {
        self.send_bytes(&frame(request));
    }

    pub fn receive_frame(&mut self) -> io::Result<(FrameHeader, Bytes)> {
        let mut header = [0; FrameHeader::BYTES];
        self.stream.read_exact(&mut header)?;
        let header = FrameHeader::peek(&header).unwrap();
        let mut payload = vec![0; header.payload_bytes().unwrap()];
        self.stream.read_exact(&mut payload)?;
        Ok((header, payload.into()))
    }

    /// The next reply, which must be to a request of type `R`.
    pub fn try_receive<R: Request>(&mut self) -> io::Result<R::Reply> {
        let (header, payload) = self.receive_frame()?;
        assert_eq!((header.key, header.version), (R::KEY, R::VERSION));
        Ok(wire::decode(payload, usize::MAX).unwrap())
    }

    #[track_caller]
    pub fn receive<R: Request>(&mut self) -> R::Reply {
        self.try_receive::<R>().unwrap()
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, request: &R) -> R::Reply {
        self.send(request);
        self.receive::<R>()
    }

    /// Fails unless the broker ends the connection in good order, with nothing more to say.
    #[track_caller]
    pub fn expect_end(&mut self) {
        assert_eq!(self.stream.read(&mut [0]).unwrap(), 0);
    }

    /// Appends one batch, and returns its offset.
    #[track_caller]
    pub fn append(&mut self, topic: &str, partition: i32, batch: Bytes) -> Result<i64, ErrorCode> {
        let [outcome] = outcomes(self.call(&produce(topic, [(partition, batch)])))[..] else {
            panic!("one batch must have one outcome");
        };
        outcome
    }

    /// Fails unless a value of each size can be written and read back.
    #[track_caller]
    pub fn assert_served(&mut self, sizes_bytes: &[usize]) {
        for &size_bytes in sizes_bytes {
            let value = value(7, size_bytes);
            let offset = self.append("served", 0, batch(&[&value])).unwrap();
            let reply = self.call(&fetch("served", [(0, offset)]));
            assert!(records(&reply.partitions[0]) == [(offset, value.into())]);
        }
    }

    /// Every value in a partition. Fails unless their offsets count from 0 without gaps.
    #[track_caller]
    pub fn read_all(&mut self, topic: &str, partition: i32) -> Vec<Bytes> {
        let mut all = Vec::new();
        loop {
            let reply = self.call(&fetch(topic, [(partition, all.len() as i64)]));
            assert!(reply.status.is_ok(), "{:?}", reply.status);
            let Some(found) = reply.partitions.first() else { return all };
            for (offset, value) in records(found) {
                assert_eq!(offset, all.len() as i64);
                all.push(value);
            }
        }
    }
}

pub fn frame(request: &impl Request) -> Vec<u8> {
    let mut chunks = Chunks::default();
    wire::encode_request(&mut chunks, request);
    chunks.take().concat()
}

/// The start of a frame that claims `size`.
pub fn header(size: i32, key: i16, version: i16) -> Vec<u8> {
    [&size.to_be_bytes()[..], &key.to_be_bytes(), &version.to_be_bytes()].concat()
}

pub fn batch(values: &[impl AsRef<[u8]>]) -> Bytes {
    stamped_batch(None, values)
}

pub fn stamped_batch(stamp: Option<ProducerStamp>, values: &[impl AsRef<[u8]>]) -> Bytes {
    let mut builder = BatchBuilder::default();
    values.iter().for_each(|value| builder.push(1, None, Some(value.as_ref()), &[]));
    builder.finish(stamp).unwrap().bytes().clone()
}

/// A value that no other `seed` gives, if it has 8 bytes or more.
pub fn value(seed: u64, size_bytes: usize) -> Vec<u8> {
    let mut value = seed.to_be_bytes().repeat(size_bytes.div_ceil(8));
    value.truncate(size_bytes);
    value
}

pub fn produce(topic: &str, batches: impl IntoIterator<Item = (i32, Bytes)>) -> v2::Produce {
    let part = |(partition, batch)| v2::ProducePartition { partition, batch };
    let partitions = batches.into_iter().map(part).collect();
    v2::Produce { topics: vec![v2::ProduceTopic { name: topic.into(), partitions }] }
}

pub fn positions(topic: &str, at: impl IntoIterator<Item = (i32, i64)>) -> v2::TopicPositions {
    let partitions = at.into_iter().map(|(partition, at)| v2::Position { partition, at }).collect();
    v2::TopicPositions { name: topic.into(), partitions }
}

/// A fetch of as much as the broker will give, without waiting.
pub fn fetch(topic: &str, offsets: impl IntoIterator<Item = (i32, i64)>) -> v2::Fetch {
    let topics = vec![positions(topic, offsets)];
    v2::Fetch { wait_ms_max: 0, bytes_max: i32::MAX, partition_bytes_max: i32::MAX, topics }
}

#[track_caller]
pub fn outcomes(reply: v2::Offsets) -> Vec<Result<i64, ErrorCode>> {
    assert!(reply.status.is_ok(), "{:?}", reply.status);
    let outcome = |found: v2::Offset| {
        assert_eq!(found.status.is_ok(), found.offset != -1, "{found:?}");
        if found.status.is_ok() { Ok(found.offset) } else { Err(found.status.code) }
    };
    reply.partitions.into_iter().map(outcome).collect()
}

/// The offset and value of each record, from batches whose checksums must hold.
#[track_caller]
pub fn records(found: &v2::FetchedPartition) -> Vec<(i64, Bytes)> {
    assert!(found.status.is_ok(), "{:?}", found.status);
    let mut records = Vec::new();
    for mut bytes in found.batches.0.iter().cloned() {
        while let Some(batch) = Batch::split(&mut bytes).unwrap() {
            batch.verify_checksum().unwrap();
            let body = batch.body().unwrap();
            for record in body.records().map(Result::unwrap) {
                records.push((record.offset, body.share(record.value.unwrap())));
            }
        }
    }
    records
}
