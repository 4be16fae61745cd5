//! What there is, and where: nodes, topics, coordinators and directories.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse, FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest,
    MetadataResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::Kafka;
use super::call::{Call, Refused, text};
use super::errors::{Failure, Outcome, code_of};
use crate::api::causes::Causes;
use crate::api::node::NODE_ID;
use crate::broker::{BrokerError, LEADER_EPOCH, Topic};
use crate::runtime::Quota;

/// About what a topic, and each of its partitions, take while a reply is made.
const LISTED_TOPIC_BYTES: usize = 700;
const LISTED_PARTITION_BYTES: usize = 200;
const ITEMS_PER_YIELD: usize = 2048;
const COORDINATOR_KEYS_MAX: usize = 65_536;

const THIS_NODE: BrokerId = BrokerId(NODE_ID);
const BROKER_ENDPOINTS: i8 = 1;
const GROUP_COORDINATOR: i8 = 0;
const TRANSACTION_COORDINATOR: i8 = 1;

impl Kafka<'_> {
    fn cluster_name(&self) -> StrBytes {
        URL_SAFE_NO_PAD.encode(self.cluster_id.to_be_bytes()).into()
    }

    /// Waits until there is memory for a reply of about this size.
    pub(super) async fn reserve_reply(&self, call: &Call<'_>, size_bytes: usize) {
        let reservation = self.memory.replies.reserve(size_bytes).await;
        call.outbox.borrow_mut().reservations.push(reservation);
    }

    async fn reserve_listing(&self, call: &Call<'_>, topics: impl Iterator<Item = &Arc<Topic>>) {
        let size_bytes = |topic: &Arc<Topic>| {
            LISTED_TOPIC_BYTES + LISTED_PARTITION_BYTES * topic.partition_count as usize
        };
        self.reserve_reply(call, topics.map(size_bytes).sum()).await;
    }

    pub(super) async fn metadata(
        &self,
        call: &Call<'_>,
        request: MetadataRequest,
    ) -> Result<(), Refused> {
        let (mut known, mut topics) = (BTreeMap::new(), Vec::new());
        let mut quota = Quota::new(ITEMS_PER_YIELD);
        match request.topics.filter(|topics| !topics.is_empty() || call.version() > 0) {
            None => known.extend(
                self.broker.catalog().readable_topics().map(|topic| (topic.id, topic.clone())),
            ),
            Some(wanted) if wanted.len() > 2 * self.broker.settings().topics_max => {
                return Err(Refused::TooManyItems);
            }
            Some(wanted) => {
                for wanted in wanted {
                    match self.look_up(&wanted, request.allow_auto_topic_creation).await {
                        Ok(topic) => drop(known.insert(topic.id, topic)),
                        Err(error) => topics.push(
                            MetadataResponseTopic::default()
                                .with_error_code(Failure::from(error).code())
                                .with_name(
                                    wanted.name.or((call.version() < 12).then(Default::default)),
                                )
                                .with_topic_id(wanted.topic_id),
                        ),
                    }
                    quota.spend(1).await;
                }
            }
        }

        self.reserve_listing(call, known.values()).await;
        for topic in known.into_values() {
            let mut partitions = Vec::with_capacity(topic.partition_count as usize);
            for index in 0..topic.partition_count as i32 {
                partitions.push(
                    MetadataResponsePartition::default()
                        .with_partition_index(index)
                        .with_leader_id(THIS_NODE)
                        .with_leader_epoch(LEADER_EPOCH)
                        .with_replica_nodes(vec![THIS_NODE])
                        .with_isr_nodes(vec![THIS_NODE]),
                );
                quota.spend(1).await;
            }
            topics.push(
                MetadataResponseTopic::default()
                    .with_name(Some(text(&topic.name).into()))
                    .with_topic_id(self.topic_uuid(topic.id))
                    .with_is_internal(topic.is_internal())
                    .with_partitions(partitions),
            );
        }
        let node = MetadataResponseBroker::default()
            .with_node_id(THIS_NODE)
            .with_host(text(&self.advertised.host))
            .with_port(self.advertised.port.into());
        call.reply(
            &MetadataResponse::default()
                .with_brokers(vec![node])
                .with_cluster_id(Some(self.cluster_name()))
                .with_controller_id(THIS_NODE)
                .with_topics(topics),
        )
    }

    /// Kafka's producers have a topic created by asking about it.
    async fn look_up(
        &self,
        wanted: &MetadataRequestTopic,
        may_create: bool,
    ) -> Result<Arc<Topic>, BrokerError> {
        let name = wanted.name.as_ref().map_or("", |name| name.as_str());
        match self.find_readable(&self.broker.catalog(), name, wanted.topic_id).cloned() {
            Err(BrokerError::UnknownTopic(_)) if may_create => {
                self.broker.topic_for_writing(name).await
            }
            found => found,
        }
    }

    pub(super) async fn describe_cluster(
        &self,
        call: &Call<'_>,
        request: DescribeClusterRequest,
    ) -> Result<(), Refused> {
        let response = DescribeClusterResponse::default();
        if request.endpoint_type != BROKER_ENDPOINTS {
            let cause = "StreamFlow has no separate controllers: use --bootstrap-server";
            let response = response.with_error_code(Code::MismatchedEndpointType.code());
            return call.reply(&response.with_error_message(Some(cause.into())));
        }
        let node = DescribeClusterBroker::default()
            .with_broker_id(THIS_NODE)
            .with_host(text(&self.advertised.host))
            .with_port(self.advertised.port.into());
        call.reply(
            &response
                .with_cluster_id(self.cluster_name())
                .with_controller_id(THIS_NODE)
                .with_brokers(vec![node]),
        )
    }

    pub(super) async fn find_coordinator(
        &self,
        call: &Call<'_>,
        request: FindCoordinatorRequest,
    ) -> Result<(), Refused> {
        if request.coordinator_keys.len() > COORDINATOR_KEYS_MAX {
            return Err(Refused::TooManyItems);
        }
        let found: Outcome<_> = match request.key_type {
            GROUP_COORDINATOR => {
                Ok((THIS_NODE, text(&self.advertised.host), self.advertised.port.into()))
            }
            TRANSACTION_COORDINATOR => Err(self.no_transactions()),
            _ => Err(Failure::Protocol(
                Code::UnsupportedVersion,
                "StreamFlow does not support share groups",
            )),
        };
        let (node_id, host, port) = found.clone().unwrap_or((BrokerId(-1), StrBytes::new(), -1));
        let (response, mut causes) = (FindCoordinatorResponse::default(), Causes::default());
        if call.version() < 4 {
            let response = response
                .with_error_code(code_of(&found))
                .with_error_message(causes.message(&found));
            return call.reply(&response.with_node_id(node_id).with_host(host).with_port(port));
        }
        let coordinators = request.coordinator_keys.into_iter().map(|key| {
            Coordinator::default()
                .with_key(key)
                .with_error_code(code_of(&found))
                .with_error_message(causes.message(&found))
                .with_node_id(node_id)
                .with_host(host.clone())
                .with_port(port)
        });
        call.reply(&response.with_coordinators(coordinators.collect()))
    }

    pub(super) async fn describe_log_dirs(
        &self,
        call: &Call<'_>,
        request: DescribeLogDirsRequest,
    ) -> Result<(), Refused> {
        let catalog = self.broker.catalog();
        let wanted = request.topics.map(|topics| {
            let known = topics
                .into_iter()
                .filter_map(|t| Some((catalog.topic(&t.topic).ok()?.id, t.partitions)));
            let partitions =
                known.flat_map(|(id, indexes)| indexes.into_iter().map(move |index| (id, index)));
            partitions.collect::<BTreeSet<_>>()
        });
        self.reserve_listing(call, catalog.topics()).await;
        let (mut listed, mut references) = (Vec::new(), Vec::new());
        for topic in catalog.topics() {
            let is_wanted = |index: &i32| {
                wanted.as_ref().is_none_or(|wanted| wanted.contains(&(topic.id, *index)))
            };
            let indexes: Vec<_> = (0..topic.partition_count as i32).filter(is_wanted).collect();
            references.extend(indexes.iter().flat_map(|&index| topic.partition(index)));
            listed.extend((!indexes.is_empty()).then_some((topic, indexes)));
        }
        let mut statuses = self.broker.partition_statuses(references).await?.into_iter();
        let topics = listed.into_iter().map(|(topic, indexes)| {
            let partitions = indexes.into_iter().zip(&mut statuses).map(|(index, status)| {
                DescribeLogDirsPartition::default()
                    .with_partition_index(index)
                    .with_partition_size(status.size_bytes as i64)
            });
            DescribeLogDirsTopic::default()
                .with_name(text(&topic.name).into())
                .with_partitions(partitions.collect())
        });

        let mut directory = DescribeLogDirsResult::default()
            .with_log_dir(text(&self.node.data_dir.to_string_lossy()))
            .with_topics(topics.collect());
        let path = self.node.data_dir.clone();
        if let Ok(volume) = blocking::unblock(|| rustix::fs::statvfs(path)).await {
            directory.total_bytes = volume.f_blocks.saturating_mul(volume.f_frsize) as i64;
            directory.usable_bytes = volume.f_bavail.saturating_mul(volume.f_frsize) as i64;
        }
        call.reply(&DescribeLogDirsResponse::default().with_results(vec![directory]))
    }
}
