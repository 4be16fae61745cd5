use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;

use super::column::put_uvarint;
use super::plan::Plan;
use super::*;

const OTEL_IDL: &str = include_str!("../../proto/otel.stef");

fn schema(types: &str) -> Arc<Schema> {
    Schema::parse(&format!("package p {types}")).unwrap().into()
}

/// Bytes from zeros and ones.
fn bits(text: &str) -> Vec<u8> {
    let byte = |chunk: &[u8]| {
        (0..8).fold(0, |byte, at| byte << 1 | u8::from(chunk.get(at) == Some(&b'1')))
    };
    text.replace(' ', "").as_bytes().chunks(8).map(byte).collect()
}

fn compact(number: usize) -> String {
    format!("00000001{number:048b}")
}

fn frame(content: &[u8]) -> Vec<u8> {
    let mut frame = vec![0];
    put_uvarint(&mut frame, content.len() as u64);
    [frame, content.to_vec()].concat()
}

/// A stream of one frame. The descendants of an empty column are to be left out.
fn stream(wire_schema: &[u8], record_count: u64, columns: &[Vec<u8>]) -> Vec<u8> {
    let header = [&[wire_schema.len() as u8], wire_schema, &[0]].concat();
    let (sizes, mut content) =
        (bits(&String::from_iter(columns.iter().map(|it| compact(it.len())))), Vec::new());
    put_uvarint(&mut content, record_count);
    put_uvarint(&mut content, sizes.len() as u64);
    [b"STEF\x02\0\0".to_vec(), frame(&header), frame(&[content, sizes, columns.concat()].concat())]
        .concat()
}

fn zstd_zeros(count: usize) -> Vec<u8> {
    zstd::encode_all(&vec![0; count][..], 1).unwrap()
}

/// A compressed stream of only its first frame.
fn zstd_stream(said_bytes: u64, content: &[u8]) -> Vec<u8> {
    let mut bytes = b"STEF\x02\0\x01\0".to_vec();
    put_uvarint(&mut bytes, said_bytes);
    put_uvarint(&mut bytes, content.len() as u64);
    [&bytes, content].concat()
}

fn read(schema: &Arc<Schema>, mut bytes: &[u8]) -> Result<Vec<String>, StefError> {
    let mut reader = Reader::new(schema.clone(), schema.roots().next().unwrap()).unwrap();
    let (mut records, mut writer) = (Vec::new(), OtlpWriter::new(Signal::Metrics, 500, 5000));
    while !bytes.is_empty() {
        reader.feed(&mut bytes)?;
        while reader.advance()? {
            let mut json = Vec::new();
            records.push(match reader.write_json(&mut json, 5000) {
                Ok(()) => String::from_utf8(json).unwrap(),
                Err(invalid) => invalid.to_string(),
            });
            if Arc::ptr_eq(schema, Schema::otel()) {
                assert!(
                    writer.push(reader.record()).into_iter().flatten().all(|it| it.len() <= 5000)
                );
            }
        }
    }
    Ok(records)
}

#[track_caller]
fn assert_refused(schema: &Arc<Schema>, bytes: &[u8], cause: &str) {
    let error = read(schema, bytes).map(drop).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn the_built_in_roots_have_the_wire_schemas_and_columns_that_senders_expect() {
    let schema = Schema::otel();
    let metrics = [0x0f, 6, 1, 8, 7, 3, 5, 4, 5, 5, 9, 2, 3, 2, 5, 2];
    assert_eq!(schema.wire_schema("Metrics").unwrap(), metrics);
    assert_eq!(schema.wire_schema("Spans").unwrap(), [9, 4, 1, 3, 7, 5, 0x0e, 4, 6, 2]);
    let column_count =
        |root| Plan::new(schema, schema.root(root).unwrap(), None).unwrap().nodes.len();
    assert_eq!([column_count("Metrics"), column_count("Spans")], [121, 94]);
}

#[test]
fn a_schema_reads_the_same_however_it_was_saved() {
    let saved = format!("\u{feff}\r\n{}", OTEL_IDL.replace('\n', "\r\n\r\n"));
    assert_eq!(Schema::parse(&saved).unwrap(), **Schema::otel());
    let numbers = schema("enum E { A = 0x1_F B = 0b11 C = 017 D = 0 } struct R root { E E }");
    let Shape::Enum(values) = &numbers.types[0].shape else { panic!("{numbers:?}") };
    assert_eq!(Vec::from_iter(values.iter().map(|it| it.1)), [31, 3, 15, 0]);
}

#[test]
fn a_bad_schema_is_refused_with_its_line_and_cause() {
    let doubling =
        String::from_iter((0..20).map(|n| format!("struct T{n} {{ A T{0} B T{0} }}", n + 1)));
    for (types, expected) in [
        ("struct R root {\nA Missing }", "line 3: type Missing is not defined"),
        ("struct R root { A bool\nA bool }", "line 3: field A is defined twice"),
        ("struct R root { A bool }\noneof R {}", "line 3: type R is defined twice"),
        (
            "struct R root { A int64 dict(D) }",
            "line 2: a number or a bool cannot have a dictionary",
        ),
        ("multimap M { value bool key bool }", "line 2: a multimap has a key and then a value"),
        (
            "Struct R root {}",
            "line 2: expected struct, oneof, multimap or enum, but found \"Struct\"",
        ),
        ("struct R root { A bool", "but the text ends"),
        ("struct R { A bool }", "structs that are marked root"),
        (&format!("struct R root {{ A T0 }} {doubling} struct T20 {{}}"), "4,096 columns"),
    ] {
        let error = Schema::parse(&format!("package p\n{types}")).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_earlier_schema_is_read_and_any_other_refused() {
    let schema = schema("struct R root { A int64 B string }");
    let both = [bits("11 01"), vec![3, 0], b"\x02x".to_vec()];
    for wire_schema in [&[][..], &[1, 2]] {
        let records = read(&schema, &stream(wire_schema, 2, &both)).unwrap();
        assert_eq!(records, [r#"{"A":-2,"B":"x"}"#, r#"{"A":-4,"B":"x"}"#]);
    }
    assert_eq!(read(&schema, &stream(&[1, 1], 1, &[bits("1"), vec![2]])).unwrap(), [r#"{"A":1}"#]);
    assert_refused(&schema, &stream(&[1, 3], 0, &[]), "3 fields in R, which has 2 here");
    assert_refused(&schema, &stream(&[2, 1, 1], 0, &[]), "it has more structs");
}

#[test]
fn older_formats_are_named() {
    let schema = Schema::otel();
    let json = [&b"STEF\x02\0\0"[..], &frame(br#"{"schema":{}}"#)].concat();
    for bytes in [&b"STEF\x01\0"[..], &json, &stream(b"\x07Metrics\x01\x07Metrics\x06", 0, &[])] {
        assert_refused(schema, bytes, "v0.0.8 or later");
    }
}

#[test]
fn small_streams_cannot_ask_for_much() {
    let nested = schema("struct R root { Next R optional }");
    assert_refused(&nested, &stream(&[], 1, &[vec![0xff; 1000]]), "nested at most 100 deep");

    let empties = schema("struct R root { All []E } struct E {}");
    let columns = [bits("1"), bits(&compact(1 << 40)), vec![]];
    assert_refused(&empties, &stream(&[], 1, &columns), "262,144 values");
    assert_refused(&empties, &stream(&[], 1 << 60, &columns), "more records than bits");

    // Each record adds another copy of a long array to the dictionary.
    let copies = schema("struct R root { S S } struct S dict(D) { All []bool }");
    let changes = bits(&format!("11{}", "10".repeat(999)));
    let columns = [vec![0xff; 125], changes, bits(&compact(8000)), vec![0; 1000]];
    assert_refused(&copies, &stream(&[], 1000, &columns), "at most 32 MiB");

    // Each entry refers to the one before, so that no one record looks deep.
    let chain = schema("struct R root { S S } struct S dict(D) { Inner S optional }");
    let links = String::from_iter((1..1000).map(|entry| format!("1 1 1 0{}", compact(entry))));
    let columns = [vec![0xff; 125], bits(&format!("1 0 0 {links}"))];
    assert_refused(&chain, &stream(&[], 1000, &columns), "nested at most 100 deep");
}

#[test]
fn zstd_frames_must_have_the_size_that_they_say() {
    let compressed = |said_bytes, real_bytes| zstd_stream(said_bytes, &zstd_zeros(real_bytes));
    assert_eq!(read(Schema::otel(), &compressed(3_000_000, 3_000_000)), Ok(vec![]));
    assert_refused(Schema::otel(), &compressed(1000, 50_000_000), "more than it says");
    assert_refused(Schema::otel(), &compressed(1000, 999), "less than it says");
    assert_refused(Schema::otel(), &compressed(50_000_000, 10), "at most 16 MiB");
}

#[test]
fn a_step_expands_only_one_of_many_zstd_frames() {
    let (empty, last) = (zstd_zeros(0), zstd_zeros(200_000));
    let bytes = zstd_stream(200_000, &[&empty.repeat(1000)[..], &last].concat());
    let mut rest = &bytes[..];
    Reader::new(Schema::otel().clone(), "Metrics").unwrap().feed(&mut rest).unwrap();
    assert_eq!(rest.len(), 999 * empty.len() + last.len());
    assert_eq!(read(Schema::otel(), &bytes), Ok(vec![]));
}

#[test]
fn empty_pieces_within_a_compressed_frame_change_nothing() {
    let mut reader = Reader::new(Schema::otel().clone(), "Metrics").unwrap();
    for mut piece in zstd_stream(1000, &zstd_zeros(1000)).chunks(1) {
        (0..100).for_each(|_| reader.feed(&mut &[][..]).unwrap());
        reader.feed(&mut piece).unwrap();
    }
    assert!(reader.is_between_frames());
}

#[test]
fn the_otlp_writer_counts_what_a_refused_record_took_and_gives_it_back() {
    let with_part = |index, part| Value {
        parts: [vec![Value::default(); index], vec![part]].concat(),
        ..Value::default()
    };
    let name = Value { text: Some(vec![b'x'; 100_000].into()), is_utf8: true, ..Value::default() };
    let mut writer = OtlpWriter::new(Signal::Spans, 500, 5000);
    assert_eq!(writer.push(&with_part(3, with_part(5, name))), Err(Invalid::TOO_LARGE));
    assert!(writer.memory_bytes() > 100_000);
    assert_eq!(writer.push(&Value::default()), Ok(None));
    assert!(writer.finish().is_some());
    assert!(writer.memory_bytes() < 1000);
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn random_columns_give_json_or_an_error(
        columns in vec(vec(prop_oneof![3 => 0..8u8, 1 => any::<u8>(), 1 => Just(0x80)], 20..40), 121),
    ) {
        let mut columns = columns;
        // Without the dictionaries' structs, whose references are rarely sound, more gets decoded.
        columns[0].fill(0b1000_0010);
        for record in read(Schema::otel(), &stream(&[], 3, &columns)).unwrap_or_default() {
            prop_assert!(record.parse::<serde_json::Value>().is_ok() || record.starts_with("the record"));
        }
    }

    #[test]
    fn an_edited_schema_is_parsed_or_refused(cut in 0..OTEL_IDL.len(), length in 0..30usize, added in "[\\[\\]{}()=/ \na-c0é]{0,3}") {
        let edited = [&OTEL_IDL[..cut], &added, OTEL_IDL.get(cut + length..).unwrap_or_default()].concat();
        match Schema::parse(&edited) {
            Ok(schema) => prop_assert!(schema.roots().all(|root| schema.wire_schema(root).is_some())),
            Err(error) => prop_assert!((1..=edited.lines().count() + 1).contains(&error.line)),
        }
    }
}
