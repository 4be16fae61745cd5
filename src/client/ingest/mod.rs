//! Ingestion over gRPC, into StreamFlow or Restate: a [`Producer`] that stores each invocation at
//! least once, and an [`ExactlyOnceProducer`].
//!
//! ```no_run
//! use streamflow::client::ingest::{IntegrationClient, Invocation, InvocationMetadata};
//!
//! # async fn example() -> Result<(), streamflow::client::ingest::Error> {
//! let client = IntegrationClient::builder("http://127.0.0.1:8080").build()?;
//! let defaults = InvocationMetadata::new().service_name("orders");
//! let mut producer = client.new_exactly_once_producer("till-1", defaults).await?;
//! producer.send(17, Invocation::new("2 teas").key("table 4")).await?;
//! let checkpoint = producer.wait_acknowledged_through(17).await?;
//! # Ok(()) }
//! ```

mod call;
mod driver;
mod error;
mod invocation;
mod pipeline;
mod producer;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use self::call::Endpoint;
pub use self::error::Error;
pub use self::invocation::{Invocation, InvocationMetadata};
use self::pipeline::Limits;
pub use self::producer::{ExactlyOnceProducer, Producer};
pub use crate::proto::ingestion::ErrorKind;
use crate::proto::ingestion::{DeduplicationMode, IngestionStart};

const PRODUCER_ID_BYTES_MAX: usize = 256;
const INTEGRATION_BYTES_MAX: usize = 64;

/// Makes producers for one server. Each has a connection of its own, and can outlive the client.
#[derive(Clone, Debug)]
pub struct IntegrationClient {
    endpoint: Arc<Endpoint>,
    integration: String,
    limits: Limits,
}

impl IntegrationClient {
    /// Starts the settings for the server at `http://HOST:PORT`.
    pub fn builder(url: &str) -> IntegrationClientBuilder {
        IntegrationClientBuilder {
            url: url.to_owned(),
            auth_token: None,
            integration: concat!("streamflow-rust/", env!("CARGO_PKG_VERSION")).to_owned(),
            limits: Limits { buffer_bytes_max: 32 << 20, retry_timeout: Duration::from_secs(120) },
        }
    }

    /// Connects a producer with no defaults. This first attempt is not repeated.
    pub async fn new_producer(&self) -> Result<Producer, Error> {
        self.new_producer_with(InvocationMetadata::new()).await
    }

    /// Connects a producer whose invocations have `defaults` where they set nothing themselves.
    pub async fn new_producer_with(
        &self,
        defaults: InvocationMetadata<'_>,
    ) -> Result<Producer, Error> {
        self.open("", DeduplicationMode::Disabled, defaults).await.map(Producer)
    }

    /// Connects a producer that deduplicates, and fences any earlier one with this id. The id must
    /// be the same after a restart, and differ for each independent sequence of offsets.
    pub async fn new_exactly_once_producer(
        &self,
        producer_id: &str,
        defaults: InvocationMetadata<'_>,
    ) -> Result<ExactlyOnceProducer, Error> {
        if !(1..=PRODUCER_ID_BYTES_MAX).contains(&producer_id.len()) {
            return Err(Error::Setting("a producer id has 1 to 256 bytes"));
        }
        self.open(producer_id, DeduplicationMode::OffsetBased, defaults).await
    }

    async fn open(
        &self,
        producer_id: &str,
        mode: DeduplicationMode,
        defaults: InvocationMetadata<'_>,
    ) -> Result<ExactlyOnceProducer, Error> {
        let start = IngestionStart {
            producer_id: producer_id.to_owned(),
            integration: self.integration.clone(),
            deduplication_mode: mode.into(),
            defaults: Some(defaults.to_defaults()),
        };
        driver::spawn(self.endpoint.clone(), start, self.limits).await.map(ExactlyOnceProducer::new)
    }
}

/// The settings of an [`IntegrationClient`].
#[derive(Clone)]
#[must_use]
pub struct IntegrationClientBuilder {
    url: String,
    auth_token: Option<String>,
    integration: String,
    limits: Limits,
}

impl IntegrationClientBuilder {
    /// Sends `Authorization: Bearer` with this token.
    pub fn auth_token(mut self, token: &str) -> Self {
        self.auth_token = Some(token.to_owned());
        self
    }

    /// Tells the server which program this is.
    pub fn integration(mut self, name: &str, version: &str) -> Self {
        self.integration = format!("{name}/{version}");
        self
    }

    /// How long a producer waits and reconnects without progress before it fails. 2 minutes.
    pub fn retry_timeout(mut self, timeout: Duration) -> Self {
        self.limits.retry_timeout = timeout;
        self
    }

    /// How much a producer keeps unacknowledged, however large the server's window. 32 MiB.
    pub fn buffer_bytes_max(mut self, bytes: usize) -> Self {
        self.limits.buffer_bytes_max = bytes;
        self
    }

    /// Checks the settings. Nothing connects until a producer is made.
    pub fn build(self) -> Result<IntegrationClient, Error> {
        if self.integration.len() > INTEGRATION_BYTES_MAX {
            return Err(Error::Setting("an integration's name/version has at most 64 bytes"));
        }
        if self.limits.retry_timeout.is_zero() {
            return Err(Error::Setting("the retry timeout must be above zero"));
        }
        let endpoint = Arc::new(Endpoint::new(&self.url, self.auth_token.as_deref())?);
        Ok(IntegrationClient { endpoint, integration: self.integration, limits: self.limits })
    }
}
