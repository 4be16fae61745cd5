//! Registered schemas, through the REST API and the command line of a real broker.

mod common;

use std::process::Output;

use common::{Server, scratch};
use serde_json::{Value, json};

const ORDERS: &str = "package shop\n\nstruct Order root {\n  Table uint64\n  Dish string\n}\n";
const SCHEMA_BYTES_MAX: usize = 256 << 10;

fn put(server: &Server, name: &str, text: impl AsRef<[u8]>) -> (u16, String) {
    server.request("PUT", &format!("/schemas/{name}"), text)
}

fn get(server: &Server, path: &str) -> Value {
    server.rest("GET", path, Value::Null).1
}

fn padded(size_bytes: usize) -> String {
    ORDERS.to_owned() + &"\n".repeat(size_bytes - ORDERS.len())
}

#[track_caller]
fn assert_refused((status, text): (u16, String), expected_status: u16, cause: &str) {
    assert!(status == expected_status && text.contains(cause), "{status}: {text}");
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn changes_outlast_a_kill_and_a_check() {
    let mut server = Server::smallest();
    let bills = ORDERS.replace("Order", "Bill");
    for (name, text, status) in
        [("b", ORDERS, 201), ("a", ORDERS, 201), ("gone", ORDERS, 201), ("b", &bills, 200)]
    {
        assert_eq!(put(&server, name, text).0, status);
    }
    assert_eq!(server.request("DELETE", "/schemas/gone", "").0, 204);
    server.create_topic("b", 1);
    let assert_state = |server: &Server| {
        assert_eq!(get(server, "/schemas"), json!(["a", "b"]));
        let details = json!({"name": "b", "format": "stef", "roots": ["Bill"], "text": bills});
        assert_eq!(get(server, "/schemas/b"), details);
        assert_eq!(get(server, "/topics"), json!(["b"]));
        for method in ["GET", "DELETE"] {
            assert_refused(server.request(method, "/schemas/gone", ""), 404, "does not exist");
        }
    };
    assert_state(&server);
    server.restart();
    assert_state(&server);
    assert!(server.stop().success());
    let check = server.cli(&["check", "--repair", "--data-dir"]).arg(server.data_dir()).output();
    assert!(printed(check.unwrap()).contains("no damage"));
    server.restart();
    assert_state(&server);
}

#[test]
fn a_repair_loses_only_the_schema_that_is_damaged() {
    let mut server = Server::smallest();
    let marked = format!("{ORDERS}// marked\n");
    for (name, text) in [("before", ORDERS), ("hit", &marked), ("after", ORDERS)] {
        assert_eq!(put(&server, name, text).0, 201);
    }
    assert!(server.stop().success());
    let mut pending = vec![server.data_dir()];
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let mut bytes = std::fs::read(&path).unwrap();
        if let Some(index) = memchr::memmem::find(&bytes, b"// marked") {
            bytes[index] ^= 1;
            std::fs::write(path, bytes).unwrap();
        }
    }
    let check = server.cli(&["check", "--repair", "--data-dir"]).arg(server.data_dir()).output();
    assert!(printed(check.unwrap()).contains("are lost"));
    server.restart();
    assert_eq!(get(&server, "/schemas"), json!(["after", "before"]));
    assert_eq!(get(&server, "/schemas/after")["roots"], json!(["Order"]));
}

#[test]
fn a_refused_schema_leaves_the_old_one() {
    let server = Server::smallest();
    assert_eq!(put(&server, "s", ORDERS).0, 201);
    assert_refused(put(&server, "s", ORDERS.replace("string", "Missing")), 400, "line 5");
    assert_refused(put(&server, "s", b"package a\n// caf\xe9"), 400, "line 2 is not UTF-8");
    assert_refused(put(&server, "s", ""), 400, "not a STEF schema");
    assert_refused(put(&server, "a%2Fb", ORDERS), 400, "not a schema name");
    assert_refused(put(&server, &"n".repeat(250), ORDERS), 400, "not a schema name");
    assert_eq!(get(&server, "/schemas"), json!(["s"]));
    assert_eq!(get(&server, "/schemas/s")["text"], ORDERS);
}

#[test]
fn memory_and_count_are_limited() {
    let server = Server::smallest();
    assert_eq!(put(&server, "large", padded(SCHEMA_BYTES_MAX)).0, 201);
    assert_refused(put(&server, "0", ORDERS), 507, "--memory");
    assert_eq!(put(&server, "large", padded(SCHEMA_BYTES_MAX)).0, 200);
    assert_eq!(server.request("DELETE", "/schemas/large", "").0, 204);
    for number in 0..1000 {
        assert_eq!(put(&server, &number.to_string(), ORDERS).0, 201);
    }
    assert_refused(put(&server, "more", ORDERS), 507, "1000 schemas");
    assert_eq!(put(&server, "0", ORDERS).0, 200);
}

#[test]
fn the_command_line_takes_a_file_as_windows_saves_it() {
    let (server, directory) = (Server::smallest(), scratch());
    let run = |words: &str| {
        let mut command = server.cli(&Vec::from_iter(words.split(' ')));
        command.current_dir(&directory).output().unwrap()
    };
    let text = ORDERS.replace('\n', "\r\n");
    std::fs::write(directory.path().join("o.stef"), format!("\u{feff}{text}")).unwrap();
    std::fs::write(directory.path().join("big.stef"), padded(SCHEMA_BYTES_MAX + 1)).unwrap();

    assert_eq!(printed(run("schema put o.v1 o.stef")), "Registered schema o.v1. Roots: Order.\n");
    assert_eq!(printed(run("schema list")), "o.v1\n");
    assert_eq!(printed(run("schema show o.v1")), text);
    assert_eq!(printed(run("schema delete o.v1")), "Deleted schema o.v1.\n");
    for (words, cause) in [
        ("schema show o.v1", "does not exist"),
        ("schema put o none.stef", "cannot read none.stef"),
        ("schema put o big.stef", "256 KiB"),
    ] {
        let output = run(words);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
