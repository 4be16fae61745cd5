//! Kafka's classic consumer groups on a real broker, and what they share with native ones.

mod common;

use bytes::Bytes;
use common::client::{outcomes, positions};
use common::kafka::{Kafka, text, topic_name};
use common::{Server, eventually, two_cores};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use serde_json::{Value, json};
use streamflow::wire::v2;

/// Version 0, topic `t`, and no user data.
const SUBSCRIPTION: &[u8] = b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff";
/// Version 0, partitions 0 and 1 of topic `t`, and no user data.
const ASSIGNMENT: &[u8] = b"\0\0\0\0\0\x01\0\x01t\0\0\0\x02\0\0\0\0\0\0\0\x01\xff\xff\xff\xff";

/// A broker with topics `t` and `u` of two partitions. The first of `t` has three records.
fn start() -> (Server, Kafka) {
    let server = Server::start(&["--cores", two_cores()]);
    ["t", "u"].iter().for_each(|name| server.create_topic(name, 2));
    let records = vec![json!({"partition": 0, "value": "v"}); 3];
    assert_eq!(server.rest("POST", "/topics/t/records", json!(records)).0, 200);
    let kafka = Kafka::connect(&server.address);
    (server, kafka)
}

fn error(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

fn group(id: &str) -> GroupId {
    text(id).into()
}

fn join_request(id: &str, payload: &[u8]) -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default().with_name(text("range"));
    JoinGroupRequest::default()
        .with_group_id(group(id))
        .with_session_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol.with_metadata(Bytes::copy_from_slice(payload))])
}

/// One client's part in a group.
struct Member {
    kafka: Kafka,
    request: JoinGroupRequest,
    generation: i32,
}

impl Member {
    fn new(server: &Server, request: JoinGroupRequest) -> Self {
        Self { kafka: Kafka::connect(&server.address), request, generation: -1 }
    }

    /// The only member of a stable group.
    fn alone(server: &Server, id: &str) -> Self {
        let mut member = Self::new(server, join_request(id, SUBSCRIPTION));
        let joined = member.join(9);
        assert_eq!(member.sync(5, &joined, ASSIGNMENT).assignment, ASSIGNMENT);
        member
    }

    fn start_join(&mut self, version: i16) {
        let Self { kafka, request, .. } = self;
        if version >= 4 && request.member_id.is_empty() && request.group_instance_id.is_none() {
            let response = kafka.call(version, request);
            assert_eq!(error(response.error_code), Some(MemberIdRequired));
            request.member_id = response.member_id;
        }
        kafka.send(version, request);
    }

    fn finish_join(&mut self) -> JoinGroupResponse {
        let joined = self.kafka.receive::<JoinGroupRequest>();
        assert_eq!(error(joined.error_code), None);
        (self.request.member_id, self.generation) =
            (joined.member_id.clone(), joined.generation_id);
        joined
    }

    fn join(&mut self, version: i16) -> JoinGroupResponse {
        self.start_join(version);
        self.finish_join()
    }

    /// A leader gives every member the same `share`.
    fn sync(
        &mut self,
        version: i16,
        joined: &JoinGroupResponse,
        share: &[u8],
    ) -> SyncGroupResponse {
        let assignments = joined.members.iter().map(|member| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(Bytes::copy_from_slice(share))
        });
        let request = SyncGroupRequest::default()
            .with_group_id(self.request.group_id.clone())
            .with_generation_id(self.generation)
            .with_member_id(self.request.member_id.clone())
            .with_group_instance_id(self.request.group_instance_id.clone())
            .with_assignments(assignments.collect());
        self.kafka.call(version, &request)
    }

    fn heartbeat(&mut self, version: i16) -> Option<ResponseError> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.request.group_id.clone())
            .with_generation_id(self.generation)
            .with_member_id(self.request.member_id.clone())
            .with_group_instance_id(self.request.group_instance_id.clone());
        error(self.kafka.call(version, &request).error_code)
    }

    fn await_rebalance(&mut self) {
        eventually("a rebalance", || self.heartbeat(4) == Some(RebalanceInProgress));
    }

    fn commit(&mut self, topic: &str, offset: i64) -> Option<ResponseError> {
        let request = commit_request(&self.request.group_id, topic, offset, "")
            .with_member_id(self.request.member_id.clone())
            .with_generation_id_or_member_epoch(self.generation);
        commit(&mut self.kafka, 9, &request)
    }

    fn leave(&mut self, version: i16) -> Option<ResponseError> {
        let request = LeaveGroupRequest::default().with_group_id(self.request.group_id.clone());
        let id = self.request.member_id.clone();
        if version < 3 {
            return error(self.kafka.call(version, &request.with_member_id(id)).error_code);
        }
        let request = request.with_members(vec![MemberIdentity::default().with_member_id(id)]);
        error(self.kafka.call(version, &request).members[0].error_code)
    }
}

/// For partition 0, with leader epoch 7.
fn commit_request(id: &str, topic: &str, offset: i64, metadata: &str) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_offset(offset)
        .with_committed_leader_epoch(7)
        .with_committed_metadata(Some(text(metadata)));
    let topic = OffsetCommitRequestTopic::default().with_name(topic_name(topic));
    let topics = vec![topic.with_partitions(vec![partition])];
    OffsetCommitRequest::default().with_group_id(group(id)).with_topics(topics)
}

fn commit(kafka: &mut Kafka, version: i16, request: &OffsetCommitRequest) -> Option<ResponseError> {
    error(kafka.call(version, request).topics[0].partitions[0].error_code)
}

/// The offset, leader epoch and metadata of partition 0.
fn fetch(kafka: &mut Kafka, version: i16, id: &str, topic: &str) -> (i64, i32, String) {
    let (request, name) = (OffsetFetchRequest::default(), topic_name(topic));
    if version < 8 {
        let topic = OffsetFetchRequestTopic::default().with_name(name);
        let topics = Some(vec![topic.with_partition_indexes(vec![0])]);
        let response = kafka.call(version, &request.with_group_id(group(id)).with_topics(topics));
        let it = &response.topics[0].partitions[0];
        assert_eq!((response.error_code, it.error_code), (0, 0));
        let metadata = it.metadata.as_ref().unwrap().to_string();
        return (it.committed_offset, it.committed_leader_epoch, metadata);
    }
    let topic = OffsetFetchRequestTopics::default().with_name(name).with_partition_indexes(vec![0]);
    let wanted = OffsetFetchRequestGroup::default().with_group_id(group(id));
    let response =
        kafka.call(version, &request.with_groups(vec![wanted.with_topics(Some(vec![topic]))]));
    let it = &response.groups[0].topics[0].partitions[0];
    assert_eq!((response.groups[0].error_code, it.error_code), (0, 0));
    (it.committed_offset, it.committed_leader_epoch, it.metadata.as_ref().unwrap().to_string())
}

fn describe(kafka: &mut Kafka, version: i16, id: &str) -> DescribedGroup {
    let request = DescribeGroupsRequest::default().with_groups(vec![group(id)]);
    kafka.call(version, &request).groups.remove(0)
}

fn list(kafka: &mut Kafka, version: i16, states: &[&str], types: &[&str]) -> Vec<String> {
    let request = ListGroupsRequest::default()
        .with_states_filter(states.iter().map(|name| text(name)).collect())
        .with_types_filter(types.iter().map(|name| text(name)).collect());
    kafka.call(version, &request).groups.iter().map(|group| group.group_id.to_string()).collect()
}

fn delete(kafka: &mut Kafka, version: i16, id: &str) -> Option<ResponseError> {
    let request = DeleteGroupsRequest::default().with_groups_names(vec![group(id)]);
    error(kafka.call(version, &request).results[0].error_code)
}

/// The error of the group, or else that of partition 0.
fn delete_offset(kafka: &mut Kafka, id: &str, topic: &str) -> Option<ResponseError> {
    let topic = OffsetDeleteRequestTopic::default().with_name(topic_name(topic));
    let topics = vec![topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])];
    let request = OffsetDeleteRequest::default().with_group_id(group(id)).with_topics(topics);
    let response = kafka.call(0, &request);
    error(response.error_code).or(error(response.topics[0].partitions[0].error_code))
}

#[test]
fn a_member_comes_and_goes_in_every_version() {
    let (server, mut kafka) = start();
    for version in 0..=9 {
        let mut member = Member::new(&server, join_request("g", SUBSCRIPTION));
        let joined = member.join(version);
        assert_eq!(
            (&joined.leader, &*joined.members[0].metadata),
            (&joined.member_id, SUBSCRIPTION)
        );
        assert_eq!(member.sync(version.min(5), &joined, ASSIGNMENT).assignment, ASSIGNMENT);
        assert_eq!(member.heartbeat(version.min(4)), None);

        let described = describe(&mut kafka, version.min(6), "g");
        assert_eq!((&*described.group_state, &*described.protocol_data), ("Stable", "range"));
        let shown = &described.members[0];
        assert_eq!((&*shown.client_id, &*shown.client_host), ("tester", "/127.0.0.1"));
        assert_eq!(shown.member_assignment, ASSIGNMENT);
        assert_eq!(list(&mut kafka, version.min(5), &[], &[]), ["g"]);
        assert_eq!(delete(&mut kafka, version.min(2), "g"), Some(NonEmptyGroup));

        assert_eq!(member.leave(version.min(5)), None);
        assert_eq!(member.leave(version.min(5)), Some(UnknownMemberId));
        assert_eq!(
            error(member.sync(version.min(5), &joined, b"").error_code),
            Some(UnknownMemberId)
        );
        let gone = describe(&mut kafka, version.min(6), "g");
        assert_eq!(&*gone.group_state, "Dead");
        assert_eq!(error(gone.error_code), (version >= 6).then_some(GroupIdNotFound));
    }
}

#[test]
fn metadata_and_leader_epoch_come_back_unchanged_even_after_a_crash() {
    let (mut server, mut kafka) = start();
    for version in 2..=9 {
        let request = commit_request("g", "t", version.into(), "组\n\0");
        assert_eq!(commit(&mut kafka, version, &request), None);
        let epoch = if version >= 6 { 7 } else { -1 };
        assert_eq!(fetch(&mut kafka, version, "g", "t"), (version.into(), epoch, "组\n\0".into()));
    }
    let (longest, too_long) = ("x".repeat(4096), "x".repeat(4097));
    assert_eq!(commit(&mut kafka, 9, &commit_request("g", "t", 1, &longest)), None);
    let request = commit_request("g", "t", 2, &too_long);
    assert_eq!(commit(&mut kafka, 9, &request), Some(OffsetMetadataTooLarge));
    let request = commit_request("g", "missing", 2, "");
    assert_eq!(commit(&mut kafka, 9, &request), Some(UnknownTopicOrPartition));

    server.restart();
    let mut kafka = Kafka::connect(&server.address);
    assert_eq!(fetch(&mut kafka, 9, "g", "t"), (1, 7, longest));
    assert_eq!(fetch(&mut kafka, 1, "g", "missing"), (-1, -1, String::new()));
}

#[test]
fn members_are_kept_through_overlapping_rebalances() {
    let (server, _) = start();
    let mut a = Member::alone(&server, "g");
    let [mut b, mut c] = [(); 2].map(|()| Member::new(&server, join_request("g", SUBSCRIPTION)));
    b.start_join(9);
    a.await_rebalance();
    assert_eq!(a.commit("t", 1), None);
    let (second, _) = (a.join(9), b.finish_join());
    assert_eq!(a.commit("t", 2), Some(RebalanceInProgress));
    assert_eq!(
        server.rest("GET", "/consumer-groups/g", Value::Null).1["state"],
        "COMPLETING_REBALANCE"
    );

    c.start_join(9);
    a.await_rebalance();
    assert_eq!(error(a.sync(5, &second, b"").error_code), Some(RebalanceInProgress));
    b.start_join(9);
    let third = a.join(9);
    assert_eq!((third.generation_id, third.members.len()), (3, 3));
    assert_eq!(c.finish_join().leader, third.member_id);
    b.finish_join();
    b.generation = -1;
    assert_eq!(b.commit("t", 3), Some(IllegalGeneration));
}

#[test]
fn a_waiting_join_is_answered_when_a_silent_member_expires() {
    let (server, _) = start();
    let mut silent = Member::new(&server, join_request("g", b"").with_session_timeout_ms(1000));
    silent.join(3);
    assert_eq!(Member::new(&server, join_request("g", b"")).join(3).members.len(), 1);
    assert_eq!(silent.heartbeat(4), Some(UnknownMemberId));
}

#[test]
fn a_stable_group_does_not_notice_a_crash_and_an_unstable_one_rebalances() {
    let (mut server, _) = start();
    let [mut stable, mut unsynced] =
        ["a", "b"].map(|id| Member::new(&server, join_request(id, b"")));
    let joined = stable.join(9);
    unsynced.join(9);
    stable.sync(5, &joined, b"its share");

    server.restart();
    [stable.kafka, unsynced.kafka] = [(); 2].map(|()| Kafka::connect(&server.address));
    assert_eq!(stable.heartbeat(4), None);
    assert_eq!(stable.commit("t", 1), None);
    assert_eq!(stable.sync(5, &joined, b"ignored").assignment, "its share");
    assert_eq!(unsynced.heartbeat(4), Some(RebalanceInProgress));
    assert_eq!(unsynced.join(9).generation_id, 2);
}

#[test]
fn a_static_member_is_replaced_fenced_and_removed_by_name() {
    let (mut server, _) = start();
    let request = join_request("g", SUBSCRIPTION).with_group_instance_id(Some(text("till-1")));
    let [mut old, mut new] = [(); 2].map(|()| Member::new(&server, request.clone()));
    let first = old.join(9);
    old.sync(5, &first, ASSIGNMENT);
    let second = new.join(9);
    assert!(second.skip_assignment && second.generation_id == first.generation_id);

    server.restart();
    [old.kafka, new.kafka] = [(); 2].map(|()| Kafka::connect(&server.address));
    assert_eq!(old.heartbeat(4), Some(FencedInstanceId));
    assert_eq!(new.sync(5, &second, b"").assignment, ASSIGNMENT);
    let leaver = MemberIdentity::default().with_group_instance_id(request.group_instance_id);
    let leave = LeaveGroupRequest::default().with_group_id(group("g")).with_members(vec![leaver]);
    assert_eq!(old.kafka.call(5, &leave).members[0].error_code, 0);
    assert_eq!(new.heartbeat(4), Some(UnknownMemberId));
}

#[test]
fn the_payloads_of_other_protocol_types_are_opaque() {
    let (server, mut kafka) = start();
    let request = join_request("g", b"\xff\x00?").with_protocol_type(text("connect"));
    let mut worker = Member::new(&server, request);
    let joined = worker.join(9);
    assert_eq!(joined.members[0].metadata, &b"\xff\x00?"[..]);
    assert_eq!(worker.sync(5, &joined, ASSIGNMENT).assignment, ASSIGNMENT);
    let (_, shown) = server.rest("GET", "/consumer-groups/g", Value::Null);
    assert_eq!((&shown["memberCount"], &shown["offsets"]), (&json!(1), &json!([])));
    assert_eq!(delete_offset(&mut kafka, "g", "u"), Some(NonEmptyGroup));
    let consumer = kafka.call(9, &join_request("g", SUBSCRIPTION));
    assert_eq!(error(consumer.error_code), Some(InconsistentGroupProtocol));
}

#[test]
fn native_and_kafka_members_take_turns_and_share_offsets() {
    let (server, mut kafka) = start();
    let (mut native, mut member) = (server.connect(), Member::alone(&server, "g"));
    assert_eq!(member.commit("t", 1), None);
    let (_, shown) = server.rest("GET", "/consumer-groups/g", Value::Null);
    assert_eq!((&shown["state"], &shown["lag"]), (&json!("STABLE"), &json!(2)));
    assert_eq!(shown["partitionAssignment"], json!({&*member.request.member_id: [0, 1]}));
    assert_eq!(commit(&mut kafka, 9, &commit_request("g", "t", 0, "")), Some(UnknownMemberId));

    let topics = vec!["t".into()];
    let join = v2::JoinGroup {
        group: "g".into(),
        member: "n".into(),
        session_timeout_ms: 600_000,
        topics,
    };
    assert!(native.call(&join).status.message.contains("Kafka's protocol"));
    assert_eq!(member.leave(5), None);
    let joined = native.call(&join);
    assert_eq!(joined.topics[0].partitions[0].at, 1);
    let (generation, topics) = (joined.generation, vec![positions("t", [(0, 2)])]);
    let request =
        v2::OffsetCommit { group: "g".into(), member: Some("n".into()), generation, topics };
    assert_eq!(outcomes(native.call(&request)), [Ok(2)]);

    assert_eq!(fetch(&mut kafka, 9, "g", "t"), (2, -1, String::new()));
    let refused = kafka.call(9, &join_request("g", SUBSCRIPTION));
    assert_eq!(error(refused.error_code), Some(InconsistentGroupProtocol));
    let shown = describe(&mut kafka, 6, "g").members.remove(0);
    assert_eq!((&*shown.member_metadata, &*shown.member_assignment), (SUBSCRIPTION, ASSIGNMENT));
}

#[test]
fn groups_are_filtered_and_deleted_with_their_offsets() {
    let (server, mut kafka) = start();
    let mut member = Member::alone(&server, "busy");
    assert_eq!([member.commit("t", 1), member.commit("u", 0)], [None; 2]);
    assert_eq!(commit(&mut kafka, 9, &commit_request("idle", "t", 1, "")), None);
    assert_eq!(list(&mut kafka, 5, &["EMPTY"], &["Classic"]), ["idle"]);
    assert!(list(&mut kafka, 5, &[], &["consumer"]).is_empty());

    assert_eq!(delete_offset(&mut kafka, "busy", "t"), Some(GroupSubscribedToTopic));
    assert_eq!(delete_offset(&mut kafka, "busy", "u"), None);
    assert_eq!(["t", "u"].map(|topic| fetch(&mut kafka, 9, "busy", topic).0), [1, -1]);
    assert_eq!(delete(&mut kafka, 2, "idle"), None);
    assert_eq!(delete(&mut kafka, 2, "idle"), Some(GroupIdNotFound));
    assert_eq!(delete_offset(&mut kafka, "idle", "t"), Some(GroupIdNotFound));
}

#[test]
fn odd_ids_work_and_bad_joins_are_refused() {
    let (mut server, mut kafka) = start();
    let ids = ["", "..", "line\n\x1b[2J", &"x".repeat(1024)];
    for id in ids {
        assert_eq!(commit(&mut kafka, 9, &commit_request(id, "t", 1, "")), None);
    }
    for (request, expected) in [
        (join_request("", b""), InvalidGroupId),
        (join_request(&"x".repeat(1025), b""), InvalidGroupId),
        (join_request("g", b"").with_session_timeout_ms(-1), InvalidSessionTimeout),
        (join_request("g", b"").with_member_id(text("made-up")), UnknownMemberId),
        (join_request("g", &vec![0; (1 << 20) + 1]), InvalidRequest),
    ] {
        assert_eq!(error(kafka.call(9, &request).error_code), Some(expected));
    }
    server.restart();
    assert_eq!(list(&mut Kafka::connect(&server.address), 5, &[], &[]), ids);
    let printed = server.cli(&["group", "list"]).output().unwrap().stdout;
    assert!(String::from_utf8(printed).unwrap().contains(r#""line\n\u{1b}[2J""#));
    assert_eq!(server.rest("DELETE", "/consumer-groups/line%0A%1B%5B2J", Value::Null).0, 204);
}

#[test]
fn what_a_request_repeats_is_answered_once() {
    let (_server, mut kafka) = start();
    for id in ["a", "b"] {
        assert_eq!(commit(&mut kafka, 9, &commit_request(id, "t", 1, &"x".repeat(4096))), None);
    }
    let wanted = |id| OffsetFetchRequestGroup::default().with_group_id(group(id));
    let topic = OffsetFetchRequestTopics::default().with_name(topic_name("t"));
    let topics = Some(vec![topic.with_partition_indexes(vec![0; 10]); 2]);
    let both = [wanted("a").with_topics(None), wanted("b").with_topics(topics)];
    let groups = both.iter().cycle().take(10_000).cloned().collect();
    let groups = kafka.call(9, &OffsetFetchRequest::default().with_groups(groups)).groups;
    let topics = groups.iter().flat_map(|group| &group.topics);
    let offsets = topics.flat_map(|topic| &topic.partitions).map(|it| it.committed_offset);
    assert_eq!(Vec::from_iter(offsets), [1, 1]);
    let request = DescribeGroupsRequest::default().with_groups(vec![group("a"); 10_000]);
    assert_eq!(kafka.call(5, &request).groups.len(), 1);
}

#[test]
fn pending_members_count_against_the_memory_for_groups() {
    let server = Server::smallest();
    let mut kafka = Kafka::connect(&server.address);
    let mut member = Member::alone(&server, "g");
    let answers = (0..10_000).map(|id| kafka.call(9, &join_request(&id.to_string(), b"")));
    let refusal = answers.map(|it| error(it.error_code)).find(|it| *it != Some(MemberIdRequired));
    assert_eq!(refusal, Some(Some(CoordinatorNotAvailable)));
    assert_eq!(member.join(9).generation_id, 2);
    server.assert_within_least_memory();
}

#[test]
fn a_waiting_join_does_not_hold_up_a_shutdown() {
    let (mut server, _) = start();
    let mut a = Member::alone(&server, "g");
    let mut b = Member::new(&server, join_request("g", SUBSCRIPTION));
    b.start_join(9);
    a.await_rebalance();
    assert!(server.stop().success());
    // Either makes a client look for the coordinator again.
    if let Ok(response) = b.kafka.try_receive::<JoinGroupRequest>() {
        assert_eq!(error(response.error_code), Some(NotCoordinator));
    }
}

#[test]
fn large_joins_that_wait_leave_memory_for_the_join_that_they_wait_for() {
    let server = Server::smallest();
    let mut first = Member::alone(&server, "g");
    first.request = join_request("g", &[0; 32 << 10]).with_member_id(first.request.member_id);
    let mut others = [(); 20].map(|()| Member::new(&server, join_request("g", &[0; 32 << 10])));
    others.iter_mut().for_each(|member| member.start_join(9));
    assert_eq!(first.join(9).members.len(), 21);
}
