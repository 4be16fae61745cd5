//! Where processes run, and what they use.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use core_affinity::CoreId;
use rustix::thread::CpuSet;

/// The server has the first of the cores that this process may use, and the load has the last.
pub(super) struct Cores {
    pub(super) server: CpuSet,
    load: CoreId,
}

impl Cores {
    pub(super) fn divide(server_count: u32) -> anyhow::Result<Self> {
        let all = core_affinity::get_core_ids().unwrap_or_default();
        let (wanted, available) = (server_count as usize, all.len());
        ensure!(wanted <= available, "--cores is {wanted}, but only {available} can be used");
        if wanted == available {
            eprintln!("note: no core is left for the load, so it shares one with the server");
        }
        let mut server = CpuSet::new();
        all[..wanted].iter().for_each(|core| server.set(core.id));
        Ok(Self { server, load: all[available - 1] })
    }

    pub(super) fn pin_load(&self) -> anyhow::Result<()> {
        ensure!(core_affinity::set_for_current(self.load), "cannot pin the load to its core");
        Ok(())
    }
}

/// What a process has used, all of its threads together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) cpu: Duration,
    /// From the device.
    pub(super) read_bytes: u64,
    /// To the device.
    pub(super) written_bytes: u64,
    pub(super) rss_bytes: u64,
    pub(super) peak_rss_bytes: u64,
}

impl Usage {
    pub(super) fn of(pid: i32) -> anyhow::Result<Self> {
        let read = |name| {
            let path = format!("/proc/{pid}/{name}");
            fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
        };
        let (io, status) = (read("io")?, read("status")?);
        Ok(Self {
            cpu: cpu_time(pid)?,
            read_bytes: field(&io, "read_bytes:")?,
            written_bytes: field(&io, "write_bytes:")?,
            rss_bytes: field(&status, "VmRSS:")? << 10,
            peak_rss_bytes: field(&status, "VmHWM:")? << 10,
        })
    }

    pub(super) fn of_load() -> anyhow::Result<Self> {
        Self::of(std::process::id() as i32)
    }

    /// What has been used since `earlier`. Memory stays as it is now.
    pub(super) fn since(self, earlier: Self) -> Self {
        Self {
            cpu: self.cpu.saturating_sub(earlier.cpu),
            read_bytes: self.read_bytes.saturating_sub(earlier.read_bytes),
            written_bytes: self.written_bytes.saturating_sub(earlier.written_bytes),
            ..self
        }
    }
}

fn field(text: &str, name: &str) -> anyhow::Result<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.with_context(|| format!("the kernel does not report {name}"))?.parse()?)
}

/// `/proc` counts in hundredths of a second, which is too coarse for a short run.
fn cpu_time(pid: i32) -> anyhow::Result<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the local that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(read, "cannot read the CPU time of process {pid}");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The space that the files in `directory` take. One that is deleted meanwhile counts as none.
pub(super) fn disk_use_bytes(directory: &Path) -> io::Result<u64> {
    let files = fs::read_dir(directory)?.filter_map(|entry| entry.ok()?.metadata().ok());
    Ok(files.map(|file| file.blocks() * 512).sum())
}

/// Runs the user's command. Its output goes to standard error, apart from the results.
pub(super) fn run_shell(command: &str) -> anyhow::Result<()> {
    let status = Command::new("sh").args(["-c", command]).stdout(io::stderr()).status()?;
    ensure!(status.success(), "`{command}` failed ({status})");
    Ok(())
}
