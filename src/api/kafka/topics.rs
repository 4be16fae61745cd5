//! Creating, growing and deleting topics.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use uuid::Uuid;

use super::Kafka;
use super::call::{Call, Refused, text};
use super::configs::{SETTINGS_BYTES, topic_settings};
use super::errors::{Failure, Outcome, code_of};
use crate::api::causes::Causes;
use crate::api::node::NODE_ID;
use crate::broker::{NewTopic, Topic, TopicChange};
use crate::runtime;

/// The most topics that one request may create, change or delete, as in Kafka.
const CHANGES_MAX: usize = 10_000;
/// Stands for the broker's default, or for a number that the assignments give.
const UNSET: i32 = -1;

const MISASSIGNED: Failure = Failure::Protocol(
    Code::InvalidReplicaAssignment,
    "the assignments must name each new partition once, with node 0 as its only replica",
);

pub(super) fn check_change_count(count: usize) -> Result<(), Refused> {
    (count <= CHANGES_MAX).then_some(()).ok_or(Refused::TooManyItems)
}

fn is_assignable(replicas: &[BrokerId]) -> bool {
    replicas == [BrokerId(NODE_ID)]
}

impl Kafka<'_> {
    pub(super) async fn create_topics(
        &self,
        call: &Call<'_>,
        request: CreateTopicsRequest,
    ) -> Result<(), Refused> {
        check_change_count(request.topics.len())?;
        self.reserve_reply(call, request.topics.len() * SETTINGS_BYTES).await;
        let (mut body, mut causes, throttle_time_ms) = (call.body(), Causes::default(), 0i32);
        body.put(throttle_time_ms.to_be_bytes());
        body.put_length(request.topics.len());
        for wanted in request.topics {
            let created = self.create_topic(&wanted, request.validate_only).await;
            let mut result = CreatableTopicResult::default()
                .with_name(wanted.name)
                .with_error_code(code_of(&created))
                .with_error_message(causes.message(&created));
            if let Ok(topic) = created {
                let configs = topic_settings(&topic.config).map(|setting| {
                    CreatableTopicConfigs::default()
                        .with_name(setting.name.into())
                        .with_value(Some(setting.value.into()))
                        .with_config_source(setting.source)
                });
                result.topic_id =
                    if request.validate_only { Uuid::nil() } else { self.topic_uuid(topic.id) };
                result.num_partitions = topic.partition_count as i32;
                result.replication_factor = topic.replication_factor as i16;
                result.configs = Some(configs.collect());
            }
            body.put_message(&result)?;
            runtime::yield_now().await;
        }
        body.send()
    }

    async fn create_topic(
        &self,
        wanted: &CreatableTopic,
        validate_only: bool,
    ) -> Outcome<Arc<Topic>> {
        let mut new = NewTopic::with_defaults(&wanted.name);
        match (
            wanted.num_partitions,
            i32::from(wanted.replication_factor),
            wanted.assignments.len(),
        ) {
            (count, factor, 0) => {
                new.partition_count =
                    if count == UNSET { new.partition_count } else { count.into() };
                new.replication_factor =
                    if factor == UNSET { new.replication_factor } else { factor.into() };
            }
            (UNSET, UNSET, count) => {
                let assignable =
                    wanted.assignments.iter().filter(|one| is_assignable(&one.broker_ids));
                let indexes: BTreeSet<_> = assignable.map(|one| one.partition_index).collect();
                if !indexes.into_iter().eq(0..count as i32) {
                    return Err(MISASSIGNED);
                }
                new.partition_count = count as i64;
            }
            _ => {
                let cause =
                    "with assignments, the partition count and replication factor must be -1";
                return Err(Failure::Protocol(Code::InvalidRequest, cause));
            }
        }
        for setting in &wanted.configs {
            let null = Failure::Protocol(Code::InvalidConfig, "a topic setting cannot be null");
            new.config
                .insert(setting.name.to_string(), setting.value.as_ref().ok_or(null)?.to_string());
        }
        Ok(match validate_only {
            true => self.broker.preview_creation(new)?.into(),
            false => self.broker.create_topic(new).await?,
        })
    }

    pub(super) async fn create_partitions(
        &self,
        call: &Call<'_>,
        request: CreatePartitionsRequest,
    ) -> Result<(), Refused> {
        check_change_count(request.topics.len())?;
        let (mut results, mut causes) = (Vec::new(), Causes::default());
        for wanted in request.topics {
            let grown = self.grow_topic(&wanted, request.validate_only).await;
            results.push(
                CreatePartitionsTopicResult::default()
                    .with_name(wanted.name)
                    .with_error_code(code_of(&grown))
                    .with_error_message(causes.message(&grown)),
            );
        }
        call.reply(&CreatePartitionsResponse::default().with_results(results))
    }

    async fn grow_topic(&self, wanted: &CreatePartitionsTopic, validate_only: bool) -> Outcome<()> {
        let count = i64::from(wanted.count);
        let added = count - i64::from(self.broker.catalog().topic(&wanted.name)?.partition_count);
        if added == 0 {
            return Err(Failure::Protocol(
                Code::InvalidPartitions,
                "the topic has that many partitions already",
            ));
        }
        // Some clients send an empty list for none.
        let assignments = wanted.assignments.as_deref().unwrap_or_default();
        if !assignments.is_empty()
            && (assignments.len() as i64 != added
                || !assignments.iter().all(|one| is_assignable(&one.broker_ids)))
        {
            return Err(MISASSIGNED);
        }
        let change = TopicChange { partition_count: Some(count), ..TopicChange::default() };
        self.change_topic(&wanted.name, change, validate_only).await
    }

    pub(super) async fn change_topic(
        &self,
        name: &str,
        change: TopicChange,
        validate_only: bool,
    ) -> Outcome<()> {
        runtime::yield_now().await;
        Ok(match validate_only {
            true => self.broker.preview_change(name, change).map(drop),
            false => self.broker.alter_topic(name, change).await.map(drop),
        }?)
    }

    pub(super) async fn delete_topics(
        &self,
        call: &Call<'_>,
        request: DeleteTopicsRequest,
    ) -> Result<(), Refused> {
        check_change_count(request.topics.len() + request.topic_names.len())?;
        let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
        let (mut results, mut causes) = (Vec::new(), Causes::default());
        for (name, uuid) in
            by_name.chain(request.topics.into_iter().map(|one| (one.name, one.topic_id)))
        {
            let deleted =
                self.delete_topic(name.as_ref().map_or("", |name| name.as_str()), uuid).await;
            let result = DeletableTopicResult::default()
                .with_error_code(code_of(&deleted))
                .with_error_message(causes.message(&deleted));
            results.push(match deleted {
                Ok(topic) => result
                    .with_name(Some(text(&topic.name).into()))
                    .with_topic_id(self.topic_uuid(topic.id)),
                Err(_) => result.with_name(name).with_topic_id(uuid),
            });
        }
        call.reply(&DeleteTopicsResponse::default().with_responses(results))
    }

    async fn delete_topic(&self, name: &str, uuid: Uuid) -> Outcome<Arc<Topic>> {
        let topic = self.find_topic(&self.broker.catalog(), name, uuid)?.clone();
        self.broker.delete_topic_by_id(topic.id).await?;
        Ok(topic)
    }
}
