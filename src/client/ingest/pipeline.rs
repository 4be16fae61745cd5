//! One producer's flow control and resending, free of I/O.
//!
//! Each invocation is encoded once, onto a tape of gRPC messages. Positions count the tape's bytes
//! from the producer's start. Acknowledgements cut the tape's front, and a new stream rewinds to it.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;

use super::Error;
use crate::proto::ingestion::ingestion_request::Payload;
use crate::proto::ingestion::ingestion_response::Response;
use crate::proto::ingestion::{IngestionInvocation, IngestionRequest, IngestionResponse};
use crate::wire::grpc;

/// What a stream may send before the server has granted anything.
pub(super) const INITIAL_CREDIT_BYTES: i64 = 32 << 10;
const INVOCATION_BYTES_MAX: usize = 32 << 20;
/// The tape is allocated in pieces of this size, so that it is not moved as it grows.
const PIECE_BYTES: usize = 64 << 10;
/// A stream that owes progress for this long is taken for lost.
const SILENCE_MAX: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) buffer_bytes_max: usize,
    pub(super) retry_timeout: Duration,
}

/// An invocation that is not acknowledged.
#[derive(Clone, Copy, Debug)]
struct Entry {
    offset: u64,
    /// What it takes of the window.
    cost_bytes: u32,
    /// The position after it.
    end: u64,
}

/// How far the current stream has come.
#[derive(Debug)]
struct Stream {
    /// One invocation may overdraw it.
    credit_bytes: i64,
    /// How many of the entries have been paid for.
    admitted: usize,
    /// The position up to which the transport has the tape.
    written: u64,
    opened_at: Duration,
}

/// Call `handle_open` for each new stream, and then `poll_write` after each `push` and
/// `handle_response`. Times count from any fixed start.
#[derive(Debug)]
pub(super) struct Pipeline {
    limits: Limits,
    entries: VecDeque<Entry>,
    /// The tape is these pieces, each with the position after it, and then `tail`.
    pieces: VecDeque<(u64, Bytes)>,
    tail: BytesMut,
    /// The positions of the tape's ends.
    front: u64,
    back: u64,
    stream: Option<Stream>,
    last_sent: Option<u64>,
    acknowledged: Option<u64>,
    /// A caller has found the producer not ready, and it has not been ready since.
    is_wanted: bool,
    /// The first tick that found it busy since it last made progress.
    stalled_at: Option<Duration>,
    /// What ended the last stream, if there has been no progress since.
    setback: Option<Error>,
    failure: Option<Error>,
}

impl Pipeline {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            entries: VecDeque::new(),
            pieces: VecDeque::new(),
            tail: BytesMut::new(),
            front: 0,
            back: 0,
            stream: None,
            last_sent: None,
            acknowledged: None,
            is_wanted: false,
            stalled_at: None,
            setback: None,
            failure: None,
        }
    }

    pub(super) fn last_sent(&self) -> Option<u64> {
        self.last_sent
    }

    pub(super) fn acknowledged(&self) -> Option<u64> {
        self.acknowledged
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        (self.back - self.front) as usize
    }

    /// Whether it needs something of the server.
    pub(super) fn is_busy(&self) -> bool {
        self.is_wanted || !self.entries.is_empty()
    }

    /// Whether the transport has been given all that it may have.
    pub(super) fn is_drained(&self) -> bool {
        self.stream.as_ref().is_none_or(|stream| stream.written == self.admitted_end(stream))
    }

    fn admitted_end(&self, stream: &Stream) -> u64 {
        stream.admitted.checked_sub(1).map_or(self.front, |last| self.entries[last].end)
    }

    /// Credit is left only once every entry is admitted, so nothing overtakes a resend.
    fn has_room(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.credit_bytes > 0)
            && self.buffered_bytes() < self.limits.buffer_bytes_max.max(1)
    }

    /// Succeeds if `push` would take an invocation now.
    pub(super) fn check_ready(&mut self) -> Result<(), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.is_wanted = !self.has_room();
        if self.is_wanted { Err(Error::NotReady) } else { Ok(()) }
    }

    pub(super) fn push(&mut self, invocation: IngestionInvocation) -> Result<(), Error> {
        let (offset, cost_bytes) = (invocation.offset, invocation.encoded_len());
        if let Some(last_sent) = self.last_sent.filter(|&last_sent| offset <= last_sent) {
            return Err(Error::OffsetNotIncreasing { offset, last_sent });
        }
        if cost_bytes > INVOCATION_BYTES_MAX {
            return Err(Error::TooLarge(cost_bytes));
        }
        self.check_ready()?;

        // The request's tag and length take no more than a prefix does.
        let bytes_max = cost_bytes + 2 * grpc::PREFIX_BYTES;
        if self.tail.capacity() - self.tail.len() < bytes_max {
            self.seal_tail();
            self.tail = BytesMut::with_capacity(bytes_max.max(PIECE_BYTES));
        }
        let bytes_before = self.tail.len();
        let request = IngestionRequest { payload: Some(Payload::Invocation(invocation)) };
        grpc::put_message(&mut self.tail, &request);
        self.back += (self.tail.len() - bytes_before) as u64;
        self.entries.push_back(Entry { offset, cost_bytes: cost_bytes as u32, end: self.back });
        self.last_sent = Some(offset);
        self.admit();
        Ok(())
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.pieces.push_back((self.back, self.tail.split().freeze()));
        }
    }

    /// Spends the credit on the entries that this stream has not had.
    fn admit(&mut self) {
        let Some(stream) = &mut self.stream else { return };
        while let Some(entry) = self.entries.get(stream.admitted)
            && stream.credit_bytes > 0
        {
            stream.credit_bytes -= i64::from(entry.cost_bytes);
            stream.admitted += 1;
        }
        self.is_wanted &= !self.has_room();
        if !self.is_busy() {
            self.note_progress();
        }
    }

    fn note_progress(&mut self) {
        (self.stalled_at, self.setback) = (None, None);
    }

    /// The next bytes for the stream: many messages, if there are many.
    pub(super) fn poll_write(&mut self) -> Option<Bytes> {
        let stream = self.stream.as_ref()?;
        let (from, to) = (stream.written, self.admitted_end(stream));
        if from == to {
            return None;
        }
        self.seal_tail();
        let (end, piece) = &self.pieces[self.pieces.partition_point(|(end, _)| *end <= from)];
        let (start, to) = (end - piece.len() as u64, to.min(*end));
        self.stream.as_mut()?.written = to;
        Some(piece.slice((from - start) as usize..(to - start) as usize))
    }

    pub(super) fn handle_open(&mut self, now: Duration) {
        let (credit_bytes, written) = (INITIAL_CREDIT_BYTES, self.front);
        self.stream = Some(Stream { credit_bytes, admitted: 0, written, opened_at: now });
        self.admit();
    }

    /// An error is the end of the stream, to be passed to `handle_disconnect`.
    pub(super) fn handle_response(&mut self, response: IngestionResponse) -> Result<(), Error> {
        if let Some(offset) = response.last_committed {
            self.acknowledge(offset);
        }
        match (response.response, &mut self.stream) {
            (Some(Response::Error(error)), _) => {
                let (kind, offset) = (error.kind(), error.invocation_offset);
                return Err(Error::Refused { kind, offset, message: error.message });
            }
            (Some(Response::WindowUpdate(update)), Some(stream)) => {
                stream.credit_bytes =
                    stream.credit_bytes.saturating_add(update.increment_bytes.into());
            }
            _ => {}
        }
        self.admit();
        Ok(())
    }

    /// Lets go of the entries up to `offset`, but of none that this stream has not carried.
    fn acknowledge(&mut self, offset: u64) {
        let Some(stream) = &mut self.stream else { return };
        let count = self.entries.partition_point(|e| e.offset <= offset && e.end <= stream.written);
        let Some(last) = self.entries.drain(..count).next_back() else { return };
        stream.admitted -= count;
        (self.front, self.acknowledged) = (last.end, Some(last.offset));
        self.pieces.drain(..self.pieces.partition_point(|(end, _)| *end <= last.end));
        if let Some((end, piece)) = self.pieces.front_mut() {
            piece.advance(piece.len() - (*end - last.end) as usize);
        }
        self.note_progress();
    }

    pub(super) fn handle_disconnect(&mut self, cause: Error) {
        self.stream = None;
        if cause.is_retriable() { self.setback = Some(cause) } else { self.fail(cause) }
    }

    /// Fails the producer once the retry timeout has passed without progress.
    pub(super) fn handle_tick(&mut self, now: Duration) {
        if self.is_busy() && now - *self.stalled_at.get_or_insert(now) >= self.limits.retry_timeout
        {
            let cause = self.setback.take().map(Box::new);
            self.fail(Error::TimedOut(cause));
        }
    }

    /// Whether the stream should be given up for a new one.
    pub(super) fn is_silent(&self, now: Duration) -> bool {
        let since = self.stalled_at.zip(self.stream.as_ref());
        since.is_some_and(|(stalled_at, stream)| {
            now - stalled_at.max(stream.opened_at) >= SILENCE_MAX
        })
    }

    /// Ends the producer. The first failure stays.
    pub(super) fn fail(&mut self, cause: Error) {
        let failure = self.failure.take().or(Some(cause));
        let Self { last_sent, acknowledged, limits, .. } = *self;
        *self = Self { last_sent, acknowledged, failure, ..Self::new(limits) };
    }
}
