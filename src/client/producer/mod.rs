//! Writing records.

mod driver;
mod partition;
mod pipeline;
mod record;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use self::driver::{Driver, Shared};
use self::pipeline::Rejection;
pub use self::record::{Delivery, NewRecord, Receipt};
use super::Error;
use super::link::Link;

/// A sender that never has to wait gives way after this much, or on a runtime with one thread
/// nothing would be sent until the buffer is full.
const YIELD_BYTES: usize = 256 << 10;

/// A producer's settings.
#[derive(Clone, Copy, Debug)]
pub struct ProducerConfig {
    /// How much may wait for its acknowledgement before [`Producer::send`] waits. 32 MiB.
    pub buffer_bytes_max: usize,
    /// A batch takes no more records beyond this, or its topic's limit. 256 KiB.
    pub batch_bytes_max: usize,
    /// How long a batch is tried, counted from its first record. 2 minutes.
    pub delivery_timeout: Duration,
    /// How often to look for partitions that were added. 30 seconds.
    pub metadata_refresh: Duration,
}

impl Default for ProducerConfig {
    fn default() -> Self {
        Self {
            buffer_bytes_max: 32 << 20,
            batch_bytes_max: 256 << 10,
            delivery_timeout: Duration::from_secs(120),
            metadata_refresh: Duration::from_secs(30),
        }
    }
}

/// Sends records, each at most once and in order within its partition, also across reconnections
/// and restarts of the broker.
///
/// A record leaves at once if it can, and whatever gathers while requests are in flight forms the
/// next. Share a producer between tasks with an [`Arc`].
///
/// ```no_run
/// use streamflow::client::{NewRecord, Producer};
///
/// # async fn example() -> Result<(), streamflow::client::Error> {
/// let producer = Producer::connect("127.0.0.1:9092").await?;
///
/// // Wait for one record,
/// let receipt = producer.send("orders", NewRecord::new("2 teas")).await?.await?;
/// println!("partition {}, offset {}", receipt.partition, receipt.offset);
///
/// // or for many.
/// for table in 0..1000 {
///     producer.send("orders", NewRecord::new("the bill").key(&table.to_string())).await?;
/// }
/// producer.close().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Producer {
    shared: Arc<Shared>,
}

impl Producer {
    /// Connects to the broker at `HOST:PORT`, with the default settings.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, ProducerConfig::default()).await
    }

    /// Connects to the broker at `HOST:PORT`. This first attempt is not repeated.
    pub async fn connect_with(address: &str, config: ProducerConfig) -> Result<Self, Error> {
        let link = Link::open(address).await?;
        // Two producers with one id would lose records as each other's duplicates.
        let producer_id = (super::random_id() >> 1).cast_signed();
        let shared = Arc::new(Shared::new(config, Link::new(address), producer_id));
        tokio::spawn(Driver(shared.clone()).run(link));
        Ok(Self { shared })
    }

    /// Takes `record` into the buffer, waiting while that is full. A missing topic is created, if
    /// the broker allows it.
    ///
    /// The record is stored only when its [`Delivery`] or a later [`Self::flush`] says so. If this
    /// call fails or is cancelled, the record is not sent.
    pub async fn send(&self, topic: &str, record: NewRecord<'_>) -> Result<Delivery, Error> {
        let timestamp_ms = record.timestamp_ms.unwrap_or_else(wall_clock_ms);
        let (mut looked_up, mut room) = (false, None);
        loop {
            match self.offer(topic, &record, timestamp_ms) {
                Ok(delivery) => return Ok(delivery),
                Err(Hindrance::Stopped) => return Err(Error::Stopped),
                Err(Hindrance::Yield) => tokio::task::yield_now().await,
                // Listen first and offer again, so that room made in between is not missed.
                Err(Hindrance::Rejected(Rejection::Full)) => match room.take() {
                    None => room = Some(self.shared.room.notified()),
                    Some(room) => room.await,
                },
                Err(Hindrance::Rejected(Rejection::Unfit(error))) if looked_up => {
                    return Err(error);
                }
                Err(Hindrance::Rejected(Rejection::UnknownTopic | Rejection::Unfit(_))) => {
                    Box::pin(self.partition_count(topic)).await?;
                    looked_up = true;
                }
            }
        }
    }

    fn offer(
        &self,
        topic: &str,
        record: &NewRecord<'_>,
        timestamp_ms: i64,
    ) -> Result<Delivery, Hindrance> {
        let shared = &*self.shared;
        let mut state = shared.lock();
        if state.closed {
            return Err(Hindrance::Stopped);
        }
        if state.unyielded_bytes >= YIELD_BYTES {
            state.unyielded_bytes = 0;
            return Err(Hindrance::Yield);
        }
        let bytes_before = state.pipeline.buffered_bytes();
        let pushed = state.pipeline.push(topic, record, timestamp_ms, || shared.now());
        let delivery = pushed.map_err(Hindrance::Rejected)?;
        state.unyielded_bytes += state.pipeline.buffered_bytes() - bytes_before;
        drop(state);

        if delivery.index == 0 {
            shared.work.notify_one();
        }
        if bytes_before == 0 {
            shared.activity.notify_one();
        }
        Ok(delivery)
    }

    /// Asks how many partitions `topic` has now, and creates it as [`Self::send`] would.
    pub async fn partition_count(&self, topic: &str) -> Result<u32, Error> {
        let (started_at, patience) = (self.shared.now(), self.shared.config.delivery_timeout);
        let mut control = self.shared.control.lock().await;
        let patience = patience.saturating_sub(self.shared.now() - started_at);
        let shape = control.topic_shape(topic, true, patience).await?;
        self.shared.lock().pipeline.handle_shape(topic, shape);
        Ok(shape.partition_count)
    }

    /// Waits until every record sent so far is stored or has failed. Returns the first failure
    /// since the last flush, even one that a [`Delivery`] has reported.
    pub async fn flush(&self) -> Result<(), Error> {
        let outcomes = self.shared.lock().pipeline.outcomes();
        // Kept apart from the pipeline's, which another task's flush may take first.
        let mut failure = None;
        for outcome in outcomes {
            if let Ok(Err(error)) = outcome.await {
                failure.get_or_insert(error);
            }
        }
        self.shared.lock().pipeline.take_failure().or(failure).map_or(Ok(()), Err)
    }

    /// Flushes and disconnects. A producer that is only dropped still sends what it holds for as
    /// long as the runtime runs, but then only the deliveries tell how that went.
    pub async fn close(self) -> Result<(), Error> {
        self.flush().await
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.activity.notify_one();
    }
}

/// Why a record has not been taken yet.
enum Hindrance {
    Rejected(Rejection),
    Yield,
    Stopped,
}

fn wall_clock_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}
