//! The `topic`, `produce` and `consume` commands against a real broker.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use common::{Server, scratch};
use serde_json::{Value, json};
use streamflow::client::{NewRecord, Producer};

struct Outcome {
    code: i32,
    stdout: Vec<u8>,
    stderr: String,
}

fn spawn(mut command: Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Outcome {
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    Outcome { code: output.status.code().unwrap(), stdout: output.stdout, stderr }
}

fn command(server: &Server, words: &str) -> Command {
    server.cli(&Vec::from_iter(words.split(' ')))
}

fn run(server: &Server, words: &str, input: impl AsRef<[u8]>) -> Outcome {
    let mut child = spawn(command(server, words));
    // A command that fails stops reading.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    finish(child)
}

impl Outcome {
    #[track_caller]
    fn succeeded(self) -> Self {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    #[track_caller]
    fn failed(self, code: i32, causes: &[&str]) {
        assert_eq!(self.code, code, "{}", self.stderr);
        assert!(causes.iter().all(|cause| self.stderr.contains(cause)), "{}", self.stderr);
    }
}

#[track_caller]
fn output(server: &Server, words: &str) -> String {
    String::from_utf8(run(server, words, "").succeeded().stdout).unwrap()
}

#[test]
fn a_topic_is_created_listed_described_and_deleted() {
    let server = Server::start(&[]);
    output(&server, "topic create a.b-c --partitions 2 --config max.message.bytes=5000");
    run(&server, "topic create a.b-c", "").failed(1, &["exists"]);
    run(&server, "topic create x --config no.such=1", "").failed(1, &["no.such"]);
    run(&server, "produce a.b-c", "one\ntwo\n").succeeded();

    let mut list = command(&server, "topic list");
    list.env("ALL_PROXY", format!("http://{}", server.address)).env_remove("NO_PROXY");
    list.env_remove("no_proxy");
    assert_eq!(finish(spawn(list)).succeeded().stdout, b"a.b-c\n");
    let described = output(&server, "topic describe a.b-c");
    for line in ["Partitions:         2", "Records:            2", "max.message.bytes=5000"] {
        assert!(described.contains(line), "{described}");
    }
    let described: Value = output(&server, "topic describe a.b-c --json").parse().unwrap();
    assert_eq!(described["partitionCount"], 2);

    run(&server, "topic delete a.b-c?x", "").failed(1, &[]);
    output(&server, "topic delete a.b-c");
    assert_eq!(output(&server, "topic list --json"), "[]\n");
    run(&server, "topic describe a.b-c", "").failed(1, &["a.b-c"]);
    run(&server, "consume a.b-c", "").failed(1, &["a.b-c"]);
}

#[test]
fn a_keyed_file_survives_a_kill_in_order_within_each_key() {
    let mut server = Server::start(&[]);
    let mut lines = Vec::from_iter((0..200_000).map(|n| format!("key {}\tline {n}", n % 97)));
    let directory = scratch();
    std::fs::write(directory.path().join("in.txt"), lines.join("\n")).unwrap();
    let mut produce = command(&server, r"produce t in.txt --key-separator \t");
    produce.current_dir(&directory);
    assert_eq!(finish(spawn(produce)).succeeded().stderr, "Stored 200000 records in t.\n");

    server.restart();
    let consumed = output(&server, r"consume t --key-separator \t");
    let mut consumed = Vec::from_iter(consumed.lines());
    consumed.sort_by_key(|line| line.split('\t').next());
    lines.sort_by(|a, b| a.split('\t').next().cmp(&b.split('\t').next()));
    assert!(consumed == lines);
}

#[test]
fn lines_are_bytes_however_the_file_was_saved() {
    let server = Server::start(&[]);
    let saved = run(&server, "produce t -p 0", b"\xef\xbb\xbfone\r\n\r\ncaf\xe9").succeeded();
    assert!(saved.stderr.contains("3 records in t, including 1 blank line"), "{}", saved.stderr);
    assert_eq!(run(&server, "consume t", "").succeeded().stdout, b"one\n\ncaf\xe9\n");

    run(&server, "produce u -p 0 --skip-blank", "\na\n\r\n \n").succeeded();
    assert_eq!(output(&server, "consume u"), "a\n \n");
    run(&server, "produce u", b"\xff\xfea\0\n\0").failed(1, &["line 1", "UTF-16"]);
    run(&server, "produce u", "a\rb\r").failed(1, &["line 1", "CR but no LF"]);

    run(&server, "produce empty", "").succeeded();
    assert_eq!(output(&server, "consume empty"), "");
}

#[test]
fn json_tells_keys_and_bytes_apart() {
    let server = Server::start(&[]);
    let split = run(&server, "produce t -p 1 -s =", b"a=b=c\nplain\n=\xff\n").succeeded();
    assert!(split.stderr.contains("no key, first at line 2"), "{}", split.stderr);
    run(&server, "produce t -p 1 --key k", "x=y\n").succeeded();

    let printed = output(&server, "consume t --json");
    let records = printed.lines().map(|line| {
        let record: Value = line.parse().unwrap();
        assert!(record["timestamp"].is_i64());
        json!([record["partition"], record["key"], record["value"], record["valueBase64"]])
    });
    let expected = json!([
        [1, "a", "b=c", null],
        [1, null, "plain", null],
        [1, "", null, "/w=="],
        [1, "k", "x=y", null]
    ]);
    assert_eq!(Value::from_iter(records), expected);
}

#[test]
fn a_failure_names_its_line_and_what_was_stored() {
    let server = Server::start(&[]);
    output(&server, "topic create t -p 1 --config max.message.bytes=2000");
    let stored = "Stored 2 records in t: everything before line 3.";
    for (bytes, cause) in [(3000, "max.message.bytes is 2000"), (11 << 20, "longer than")] {
        let input = format!("a\nb\n{}\nc\n", "x".repeat(bytes));
        run(&server, "produce t", input).failed(1, &["line 3:", cause, stored]);
    }
    assert_eq!(output(&server, "consume t"), "a\nb\na\nb\n");
    run(&server, "produce t -p 1", "a\n").failed(1, &["line 1:", "no partition 1", "Stored 0"]);
    run(&server, "produce t no-such-file", "").failed(1, &["no-such-file"]);
}

#[tokio::test]
async fn consume_starts_and_stops_where_it_is_told() {
    let server = Server::start(&[]);
    let producer = Producer::connect(&server.address).await.unwrap();
    for (seconds, value) in (1_700_000_000..).zip(["0", "1", "2", "3", "4"]) {
        let record = NewRecord::new(value).partition(1).timestamp_ms(seconds * 1000);
        producer.send("t", record).await.unwrap();
    }
    producer.close().await.unwrap();

    for (options, expected) in [
        ("--from start --limit 2", "0\n1\n"),
        ("--from 3", "3\n4\n"),
        ("--from 2023-11-14T23:13:21.5+01:00", "2\n3\n4\n"),
        ("--from end", ""),
        ("--partition 0", ""),
        ("--partition 1 --from 4 --follow --limit 1", "4\n"),
    ] {
        assert_eq!(output(&server, &format!("consume t {options}")), expected, "{options}");
    }
    run(&server, "consume t --from 6", "").failed(1, &["past the end"]);
    run(&server, "consume t --partition 3", "").failed(1, &["no partition 3"]);
    run(&server, "consume t --from yesterday", "").failed(2, &["start, end"]);
}

#[test]
fn typed_lines_reach_a_follower_one_by_one_through_a_restart() {
    let mut server = Server::start(&[]);
    server.create_topic("t", 1);
    let mut follower = spawn(command(&server, "consume t --follow --limit 3"));
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut producer = spawn(command(&server, "produce t"));
    let mut keyboard = producer.stdin.take().unwrap();
    for line in ["a", "b"] {
        writeln!(keyboard, "{line}").unwrap();
        assert_eq!(followed.next().unwrap().unwrap(), line);
        server.restart();
    }
    drop(keyboard);
    finish(producer).succeeded();

    assert_eq!(server.rest("PATCH", "/topics/t", json!({"partitions": 2})).0, 200);
    run(&server, "produce t --partition 1", "added\n").succeeded();
    assert_eq!(followed.next().unwrap().unwrap(), "added");
    finish(follower).succeeded();
}

#[test]
fn a_broker_that_stays_away_is_a_failure() {
    let mut server = Server::start(&[]);
    server.create_topic("t", 1);
    let mut producer = spawn(command(&server, "produce t --timeout 2s"));
    let mut keyboard = producer.stdin.take().unwrap();
    writeln!(keyboard, "a").unwrap();
    assert_eq!(output(&server, "consume t --follow --limit 1"), "a\n");
    assert!(server.stop().success());
    run(&server, "consume t", "").failed(1, &["--broker", &server.address]);
    run(&server, "topic list", "").failed(1, &["--http", &server.http_address]);

    // The input stays open: the failure must not wait for it.
    writeln!(keyboard, "b").unwrap();
    finish(producer).failed(1, &["line 2: timed out", "Stored 1 record in t"]);
}

#[test]
fn lines_stored_behind_a_refused_one_are_counted() {
    let server = Server::start(&[]);
    server.create_topic("t", 2);
    let mut producer = spawn(command(&server, "produce t -s :"));
    let mut keyboard = producer.stdin.take().unwrap();
    writeln!(keyboard, "a:first").unwrap();
    output(&server, "consume t --follow --limit 1");
    let lowered = json!({"config": {"max.message.bytes": "2000"}});
    assert_eq!(server.rest("PATCH", "/topics/t", lowered).0, 200);

    // One write, so that both lines are read together. Their keys have different partitions.
    keyboard.write_all(format!("a:{}\nd:last\n", "x".repeat(3000)).as_bytes()).unwrap();
    let stored = "Stored 2 records in t: everything before line 2, and 1 after it.";
    finish(producer).failed(1, &["line 2:", "max.message.bytes is 2000", stored]);
}

#[test]
fn a_closed_pipe_ends_consume_quietly() {
    let server = Server::start(&[]);
    run(&server, "produce t", "some line\n".repeat(50_000)).succeeded();
    let mut consumer = spawn(command(&server, "consume t --follow"));
    drop(consumer.stdout.take());
    assert_eq!(finish(consumer).succeeded().stderr, "");
}
