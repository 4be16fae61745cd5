//! One client's connection, for any protocol whose replies keep the order of its requests.
//!
//! The reader starts each write as soon as it has arrived, without waiting for the flush of earlier
//! ones. Any other request is served alone, after the writes before it and before those after it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Poll, Waker};

use bytes::Bytes;
use futures_util::future::{poll_immediate, try_join};
use tokio::sync::watch;

use super::frames::{self, BUFFER_BYTES, FrameReader};
use crate::broker::RequestMemory;
use crate::runtime::Reservation;
use crate::runtime::host::Socket;
use crate::wire::Chunks;

const UNANSWERED_COUNT_MAX: usize = 1024;
const UNANSWERED_BYTES_MAX: usize = 16 << 20;
/// Replies that are ready are gathered into one send, up to this size.
const GATHER_BYTES_MAX: usize = 64 << 10;

/// A write is held as received and again in its commit, with some bookkeeping.
pub(super) fn write_cost_bytes(size_bytes: usize) -> usize {
    2 * size_bytes + 512
}

/// The lists of other requests grow this much as they are decoded, served and answered.
const QUERY_COST_FACTOR: usize = 16;

/// What a protocol makes of the first bytes of a frame.
pub(super) enum Framing<P> {
    /// More bytes are needed, up to this many in all.
    Short(usize),
    /// A frame of this size, all included, that appends records.
    Write(usize),
    /// Any other frame, of this size.
    Query(usize),
    /// The stream cannot be followed any further. It is closed, after this reply if there is one.
    Lost(Option<P>),
}

/// Replies on their way out, with the memory that is reserved for them.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) chunks: Chunks,
    pub(super) reservations: Vec<Reservation>,
    /// That of the request being answered. One that waits for other requests must give it up.
    pub(super) request: Option<Reservation>,
}

pub(super) trait Protocol {
    /// A request that has been read and not yet answered.
    type Pending;

    fn framing(&self, start: &[u8]) -> Framing<Self::Pending>;

    /// Takes in a frame, and starts it if it is a write.
    async fn accept(&self, frame: Bytes, reservation: Option<&Reservation>) -> Self::Pending;

    /// Finishes a request and adds its reply to `outbox`, which must not be borrowed while waiting.
    /// An error closes the connection, after the replies before it.
    async fn answer(&self, pending: Self::Pending, outbox: &RefCell<Outbox>) -> io::Result<()>;
}

struct Unanswered<P> {
    pending: P,
    size_bytes: usize,
    is_query: bool,
    reservation: Option<Reservation>,
}

pub(super) struct Connection<'a, P: Protocol> {
    socket: &'a Socket,
    memory: &'a RequestMemory,
    protocol: P,
    queue: RefCell<VecDeque<Unanswered<P::Pending>>>,
    outbox: RefCell<Outbox>,
    /// These count the queue and the request that is being answered.
    unanswered_bytes: Cell<usize>,
    has_query: Cell<bool>,
    paused_reader: Cell<Option<Waker>>,
    is_reading: Cell<bool>,
}

impl<'a, P: Protocol> Connection<'a, P> {
    pub(super) fn new(socket: &'a Socket, memory: &'a RequestMemory, protocol: P) -> Self {
        Self {
            socket,
            memory,
            protocol,
            queue: RefCell::default(),
            outbox: RefCell::default(),
            unanswered_bytes: Cell::new(0),
            has_query: Cell::new(false),
            paused_reader: Cell::default(),
            is_reading: Cell::new(true),
        }
    }

    /// Serves requests until the client has no more, or until `draining` turns true.
    pub(super) async fn serve(
        &self,
        mut frames: FrameReader<'_>,
        mut draining: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let drained = Cell::new(false);
        let read = async {
            let outcome = tokio::select! {
                biased;
                _ = draining.wait_for(|draining| *draining) => {
                    drained.set(true);
                    Ok(())
                }
                outcome = self.read_requests(&mut frames) => outcome,
            };
            self.is_reading.set(false);
            // A client that has only stopped sending still gets its replies.
            outcome.or_else(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => Ok(()),
                _ => Err(error),
            })
        };
        // The writer is polled right after the reader, so the reader never has to wake it.
        try_join(read, self.write_replies(&drained)).await?;
        if !drained.get() || self.socket.has_unread() {
            frames.linger().await;
        }
        Ok(())
    }

    async fn read_requests(&self, frames: &mut FrameReader<'_>) -> io::Result<()> {
        let mut wanted = 1;
        loop {
            self.room_for_request().await;
            let (size_bytes, is_query) = match self.protocol.framing(frames.peek(wanted).await?) {
                Framing::Short(count) => {
                    wanted = count;
                    continue;
                }
                Framing::Write(size_bytes) => (size_bytes, false),
                Framing::Query(size_bytes) => (size_bytes, true),
                Framing::Lost(refusal) => {
                    refusal.into_iter().for_each(|pending| self.enqueue(pending, 0, false, None));
                    return Ok(());
                }
            };
            wanted = 1;
            let cost = match is_query {
                false => Some((self.memory.writes(size_bytes), write_cost_bytes(size_bytes))),
                // One at a time, so a small one fits in what every connection is allowed.
                true if size_bytes <= BUFFER_BYTES => None,
                true => Some((&self.memory.queries, size_bytes * QUERY_COST_FACTOR)),
            };
            let (frame, reservation) = frames.read(size_bytes, cost).await?;
            let pending = self.protocol.accept(frame, reservation.as_ref()).await;
            self.enqueue(pending, size_bytes, is_query, reservation);
        }
    }

    fn enqueue(
        &self,
        pending: P::Pending,
        size_bytes: usize,
        is_query: bool,
        reservation: Option<Reservation>,
    ) {
        self.unanswered_bytes.update(|bytes| bytes + size_bytes);
        self.has_query.set(is_query);
        self.queue.borrow_mut().push_back(Unanswered {
            pending,
            size_bytes,
            is_query,
            reservation,
        });
    }

    async fn room_for_request(&self) {
        poll_fn(|context| {
            if !self.has_query.get()
                && self.unanswered_bytes.get() < UNANSWERED_BYTES_MAX
                && self.queue.borrow().len() < UNANSWERED_COUNT_MAX
            {
                return Poll::Ready(());
            }
            self.paused_reader.set(Some(context.waker().clone()));
            Poll::Pending
        })
        .await;
    }

    async fn write_replies(&self, drained: &Cell<bool>) -> io::Result<()> {
        loop {
            let next = poll_fn(|_| match self.queue.borrow_mut().pop_front() {
                None if self.is_reading.get() => Poll::Pending,
                next => Poll::Ready(next),
            });
            let Some(request) = self.flush_unless_ready(next).await? else { break };

            self.outbox.borrow_mut().request = request.reservation;
            let mut answer = pin!(self.protocol.answer(request.pending, &self.outbox));
            // A query can wait for long, and its client loses nothing by asking again elsewhere.
            let answer = poll_fn(|context| match answer.as_mut().poll(context) {
                Poll::Pending if request.is_query && drained.get() => Poll::Ready(Ok(())),
                poll => poll,
            });
            if let Err(error) = self.flush_unless_ready(answer).await? {
                return self.flush().await.and(Err(error));
            }

            let reservation = self.outbox.borrow_mut().request.take();
            self.outbox.borrow_mut().reservations.extend(reservation);
            self.unanswered_bytes.update(|bytes| bytes - request.size_bytes);
            self.has_query.update(|has_query| has_query && !request.is_query);
            self.paused_reader.take().into_iter().for_each(Waker::wake);
            if self.outbox.borrow().chunks.len() >= GATHER_BYTES_MAX {
                self.flush().await?;
            }
        }
        self.flush().await
    }

    /// Waits for `future`, and first sends what has been gathered if that is a real wait.
    async fn flush_unless_ready<T>(&self, future: impl Future<Output = T>) -> io::Result<T> {
        let mut future = pin!(future);
        if let Some(output) = poll_immediate(&mut future).await {
            return Ok(output);
        }
        self.flush().await?;
        Ok(future.await)
    }

    async fn flush(&self) -> io::Result<()> {
        let buffers = self.outbox.borrow_mut().chunks.take();
        if !buffers.is_empty() {
            frames::send(self.socket, self.memory, buffers).await?;
        }
        self.outbox.borrow_mut().reservations.clear();
        Ok(())
    }
}
