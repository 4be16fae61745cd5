//! A connection that is opened again when it fails.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout};

use super::backoff::Backoff;
use super::{Connection, Error};
use crate::wire::{Name, Request, v2};

/// What a client needs to know about a topic.
#[derive(Clone, Copy, Debug)]
pub(super) struct TopicShape {
    /// At least 1.
    pub(super) partition_count: u32,
    pub(super) batch_bytes_max: usize,
}

/// The way to a broker. Whoever uses its connection reports how that went, which sets the back-off.
pub(super) struct Link {
    address: Arc<str>,
    connection: Option<Connection>,
    /// Kept here so that a caller who only ever waits briefly still gets connected.
    opening: Option<BoxFuture<'static, Result<Connection, Error>>>,
    backoff: Backoff,
    retry_at: Option<Instant>,
}

impl Link {
    /// A link that connects when it is first used.
    pub(super) fn new(address: &str) -> Self {
        Self {
            address: address.into(),
            connection: None,
            opening: None,
            backoff: Backoff::default(),
            retry_at: None,
        }
    }

    /// A link that has connected at the first try, so that a wrong address is reported at once.
    pub(super) async fn open(address: &str) -> Result<Self, Error> {
        Ok(Self { connection: Some(Connection::open(address).await?), ..Self::new(address) })
    }

    /// A second link to the same broker.
    pub(super) fn another(&self) -> Self {
        Self::new(&self.address)
    }

    /// The connection, after one attempt to open it if there is none. Cancelling it loses nothing.
    pub(super) async fn connection(&mut self) -> Result<&mut Connection, Error> {
        let connection = self.take_connection().await?;
        Ok(self.connection.insert(connection))
    }

    async fn take_connection(&mut self) -> Result<Connection, Error> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let opening = self.opening.get_or_insert_with(|| {
            let (address, retry_at) = (self.address.clone(), self.retry_at.take());
            Box::pin(async move {
                if let Some(retry_at) = retry_at {
                    sleep_until(retry_at).await;
                }
                Connection::open(&address).await
            })
        });
        let opened = opening.await;
        self.opening = None;
        opened
    }

    /// Drops the connection, and with it every reply that is still due.
    pub(super) fn disconnect(&mut self) {
        self.connection = None;
    }

    /// Drops the connection and delays the next.
    pub(super) fn failed(&mut self) {
        self.disconnect();
        self.retry_at = Some(Instant::now() + self.backoff.next_pause());
    }

    pub(super) fn succeeded(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Sends `request`, which must be harmless to repeat, until `read` accepts a reply, an error is
    /// final, or `patience` runs out.
    pub(super) async fn call<R: Request, T>(
        &mut self,
        request: &R,
        patience: Duration,
        read: impl Fn(R::Reply) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut cause = None;
        let attempts = async {
            loop {
                match self.call_once(request).await.and_then(&read) {
                    Err(error) if error.is_retriable() => cause = Some(error),
                    outcome => return outcome,
                }
                self.failed();
            }
        };
        let outcome = timeout(patience, attempts).await.map_err(|_| Error::timed_out(cause))?;
        self.succeeded();
        outcome
    }

    async fn call_once<R: Request>(&mut self, request: &R) -> Result<R::Reply, Error> {
        // Taken out, so that a cancelled call cannot leave its reply for the next to find.
        let mut connection = self.take_connection().await?;
        let reply = connection.call(request).await?;
        self.connection = Some(connection);
        Ok(reply)
    }

    /// Describes `topic`. With `create`, a missing topic is created as a write would create it.
    pub(super) async fn topic_shape(
        &mut self,
        topic: &str,
        create: bool,
        patience: Duration,
    ) -> Result<TopicShape, Error> {
        let request = v2::Metadata { create, topics: Some(vec![Name::from(topic)]) };
        self.call(&request, patience, |reply| {
            Error::check(&reply.status)?;
            let [topic] = &reply.topics[..] else { return Err(Error::mismatched_reply()) };
            Error::check(&topic.status)?;
            Ok(TopicShape {
                partition_count: topic.partition_count.max(1).cast_unsigned(),
                batch_bytes_max: topic.batch_bytes_max.max(0) as usize,
            })
        })
        .await
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Link").field("address", &self.address).finish_non_exhaustive()
    }
}
