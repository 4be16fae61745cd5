//! Receiving frames that start with their size, and sending replies, without letting a slow or
//! lying client hold memory that others need.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::{Bytes, BytesMut};

use crate::broker::{Broker, BrokerError, Fetch, Fetched, RequestMemory};
use crate::runtime::host::Socket;
use crate::runtime::{self, Budget, Reservation};

/// What a connection may buffer without a reservation. Frames up to this size need no other buffer.
pub(super) const BUFFER_BYTES: usize = 4 << 10;
/// A receive into less room than this is not worth a turn of the ring.
const RECEIVE_BYTES_MIN: usize = 1 << 10;
/// A send copies without a pause, so a larger one would hold up the core's other requests.
const SEND_BYTES_MAX: usize = 256 << 10;

/// How long a large frame may take to arrive, and a reply to be read.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(120);
/// While others wait for memory, a transfer must move a part of its size in each such period.
const CONTENDED_PATIENCE: Duration = Duration::from_secs(1);
const CONTENDED_PERIODS_MAX: usize = 8;
/// How long to discard a refused client's input, so that closing does not destroy the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// Decides when a transfer that holds memory has become too slow.
pub(super) struct Pace<F> {
    /// Whether others are waiting for memory.
    is_contended: F,
    check_at: Duration,
    give_up_at: Duration,
    period_bytes_min: usize,
    moved_bytes: usize,
}

impl<F: Fn() -> bool> Pace<F> {
    pub(super) fn new(is_contended: F, size_bytes: usize) -> Self {
        let period_bytes_min = size_bytes.div_ceil(CONTENDED_PERIODS_MAX);
        let now = runtime::now();
        let (check_at, give_up_at) = (now + CONTENDED_PATIENCE, now + TRANSFER_PATIENCE);
        Self { is_contended, check_at, give_up_at, period_bytes_min, moved_bytes: 0 }
    }

    /// Runs one step of the transfer, which returns how many bytes it moved.
    pub(super) async fn step(
        &mut self,
        step: impl Future<Output = io::Result<usize>>,
    ) -> io::Result<()> {
        let mut step = pin!(step);
        loop {
            if let Some(moved) = runtime::timeout_at(self.check_at, &mut step).await {
                self.moved_bytes += moved?;
                return Ok(());
            }
            let now = runtime::now();
            let is_slow = std::mem::take(&mut self.moved_bytes) < self.period_bytes_min;
            if (is_slow && (self.is_contended)()) || now >= self.give_up_at {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "the client is too slow"));
            }
            self.check_at = now + CONTENDED_PATIENCE;
        }
    }
}

/// Sends all of `buffers`.
pub(super) async fn send(
    socket: &Socket,
    memory: &RequestMemory,
    mut buffers: Vec<Bytes>,
) -> io::Result<()> {
    let mut pace = Pace::new(|| memory.is_contended(), buffers.iter().map(Bytes::len).sum());
    while !buffers.is_empty() {
        pace.step(socket.send(&mut buffers, SEND_BYTES_MAX)).await?;
    }
    Ok(())
}

/// Fetches for a reply on `socket`. When memory is short, it waits until the client reads, and takes
/// only what the kernel will, so that a client that has stopped reading holds none.
pub(super) async fn fetch_for(
    socket: &Socket,
    broker: &Broker,
    memory: &RequestMemory,
    mut fetch: Fetch,
) -> Result<Fetched, BrokerError> {
    if let Some(fetched) = broker.fetch_if_spare(&fetch, &memory.replies).await? {
        return Ok(fetched);
    }
    // If the socket has failed, so will the reply.
    fetch.bytes_max = fetch.bytes_max.min(socket.room_to_send().await.unwrap_or(0));
    broker.fetch(fetch, &memory.replies).await
}

pub(super) struct FrameReader<'a> {
    socket: &'a Socket,
    memory: &'a RequestMemory,
    buffer: BytesMut,
}

impl<'a> FrameReader<'a> {
    pub(super) fn new(socket: &'a Socket, memory: &'a RequestMemory) -> Self {
        Self { socket, memory, buffer: BytesMut::new() }
    }

    /// At least the next `count` bytes, which must fit in [`BUFFER_BYTES`]. They stay unread.
    pub(super) async fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        while self.buffer.len() < count {
            let (filled, capacity) = (self.buffer.len(), self.buffer.capacity());
            if capacity < count.max(filled + RECEIVE_BYTES_MIN)
                && !self.buffer.try_reclaim(BUFFER_BYTES - filled)
            {
                let mut fresh = BytesMut::with_capacity(BUFFER_BYTES);
                fresh.extend_from_slice(&self.buffer);
                self.buffer = fresh;
            }
            self.socket.receive(&mut self.buffer, BUFFER_BYTES - filled).await?;
        }
        Ok(&self.buffer)
    }

    /// The next `size_bytes`, with a reservation of `cost`. Nothing is reserved or allocated until
    /// the client has filled the connection's own buffer.
    pub(super) async fn read(
        &mut self,
        size_bytes: usize,
        cost: Option<(&Budget, usize)>,
    ) -> io::Result<(Bytes, Option<Reservation>)> {
        self.peek(size_bytes.min(BUFFER_BYTES)).await?;
        let reservation = match cost {
            Some((budget, bytes)) => Some(self.reserve(size_bytes, budget, bytes).await?),
            None => None,
        };
        if size_bytes <= self.buffer.len() {
            return Ok((self.buffer.split_to(size_bytes).freeze(), reservation));
        }

        let mut frame = BytesMut::with_capacity(size_bytes);
        frame.extend_from_slice(&self.buffer);
        self.buffer.clear();
        let mut pace = Pace::new(|| self.memory.is_contended(), size_bytes);
        while frame.len() < size_bytes {
            let missing = size_bytes - frame.len();
            pace.step(self.socket.receive(&mut frame, missing)).await?;
        }
        Ok((frame.freeze(), reservation))
    }

    /// When memory is short, a frame gets its share only once the kernel has all of it, so that a
    /// client that stops halfway holds none.
    async fn reserve(
        &self,
        size_bytes: usize,
        budget: &Budget,
        cost_bytes: usize,
    ) -> io::Result<Reservation> {
        if let missing_bytes @ 1.. = size_bytes.saturating_sub(self.buffer.len()) {
            if let Some(reservation) = budget.try_reserve_spare(cost_bytes) {
                return Ok(reservation);
            }
            self.socket.arrived(missing_bytes).await?;
        }
        Ok(budget.reserve(cost_bytes).await)
    }

    /// Ends the connection without a reset, which could make the client lose replies.
    pub(super) async fn linger(&mut self) {
        self.socket.finish_sending();
        let discard = async {
            self.buffer.clear();
            while self.peek(1).await.is_ok() {
                self.buffer.clear();
            }
        };
        runtime::timeout_at(runtime::now() + LINGER, discard).await;
    }
}
