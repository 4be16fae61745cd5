//! Requests that no client should send.

use std::io::Write;

use common::kafka::{frame, sized};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::{ApiVersionsRequest, ListOffsetsRequest};
use streamflow::record::{BatchBuilder, Codec};

use super::*;

fn start_smallest() -> (Server, Kafka) {
    let server = Server::smallest();
    server.create_topic("t", 2);
    let kafka = Kafka::connect(&server.address);
    (server, kafka)
}

/// A request with a null client id, and the header of a version with or without tagged fields.
fn request(key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    sized(&[&key.to_be_bytes()[..], &version.to_be_bytes(), b"\0\0\0\0\xff\xff", body].concat())
}

#[test]
fn what_cannot_be_answered_closes_the_connection_after_the_replies_before_it() {
    let (server, mut kafka) = start_smallest();
    let many = |count: usize, item: &[u8]| {
        [(count as u32).to_be_bytes().to_vec(), item.repeat(count)].concat()
    };
    let cases = [
        request(900, 0, &[]),
        request(3, 99, &[]),
        request(0, 2, &[0; 10]),
        request(3, 1, b"\x7f\xff\xff\xff"),
        request(3, 1, &many(5_000_000, b"\0\0")),
        request(0, 3, &[b"\xff\xff\0\x01\0\0\0\0", &many(2_000_000, &[0; 6])[..]].concat()),
        sized(b"\0\x03"),
        b"\x7f\xff\xff\xff\0\0".to_vec(),
        b"\xff\xff\xff\xff\0\x03".to_vec(),
    ];
    for (offset, case) in (0..).zip(cases) {
        let mut kafka = Kafka::connect(&server.address);
        kafka.send(9, &produce("t", [(1, batch(&["before"]))]));
        kafka.raw.send_bytes(&case);
        assert_eq!(offsets(kafka.receive::<ProduceRequest>()), [Ok(offset)]);
        kafka.expect_closed();
    }
    kafka.assert_served();
    server.assert_within_least_memory();
}

#[test]
fn garbage_under_any_advertised_header_harms_nobody() {
    let (server, mut kafka) = start_smallest();
    let mut rng = fastrand::Rng::with_seed(5);
    let attempt = |bytes: &[u8]| {
        let mut client = Kafka::connect(&server.address);
        client.call(0, &ApiVersionsRequest::default());
        client.raw.stream.write_all(bytes).unwrap();
        client.raw.stream.set_read_timeout(Some(std::time::Duration::from_millis(20))).unwrap();
        let _ = client.receive_frame();
    };
    for api in kafka.call(0, &ApiVersionsRequest::default()).api_keys {
        for version in api.min_version..=api.max_version {
            for _ in 0..6 {
                // Mostly small numbers, so that lists and strings often fit.
                let body = Vec::from_iter(
                    (0..200).map(|_| [0, 0, 0, 0, 1, 1, 2, rng.u8(..)][rng.usize(..8)]),
                );
                attempt(&request(api.api_key, version, &body));
            }
        }
    }
    let sound =
        [frame(1, 9, &produce("t", [(1, batch(&["a"]))])), frame(1, 12, &fetch("t", [(1, 0)]))];
    for mut bytes in sound.into_iter().cycle().take(400) {
        let at = rng.usize(8..bytes.len());
        bytes[at] = rng.u8(..);
        attempt(&bytes);
    }
    kafka.assert_served();
    server.assert_within_least_memory();
}

#[test]
fn a_small_request_cannot_ask_for_endless_work() {
    let (server, mut kafka) = start_smallest();
    let refused = Code::InvalidRequest.code();

    let commits =
        (0..100_000).map(|n| OffsetCommitRequestPartition::default().with_committed_offset(n));
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name("t"))
        .with_partitions(commits.collect());
    let request =
        OffsetCommitRequest::default().with_group_id(common::kafka::text(&"g".repeat(1024)).into());
    let outcomes = kafka.call(2, &request.with_topics(vec![topic])).topics.remove(0).partitions;
    assert_eq!([outcomes[0].error_code, outcomes[99_999].error_code], [0, refused]);

    let lookups = vec![ListOffsetsPartition::default(); 17];
    let topic = ListOffsetsTopic::default().with_name(topic_name("t")).with_partitions(lookups);
    let outcomes = kafka
        .call(1, &ListOffsetsRequest::default().with_topics(vec![topic]))
        .topics
        .remove(0)
        .partitions;
    assert_eq!([outcomes[15].error_code, outcomes[16].error_code], [0, refused]);

    let mut builder = BatchBuilder::default();
    (0..100).for_each(|_| builder.push(1, None, Some(&[0; 100_000]), &[]));
    let bomb = builder.finish_with(Some(Codec::Zstd), None).unwrap().bytes().clone();
    let outcomes = offsets(kafka.call(9, &produce("t", vec![(1, bomb); 1000])));
    assert_eq!([outcomes[100], outcomes[110]], [Ok(10_000), Err(Code::InvalidRequest)]);
    server.assert_within_least_memory();
}
