//! The REST API of a real broker process.

mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use common::Server;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

const RECORDS: &str = "/topics/t/records";
const JSON: &str = "Content-Type: application/json\r\n";

fn get(server: &Server, path: &str) -> Value {
    let (status, reply) = server.rest("GET", path, Value::Null);
    assert_eq!(status, 200, "{path}: {reply}");
    reply
}

fn post(server: &Server, records: Value) -> Value {
    let (status, reply) = server.rest("POST", RECORDS, records);
    assert_eq!(status, 200, "{reply}");
    reply
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

fn limit_batches(server: &Server, size_bytes: Value) -> Value {
    let change = json!({"config": {"max.message.bytes": size_bytes}});
    let (status, details) = server.rest("PATCH", "/topics/t", change);
    assert_eq!(status, 200, "{details}");
    details["config"]["max.message.bytes"].clone()
}

#[track_caller]
fn assert_error((status, text): (u16, String), expected_status: u16, cause: &str) {
    let error: Value = serde_json::from_str(&text).expect(&text);
    assert_eq!((status, &error["status"]), (expected_status, &json!(expected_status)), "{text}");
    assert!(error["error"].is_string() && text.len() < 2000, "{text}");
    assert!(error["message"].as_str().unwrap().contains(cause), "{cause:?} is not in {text}");
}

/// A connection on which a test spells out the HTTP.
struct Raw(BufReader<TcpStream>);

impl Raw {
    fn open(server: &Server, text: &str) -> Self {
        let stream = TcpStream::connect(&server.http_address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut raw = Self(BufReader::new(stream));
        raw.send(text);
        raw
    }

    fn post(server: &Server, headers: &str, body: &str) -> Self {
        Self::open(server, &format!("POST /api{RECORDS} HTTP/1.1\r\n{headers}\r\n{body}"))
    }

    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// The next reply's status and length.
    fn head(&mut self) -> (u16, usize) {
        let lines = self.0.by_ref().lines().map(Result::unwrap);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = lines.iter().find_map(|line| line.strip_prefix("content-length: "));
        (lines[0][9..12].parse().unwrap(), length.map_or(0, |text| text.parse().unwrap()))
    }

    fn reply(&mut self) -> (u16, String) {
        let (status, length) = self.head();
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).unwrap();
        (status, String::from_utf8(body).unwrap())
    }

    /// How many more bytes arrive before the broker closes the connection.
    fn rest_bytes(&mut self) -> usize {
        self.0.read_to_end(&mut Vec::new()).unwrap()
    }
}

#[test]
fn a_topic_is_created_changed_and_deleted_for_good() {
    let mut server = Server::start(&[]);
    let config = json!({"max.message.bytes": 5000});
    let topic = json!({"name": "t", "partitions": 1, "replicationFactor": 1, "config": config});
    let created =
        json!({"name": "t", "partitionCount": 1, "replicationFactor": 1, "partitions": []});
    assert_eq!(server.rest("POST", "/topics", topic.clone()), (201, created));
    assert_error(server.request("POST", "/topics", topic.to_string()), 409, "already exists");
    server.create_topic("a", 2);
    post(&server, json!([{"value": "one"}, {"value": "two"}]));
    assert_eq!(server.rest("PATCH", "/topics/t", json!({"partitions": 2})).1["partitionCount"], 2);

    server.restart();
    assert_eq!(get(&server, "/topics"), json!(["a", "t"]));
    let details = get(&server, "/topics/t");
    // The batch's header, and two records of 7 bytes around their values.
    let size_bytes = 61 + 2 * (7 + 3);
    let partition = |id: u32, size_bytes: u32, end: u32| {
        json!({"partitionId": id, "leader": 0, "replicas": [0], "isr": [0],
               "logSize": size_bytes, "startOffset": 0, "endOffset": end})
    };
    assert_eq!(details["partitions"], json!([partition(0, size_bytes, 2), partition(1, 0, 0)]));
    assert_eq!(
        (&details["totalMessages"], &details["totalBytes"]),
        (&json!(2), &json!(size_bytes))
    );
    assert_eq!(details["config"]["max.message.bytes"], "5000");
    assert_eq!(limit_batches(&server, json!("7000")), "7000");
    assert_eq!(limit_batches(&server, Value::Null), "10485760");

    assert_eq!(server.request("DELETE", "/topics/t", ""), (204, String::new()));
    server.restart();
    assert_error(server.request("DELETE", "/topics/t", ""), 404, "does not exist");
    server.create_topic("t", 1);
    assert_eq!(get(&server, RECORDS), json!([]));
}

#[test]
fn a_topic_of_many_partitions_is_described_whole() {
    let server = Server::start(&[]);
    server.create_topic("t", 100_000);
    post(&server, json!([{"partition": 256, "value": "v"}, {"partition": 99_999, "value": "v"}]));
    let details = get(&server, "/topics/t");
    assert_eq!(column(&details["partitions"], "partitionId"), Value::from_iter(0..100_000));
    let ends = (0..100_000).map(|id| i32::from(id == 256 || id == 99_999));
    assert_eq!(column(&details["partitions"], "endOffset"), Value::from_iter(ends));
    assert_eq!(details["totalMessages"], 2);
}

#[test]
fn monitoring_gives_true_figures() {
    let server = Server::start(&[]);
    server.create_topic("other", 4);
    post(&server, json!([{"value": "one"}, {"value": "two"}]));

    let mut info = get(&server, "/broker/info");
    assert!(info["uptimeMs"].take().is_u64());
    let port: u16 = server.address.rsplit(':').next().unwrap().parse().unwrap();
    let expected = json!({
        "brokerId": 0, "host": "127.0.0.1", "port": port, "version": env!("CARGO_PKG_VERSION"),
        "uptimeMs": null, "topicCount": 2, "partitionCount": 7, "leaderCount": 7,
        "replicaCount": 7, "isController": true,
    });
    assert_eq!(info, expected);
    assert_eq!(get(&server, "/broker/health"), json!({"status": "UP", "broker": "CONNECTED"}));
    assert_eq!(get(&server, "/actuator/health"), json!({"status": "UP"}));
    assert_eq!(get(&server, "/actuator/info")["app"]["version"], env!("CARGO_PKG_VERSION"));

    let (_, metrics) = server.request("GET", "/actuator/prometheus", "");
    for (subject, kind, value) in [
        ("topics", "gauge", 2),
        ("partitions", "gauge", 7),
        ("messages", "counter", 2),
        ("bytes", "counter", 81),
        ("consumer_groups", "gauge", 0),
    ] {
        let name = format!("streamflow_{subject}_total");
        assert!(
            metrics.contains(&format!("# TYPE {name} {kind}\n{name} {value}.0\n")),
            "{metrics}"
        );
    }
}

#[test]
fn every_record_is_where_its_receipt_says_after_a_crash() {
    let mut server = Server::start(&[]);
    server.create_topic("t", 5);
    limit_batches(&server, json!(300));
    let record = |n| json!({"key": format!("k{}", n % 17), "value": format!("{n}")});
    let receipts = post(&server, (0..500).map(record).collect());

    server.restart();
    let read = |partition| get(&server, &format!("{RECORDS}?partition={partition}&limit=500"));
    let partitions: Vec<_> = (0..5).map(read).collect();
    assert_eq!(receipts.as_array().unwrap().len(), 500);
    for (n, receipt) in receipts.as_array().unwrap().iter().enumerate() {
        let key = format!("k{}", n % 17);
        let partition = streamflow::record::partition_for_key(key.as_bytes(), 5);
        assert_eq!(receipt["partition"], partition);
        let stored = &partitions[partition as usize][receipt["offset"].as_u64().unwrap() as usize];
        assert_eq!((&stored["key"], &stored["value"]), (&json!(key), &json!(n.to_string())));
    }
}

#[test]
fn what_is_read_can_be_written_again() {
    let server = Server::start(&[]);
    let mut record = json!({
        "partition": 2, "offset": 0, "timestamp": 5, "keyBase64": "/w==", "value": "é\n\"",
        "headers": [{"key": "h", "value": null}, {"key": "h", "valueBase64": "/g=="}],
    });
    let windows_text = format!("\u{feff}{:#}\n", json!([record])).replace('\n', "\r\n");
    assert_eq!(server.request("POST", RECORDS, windows_text).0, 200);
    let page = get(&server, &format!("{RECORDS}?partition=2"));
    assert_eq!(page, json!([record]));

    assert_eq!(post(&server, page), json!([{"partition": 2, "offset": 1}]));
    record["offset"] = json!(1);
    assert_eq!(get(&server, &format!("{RECORDS}?partition=2&offset=1")), json!([record]));
}

#[test]
fn pages_are_bounded_in_records_and_in_bytes() {
    let server = Server::start(&[]);
    server.create_topic("t", 1);
    post(&server, vec![json!({"value": "v".repeat(3000)}); 3000].into());
    let offsets = |query: &str| column(&get(&server, &format!("{RECORDS}{query}")), "offset");
    assert_eq!(offsets(""), Value::from_iter(0..100));
    assert_eq!(offsets("?offset=7&limit=900"), Value::from_iter(7..907));
    assert_eq!(offsets("?offset=2998"), json!([2998, 2999]));
    assert_eq!(offsets("?offset=3000"), json!([]));
    let (_, page) = server.request("GET", &format!("{RECORDS}?limit=10000"), "");
    assert!((4 << 20..(4 << 20) + 4000).contains(&page.len()), "{}", page.len());
}

#[test]
fn the_largest_record_passes_through_the_smallest_broker() {
    let server = Server::start(&["--memory", "128MiB"]);
    server.create_topic("t", 1);
    // The batch's header takes 61 bytes, and the record's own fields 13.
    let value = |excess: usize| BASE64_STANDARD.encode(vec![0xff; (10 << 20) - 74 + excess]);
    let body = |excess| format!(r#"[{{"valueBase64":"{}"}}]"#, value(excess));
    assert_error(server.request("POST", RECORDS, body(1)), 413, "max.message.bytes");
    assert_eq!(server.request("POST", RECORDS, body(0)).0, 200);
    assert!(column(&get(&server, RECORDS), "valueBase64") == json!([value(0)]));
}

#[test]
fn one_bad_record_is_named_and_nothing_is_stored() {
    let server = Server::start(&[]);
    let after_one =
        |bad: &str| server.request("POST", RECORDS, format!(r#"[{{"value":""}},{bad}]"#));
    assert_error(after_one("{}"), 400, "in [1]: a record needs `value`");
    assert_eq!(get(&server, "/topics"), json!([]));

    server.create_topic("t", 2);
    limit_batches(&server, json!(200));
    let long = "x".repeat(100_000);
    let headers = [r#"{"key":""}"#; 10_001].join(",");
    for (bad, status, cause) in [
        (r#"{"vaule":"v"}"#, 400, "in [1].vaule: unknown field `vaule`"),
        (r#"{"value":{"a":1}}"#, 400, "in [1].value: invalid type: map, expected a string"),
        (r#"{"valueBase64":"?"}"#, 400, "in [1]: `valueBase64` is not base64"),
        (
            r#"{"value":"","partition":2},{"value":""}"#,
            404,
            r#"in [1]: topic "t" has no partition 2"#,
        ),
        (r#"{"value":"","partition":4000000000}"#, 400, "in [1]: `partition`"),
        (&format!(r#"{{"value":"{long}"}}"#), 413, "in [1]: the batch has"),
        (&format!(r#""{long}""#), 400, "expected a record, as an object"),
        (&format!(r#"{{"value":"","headers":[{headers}]}}"#), 413, "in [1]: a record may have"),
        (&vec![r#"{"value":""}"#; 100_000].join(","), 413, "a request may have 100000 records"),
        (&format!(r#"{{"value":{}"#, "[".repeat(100_000)), 400, "not valid JSON"),
    ] {
        assert_error(after_one(bad), status, cause);
    }
    assert_eq!(get(&server, "/topics/t")["totalMessages"], 0);
}

#[test]
fn a_full_disk_is_reported_for_each_record() {
    let mut server = Server::start(&[]);
    server.create_topic("t", 2);
    server.flags.extend(["--disk-reserve".to_owned(), "1000TiB".to_owned()]);
    server.restart();
    let (status, reply) = server.rest("POST", RECORDS, json!([{"partition": 1, "value": "v"}]));
    assert_eq!(reply["records"], json!([{"partition": 1, "stored": "no"}]));
    assert_error((status, reply.to_string()), 507, "0 of 1 records");
}

#[test]
fn a_failed_disk_leaves_a_write_in_doubt_and_the_broker_down() {
    // SAFETY: no handler is installed. The broker inherits this, and gets an error instead.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let mut server = Server::start(&[]);
    server.kill();
    [server.address, server.http_address, server.stef_address] = ["127.0.0.1:0"; 3].map(Into::into);
    // The limit on file size would also hit a log that the test's output goes to.
    let process = server.serve_command().stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut process = scopeguard::guard(process.unwrap(), |mut process| {
        process.kill().and_then(|()| process.wait()).unwrap();
    });
    [_, server.http_address, _] = common::await_addresses(&mut process).unwrap();
    server.create_topic("t", 1);
    let limit = Rlimit { current: Some(4096), maximum: Some(4096) };
    prlimit(Some(Pid::from_child(&process)), Resource::Fsize, limit).unwrap();

    let (status, reply) = server.rest("POST", RECORDS, json!([{"value": "v"}]));
    assert_eq!(reply["records"], json!([{"partition": 0, "stored": "unknown"}]));
    assert_error((status, reply.to_string()), 500, "cannot write");
    let (status, health) = server.rest("GET", "/broker/health", Value::Null);
    assert_eq!((status, &health["status"]), (503, &json!("DOWN")));
    assert_eq!(health["broker"], "DISCONNECTED");
    assert_eq!(server.request("GET", "/actuator/health", "").0, 503);
    let (status, metrics) = server.request("GET", "/actuator/prometheus", "");
    assert!(status == 200 && metrics.contains("streamflow_topics_total 1.0"), "{metrics}");
    assert!(!metrics.contains("consumer_group"), "groups cannot be read now: {metrics}");
}

#[test]
fn every_refusal_names_its_cause() {
    let server = Server::start(&["--auto-create-topics", "false"]);
    server.create_topic("t", 2);
    let topic = |name: &str, partitions: i64, factor: i64| {
        json!({"name": name, "partitions": partitions, "replicationFactor": factor}).to_string()
    };
    for (request, body, status, cause) in [
        ("GET /topic", "", 404, "no endpoint at /api/topic"),
        ("PUT /topics/t", "", 405, "does not take PUT"),
        ("GET /topics/none", "", 404, r#""none" does not exist"#),
        ("GET /topics/%ff", "", 400, "UTF-8"),
        ("DELETE /topics/t?dryRun=true", "", 400, "takes no parameters"),
        ("POST /topics", "", 400, "not valid JSON"),
        (
            "POST /topics",
            r#"{"name":"a","partitions":1}"#,
            400,
            "missing field `replicationFactor`",
        ),
        ("POST /topics", r#"{"name":"a","partition":1}"#, 400, "unknown field `partition`"),
        ("POST /topics", r#"{"partitions":"1"}"#, 400, "in partitions: invalid type"),
        ("POST /topics", &topic("a/b", 1, 1), 400, "not a topic name"),
        ("POST /topics", &topic("a", 0, 1), 400, "at least 1 partition"),
        ("POST /topics", &topic("a", 1, 2), 400, "number of nodes"),
        ("POST /topics", &topic(&"a".repeat(70_000), 1, 1), 413, "limit of 64.0 KiB"),
        ("PATCH /topics/none", "{}", 404, "does not exist"),
        ("PATCH /topics/t", r#"{"partitions":1}"#, 400, "fewer"),
        ("PATCH /topics/t", r#"{"configs":{}}"#, 400, "unknown field `configs`"),
        ("PATCH /topics/t", r#"{"config":{"max":null}}"#, 400, "not a topic setting"),
        ("PATCH /topics/t", r#"{"config":{"max.message.bytes":true}}"#, 400, r#"not "true""#),
        ("PATCH /topics/t", r#"{"config":{"a":[]}}"#, 400, "in config.a: expected a string"),
        ("GET /topics/t/records?ofset=1", "", 400, "unknown field `ofset`"),
        ("GET /topics/t/records?offset=x", "", 400, "offset: invalid digit"),
        ("GET /topics/t/records?offset=1", "", 400, "out of range"),
        ("GET /topics/t/records?limit=0", "", 400, "from 1 to 10000"),
        ("GET /topics/t/records?partition=2", "", 404, "no partition 2"),
        ("POST /topics/none/records", "[]", 404, "does not exist"),
        ("POST /topics/t/records?partition=1", "[]", 400, "takes no parameters"),
        ("POST /topics/t/records", r#"{"value":"v"}"#, 400, "expected an array of records"),
        ("POST /topics/t/records", "[] []", 400, "trailing characters"),
        ("POST /topics/t/records", &" ".repeat(17 << 20), 413, "limit of 16.0 MiB"),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        assert_error(server.request(method, path, body), status, cause);
    }
    assert_error(server.request("POST", RECORDS, b"[{\"value\":\"\xe9\"}]"), 400, "UTF-8");
    let headers = format!("X: {}\r\n", "x".repeat(33 << 10));
    assert_eq!(Raw::post(&server, &headers, "").reply().0, 431);
    assert_eq!(get(&server, "/topics"), json!(["t"]));
}

#[test]
fn a_body_must_be_declared_as_json() {
    let server = Server::start(&[]);
    let send =
        |header: &str| Raw::post(&server, &format!("{header}Content-Length: 2\r\n"), "[]").reply();
    for header in ["", "Content-Type: text/plain; x=application/json\r\n"] {
        assert_error(send(header), 415, "Content-Type: application/json");
    }
    assert_eq!(send("content-type: Application/JSON; charset=UTF-8\r\n").0, 200);
}

#[test]
fn a_body_without_a_length_has_the_same_limit() {
    let server = Server::start(&[]);
    let send = |padding_bytes: usize| {
        let chunks =
            format!("{padding_bytes:x}\r\n{}\r\n2\r\n[]\r\n0\r\n\r\n", " ".repeat(padding_bytes));
        Raw::post(&server, &format!("{JSON}Transfer-Encoding: chunked\r\n"), &chunks).reply()
    };
    assert_eq!(send((16 << 20) - 2).0, 200);
    assert_error(send((16 << 20) - 1), 413, "limit of 16.0 MiB");
}

#[test]
fn an_idle_or_half_sent_request_is_closed() {
    let server = Server::start(&[]);
    let mut idle = Raw::open(&server, "GET /api/topics HTTP/1.1\r\n\r\n");
    let mut half_sent = Raw::open(&server, "GET /api/topics HTTP/1.1\r\nHo");
    assert_eq!(idle.reply().0, 200);
    assert_eq!((idle.rest_bytes(), half_sent.rest_bytes()), (0, 0));
}

#[test]
fn stalled_connections_make_way_for_a_new_one() {
    let server = Server::start(&[]);
    let headers = format!("{JSON}Content-Length: 16000000\r\n");
    let stall = |_| Raw::post(&server, &headers, "[");
    let mut stalled: Vec<_> = (0..streamflow::api::HTTP_CONNECTIONS_MAX).map(stall).collect();
    post(&server, json!([{"value": "v"}]));
    assert_error(stalled[0].reply(), 408, "too slowly");
}

#[test]
fn a_stalled_upload_gives_its_memory_to_another() {
    let server = Server::start(&["--memory", "128MiB"]);
    let headers = format!("{JSON}Content-Length: 16000000\r\n");
    // Too much for the sockets' buffers, so the broker has begun to read it.
    let mut stalled = Raw::post(&server, &headers, &" ".repeat(15_000_000));
    post(&server, json!([{"value": "v".repeat(3 << 20)}]));
    assert_error(stalled.reply(), 408, "too slowly");
}

#[test]
fn a_client_that_stops_reading_gives_its_memory_to_another() {
    let server = Server::start(&["--memory", "128MiB"]);
    server.create_topic("t", 1);
    // As JSON, each quote takes two bytes.
    post(&server, json!([{"valueBase64": BASE64_STANDARD.encode(vec![b'"'; 9 << 20])}]));
    let mut stalled = Raw::open(&server, &format!("GET /api{RECORDS} HTTP/1.1\r\n\r\n"));
    let (_, length) = stalled.head();
    assert_eq!(server.request("GET", RECORDS, "").1.len(), length);
    assert!(stalled.rest_bytes() < length);
}

#[test]
fn a_request_that_is_under_way_outlasts_the_signal_to_stop() {
    let mut server = Server::start(&[]);
    server.create_topic("t", 1);
    let body = r#"[{"value":"last"}]"#;
    let headers = format!("{JSON}Expect: 100-continue\r\nContent-Length: {}\r\n", body.len());
    let [mut finishing, mut stalled] = [(); 2].map(|()| Raw::post(&server, &headers, ""));
    assert_eq!((finishing.reply().0, stalled.reply().0), (100, 100));
    let mut idle = Raw::open(&server, "GET /api/topics HTTP/1.1\r\n\r\n");
    idle.reply();

    std::thread::scope(|scope| {
        let stopping = scope.spawn(|| server.stop());
        assert_eq!(idle.rest_bytes(), 0);
        finishing.send(body);
        assert_eq!(finishing.reply().0, 200);
        assert!(stopping.join().unwrap().success());
    });
    server.restart();
    assert_eq!(column(&get(&server, RECORDS), "value"), json!(["last"]));
}
