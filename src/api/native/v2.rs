//! Version 2, whose batches pass through as they are.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{Native, Refusal};
use crate::api::causes::Causes;
use crate::api::connection::Outbox;
use crate::api::frames::fetch_for;
use crate::broker::{
    Appends, BrokerError, Catalog, Fetch, FetchTarget, OffsetQuery, PartitionRef, Topic,
};
use crate::record::BatchHeader;
use crate::wire::{self, FRAME_BYTES_MAX, Name, REQUEST_ELEMENTS_MAX, Status, v2};

/// What a topic with the longest name takes in a reply.
const LISTED_TOPIC_BYTES: usize = 270;

pub(super) fn welcome(_: v2::Hello) -> v2::Welcome {
    v2::Welcome {
        status: Status::default(),
        version: env!("CARGO_PKG_VERSION").into(),
        frame_bytes_max: FRAME_BYTES_MAX as i32,
    }
}

pub(super) fn offsets(outcomes: impl IntoIterator<Item = Result<i64, BrokerError>>) -> v2::Offsets {
    let mut causes = Causes::default();
    let offset = |outcome: Result<i64, BrokerError>| match outcome {
        Ok(offset) => v2::Offset { status: Status::default(), offset },
        Err(error) => v2::Offset { status: causes.status(error), offset: -1 },
    };
    v2::Offsets {
        status: Status::default(),
        partitions: outcomes.into_iter().map(offset).collect(),
    }
}

/// Has `serve` find an offset for each partition that exists. The others keep their errors.
pub(super) async fn offsets_of_known(
    resolved: Vec<(Result<PartitionRef, BrokerError>, i64)>,
    serve: impl AsyncFnOnce(
        Vec<(PartitionRef, i64)>,
    ) -> Result<Vec<Result<i64, BrokerError>>, BrokerError>,
) -> Result<v2::Offsets, Status> {
    let known =
        resolved.iter().filter_map(|(partition, at)| Some((*partition.as_ref().ok()?, *at)));
    let mut found = serve(known.collect()).await?.into_iter();
    Ok(offsets(resolved.into_iter().filter_map(|(partition, _)| match partition {
        Ok(_) => found.next(),
        Err(error) => Some(Err(error)),
    })))
}

impl Native<'_> {
    pub(super) async fn produce_v2(&self, payload: Bytes) -> Result<Appends, Status> {
        // More than this cannot all be batches, and their errors would dwarf the request.
        let elements_max = REQUEST_ELEMENTS_MAX.min(16 + 2 * payload.len() / BatchHeader::BYTES);
        let request: v2::Produce = wire::decode(payload, elements_max)?;
        let mut appends =
            Appends::with_capacity(request.topics.iter().map(|t| t.partitions.len()).sum());
        for v2::ProduceTopic { name, partitions } in request.topics {
            let topic = self.broker.topic_for_writing(&name).await;
            for v2::ProducePartition { partition, batch } in partitions {
                match &topic {
                    Ok(topic) => _ = appends.admit(topic, partition, batch).await,
                    Err(error) => appends.refuse(error.clone()),
                }
            }
        }
        Ok(appends)
    }

    /// Each partition of `topics` with its position, in order.
    pub(super) fn resolve(
        &self,
        topics: &[v2::TopicPositions],
    ) -> Vec<(Result<PartitionRef, BrokerError>, i64)> {
        let catalog = self.broker.catalog();
        let resolve_topic = |positions: &v2::TopicPositions| {
            let topic = catalog.topic(&positions.name);
            let resolve = |position: &v2::Position| {
                (topic.clone().and_then(|topic| topic.partition(position.partition)), position.at)
            };
            positions.partitions.iter().map(resolve).collect::<Vec<_>>()
        };
        topics.iter().flat_map(resolve_topic).collect()
    }

    pub(super) async fn fetch_v2(
        &self,
        request: v2::Fetch,
        outbox: &RefCell<Outbox>,
    ) -> Result<v2::Fetched, Status> {
        let bytes_max = request.partition_bytes_max.max(0) as usize;
        let (mut targets, mut found) = (Vec::new(), Vec::new());
        for (tag, (partition, offset)) in self.resolve(&request.topics).into_iter().enumerate() {
            match partition {
                Ok(partition) => targets.push(FetchTarget { tag, partition, offset, bytes_max }),
                Err(error) => found.push((tag, Err(error))),
            }
        }
        let wait_ms = if found.is_empty() { request.wait_ms_max.max(0) } else { 0 };
        let wait_max = Duration::from_millis(wait_ms as u64);
        let fetch =
            Fetch { targets, bytes_min: 1, bytes_max: request.bytes_max.max(0) as usize, wait_max };
        let fetched = fetch_for(self.socket, self.broker, self.memory, fetch).await?;
        outbox.borrow_mut().reservations.extend(fetched.reservations);

        found.extend(fetched.partitions);
        found.retain(|(_, found)| !found.as_ref().is_ok_and(|found| found.batches.is_empty()));
        found.sort_by_key(|(tag, _)| *tag);
        let mut causes = Causes::default();
        let partitions = found.into_iter().map(|(tag, found)| {
            let (status, end_offset, batches) = match found {
                Ok(found) => (Status::default(), found.status.end_offset, found.batches),
                Err(error) => (causes.status(error), -1, Vec::new()),
            };
            v2::FetchedPartition {
                index: tag as i32,
                status,
                end_offset,
                batches: v2::Batches(batches),
            }
        });
        Ok(v2::Fetched { status: Status::default(), partitions: partitions.collect() })
    }

    pub(super) async fn list_offsets(
        &self,
        request: v2::ListOffsets,
    ) -> Result<v2::Offsets, Status> {
        let query = |at| match at {
            v2::TIME_LATEST => OffsetQuery::End,
            v2::TIME_EARLIEST => OffsetQuery::Start,
            time_ms => OffsetQuery::Time(time_ms),
        };
        offsets_of_known(self.resolve(&request.topics), async |known| {
            let queries = known.into_iter().map(|(partition, at)| (partition, query(at)));
            let found = self.broker.find_offsets(queries.collect()).await?;
            Ok(found.into_iter().map(|found| Ok(found?.offset)).collect())
        })
        .await
    }

    /// The catalog, once there is memory for a reply that lists all its topics.
    pub(super) async fn catalog_to_list(&self, outbox: &RefCell<Outbox>) -> Arc<Catalog> {
        let catalog = self.broker.catalog();
        let reservation =
            self.memory.replies.reserve(catalog.topics().len() * LISTED_TOPIC_BYTES).await;
        outbox.borrow_mut().reservations.push(reservation);
        catalog
    }

    pub(super) async fn metadata_v2(
        &self,
        request: v2::Metadata,
        outbox: &RefCell<Outbox>,
    ) -> v2::Topics {
        let (mut topics, mut causes) = (Vec::new(), Causes::default());
        if request.topics.is_none() {
            for topic in self.catalog_to_list(outbox).await.topics() {
                topics.push(describe((*topic.name).into(), Ok(topic.clone())));
            }
        }
        for name in request.topics.unwrap_or_default() {
            let topic = match request.create {
                true => self.broker.topic_for_writing(&name).await,
                false => self.broker.catalog().topic(&name).cloned(),
            };
            topics.push(describe(name, topic.map_err(|error| causes.status(error))));
        }
        v2::Topics { status: Status::default(), topics }
    }
}

fn describe(name: Name, topic: Result<Arc<Topic>, Status>) -> v2::Topic {
    match topic {
        Ok(topic) => v2::Topic {
            status: Status::default(),
            name,
            partition_count: topic.partition_count as i32,
            batch_bytes_max: topic.config.batch_bytes_max as i32,
        },
        Err(status) => v2::Topic { status, name, ..v2::Topic::default() },
    }
}

macro_rules! refusals {
    ($($reply:ty),*) => {$(
        impl Refusal for $reply {
            fn refusal(status: Status) -> Self {
                Self { status, ..Self::default() }
            }
        }
    )*};
}
refusals!(v2::Welcome, v2::Offsets, v2::Fetched, v2::Topics, v2::Joined);
