//! OTLP shown as JSON, by `consume` and the records endpoint of a real broker.
//!
//! The samples have every field. Each `.pb` file is its `.json` file, as the Python package
//! `opentelemetry-proto` encodes it.

#[path = "../common/mod.rs"]
mod common;

use base64::prelude::{BASE64_STANDARD, Engine};
use common::Server;
use prost::encoding::encode_varint;
use serde_json::{Value, json};

const METRICS: &[u8] = include_bytes!("metrics.pb");
const SPANS: &[u8] = include_bytes!("spans.pb");

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn store(server: &Server, topic: &str, values: &[Option<&[u8]>]) {
    server.create_topic(topic, 1);
    let records = values.iter().map(|value| match value {
        Some(value) => json!({"valueBase64": BASE64_STANDARD.encode(value)}),
        None => json!({"value": null}),
    });
    assert_eq!(server.rest("POST", &format!("/topics/{topic}/records"), records.collect()).0, 200);
}

fn page(server: &Server, topic: &str, format: &str) -> (u16, Value) {
    server.rest("GET", &format!("/topics/{topic}/records?decode={format}"), Value::Null)
}

/// The exit code, the lines of the output, and the standard error.
fn consume(server: &Server, words: &str) -> (i32, Value, String) {
    let output = server.cli(&["consume"]).args(words.split(' ')).output().unwrap();
    let lines = String::from_utf8(output.stdout).unwrap().lines().map(parse).collect();
    (output.status.code().unwrap(), lines, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn every_field_is_shown_as_otlp_json_has_it() {
    let server = Server::smallest();
    for (format, value, expected) in [
        ("otlp-metrics", METRICS, parse(include_str!("metrics.json"))),
        ("otlp-spans", SPANS, parse(include_str!("spans.json"))),
    ] {
        store(&server, format, &[Some(value)]);
        let (_, records) = page(&server, format, format);
        assert_eq!(records[0]["value"], expected);
        assert_eq!(consume(&server, &format!("{format} --decode {format}")).1, json!([expected]));
        assert_eq!(consume(&server, &format!("{format} --decode {format} --json")).1, records);
    }
    let (status, error) = page(&server, "otlp-spans", "otlp");
    assert!(status == 400 && error.to_string().contains("otlp-metrics"), "{error}");
}

#[test]
fn json_has_another_value_as_it_is_stored_with_the_cause() {
    let server = Server::smallest();
    store(&server, "t", &[Some(b"hi"), Some(SPANS), None, Some(METRICS)]);
    let (status, records) = page(&server, "t", "otlp-metrics");
    assert_eq!((status, &records[0]["value"]), (200, &json!("hi")));
    assert_eq!(records[1]["valueBase64"], BASE64_STANDARD.encode(SPANS));
    assert!(records[2]["value"].is_null() && records[3]["value"].is_object());
    let failed = [0, 1, 2, 3].map(|index| records[index]["decodeError"].is_string());
    assert_eq!(failed, [true, true, false, false]);
    assert_eq!(consume(&server, "t --decode otlp-metrics --json").1, records);
}

#[test]
fn text_stops_at_another_value_and_a_group_does_not_pass_it() {
    let server = Server::smallest();
    store(&server, "t", &[Some(SPANS), Some(b"17"), Some(SPANS)]);
    let (code, lines, error) = consume(&server, "t --decode otlp-spans --group g");
    assert_eq!((code, lines), (1, json!([parse(include_str!("spans.json"))])));
    assert!(error.contains("offset 1 of partition 0: cannot show the value"), "{error}");
    let (_, records, _) = consume(&server, "t --json --group g");
    assert!(records.as_array().unwrap().iter().any(|record| record["value"] == "17"));
}

#[test]
fn a_value_of_millions_of_messages_stays_within_memory() {
    let server = Server::smallest();
    let scopes = b"\x12\x02\x0a\x00".repeat(1_500_000);
    let mut value = vec![0x0a];
    encode_varint(scopes.len() as u64, &mut value);
    value.extend(scopes);
    store(&server, "t", &[Some(&value)]);
    let (_, records) = page(&server, "t", "otlp-spans");
    assert!(records[0]["decodeError"].as_str().unwrap().contains("limit of 16.0 MiB"));
    assert!(records[0]["valueBase64"] == BASE64_STANDARD.encode(value));
    server.assert_within_least_memory();
}
