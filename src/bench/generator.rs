//! The loop that drives producers and consumers from one thread.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::{Bytes, BytesMut};

use super::committers::{Committers, Groups};
use super::consumers::{Consumers, Reading};
use super::figures::{Flow, Outcome};
use super::producers::{Limit, Producers, Stream};
use super::protocol::{FetchLimits, Protocol, frame_bytes};
use super::ring::{Event, Ring};

/// How long a broker may keep every request waiting before the run fails.
pub(super) const STALL_MAX: Duration = Duration::from_secs(60);
/// The longest wait between two looks at the clock.
const TICK: Duration = Duration::from_millis(100);
/// Room for a reply whose size is not known yet.
const RECEIVE_BYTES_MIN: usize = 4 << 10;
/// A large reply is taken in steps, so that copying it does not hold up a schedule.
const RECEIVE_BYTES_MAX: usize = 256 << 10;

/// Is told the time, and what has been written, on each turn of the loop.
pub(super) type Watch<'a> = &'a mut dyn FnMut(Duration, &Flow) -> anyhow::Result<()>;

/// What one run does. If it reads, the writing stops when the reading is done.
#[derive(Default)]
pub(super) struct Plan<'a> {
    pub(super) writing: Option<(&'a mut Stream, Limit)>,
    pub(super) reading: Option<Reading<'a>>,
    /// These commit for as long as the rest goes on.
    pub(super) groups: Option<&'a mut Groups>,
}

/// How to reach a server, and what to ask of it.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) address: &'a str,
    pub(super) protocol: &'a dyn Protocol,
    pub(super) fetch_limits: FetchLimits,
    /// Ends a run with an error once it is set.
    pub(super) interrupted: &'a AtomicBool,
}

impl Target<'_> {
    pub(super) fn connect(&self) -> anyhow::Result<TcpStream> {
        let mut socket = connect(self.address)?;
        self.protocol.greet(&mut socket)?;
        Ok(socket)
    }
}

pub(super) fn connect(address: &str) -> anyhow::Result<TcpStream> {
    let socket =
        TcpStream::connect(address).with_context(|| format!("cannot connect to {address}"))?;
    socket.set_read_timeout(Some(STALL_MAX))?;
    Ok(socket)
}

pub(super) struct Generator<'a> {
    interrupted: &'a AtomicBool,
    ring: Ring,
    producers: Option<Producers<'a>>,
    tails: Option<Consumers<'a>>,
    readers: Option<Consumers<'a>>,
    committers: Option<Committers<'a>>,
}

impl<'a> Generator<'a> {
    /// Opens every connection that `plan` needs.
    pub(super) fn connect(target: Target<'a>, plan: Plan<'a>) -> anyhow::Result<Self> {
        let Target { protocol, fetch_limits, interrupted, .. } = target;
        let stream = plan.writing.as_ref().map(|(stream, _)| &**stream);
        let mut links = stream.map_or(0, |stream| stream.shape.producers as usize);
        let mut tails = stream.map(|stream| Consumers::tails(protocol, fetch_limits, stream));
        let mut readers = plan.reading.map(|plan| Consumers::readers(protocol, fetch_limits, plan));
        for consumers in tails.iter_mut().chain(&mut readers) {
            consumers.first_link = links;
            links = consumers.links().end;
        }
        let committers = plan.groups.map(|groups| Committers::new(protocol, groups, links));
        links = committers.as_ref().map_or(links, |committers| committers.links().end);
        let mut ring = Ring::new()?;
        for _ in 0..links {
            let link = ring.add(target.connect()?)?;
            ring.receive(link, BytesMut::with_capacity(RECEIVE_BYTES_MIN), RECEIVE_BYTES_MIN)?;
        }
        let producers = plan.writing.map(|(stream, limit)| Producers::new(protocol, stream, limit));
        Ok(Self { interrupted, ring, producers, tails, readers, committers })
    }

    /// Runs until all that was sent is acknowledged, and every consumer has all of its records.
    pub(super) fn run(mut self, watch: Watch<'_>) -> anyhow::Result<Outcome> {
        for consumers in self.tails.iter().chain(&self.readers) {
            consumers.links().for_each(|link| consumers.fetch(&mut self.ring, link));
        }
        let mut events = Vec::new();
        let mut busy_since = Duration::ZERO;
        // Once this is set, only commits can be outstanding.
        let mut is_done = false;
        let start = Instant::now();
        loop {
            let now = start.elapsed();
            let mut wake = now + TICK;
            if !self.is_waiting() && !is_done {
                busy_since = now;
            }
            if let Some(producers) = &mut self.producers {
                if self.readers.as_ref().is_some_and(Consumers::is_done) {
                    producers.stop(now);
                }
                wake = producers.poll(&mut self.ring, now).map_or(wake, |due| due.min(wake));
                watch(now, &producers.flow)?;
            }
            is_done = !self.is_waiting() && self.producers.as_ref().is_none_or(|p| p.is_done(now));
            if is_done && !self.committers.as_ref().is_some_and(Committers::is_waiting) {
                return Ok(self.outcome(now));
            }
            if !is_done && let Some(committers) = &mut self.committers {
                wake = committers.poll(&mut self.ring, now).map_or(wake, |due| due.min(wake));
            }
            let stall = now.saturating_sub(self.last_progress().max(busy_since));
            ensure!(stall < STALL_MAX, "the server has done nothing for {STALL_MAX:?}");

            self.ring.wait(wake - now, &mut events)?;
            ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
            let now = start.elapsed();
            for event in events.drain(..) {
                let Event::Received { link, inbox } = event else {
                    bail!("the server closed a connection");
                };
                self.handle_received(link, inbox, now)?;
            }
        }
    }

    /// Whether the server owes an acknowledgement or a record.
    fn is_waiting(&self) -> bool {
        let behind = |(producers, tails): (&Producers<'_>, &Consumers<'_>)| {
            tails.flow.records < producers.flow.records * tails.links().len() as u64
        };
        self.producers.as_ref().is_some_and(Producers::is_waiting)
            || self.producers.as_ref().zip(self.tails.as_ref()).is_some_and(behind)
            || self.readers.as_ref().is_some_and(|readers| !readers.is_done())
    }

    /// When the readers last got a record or, once they are done, when anything last happened.
    fn last_progress(&self) -> Duration {
        if let Some(readers) = self.readers.as_ref().filter(|readers| !readers.is_done()) {
            return readers.flow.last;
        }
        let consumed = self.tails.iter().chain(&self.readers).map(|consumers| consumers.flow.last);
        consumed.chain(self.producers.as_ref().map(|p| p.flow.last)).max().unwrap_or_default()
    }

    fn handle_received(
        &mut self,
        link: usize,
        mut inbox: BytesMut,
        now: Duration,
    ) -> anyhow::Result<()> {
        let missing = loop {
            match frame_bytes(&inbox)? {
                Some(size) if size <= inbox.len() => {
                    self.handle_reply(link, inbox.split_to(size).freeze(), now)?;
                }
                Some(size) => break (size - inbox.len()).max(RECEIVE_BYTES_MIN),
                None => break RECEIVE_BYTES_MIN,
            }
        };
        inbox.reserve(missing);
        Ok(self.ring.receive(link, inbox, missing.min(RECEIVE_BYTES_MAX))?)
    }

    fn handle_reply(&mut self, link: usize, frame: Bytes, now: Duration) -> anyhow::Result<()> {
        let mut groups = self.tails.iter_mut().chain(&mut self.readers);
        if let Some(consumers) = groups.find(|consumers| consumers.links().contains(&link)) {
            consumers.handle_reply(link, frame, now)?;
            consumers.fetch(&mut self.ring, link);
        } else if let Some(committers) =
            self.committers.as_mut().filter(|c| c.links().contains(&link))
        {
            committers.handle_reply(link, frame, now)?;
        } else if let Some(producers) = &mut self.producers {
            producers.handle_reply(link, frame, now)?;
        }
        Ok(())
    }

    fn outcome(self, elapsed: Duration) -> Outcome {
        Outcome {
            elapsed,
            written: self.producers.map(|producers| producers.flow).unwrap_or_default(),
            tailed: self.tails.map(|tails| tails.flow).unwrap_or_default(),
            read: self.readers.map(|readers| readers.flow),
            committed: self.committers.map(|committers| committers.flow),
        }
    }
}
