//! Creating, changing and deleting the topics of a run.

use std::time::{Duration, Instant};

use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteTopicsRequest, FindCoordinatorRequest,
    IncrementalAlterConfigsRequest,
};
use serde_json::{Value, json};
use ureq::http::Method;

use super::committers::group_id;
use super::generator::{STALL_MAX, connect};
use super::producers::Stream;
use super::protocol::kafka::{TIMEOUT_MS, call, check, text};
use super::protocol::{Kafka, Protocol};
use crate::cli::http::Api;

const READY_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Enough groups to reach each partition of Apache Kafka's offsets topic, which load one by one.
const PROBED_GROUPS_MAX: u32 = 1000;
const RESOURCE_TOPIC: i8 = 2;

type Config = [(String, String)];

/// A way to manage topics, with the address that serves it.
#[derive(Clone, Copy)]
pub(super) enum Admin<'a> {
    Rest(&'a str),
    Kafka(&'a str),
}

impl Admin<'_> {
    pub(super) fn create_topic(self, stream: &Stream, config: &Config) -> anyhow::Result<()> {
        match self {
            Self::Rest(address) => {
                let topic = json!({
                    "name": stream.topic,
                    "partitions": stream.shape.partitions,
                    "replicationFactor": 1,
                    "config": as_json(config),
                });
                Api::at(address).call(Method::POST, &["topics"], Some(topic)).map(drop)
            }
            Self::Kafka(address) => {
                let configs = config.iter().map(|(name, value)| {
                    let setting = CreatableTopicConfig::default().with_name(text(name));
                    setting.with_value(Some(text(value)))
                });
                let topic = CreatableTopic::default()
                    .with_name(text(&stream.topic))
                    .with_num_partitions(stream.shape.partitions as i32)
                    .with_replication_factor(1)
                    .with_configs(configs.collect());
                let request = CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
                let topics =
                    call(&mut connect(address)?, &request.with_topics(vec![topic]))?.topics;
                topics.iter().try_for_each(|t| check(t.error_code, t.error_message.as_ref()))
            }
        }
    }

    /// Apache Kafka confirms a topic before it leads the partitions, or coordinates any group.
    pub(super) fn await_ready(self, stream: &Stream) -> anyhow::Result<()> {
        let Self::Kafka(address) = self else { return Ok(()) };
        let Stream { topic, shape, .. } = stream;
        let socket = &mut connect(address)?;
        let mut probe = || {
            Kafka.stored_ranges(socket, topic, shape.partitions)?;
            for group in 0..shape.committing_groups.min(PROBED_GROUPS_MAX) {
                let group = group_id(topic, group.into());
                let found =
                    call(socket, &FindCoordinatorRequest::default().with_key(text(&group)))?;
                check(found.error_code, found.error_message.as_ref())?;
                Kafka.committed(socket, &group, topic, 0)?;
            }
            anyhow::Ok(())
        };
        let start = Instant::now();
        loop {
            match probe() {
                Err(error) if !error.is::<std::io::Error>() && start.elapsed() < STALL_MAX => {
                    std::thread::sleep(READY_POLL_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn alter_topic(self, topic: &str, config: &Config) -> anyhow::Result<()> {
        match self {
            Self::Rest(address) => {
                let change = json!({ "config": as_json(config) });
                Api::at(address).call(Method::PATCH, &["topics", topic], Some(change)).map(drop)
            }
            Self::Kafka(address) => {
                let configs = config.iter().map(|(name, value)| {
                    AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)))
                });
                let resource = AlterConfigsResource::default()
                    .with_resource_type(RESOURCE_TOPIC)
                    .with_resource_name(text(topic))
                    .with_configs(configs.collect());
                let request =
                    IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
                let topics = call(&mut connect(address)?, &request)?.responses;
                topics.iter().try_for_each(|t| check(t.error_code, t.error_message.as_ref()))
            }
        }
    }

    pub(super) fn delete_topic(self, topic: &str) -> anyhow::Result<()> {
        match self {
            Self::Rest(address) => {
                Api::at(address).call(Method::DELETE, &["topics", topic], None).map(drop)
            }
            Self::Kafka(address) => {
                let request = DeleteTopicsRequest::default()
                    .with_topic_names(vec![text(topic)])
                    .with_timeout_ms(TIMEOUT_MS);
                let topics = call(&mut connect(address)?, &request)?.responses;
                topics.iter().try_for_each(|topic| check(topic.error_code, None))
            }
        }
    }
}

fn as_json(config: &Config) -> Value {
    config.iter().cloned().collect()
}
