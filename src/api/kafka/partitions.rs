//! Requests that find or move an offset in each of some partitions.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};

use super::Kafka;
use super::call::{Call, Refused};
use super::errors::{Failure, Outcome, check_epoch, code_of};
use crate::broker::{BrokerError, Catalog, LEADER_EPOCH, OffsetQuery, PartitionRef};

const TIME_LATEST: i64 = -1;
const TIME_EARLIEST: i64 = -2;

/// A partition to read, or to keep an offset in.
pub(super) fn resolve(catalog: &Catalog, topic: &str, partition: i32) -> Outcome<PartitionRef> {
    Ok(catalog.readable_topic(topic)?.partition(partition)?)
}

/// Has `serve` handle the items that are sound, and returns a source of each item's outcome in turn.
pub(super) async fn serve_sound<T, R>(
    items: impl Iterator<Item = Outcome<T>>,
    serve: impl AsyncFnOnce(Vec<T>) -> Result<Vec<Result<R, BrokerError>>, BrokerError>,
) -> impl FnMut() -> Outcome<R> {
    let mut sound = Vec::new();
    let checks: Vec<_> = items.map(|item| item.map(|item| sound.push(item))).collect();
    let (mut checks, mut served) = (checks.into_iter(), serve(sound).await.map(Vec::into_iter));
    move || {
        checks.next().expect("each item is asked for once")?;
        let served = served.as_mut().map_err(|error| error.clone())?;
        Ok(served.next().expect("each sound item has an outcome")?)
    }
}

impl Kafka<'_> {
    pub(super) async fn list_offsets(
        &self,
        call: &Call<'_>,
        request: ListOffsetsRequest,
    ) -> Result<(), Refused> {
        let catalog = self.broker.catalog();
        let queries = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|wanted| {
                check_epoch(wanted.current_leader_epoch)?;
                let query = match wanted.timestamp {
                    TIME_LATEST => OffsetQuery::End,
                    TIME_EARLIEST => OffsetQuery::Start,
                    time_ms @ 0.. => OffsetQuery::Time(time_ms),
                    _ => return Err(Failure::Protocol(Code::UnsupportedVersion, "unknown query")),
                };
                Ok((resolve(&catalog, &topic.name, wanted.partition_index)?, query))
            })
        });
        let mut next = serve_sound(queries, |queries| self.broker.find_offsets(queries)).await;

        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|wanted| {
                let found = next();
                let response = ListOffsetsPartitionResponse::default()
                    .with_partition_index(wanted.partition_index)
                    .with_error_code(code_of(&found));
                // For a time after the last record, Kafka has no offset.
                match found
                    .ok()
                    .filter(|found| wanted.timestamp < 0 || found.timestamp_ms.is_some())
                {
                    None => response,
                    Some(found) => response
                        .with_offset(found.offset)
                        .with_timestamp(found.timestamp_ms.unwrap_or(-1))
                        .with_leader_epoch(if call.version() >= 4 { LEADER_EPOCH } else { -1 }),
                }
            });
            ListOffsetsTopicResponse::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        call.reply(&ListOffsetsResponse::default().with_topics(topics.collect()))
    }

    /// Nothing that a client has seen is ever cut off, so every known epoch reaches the end.
    pub(super) async fn offset_for_leader_epoch(
        &self,
        call: &Call<'_>,
        request: OffsetForLeaderEpochRequest,
    ) -> Result<(), Refused> {
        let catalog = self.broker.catalog();
        let queries = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|wanted| {
                check_epoch(wanted.current_leader_epoch)?;
                Ok((resolve(&catalog, &topic.topic, wanted.partition)?, OffsetQuery::End))
            })
        });
        let mut next = serve_sound(queries, |queries| self.broker.find_offsets(queries)).await;

        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|wanted| {
                let end = next();
                let response = EpochEndOffset::default()
                    .with_partition(wanted.partition)
                    .with_error_code(code_of(&end));
                match end.ok().filter(|_| (0..=LEADER_EPOCH).contains(&wanted.leader_epoch)) {
                    None => response,
                    Some(end) => {
                        response.with_leader_epoch(wanted.leader_epoch).with_end_offset(end.offset)
                    }
                }
            });
            OffsetForLeaderTopicResult::default()
                .with_topic(topic.topic.clone())
                .with_partitions(partitions.collect())
        });
        call.reply(&OffsetForLeaderEpochResponse::default().with_topics(topics.collect()))
    }

    pub(super) async fn delete_records(
        &self,
        call: &Call<'_>,
        request: DeleteRecordsRequest,
    ) -> Result<(), Refused> {
        let catalog = self.broker.catalog();
        let deletions = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|wanted| {
                let before = Some(wanted.offset).filter(|&offset| offset != TIME_LATEST);
                Ok((catalog.topic(&topic.name)?.partition(wanted.partition_index)?, before))
            })
        });
        let mut next =
            serve_sound(deletions, |deletions| self.broker.delete_records(deletions)).await;

        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|wanted| {
                let start_offset = next();
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(wanted.partition_index)
                    .with_error_code(code_of(&start_offset))
                    .with_low_watermark(start_offset.unwrap_or(-1))
            });
            DeleteRecordsTopicResult::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        call.reply(&DeleteRecordsResponse::default().with_topics(topics.collect()))
    }
}
