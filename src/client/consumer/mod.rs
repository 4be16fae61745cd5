//! Reading records.

mod assignment;
mod group;
mod message;
mod offsets;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::time::{Instant, timeout};

use self::assignment::Assignment;
pub use self::group::{GroupConfig, GroupConsumer};
pub use self::message::Message;
use super::Error;
use super::link::Link;
use crate::wire::{Name, v2};

/// How long the broker holds a fetch that finds nothing. Polls come and go meanwhile.
const FETCH_WAIT: Duration = Duration::from_secs(10);

/// A consumer's settings.
#[derive(Clone, Copy, Debug)]
pub struct ConsumerConfig {
    /// How much one fetch asks for. The broker sends at most 8 MiB, or one batch. 2 MiB.
    pub fetch_bytes_max: usize,
    /// How long an unreachable broker is tried before a call fails. 30 seconds.
    pub retry_timeout: Duration,
}

impl Default for ConsumerConfig {
    fn default() -> Self {
        Self { fetch_bytes_max: 2 << 20, retry_timeout: Duration::from_secs(30) }
    }
}

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seek {
    /// The first record that is still stored.
    Start,
    /// The next record to be written.
    End,
    /// This offset. If it is out of range, [`Consumer::poll`] says so.
    Offset(i64),
    /// The first record at or after these milliseconds since the Unix epoch, or else the end.
    TimeMs(i64),
}

/// Reads the partitions that are assigned to it, each in order.
///
/// The next fetch is under way while the caller works on the last.
///
/// ```no_run
/// use std::time::Duration;
/// use streamflow::client::{Consumer, Seek};
///
/// # async fn example() -> Result<(), streamflow::client::Error> {
/// let mut consumer = Consumer::connect("127.0.0.1:9092").await?;
/// consumer.assign("orders", [0, 1], Seek::End).await?;
/// loop {
///     for message in consumer.poll(1000, Duration::from_secs(1)).await? {
///         println!("{}/{}: {:?}", message.partition, message.offset, message.value);
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Consumer {
    config: ConsumerConfig,
    assignment: Assignment,
    /// For fetches alone, since one that waits holds up every reply behind it.
    data: Link,
    /// For every other request.
    control: Link,
    /// When fetches began to fail, if the last one did.
    failing_since: Option<Instant>,
}

impl Consumer {
    /// Connects to the broker at `HOST:PORT`, with the default settings.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, ConsumerConfig::default()).await
    }

    /// Connects to the broker at `HOST:PORT`. This first attempt is not repeated.
    pub async fn connect_with(address: &str, config: ConsumerConfig) -> Result<Self, Error> {
        Ok(Self {
            config,
            assignment: Assignment::default(),
            data: Link::new(address),
            control: Link::open(address).await?,
            failing_since: None,
        })
    }

    /// How many partitions `topic` has now. Fails if there is no such topic.
    pub async fn partition_count(&mut self, topic: &str) -> Result<u32, Error> {
        let shape = self.control.topic_shape(topic, false, self.config.retry_timeout).await?;
        Ok(shape.partition_count)
    }

    /// The offset that `at` stands for in each of `partitions`, which must exist.
    pub async fn offsets(
        &mut self,
        topic: &str,
        partitions: &[u32],
        at: Seek,
    ) -> Result<Vec<i64>, Error> {
        let patience = self.config.retry_timeout;
        let found = offsets::list(&mut self.control, topic, partitions, at, patience).await?;
        Ok(if let Seek::Offset(offset) = at { vec![offset; found.len()] } else { found })
    }

    /// Reads `partitions` of `topic` from `at` on, besides the other partitions that are assigned.
    /// For one that is assigned already, this is a seek.
    pub async fn assign(
        &mut self,
        topic: &str,
        partitions: impl IntoIterator<Item = u32>,
        at: Seek,
    ) -> Result<(), Error> {
        let partitions = Vec::from_iter(partitions);
        let offsets = self.offsets(topic, &partitions, at).await?;
        for (partition, offset) in partitions.into_iter().zip(offsets) {
            self.seek(topic, partition, offset);
        }
        Ok(())
    }

    /// Assigns every partition that `topic` has now.
    pub async fn assign_all(&mut self, topic: &str, at: Seek) -> Result<(), Error> {
        let partition_count = self.partition_count(topic).await?;
        self.assign(topic, 0..partition_count, at).await
    }

    /// Reads one partition from `offset` on, like [`Self::assign`] but without asking the broker.
    pub fn seek(&mut self, topic: &str, partition: u32, offset: i64) {
        self.assignment.seek((Name::from(topic), partition), offset);
        // The fetch in flight may be waiting for records that are no longer the next.
        if self.assignment.abandon_fetch() {
            self.data.disconnect();
        }
    }

    /// Stops reading a partition. No later poll returns a record of it.
    pub fn unassign(&mut self, topic: &str, partition: u32) {
        self.assignment.unassign(&(Name::from(topic), partition));
    }

    /// Where to resume an assigned partition: every record before this offset has been returned.
    pub fn position(&self, topic: &str, partition: u32) -> Option<i64> {
        self.assignment.position(&(Name::from(topic), partition))
    }

    /// The topic, number and position of every assigned partition.
    pub fn positions(&self) -> impl Iterator<Item = (&str, u32, i64)> {
        self.assignment.positions()
    }

    /// Up to `records_max` records, as soon as there are any. Returns none after `wait`, or sooner
    /// if a position has moved past records that compaction removed.
    ///
    /// Cancelling it loses nothing, and the consumer can be polled again after an error.
    pub async fn poll(
        &mut self,
        records_max: usize,
        wait: Duration,
    ) -> Result<Vec<Message>, Error> {
        if !self.assignment.has_fetched() {
            timeout(wait, self.fill()).await.unwrap_or(Ok(()))?;
        }
        self.assignment.take(records_max)
    }

    async fn fill(&mut self) -> Result<(), Error> {
        while !self.assignment.has_fetched() {
            let Err(error) = self.fetch().await else { continue };
            self.assignment.abandon_fetch();
            self.data.failed();
            if !error.is_retriable() {
                return Err(error);
            }
            let failing_since = self.failing_since.get_or_insert_with(Instant::now);
            if failing_since.elapsed() >= self.config.retry_timeout {
                self.failing_since = None;
                return Err(Error::timed_out(Some(error)));
            }
        }
        Ok(())
    }

    /// Takes the reply to one fetch, and sends the next.
    async fn fetch(&mut self) -> Result<(), Error> {
        let bytes_max = self.config.fetch_bytes_max;
        let connection = self.data.connection().await?;
        // After a failure, learn at once whether it is over.
        let wait = if self.failing_since.is_some() { Duration::ZERO } else { FETCH_WAIT };
        if let Some(fetch) = self.assignment.poll_fetch(bytes_max, wait) {
            connection.send(&fetch)?;
        }
        self.assignment.handle_reply(connection.receive::<v2::Fetch>().await?)?;
        self.failing_since = None;
        if let Some(fetch) = self.assignment.poll_fetch(bytes_max, FETCH_WAIT) {
            connection.send(&fetch)?;
        }
        self.data.succeeded();
        Ok(())
    }
}
