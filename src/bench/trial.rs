//! One case, from starting its server to verifying what was written.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::committers::Groups;
use super::consumers::Reading;
use super::figures::{Figures, Flow, Outcome};
use super::generator::{Generator, Plan, Target};
use super::ingest::Ingestion;
use super::process::{Cores, Usage, disk_use_bytes, run_shell};
use super::producers::{Limit, Stream};
use super::protocol::FetchLimits;
use super::report::Report;
use super::server::{Scratch, Server};
use super::workload::{Case, Contestant, Shape, Workload, name};
use super::{BenchArgs, probes, verify};

const FETCH_WAIT_MS: i32 = 500;
const SETTLE_POLL_INTERVAL: Duration = Duration::from_millis(200);
const REPLAY_CONSUMERS: u32 = 4;
/// The most that a read-side yardstick moves.
const PROBE_BYTES_MAX: u64 = 2 << 30;

pub(super) struct Bench<'a> {
    args: &'a BenchArgs,
    cores: Cores,
    interrupted: Arc<AtomicBool>,
}

impl<'a> Bench<'a> {
    /// Pins this thread, and makes a first interrupt end the run in a way that deletes its data.
    pub(super) fn new(args: &'a BenchArgs) -> anyhow::Result<Self> {
        let cores = Cores::divide(args.cores)?;
        cores.pin_load()?;
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        Ok(Self { args, cores, interrupted })
    }

    pub(super) fn measure(&self, case: &Case, report: &mut Report) -> anyhow::Result<()> {
        let figures = match (case.workload, case.server) {
            (Workload::Replay, Contestant::Ceiling) => return self.probe_reads(case, report),
            (Workload::Replay, Contestant::Broker) => return self.replay(case, report),
            (Workload::Ingest, _) => self.ingest(case.shape)?,
            (_, Contestant::Ceiling) => {
                let server = Server::ceiling(self.args, self.cores.server)?;
                self.write(
                    &server,
                    &mut Stream::new(Shape { tails: 0, ..case.shape }),
                    None,
                    false,
                )?
            }
            (_, Contestant::Broker) => {
                let mut server = Server::broker(self.args, self.cores.server)?;
                let mut stream = Stream::new(case.shape);
                server.create_topic(&stream, &self.args.topic_config)?;
                let retention = self.args.has_retention();
                let mut groups = Groups::of(&stream);
                let mut figures = self.write(&server, &mut stream, groups.as_mut(), retention)?;
                figures.append(&mut self.verify(&server, &stream, groups, retention)?);
                figures
            }
        };
        report.add(&name(case.workload), &name(case.server), case.shape, figures);
        Ok(())
    }

    /// Warms up, then measures. With `retention`, ends by lifting it.
    fn write(
        &self,
        server: &Server,
        stream: &mut Stream,
        mut groups: Option<&mut Groups>,
        retention: bool,
    ) -> anyhow::Result<Figures> {
        let limit = self.limit(server, stream, retention)?;
        self.args.before_writing.as_deref().map(run_shell).transpose()?;
        let warmup = Limit { duration: self.args.warmup, batches: limit.batches / 5 };
        let plan =
            Plan { writing: Some((stream, warmup)), reading: None, groups: groups.as_deref_mut() };
        Generator::connect(self.target(server), plan)?.run(&mut |_, _| Ok(()))?;

        let record_bytes = stream.shape.record_bytes;
        let plan = Plan { writing: Some((stream, limit)), reading: None, groups };
        let figures = self.run(server, plan, record_bytes, self.args.settle)?;
        if retention {
            server.lift_retention(&stream.topic)?;
        }
        Ok(figures)
    }

    fn ingest(&self, shape: Shape) -> anyhow::Result<Figures> {
        let args = self.args;
        let mut server = Server::broker(args, self.cores.server)?;
        let stream = Stream::new(shape);
        let (address, service) = match &args.service {
            Some(service) => (&server.address, service),
            None => {
                server.create_topic(&stream, &args.topic_config)?;
                (server.http.as_ref().context("`ingest` needs --http or --service")?, &stream.topic)
            }
        };
        let limit = self.limit(&server, &stream, false)?;
        args.before_writing.as_deref().map(run_shell).transpose()?;
        let mut load = Ingestion::connect(address, service, shape, args.delay, &self.interrupted)?;
        load.run(Limit { duration: args.warmup, batches: limit.batches / 5 })?;

        let mut figures =
            self.metered(&server, shape.record_bytes, args.settle, || load.run(limit))?;
        if args.service.is_none() {
            figures.extend(load.verify(&server.address, service).context("verification failed")?);
        }
        Ok(figures)
    }

    fn replay(&self, case: &Case, report: &mut Report) -> anyhow::Result<()> {
        let args = self.args;
        let retention = args.has_retention();
        let mut server = Server::broker(args, self.cores.server)?;
        let mut filled = Stream::new(case.shape);
        server.create_topic(&filled, &args.topic_config)?;
        let mut groups = Groups::of(&filled);
        self.write(&server, &mut filled, None, retention)?;

        let mut background = args.during.shape().map(|shape| {
            Stream::new(Shape {
                rate: args.rate.or(shape.rate),
                idempotent: args.idempotent,
                ..shape
            })
        });
        if let Some(stream) = &background {
            let mut config = args.topic_config.clone();
            config.retain(|(name, _)| !name.starts_with("retention."));
            server.create_topic(stream, &config)?;
        }
        let mut passes = Vec::new();
        for (label, partitions) in [("replay-one", 1), ("replay-all", case.shape.partitions)] {
            args.before_replay.as_deref().map_or_else(|| server.chill(), run_shell)?;
            let ranges = verify::stored_ranges(self.target(&server), &filled, retention)?;
            let reading = Reading {
                topic: &filled.topic,
                ranges: &ranges[..partitions as usize],
                consumers: args.consumers.unwrap_or(REPLAY_CONSUMERS),
                inspect: None,
            };
            let mut plan = Plan { writing: None, reading: Some(reading), groups: groups.as_mut() };
            if let Some(stream) = &mut background {
                let batches = self.space_bytes(&server)? / stream.templates.batch_bytes() as u64;
                plan.writing = Some((stream, Limit { duration: Duration::MAX, batches }));
            }
            passes.push((label, self.run(&server, plan, case.shape.record_bytes, Duration::ZERO)?));
        }

        if let Some(stream) = &background {
            self.verify(&server, stream, None, false)?;
        }
        let verified = self.verify(&server, &filled, groups, retention)?;
        for (label, mut figures) in passes {
            figures.extend(verified.clone());
            report.add(label, &name(case.server), case.shape, figures);
        }
        Ok(())
    }

    fn probe_reads(&self, case: &Case, report: &mut Report) -> anyhow::Result<()> {
        let scratch = Scratch::new(&self.args.dir)?;
        let bytes = self.args.bytes_max.map_or(PROBE_BYTES_MAX, |size| size.0.min(PROBE_BYTES_MAX));
        let disk = probes::disk_reads(&scratch.path, bytes, self.cores.server);
        report.add("replay", "disk", case.shape, disk.context("cannot probe the disk")?);
        let loopback = probes::loopback(bytes, self.cores.server);
        report.add("replay", "loopback", case.shape, loopback.context("cannot probe loopback")?);
        Ok(())
    }

    /// Waits until the server has written nothing for `settle`.
    fn await_quiet(&self, server: &Server, settle: Duration) -> anyhow::Result<()> {
        let (mut written, mut since) = (None, Instant::now());
        while since.elapsed() < settle {
            ensure!(!self.interrupted.load(Relaxed), "interrupted");
            std::thread::sleep(settle.min(SETTLE_POLL_INTERVAL));
            let usage = server.usage()?.context("--settle needs the broker's --pid")?;
            if written.replace(usage.written_bytes) != Some(usage.written_bytes) {
                since = Instant::now();
            }
        }
        Ok(())
    }

    fn run<'b>(
        &'b self,
        server: &'b Server,
        plan: Plan<'b>,
        record_bytes: usize,
        settle: Duration,
    ) -> anyhow::Result<Figures> {
        let generator = Generator::connect(self.target(server), plan)?;
        let mut last = (Duration::ZERO, 0, 0);
        let mut watch = |now: Duration, written: &Flow| {
            if self.args.progress.is_some_and(|interval| now - last.0 >= interval) {
                let current = (now, written.records, written.batch_bytes);
                print_progress(server, std::mem::replace(&mut last, current), current)?;
            }
            Ok(())
        };
        self.metered(server, record_bytes, settle, || generator.run(&mut watch))
    }

    /// The timed window. What the server uses until it has been quiet for `settle` counts too.
    fn metered(
        &self,
        server: &Server,
        record_bytes: usize,
        settle: Duration,
        load: impl FnOnce() -> anyhow::Result<Outcome>,
    ) -> anyhow::Result<Figures> {
        let (server_before, load_before) = (server.usage()?, Usage::of_load()?);
        let outcome = load()?;
        self.await_quiet(server, settle)?;
        let used = server.usage()?.zip(server_before).map(|(after, before)| after.since(before));
        Ok(outcome.figures(record_bytes, used, Usage::of_load()?.since(load_before)))
    }

    fn verify(
        &self,
        server: &Server,
        stream: &Stream,
        groups: Option<Groups>,
        retention: bool,
    ) -> anyhow::Result<Figures> {
        let target = self.target(server);
        let mut figures =
            verify::verify(target, stream, retention).context("verification failed")?;
        if let Some(groups) = groups {
            figures.extend(groups.verify(target).context("verification of the offsets failed")?);
        }
        Ok(figures)
    }

    fn limit(&self, server: &Server, stream: &Stream, retention: bool) -> anyhow::Result<Limit> {
        let bytes = match self.args.bytes_max {
            Some(size) => size.0,
            None if retention => u64::MAX,
            None => self.space_bytes(server)?,
        };
        let records = self.args.records_max.unwrap_or(u64::MAX);
        let batch_bytes = stream.templates.batch_bytes() as u64;
        ensure!(
            bytes >= batch_bytes,
            "one batch has {batch_bytes} bytes, and the limit is {bytes}"
        );
        let batches =
            (bytes / batch_bytes).min(records.div_ceil(stream.shape.batch_records.into()));
        Ok(Limit { duration: self.args.duration, batches })
    }

    /// Half of what is free on the server's disk, if that is known.
    fn space_bytes(&self, server: &Server) -> anyhow::Result<u64> {
        let disk = server.directory().map(rustix::fs::statvfs).transpose()?;
        Ok(disk.map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize / 2))
    }

    fn target<'b>(&'b self, server: &'b Server) -> Target<'b> {
        let fetch_limits = FetchLimits {
            wait_ms: FETCH_WAIT_MS,
            bytes: self.args.fetch_bytes.0 as i32,
            partition_bytes: self.args.partition_fetch_bytes.0 as i32,
        };
        let interrupted = &*self.interrupted;
        let protocol = self.args.protocol.protocol();
        Target { address: &server.address, protocol, fetch_limits, interrupted }
    }
}

/// A time, and the records and bytes of batches written by then.
type Mark = (Duration, u64, u64);

fn print_progress(server: &Server, from: Mark, to: Mark) -> anyhow::Result<()> {
    let seconds = (to.0 - from.0).as_secs_f64();
    let mut line = format!(
        "{:7.1} s {:9.0} records/s {:7.1} MB/s of batches",
        to.0.as_secs_f64(),
        (to.1 - from.1) as f64 / seconds,
        (to.2 - from.2) as f64 / seconds / 1e6,
    );
    let sizes = [
        ("server RSS", server.usage()?.map(|usage| usage.rss_bytes)),
        ("disk", server.directory().map(disk_use_bytes).transpose()?),
        ("load RSS", Some(Usage::of_load()?.rss_bytes)),
    ];
    for (label, bytes) in sizes {
        line.extend(bytes.map(|bytes| format!(", {label} {:.1} MB", bytes as f64 / 1e6)));
    }
    eprintln!("{line}");
    Ok(())
}
