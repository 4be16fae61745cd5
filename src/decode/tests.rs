use proptest::prelude::*;
use prost::encoding::encode_varint;

use super::Format::{self, OtlpMetrics, OtlpSpans};
use crate::testing::seeded;

/// `bytes` within fields that have these numbers, the outermost first.
fn nest(numbers: &[u8], bytes: &[u8]) -> Vec<u8> {
    numbers.iter().rfold(bytes.to_vec(), |inner, number| {
        let mut outer = vec![number << 3 | 2];
        encode_varint(inner.len() as u64, &mut outer);
        [outer, inner].concat()
    })
}

fn show(format: Format, value: &[u8]) -> String {
    format.to_json(value, 1 << 20).map_or_else(|error| error.to_string(), |json| json.to_string())
}

#[test]
fn fields_may_repeat_and_come_in_any_order() {
    let metric = [
        nest(&[1], b"replaced"),
        nest(&[5, 1], b""),
        nest(&[10, 1, 8], &[0x10, 1, 0x08, 3, 0x12, 2, 2, 3]),
        nest(&[15], b"unknown"),
        nest(&[1], b"name"),
        nest(&[3], b""),
        nest(&[10], &[0x10, 2]),
    ];
    let expected = concat!(
        r#"{"resourceMetrics":[{"scopeMetrics":[{"metrics":[{"name":"name","exponentialHistogram":"#,
        r#"{"dataPoints":[{"positive":{"offset":-2,"bucketCounts":["1","2","3"]}}],"#,
        r#""aggregationTemporality":2}}]}]}]}"#,
    );
    assert_eq!(show(OtlpMetrics, &nest(&[1, 2, 2], &metric.concat())), expected);
}

#[test]
fn a_refusal_names_its_cause() {
    let arrays = |count| nest(&[1, 1, 1, 2], &nest(&[5, 1].repeat(count), b""));
    assert!(show(OtlpSpans, &arrays(125)).starts_with('{'));
    for (value, cause) in [
        (b"hi".to_vec(), "has a field 13"),
        (vec![0x0a, 5, 0], "ExportTraceServiceRequest is cut short"),
        (nest(&[1, 2, 2, 7], b"x"), "Span.start_time_unix_nano has the wrong type"),
        (nest(&[1, 2, 2, 5], b"\xff"), "Span.name is not UTF-8"),
        (arrays(126), "more than 256 messages deep"),
        (nest(&[1, 3], &[0; 200_000]), "above the limit of 1.0 MiB"),
    ] {
        let shown = show(OtlpSpans, &value);
        assert!(shown.contains(cause), "{cause}: {shown}");
    }
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn any_bytes_give_json_or_a_flaw_of_their_own(
        path in prop::collection::vec(1..12u8, 0..4),
        bytes in prop::collection::vec(prop_oneof![0..4u8, 8..130u8], 0..12),
    ) {
        for format in [OtlpMetrics, OtlpSpans] {
            match format.to_json(&nest(&[1, 2, 2], &nest(&path, &bytes)), 1 << 20) {
                Ok(json) => prop_assert!(json.get().contains("resource")),
                // This is what JSON that does not parse would give.
                Err(error) => prop_assert!(!matches!(error.flaw, super::Flaw::Output(_))),
            }
        }
    }
}
