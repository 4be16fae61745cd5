//! What the commands that speak the native protocol share.

use std::time::Duration;

use anyhow::Context;

/// Where the broker is, and how long to wait for it.
#[derive(Debug, clap::Args)]
pub(super) struct Broker {
    /// The broker's native address
    #[arg(long = "broker", value_name = "HOST:PORT", env = "STREAMFLOW_BROKER")]
    #[arg(default_value = "127.0.0.1:9092")]
    pub(super) address: String,
    /// How long to keep trying if the broker goes away, such as 10s or 5m
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_timeout)]
    pub(super) timeout: Duration,
}

pub(super) const CONNECT_HINT: &str =
    "cannot connect (is `streamflow serve` running, and is --broker right?)";

fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    anyhow::ensure!(!timeout.is_zero(), "it must be longer than 0");
    Ok(timeout)
}

/// Parses `--key-separator`. A tab is hard to type, so `\t` stands for one.
pub(super) fn parse_separator(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || text.contains('\n') {
        return Err("a separator can be neither empty nor hold a line break");
    }
    Ok(text.replace("\\t", "\t"))
}

/// Runs a command's asynchronous part on this thread.
pub(super) fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot start the runtime")?.block_on(command)
}
