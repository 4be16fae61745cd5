//! The two producers.

use std::sync::Arc;

use super::driver::Shared;
use super::pipeline::Pipeline;
use super::{Error, Invocation};

/// A sender that never has to wait gives way after this much, or on a runtime with one thread
/// nothing would be written until the window is full.
const YIELD_BYTES: usize = 128 << 10;

/// Stores each invocation exactly once, by the producer's id and an offset that the caller gives.
///
/// The server drops an offset that it has stored for this id. So after a crash, send again from
/// the last checkpoint, with the same offsets for the same invocations.
///
/// Sending takes `&mut self`, which keeps two threads from doing so at once. The futures that wait
/// for acknowledgements borrow nothing, and can be awaited anywhere while sending goes on.
#[derive(Debug)]
pub struct ExactlyOnceProducer {
    shared: Arc<Shared>,
    last_sent: Option<u64>,
    unyielded_bytes: usize,
}

impl ExactlyOnceProducer {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, last_sent: None, unyielded_bytes: 0 }
    }

    /// Writes `invocation` to the stream, waiting while the window is full. It is durable only once
    /// it is acknowledged. If this call fails or is cancelled, it is not sent.
    pub async fn send(&mut self, offset: u64, invocation: Invocation<'_>) -> Result<(), Error> {
        if self.unyielded_bytes >= YIELD_BYTES {
            self.unyielded_bytes = 0;
            tokio::task::yield_now().await;
        }
        loop {
            match self.try_send(offset, invocation) {
                Err(Error::NotReady) => self.wait_ready().await?,
                outcome => return outcome,
            }
        }
    }

    /// Like [`Self::send`], but fails with [`Error::NotReady`] where that would wait.
    pub fn try_send(&mut self, offset: u64, invocation: Invocation<'_>) -> Result<(), Error> {
        let message = invocation.to_message(offset);
        let bytes = self.shared.update(|pipeline| {
            let bytes_before = pipeline.buffered_bytes();
            pipeline.push(message).map(|()| pipeline.buffered_bytes() - bytes_before)
        })?;
        self.unyielded_bytes = self.unyielded_bytes.saturating_add(bytes);
        self.last_sent = Some(offset);
        Ok(())
    }

    /// The highest offset that has been sent.
    pub fn last_sent_offset(&self) -> Option<u64> {
        self.last_sent
    }

    /// The highest offset that is durable, with all before it. It stays readable after a failure.
    pub fn last_acknowledged_offset(&self) -> Option<u64> {
        self.shared.lock().pipeline.acknowledged()
    }

    /// Waits until there is a stream with room for another invocation.
    pub async fn wait_ready(&self) -> Result<(), Error> {
        self.shared.wait(Pipeline::check_ready).await
    }

    /// Waits until all that was sent before this call is durable, and gives the highest
    /// acknowledged offset: `None` if nothing was sent.
    pub fn wait_acknowledged(&self) -> impl Future<Output = Result<Option<u64>, Error>> + use<> {
        let waiting = self.last_sent.map(|offset| self.wait_acknowledged_through(offset));
        async move {
            let Some(waiting) = waiting else { return Ok(None) };
            waiting.await.map(Some)
        }
    }

    /// Waits until all up to and including `offset` is durable, and gives the highest acknowledged
    /// offset.
    pub fn wait_acknowledged_through(
        &self,
        offset: u64,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        let shared = self.shared.clone();
        let attempt = move |pipeline: &mut Pipeline| match pipeline.acknowledged() {
            Some(acknowledged) if acknowledged >= offset => Ok(acknowledged),
            _ if pipeline.last_sent() < Some(offset) => Err(Error::NotSent(offset)),
            _ => Err(pipeline.failure().cloned().unwrap_or(Error::NotReady)),
        };
        async move { shared.wait(attempt).await }
    }

    /// Waits until everything is acknowledged, and disconnects. A producer that is only dropped
    /// still sends what it holds for as long as the runtime runs.
    pub async fn close(self) -> Result<(), Error> {
        self.wait_acknowledged().await.map(drop)
    }
}

impl Drop for ExactlyOnceProducer {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.work.notify_one();
    }
}

/// Stores each invocation at least once, and numbers them from 0.
///
/// What is sent again after a lost connection may be stored twice, unless it has an idempotency
/// key. In all else it is like an [`ExactlyOnceProducer`].
#[derive(Debug)]
pub struct Producer(pub(super) ExactlyOnceProducer);

impl Producer {
    /// Writes `invocation` to the stream, waiting while the window is full, and gives its offset.
    /// If this call fails or is cancelled, it is not sent.
    pub async fn send(&mut self, invocation: Invocation<'_>) -> Result<u64, Error> {
        let offset = self.next_offset();
        self.0.send(offset, invocation).await.map(|()| offset)
    }

    /// Like [`Self::send`], but fails with [`Error::NotReady`] where that would wait.
    pub fn try_send(&mut self, invocation: Invocation<'_>) -> Result<u64, Error> {
        let offset = self.next_offset();
        self.0.try_send(offset, invocation).map(|()| offset)
    }

    fn next_offset(&self) -> u64 {
        self.last_sent_offset().map_or(0, |last| last + 1)
    }

    /// The highest offset that has been sent.
    pub fn last_sent_offset(&self) -> Option<u64> {
        self.0.last_sent_offset()
    }

    /// See [`ExactlyOnceProducer::last_acknowledged_offset`].
    pub fn last_acknowledged_offset(&self) -> Option<u64> {
        self.0.last_acknowledged_offset()
    }

    /// Waits until there is a stream with room for another invocation.
    pub async fn wait_ready(&self) -> Result<(), Error> {
        self.0.wait_ready().await
    }

    /// See [`ExactlyOnceProducer::wait_acknowledged`].
    pub fn wait_acknowledged(&self) -> impl Future<Output = Result<Option<u64>, Error>> + use<> {
        self.0.wait_acknowledged()
    }

    /// See [`ExactlyOnceProducer::wait_acknowledged_through`].
    pub fn wait_acknowledged_through(
        &self,
        offset: u64,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        self.0.wait_acknowledged_through(offset)
    }

    /// See [`ExactlyOnceProducer::close`].
    pub async fn close(self) -> Result<(), Error> {
        self.0.close().await
    }
}
