//! Retention, trimming, compaction and rewriting, against a real broker.
#![cfg(feature = "server")]

mod common;

use std::os::unix::fs::MetadataExt;

use common::client::*;
use common::{Server, eventually, two_cores};
use serde_json::{Value, json};
use streamflow::wire::ErrorCode;

const MIB: u64 = 1 << 20;

fn start() -> Server {
    Server::start(&["--cores", two_cores(), "--cleaning-delay", "100ms"])
}

#[track_caller]
fn run(server: &Server, command: &str) -> String {
    let output = server.cli(&Vec::from_iter(command.split(' '))).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn disk_bytes(server: &Server) -> u64 {
    let files = std::fs::read_dir(server.data_dir()).unwrap();
    files.filter_map(|file| file.unwrap().metadata().ok()).map(|file| file.blocks() * 512).sum()
}

/// The start offset, end offset and size of partition 0.
fn extent(server: &Server, topic: &str) -> [u64; 3] {
    let (_, details) = server.rest("GET", &format!("/topics/{topic}"), Value::Null);
    ["startOffset", "endOffset", "logSize"]
        .map(|field| details["partitions"][0][field].as_u64().unwrap())
}

fn write(server: &Server, topic: &str, records: Value) {
    assert_eq!(server.rest("POST", &format!("/topics/{topic}/records"), records).0, 200);
}

fn offsets(server: &Server, topic: &str) -> Vec<u64> {
    let lines = run(server, &format!("consume {topic} --from start --json"));
    lines.lines().map(|line| line.parse::<Value>().unwrap()["offset"].as_u64().unwrap()).collect()
}

#[test]
fn retention_by_age_follows_timestamps_and_outlasts_a_crash() {
    let mut server = start();
    run(&server, "topic create t -p 1");
    write(&server, "t", json!([{"value": "old", "timestamp": 1000}]));
    write(&server, "t", json!([{"value": "new"}]));
    write(&server, "t", json!([{"value": "old, but behind a new one", "timestamp": 1000}]));
    run(&server, "topic alter t --config retention.ms=3600000");
    eventually("the old record goes", || extent(&server, "t")[0] == 1);

    run(&server, "topic alter t --reset retention.ms");
    server.restart();
    assert_eq!(offsets(&server, "t"), [1, 2]);
    let refused = server.connect().call(&fetch("t", [(0, 0)])).partitions.remove(0);
    assert_eq!(refused.status.code, ErrorCode::OFFSET_OUT_OF_RANGE);
}

#[test]
fn retention_by_size_keeps_at_least_that_much() {
    let server = start();
    run(&server, "topic create t -p 1 --config retention.bytes=250000");
    let (mut client, one) = (server.connect(), batch(&[value(1, 100_000)]));
    (0..10).for_each(|offset| assert_eq!(client.append("t", 0, one.clone()), Ok(offset)));
    eventually("three batches are left", || extent(&server, "t") == [7, 10, 3 * one.len() as u64]);
}

#[test]
fn a_trim_is_durable_and_offsets_go_on() {
    let mut server = start();
    run(&server, "topic create t -p 1");
    assert_eq!(server.connect().append("t", 0, batch(&["a", "b", "c"])), Ok(0));
    for (body, cause) in [
        (json!({"partition": 0, "beforeOffset": 4}), "out of range"),
        (json!({"partition": 0}), "beforeOffset"),
        (json!({"beforeOffset": 1}), "partition"),
    ] {
        let (status, error) = server.rest("POST", "/topics/t/trim", body);
        assert!(status == 400 && error["message"].as_str().unwrap().contains(cause), "{error}");
    }

    run(&server, "topic trim t --partition 0 --before 2");
    server.restart();
    assert_eq!(offsets(&server, "t"), [2]);
    run(&server, "topic trim t --all");
    server.restart();
    assert_eq!(extent(&server, "t"), [3, 3, 0]);
    assert_eq!(server.connect().append("t", 0, batch(&["d"])), Ok(3));
}

#[test]
fn space_comes_back_from_segments_shared_with_a_topic_that_stays() {
    let mut server = start();
    ["kept", "deleted", "trimmed"].iter().for_each(|topic| server.create_topic(topic, 2));
    let mut client = server.connect();
    for seed in 0..80 {
        for (topic, size_bytes) in [("kept", 20_000), ("deleted", 500_000), ("trimmed", 500_000)] {
            client.append(topic, seed as i32 % 2, batch(&[value(seed, size_bytes)])).unwrap();
        }
    }
    // The segments are shared between shards too, after this.
    for cores in ["1", two_cores()] {
        server.flags[1] = cores.to_owned();
        server.restart();
    }
    assert!(disk_bytes(&server) > 75 * MIB);

    run(&server, "topic delete deleted");
    run(&server, "topic trim trimmed --all");
    eventually("the space is back", || disk_bytes(&server) < 8 * MIB);
    server.flags[1] = "1".to_owned();
    server.restart();
    let expected = (0..80).step_by(2).map(|seed| value(seed, 20_000));
    assert!(server.connect().read_all("kept", 0).into_iter().eq(expected));
}

#[test]
fn the_padding_of_lone_writes_is_removed() {
    let server = Server::start(&["--cores", "1", "--cleaning-delay", "100ms"]);
    let mut client = server.connect();
    (0..2000).for_each(|seed| {
        assert_eq!(client.append("t", 0, batch(&[value(seed, 100)])), Ok(seed as i64))
    });
    eventually("less than a quarter of 2,000 blocks is in use", || disk_bytes(&server) < 2 * MIB);
    assert!(client.read_all("t", 0).into_iter().eq((0..2000).map(|seed| value(seed, 100))));
}

#[test]
fn compaction_keeps_the_latest_of_each_key_and_tombstones_for_a_while() {
    let mut server = start();
    run(&server, "topic create t -p 1 --config cleanup.policy=compact");
    let (status, error) = server.rest("POST", "/topics/t/records", json!([{"value": "no key"}]));
    assert!(status == 400 && error["message"].as_str().unwrap().contains("needs a key"), "{error}");
    assert_eq!(
        server.connect().append("t", 0, batch(&["no key"])),
        Err(ErrorCode::INVALID_MESSAGE)
    );

    let records = [
        ("a", Some("1")),
        ("b", Some("1")),
        ("c", Some("1")),
        ("a", Some("2")),
        ("b", None),
        ("d", Some("1")),
    ];
    let record = |(key, value)| json!({"key": key, "value": value, "timestamp": 1});
    write(&server, "t", records.map(record).into_iter().collect());
    eventually("the replaced values go", || offsets(&server, "t") == [2, 3, 4, 5]);

    server.restart();
    assert_eq!(offsets(&server, "t"), [2, 3, 4, 5]);
    run(&server, "topic alter t --config delete.retention.ms=0");
    eventually("the tombstone goes", || offsets(&server, "t") == [2, 3, 5]);
    server.restart();
    assert_eq!(offsets(&server, "t"), [2, 3, 5]);
}
