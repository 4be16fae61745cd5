//! Streams that Go wrote decode to what it put in. `tests/interop/stef/write-vectors` makes them.
#![cfg(feature = "server")]

use std::path::Path;
use std::sync::Arc;

use prost_reflect::{DescriptorPool, DynamicMessage, Value};
use streamflow::stef::{OtlpWriter, Reader, Schema, Signal};

/// A stream is fed whole, and a byte at a time.
const PIECE_BYTES: [usize; 2] = [usize::MAX, 1];

fn read(path: &str) -> Vec<u8> {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    std::fs::read(tests.join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// A vector's name begins with its root.
fn decode(schema: &Arc<Schema>, vector: &str, piece_bytes: usize, mut each: impl FnMut(&Reader)) {
    let mut reader = Reader::new(schema.clone(), vector.split('.').next().unwrap()).unwrap();
    for mut piece in read(&format!("stef_vectors/{vector}.bin")).chunks(piece_bytes) {
        while !piece.is_empty() {
            reader.feed(&mut piece).unwrap();
            while reader.advance().unwrap() {
                each(&reader);
            }
        }
    }
    assert!(reader.is_between_frames(), "{vector}");
}

/// As text again, since equality takes -0.0 for 0.0.
fn canonical(json: &[u8]) -> String {
    let mut value: serde_json::Value = serde_json::from_slice(json).unwrap();
    value.sort_all_objects();
    value.to_string()
}

fn check_json(schema: &Arc<Schema>, vector: &str) {
    let lines = read(&format!("stef_vectors/{vector}.jsonl"));
    for piece_bytes in PIECE_BYTES {
        let mut expected = lines.split_inclusive(|&byte| byte == b'\n').map(canonical);
        decode(schema, vector, piece_bytes, |reader| {
            let mut json = Vec::new();
            reader.write_json(&mut json, 1 << 20).unwrap();
            assert_eq!(Some(canonical(&json)), expected.next(), "{vector} {}", reader.record_id());
        });
        assert_eq!(expected.next(), None, "{vector}");
    }
}

fn check_own_schema(name: &str, vectors: &[&str]) {
    let idl = String::from_utf8(read(&format!("interop/stef/schemas/{name}.stef"))).unwrap();
    let schema = Arc::new(Schema::parse(&idl).unwrap());
    vectors.iter().for_each(|vector| check_json(&schema, vector));
}

#[test]
fn every_kind_of_field_decodes_across_restarts_and_from_an_older_schema() {
    check_own_schema("shop", &["Order.restart-all", "Order.older"]);
}

#[test]
fn recursive_types_decode() {
    check_own_schema("tree", &["Tree.small-dictionaries", "Tree.restart-codecs"]);
}

#[test]
fn structs_of_64_fields_decode() {
    check_own_schema("wide", &["Wide.small-zstd-frames"]);
}

#[test]
fn the_built_in_schema_reads_what_the_generated_writers_wrote() {
    check_json(Schema::otel(), "Metrics.older-generated");
    check_json(Schema::otel(), "Spans.restart-all-generated");
}

/// A line for each value and list element. Encoders differ in order, and in the defaults they omit.
fn flatten(path: &str, value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::Message(message) => {
            assert_eq!(message.unknown_fields().count(), 0, "{path}");
            for (field, value) in message.fields() {
                flatten(&format!("{path}.{}", field.name()), value, lines);
            }
        }
        Value::List(elements) => {
            for (index, element) in elements.iter().enumerate() {
                let path = format!("{path}[{index}]");
                flatten(&path, element, lines);
                lines.push(path);
            }
        }
        scalar => lines.push(format!("{path} = {scalar:?}")),
    }
}

fn otlp_lines(message: &str, request: &[u8]) -> Vec<String> {
    let descriptors: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/otlp.bin"));
    let pool = DescriptorPool::decode(descriptors).unwrap();
    let descriptor = pool.get_message_by_name(&format!("streamflow.otlp.{message}")).unwrap();
    let mut lines = Vec::new();
    flatten("", &Value::Message(DynamicMessage::decode(descriptor, request).unwrap()), &mut lines);
    lines
}

fn check_otlp(root: &str, signal: Signal, message: &str) {
    let expected = otlp_lines(message, &read(&format!("stef_vectors/{root}.otlp")));
    assert!(!expected.is_empty());
    for vector in [root, &format!("{root}.zstd")] {
        for piece_bytes in PIECE_BYTES {
            let mut writer = OtlpWriter::new(signal, 1 << 20, 1 << 20);
            decode(Schema::otel(), vector, piece_bytes, |reader| {
                assert_eq!(writer.push(reader.record()), Ok(None));
            });
            let lines = otlp_lines(message, &writer.finish().unwrap());
            for (line, expected) in lines.iter().zip(&expected) {
                assert_eq!(line, expected, "{vector}");
            }
            assert_eq!(lines.len(), expected.len(), "{vector}");
        }
    }
}

#[test]
fn points_of_every_type_become_the_otlp_that_was_sent() {
    check_otlp("Metrics", Signal::Metrics, "ExportMetricsServiceRequest");
}

#[test]
fn spans_become_the_otlp_that_was_sent() {
    check_otlp("Spans", Signal::Spans, "ExportTraceServiceRequest");
}
