//! The native protocol, against a real broker. `tests/interop/python` covers versions 0 and 1.
#![cfg(feature = "server")]

mod common;

use std::io::ErrorKind;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use bytes::Bytes;
use common::client::*;
use common::{Server, two_cores};
use serde_json::Value;
use streamflow::record::{BATCH_BYTES_MAX, BatchBuilder, BatchHeader, ProducerStamp};
use streamflow::wire::{ErrorCode, FRAME_BYTES_MAX, v1, v2};

const UNKNOWN: ErrorCode = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;

fn start() -> (Server, Client) {
    let server = Server::start(&["--cores", two_cores()]);
    let client = server.connect();
    (server, client)
}

/// A client whose fetch is waiting at offset 0 of all three partitions.
fn waiting_reader(server: &Server, topic: &str) -> Client {
    let mut reader = server.connect();
    reader.send(&v2::Fetch { wait_ms_max: i32::MAX, ..fetch(topic, [(0, 0), (1, 0), (2, 0)]) });
    let patience = reader.stream.read_timeout().unwrap();
    reader.stream.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert_eq!(reader.stream.peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    reader.stream.set_read_timeout(patience).unwrap();
    reader
}

#[test]
fn hello_gives_the_release_and_the_frame_limit() {
    let (_server, mut client) = start();
    let welcome = client.call(&v2::Hello { client: "test".into() });
    assert_eq!(&*welcome.version, env!("CARGO_PKG_VERSION"));
    assert_eq!(welcome.frame_bytes_max as usize, FRAME_BYTES_MAX);
}

#[test]
fn a_batch_comes_back_as_it_was_sent_and_version_1_reads_it_too() {
    let (_server, mut client) = start();
    let mut builder = BatchBuilder::default();
    builder.push(7, Some(b"key"), None, &[("trace", Some(b"\xff")), ("trace", None)]);
    builder.push(5, None, Some(b""), &[]);
    let sent = builder.finish(None).unwrap().bytes().clone();
    assert_eq!(client.append("t", 1, batch(&["first"])), Ok(0));
    assert_eq!(client.append("t", 1, sent.clone()), Ok(1));

    let found = client.call(&fetch("t", [(1, 2)])).partitions.remove(0);
    let stored = found.batches.0.concat();
    assert_eq!((found.end_offset, BatchHeader::new(&stored).unwrap().base_offset()), (3, 1));
    assert_eq!(stored[16..], sent[16..], "all that follows the offset, length and leader epoch");

    let request =
        v1::Fetch { topic: "t".into(), partition: 1, offset: 1, max_records: 1, max_bytes: 999 };
    let mut expected = Vec::new();
    v1::Message { offset: 1, timestamp_ms: 7, key: Some(b"key"), value: None }
        .encode(&mut expected);
    assert_eq!(client.call(&request).messages, v1::Messages { count: 1, encoded: expected.into() });
}

#[test]
fn each_partition_of_a_request_succeeds_or_fails_by_itself() {
    let (_server, mut client) = start();
    let mut request = produce("a", [0, 3, 1, 0].map(|partition| (partition, batch(&["x", "y"]))));
    request.topics.extend(produce("b", [(2, batch(&["z"]))]).topics);
    assert_eq!(outcomes(client.call(&request)), [Ok(0), Err(UNKNOWN), Ok(0), Ok(2), Ok(0)]);

    let mut request = fetch("a", [(2, 0), (1, 3), (0, 2), (3, 0)]);
    request.topics.extend([positions("none", [(0, 0)]), positions("b", [(2, 0)])]);
    let reply = client.call(&request);
    let found = reply.partitions.iter().map(|p| (p.index, p.status.code, p.end_offset));
    let expected = [
        (1, ErrorCode::OFFSET_OUT_OF_RANGE, -1),
        (2, ErrorCode::NONE, 4),
        (3, UNKNOWN, -1),
        (4, UNKNOWN, -1),
        (5, ErrorCode::NONE, 1),
    ];
    assert_eq!(found.collect::<Vec<_>>(), expected);
    assert_eq!(records(&reply.partitions[1]), [(2, "x".into()), (3, "y".into())]);
    assert!(reply.partitions[3].status.message.contains("\"none\" does not exist"));
}

#[test]
fn a_fetch_keeps_to_its_limits_but_returns_at_least_one_batch() {
    let (_server, mut client) = start();
    let one = batch(&[value(1, 1000)]);
    client.call(&produce("t", (0..12).map(|n| (n % 3, one.clone()))));
    let size = one.len() as i32;
    let mut counts = |bytes_max, partition_bytes_max| {
        let all = fetch("t", [(2, 0), (1, 0), (0, 0)]);
        let reply = client.call(&v2::Fetch { bytes_max, partition_bytes_max, ..all });
        reply.partitions.iter().map(|p| (p.index, records(p).len())).collect::<Vec<_>>()
    };
    assert_eq!(counts(i32::MAX, 3 * size - 1), [(0, 2), (1, 2), (2, 2)]);
    assert_eq!(counts(3 * size, i32::MAX), [(0, 3)]);
    assert_eq!(counts(0, 0), [(0, 1)]);
}

#[test]
fn metadata_creates_topics_only_when_asked_to() {
    let (server, mut client) = start();
    server.create_topic("wide", 7);
    let mut describe = |create, names: Option<&[&str]>| {
        let topics = names.map(|names| names.iter().map(|&name| name.into()).collect());
        let topics = client.call(&v2::Metadata { create, topics }).topics;
        let line = |t: &v2::Topic| format!("{} {} {}", t.name, t.status.code.0, t.partition_count);
        topics.iter().map(line).collect::<Vec<_>>()
    };
    assert_eq!(describe(false, Some(&["wide", "new"])), ["wide 0 7", "new 4 0"]);
    assert_eq!(describe(true, Some(&["new", "a b"])), ["new 0 3", "a b 3 0"]);
    assert_eq!(describe(false, None), ["new 0 3", "wide 0 7"]);
}

#[test]
fn offsets_are_found_by_time_also_after_a_restart() {
    let (mut server, mut client) = start();
    for times_ms in [[100, 300], [200, 250], [400, 500]] {
        let mut builder = BatchBuilder::default();
        times_ms.iter().for_each(|&time_ms| builder.push(time_ms, None, None, &[]));
        client.append("t", 0, builder.finish(None).unwrap().bytes().clone()).unwrap();
    }
    let times = [v2::TIME_EARLIEST, v2::TIME_LATEST, 0, 101, 250, 301, 500, 501];
    let others = positions("t", [(9, 0), (1, v2::TIME_LATEST)]);
    let request = v2::ListOffsets { topics: vec![others, positions("t", times.map(|at| (0, at)))] };
    let expected = [&[Err(UNKNOWN), Ok(0)][..], &[0, 6, 0, 1, 1, 4, 5, 6].map(Ok)].concat();
    assert_eq!(outcomes(client.call(&request)), expected);
    server.restart();
    assert_eq!(outcomes(server.connect().call(&request)), expected);
}

#[test]
fn a_waiting_fetch_wakes_for_a_write_to_any_of_its_partitions() {
    let (server, mut writer) = start();
    for partition in 0..3 {
        let topic = format!("t{partition}");
        server.create_topic(&topic, 3);
        let mut reader = waiting_reader(&server, &topic);
        writer.append(&topic, partition, batch(&["news"])).unwrap();
        let found = reader.receive::<v2::Fetch>().partitions.remove(0);
        assert_eq!((found.index, records(&found)), (partition, vec![(0, "news".into())]));
    }
}

#[test]
fn a_waiting_fetch_ends_empty_when_its_time_is_up() {
    let (server, mut client) = start();
    server.create_topic("t", 1);
    let started = Instant::now();
    let reply = client.call(&v2::Fetch { wait_ms_max: 100, ..fetch("t", [(0, 0)]) });
    assert_eq!(reply, v2::Fetched::default());
    assert!(started.elapsed() >= Duration::from_millis(100));
}

#[test]
fn a_request_sees_the_writes_that_were_sent_before_it() {
    let (_server, mut client) = start();
    let pair = |n| [frame(&produce("t", [(0, batch(&["x"]))])), frame(&fetch("t", [(0, n)]))];
    client.send_bytes(&(0..50).flat_map(pair).collect::<Vec<_>>().concat());
    for n in 0..50 {
        assert_eq!(outcomes(client.receive::<v2::Produce>()), [Ok(n)]);
        assert_eq!(records(&client.receive::<v2::Fetch>().partitions[0]), [(n, "x".into())]);
    }
}

#[test]
fn many_partitions_keep_their_records_when_the_number_of_cores_changes() {
    const COUNT: i32 = 2000;
    let (mut server, _) = start();
    server.create_topic("t", COUNT as u32);
    let text = |partition, round| Bytes::from(format!("{partition}/{round}"));
    for (round, next_cores) in (0..).zip(["1", two_cores(), two_cores()]) {
        let request = produce("t", (0..COUNT).map(|p| (p, batch(&[text(p, round)]))));
        assert_eq!(outcomes(server.connect().call(&request)), [Ok(round); COUNT as usize]);
        server.flags[1] = next_cores.to_owned();
        server.restart();
        let reply = server.connect().call(&fetch("t", (0..COUNT).map(|p| (p, 0))));
        assert_eq!(reply.partitions.len(), COUNT as usize);
        for (partition, found) in (0..).zip(&reply.partitions) {
            let expected: Vec<_> = (0..=round).map(|n| (n, text(partition, n))).collect();
            assert_eq!((found.index, records(found)), (partition, expected));
        }
    }
}

#[test]
fn duplicates_are_stored_once_and_gaps_refused_also_after_restarts() {
    let (mut server, mut client) = start();
    let pair = |id, epoch, sequence| {
        stamped_batch(Some(ProducerStamp { id, epoch, sequence }), &["a", "b"])
    };
    let refused = Err(ErrorCode::OUT_OF_SEQUENCE);
    // The copy arrives while the original is still on its way to the device.
    let twice = produce("t", [(0, pair(1, 0, 0)), (0, pair(1, 0, 0))]);
    assert_eq!(outcomes(client.call(&twice)), [Ok(0), Ok(0)]);
    for sequence in (0..12).step_by(2) {
        assert_eq!(client.append("t", 0, pair(1, 1, sequence)), Ok(2 + i64::from(sequence)));
    }

    let check = |server: &Server| {
        let mut client = server.connect();
        assert_eq!(client.append("t", 0, pair(1, 1, 10)), Ok(12), "the last batch");
        assert_eq!(client.append("t", 0, pair(1, 1, 2)), Ok(4), "the fifth from last");
        assert_eq!(client.append("t", 0, pair(1, 1, 0)), refused, "too old to recognise");
        assert_eq!(client.append("t", 0, pair(1, 1, 14)), refused, "a gap");
        assert_eq!(client.append("t", 0, pair(1, 0, 2)), refused, "an old epoch");
        assert_eq!(client.append("t", 0, pair(2, 0, 2)), refused, "a late start");
        assert_eq!(client.read_all("t", 0).len(), 14);
    };
    check(&server);
    server.restart();
    check(&server);
    assert!(server.stop().success());
    server.restart();
    check(&server);
    assert_eq!(server.connect().append("t", 0, pair(1, 1, 12)), Ok(14));
    assert_eq!(server.connect().append("t", 1, pair(1, 1, 0)), Ok(0));
}

#[test]
fn a_topic_that_is_deleted_and_created_again_starts_empty() {
    let (mut server, mut client) = start();
    let first = |text| stamped_batch(Some(ProducerStamp { id: 1, epoch: 0, sequence: 0 }), &[text]);
    client.call(&produce("t", [(0, first("old")), (1, first("old"))]));
    server.create_topic("idle", 3);
    let mut reader = waiting_reader(&server, "idle");
    for path in ["/topics/t", "/topics/idle"] {
        assert_eq!(server.rest("DELETE", path, Value::Null).0, 204);
    }
    assert_eq!(reader.receive::<v2::Fetch>().partitions[0].status.code, UNKNOWN);
    assert_eq!(client.call(&fetch("t", [(0, 0)])).partitions[0].status.code, UNKNOWN);

    assert_eq!(client.append("t", 0, first("new")), Ok(0));
    for _ in 0..2 {
        assert_eq!(server.connect().read_all("t", 0), ["new"]);
        assert!(server.connect().read_all("t", 1).is_empty());
        assert_eq!(server.connect().call(&v2::Metadata::default()).topics.len(), 1);
        server.restart();
    }
}

#[test]
fn sealed_segments_are_read_from_any_offset_after_a_restart() {
    // With this little memory a segment has 13 MiB, so several are filled.
    let mut server = Server::smallest();
    let expected =
        |partition: i32, n: u64| value(n * 3 + partition as u64, 100 + n as usize * 997 % 100_000);
    let mut client = server.connect();
    for n in 0..300 {
        let reply = client.call(&produce("t", (0..3).map(|p| (p, batch(&[expected(p, n)])))));
        assert_eq!(outcomes(reply), [Ok(n as i64); 3]);
    }
    server.restart();
    let mut client = server.connect();
    for n in (0..300).rev().step_by(13) {
        let reply = client.call(&v2::Fetch { bytes_max: 1, ..fetch("t", [(1, n as i64)]) });
        assert!(records(&reply.partitions[0]) == [(n as i64, expected(1, n).into())], "offset {n}");
    }
    for partition in 0..3 {
        let all: Vec<_> = (0..300).map(|n| expected(partition, n)).collect();
        assert!(client.read_all("t", partition) == all, "partition {partition}");
    }
}

#[test]
fn a_batch_may_have_ten_mebibytes_even_with_the_least_memory() {
    let mut server = Server::smallest();
    let overhead = batch(&[value(1, 9 << 20)]).len() - (9 << 20);
    let largest = value(1, BATCH_BYTES_MAX - overhead);
    assert_eq!(batch(&[&largest]).len(), 10 << 20);
    let mut client = server.connect();
    let too_large = batch(&[value(2, largest.len() + 1)]);
    assert_eq!(client.append("t", 0, too_large), Err(ErrorCode::INVALID_MESSAGE_SIZE));
    for offset in 0..3 {
        assert_eq!(client.append("t", 0, batch(&[&largest])), Ok(offset));
    }
    for _ in 0..2 {
        assert!(server.connect().read_all("t", 0) == [&largest[..]; 3]);
        server.assert_within_least_memory();
        server.restart();
    }
}

#[test]
fn a_client_that_has_stopped_sending_gets_all_its_replies() {
    let (_server, mut client) = start();
    client.send_bytes(&frame(&produce("t", [(0, batch(&["x"]))])).repeat(200));
    client.send(&fetch("t", [(0, 199)]));
    client.stream.shutdown(Shutdown::Write).unwrap();
    for offset in 0..200 {
        assert_eq!(outcomes(client.receive::<v2::Produce>()), [Ok(offset)]);
    }
    assert_eq!(records(&client.receive::<v2::Fetch>().partitions[0]), [(199, "x".into())]);
    client.expect_end();
}
