//! Consumer groups on a real broker: version 2 of the native protocol, REST and the command line.

mod common;

use std::time::{Duration, Instant};

use common::client::{Client, outcomes, positions};
use common::{Server, two_cores};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use streamflow::wire::{ErrorCode, v2};

const LONG_SESSION_MS: i32 = 600_000;
const AWKWARD_IDS: [&str; 6] =
    ["%2F 100%", "a/b/reset", "back\\slash \"quoted\"", "q?x=1#y+z", "x/../y", "組 ü"];

/// A broker with topic `t`, whose three partitions have 4, 2 and no records, a second apart.
fn start() -> (Server, Client) {
    let server = Server::start(&["--cores", two_cores()]);
    server.create_topic("t", 3);
    let records = [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 2)]
        .map(|(partition, second)| json!({"partition": partition, "timestamp": second * 1000, "value": "v"}));
    assert_eq!(server.rest("POST", "/topics/t/records", json!(records)).0, 200);
    let client = server.connect();
    (server, client)
}

fn join_request(member: &str, topics: &[&str], session_timeout_ms: i32) -> v2::JoinGroup {
    let topics = topics.iter().map(|&name| name.into()).collect();
    v2::JoinGroup { group: "g".into(), member: member.into(), session_timeout_ms, topics }
}

/// Joins group `g` for topic `t`. Returns the generation, and each partition with its offset.
fn join(client: &mut Client, member: &str) -> (i32, Vec<(i32, i64)>) {
    let joined = client.call(&join_request(member, &["t"], LONG_SESSION_MS));
    assert!(joined.status.is_ok(), "{:?}", joined.status);
    let held = joined.topics.iter().flat_map(|topic| &topic.partitions);
    (joined.generation, held.map(|position| (position.partition, position.at)).collect())
}

fn heartbeat(client: &mut Client, member: &str) -> ErrorCode {
    client.call(&v2::Heartbeat { group: "g".into(), member: member.into() }).code
}

fn leave(client: &mut Client, member: &str) {
    assert!(client.call(&v2::LeaveGroup { group: "g".into(), member: member.into() }).is_ok());
}

fn outsider(group: &str, topic: &str, offsets: &[(i32, i64)]) -> v2::OffsetCommit {
    let topics = vec![positions(topic, offsets.iter().copied())];
    v2::OffsetCommit { group: group.into(), member: None, generation: 0, topics }
}

fn insider(member: &str, generation: i32, offsets: &[(i32, i64)]) -> v2::OffsetCommit {
    v2::OffsetCommit { member: Some(member.into()), generation, ..outsider("g", "t", offsets) }
}

fn commit(client: &mut Client, group: &str, topic: &str, offsets: &[(i32, i64)]) {
    assert!(outcomes(client.call(&outsider(group, topic, offsets))).iter().all(Result::is_ok));
}

/// Group `g`'s offsets in the three partitions of `t`.
fn committed(client: &mut Client) -> Vec<i64> {
    let topics = vec![positions("t", [(0, 0), (1, 0), (2, 0)])];
    let reply = client.call(&v2::OffsetFetch { group: "g".into(), topics });
    assert!(reply.partitions.iter().all(|partition| partition.status.is_ok()));
    reply.partitions.iter().map(|partition| partition.offset).collect()
}

fn path(group: &str) -> String {
    format!("/consumer-groups/{}", utf8_percent_encode(group, NON_ALPHANUMERIC))
}

fn get(server: &Server, path: &str) -> Value {
    let (status, body) = server.rest("GET", path, Value::Null);
    assert_eq!(status, 200, "{body}");
    body
}

fn metrics(server: &Server) -> Vec<String> {
    let (status, text) = server.request("GET", "/actuator/prometheus", "");
    assert_eq!(status, 200);
    text.lines()
        .filter_map(|line| line.strip_prefix("streamflow_consumer_"))
        .map(Into::into)
        .collect()
}

/// Runs `streamflow group`. Returns its exit code, and its words with single spaces between them.
fn cli(server: &Server, arguments: &[&str]) -> (i32, String) {
    let output = server.cli(&["group"]).args(arguments).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), Vec::from_iter(text.split_whitespace()).join(" "))
}

#[test]
fn only_a_partitions_holder_can_commit_it() {
    let (_server, mut client) = start();
    let (first, _) = join(&mut client, "a");
    join(&mut client, "b");
    // While the group changes, the old holder can still save its place.
    let all = [(0, 1), (1, 1), (2, 1)];
    assert_eq!(outcomes(client.call(&insider("a", first, &all))), [Ok(1); 3]);

    let (second, kept) = join(&mut client, "a");
    let (_, taken) = join(&mut client, "b");
    let (kept, (moved, resumed_at)) = (kept[0].0, taken[0]);
    assert_eq!(resumed_at, 1);
    assert_eq!(outcomes(client.call(&insider("b", second, &[(moved, 2)]))), [Ok(2)]);

    let (late, fenced) = ([(kept, 3), (moved, 0)], Err(ErrorCode::REJOIN_GROUP));
    assert_eq!(outcomes(client.call(&insider("a", first, &late))), [fenced, fenced]);
    assert_eq!(outcomes(client.call(&outsider("g", "t", &late))), [fenced, fenced]);
    assert_eq!(outcomes(client.call(&insider("a", second, &late))), [Ok(3), fenced]);
    leave(&mut client, "a");
    assert_eq!(client.call(&insider("a", second, &late)).status.code, ErrorCode::UNKNOWN_MEMBER);
    let offsets = committed(&mut client);
    assert_eq!((offsets[kept as usize], offsets[moved as usize]), (3, 2));
}

#[test]
fn a_silent_member_expires() {
    let (_server, mut client) = start();
    let joined_at = Instant::now();
    let generation = client.call(&join_request("silent", &["t"], 500)).generation;
    while join(&mut client, "b").1.len() < 3 {
        assert!(joined_at.elapsed() < Duration::from_secs(30), "it never expired");
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(joined_at.elapsed() >= Duration::from_millis(450), "it expired early");
    assert_eq!(heartbeat(&mut client, "silent"), ErrorCode::UNKNOWN_MEMBER);
    let late = client.call(&insider("silent", generation, &[(0, 1)]));
    assert_eq!(late.status.code, ErrorCode::UNKNOWN_MEMBER);
}

#[test]
fn added_partitions_and_late_topics_reach_the_members() {
    let (server, mut client) = start();
    let rejoin = |client: &mut Client| {
        let joined = client.call(&join_request("a", &["t", "late"], LONG_SESSION_MS));
        assert_eq!(heartbeat(client, "a"), ErrorCode::NONE);
        joined.topics.iter().map(|topic| topic.partitions.len()).sum::<usize>()
    };
    assert_eq!(rejoin(&mut client), 3);
    for (method, path, body, count) in [
        ("PATCH", "/topics/t", json!({"partitions": 5}), 5),
        ("POST", "/topics", json!({"name": "late", "partitions": 2, "replicationFactor": 1}), 7),
        ("DELETE", "/topics/t", Value::Null, 2),
    ] {
        assert!(server.rest(method, path, body).0 < 300);
        assert_eq!(heartbeat(&mut client, "a"), ErrorCode::REJOIN_GROUP, "{method}");
        assert_eq!(rejoin(&mut client), count);
    }
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let (server, mut client) = start();
    let good = join_request("a", &["t"], LONG_SESSION_MS);
    let mut requests = vec![
        (join_request("a", &["t"], 499), "session timeout"),
        (join_request("a", &["t"], 1_800_001), "session timeout"),
        (join_request("a", &[], 500), "1,024 topics"),
        (join_request("a", &["t"; 1025], 500), "1,024 topics"),
        (join_request("a", &["a b"], 500), "not a topic name"),
    ];
    for id in ["", ".", "..", "a\nb", &"x".repeat(256)] {
        requests.push((v2::JoinGroup { group: id.into(), ..good.clone() }, "group id"));
        requests.push((v2::JoinGroup { member: id.into(), ..good.clone() }, "member id"));
    }
    for (request, cause) in requests {
        let status = client.call(&request).status;
        assert!(
            status.code == ErrorCode::INVALID_MESSAGE && status.message.contains(cause),
            "{status:?}"
        );
    }
    assert_eq!(get(&server, "/consumer-groups"), json!([]));

    assert_eq!(
        outcomes(client.call(&outsider(&"x".repeat(255), "t", &[(0, -5), (3, 1), (1, 1)]))),
        [Err(ErrorCode::INVALID_MESSAGE), Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION), Ok(1)]
    );
}

#[test]
fn a_group_has_a_limit_on_members() {
    let (_server, mut client) = start();
    (0..1024).for_each(|member| drop(join(&mut client, &member.to_string())));
    let refused = client.call(&join_request("one more", &["t"], LONG_SESSION_MS));
    assert!(refused.status.message.contains("1,024 members"), "{:?}", refused.status);
    join(&mut client, "7");
}

#[test]
fn groups_have_a_limit_on_memory() {
    let server = Server::smallest();
    server.create_topic("t", 10_000);
    let mut client = server.connect();
    let offsets: Vec<_> = (0..10_000).map(|partition| (partition, 0)).collect();
    let is_refused = |client: &mut Client, group: &str| {
        outcomes(client.call(&outsider(group, "t", &offsets)))
            .contains(&Err(ErrorCode::STORAGE_FULL))
    };
    assert!((0..100).any(|group| is_refused(&mut client, &group.to_string())));
    let reset = json!({"to": "latest", "topic": "t"});
    assert_eq!(server.rest("POST", "/consumer-groups/new/reset", reset).0, 507);

    commit(&mut client, "0", "t", &[(0, 1)]);
    assert_eq!(server.rest("DELETE", &path("0"), Value::Null).0, 204);
    assert!(!is_refused(&mut client, "new"));
}

#[test]
fn consumers_go_on_while_the_disk_is_nearly_full() {
    let (mut server, _) = start();
    server.flags.extend(["--disk-reserve".into(), "1000PB".into()]);
    server.restart();
    let mut client = server.connect();
    let (generation, _) = join(&mut client, "a");
    assert_eq!(outcomes(client.call(&insider("a", generation, &[(0, 4)]))), [Ok(4)]);
}

#[test]
fn rest_shows_members_offsets_and_lag() {
    let (server, mut client) = start();
    commit(&mut client, "g", "t", &[(0, 1)]);
    let (generation, _) = join(&mut client, "a");
    let row = |partition, committed: Option<i64>, end, lag| {
        json!({"topic": "t", "partition": partition, "committedOffset": committed,
               "startOffset": 0, "endOffset": end, "lag": lag, "member": "a"})
    };
    let expected = json!({
        "groupId": "g", "state": "STABLE", "memberCount": 1, "members": ["a"],
        "partitionAssignment": {"a": [0, 1, 2]}, "generationId": generation, "lag": 5,
        "offsets": [row(0, Some(1), 4, 3), row(1, None, 2, 2), row(2, None, 0, 0)],
    });
    assert_eq!(get(&server, &path("g")), expected);

    join(&mut client, "b");
    let changing = get(&server, &path("g"));
    assert_eq!(changing["state"], "PREPARING_REBALANCE");
    assert_eq!(changing["partitionAssignment"], json!({"a": [0, 1, 2], "b": []}));
    assert_eq!(server.rest("DELETE", &path("g"), Value::Null).0, 409);
    assert_eq!(server.rest("POST", "/consumer-groups/g/reset", json!({"to": "latest"})).0, 409);

    ["a", "b"].into_iter().for_each(|member| leave(&mut client, member));
    let empty = get(&server, &path("g"));
    assert_eq!((&empty["state"], &empty["lag"]), (&json!("EMPTY"), &json!(3)));
}

#[test]
fn a_reset_moves_the_chosen_offsets_durably() {
    let (mut server, mut client) = start();
    for (body, expected) in [
        (json!({"to": {"offset": 2}, "topic": "t", "partitions": [1, 0, 1]}), [2, 2, -1]),
        (json!({"to": "earliest"}), [0, 0, -1]),
        (json!({"to": "latest", "topic": "t"}), [4, 2, 0]),
        (json!({"to": {"timestamp": 2500}}), [2, 2, 0]),
    ] {
        let moved = expected.into_iter().zip(0..).filter(|(offset, _)| *offset >= 0).map(
            |(offset, partition)| json!({"topic": "t", "partition": partition, "committedOffset": offset}),
        );
        assert_eq!(server.rest("POST", "/consumer-groups/g/reset", body), (200, moved.collect()));
        assert_eq!(committed(&mut client), expected);
    }
    for (body, status, cause) in [
        (json!({"to": {"offset": 3}}), 400, "partition 1 of \"t\": offset 3 is out of range"),
        (json!({"to": {"offset": -1}}), 400, "out of range"),
        (json!({"to": "first"}), 400, "earliest"),
        (json!({"topic": "t"}), 400, "`to`"),
        (json!({"to": "earliest", "partition": 0}), 400, "`partition`"),
        (json!({"to": "earliest", "partitions": [0]}), 400, "needs a topic"),
        (json!({"to": "earliest", "topic": "t", "partitions": []}), 400, "empty"),
        (json!({"to": "earliest", "topic": "t", "partitions": [0, 3]}), 404, "no partition 3"),
        (json!({"to": "earliest", "topic": "none"}), 404, "does not exist"),
    ] {
        let reply = server.rest("POST", "/consumer-groups/g/reset", body);
        assert!(
            reply.0 == status && reply.1["message"].as_str().unwrap().contains(cause),
            "{reply:?}"
        );
    }
    assert_eq!(server.rest("POST", "/consumer-groups/none/reset", json!({"to": "latest"})).0, 404);
    server.restart();
    assert_eq!(committed(&mut server.connect()), [2, 2, 0]);
}

#[test]
fn any_text_is_an_id_in_paths_commands_and_metrics() {
    let (mut server, mut client) = start();
    AWKWARD_IDS.iter().for_each(|id| commit(&mut client, id, "t", &[(0, 1)]));
    assert_eq!(get(&server, "/consumer-groups"), json!(AWKWARD_IDS));
    assert_eq!(cli(&server, &["list"]), (0, AWKWARD_IDS.join(" ")));
    let escaped = r#"group_lag{group="back\\slash \"quoted\"",topic="t"} 3.0"#;
    assert!(metrics(&server).iter().any(|line| line == escaped));

    for id in AWKWARD_IDS {
        assert_eq!(cli(&server, &["reset", id, "--to", "end"]).0, 0);
        let group = get(&server, &path(id));
        assert_eq!((&group["groupId"], &group["lag"]), (&json!(id), &json!(0)));
        assert_eq!(cli(&server, &["delete", id]), (0, format!("Deleted group {id}.")));
        assert_eq!(server.rest("GET", &path(id), Value::Null).0, 404);
        assert_eq!(server.rest("DELETE", &path(id), Value::Null).0, 404);
    }
    assert_eq!(server.rest("GET", &path("a\nb"), Value::Null).0, 400);
    server.restart();
    assert_eq!(cli(&server, &["list", "--json"]), (0, "[]".into()));
}

#[test]
fn metrics_have_the_lag_of_each_group_and_topic() {
    let (server, mut client) = start();
    server.create_topic("u", 1);
    commit(&mut client, "g", "t", &[(0, 1), (1, 1)]);
    commit(&mut client, "g", "u", &[(0, 9)]);
    let (t, u) = (r#"group_lag{group="g",topic="t"} 4.0"#, r#"group_lag{group="g",topic="u"} 0.0"#);
    assert_eq!(metrics(&server), ["groups_total 1.0", t, u]);
    assert_eq!(server.rest("DELETE", "/topics/u", Value::Null).0, 204);
    assert_eq!(metrics(&server), ["groups_total 1.0", t]);
}

#[test]
fn ten_thousand_groups_are_listed_and_scraped() {
    let (server, _) = start();
    let mut clients: Vec<_> = (0..100).map(|_| server.connect()).collect();
    for round in 0..100 {
        for (index, client) in clients.iter_mut().enumerate() {
            client.send(&outsider(&format!("{round}-{index}"), "t", &[(0, 1)]));
        }
        for client in &mut clients {
            assert_eq!(outcomes(client.receive::<v2::OffsetCommit>()), [Ok(1)]);
        }
    }
    assert_eq!(get(&server, "/consumer-groups").as_array().unwrap().len(), 10_000);
    let lines = metrics(&server);
    assert_eq!(lines[0], "groups_total 10000.0");
    assert_eq!(lines.iter().filter(|line| line.ends_with("} 3.0")).count(), 10_000);
}

#[test]
fn the_command_describes_and_resets() {
    let (server, mut client) = start();
    let heading = "TOPIC PARTITION COMMITTED";
    for (flags, rows) in [
        ("--to 1 --topic t --partition 0,1", "t 0 1 t 1 1"),
        ("--to latest", "t 0 4 t 1 2"),
        ("--to Earliest -t t -p 1", "t 1 0"),
        ("--to 1970-01-01T01:00:03+01:00 -t t -p 0", "t 0 2"),
    ] {
        let arguments: Vec<_> = ["reset", "g"].into_iter().chain(flags.split(' ')).collect();
        assert_eq!(cli(&server, &arguments), (0, format!("{heading} {rows}")));
    }
    let (generation, _) = join(&mut client, "a");
    let expected = format!(
        "Group: g State: STABLE Generation: {generation} Lag: 4 Member: a \
         {heading} END LAG MEMBER t 0 2 4 2 a t 1 0 2 2 a t 2 - 0 0 a"
    );
    assert_eq!(cli(&server, &["describe", "g"]), (0, expected));
    let printed: Value =
        serde_json::from_str(&cli(&server, &["describe", "g", "--json"]).1).unwrap();
    assert_eq!(printed, get(&server, &path("g")));

    for (arguments, code, cause) in [
        ("reset g --to start", 1, "stop them first"),
        ("delete g", 1, "stop them first"),
        ("describe none", 1, "does not exist"),
        ("reset g", 2, "--to"),
        ("reset g --to yesterday", 2, "expected start"),
        ("reset g --to start -p 0", 2, "--topic"),
    ] {
        let outcome = cli(&server, &Vec::from_iter(arguments.split(' ')));
        assert!(outcome.0 == code && outcome.1.contains(cause), "{arguments}: {outcome:?}");
    }
}
