//! The command line. A command is a module with an `Args` and a `run`, and a line in `Command`.

mod check;
mod consume;
mod group;
pub(crate) mod http;
mod lines;
mod native;
mod produce;
mod schema;
mod serve;
mod settings;
mod topic;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An event broker whose every acknowledgement means "on the device"
#[derive(Debug, Parser)]
#[command(name = "streamflow", version, max_term_width = 100)]
#[command(after_help = "Exit codes: 0 success, 1 failure, 2 wrong usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a broker
    Serve(settings::ServeSettings),
    /// Create, list, describe, alter, trim and delete topics
    Topic(topic::Args),
    /// Measure a broker under load, beside the most that the machine can do
    Bench(Box<crate::bench::BenchArgs>),
    /// Write the lines of a file or standard input to a topic
    Produce(produce::Args),
    /// Print the records of a topic
    Consume(consume::Args),
    /// List, describe, reset and delete consumer groups
    Group(group::Args),
    /// Register, list, show and delete schemas
    Schema(schema::Args),
    /// Verify the data directory of a stopped broker, or repair it
    Check(check::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(settings) => serve::run(settings),
            Self::Topic(args) => topic::run(args),
            Self::Bench(args) => crate::bench::run(*args),
            Self::Produce(args) => produce::run(args),
            Self::Consume(args) => consume::run(args),
            Self::Group(args) => group::run(args),
            Self::Schema(args) => schema::run(args),
            Self::Check(args) => check::run(args),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if matches!(error.downcast_ref(), Some(OutputError::Closed)) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            // There is nowhere to report that standard error is closed too.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            // A command returns a `clap::Error` for wrong usage that only it can see.
            ExitCode::from(if error.is::<clap::Error>() { 2 } else { 1 })
        }
    }
}

/// Why standard output could not be written.
#[derive(Debug, thiserror::Error)]
enum OutputError {
    /// The reader has seen enough, as `head` does. This is no failure.
    #[error("standard output is closed")]
    Closed,
    #[error("cannot write to standard output")]
    Failed(#[source] io::Error),
}

impl From<io::Error> for OutputError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Failed(error),
        }
    }
}

/// Writes a line to standard output. Unlike `println!`, it does not panic if that is closed.
fn print_line(text: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}").map_err(OutputError::from)?)
}
