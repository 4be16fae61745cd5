//! `GroupConsumer` and `consume --group` against a real broker.

mod common;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use common::{Server, scratch};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;
use streamflow::client::{
    Connection, ConsumerConfig, Error, GroupConfig, GroupConsumer, NewRecord, Producer, Seek,
};
use streamflow::wire::{ErrorCode, v2};
use tempfile::TempDir;
use tokio::time::sleep;

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(20);
const SESSION: Duration = Duration::from_secs(2);

/// A partition and an offset.
type Place = (u32, i64);

/// Repeats until the condition holds.
macro_rules! until {
    ($condition:expr) => {{
        let deadline = Instant::now() + LONG;
        while !$condition {
            assert!(Instant::now() < deadline, "never true: {}", stringify!($condition));
            sleep(SHORT).await;
        }
    }};
}

/// A broker with the topic `t`, which has `records` in each partition.
async fn server(partitions: u32, records: usize) -> Server {
    let server = Server::start(&[]);
    server.create_topic("t", partitions);
    produce(&server, partitions, records).await;
    server
}

async fn produce(server: &Server, partitions: u32, records: usize) {
    let producer = Producer::connect(&server.address).await.unwrap();
    for partition in (0..partitions).flat_map(|partition| vec![partition; records]) {
        producer.send("t", NewRecord::new("v").partition(partition)).await.unwrap();
    }
    producer.close().await.unwrap();
}

async fn connect(server: &Server) -> GroupConsumer {
    let config = GroupConfig { session_timeout: SESSION, ..GroupConfig::default() };
    GroupConsumer::connect_with(&server.address, "g", config).await.unwrap()
}

async fn member(server: &Server) -> GroupConsumer {
    let mut consumer = connect(server).await;
    consumer.subscribe(&["t"], Seek::Start).await.unwrap();
    consumer
}

/// Polls without waiting, so that every join and fetch on the way is interrupted.
async fn read(consumer: &mut GroupConsumer, count: usize) -> Vec<Place> {
    let mut places = Vec::new();
    until!({
        let messages = consumer.poll(count - places.len(), Duration::ZERO).await.unwrap();
        places.extend(messages.iter().map(|message| (message.partition, message.offset)));
        places.len() == count
    });
    places
}

async fn committed(server: &Server, partitions: u32) -> Vec<Option<i64>> {
    connect(server).await.committed("t", &Vec::from_iter(0..partitions)).await.unwrap()
}

/// A `consume --group g` process that prints to a file.
struct Process {
    child: Child,
    directory: TempDir,
}

impl Process {
    fn start(server: &Server, flags: &[&str]) -> Self {
        let directory = scratch();
        let mut command = server.cli(&["consume", "t", "--group", "g", "--json"]);
        command.args(["--session-timeout", "2s"]).args(flags);
        command.stdout(File::create(directory.path().join("out")).unwrap());
        Self { child: command.spawn().unwrap(), directory }
    }

    fn printed(&self) -> Vec<Place> {
        let text = fs::read_to_string(self.directory.path().join("out")).unwrap();
        let place = |line: &str| {
            let record: Value = serde_json::from_str(line).unwrap();
            (record["partition"].as_u64().unwrap() as u32, record["offset"].as_i64().unwrap())
        };
        text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(place).collect()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    async fn succeeded(&mut self) -> Vec<Place> {
        until!(self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success());
        self.printed()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Processes that share a topic while it is written.
struct Trial {
    server: Server,
    producer: Producer,
    processes: Vec<Process>,
    records_each: i64,
    /// The committed offsets at some moment, and how much each process had printed just after.
    snapshots: Vec<(Vec<Option<i64>>, Vec<usize>)>,
}

impl Trial {
    const PARTITIONS: u32 = 6;

    fn add_process(&mut self) {
        self.processes.push(Process::start(&self.server, &["--follow"]));
    }

    /// Takes a snapshot, and sends more records without waiting for them.
    async fn advance(&mut self) -> Vec<Option<i64>> {
        let offsets = committed(&self.server, Self::PARTITIONS).await;
        let counts = self.processes.iter().map(|process| process.printed().len()).collect();
        self.snapshots.push((offsets.clone(), counts));
        for partition in (0..Self::PARTITIONS).flat_map(|partition| [partition; 3]) {
            self.producer.send("t", NewRecord::new("v").partition(partition)).await.unwrap();
        }
        self.records_each += 3;
        offsets
    }

    /// Goes on until each of `live` has printed more, and each partition has been committed further.
    async fn run(&mut self, live: &[usize]) {
        let before = Vec::from_iter(self.processes.iter().map(|process| process.printed().len()));
        let written = Some(self.records_each);
        until!(
            self.advance().await.iter().all(|offset| *offset > written)
                && live.iter().all(|&index| self.processes[index].printed().len() > before[index])
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn processes_share_a_topic_through_a_kill_a_join_and_a_broker_restart() {
    let server = server(Trial::PARTITIONS, 0).await;
    let producer = Producer::connect(&server.address).await.unwrap();
    let mut trial =
        Trial { server, producer, processes: Vec::new(), records_each: 0, snapshots: Vec::new() };
    (0..3).for_each(|_| trial.add_process());
    trial.run(&[0, 1, 2]).await;
    trial.processes[0].signal(Signal::KILL);
    trial.run(&[1, 2]).await;
    trial.add_process();
    trial.run(&[1, 2, 3]).await;
    trial.server.restart();
    trial.run(&[1, 2, 3]).await;

    trial.producer.flush().await.unwrap();
    let ends = vec![Some(trial.records_each); Trial::PARTITIONS as usize];
    until!(committed(&trial.server, Trial::PARTITIONS).await == ends);
    for (process, signal) in trial.processes[1..].iter_mut().zip([Signal::INT, Signal::TERM]) {
        process.signal(signal);
        process.succeeded().await;
    }

    let printed = Vec::from_iter(trial.processes.iter().map(Process::printed));
    let all = (0..Trial::PARTITIONS).flat_map(|p| (0..trial.records_each).map(move |at| (p, at)));
    assert_eq!(BTreeSet::from_iter(printed.concat()), BTreeSet::from_iter(all));
    for (offsets, counts) in &trial.snapshots {
        for (index, places) in printed.iter().enumerate() {
            for &(partition, offset) in &places[counts.get(index).copied().unwrap_or(0)..] {
                let floor = offsets[partition as usize];
                assert!(Some(offset) >= floor, "{partition}/{offset} came after {floor:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_process_that_slept_through_its_session_prints_nothing_that_another_committed() {
    let server = server(1, 5).await;
    let sleeper = Process::start(&server, &["--follow"]);
    until!(committed(&server, 1).await == [Some(5)]);
    sleeper.signal(Signal::STOP);
    waitpid(Some(Pid::from_child(&sleeper.child)), WaitOptions::UNTRACED).unwrap();
    // These answer its waiting fetch.
    produce(&server, 1, 2).await;

    // This one has no partition at first, and must wait for it.
    assert_eq!(Process::start(&server, &[]).succeeded().await, [(0, 5), (0, 6)]);
    sleeper.signal(Signal::CONT);
    produce(&server, 1, 1).await;
    until!(committed(&server, 1).await == [Some(8)]);
    assert_eq!(sleeper.printed()[5..], [(0, 7)]);
}

#[tokio::test]
async fn the_command_resumes_and_commits_only_what_it_printed() {
    let server = server(1, 6).await;
    let run = async |flags: &[&str]| Process::start(&server, flags).succeeded().await;
    assert_eq!(run(&["--from", "1", "--limit", "2"]).await, [(0, 1), (0, 2)]);

    let mut full = server.cli(&["consume", "t", "--group", "g"]);
    full.stdout(File::create("/dev/full").unwrap()).stderr(Stdio::null());
    assert_eq!(full.status().unwrap().code(), Some(1));

    assert_eq!(run(&["--from", "end", "--partition", "0", "--limit", "1"]).await, [(0, 3)]);
    assert_eq!(run(&["--from", "6"]).await, [(0, 4), (0, 5)]);
    assert_eq!(run(&[]).await, []);
}

#[tokio::test]
async fn a_consumer_resumes_after_close_from_what_was_committed() {
    let server = server(1, 9).await;
    let mut first = member(&server).await;
    read(&mut first, 2).await;
    first.commit().await.unwrap();
    read(&mut first, 2).await;

    let mut manual = connect(&server).await;
    manual.assign("t", [0], Seek::End).await.unwrap();
    assert_eq!(read(&mut manual, 1).await, [(0, 2)]);
    assert!(manual.commit().await.unwrap_err().is_fenced());
    first.close().await.unwrap();
    manual.commit().await.unwrap();
    assert!(matches!(manual.subscribe(&["t"], Seek::End).await, Err(Error::Usage(_))));

    let mut second = member(&server).await;
    assert_eq!(Vec::from_iter(second.positions()), [("t", 0, 3)]);
    assert_eq!(read(&mut second, 1).await, [(0, 3)]);
}

#[tokio::test]
async fn a_stale_member_cannot_commit_and_joins_anew() {
    let server = server(1, 9).await;
    let mut stale = member(&server).await;
    read(&mut stale, 2).await;
    let leave = v2::LeaveGroup { group: "g".into(), member: stale.member_id().unwrap().into() };
    assert!(Connection::open(&server.address).await.unwrap().call(&leave).await.unwrap().is_ok());

    let mut heir = member(&server).await;
    read(&mut heir, 7).await;
    heir.commit().await.unwrap();
    assert_eq!(stale.commit().await.unwrap_err().code(), Some(ErrorCode::UNKNOWN_MEMBER));
    heir.close().await.unwrap();
    assert_eq!(read(&mut stale, 2).await, [(0, 7), (0, 8)]);
}

#[tokio::test]
async fn a_rebalance_wakes_a_poll_and_lets_the_caller_commit_first() {
    let server = server(2, 3).await;
    let mut first = member(&server).await;
    read(&mut first, 6).await;
    let (polled, mut second) = tokio::join!(first.poll(10, 2 * LONG), member(&server));
    assert!(polled.unwrap().is_empty() && first.is_rebalancing());
    first.commit().await.unwrap();

    produce(&server, 2, 1).await;
    let mut places = [read(&mut first, 1).await, read(&mut second, 1).await].concat();
    places.sort_unstable();
    assert_eq!(places, [(0, 3), (1, 3)]);
    assert_eq!(first.positions().count(), 1);
}

#[tokio::test]
async fn heartbeats_go_on_while_the_caller_blocks_its_runtime() {
    let server = server(1, 2).await;
    let mut consumer = member(&server).await;
    read(&mut consumer, 1).await;
    std::thread::sleep(SESSION * 3 / 2);
    consumer.commit().await.unwrap();
    assert_eq!(read(&mut consumer, 1).await, [(0, 1)]);
}

#[tokio::test]
async fn buffered_records_are_withheld_while_the_broker_is_away() {
    let mut server = server(1, 3).await;
    let consumer = ConsumerConfig { retry_timeout: SESSION * 3 / 2, ..ConsumerConfig::default() };
    let config = GroupConfig { session_timeout: SESSION, consumer };
    let mut consumer = GroupConsumer::connect_with(&server.address, "g", config).await.unwrap();
    consumer.subscribe(&["t"], Seek::Start).await.unwrap();
    read(&mut consumer, 1).await;
    server.kill();
    sleep(SESSION).await;
    assert!(matches!(consumer.poll(10, LONG).await, Err(Error::TimedOut(_))));
    server.restart();
    assert_eq!(read(&mut consumer, 2).await, [(0, 1), (0, 2)]);
    consumer.commit().await.unwrap();
}

#[tokio::test]
async fn a_join_that_is_refused_names_the_cause() {
    let server = server(1, 0).await;
    for session_timeout in [Duration::ZERO, Duration::MAX] {
        let config = GroupConfig { session_timeout, ..GroupConfig::default() };
        let mut consumer = GroupConsumer::connect_with(&server.address, "g", config).await.unwrap();
        let error = consumer.subscribe(&["t"], Seek::Start).await.unwrap_err();
        assert!(error.to_string().contains("session timeout"), "{error}");
    }
}
