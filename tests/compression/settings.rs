//! The topic settings that are about time, and those that are only stored.

use std::time::{Duration, SystemTime};

use super::*;

const HOUR_MS: i64 = 3_600_000;

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

fn offsets(server: &Server) -> Vec<i64> {
    read_v1(server, 0).into_iter().map(|(offset, ..)| offset).collect()
}

#[test]
fn the_time_of_appending_replaces_the_producers_in_every_protocol() {
    let (server, mut kafka) = start(json!({"message.timestamp.type": "logappendtime"}));
    let (started_ms, batch) = (now_ms(), plain([(5, 0, "a"), (i64::MAX, 1, "b")]));
    let reply = send(&mut kafka, compressed(&batch, Codec::Gzip, gzip));
    server.connect().append("t", 0, batch).unwrap();
    server.rest("POST", "/topics/t/records", json!([{"value": "c", "timestamp": 5}]));
    let times_ms = Vec::from_iter(read_v1(&server, 0).into_iter().map(|(_, time_ms, _)| time_ms));
    assert_eq!((times_ms.len(), &times_ms[..2]), (5, &[reply.log_append_time_ms; 2][..]));
    assert!(times_ms.iter().all(|time_ms| (started_ms..=now_ms()).contains(time_ms)));
}

#[test]
fn timestamps_too_far_from_the_clock_are_refused() {
    let (server, mut kafka) = start(json!({
        "message.timestamp.before.max.ms": 2 * HOUR_MS, "message.timestamp.after.max.ms": HOUR_MS,
    }));
    let (now_ms, invalid) = (now_ms(), Code::InvalidTimestamp.code());
    let cases = [(-1, 0), (now_ms - HOUR_MS, 0), (5, invalid), (now_ms + 2 * HOUR_MS, invalid)];
    for (time_ms, code) in cases {
        let batch = plain([(now_ms, 0, "a"), (time_ms, 1, "b")]);
        let reply = send(&mut kafka, compressed(&batch, Codec::Snappy, raw_snappy));
        assert_eq!((reply.error_code, reply.log_append_time_ms), (code, -1));
    }
    let record = r#"[{"value": "c", "timestamp": 5}]"#;
    let (status, text) = server.request("POST", "/topics/t/records", record);
    assert!(status == 400 && text.contains("message.timestamp.before.max.ms"), "{text}");
    assert_eq!(offsets(&server), [0, 1, 2, 3]);
}

#[test]
fn young_records_outlast_compaction_until_the_lag_is_lowered() {
    let (server, mut kafka) = start(json!({}));
    for (time_ms, key) in [(5, 0), (5, 0), (now_ms(), 0), (5, 0), (now_ms(), 1)] {
        store(&mut kafka, plain([(time_ms, key, "v")]));
    }
    configure(&server, json!({"cleanup.policy": "compact", "min.compaction.lag.ms": HOUR_MS}));
    eventually("the old value goes", || offsets(&server).len() < 5);
    assert_eq!(offsets(&server), [1, 2, 3, 4]);
    configure(&server, json!({"min.compaction.lag.ms": null}));
    eventually("the rest is compacted", || offsets(&server) == [3, 4]);
}

#[test]
fn a_few_new_records_are_compacted_once_they_are_overdue() {
    let (server, mut kafka) = start(json!({"cleanup.policy": "compact"}));
    store(&mut kafka, plain([0, 0, 1, 2].map(|key| (5, key, [7; 1000]))));
    eventually("the first pass", || offsets(&server) == [1, 2, 3]);
    store(&mut kafka, plain([(5, 1, "small")]));
    std::thread::sleep(Duration::from_millis(400));
    assert_eq!(offsets(&server), [1, 2, 3, 4]);
    configure(&server, json!({"max.compaction.lag.ms": 200}));
    eventually("the second pass", || offsets(&server) == [1, 3, 4]);
}

#[test]
fn settings_are_checked_and_shown_as_they_are_in_force() {
    let (mut server, _) = start(json!({
        "segment.bytes": 52_428_800, "compression.type": "ZSTD", "max.message.bytes": 100 << 20,
        "cleanup.policy": "delete, compact", "min.cleanable.dirty.ratio": 0.01,
    }));
    server.restart();
    let expected = json!({
        "segment.bytes": "52428800", "compression.type": "zstd", "max.message.bytes": "10485760",
        "cleanup.policy": "compact,delete", "min.cleanable.dirty.ratio": "0.01",
        "delete.retention.ms": "86400000", "retention.bytes": "-1", "retention.ms": "-1",
    });
    assert_eq!(server.rest("GET", "/topics/t", Value::Null).1["config"], expected);
    for (config, cause) in [
        (json!({"remote.storage.enable": true}), "no tiered storage"),
        (json!({"compression.type": "brotli"}), "one of producer, "),
        (json!({"min.cleanable.dirty.ratio": "NaN"}), "from 0 to 1"),
        (json!({"min.insync.replicas": 0}), "from 1 to"),
        (json!({"leader.replication.throttled.replicas": "0"}), "partition:node"),
        (json!({"min.compaction.lag.ms": 2, "max.compaction.lag.ms": 1}), "must not be above"),
    ] {
        let (status, reply) = server.rest("PATCH", "/topics/t", json!({"config": config}));
        assert!(status == 400 && reply.to_string().contains(cause), "{reply}");
    }
}
