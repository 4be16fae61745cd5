//! What a real broker does with frames that are wrong, and with clients that misbehave.
#![cfg(feature = "server")]

#[path = "../common/mod.rs"]
mod common;
mod stalls;

use std::io::Read;
use std::net::Shutdown;

use common::Server;
use common::client::*;
use streamflow::record::ProducerStamp;
use streamflow::wire::{self, ApiKey, ErrorCode, FRAME_BYTES_MAX, Status, v1, v2};

const INVALID: ErrorCode = ErrorCode::INVALID_MESSAGE;

/// A truthful frame around any payload.
fn framed(key: i16, version: i16, payload: &[u8]) -> Vec<u8> {
    [&header(4 + payload.len() as i32, key, version), payload].concat()
}

/// One good frame of each kind.
fn samples() -> Vec<Vec<u8>> {
    let mut encoded = Vec::new();
    v1::Message { offset: 0, timestamp_ms: 0, key: None, value: Some(b"v") }.encode(&mut encoded);
    let messages = v1::Messages { count: 1, encoded: encoded.into() };
    let at_start = vec![positions("t", [(0, 0), (1, 0)])];
    vec![
        frame(&v1::Produce { topic: "t".into(), partition: 0, messages }),
        frame(&v1::Fetch { topic: "t".into(), max_records: 9, ..Default::default() }),
        frame(&v1::Metadata { topic: Some("t".into()) }),
        frame(&v2::Hello { client: "test".into() }),
        frame(&produce("t", [(0, batch(&["a", "b"])), (1, batch(&["c"]))])),
        frame(&v2::Fetch { topics: at_start.clone(), ..Default::default() }),
        frame(&v2::Metadata { create: true, topics: Some(vec!["t".into()]) }),
        frame(&v2::ListOffsets { topics: at_start }),
    ]
}

/// Sends a frame, and returns the error code that every reply starts with.
fn code_for(client: &mut Client, frame: &[u8]) -> ErrorCode {
    client.send_bytes(frame);
    let (header, payload) = client.receive_frame().unwrap();
    assert_eq!([header.key.0, header.version].map(i16::to_be_bytes).concat(), frame[4..8]);
    ErrorCode(i16::from_be_bytes(*payload.first_chunk().unwrap()))
}

/// `frame` with another payload.
fn reframed(frame: &[u8], payload: &[u8]) -> Vec<u8> {
    let header = wire::FrameHeader::peek(frame).unwrap();
    framed(header.key.0, header.version, payload)
}

#[test]
fn an_oversized_frame_is_refused_after_the_replies_before_it() {
    let server = Server::smallest();
    for (offset, size) in (0..).zip([FRAME_BYTES_MAX as i32 + 1, i32::MAX]) {
        let mut client = server.connect();
        client.send(&produce("t", [(0, batch(&["x"]))]));
        client.send_bytes(&[header(size, 0, 2), vec![0; 100_000]].concat());
        assert_eq!(outcomes(client.receive::<v2::Produce>()), [Ok(offset)]);
        let status = client.receive::<v2::Produce>().status;
        assert_eq!(status.code, ErrorCode::INVALID_MESSAGE_SIZE);
        assert!(status.message.contains(&FRAME_BYTES_MAX.to_string()), "{status:?}");
        client.expect_end();
    }
}

#[test]
fn a_size_too_small_for_a_header_ends_the_connection() {
    let server = Server::smallest();
    for size in [i32::MIN, -1, 0, 3] {
        let mut client = server.connect();
        client.send_bytes(&size.to_be_bytes());
        client.expect_end();
    }
    server.connect().assert_served(&[10]);
}

#[test]
fn a_frame_that_is_cut_short_stores_nothing() {
    let server = Server::smallest();
    server.create_topic("t", 1);
    let whole = frame(&produce("t", [(0, batch(&[value(1, 20_000)]))]));
    for size in (0..40).chain([4095, 4096, 4097, whole.len() - 1]) {
        let mut client = server.connect();
        client.send_bytes(&whole[..size]);
        client.stream.shutdown(Shutdown::Write).unwrap();
        client.expect_end();
    }
    assert!(server.connect().read_all("t", 0).is_empty());
}

#[test]
fn a_payload_that_is_too_short_or_too_long_is_refused_and_the_connection_goes_on() {
    let server = Server::smallest();
    let mut client = server.connect();
    for frame in samples() {
        let payload = [&frame[8..], &[0]].concat();
        for size in (0..=payload.len()).filter(|&size| size != payload.len() - 1) {
            let code = code_for(&mut client, &reframed(&frame, &payload[..size]));
            assert_eq!(code, INVALID, "{size} bytes of {frame:?}");
        }
        assert_eq!(code_for(&mut client, &frame), ErrorCode::NONE);
    }
    assert_eq!(client.read_all("t", 0), ["v", "a", "b"]);
}

#[test]
fn a_count_or_length_that_lies_is_refused() {
    let server = Server::smallest();
    let mut client = server.connect();
    // The topic count, the name's length, the partition count and the batch's length.
    for at in [8, 12, 17, 25] {
        for lie in [i32::MAX, 1 << 24, 2, 0, -1, i32::MIN] {
            let mut frame = frame(&produce("t", [(0, batch(&["x"]))]));
            frame[at..at + 4].copy_from_slice(&lie.to_be_bytes());
            assert_eq!(code_for(&mut client, &frame), INVALID, "{lie} at {at}");
        }
    }
    let too_many = fetch("t", vec![(0, 0); wire::REQUEST_ELEMENTS_MAX]);
    assert!(client.call(&too_many).status.message.contains("more than 200000"));
    assert!(client.call(&v2::Metadata::default()).topics.is_empty());
    server.assert_within_least_memory();
}

#[test]
fn an_unknown_key_or_version_is_named_and_the_connection_goes_on() {
    let server = Server::smallest();
    let mut client = server.connect();
    client.call(&v2::Hello::default());
    for (key, version) in [(999, 2), (-1, 0), (0, 3), (0, -1), (1, i16::MAX), (1000, 1)] {
        client.send_bytes(&framed(key, version, b"anything"));
        let (header, payload) = client.receive_frame().unwrap();
        let status: Status = wire::decode(payload, 0).unwrap();
        assert_eq!((header.key, header.version, status.code), (ApiKey(key), version, INVALID));
        assert!(status.message.contains(&format!("key {key} and version {version}")));
    }
}

#[test]
fn a_bad_topic_name_creates_nothing() {
    let server = Server::smallest();
    let mut client = server.connect();
    let (longest, too_long, huge) = ("n".repeat(249), "n".repeat(250), "n".repeat(1 << 20));
    for name in ["", ".", "..", "../up", "a b", "a\0", "a\n", "é", &too_long, &huge] {
        let status = client.call(&produce(name, [(0, batch(&["x"]))])).partitions.remove(0).status;
        assert_eq!(status.code, INVALID);
        assert!(status.message.contains("is not a topic name") && status.message.len() < 1000);
    }
    let mut not_text = frame(&produce("t", [(0, batch(&["x"]))]));
    not_text[16] = 0xff;
    assert_eq!(code_for(&mut client, &not_text), INVALID);
    assert!(client.call(&v2::Metadata::default()).topics.is_empty());
    assert_eq!(client.append(&longest, 0, batch(&["x"])), Ok(0));
}

/// `batch` with `bytes` written at `at`, and a checksum that agrees.
fn forged(batch: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut batch = batch.to_vec();
    batch[at..at + bytes.len()].copy_from_slice(bytes);
    let checksum = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch
}

#[test]
fn a_bad_batch_is_refused_with_its_cause_and_its_neighbours_are_stored() {
    let server = Server::smallest();
    let mut client = server.connect();
    let good = batch(&["a", "b"]);
    let negative = Some(ProducerStamp { id: 1, epoch: 0, sequence: -1 });
    let cases = [
        (Vec::new(), "length"),
        (good[..good.len() - 1].to_vec(), "length"),
        (good.repeat(2), "length"),
        (forged(&good, 8, &[0xff; 4]), "length"),
        (forged(&good, 16, &[1]), "format 1"),
        ([&good[..good.len() - 2], b"c\0"].concat(), "checksum"),
        (forged(&good, 22, &[0x20]), "attributes"),
        (forged(&good, 23, &i32::MAX.to_be_bytes()), "numbered"),
        (forged(&good, 57, &i32::MAX.to_be_bytes()), "numbered"),
        (forged(&good, 61, &[0x7e]), "malformed"),
        (stamped_batch(negative, &["a"]).to_vec(), "negative"),
    ];
    for (first, (bad, cause)) in (0..).step_by(4).zip(cases) {
        let batches = [good.clone(), bad.into(), good.clone()];
        let reply = client.call(&produce("t", batches.map(|batch| (0, batch))));
        assert!(reply.partitions[1].status.message.contains(cause), "{cause}: {reply:?}");
        assert_eq!(outcomes(reply), [Ok(first), Err(INVALID), Ok(first + 2)]);
    }
}

#[test]
fn random_damage_gets_a_reply_and_leaves_the_log_readable() {
    let server = Server::smallest();
    let (mut client, samples) = (server.connect(), samples());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut frame = random.choice(&samples).unwrap().clone();
        // A damaged time to wait would only make the test slow.
        let start = if frame[4..8] == [0, 1, 0, 2] { 12 } else { 8 };
        for _ in 0..random.usize(1..4) {
            let (at, any) = (random.usize(start..frame.len()), random.u8(..));
            frame[at] = random.choice([0, 1, 0x7f, 0x80, 0xff, any]).unwrap();
        }
        assert_ne!(code_for(&mut client, &frame), ErrorCode::UNKNOWN, "{frame:?}");
    }
    let good = batch(&["some", "records"]);
    let mut stored_count = 0;
    for _ in 0..500 {
        let batch = forged(&good, random.usize(..good.len()), &[random.u8(..)]);
        stored_count += 2 * usize::from(client.append("forged", 0, batch.into()).is_ok());
    }
    assert_eq!(client.read_all("forged", 0).len(), stored_count);
    server.connect().assert_served(&[10]);
}

#[test]
fn a_stream_of_garbage_ends_its_connection_and_no_other() {
    let server = Server::smallest();
    let mut bystander = server.connect();
    let mut random = fastrand::Rng::with_seed(2);
    for round in 0..200 {
        let mut garbage = vec![0; random.usize(8..10_000)];
        random.fill(&mut garbage);
        if round % 2 == 0 {
            let size = random.i32(4..garbage.len() as i32);
            garbage[..8].copy_from_slice(&header(size, random.i16(0..4), random.i16(0..3)));
        }
        let mut client = server.connect();
        client.send_bytes(&garbage);
        client.stream.shutdown(Shutdown::Write).unwrap();
        client.stream.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(bystander.append("t", 0, batch(&["x"])), Ok(round));
    }
    server.assert_within_least_memory();
}

#[test]
fn a_long_list_of_errors_stays_within_memory() {
    let server = Server::smallest();
    let mut client = server.connect();
    let count = wire::REQUEST_ELEMENTS_MAX - 1;
    let (existing, missing) = ("n".repeat(249), "\u{10fffd}".repeat(300));
    server.create_topic(&existing, 1);
    for name in [&existing, &missing] {
        let request = fetch(name, vec![(1, 0); count]);
        assert_eq!(client.call(&request).partitions.len(), count);
        server.assert_within_least_memory();
        let request = v2::ListOffsets { topics: request.topics };
        assert_eq!(client.call(&request).partitions.len(), count);
        server.assert_within_least_memory();
        let request = produce(name, vec![(1, batch(&[""])); 160_000]);
        assert_eq!(client.call(&request).partitions.len(), 160_000);
        server.assert_within_least_memory();
    }
    server.connect().assert_served(&[10]);
}
