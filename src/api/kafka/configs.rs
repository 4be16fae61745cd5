//! Reading and changing the settings of topics, and reading the broker's.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_request, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::Kafka;
use super::call::{Call, Refused};
use super::errors::{Failure, Outcome, code_of};
use super::topics::check_change_count;
use crate::api::causes::Causes;
use crate::api::node::NODE_ID;
use crate::broker::{NewTopic, TopicChange, TopicConfig};
use crate::runtime;

/// About what all the settings of one topic take in a reply.
pub(super) const SETTINGS_BYTES: usize = 3 << 10;

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;

const TOPIC_SOURCE: i8 = 1;
const STATIC_BROKER_SOURCE: i8 = 4;
const DEFAULT_SOURCE: i8 = 5;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// The broker's names for the defaults of topics' settings, of those that clients look for.
const BROKER_DEFAULTS: &[(&str, &str)] = &[
    ("cleanup.policy", "log.cleanup.policy"),
    ("compression.type", "compression.type"),
    ("max.message.bytes", "message.max.bytes"),
    ("message.timestamp.type", "log.message.timestamp.type"),
    ("min.insync.replicas", "min.insync.replicas"),
    ("retention.bytes", "log.retention.bytes"),
    ("retention.ms", "log.retention.ms"),
];

pub(super) struct Setting {
    pub(super) name: &'static str,
    pub(super) value: String,
    pub(super) source: i8,
}

pub(super) fn topic_settings(config: &TopicConfig) -> impl Iterator<Item = Setting> {
    config.values().map(|(name, value)| {
        let source =
            if config.overrides().contains_key(name) { TOPIC_SOURCE } else { DEFAULT_SOURCE };
        Setting { name, value, source }
    })
}

impl Setting {
    fn describe(self, with_synonyms: bool, read_only: bool) -> DescribeConfigsResourceResult {
        let value = Some(StrBytes::from(self.value));
        let itself = with_synonyms.then(|| {
            DescribeConfigsSynonym::default()
                .with_name(self.name.into())
                .with_value(value.clone())
                .with_source(self.source)
        });
        DescribeConfigsResourceResult::default()
            .with_name(self.name.into())
            .with_value(value)
            .with_read_only(read_only)
            .with_config_source(self.source)
            .with_synonyms(itself.into_iter().collect())
            .with_documentation(None)
    }
}

impl Kafka<'_> {
    pub(super) async fn describe_configs(
        &self,
        call: &Call<'_>,
        request: DescribeConfigsRequest,
    ) -> Result<(), Refused> {
        if request.resources.len() > self.broker.settings().topics_max + 2 {
            return Err(Refused::TooManyItems);
        }
        self.reserve_reply(call, request.resources.len() * SETTINGS_BYTES).await;
        let (mut body, mut causes, throttle_time_ms) = (call.body(), Causes::default(), 0i32);
        body.put(throttle_time_ms.to_be_bytes());
        body.put_length(request.resources.len());
        for resource in request.resources {
            let settings = self.settings_of(&resource);
            let result = DescribeConfigsResult::default()
                .with_error_code(code_of(&settings))
                .with_error_message(causes.message(&settings))
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name);
            let names = resource.configuration_keys.unwrap_or_default();
            let is_wanted = |setting: &Setting| {
                names.is_empty() || names.iter().any(|name| name == setting.name)
            };
            let read_only = resource.resource_type != TOPIC_RESOURCE;
            let settings = settings.into_iter().flatten().filter(is_wanted);
            let configs =
                settings.map(|setting| setting.describe(request.include_synonyms, read_only));
            body.put_message(&result.with_configs(configs.collect()))?;
            runtime::yield_now().await;
        }
        body.send()
    }

    fn settings_of(&self, resource: &DescribeConfigsResource) -> Outcome<Vec<Setting>> {
        let name = resource.resource_name.as_str();
        match resource.resource_type {
            TOPIC_RESOURCE => {
                Ok(topic_settings(&self.broker.catalog().readable_topic(name)?.config).collect())
            }
            // The settings that have been changed for all nodes while they ran.
            BROKER_RESOURCE if name.is_empty() => Ok(Vec::new()),
            BROKER_RESOURCE if name.parse() == Ok(NODE_ID) => Ok(self.broker_settings()),
            _ => {
                Err(Failure::Protocol(Code::InvalidRequest, "only topics and node 0 have settings"))
            }
        }
    }

    fn broker_settings(&self) -> Vec<Setting> {
        let (new, config) = (NewTopic::with_defaults(""), TopicConfig::default());
        let defaults = topic_settings(&config).filter_map(|setting| {
            let (_, name) = BROKER_DEFAULTS.iter().find(|(name, _)| *name == setting.name)?;
            Some(Setting { name, ..setting })
        });
        let own = [
            ("auto.create.topics.enable", self.broker.settings().auto_create_topics.to_string()),
            ("broker.id", NODE_ID.to_string()),
            ("default.replication.factor", new.replication_factor.to_string()),
            ("delete.topic.enable", true.to_string()),
            ("log.dirs", self.node.data_dir.display().to_string()),
            ("node.id", NODE_ID.to_string()),
            ("num.partitions", new.partition_count.to_string()),
            ("socket.request.max.bytes", self.produce_bytes_max().to_string()),
        ];
        let own = own.map(|(name, value)| Setting { name, value, source: STATIC_BROKER_SOURCE });
        own.into_iter().chain(defaults).collect()
    }

    /// Every setting that is not named goes back to its default.
    pub(super) async fn alter_configs(
        &self,
        call: &Call<'_>,
        request: AlterConfigsRequest,
    ) -> Result<(), Refused> {
        check_change_count(request.resources.len())?;
        let (mut responses, mut causes) = (Vec::new(), Causes::default());
        for resource in request.resources {
            let replace = |config: &TopicConfig| {
                let reset = config.overrides().keys().map(|name| (name.clone(), None));
                let given = resource.configs.iter();
                let given =
                    given.map(|one| (one.name.to_string(), one.value.as_deref().map(Into::into)));
                Ok(reset.chain(given).collect())
            };
            let (kind, name) = (resource.resource_type, resource.resource_name);
            let outcome = self.reconfigure(kind, &name, request.validate_only, replace).await;
            responses.push(
                alter_configs_response::AlterConfigsResourceResponse::default()
                    .with_error_code(code_of(&outcome))
                    .with_error_message(causes.message(&outcome))
                    .with_resource_type(kind)
                    .with_resource_name(name),
            );
        }
        call.reply(&AlterConfigsResponse::default().with_responses(responses))
    }

    pub(super) async fn incremental_alter_configs(
        &self,
        call: &Call<'_>,
        request: IncrementalAlterConfigsRequest,
    ) -> Result<(), Refused> {
        check_change_count(request.resources.len())?;
        let (mut responses, mut causes) = (Vec::new(), Causes::default());
        for resource in request.resources {
            let edit = |config: &TopicConfig| {
                resource
                    .configs
                    .iter()
                    .map(|one| Ok((one.name.to_string(), edited(config, one)?)))
                    .collect()
            };
            let (kind, name) = (resource.resource_type, resource.resource_name);
            let outcome = self.reconfigure(kind, &name, request.validate_only, edit).await;
            responses.push(
                incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                    .with_error_code(code_of(&outcome))
                    .with_error_message(causes.message(&outcome))
                    .with_resource_type(kind)
                    .with_resource_name(name),
            );
        }
        call.reply(&IncrementalAlterConfigsResponse::default().with_responses(responses))
    }

    async fn reconfigure(
        &self,
        resource_type: i8,
        name: &str,
        validate_only: bool,
        changes: impl FnOnce(&TopicConfig) -> Outcome<BTreeMap<String, Option<String>>>,
    ) -> Outcome<()> {
        if resource_type != TOPIC_RESOURCE {
            let cause = "only topics' settings can be changed here; the broker's are flags of `streamflow serve`";
            return Err(Failure::Protocol(Code::InvalidRequest, cause));
        }
        let config = changes(&self.broker.catalog().topic(name)?.config)?;
        self.change_topic(name, TopicChange { config, ..TopicChange::default() }, validate_only)
            .await
    }
}

/// The value that an operation gives its setting, or `None` for the default.
fn edited(
    config: &TopicConfig,
    operation: &incremental_alter_configs_request::AlterableConfig,
) -> Outcome<Option<String>> {
    let refuse = |cause| Err(Failure::Protocol(Code::InvalidRequest, cause));
    match (operation.config_operation, operation.value.as_deref()) {
        (DELETE, _) => Ok(None),
        (_, None) => refuse("a topic setting cannot be null"),
        (SET, Some(value)) => Ok(Some(value.to_owned())),
        (kind @ (APPEND | SUBTRACT), Some(items)) => {
            let current = config.values().find(|(name, _)| operation.name == **name);
            let current = current.map(|(_, value)| value).unwrap_or_default();
            let is_named = |item: &&str| items.split(',').any(|named| named.trim() == *item);
            let kept = current.split(',').filter(|item| !item.is_empty() && !is_named(item));
            Ok(Some(kept.chain((kind == APPEND).then_some(items)).collect::<Vec<_>>().join(",")))
        }
        _ => refuse("the operation on a setting must be set, delete, append or subtract"),
    }
}
