//! Produce, with and without a producer's stamp.

use common::client::{stamped_batch, value};
use kafka_protocol::messages::InitProducerIdRequest;
use serde_json::json;
use streamflow::record::{BatchBuilder, ProducerStamp};

use super::*;

#[test]
fn every_version_stores_the_batch_as_it_came() {
    let (_server, mut kafka) = start();
    let mut builder = BatchBuilder::default();
    builder.push(7, Some(b"key"), None, &[("name", Some(b"value")), ("null", None)]);
    let sent = builder.finish(None).unwrap().bytes().clone();
    let mut request = produce("t", [(1, sent.clone())]);
    request.topic_data[0].topic_id = kafka.describe("t").unwrap().topic_id;
    for (offset, version) in (0..).zip(3..=13) {
        assert_eq!(offsets(kafka.call(version, &request)), [Ok(offset)]);
        let stored = kafka.read(&fetch("t", [(1, offset)])).remove(0).records.unwrap();
        assert_eq!(stored[16..], sent[16..]);
    }
}

#[test]
fn acks_0_gets_no_reply_and_an_error_closes_the_connection() {
    let (server, mut kafka) = start();
    kafka.send(9, &produce("t", [(0, batch(&["a"]))]).with_acks(1));
    kafka.send_only(9, &produce("t", [(0, batch(&["b"]))]).with_acks(0));
    kafka.send(9, &produce("t", [(0, batch(&["refused"]))]).with_acks(2));
    kafka.send(9, &produce("t", [(0, batch(&["c"]))]));
    kafka.send_only(9, &produce("t", [(5, batch(&["lost"]))]).with_acks(0));
    for expected in [Ok(0), Err(Code::InvalidRequiredAcks), Ok(2)] {
        assert_eq!(offsets(kafka.receive::<ProduceRequest>()), [expected]);
    }
    kafka.expect_closed();
    assert_eq!(server.connect().read_all("t", 0), ["a", "b", "c"]);
}

#[test]
fn each_batch_of_a_request_has_its_own_outcome() {
    let (server, mut kafka) = start();
    let config = json!({"config": {"max.message.bytes": "200"}});
    assert_eq!(server.rest("PATCH", "/topics/t", config).0, 200);
    let edited = |at: usize, byte| {
        let mut bytes = batch(&["a"]).to_vec();
        bytes[at] = byte;
        Bytes::from(bytes)
    };
    let cases = [
        ((0, batch(&["a"])), Ok(0)),
        ((2, batch(&["a"])), Err(Code::UnknownTopicOrPartition)),
        ((0, batch(&[value(1, 200)])), Err(Code::MessageTooLarge)),
        ((0, edited(67, b'b')), Err(Code::CorruptMessage)),
        ((0, edited(16, 1)), Err(Code::UnsupportedForMessageFormat)),
        ((0, batch(&["a"]).repeat(2).into()), Err(Code::InvalidRecord)),
        ((0, Bytes::new()), Err(Code::InvalidRecord)),
        ((1, batch(&["a"])), Ok(0)),
    ];
    let (batches, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let reply = kafka.call(9, &produce("t", batches));
    let cause = reply.responses[0].partition_responses[2].error_message.clone().unwrap();
    assert!(cause.contains("max.message.bytes is 200"), "{cause}");
    assert_eq!(offsets(reply), expected);

    assert_eq!(
        server.rest("PATCH", "/topics/t", json!({"config": {"cleanup.policy": "compact"}})).0,
        200
    );
    assert_eq!(kafka.append("t", 0, batch(&["keyless"])), Err(Code::InvalidRecord));
}

#[test]
fn a_request_of_many_megabytes_keeps_its_order() {
    let (server, mut kafka) = start();
    let batches = (0..40).map(|seed| (seed % 2, batch(&[value(seed as u64, 1_000_000)])));
    assert_eq!(
        offsets(kafka.call(9, &produce("t", batches))),
        Vec::from_iter((0..40).map(|n| Ok(n / 2)))
    );
    assert!(
        server.connect().read_all("t", 1)
            == Vec::from_iter((0..20).map(|n| value(2 * n + 1, 1_000_000)))
    );
}

#[test]
fn an_idempotent_producer_is_remembered_across_a_crash() {
    let (mut server, mut kafka) = start();
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let ids = Vec::from_iter((0..=5).map(|version| kafka.call(version, &init).producer_id.0));
    assert!(ids[0] >= 0 && !ids[1..].contains(&ids[0]));
    let stamped = |epoch, sequence| {
        stamped_batch(Some(ProducerStamp { id: ids[0], epoch, sequence }), &["a", "b"])
    };

    // A second batch must not overtake a first that is being retried.
    assert_eq!(kafka.append("t", 0, stamped(0, 2)), Err(Code::OutOfOrderSequenceNumber));
    (0..6).for_each(|n| assert_eq!(kafka.append("t", 0, stamped(0, 2 * n)), Ok(2 * i64::from(n))));
    server.restart();
    let mut kafka = Kafka::connect(&server.address);
    (1..6).for_each(|n| assert_eq!(kafka.append("t", 0, stamped(0, 2 * n)), Ok(2 * i64::from(n))));
    assert_eq!(kafka.append("t", 0, stamped(0, 14)), Err(Code::OutOfOrderSequenceNumber));
    assert_eq!(kafka.append("t", 0, stamped(1, 0)), Ok(12));
    assert_eq!(kafka.append("t", 0, stamped(0, 12)), Err(Code::InvalidProducerEpoch));
    assert_eq!(server.connect().read_all("t", 0).len(), 14);
}
