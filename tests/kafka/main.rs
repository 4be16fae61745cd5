//! Kafka's protocol, request by request, against a real broker. Real clients are in `interop`.
#![cfg(feature = "server")]

mod admin;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod fetch;
mod negotiation;
mod produce;

use bytes::Bytes;
use common::client::batch;
use common::kafka::{Kafka, topic_name};
use common::{Server, two_cores};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, MetadataRequest, ProduceRequest, ProduceResponse};
use streamflow::record::Batch;

/// A broker with the topic `t`, which has two partitions.
fn start() -> (Server, Kafka) {
    let server = Server::start(&["--cores", two_cores(), "--cleaning-delay", "100ms"]);
    server.create_topic("t", 2);
    let kafka = Kafka::connect(&server.address);
    (server, kafka)
}

fn outcome<T>(error_code: i16, value: T) -> Result<T, Code> {
    Code::try_from_code(error_code).map_or(Ok(value), Err)
}

fn produce(topic: &str, batches: impl IntoIterator<Item = (i32, Bytes)>) -> ProduceRequest {
    let part = |(index, batch)| {
        PartitionProduceData::default().with_index(index).with_records(Some(batch))
    };
    let partitions = batches.into_iter().map(part).collect();
    let topic =
        TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(partitions);
    ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic])
}

fn offsets(response: ProduceResponse) -> Vec<Result<i64, Code>> {
    let partitions = response.responses.into_iter().flat_map(|topic| topic.partition_responses);
    partitions.map(|partition| outcome(partition.error_code, partition.base_offset)).collect()
}

fn fetch(topic: &str, offsets: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
    let part = |(index, offset)| {
        FetchPartition::default()
            .with_partition(index)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(i32::MAX)
    };
    let partitions = offsets.into_iter().map(part).collect();
    let topic = FetchTopic::default().with_topic(topic_name(topic)).with_partitions(partitions);
    FetchRequest::default().with_min_bytes(1).with_topics(vec![topic])
}

fn metadata(topics: &[&str]) -> MetadataRequest {
    let topic = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    MetadataRequest::default().with_topics(Some(topics.iter().map(topic).collect()))
}

/// The offsets of the records, which are never null.
fn record_offsets(partition: &PartitionData) -> Vec<i64> {
    let (mut bytes, mut offsets) = (partition.records.clone().unwrap(), Vec::new());
    while let Some(batch) = Batch::split(&mut bytes).unwrap() {
        batch.verify_checksum().unwrap();
        offsets.extend(batch.body().unwrap().records().map(|record| record.unwrap().offset));
    }
    offsets
}

impl Kafka {
    #[track_caller]
    fn append(&mut self, topic: &str, partition: i32, batch: Bytes) -> Result<i64, Code> {
        offsets(self.call(12, &produce(topic, [(partition, batch)])))[0]
    }

    #[track_caller]
    fn read(&mut self, request: &FetchRequest) -> Vec<PartitionData> {
        self.call(12, request).responses.remove(0).partitions
    }

    #[track_caller]
    fn describe(&mut self, topic: &str) -> Result<MetadataResponseTopic, Code> {
        let request = metadata(&[topic]).with_allow_auto_topic_creation(false);
        let topic = self.call(12, &request).topics.remove(0);
        outcome(topic.error_code, topic)
    }

    #[track_caller]
    fn assert_served(&mut self) {
        let offset = self.append("t", 0, batch(&["alive"])).unwrap();
        assert_eq!(record_offsets(&self.read(&fetch("t", [(0, offset)]))[0]), [offset]);
    }
}
