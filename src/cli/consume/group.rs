//! `streamflow consume --group`: prints, flushes and then commits.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use super::{Args, POLL_RECORDS_MAX, Span, output};
use crate::client::{GroupConfig, GroupConsumer};

/// How often an idle consumer looks for a signal, and at how far the others are.
const POLL_WAIT: Duration = Duration::from_millis(100);
/// How long it waits for other members before it says so.
const NOTICE_DELAY: Duration = Duration::from_secs(3);

pub(super) async fn run(args: &Args, group: &str, spans: Vec<Span>) -> anyhow::Result<()> {
    let stop = stop_flag().context("cannot handle signals")?;
    let config = GroupConfig { session_timeout: args.session_timeout, consumer: args.config() };
    let mut consumer = GroupConsumer::connect_with(&args.broker.address, group, config).await?;
    let joined = match args.partition {
        Some(partition) => consumer.assign(&args.topic, [partition], args.from).await,
        None => consumer.subscribe(&[&args.topic], args.from).await,
    };
    joined.with_context(|| format!("cannot read for group {group:?}"))?;

    let mut member = Member { args, consumer, unfinished: spans, notice: Notice::NotWaiting };
    let printed = member.print_all(&stop).await;
    let left = member.consumer.close().await.context("cannot leave the group");
    printed.and(left)
}

/// Set by SIGINT and SIGTERM. A second SIGINT ends the process, which may be stuck writing.
fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, stop.clone())?;
    flag::register(SIGINT, stop.clone())?;
    flag::register(SIGTERM, stop.clone())?;
    Ok(stop)
}

/// Whether the user has been told that the command waits for other members.
enum Notice {
    NotWaiting,
    DueAt(Instant),
    Given,
}

struct Member<'a> {
    args: &'a Args,
    consumer: GroupConsumer,
    /// The partitions that the group is not yet known to have read, in order.
    unfinished: Vec<Span>,
    notice: Notice,
}

impl Member<'_> {
    async fn print_all(&mut self, stop: &AtomicBool) -> anyhow::Result<()> {
        let mut output = output();
        let mut left = self.args.limit.unwrap_or(usize::MAX);
        while left > 0 && !stop.load(Ordering::Relaxed) && !self.is_finished().await? {
            // A commit covers all that was polled, so none of that may go unprinted.
            let messages = self.consumer.poll(left.min(POLL_RECORDS_MAX), POLL_WAIT).await?;
            left -= self.args.print_all(&messages, &mut output)?;
            match self.consumer.commit().await {
                Err(error) if error.is_fenced() && self.consumer.is_rebalancing() => {
                    tell(format_args!("warning: some records will be delivered again: {error}"));
                }
                outcome => outcome.context(COMMIT_FAILED)?,
            }
        }
        self.consumer.commit().await.context(COMMIT_FAILED)
    }

    /// Whether the whole group has read what there was at the start. This member's own partitions
    /// do not tell, since more may be on their way to it.
    async fn is_finished(&mut self) -> anyhow::Result<bool> {
        if self.args.follow {
            return Ok(false);
        }
        let is_behind = |(_, partition, position): (&str, u32, i64)| {
            let found = self.unfinished.binary_search_by_key(&partition, |span| span.partition);
            found.is_ok_and(|index| position < self.unfinished[index].end)
        };
        if self.consumer.positions().any(is_behind) {
            return Ok(false);
        }
        let partitions = Vec::from_iter(self.unfinished.iter().map(|span| span.partition));
        let mut committed =
            self.consumer.committed(&self.args.topic, &partitions).await?.into_iter();
        self.unfinished.retain(|span| committed.next().flatten().unwrap_or(span.start) < span.end);
        match self.notice {
            Notice::NotWaiting => self.notice = Notice::DueAt(Instant::now() + NOTICE_DELAY),
            Notice::DueAt(at) if at <= Instant::now() && !self.unfinished.is_empty() => {
                tell("waiting for other members to commit or hand over their partitions");
                self.notice = Notice::Given;
            }
            _ => {}
        }
        Ok(self.unfinished.is_empty())
    }
}

const COMMIT_FAILED: &str = "cannot commit, so some records may be delivered again";

fn tell(text: impl std::fmt::Display) {
    // A closed standard error is no reason to stop.
    let _ = writeln!(io::stderr(), "{text}");
}
