//! An input is the initial of a root, the size of the pieces to feed less one, and a STEF stream.
#![no_main]

use std::sync::{Arc, LazyLock};

use serde::de::IgnoredAny;
use streamflow_fuzz::stef::{OtlpWriter, Reader, Schema, Signal};

const OUTPUT_BYTES_MAX: usize = 8 << 10;
/// A short stream may rightly hold millions of records, which would pass for a hang.
const RECORDS_MAX: u64 = 200;

static SCHEMAS: LazyLock<[Arc<Schema>; 4]> = LazyLock::new(|| {
    [
        include_str!("../../proto/otel.stef"),
        include_str!("../../tests/interop/stef/schemas/shop.stef"),
        include_str!("../../tests/interop/stef/schemas/tree.stef"),
        include_str!("../../tests/interop/stef/schemas/wide.stef"),
    ]
    .map(|idl| Schema::parse(idl).unwrap().into())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read(input);
});

fn read(input: &[u8]) -> Option<()> {
    let (&[initial, piece_bytes], stream) = input.split_first_chunk()?;
    let mut roots = SCHEMAS.iter().flat_map(|it| it.roots().map(move |root| (it, root)));
    let (schema, root) = roots.find(|(_, root)| root.as_bytes()[0] == initial)?;
    let signal = match root {
        "Metrics" => Some(Signal::Metrics),
        "Spans" => Some(Signal::Spans),
        _ => None,
    };
    let mut otlp = signal.map(|signal| OtlpWriter::new(signal, 1 << 10, OUTPUT_BYTES_MAX));
    let mut reader = Reader::new(schema.clone(), root).unwrap();
    for mut piece in stream.chunks(usize::from(piece_bytes) + 1) {
        while !piece.is_empty() {
            reader.feed(&mut piece).ok()?;
            while reader.advance().ok().filter(|_| reader.record_id() <= RECORDS_MAX)? {
                write(&reader, otlp.as_mut());
            }
            check_request(otlp.as_mut().and_then(OtlpWriter::finish));
        }
    }
    Some(())
}

/// As in the broker, a record that cannot be OTLP becomes JSON.
fn write(reader: &Reader, otlp: Option<&mut OtlpWriter>) {
    if let Some(Ok(request)) = otlp.map(|writer| writer.push(reader.record())) {
        return check_request(request);
    }
    let mut json = Vec::new();
    match reader.write_json(&mut json, OUTPUT_BYTES_MAX) {
        Ok(()) => _ = serde_json::from_str::<IgnoredAny>(str::from_utf8(&json).unwrap()).unwrap(),
        Err(_) => assert!(json.is_empty()),
    }
    assert!(json.len() <= OUTPUT_BYTES_MAX);
}

fn check_request(request: Option<Vec<u8>>) {
    let Some(request) = request else { return };
    assert!(request.len() <= OUTPUT_BYTES_MAX);
    <() as prost::Message>::decode(&request[..]).unwrap();
}
