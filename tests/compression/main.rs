//! Compressed batches and topic settings, against a real broker.
#![cfg(feature = "server")]

mod codecs;
#[path = "../common/mod.rs"]
mod common;
mod forge;
mod settings;

use bytes::Bytes;
use common::client::{Client, fetch};
use common::kafka::{Kafka, topic_name};
use common::{Server, eventually};
use forge::{STYLES, compressed, edited, gzip, lz4, plain, raw_snappy, zeros, zstd};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use lz4_flex::frame::{BlockMode, FrameInfo};
use serde_json::{Value, json};
use streamflow::client::{Consumer, Seek};
use streamflow::record::{BATCH_BYTES_MAX, Batch, Codec};
use streamflow::wire::{ErrorCode, v1};

/// The smallest broker, with a topic `t` of one partition.
fn start(config: Value) -> (Server, Kafka) {
    let server = Server::start(&["--cores=1", "--memory=128MiB", "--cleaning-delay=100ms"]);
    server.create_topic("t", 1);
    configure(&server, config);
    let kafka = Kafka::connect(&server.address);
    (server, kafka)
}

#[track_caller]
fn configure(server: &Server, config: Value) {
    let (status, reply) = server.rest("PATCH", "/topics/t", json!({"config": config}));
    assert_eq!(status, 200, "{reply}");
}

fn produce(batch: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(batch));
    let topic = TopicProduceData::default().with_name(topic_name("t"));
    let topics = vec![topic.with_partition_data(vec![partition])];
    ProduceRequest::default().with_acks(-1).with_topic_data(topics)
}

fn receive(kafka: &mut Kafka) -> PartitionProduceResponse {
    kafka.receive::<ProduceRequest>().responses.remove(0).partition_responses.remove(0)
}

fn send(kafka: &mut Kafka, batch: Bytes) -> PartitionProduceResponse {
    kafka.send(9, &produce(batch));
    receive(kafka)
}

#[track_caller]
fn store(kafka: &mut Kafka, batch: Bytes) {
    let reply = send(kafka, batch);
    assert_eq!(reply.error_code, 0, "{:?}", reply.error_message);
}

fn fetch_v1(offset: i64) -> v1::Fetch {
    v1::Fetch { topic: "t".into(), partition: 0, offset, max_records: 9999, max_bytes: i32::MAX }
}

/// The offset, timestamp and value of every record from `offset` on.
fn read_v1(server: &Server, mut offset: i64) -> Vec<(i64, i64, Vec<u8>)> {
    let (mut client, mut all) = (Client::connect_silently(&server.address), Vec::new());
    loop {
        let reply = client.call(&fetch_v1(offset));
        assert_eq!(reply.error, ErrorCode::NONE);
        if reply.messages.count == 0 {
            return all;
        }
        let add = |one: v1::Message<'_>| {
            offset = one.offset + 1;
            all.push((one.offset, one.timestamp_ms, one.value.unwrap().to_vec()));
        };
        reply.messages.read(add).unwrap();
    }
}

fn stored(server: &Server) -> Vec<Batch> {
    let (mut client, mut all) = (server.connect(), Vec::<Batch>::new());
    loop {
        let offset = all.last().map_or(0, |batch| batch.header().end_offset());
        let Some(found) = client.call(&fetch("t", [(0, offset)])).partitions.pop() else {
            return all;
        };
        for mut bytes in found.batches.0 {
            all.extend(std::iter::from_fn(|| Batch::split(&mut bytes).unwrap()));
        }
    }
}

#[tokio::test]
async fn every_codec_is_stored_as_it_came_and_read_through_every_protocol() {
    let (mut server, mut kafka) = start(json!({}));
    let (mut values, mut sent) = (Vec::new(), Vec::new());
    for (style, repeats) in STYLES.into_iter().flat_map(|style| [(style, 1), (style, 5000)]) {
        let indexes = values.len()..values.len() + 30;
        values.extend(indexes.clone().map(|index| format!("{index:04}").repeat(repeats)));
        let batch = plain(indexes.map(|index| (1000 + index as i64, 0, &values[index])));
        sent.push(compressed(&batch, style.0, style.1));
        // The latest timestamp is left unset, as some clients leave it.
        store(&mut kafka, edited(sent.last().unwrap(), 35, &[0xff; 8]));
    }
    server.restart();

    let content = |bytes: &Bytes| bytes.slice(16..);
    assert!(stored(&server).iter().map(Batch::bytes).map(content).eq(sent.iter().map(content)));
    let expected =
        (0..).zip(&values).map(|(at, value)| (at, 1000 + at, value.clone().into_bytes()));
    assert!(read_v1(&server, 7).into_iter().eq(expected.skip(7)));
    for offset in (1..values.len()).step_by(30) {
        let path = format!("/topics/t/records?offset={offset}&limit=29");
        let page = server.rest("GET", &path, Value::Null).1;
        let page = page.as_array().unwrap().iter().map(|record| record["value"].as_str().unwrap());
        assert!(page.eq(&values[offset..][..29]));
    }
    let printed = server.cli(&["consume", "t", "--from", "start"]).output().unwrap().stdout;
    assert!(String::from_utf8(printed).unwrap().lines().eq(&values));

    let mut consumer = Consumer::connect(&server.address).await.unwrap();
    for offset in (25..values.len()).step_by(30) {
        consumer.assign_all("t", Seek::TimeMs(1000 + offset as i64)).await.unwrap();
        let polled = consumer.poll(2, std::time::Duration::from_secs(20)).await.unwrap();
        assert!(polled.iter().map(|one| one.value.as_ref().unwrap()).eq(&values[offset..][..2]));
        assert_eq!(consumer.position("t", 0), Some(offset as i64 + 2));
    }
}

#[test]
fn what_would_break_a_consumer_is_refused_with_its_cause() {
    let (server, mut kafka) = start(json!({"cleanup.policy": "compact"}));
    let small = plain([(1, 0, "a"), (1, 1, "b")]);
    let good = compressed(&small, Codec::Gzip, gzip);
    let linked = |bytes: &[u8]| lz4(FrameInfo::new().block_mode(BlockMode::Linked), bytes);
    let huge_window = compressed(&small, Codec::Zstd, |bytes| zstd(21, bytes));
    let large_window = compressed(&zeros(17, 1 << 20), Codec::Zstd, |bytes| zstd(25, bytes));
    let keyless = common::client::batch(&["a"]);
    let (invalid, too_large) = (Code::InvalidRecord, Code::MessageTooLarge);
    for (batch, code, cause) in [
        (compressed(&small, Codec::Gzip, |b| [gzip(b), gzip(b"")].concat()), invalid, "after the"),
        (compressed(&small, Codec::Zstd, gzip), invalid, "zstd data is malformed"),
        (compressed(&small, Codec::Lz4, linked), invalid, "linked blocks"),
        (edited(&huge_window, 66, &[18 << 3]), invalid, "window above 128 MiB"),
        (compressed(&keyless, Codec::Gzip, gzip), invalid, "needs a key"),
        (edited(&good, 60, &[3]), invalid, "numbered"),
        (edited(&good, 22, &[0x11]), invalid, "transaction"),
        (edited(&good, 22, &[0x21]), invalid, "transaction"),
        (edited(&good, 22, &[0x09]), invalid, "attributes 0x0009"),
        (edited(&good, 22, &[5]), Code::UnsupportedCompressionType, "type 5"),
        (edited(&good, 57, &[1]), too_large, "4096 records"),
        (compressed(&zeros(1, 10 << 20), Codec::Gzip, gzip), too_large, "more than 10 MiB"),
        (large_window, too_large, "16 MiB of memory"),
    ] {
        let reply = send(&mut kafka, batch);
        let message = reply.error_message.unwrap_or_default();
        assert!(reply.error_code == code.code() && message.contains(cause), "{cause}: {message}");
    }
    assert!(stored(&server).is_empty());
}

#[test]
fn hundreds_of_bombs_at_once_fit_in_the_least_memory() {
    let (server, mut kafka) = start(json!({}));
    let bombs = [
        compressed(&zeros(8, 9 << 20), Codec::Zstd, |bytes| zstd(24, bytes)),
        compressed(&zeros(65, 1 << 20), Codec::Zstd, |bytes| zstd(27, bytes)),
    ];
    let mut bombers = Vec::from_iter((0..200).map(|_| Kafka::connect(&server.address)));
    for (bomber, bomb) in bombers.iter_mut().zip(bombs.iter().cycle()) {
        bomber.send(9, &produce(bomb.clone()));
    }
    store(&mut kafka, compressed(&zeros(2, 9 << 20), Codec::Gzip, gzip));
    for bomber in &mut bombers {
        assert_eq!(receive(bomber).error_code, Code::MessageTooLarge.code());
    }
    server.assert_within_least_memory();
}

#[test]
fn many_readers_of_a_batch_that_expands_far_fit_in_the_least_memory() {
    let (server, mut kafka) = start(json!({}));
    store(&mut kafka, compressed(&zeros(2, 5 << 20), Codec::Zstd, |bytes| zstd(21, bytes)));
    store(&mut kafka, compressed(&zeros(300, 20_000), Codec::Zstd, |bytes| zstd(21, bytes)));
    std::thread::scope(|scope| {
        for offset in [1, 100].repeat(50) {
            let mut client = Client::connect_silently(&server.address);
            scope.spawn(move || assert!(client.call(&fetch_v1(offset)).messages.count > 0));
        }
    });
    server.assert_within_least_memory();
}

#[test]
fn compaction_keeps_each_batch_in_its_codec() {
    let (server, mut kafka) = start(json!({}));
    let value = |offset: i64| offset.to_string().repeat(200).into_bytes();
    for (first, (codec, compress)) in (0..).step_by(2000).zip(STYLES) {
        let records =
            (first..first + 2000).map(|offset| (offset, offset as u32 / 2, value(offset)));
        store(&mut kafka, compressed(&plain(records), codec, compress));
    }
    configure(&server, json!({"cleanup.policy": "compact"}));
    eventually("half goes", || stored(&server).iter().all(|b| b.header().record_count() == 1000));
    let batches = stored(&server);
    assert!(batches.iter().all(|batch| batch.verify_checksum().is_ok()));
    let codecs = batches.iter().map(|batch| batch.header().codec().unwrap().unwrap());
    assert!(codecs.eq(STYLES.map(|(codec, _)| codec)));
    let expected = (1..14_000).step_by(2).map(|offset| (offset, offset, value(offset)));
    assert!(read_v1(&server, 0).into_iter().eq(expected));
}

#[test]
fn compaction_splits_a_batch_that_no_longer_fits() {
    let (server, mut kafka) = start(json!({}));
    // Only a window larger than the broker's finds these repeats.
    let mut noise = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let values = [&b"replaced"[..], &noise, &noise, &noise, &noise, &noise.repeat(3), b"last"];
    let records = (0..).zip([1, 1, 2, 3, 4, 5, 6]).zip(values).map(|((at, key), v)| (at, key, v));
    store(&mut kafka, compressed(&plain(records), Codec::Zstd, |bytes| zstd(23, bytes)));
    configure(&server, json!({"cleanup.policy": "compact"}));
    eventually("the batch is split", || stored(&server).len() > 1);
    assert!(stored(&server).iter().all(|batch| batch.bytes().len() <= BATCH_BYTES_MAX));
    let expected = (0..).zip(values).map(|(offset, value)| (offset, offset, value.to_vec()));
    assert!(read_v1(&server, 0).into_iter().eq(expected.skip(1)));
}
