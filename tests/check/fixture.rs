//! A broker with known records, ways to damage its files, and ways to see what came of that.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use streamflow::record::Batch;
use streamflow::runtime::sim::Simulation;
use streamflow::runtime::{Disk, aligned_buffer};

use crate::common::client::{batch, fetch, records};
use crate::common::{Server, streamflow};

/// Where fields are, counted from the start of a batch that is alone in its commit.
pub const RECORD: i64 = 70;
pub const BASE_OFFSET: i64 = 7;
pub const ENTRY_HEADER: i64 = -20;
pub const COMMIT_HEADER: i64 = -50;
pub const ALL: [i64; 5] = [0, 1, 2, 3, 4];

fn value(partition: i32, offset: i64) -> String {
    format!("the record at {offset} in {partition}")
}

/// A running broker whose topic `orders` has two partitions of five batches, each of one record.
pub fn filled(cores: &str) -> Server {
    fill(unfilled(cores))
}

fn unfilled(cores: &str) -> Server {
    let server = Server::start(&["--cores", cores, "--memory", "256MiB"]);
    server.create_topic("orders", 2);
    server
}

/// The records are in one sealed segment, and the catalog is in another.
pub fn with_catalog_apart() -> Server {
    let mut server = unfilled("1");
    server.restart();
    let mut server = fill(server);
    assert!(server.stop().success());
    server
}

fn fill(server: Server) -> Server {
    let mut client = server.connect();
    for offset in ALL {
        for partition in 0..2 {
            let batch = batch(&[value(partition, offset)]);
            assert_eq!(client.append("orders", partition, batch), Ok(offset));
        }
    }
    server
}

/// Everything is in one sealed segment.
pub fn stopped() -> Server {
    let mut server = filled("1");
    assert!(server.stop().success());
    server
}

/// Everything is in the unsealed journal, where a later commit vouches for it.
pub fn killed() -> Server {
    let mut server = filled("1");
    server.create_topic("last", 1);
    server.kill();
    server
}

pub fn files(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|e| (e.file_name().into_string().unwrap(), fs::read(e.path()).unwrap())).collect()
}

/// Puts files on a simulated disk.
pub fn load(simulation: &Simulation, files: &BTreeMap<String, Vec<u8>>) {
    let disk = simulation.disk();
    let fill = async {
        for (name, content) in files.iter().filter(|(_, content)| !content.is_empty()) {
            let mut blocks = aligned_buffer(content.len());
            blocks.extend_from_slice(content);
            let file = disk.create(name).await.unwrap();
            file.write_durably_at(0, vec![blocks.freeze()]).await.unwrap();
        }
        disk.sync().await.unwrap();
    };
    simulation.block_on(fill).unwrap();
}

/// A position in a file.
pub struct Spot(pub PathBuf, pub i64);

impl Spot {
    /// The first place where a segment has `bytes`.
    pub fn of_bytes(server: &Server, bytes: &[u8]) -> Self {
        let mut segments = files(&server.data_dir());
        segments.retain(|name, _| name.ends_with(".journal") || name.ends_with(".sorted"));
        let found = segments.iter().find_map(|(name, content)| {
            let position = content.windows(bytes.len()).position(|window| window == bytes)?;
            Some(Self(server.data_dir().join(name), position as i64))
        });
        found.unwrap()
    }

    pub fn of_batch(server: &Server, partition: i32, offset: i64) -> Self {
        // The broker changes only what comes before the checksum.
        let Self(path, position) =
            Self::of_bytes(server, &batch(&[value(partition, offset)])[17..]);
        Self(path, position - 17)
    }

    pub fn name(&self) -> &str {
        self.0.file_name().unwrap().to_str().unwrap()
    }

    pub fn flip(&self, distance: i64) {
        flip(&self.0, self.1 + distance);
    }
}

/// A negative position counts from the end.
pub fn flip(path: &Path, position: i64) {
    let mut content = fs::read(path).unwrap();
    let position = position.rem_euclid(content.len() as i64);
    content[position as usize] ^= 4;
    fs::write(path, content).unwrap();
}

/// Runs `check`, and returns all that it printed. Without `--repair`, it must change nothing.
#[track_caller]
pub fn check(directory: &Path, flags: &[&str], code: i32) -> String {
    let before = files(directory);
    let mut command = streamflow();
    let output =
        command.arg("check").arg("--data-dir").arg(directory).args(flags).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    assert!(!flags.is_empty() || files(directory) == before, "check changed the directory");
    text
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Checks, repairs and starts a stopped broker. Returns what the check and the repair printed.
#[track_caller]
pub fn repair(server: &mut Server) -> (String, String) {
    let directory = server.data_dir();
    let (found, damaged) = (check(&directory, &[], 1), files(&directory));
    let repaired = check(&directory, &["--repair"], 0);
    let after = files(&directory);
    for kept in repaired.lines().filter_map(|line| line.strip_prefix("kept the original as ")) {
        assert!(after[kept] == damaged[kept.split_once(".damaged-").unwrap().0]);
    }
    assert_has(&check(&directory, &["--repair"], 0), "no damage");
    assert!(files(&directory) == after, "a second repair changed the directory");
    server.restart();
    (found, repaired)
}

#[track_caller]
pub fn assert_refuses_to_start(server: &Server, cause: &str) {
    let mut command = server.serve_command();
    let mut process = command
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    if crate::common::await_addresses(&mut process).is_some() {
        process.kill().unwrap();
    }
    let output = process.wait_with_output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    assert_has(&text, cause);
    assert_has(&text, "streamflow check");
}

/// The offsets of the records from `offset` to the end or to an error, and that error.
#[track_caller]
pub fn read(server: &Server, topic: &str, partition: i32, mut offset: i64) -> (Vec<i64>, String) {
    let (mut client, mut offsets) = (server.connect(), Vec::new());
    loop {
        let reply = client.call(&fetch(topic, [(partition, offset)]));
        let Some(found) = reply.partitions.first() else { return (offsets, String::new()) };
        if !found.status.is_ok() {
            return (offsets, found.status.message.to_string());
        }
        for (offset, found) in records(found) {
            assert_eq!(found, value(partition, offset));
            offsets.push(offset);
        }
        let mut bytes = Bytes::from(found.batches.0.concat());
        let batches = std::iter::from_fn(|| Batch::split(&mut bytes).unwrap());
        offset = batches.last().expect("a reader must get on").header().end_offset();
    }
}

/// Fails unless a partition has just these records, and readers get to its end. Returns that end,
/// by appending there.
#[track_caller]
pub fn assert_holds(server: &Server, topic: &str, partition: i32, offsets: &[i64]) -> i64 {
    assert_eq!(read(server, topic, partition, 0), (offsets.to_vec(), String::new()));
    let mut client = server.connect();
    let end = client.append(topic, partition, batch(&["more"])).unwrap();
    let reply = client.call(&fetch(topic, [(partition, end - 1)]));
    assert_eq!(records(&reply.partitions[0]).last(), Some(&(end, "more".into())));
    end
}

#[track_caller]
pub fn assert_whole(server: &Server) {
    assert_eq!([0, 1].map(|partition| assert_holds(server, "orders", partition, &ALL)), [5, 5]);
}
