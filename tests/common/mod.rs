//! A real broker process for tests, on free loopback ports and a data directory of its own.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod client;
pub mod kafka;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A directory on the same file system as the build, since `/tmp` may be in memory.
pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// The `streamflow` command, with none of the caller's settings.
pub fn streamflow() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_streamflow"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("STREAMFLOW_")) {
        command.env_remove(name);
    }
    command
}

/// A value for `--cores`: two, so that requests cross cores, unless there is only one.
pub fn two_cores() -> &'static str {
    if std::thread::available_parallelism().unwrap().get() > 1 { "2" } else { "1" }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Waits for a broker to start, and returns its native, HTTP and STEF addresses. `None` if it exits.
pub fn await_addresses(process: &mut Child) -> Option<[String; 3]> {
    let mut line = String::new();
    BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let (address, rest) = line.trim().strip_prefix("listening on ")?.split_once(", http on ")?;
    let (http, stef) = rest.split_once(", stef on ")?;
    Some([address, http, stef].map(str::to_owned))
}

pub struct Server {
    pub address: String,
    pub http_address: String,
    pub stef_address: String,
    /// More flags for `serve`. They can be changed before a restart.
    pub flags: Vec<String>,
    process: Option<Child>,
    directory: TempDir,
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        let mut server = Self {
            address: "127.0.0.1:0".to_owned(),
            http_address: "127.0.0.1:0".to_owned(),
            stef_address: "127.0.0.1:0".to_owned(),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            process: None,
            directory: scratch(),
        };
        server.restart();
        server
    }

    /// A broker with one core and the least memory that is allowed.
    pub fn smallest() -> Self {
        Self::start(&["--cores", "1", "--memory", "128MiB"])
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the broker is running").id()
    }

    /// A connection to the native protocol.
    pub fn connect(&self) -> client::Client {
        client::Client::connect(&self.address)
    }

    /// The most memory that the broker has had resident since it started.
    pub fn peak_memory_bytes(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    /// Fails if the broker has ever used more memory than [`Self::smallest`] is given.
    #[track_caller]
    pub fn assert_within_least_memory(&self) {
        let peak_bytes = self.peak_memory_bytes();
        assert!(peak_bytes <= 128 << 20, "the broker has used {} MiB", peak_bytes >> 20);
    }

    /// The command that [`Self::restart`] runs.
    pub fn serve_command(&self) -> Command {
        let mut command = streamflow();
        command.arg("serve").arg("--data-dir").arg(self.data_dir());
        command.args(["--listen", &self.address, "--http", &self.http_address]);
        command.args(["--stef", &self.stef_address]).args(&self.flags);
        command
    }

    /// Kills the broker if it is running, and starts it on the same ports and directory.
    pub fn restart(&mut self) {
        self.kill();
        // Another test's connection can hold one of the ports for a moment.
        for _ in 0..50 {
            let mut process = self.serve_command().stdout(Stdio::piped()).spawn().unwrap();
            let addresses = await_addresses(&mut process);
            self.process = Some(process);
            if let Some(addresses) = addresses {
                [self.address, self.http_address, self.stef_address] = addresses;
                return;
            }
            self.kill();
            let addresses = [&self.address, &self.http_address, &self.stef_address];
            assert!(
                addresses.iter().any(|address| std::net::TcpListener::bind(address).is_err()),
                "the broker did not start"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
        panic!("the broker's ports stayed taken");
    }

    /// Sends SIGKILL, if the broker is running.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Sends SIGTERM, and waits for the exit.
    pub fn stop(&mut self) -> ExitStatus {
        let mut process = self.process.take().expect("the broker is running");
        kill_process(Pid::from_child(&process), Signal::TERM).unwrap();
        process.wait().unwrap()
    }

    /// A `streamflow` command that talks to this broker.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = streamflow();
        command.env("STREAMFLOW_BROKER", &self.address).env("STREAMFLOW_HTTP", &self.http_address);
        command.args(arguments);
        command
    }

    /// Sends `body` as JSON to a path below `/api`, and returns the status and the reply's text.
    pub fn request(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> (u16, String) {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent: ureq::Agent =
            config.timeout_global(Some(Duration::from_secs(60))).build().into();
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{}/api{path}", self.http_address))
            .header("content-type", "application/json");
        let mut response = agent.run(request.body(body.as_ref()).unwrap()).unwrap();
        let text = response.body_mut().with_config().limit(1 << 30).read_to_string().unwrap();
        (response.status().as_u16(), text)
    }

    /// Like [`Self::request`], with JSON both ways. Null stands for no body.
    pub fn rest(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let (status, text) = self.request(
            method,
            path,
            if body.is_null() { String::new() } else { body.to_string() },
        );
        (status, if text.is_empty() { Value::Null } else { serde_json::from_str(&text).unwrap() })
    }

    pub fn create_topic(&self, name: &str, partitions: u32) {
        let body = json!({"name": name, "partitions": partitions, "replicationFactor": 1});
        assert_eq!(self.rest("POST", "/topics", body).0, 201);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
