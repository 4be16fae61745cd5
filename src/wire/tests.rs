use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn payload<R: Request>(request: &R) -> Bytes {
    let mut out = Chunks::default();
    encode_request(&mut out, request);
    let frame = Bytes::from(out.take().concat());
    let header = FrameHeader::peek(&frame).unwrap();
    assert_eq!((header.key, header.version), (R::KEY, R::VERSION));
    assert_eq!(header.payload_bytes(), Some(frame.len() - FrameHeader::BYTES));
    frame.slice(FrameHeader::BYTES..)
}

fn produce() -> impl Strategy<Value = v2::Produce> {
    let partition = (any::<i32>(), prop_oneof![0..40usize, 16_000..17_000usize]).prop_map(
        |(partition, size)| v2::ProducePartition { partition, batch: vec![7; size].into() },
    );
    let topic = (".{0,9}", vec(partition, 0..4))
        .prop_map(|(name, partitions)| v2::ProduceTopic { name: name.into(), partitions });
    vec(topic, 0..4).prop_map(|topics| v2::Produce { topics })
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn a_request_round_trips_and_no_prefix_of_it_decodes(
        request in produce(), cut in any::<prop::sample::Index>(),
    ) {
        let payload = payload(&request);
        let prefix = payload.slice(..cut.index(payload.len()));
        prop_assert_eq!(decode::<v2::Produce>(prefix, 99), Err(Malformed::Truncated));
        prop_assert_eq!(decode(payload, 99), Ok(request));
    }

    #[test]
    fn whatever_decodes_encodes_to_the_same_bytes(
        words in vec(prop_oneof![9 => -1..3i32, 1 => any::<i32>()], 0..12),
    ) {
        let bytes: Bytes = words.into_iter().flat_map(i32::to_be_bytes).collect();
        if let Ok(request) = decode::<v2::ListOffsets>(bytes.clone(), 99) {
            prop_assert_eq!(payload(&request), bytes.clone());
        }
        if let Ok(request) = decode::<v1::Produce>(bytes.clone(), 99) {
            let mut encoded = Vec::new();
            if request.messages.read(|message| message.encode(&mut encoded)).is_ok() {
                prop_assert_eq!(request.messages.encoded, encoded);
            }
        }
    }
}

#[test]
fn lists_are_limited_together() {
    let topic = v2::TopicPositions { name: "t".into(), partitions: vec![Default::default(); 3] };
    let payload = payload(&v2::ListOffsets { topics: vec![topic; 2] });
    assert!(decode::<v2::ListOffsets>(payload.clone(), 8).is_ok());
    assert_eq!(decode::<v2::ListOffsets>(payload, 7), Err(Malformed::TooManyElements));
}

#[test]
fn messages_must_match_their_count() {
    let message = v1::Message { offset: 0, timestamp_ms: 5, key: None, value: Some(b"v") };
    let mut encoded = Vec::new();
    message.encode(&mut encoded);
    let read = |count| {
        v1::Messages { count, encoded: encoded.clone().into() }.read(|m| assert_eq!(m, message))
    };
    assert_eq!(read(1), Ok(()));
    assert_eq!(read(0), Err(Malformed::Trailing));
    assert_eq!(read(i32::MAX), Err(Malformed::Truncated));
}
