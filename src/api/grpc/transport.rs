//! A socket on the core's ring, in the shape that `h2` reads and writes.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use futures_util::future::LocalBoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::runtime::host::Socket;

/// This much may wait behind the send that is under way. Then nothing more is read either, so a
/// client that provokes answers and takes none cannot make them pile up.
const OUTPUT_BYTES_MAX: usize = 16 << 10;

/// How the connection rations its input.
#[derive(Default)]
pub(super) struct Ration {
    /// What `h2` may still read. At zero a read is pending, and nothing will wake it.
    pub(super) feed_bytes: Cell<usize>,
    /// The size of the next receive.
    pub(super) receive_bytes: Cell<usize>,
}

pub(super) struct Transport<'a> {
    socket: &'a Socket,
    ration: &'a Ration,
    input: BytesMut,
    receiving: Option<LocalBoxFuture<'a, io::Result<BytesMut>>>,
    output: Vec<u8>,
    sending: Option<LocalBoxFuture<'a, io::Result<()>>>,
}

impl<'a> Transport<'a> {
    /// `start` is what has been read from the socket already.
    pub(super) fn new(socket: &'a Socket, ration: &'a Ration, start: &[u8]) -> Self {
        let (input, output) = (start.into(), Vec::new());
        Self { socket, ration, input, receiving: None, output, sending: None }
    }

    fn poll_input(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.input.is_empty() {
            let receiving = self.receiving.get_or_insert_with(|| {
                let (socket, mut buffer) = (self.socket, std::mem::take(&mut self.input));
                let bytes_max = self.ration.receive_bytes.get();
                buffer.reserve(bytes_max);
                Box::pin(
                    async move { socket.receive(&mut buffer, bytes_max).await.and(Ok(buffer)) },
                )
            });
            let received = ready!(receiving.as_mut().poll(context));
            self.receiving = None;
            self.input = received?;
        }
        Poll::Ready(Ok(()))
    }

    /// Sends until no more than `waiting_bytes` are behind the send that is under way.
    fn poll_output(
        &mut self,
        context: &mut Context<'_>,
        waiting_bytes: usize,
    ) -> Poll<io::Result<()>> {
        while self.output.len() > waiting_bytes {
            ready!(self.poll_sent(context))?;
            let (socket, mut buffers) =
                (self.socket, vec![std::mem::take(&mut self.output).into()]);
            self.sending = Some(Box::pin(async move {
                while !buffers.is_empty() {
                    socket.send(&mut buffers, usize::MAX).await?;
                }
                Ok(())
            }));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let sent = ready!(sending.as_mut().poll(context));
        self.sending = None;
        Poll::Ready(sent)
    }
}

impl AsyncRead for Transport<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_output(context, OUTPUT_BYTES_MAX - 1))?;
        let feed_bytes @ 1.. = self.ration.feed_bytes.get() else { return Poll::Pending };
        ready!(self.poll_input(context))?;
        let count = feed_bytes.min(self.input.len()).min(buffer.remaining());
        buffer.put_slice(&self.input[..count]);
        self.input.advance(count);
        self.ration.feed_bytes.set(feed_bytes - count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Transport<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_output(context, OUTPUT_BYTES_MAX - 1))?;
        let count = bytes.len().min(OUTPUT_BYTES_MAX - self.output.len());
        self.output.extend_from_slice(&bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_output(context, 0))?;
        self.poll_sent(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
