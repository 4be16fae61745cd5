//! Which schema a stream is read with, and where its records go.

use std::cell::OnceCell;
use std::sync::Arc;

use http::HeaderMap;

use super::not_stored;
use crate::api::grpc::status::{Code, Status};
use crate::broker::{Broker, Catalog, Topic};
use crate::record::BATCH_BYTES_MAX;
use crate::stef::{Schema, Signal};

const DEFAULT_ROOT: &str = "Metrics";

/// The topics of STEF streams that name none.
#[derive(Clone, Debug)]
pub struct StefTopics {
    /// For OTLP requests with metrics.
    pub metrics: String,
    /// For OTLP requests with spans.
    pub spans: String,
    /// For the records of registered schemas.
    pub records: String,
    /// For the invalid records of all streams.
    pub dead_letters: String,
}

/// A root struct, and the schema that has it.
pub(super) struct Root {
    pub(super) schema: Arc<Schema>,
    pub(super) name: String,
}

impl Root {
    /// What its records are, if they are stored as OTLP.
    pub(super) fn signal(&self) -> Option<Signal> {
        let signal = if self.name == "Spans" { Signal::Spans } else { Signal::Metrics };
        Arc::ptr_eq(&self.schema, Schema::otel()).then_some(signal)
    }
}

/// What a request's headers ask for.
pub(super) struct Wishes {
    topic: Option<String>,
    schema: Option<String>,
    root: Option<String>,
}

impl Wishes {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let text = |name| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).into_owned());
        Self {
            topic: text("streamflow-topic"),
            schema: text("streamflow-schema"),
            root: text("streamflow-root"),
        }
    }

    pub(super) fn root(&self, catalog: &Catalog, announced: Option<&str>) -> Result<Root, Status> {
        let name = announced.or(self.root.as_deref());
        let find = |schema: &Arc<Schema>, name: &str| {
            let root = || Root { schema: schema.clone(), name: name.to_owned() };
            schema.roots().any(|root| root == name).then(root)
        };
        let missing = |message: String| Status::new(Code::NotFound, message);
        let Some(wanted) = &self.schema else {
            let name = name.unwrap_or(DEFAULT_ROOT);
            let registered = catalog.stef_schemas().map(|(_, schema)| schema);
            let mut schemas = [Schema::otel()].into_iter().chain(registered);
            return schemas.find_map(|schema| find(schema, name)).ok_or_else(|| {
                missing(format!(
                    "no schema has the root {name:?}: register one with PUT /api/schemas/NAME"
                ))
            });
        };
        let found = catalog.stef_schemas().find(|(name, _)| name == wanted);
        let (_, schema) = found.ok_or_else(|| missing(format!("there is no schema {wanted:?}")))?;
        let name = name.or_else(|| schema.roots().next()).unwrap_or(DEFAULT_ROOT);
        find(schema, name).ok_or_else(|| missing(format!("schema {wanted:?} has no root {name:?}")))
    }

    pub(super) fn topic<'a>(&'a self, root: &Root, topics: &'a StefTopics) -> &'a str {
        self.topic.as_ref().unwrap_or(match root.signal() {
            Some(Signal::Metrics) => &topics.metrics,
            Some(Signal::Spans) => &topics.spans,
            None => &topics.records,
        })
    }
}

/// A topic, and the one partition of it that a stream writes to.
pub(super) struct Destination {
    name: String,
    partition: OnceCell<i32>,
}

impl Destination {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), partition: OnceCell::new() }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The topic as it is now, created if need be, and the partition.
    pub(super) async fn topic(&self, broker: &Broker) -> Result<(Arc<Topic>, i32), Status> {
        // Boxed, because creating a topic is rare and would make every stream's task large.
        let topic = Box::pin(broker.topic_for_writing(&self.name)).await;
        let topic = topic.map_err(|error| not_stored(&self.name, error))?;
        let partition =
            self.partition.get_or_init(|| fastrand::u32(..topic.partition_count) as i32);
        Ok((topic, *partition))
    }

    pub(super) fn batch_bytes_max(&self, broker: &Broker) -> usize {
        let catalog = broker.catalog();
        catalog.topic(&self.name).map_or(BATCH_BYTES_MAX, |topic| topic.config.batch_bytes_max)
    }
}
