//! The server under test: a child process on a directory of its own, or a broker that runs already.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};
use tempfile::TempDir;

use super::BenchArgs;
use super::admin::Admin;
use super::generator::STALL_MAX;
use super::process::Usage;
use super::producers::Stream;
use super::protocol::Dialect;
use super::workload::name;

/// A fresh directory that is deleted when this is dropped.
pub(super) struct Scratch {
    directory: Option<TempDir>,
    pub(super) path: PathBuf,
}

impl Scratch {
    pub(super) fn new(parent: &Path) -> anyhow::Result<Self> {
        let directory = TempDir::with_prefix_in("streamflow-bench-", parent)
            .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        Ok(Self { path: directory.path().into(), directory: Some(directory) })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Syncing keeps the work of freeing the blocks out of the next measurement.
        let sync = |()| File::open(self.path.parent().unwrap_or(&self.path))?.sync_all();
        if let Some(Err(error)) = self.directory.take().map(|dir| dir.close().and_then(sync)) {
            eprintln!("note: cannot delete {}: {error}", self.path.display());
        }
    }
}

/// A child that is killed when this is dropped, before its directory is deleted.
struct Owned {
    command: Command,
    child: Child,
    scratch: Scratch,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // These fail only if the child has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(super) struct Server {
    pub(super) address: String,
    /// The ceiling has none, and needs no topics.
    pub(super) http: Option<String>,
    dialect: Dialect,
    pid: Option<i32>,
    owned: Option<Owned>,
    topics: Vec<String>,
}

impl Server {
    pub(super) fn broker(args: &BenchArgs, cores: CpuSet) -> anyhow::Result<Self> {
        if let Some(address) = args.address.clone() {
            let (http, pid) = (args.http.clone(), args.pid);
            let dialect = args.protocol;
            return Ok(Self { address, http, dialect, pid, owned: None, topics: Vec::new() });
        }
        let scratch = Scratch::new(&args.dir)?;
        let mut flags: Vec<OsString> = vec!["serve".into(), "--data-dir".into()];
        flags.push(scratch.path.clone().into());
        flags.extend(["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"].map(Into::into));
        flags.extend(["--stef", "127.0.0.1:0"].map(Into::into));
        flags.extend(["--cores".into(), args.cores.to_string().into()]);
        flags.extend(args.serve_flags.iter().map(Into::into));
        Self::start(&flags, scratch, cores, args.protocol)
    }

    pub(super) fn ceiling(args: &BenchArgs, cores: CpuSet) -> anyhow::Result<Self> {
        let scratch = Scratch::new(&args.dir)?;
        let protocol = format!("--protocol={}", name(args.protocol)).into();
        let flags =
            ["bench".into(), protocol, "--serve-ceiling".into(), scratch.path.clone().into()];
        Self::start(&flags, scratch, cores, args.protocol)
    }

    fn start(
        flags: &[OsString],
        scratch: Scratch,
        cores: CpuSet,
        dialect: Dialect,
    ) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(flags).stdin(Stdio::null()).stdout(Stdio::piped());
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                set_parent_process_death_signal(Some(Signal::KILL))?;
                Ok(sched_setaffinity(None, &cores)?)
            });
        }
        let child = command.spawn().context("cannot start the server")?;
        let owned = Some(Owned { command, child, scratch });
        let (address, http, pid, topics) = Default::default();
        let mut server = Self { address, http, dialect, pid, owned, topics };
        server.await_ready()?;
        Ok(server)
    }

    fn await_ready(&mut self) -> anyhow::Result<()> {
        let child = &mut self.owned.as_mut().context("the server is not ours")?.child;
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().context("no output")?).read_line(&mut line)?;
        ensure!(!line.is_empty(), "the server did not start ({})", child.wait()?);
        let after = |prefix| line.trim().split(", ").find_map(|part| part.strip_prefix(prefix));
        let address = after("listening on ").with_context(|| format!("the server said {line:?}"));
        self.address = address?.into();
        self.http = after("http on ").map(Into::into);
        self.pid = Some(child.id() as i32);
        Ok(())
    }

    /// Empties the broker's caches by restarting it, if it is ours.
    pub(super) fn chill(&mut self) -> anyhow::Result<()> {
        let Some(Owned { command, child, .. }) = &mut self.owned else {
            eprintln!("note: a broker at --address is not restarted, so its caches may be warm");
            return Ok(());
        };
        kill_process(Pid::from_child(child), Signal::TERM)?;
        let start = Instant::now();
        while child.try_wait()?.is_none() {
            ensure!(start.elapsed() < STALL_MAX, "the broker does not stop");
            std::thread::sleep(Duration::from_millis(5));
        }
        let status = child.wait()?;
        ensure!(status.success(), "the broker did not stop cleanly ({status})");
        *child = command.spawn().context("cannot restart the broker")?;
        self.await_ready()
    }

    pub(super) fn usage(&self) -> anyhow::Result<Option<Usage>> {
        self.pid.map(Usage::of).transpose()
    }

    pub(super) fn directory(&self) -> Option<&Path> {
        self.owned.as_ref().map(|owned| owned.scratch.path.as_path())
    }

    pub(super) fn create_topic(
        &mut self,
        stream: &Stream,
        config: &[(String, String)],
    ) -> anyhow::Result<()> {
        self.admin().create_topic(stream, config).context("cannot create the topic")?;
        self.topics.push(stream.topic.clone());
        self.admin().await_ready(stream).context("the topic does not become ready")
    }

    /// Makes the broker keep what the topic holds now, so that there is time to read it.
    pub(super) fn lift_retention(&self, topic: &str) -> anyhow::Result<()> {
        let config = ["retention.ms", "retention.bytes"].map(|name| (name.into(), "-1".into()));
        self.admin().alter_topic(topic, &config).context("cannot lift the topic's retention")
    }

    fn admin(&self) -> Admin<'_> {
        match (self.dialect, &self.http) {
            (Dialect::Native, Some(address)) => Admin::Rest(address),
            _ => Admin::Kafka(&self.address),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for topic in self.topics.iter().filter(|_| self.owned.is_none()) {
            if let Err(error) = self.admin().delete_topic(topic) {
                eprintln!("note: cannot delete the topic {topic}: {error:#}");
            }
        }
    }
}
