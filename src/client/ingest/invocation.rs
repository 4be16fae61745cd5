//! What a caller hands to a producer.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::proto::ingestion::{IngestionDefaults, IngestionInvocation};

/// Where invocations go and what they carry, as the defaults of a stream.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct InvocationMetadata<'a> {
    service_name: Option<&'a str>,
    handler_name: Option<&'a str>,
    key: Option<&'a str>,
    scope: Option<&'a str>,
    limit_key: Option<&'a str>,
    headers: &'a [(&'a str, &'a str)],
}

/// A record to send. It borrows its parts, which sending copies, and what it sets overrides the
/// stream's defaults.
///
/// ```
/// use std::time::Duration;
/// use streamflow::client::ingest::Invocation;
///
/// let order = Invocation::new("2 teas").service_name("orders").idempotency_key("order 17");
/// let reminder = Invocation::new("the bill").key("table 4").delay(Duration::from_secs(600));
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Invocation<'a> {
    metadata: InvocationMetadata<'a>,
    body: &'a [u8],
    idempotency_key: Option<&'a str>,
    traceparent: Option<&'a str>,
    tracestate: Option<&'a str>,
    due: Option<Due>,
}

#[derive(Clone, Copy, Debug)]
enum Due {
    At(SystemTime),
    After(Duration),
}

/// The setters that both types have. `$path` leads from `self` to the metadata.
macro_rules! metadata_setters {
    ($($path:ident)?) => {
        /// Sets the service, which is the topic.
        pub fn service_name(mut self, name: &'a str) -> Self {
            self$(.$path)?.service_name = Some(name);
            self
        }

        /// Sets the handler.
        pub fn handler_name(mut self, name: &'a str) -> Self {
            self$(.$path)?.handler_name = Some(name);
            self
        }

        /// Sets the key, which picks the partition.
        pub fn key(mut self, key: &'a str) -> Self {
            self$(.$path)?.key = Some(key);
            self
        }

        /// Sets the scope.
        pub fn scope(mut self, scope: &'a str) -> Self {
            self$(.$path)?.scope = Some(scope);
            self
        }

        /// Sets the limit key, which needs a scope.
        pub fn limit_key(mut self, key: &'a str) -> Self {
            self$(.$path)?.limit_key = Some(key);
            self
        }

        /// Sets the headers. An invocation's are added to the defaults, and of two with one name
        /// the later wins.
        pub fn headers(mut self, headers: &'a [(&'a str, &'a str)]) -> Self {
            self$(.$path)?.headers = headers;
            self
        }
    };
}

impl<'a> InvocationMetadata<'a> {
    /// Metadata that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    metadata_setters!();

    pub(super) fn to_defaults(self) -> IngestionDefaults {
        let mut headers = BTreeMap::new();
        headers.extend(self.headers.iter().map(|&(name, value)| (name.into(), value.into())));
        IngestionDefaults {
            scope: self.scope.map(Into::into),
            limit_key: self.limit_key.map(Into::into),
            service: self.service_name.map(Into::into),
            handler: self.handler_name.map(Into::into),
            key: self.key.map(Into::into),
            headers,
        }
    }
}

impl<'a> Invocation<'a> {
    /// An invocation with only a body: a string or bytes.
    pub fn new(body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { body: body.as_ref(), ..Self::default() }
    }

    metadata_setters!(metadata);

    /// Has the server drop later invocations with this key and the same target.
    pub fn idempotency_key(self, key: &'a str) -> Self {
        Self { idempotency_key: Some(key), ..self }
    }

    /// Sets the W3C `traceparent`.
    pub fn traceparent(self, traceparent: &'a str) -> Self {
        Self { traceparent: Some(traceparent), ..self }
    }

    /// Sets the W3C `tracestate`.
    pub fn tracestate(self, tracestate: &'a str) -> Self {
        Self { tracestate: Some(tracestate), ..self }
    }

    /// Holds the invocation back until `time`. Replaces a delay.
    pub fn invoke_time(self, time: SystemTime) -> Self {
        Self { due: Some(Due::At(time)), ..self }
    }

    /// Holds the invocation back for `delay` from when it is first sent. Replaces an invoke time.
    pub fn delay(self, delay: Duration) -> Self {
        Self { due: Some(Due::After(delay)), ..self }
    }

    pub(super) fn to_message(self, offset: u64) -> IngestionInvocation {
        let IngestionDefaults { scope, limit_key, service, handler, key, headers } =
            self.metadata.to_defaults();
        IngestionInvocation {
            offset,
            scope,
            limit_key,
            service,
            handler,
            key,
            idempotency_key: self.idempotency_key.map(Into::into),
            additional_headers: headers,
            invoke_time_ts_ms: self.due.map(Due::unix_ms),
            traceparent: self.traceparent.map(Into::into),
            tracestate: self.tracestate.map(Into::into),
            payload: Bytes::copy_from_slice(self.body),
        }
    }
}

impl Due {
    fn unix_ms(self) -> u64 {
        let (time, delay) = match self {
            Self::At(time) => (time, Duration::ZERO),
            Self::After(delay) => (SystemTime::now(), delay),
        };
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since.saturating_add(delay).as_millis().try_into().unwrap_or(u64::MAX)
    }
}
