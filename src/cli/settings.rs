//! The settings of `streamflow serve`. Each is a flag, a variable and a TOML key, in that order of
//! precedence. The file's values stand in for the defaults, so one parser checks all three.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, CommandFactory, Parser};

use crate::api::HostPort;

#[derive(Debug, Parser)]
pub(super) struct ServeSettings {
    /// Where the data is kept; created if it is missing
    #[arg(long, env = "STREAMFLOW_DATA_DIR", value_name = "DIR", default_value = "./data")]
    pub(super) data_dir: PathBuf,

    /// The address for producers and consumers; port 0 picks a free one
    #[arg(long, env = "STREAMFLOW_LISTEN", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:9092", value_parser = address)]
    pub(super) listen: SocketAddr,

    /// Where Kafka clients are told to connect [default: the address that each has reached]
    #[arg(long, env = "STREAMFLOW_ADVERTISE", value_name = "HOST:PORT")]
    pub(super) advertise: Option<HostPort>,

    /// The address for the REST API and gRPC
    #[arg(long, env = "STREAMFLOW_HTTP", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:8080", value_parser = address)]
    pub(super) http: SocketAddr,

    /// The address for STEF exporters; it serves all of gRPC
    #[arg(long, env = "STREAMFLOW_STEF", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:4320", value_parser = address)]
    pub(super) stef: SocketAddr,

    /// How many cores to run on [default: all that the process may use and --memory is enough for]
    #[arg(long, env = "STREAMFLOW_CORES", value_name = "N")]
    pub(super) cores: Option<usize>,

    /// The most memory to use, caches and requests included
    #[arg(long, env = "STREAMFLOW_MEMORY", value_name = "SIZE", default_value = "1GiB")]
    pub(super) memory: ByteSize,

    /// Refuse records while the disk has less than this free [default: up to 256MiB for each core]
    #[arg(long, env = "STREAMFLOW_DISK_RESERVE", value_name = "SIZE")]
    pub(super) disk_reserve: Option<ByteSize>,

    /// How long data rests before it is regrouped or compacted
    #[arg(long, env = "STREAMFLOW_CLEANING_DELAY", value_name = "TIME", default_value = "10s")]
    #[arg(value_parser = cleaning_delay)]
    pub(super) cleaning_delay: Duration,

    /// Create a topic, with 3 partitions, when it is first written to
    #[arg(
        long,
        env = "STREAMFLOW_AUTO_CREATE_TOPICS",
        value_name = "BOOL",
        default_value = "true"
    )]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub(super) auto_create_topics: bool,

    /// The topic for ingested invocations that name no service
    #[arg(long, env = "STREAMFLOW_INGEST_TOPIC", value_name = "TOPIC")]
    #[arg(default_value = "invocations", value_parser = topic_name)]
    pub(super) ingest_topic: String,

    /// How long an idempotency key drops repeats of its invocation
    #[arg(long, env = "STREAMFLOW_IDEMPOTENCY_WINDOW", value_name = "TIME", default_value = "24h")]
    #[arg(value_parser = idempotency_window)]
    pub(super) idempotency_window: Duration,

    /// The topic for metrics that arrive as STEF
    #[arg(long, env = "STREAMFLOW_STEF_METRICS_TOPIC", value_name = "TOPIC")]
    #[arg(default_value = "otlp_metrics", value_parser = topic_name)]
    pub(super) stef_metrics_topic: String,

    /// The topic for spans that arrive as STEF
    #[arg(long, env = "STREAMFLOW_STEF_SPANS_TOPIC", value_name = "TOPIC")]
    #[arg(default_value = "otlp_spans", value_parser = topic_name)]
    pub(super) stef_spans_topic: String,

    /// The topic for STEF records of registered schemas
    #[arg(long, env = "STREAMFLOW_STEF_RECORDS_TOPIC", value_name = "TOPIC")]
    #[arg(default_value = "stef_records", value_parser = topic_name)]
    pub(super) stef_records_topic: String,

    /// The topic for STEF records that are invalid
    #[arg(long, env = "STREAMFLOW_STEF_DEAD_LETTER_TOPIC", value_name = "TOPIC")]
    #[arg(default_value = "stef_dead_letters", value_parser = topic_name)]
    pub(super) stef_dead_letter_topic: String,

    /// Accept a data directory in memory, where nothing survives a restart of the machine
    #[arg(long, env = "STREAMFLOW_ALLOW_TMPFS", value_name = "BOOL", default_value = "false")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub(super) allow_tmpfs: bool,

    /// A TOML file with any of these settings, under the names of their flags
    #[arg(long, env = "STREAMFLOW_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

fn cleaning_delay(text: &str) -> anyhow::Result<Duration> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    Some(humantime::parse_duration(text)?)
        .filter(|delay| allowed.contains(delay))
        .context("it must be from 10ms to 24h")
}

fn idempotency_window(text: &str) -> anyhow::Result<Duration> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(365 * 24 * 3600);
    Some(humantime::parse_duration(text)?)
        .filter(|window| allowed.contains(window))
        .context("it must be from 1s to 365d")
}

fn topic_name(text: &str) -> anyhow::Result<String> {
    crate::broker::check_topic_name(text)?;
    Ok(text.to_owned())
}

fn address(text: &str) -> anyhow::Result<SocketAddr> {
    // Clients that are told "localhost" mostly try IPv4 first.
    text.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).context("the name has no address")
}

impl ServeSettings {
    /// These settings, with the values of the `--config` file where no flag or variable gave one.
    pub(super) fn with_config_file(self) -> anyhow::Result<Self> {
        let Some(path) = &self.config else { return Ok(self) };
        let in_file = || format!("in {}", path.display());
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let table: toml::Table = text.parse().with_context(in_file)?;

        let mut command = Self::command();
        let mut seen = Vec::new();
        for (key, value) in table {
            let (id, value) = check_setting(&key, value).with_context(in_file)?;
            if seen.contains(&id) {
                bail!("{}: {key} is set twice, in different spellings", in_file());
            }
            command = command.mut_arg(&id, |flag| flag.default_value(value));
            seen.push(id);
        }
        // What follows the program's name starts with `serve`, which stands in for it.
        let matches = command.try_get_matches_from(std::env::args_os().skip(1))?;
        Ok(clap::FromArgMatches::from_arg_matches(&matches)?)
    }
}

/// The id of the flag that `key` names, and the value as it would be typed.
fn check_setting(key: &str, value: toml::Value) -> anyhow::Result<(String, String)> {
    let command = ServeSettings::command();
    let name = key.to_ascii_lowercase().replace('_', "-");
    let names =
        command.get_arguments().filter_map(clap::Arg::get_long).filter(|name| *name != "config");
    let names: Vec<_> = names.collect();
    if !names.contains(&name.as_str()) {
        bail!("{key:?} is not a setting; there are: {}", names.join(", "));
    }
    let value = match value {
        toml::Value::String(text) => text,
        toml::Value::Integer(_) | toml::Value::Boolean(_) => value.to_string(),
        _ => {
            bail!("{key} must be a string, a whole number or a boolean, not a {}", value.type_str())
        }
    };
    let alone = command.clone().mut_args(|flag| flag.env(None));
    if let Err(error) = alone.try_get_matches_from(["serve", &format!("--{name}={value}")]) {
        let cause =
            std::error::Error::source(&error).map_or(error.kind().to_string(), ToString::to_string);
        bail!("{key} cannot be {value:?}: {cause}");
    }
    Ok((name.replace('-', "_"), value))
}
