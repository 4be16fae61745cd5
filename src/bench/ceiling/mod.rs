//! The ceiling: the least that a server can do and still acknowledge only what is on the device.
//!
//! It receives PRODUCE frames, checks each batch's checksum, writes the frames and replies. Whatever
//! arrives during one write forms the next. It keeps no index and cannot read, and it serves only
//! the generator that started it.

mod commit;
mod frames;
mod segments;

use std::io::Write;
use std::mem;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::BytesMut;

use self::commit::{Commit, Pool};
use self::segments::Segments;
use super::protocol::{Dialect, frame_bytes};
use super::ring::{Event, Ring};
use crate::wire::{self, ApiKey, Chunks, FrameHeader, v2};

/// How much to receive while the next frame's size is not known.
const RECEIVE_BYTES: usize = 32 << 10;
const IDLE: Duration = Duration::from_secs(60);

/// Serves until the process is killed.
pub(super) fn serve(directory: &Path, dialect: Dialect) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut ceiling = Ceiling {
        dialect,
        ring: Ring::new()?,
        segments: Segments::new(directory)?,
        pool: Pool::default(),
        open: Commit::default(),
        writing: Commit::default(),
        next_offset: 0,
    };
    writeln!(std::io::stdout(), "listening on {}", listener.local_addr()?)?;
    ceiling.ring.listen(listener)?;
    let mut events = Vec::new();
    loop {
        let timeout = if ceiling.can_write() { Duration::ZERO } else { IDLE };
        ceiling.ring.wait(timeout, &mut events)?;
        // Replies leave before the next write starts, and what arrives meanwhile joins that write.
        let replying = events.iter().any(|event| matches!(event, Event::Written { .. }));
        events.drain(..).try_for_each(|event| ceiling.handle(event))?;
        if ceiling.can_write() && !replying {
            ceiling.write()?;
        }
    }
}

struct Ceiling {
    dialect: Dialect,
    ring: Ring,
    segments: Segments,
    pool: Pool,
    /// Collects what arrives.
    open: Commit,
    /// Has requests while its write is in flight.
    writing: Commit,
    /// There are no partitions, so an offset only counts batches.
    next_offset: i64,
}

impl Ceiling {
    fn handle(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Accepted { link } => {
                self.ring.receive(link, self.pool.take(RECEIVE_BYTES), RECEIVE_BYTES)?;
            }
            Event::Received { link, inbox } => self.handle_received(link, inbox)?,
            Event::Written { buffers } => {
                self.writing.recycle(buffers, &mut self.pool);
                self.reply();
            }
            Event::Closed => {}
        }
        Ok(())
    }

    fn can_write(&self) -> bool {
        self.writing.requests.is_empty() && !self.open.requests.is_empty()
    }

    fn write(&mut self) -> anyhow::Result<()> {
        mem::swap(&mut self.open, &mut self.writing);
        let buffers = self.writing.seal();
        let length = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        let (file, position) = self.segments.reserve(length)?;
        Ok(self.ring.write_durably(file, position, buffers)?)
    }

    fn handle_received(&mut self, link: usize, mut inbox: BytesMut) -> anyhow::Result<()> {
        let mut whole = 0;
        let next_frame_bytes = loop {
            match frame_bytes(&inbox[whole..])? {
                Some(size) if whole + size <= inbox.len() => {
                    self.handle_frame(link, &inbox[whole..whole + size])?;
                    whole += size;
                }
                size => break size.unwrap_or_default(),
            }
        };
        // A large frame is received to its end and no further, so that it can be written in place.
        let capacity = next_frame_bytes.max(RECEIVE_BYTES);
        inbox = self.open.absorb(inbox, whole, &mut self.pool);
        inbox = self.pool.grow(inbox, capacity);
        let bytes_max = capacity - inbox.len();
        Ok(self.ring.receive(link, inbox, bytes_max)?)
    }

    fn handle_frame(&mut self, link: usize, frame: &[u8]) -> anyhow::Result<()> {
        let header = FrameHeader::peek(frame).context("a frame has no header")?;
        if header.key == ApiKey::HELLO {
            let mut chunks = Chunks::default();
            wire::encode(&mut chunks, header.key, header.version, &v2::Welcome::default());
            chunks.take().iter().for_each(|chunk| self.ring.outbox(link).share(chunk));
            return Ok(());
        }
        ensure!(header.key == ApiKey::PRODUCE, "the ceiling only takes writes");
        let batches = frames::check_batches(self.dialect, &frame[FrameHeader::BYTES..])
            .context("a request is damaged")?;
        self.open.requests.push((link, batches));
        Ok(())
    }

    /// Queues a reply to each request that was written.
    fn reply(&mut self) {
        for (link, batches) in self.writing.requests.drain(..) {
            let offsets = self.next_offset..self.next_offset + i64::from(batches);
            self.next_offset = offsets.end;
            frames::put_reply(self.dialect, self.ring.outbox(link), offsets);
        }
    }
}
