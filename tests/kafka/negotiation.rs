//! Versions, addresses and ids: what a client learns before it writes.

use common::kafka::{frame, sized, text};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Decodable;

use super::*;

fn range_of(versions: &ApiVersionsResponse, key: ApiKey) -> Option<std::ops::RangeInclusive<i16>> {
    let api = versions.api_keys.iter().find(|api| api.api_key == key as i16)?;
    Some(api.min_version..=api.max_version)
}

#[test]
fn the_versions_include_those_that_old_clients_look_for_and_nothing_unbuilt() {
    use ApiKey::*;
    let (_server, mut kafka) = start();
    for version in 0..=4 {
        let versions = kafka.call(version, &ApiVersionsRequest::default());
        let wanted = [
            (Produce, &[0, 3, 7][..]),
            (Fetch, &[4, 10, 11, 12]),
            (ListOffsets, &[1]),
            (Metadata, &[0, 1, 6, 10]),
            (InitProducerId, &[0]),
            (FindCoordinator, &[0]),
            (JoinGroup, &[0]),
            (SyncGroup, &[0]),
            (Heartbeat, &[0]),
            (LeaveGroup, &[0]),
            (OffsetCommit, &[2]),
            (OffsetFetch, &[1]),
            (CreateTopics, &[4]),
        ];
        for (key, wanted) in wanted {
            let range = range_of(&versions, key).unwrap_or_else(|| panic!("{key:?} is missing"));
            assert!(wanted.iter().all(|version| range.contains(version)), "{key:?}: {range:?}");
        }
        for key in [AddPartitionsToTxn, EndTxn, ConsumerGroupHeartbeat, ShareFetch] {
            assert_eq!(range_of(&versions, key), None);
        }
    }
}

#[test]
fn a_too_new_api_versions_gets_the_list_in_version_0() {
    let (_server, mut kafka) = start();
    kafka.raw.send_bytes(&sized(b"\x00\x12\x00\x63\x00\x00\x00\x07\xff\xff\x00 a later layout"));
    let mut reply = kafka.receive_frame().unwrap();
    assert_eq!(reply.split_to(4), 7i32.to_be_bytes()[..]);
    let versions = ApiVersionsResponse::decode(&mut reply, 0).unwrap();
    assert_eq!(outcome(versions.error_code, ()), Err(Code::UnsupportedVersion));
    assert_eq!(range_of(&versions, ApiKey::ApiVersions), Some(0..=4));
    assert!(reply.is_empty());
    kafka.assert_served();
}

#[test]
fn any_request_can_come_first_with_any_client_id_and_spare_bytes() {
    let (server, _) = start();
    let long_id = [&2000i16.to_be_bytes()[..], &[b'x'; 2000]].concat();
    for client_id in [&b"\xff\xff"[..], b"\x00\x00", &long_id] {
        // With correlation id 24, the front of this is also a native METADATA.
        let request =
            [b"\x00\x03\x00\x01\x00\x00\x00\x18", client_id, b"\xff\xff\xff\xff", &[0; 18]];
        let mut kafka = Kafka::connect(&server.address);
        sized(&request.concat()).chunks(5).for_each(|piece| kafka.raw.send_bytes(piece));
        let reply = MetadataResponse::decode(&mut kafka.receive_frame().unwrap().split_off(4), 1);
        assert!(reply.unwrap().topics.iter().any(|topic| topic.name == Some(topic_name("t"))));
    }
    let mut kafka = Kafka::connect(&server.address);
    kafka.raw.send_bytes(&frame(0, 3, &produce("t", [(1, batch(&["first"]))])));
    kafka.receive_frame().unwrap();
    assert_eq!(server.connect().read_all("t", 1), ["first"]);
}

#[test]
fn metadata_in_every_version_names_the_address_that_was_reached() {
    let (server, mut kafka) = start();
    for version in 0..=13 {
        let all = MetadataRequest::default().with_topics((version == 0).then(Vec::new));
        for request in [all, metadata(&["t", "t"])] {
            let mut reply = kafka.call(version, &request);
            reply.topics.retain(|topic| topic.name != Some(topic_name("__consumer_offsets")));
            let ([node], [topic]) = (&reply.brokers[..], &reply.topics[..]) else {
                panic!("{reply:?}")
            };
            assert_eq!(format!("{}:{}", node.host, node.port), server.address);
            assert_eq!(topic.partitions.len(), 2);
            assert!(
                topic
                    .partitions
                    .iter()
                    .all(|p| p.leader_id == node.node_id && p.isr_nodes == [node.node_id])
            );
        }
    }
    assert_eq!(kafka.call(1, &metadata(&[])).topics, []);
}

#[test]
fn an_advertised_address_is_what_every_answer_gives() {
    let server = Server::start(&["--advertise", "events.example:19092"]);
    let (mut kafka, advertised) =
        (Kafka::connect(&server.address), (text("events.example"), 19092));
    let node = kafka.call(12, &metadata(&[])).brokers.remove(0);
    assert_eq!((node.host, node.port), advertised);
    let node = kafka.call(2, &DescribeClusterRequest::default()).brokers.remove(0);
    assert_eq!((node.host, node.port), advertised);
    let node = kafka.call(0, &FindCoordinatorRequest::default().with_key(text("g")));
    assert_eq!((node.host, node.port), advertised);
    let request = FindCoordinatorRequest::default().with_coordinator_keys(vec![text("g")]);
    let node = kafka.call(6, &request).coordinators.remove(0);
    assert_eq!((node.host, node.port), advertised);
    assert_eq!(server.rest("GET", "/broker/info", serde_json::Value::Null).1["port"], 19092);

    for bad in
        ["events.example", "0.0.0.0:9092", "[::]:9092", "a b:1", "host:0", "PLAINTEXT://host:1"]
    {
        let output = common::streamflow().args(["serve", "--advertise", bad]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("clients can reach"), "{bad}");
    }
}

#[test]
fn metadata_creates_a_topic_only_if_both_sides_allow_it() {
    let (mut server, mut kafka) = start();
    assert_eq!(kafka.describe("new"), Err(Code::UnknownTopicOrPartition));
    assert_eq!(kafka.append("new", 0, batch(&["a"])), Err(Code::UnknownTopicOrPartition));
    let reply = kafka.call(12, &metadata(&["new", "not a name"]));
    let found = reply.topics.iter().map(|topic| outcome(topic.error_code, topic.partitions.len()));
    assert_eq!(Vec::from_iter(found), [Err(Code::InvalidTopicException), Ok(3)]);

    server.flags.push("--auto-create-topics=false".into());
    server.restart();
    let refused = Kafka::connect(&server.address).call(1, &metadata(&["other"])).topics.remove(0);
    assert_eq!(outcome(refused.error_code, ()), Err(Code::UnknownTopicOrPartition));
}

#[test]
fn ids_outlast_a_crash_and_a_recreated_topic_gets_a_new_one() {
    let (mut server, mut kafka) = start();
    let (cluster_id, old_id) =
        (kafka.call(12, &metadata(&[])).cluster_id, kafka.describe("t").unwrap().topic_id);
    assert_ne!(start().1.describe("t").unwrap().topic_id, old_id);
    server.restart();
    let mut kafka = Kafka::connect(&server.address);
    let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(old_id);
    let by_id = MetadataRequest::default().with_topics(Some(vec![by_id]));
    let reply = kafka.call(12, &by_id);
    assert_eq!(
        (reply.cluster_id, reply.topics[0].name.clone()),
        (cluster_id, Some(topic_name("t")))
    );

    assert_eq!(server.request("DELETE", "/topics/t", "").0, 204);
    server.create_topic("t", 2);
    assert_ne!(kafka.describe("t").unwrap().topic_id, old_id);
    assert_eq!(kafka.call(12, &by_id).topics[0].error_code, Code::UnknownTopicId.code());
    let (mut write, mut read) = (produce("", [(0, batch(&["a"]))]), fetch("", [(0, 0)]));
    (write.topic_data[0].topic_id, read.topics[0].topic_id) = (old_id, old_id);
    assert_eq!(offsets(kafka.call(13, &write)), [Err(Code::UnknownTopicId)]);
    assert_eq!(
        kafka.call(17, &read).responses[0].partitions[0].error_code,
        Code::UnknownTopicId.code()
    );
}

#[test]
fn transactions_are_refused_with_a_cause() {
    let (_server, mut kafka) = start();
    let reply =
        kafka.call(3, &FindCoordinatorRequest::default().with_key(text("id")).with_key_type(1));
    assert_eq!(outcome(reply.error_code, ()), Err(Code::UnsupportedVersion));
    assert!(reply.error_message.unwrap().contains("does not support transactions"));
    let id = Some(text("id").into());
    assert_ne!(
        kafka
            .call(4, &InitProducerIdRequest::default().with_transactional_id(id.clone()))
            .error_code,
        0
    );
    let write = produce("t", [(0, batch(&["a"]))]).with_transactional_id(id);
    assert_eq!(offsets(kafka.call(9, &write)), [Err(Code::UnsupportedVersion)]);
    assert_eq!(kafka.append("t", 0, batch(&["b"])), Ok(0));
}
