//! `streamflow produce`: one record for each line.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memchr::memmem::Finder;
use tokio::sync::mpsc;

use super::lines::{Block, Blocks, ReadError};
use super::native::{Broker, CONNECT_HINT, block_on, parse_separator};
use crate::client::{Delivery, Error, NewRecord, Producer, ProducerConfig, Receipt};

/// Short lines would fill the producer's buffer only by the million, and each is tracked here.
const LINES_PENDING_MAX: usize = 1 << 17;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Each line becomes a record, without its LF or CRLF. A blank line becomes an empty record.
The exit code is 0 only if every record is on the broker's disk.

Examples:
  streamflow produce logs app.log
  echo 'table 4:2 teas' | streamflow produce orders --key-separator :")]
pub(super) struct Args {
    /// The topic, which is created if it is missing
    topic: String,
    /// The file to read [default: standard input, also written as -]
    file: Option<PathBuf>,
    /// Take what comes before this in a line as its key (\t is a tab)
    #[arg(short = 's', long, value_name = "TEXT", value_parser = parse_separator)]
    key_separator: Option<String>,
    /// Give every record this key
    #[arg(short, long, conflicts_with = "key_separator")]
    key: Option<OsString>,
    /// Write to this partition, which keeps all the lines in order
    #[arg(short, long, value_name = "N")]
    partition: Option<u32>,
    /// Leave out blank lines
    #[arg(long)]
    skip_blank: bool,
    /// Show neither progress nor a summary
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    broker: Broker,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let (input, progress) = open_input(&args)?;
    block_on(async {
        let config = ProducerConfig { delivery_timeout: args.broker.timeout, ..Default::default() };
        let producer =
            Producer::connect_with(&args.broker.address, config).await.context(CONNECT_HINT)?;
        // A bad topic is reported before anything is typed, and empty input creates one too.
        producer.partition_count(&args.topic).await?;
        let separator = args.key_separator.as_ref().map(Finder::new);
        let mut upload = Upload { args: &args, producer, separator, tally: Tally::default() };
        upload.send_all(read_in_background(input)?, &progress).await;
        upload.tally.settle_until(0).await;
        progress.finish_and_clear();
        upload.tally.report(&args)
    })
}

fn open_input(args: &Args) -> anyhow::Result<(Box<dyn Read + Send>, ProgressBar)> {
    let path = args.file.as_ref().filter(|path| path.as_os_str() != "-");
    let (input, size): (Box<dyn Read + Send>, _) = match path {
        Some(path) => {
            let file =
                File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
            let size = file.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
            (Box::new(file), size)
        }
        None => (Box::new(io::stdin()), None),
    };
    // The bar hides itself where standard error is no terminal, but would draw over typing.
    let typed = path.is_none() && io::stdin().is_terminal();
    let (progress, template) = match size {
        _ if args.quiet || typed => (ProgressBar::hidden(), ""),
        Some(size) => (ProgressBar::new(size), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template)?;
    Ok((input, progress.with_style(style).with_finish(ProgressFinish::AndClear)))
}

type Input = mpsc::Receiver<Result<Block, ReadError>>;

/// Reads on a thread of its own, so that records leave and failures show while the input is idle.
fn read_in_background(input: impl Read + Send + 'static) -> anyhow::Result<Input> {
    let (sender, receiver) = mpsc::channel(2);
    let read = move || Blocks::new(input).try_for_each(|block| sender.blocking_send(block));
    std::thread::Builder::new().spawn(read).context("cannot start a thread")?;
    Ok(receiver)
}

struct Upload<'a> {
    args: &'a Args,
    producer: Producer,
    separator: Option<Finder<'a>>,
    tally: Tally,
}

impl Upload<'_> {
    /// Sends lines until they end or one fails.
    async fn send_all(&mut self, mut input: Input, progress: &ProgressBar) {
        while self.tally.failure.is_none() {
            let block = tokio::select! {
                biased;
                () = self.tally.settle_some(), if !self.tally.pending.is_empty() => continue,
                block = input.recv() => block,
            };
            match block {
                None => return,
                Some(Err(error)) => self.tally.fail(self.tally.lines + 1, error.into()),
                Some(Ok(block)) => {
                    self.send_block(&block).await;
                    progress.inc(block.bytes() as u64);
                    self.tally.settle_until(LINES_PENDING_MAX).await;
                }
            }
        }
    }

    async fn send_block(&mut self, block: &Block) {
        let Self { args, producer, separator, tally } = self;
        for line in block.lines() {
            tally.lines += 1;
            if line.is_empty() {
                tally.blank += 1;
                if args.skip_blank {
                    continue;
                }
            }
            let mut record = NewRecord::new(line);
            record.partition = args.partition;
            record.key = args.key.as_deref().map(OsStrExt::as_bytes);
            if let Some(separator) = separator {
                match separator.find(line) {
                    Some(at) => {
                        record.key = Some(&line[..at]);
                        record.value = Some(&line[at + separator.needle().len()..]);
                    }
                    None if line.is_empty() => {}
                    None => {
                        tally
                            .unkeyed
                            .get_or_insert(Unkeyed { first: tally.lines, count: 0 })
                            .count += 1
                    }
                }
            }
            match producer.send(&args.topic, record).await {
                Ok(delivery) => tally.pending.push_back((tally.lines, delivery)),
                Err(error) => return tally.fail(tally.lines, error.into()),
            }
        }
    }
}

/// What has become of the lines so far. They are numbered from 1.
#[derive(Default)]
struct Tally {
    lines: u64,
    blank: u64,
    unkeyed: Option<Unkeyed>,
    pending: VecDeque<(u64, Delivery)>,
    stored: u64,
    /// The earliest line that failed, and why.
    failure: Option<(u64, anyhow::Error)>,
    stored_after_failure: u64,
    unconfirmed: u64,
}

/// The lines that have text but no separator.
struct Unkeyed {
    first: u64,
    count: u64,
}

impl Tally {
    async fn settle_until(&mut self, pending_max: usize) {
        while self.pending.len() > pending_max {
            self.settle_some().await;
        }
    }

    /// Waits for the oldest pending line, and counts it and those behind it that are settled too.
    async fn settle_some(&mut self) {
        let Some((line, delivery)) = self.pending.front_mut() else { return };
        let mut settled = Some((*line, delivery.await));
        while let Some((line, outcome)) = settled {
            self.pending.pop_front();
            self.count(line, outcome);
            let next = self.pending.front_mut();
            settled = next.and_then(|(line, delivery)| Some((*line, delivery.now_or_never()?)));
        }
    }

    fn count(&mut self, line: u64, outcome: Result<Receipt, Error>) {
        let after_failure = self.failure.as_ref().is_some_and(|(failed, _)| *failed < line);
        self.stored += u64::from(outcome.is_ok());
        self.stored_after_failure += u64::from(outcome.is_ok() && after_failure);
        self.unconfirmed += u64::from(matches!(outcome, Err(Error::Unconfirmed(_))));
        if let (Err(error), false) = (outcome, after_failure) {
            self.fail(line, error.into());
        }
    }

    fn fail(&mut self, line: u64, cause: anyhow::Error) {
        self.failure.take_if(|(failed, _)| line < *failed);
        self.failure.get_or_insert((line, cause));
    }

    fn report(self, args: &Args) -> anyhow::Result<()> {
        let stored = format!("Stored {} in {}", counted(self.stored, "record"), args.topic);
        if let Some((line, cause)) = self.failure {
            let extent = match (line, self.stored_after_failure) {
                (1, 0) => String::new(),
                (_, 0) => format!(": everything before line {line}"),
                (_, later) => format!(": everything before line {line}, and {later} after it"),
            };
            let doubt = match self.unconfirmed {
                0 => String::new(),
                count => format!(" Up to {count} more may be stored, unacknowledged."),
            };
            return Err(anyhow!("line {line}: {cause}\n{stored}{extent}.{doubt}"));
        }

        // The records are stored, so a closed standard error must not make this a failure.
        let note = |text: String| drop(writeln!(io::stderr(), "{text}"));
        if let Some(Unkeyed { first, count }) = self.unkeyed {
            let lines = counted(count, "line");
            note(format!(
                "warning: {lines} had no separator and got no key, first at line {first}"
            ));
        }
        let blank = counted(self.blank, "blank line");
        match self.blank {
            _ if args.quiet => {}
            0 => note(format!("{stored}.")),
            _ if args.skip_blank => note(format!("{stored}, and left out {blank}.")),
            _ => note(format!("{stored}, including {blank} (see --skip-blank).")),
        }
        Ok(())
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
