//! Streams that cannot be served, and the limits.

use futures_util::future::join_all;
use serde_json::json;

use crate::common::Server;
use crate::encoder::{compressed_stream, headers, notes, plain_frame, spans, varints};
use crate::exporter::*;

#[tokio::test]
async fn unknown_names_are_refused_by_name() {
    let server = with_notes();
    export(&server, "Logs", &[], &[]).await.is(0, &[], 5, "no schema has the root \"Logs\"");
    let schema = |name| [("streamflow-schema", name)];
    export(&server, "Note", &schema("none"), &[]).await.is(0, &[], 5, "no schema \"none\"");
    export(&server, "Spans", &schema("notes"), &[]).await.is(0, &[], 5, "no root \"Spans\"");
    export(&server, "Note", &[("streamflow-topic", "a b")], &[]).await.is(0, &[], 3, "topic name");
    let strict = Server::start(&["--cores", "1", "--auto-create-topics", "false"]);
    export(&strict, "Metrics", &[], &[]).await.is(0, &[], 5, "\"otlp_metrics\" does not exist");
}

#[tokio::test]
async fn older_formats_and_newer_schemas_are_refused() {
    let server = with_notes();
    let older = [&b"STEF\x02\x00\x00"[..], &plain_frame(br#"{"schema":{"structs":{}}}"#)].concat();
    export(&server, "Metrics", &[], &[&older]).await.is(0, &[], 9, "older");
    export(&server, "Note", &[], &[&headers(&[1, 2])]).await.is(0, &[], 9, "");
    export(&server, "Note", &[], &[b"not a STEF stream"]).await.is(0, &[], 3, "");
}

#[tokio::test]
async fn what_comes_before_a_truncated_or_corrupt_frame_is_stored() {
    let server = with_notes();
    let good = [headers(&[]), notes(&[Some("kept")])].concat();
    let mut bad = notes(&[Some("one"), Some("two")]);
    let cut = [&good, &bad[..bad.len() - 1]].concat();
    export(&server, "Note", &[], &[&cut]).await.is(1, &[], 3, "truncated");
    // The second text now runs past its column.
    let length_at = bad.len() - 4;
    bad[length_at] = 100;
    export(&server, "Note", &[], &[&[good, bad].concat()]).await.is(1, &[(2, 3)], 3, "");
    assert_eq!(json_values(&server, "stef_records"), vec![json!({"Text": "kept"}); 2]);
}

#[tokio::test]
async fn a_record_too_large_for_its_topic_is_a_dead_letter_or_stays_unacknowledged() {
    let server = with_notes();
    create_limited_topic(&server, "stef_records", 1000);
    create_limited_topic(&server, "stef_dead_letters", 5000);
    let [large, larger] = [2000, 6000].map(|size| notes(&[Some(&"x".repeat(size))]));
    let ending = export(&server, "Note", &[], &[&headers(&[]), &large, &larger]).await;
    ending.is(1, &[(1, 1), (2, 2)], 8, "cannot be a dead letter");
    assert_eq!(json_values(&server, "stef_dead_letters"), [json!({"Text": "x".repeat(2000)})]);
}

#[tokio::test]
async fn zstd_bombs_end_their_streams_within_the_memory() {
    let server = with_notes();
    let zstd_frame = |claimed_bytes, content: &[u8]| {
        let compressed = zstd::encode_all(content, 1).unwrap();
        [varints(&[0, claimed_bytes, compressed.len()]), compressed].concat()
    };
    let start = [&b"STEF\x02\x00\x01"[..], &zstd_frame(2, &[0, 0])].concat();
    let zeros = vec![0; 256 << 20];
    // One admits to its size, and the others do not.
    for (claimed_bytes, code) in [(256 << 20, 8), (16 << 20, 3), (1000, 3)] {
        let bomb = zstd_frame(claimed_bytes, &zeros);
        export(&server, "Note", &[], &[&start, &bomb]).await.is(0, &[], code, "");
    }
    server.assert_within_least_memory();
}

#[tokio::test]
async fn a_frame_of_repeats_stops_at_the_limit_on_its_output() {
    let server = Server::smallest();
    let frame = spans(&"x".repeat(300 << 10), 100_000);
    let ending = export(&server, "Spans", &[], &[&headers(&[]), &frame]).await;
    ending.is(0, &[(1, 100_000)], 8, "1 GiB");
    server.assert_within_least_memory();
}

#[tokio::test]
async fn streams_beyond_the_memory_are_refused_until_others_end() {
    let server = with_notes();
    let bytes = [headers(&[]), notes(&[Some(&"x".repeat(1 << 20))])].concat();
    let mut open = Vec::new();
    let refused = loop {
        let mut exporter = Exporter::open(&server, "Note", &[]).await;
        exporter.send(&bytes);
        if !exporter.acknowledged(1).await {
            break exporter.finish().await;
        }
        open.push(exporter);
        assert!(open.len() < 100, "each holds a megabyte");
    };
    refused.is(0, &[], 8, "raise --memory");
    assert!(open.len() >= 5, "only {} streams fit", open.len());
    for exporter in open {
        assert_eq!(exporter.finish().await.code, 0);
    }
    export(&server, "Note", &[], &[&bytes]).await.is(1, &[], 0, "");
    server.assert_within_least_memory();
}

#[tokio::test]
async fn a_crowd_with_large_frames_is_served_or_refused_within_the_memory() {
    let server = Server::smallest();
    let frame = spans(&"x".repeat(4 << 20), 3);
    for bytes in [compressed_stream(&frame), [headers(&[]), frame].concat()] {
        let chunks = [&bytes[..]];
        let endings = join_all((0..40).map(|_| export(&server, "Spans", &[], &chunks))).await;
        for ending in endings {
            match ending.code {
                0 => ending.is(3, &[], 0, ""),
                _ => ending.is(0, &[], 8, "raise --memory"),
            }
        }
        export(&server, "Spans", &[], &chunks).await.is(3, &[], 0, "");
    }
    server.assert_within_least_memory();
}
