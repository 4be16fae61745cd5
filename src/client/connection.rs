//! One pipelined connection to a broker.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

use super::Error;
use crate::wire::{self, Chunks, FrameHeader, Request, v2};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the broker lets a fetch wait.
const SILENCE_MAX: Duration = Duration::from_secs(40);
const REPLY_BYTES_MAX: usize = 64 << 20;
const READ_BYTES_MIN: usize = 4 << 10;
const WRITE_SLICES_MAX: usize = 64;

/// A connection on which many requests can be under way. Replies come in the order of their requests.
///
/// It has no task of its own and never reconnects. After an error, drop it.
///
/// ```no_run
/// use streamflow::client::Connection;
/// use streamflow::wire::v2::Metadata;
///
/// # async fn example() -> Result<(), streamflow::client::Error> {
/// let mut connection = Connection::open("127.0.0.1:9092").await?;
/// connection.send(&Metadata { create: false, topics: Some(vec!["orders".into()]) })?;
/// connection.send(&Metadata { create: false, topics: None })?;
/// let orders = connection.receive::<Metadata>().await?;
/// let all = connection.receive::<Metadata>().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Connection {
    address: Arc<str>,
    socket: TcpStream,
    encoder: Chunks,
    unwritten: VecDeque<Bytes>,
    unread: BytesMut,
    unanswered: usize,
    /// When bytes last moved. A slow transfer is no failure, but silence is.
    progress_at: Instant,
}

impl Connection {
    /// Connects to `HOST:PORT` and greets the broker there.
    pub async fn open(address: &str) -> Result<Self, Error> {
        let address = Arc::from(address);
        let opened = timeout(OPEN_TIMEOUT, Self::greet(&address)).await;
        opened.unwrap_or_else(|_| Err(failure(&address, silence())))
    }

    async fn greet(address: &Arc<str>) -> Result<Self, Error> {
        let socket = TcpStream::connect(&**address).await.map_err(|e| failure(address, e))?;
        socket.set_nodelay(true).map_err(|error| failure(address, error))?;
        let mut connection = Self {
            address: address.clone(),
            socket,
            encoder: Chunks::default(),
            unwritten: VecDeque::new(),
            unread: BytesMut::new(),
            unanswered: 0,
            progress_at: Instant::now(),
        };
        let client = concat!("streamflow-rust/", env!("CARGO_PKG_VERSION")).into();
        Error::check(&connection.call(&v2::Hello { client }).await?.status)?;
        Ok(connection)
    }

    /// Sends `request` and waits for its reply. Every earlier reply must have been received.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Reply, Error> {
        self.send(request)?;
        self.receive::<R>().await
    }

    /// Writes as much of `request` as the socket takes at once. [`Self::receive`] writes the rest.
    pub fn send<R: Request>(&mut self, request: &R) -> Result<(), Error> {
        wire::encode_request(&mut self.encoder, request);
        self.unwritten.extend(self.encoder.take());
        self.unanswered += 1;
        self.write().map_err(|error| failure(&self.address, error))
    }

    /// Waits for the reply to the oldest unanswered request, which must be an `R`. With none, waits
    /// for the connection to fail. Cancelling it loses nothing.
    pub async fn receive<R: Request>(&mut self) -> Result<R::Reply, Error> {
        loop {
            let frame_bytes = self.frame_bytes::<R>()?;
            let missing_bytes = frame_bytes.saturating_sub(self.unread.len());
            if missing_bytes == 0 {
                self.unanswered -= 1;
                let mut payload = self.unread.split_to(frame_bytes).freeze();
                payload.advance(FrameHeader::BYTES);
                return wire::decode(payload, usize::MAX)
                    .map_err(|cause| Error::Protocol(cause.to_string()));
            }
            if self.unread.capacity() < frame_bytes {
                self.unread.reserve(missing_bytes + READ_BYTES_MIN);
            }
            let transferred = if self.unanswered == 0 {
                self.transfer().await
            } else {
                let limited = timeout_at(self.progress_at + SILENCE_MAX, self.transfer()).await;
                limited.unwrap_or_else(|_| Err(silence()))
            };
            transferred.map_err(|error| failure(&self.address, error))?;
        }
    }

    /// The error for giving up on a reply.
    pub(super) fn silent(&self) -> Error {
        failure(&self.address, silence())
    }

    /// The size of the next frame, or of a header while that is incomplete.
    fn frame_bytes<R: Request>(&self) -> Result<usize, Error> {
        let Some(header) = FrameHeader::peek(&self.unread) else {
            return Ok(FrameHeader::BYTES);
        };
        let expected = self.unanswered > 0 && (header.key, header.version) == (R::KEY, R::VERSION);
        match header.payload_bytes() {
            Some(bytes @ ..=REPLY_BYTES_MAX) if expected => Ok(FrameHeader::BYTES + bytes),
            _ => Err(Error::Protocol(format!(
                "{} sent \"{}\"",
                self.address,
                self.unread[..FrameHeader::BYTES].escape_ascii()
            ))),
        }
    }

    /// Waits until some bytes can move, in either direction. A broker whose replies are not read
    /// stops reading, so writing must never hold up reading.
    async fn transfer(&mut self) -> io::Result<()> {
        let (mut reader, writer) = self.socket.split();
        tokio::select! {
            biased;
            read = reader.read_buf(&mut self.unread) => {
                self.progress_at = Instant::now();
                match read? {
                    0 => Err(io::Error::other("the connection was closed by the other side")),
                    _ => Ok(()),
                }
            }
            writable = writer.writable(), if !self.unwritten.is_empty() => {
                writable.and_then(|()| self.write())
            }
        }
    }

    fn write(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            let chunks = self.unwritten.iter().take(WRITE_SLICES_MAX);
            let slices: Vec<_> = chunks.map(|chunk| IoSlice::new(chunk)).collect();
            let mut written = match self.socket.try_write_vectored(&slices) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                written => written?,
            };
            self.progress_at = Instant::now();
            while let Some(chunk) = self.unwritten.pop_front_if(|chunk| chunk.len() <= written) {
                written -= chunk.len();
            }
            if let Some(chunk) = self.unwritten.front_mut() {
                chunk.advance(written);
            }
        }
        Ok(())
    }
}

fn failure(address: &Arc<str>, cause: io::Error) -> Error {
    Error::Connection { address: address.clone(), cause: Arc::new(cause) }
}

fn silence() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it does not answer")
}
