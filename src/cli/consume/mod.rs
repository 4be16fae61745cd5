//! `streamflow consume`: one line for each record.

mod group;

use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use serde_json::value::RawValue;

use super::OutputError;
use super::native::{Broker, CONNECT_HINT, block_on, parse_separator};
use crate::client::{Consumer, ConsumerConfig, Message, Seek};
use crate::decode::Format;
use crate::record::json::{Decoding, Fields};

const POLL_RECORDS_MAX: usize = 4096;
const OUTPUT_BUFFER_BYTES: usize = 256 << 10;
/// The most JSON that one decoded value may take.
const DECODED_BYTES_MAX: usize = 256 << 20;
/// How often `--follow` looks for partitions that were added.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Records keep their order within a partition, and so within a key, but not across partitions.

Examples:
  streamflow consume orders --key-separator :
  streamflow consume orders --from end --follow --json
  streamflow consume otlp_metrics --decode otlp-metrics
  streamflow consume orders --group kitchen --follow
  streamflow consume orders --from 2026-01-31T09:00:00+01:00 --limit 10")]
pub(super) struct Args {
    /// The topic
    topic: String,
    /// Where to begin in each partition: start, end, an offset, or an RFC 3339 time
    #[arg(long, value_name = "PLACE", default_value = "start", value_parser = parse_place)]
    from: Seek,
    /// Share the topic with this consumer group, resume from its offsets, and commit what is printed.
    /// --from then applies only to partitions without a committed offset
    #[arg(short, long, value_name = "NAME")]
    group: Option<String>,
    /// How long the group waits for this member if it dies, from 500ms to 30m
    #[arg(long, value_name = "TIME", default_value = "10s", requires = "group")]
    #[arg(value_parser = humantime::parse_duration)]
    session_timeout: Duration,
    /// Read only this partition
    #[arg(short, long, value_name = "N")]
    partition: Option<u32>,
    /// Wait for new records, rather than stop where the topic ends now
    #[arg(short, long)]
    follow: bool,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Print a record's key and this before its value (\t is a tab)
    #[arg(short = 's', long, value_name = "TEXT", value_parser = parse_separator)]
    key_separator: Option<String>,
    /// Print each record as a JSON object, with all its fields
    #[arg(long, conflicts_with = "key_separator")]
    json: bool,
    /// Take each value to be this, and print it as JSON
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    decode: Option<Format>,
    #[command(flatten)]
    broker: Broker,
}

pub(super) fn parse_place(text: &str) -> Result<Seek, &'static str> {
    match (&*text.to_ascii_lowercase(), text.parse(), text.parse::<jiff::Timestamp>()) {
        ("start" | "earliest", ..) => Ok(Seek::Start),
        ("end" | "latest", ..) => Ok(Seek::End),
        (_, Ok(offset @ 0..), _) => Ok(Seek::Offset(offset)),
        (.., Ok(time)) => Ok(Seek::TimeMs(time.as_millisecond())),
        _ => Err(
            "expected start, end, an offset, or a time with a zone such as 2026-01-31T09:00:00Z",
        ),
    }
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    block_on(async {
        let connected = Consumer::connect_with(&args.broker.address, args.config()).await;
        let mut consumer = connected.context(CONNECT_HINT)?;
        let count = consumer.partition_count(&args.topic).await?;
        let spans = args.spans(&mut consumer, count).await?;
        if let Some(group) = &args.group {
            drop(consumer);
            return group::run(&args, group, spans).await;
        }
        let mut ends = vec![i64::MAX; count as usize];
        for Span { partition, start, end } in spans {
            consumer.seek(&args.topic, partition, start);
            if !args.follow {
                ends[partition as usize] = end;
            }
        }
        Download { args: &args, consumer, ends }.print_all().await
    })
}

/// A partition to read: where `--from` is in it, and where it ended when the command started.
struct Span {
    partition: u32,
    start: i64,
    end: i64,
}

fn output() -> impl Write {
    BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout().lock())
}

impl Args {
    fn config(&self) -> ConsumerConfig {
        ConsumerConfig { retry_timeout: self.broker.timeout, ..Default::default() }
    }

    async fn spans(&self, consumer: &mut Consumer, count: u32) -> anyhow::Result<Vec<Span>> {
        let partitions = match self.partition {
            Some(partition) if partition >= count => {
                bail!(crate::client::Error::NoSuchPartition { partition, partition_count: count })
            }
            Some(partition) => vec![partition],
            None => Vec::from_iter(0..count),
        };
        let starts = consumer.offsets(&self.topic, &partitions, self.from).await?;
        let ends = consumer.offsets(&self.topic, &partitions, Seek::End).await?;
        if let (Seek::Offset(offset), Some(&end)) = (self.from, ends.iter().max())
            && offset > end
        {
            bail!("offset {offset} is past the end: the next record gets offset {end} at most");
        }
        // One offset for all partitions can lie past the end of the shorter ones.
        let span = |((partition, start), end)| Span { partition, start: i64::min(start, end), end };
        Ok(partitions.into_iter().zip(starts).zip(ends).map(span).collect())
    }

    /// Prints and flushes `messages`, and returns how many they were.
    fn print_all<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Message>,
        output: &mut impl Write,
    ) -> anyhow::Result<usize> {
        let mut count = 0;
        for message in messages {
            let decoded = self.decoded(message)?;
            let value = decoded.as_ref().map(|json| json.get().as_bytes());
            self.print(message, value.or(message.value.as_deref()), output)
                .map_err(OutputError::from)?;
            count += 1;
        }
        output.flush().map_err(OutputError::from)?;
        Ok(count)
    }

    /// What a line of text has in place of the value. Unlike `--json`, it has no room for an error.
    fn decoded(&self, message: &Message) -> anyhow::Result<Option<Box<RawValue>>> {
        let (Some(format), Some(value), false) = (self.decode, &message.value, self.json) else {
            return Ok(None);
        };
        let Message { partition, offset, .. } = message;
        format.to_json(value, DECODED_BYTES_MAX).map(Some).map_err(|error| {
            anyhow!("offset {offset} of partition {partition}: {error}. With --json, such a value is printed as it is stored")
        })
    }

    fn print(
        &self,
        message: &Message,
        value: Option<&[u8]>,
        output: &mut impl Write,
    ) -> io::Result<()> {
        if self.json {
            let decoding =
                self.decode.map(|format| Decoding { format, json_bytes_max: DECODED_BYTES_MAX });
            serde_json::to_writer(&mut *output, &Fields { decoding, ..message.fields() })?;
        } else {
            if let (Some(key), Some(separator)) = (&message.key, &self.key_separator) {
                output.write_all(key)?;
                output.write_all(separator.as_bytes())?;
            }
            output.write_all(value.unwrap_or_default())?;
        }
        output.write_all(b"\n")
    }
}

struct Download<'a> {
    args: &'a Args,
    consumer: Consumer,
    /// Where to stop, by partition number.
    ends: Vec<i64>,
}

impl Download<'_> {
    async fn print_all(&mut self) -> anyhow::Result<()> {
        let mut output = output();
        let mut left = self.args.limit.unwrap_or(usize::MAX);
        let mut refreshed_at = Instant::now();
        while left > 0 && self.unassign_finished() {
            let messages = self.consumer.poll(POLL_RECORDS_MAX, REFRESH_INTERVAL).await?;
            let wanted = messages.iter().filter(|message| self.is_wanted(message));
            left -= self.args.print_all(wanted.take(left), &mut output)?;
            if self.args.follow && refreshed_at.elapsed() >= REFRESH_INTERVAL {
                self.assign_added().await?;
                refreshed_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Returns whether any partition is left.
    fn unassign_finished(&mut self) -> bool {
        let finished = self.consumer.positions().filter_map(|(_, partition, position)| {
            (position >= self.ends[partition as usize]).then_some(partition)
        });
        for partition in Vec::from_iter(finished) {
            self.consumer.unassign(&self.args.topic, partition);
        }
        self.consumer.positions().next().is_some()
    }

    async fn assign_added(&mut self) -> anyhow::Result<()> {
        let (topic, known) = (&self.args.topic, self.ends.len() as u32);
        let count = self.consumer.partition_count(topic).await?;
        if self.args.partition.is_none() && count > known {
            self.consumer.assign(topic, known..count, Seek::Start).await?;
            self.ends.resize(count as usize, i64::MAX);
        }
        Ok(())
    }

    fn is_wanted(&self, message: &Message) -> bool {
        let first = if let Seek::Offset(offset) = self.args.from { offset } else { 0 };
        (first..self.ends[message.partition as usize]).contains(&message.offset)
    }
}
