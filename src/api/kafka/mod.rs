//! Kafka's protocol: which requests are served, in which versions, and by whom.
//!
//! A reply has no place for an error in its request's layout, so a request that cannot be decoded
//! closes the connection, as it does in Kafka.

mod call;
mod cluster;
mod configs;
mod errors;
mod fetch;
mod group_admin;
mod groups;
mod newer_groups;
mod offsets;
mod offsets_topic;
mod partitions;
mod produce;
mod topics;

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use uuid::Uuid;

use self::call::{Call, Header, Refused};
use self::produce::Producing;
use super::connection::{Framing, Outbox, Protocol};
use super::node::{HostPort, Node};
use crate::broker::{Broker, BrokerError, Catalog, RequestMemory, Topic};
use crate::runtime::Reservation;
use crate::runtime::host::Socket;
use crate::wire::FRAME_BYTES_MAX;

/// Kafka's own limit, which some clients fill by default.
pub(super) const PRODUCE_BYTES_MAX: usize = 100 << 20;

pub(super) struct Kafka<'a> {
    socket: &'a Socket,
    broker: &'a Broker,
    memory: &'a RequestMemory,
    node: &'a Node,
    /// Where this client is told that the broker is.
    advertised: HostPort,
    peer: SocketAddr,
    cluster_id: u128,
    /// The client has said that it is built on librdkafka.
    is_librdkafka: Cell<bool>,
}

pub(super) enum Pending {
    Producing(Header, Producing),
    Unread(Bytes),
    Refused(Refused),
}

/// Lists each request with the versions that are advertised, and the method that serves it.
macro_rules! apis {
    ($($key:ident $min:literal..=$max:literal $(=> $handler:ident)?,)*) => {
        const APIS: &[(ApiKey, i16, i16)] = &[$((ApiKey::$key, $min, $max)),*];

        impl Kafka<'_> {
            async fn dispatch(&self, call: &Call<'_>, body: Bytes) -> Result<(), Refused> {
                match (call.header.key, call.header.version) {
                    // Boxed, so that a request does not carry the state of every other kind.
                    $($((ApiKey::$key, $min..=$max) => {
                        Box::pin(self.$handler(call, call.header.decode(body)?)).await
                    })?)*
                    (ApiKey::ApiVersions, _) => call.reply_in_version(0, &self.versions(true)),
                    (key, version) => Err(Refused::Unsupported { key: key as i16, version }),
                }
            }
        }
    };
}

apis! {
    // Versions 0 to 2 are refused, but librdkafka compresses only for a broker that lists them.
    Produce 0..=13,
    Fetch 4..=18 => fetch,
    ListOffsets 1..=6 => list_offsets,
    Metadata 0..=13 => metadata,
    OffsetCommit 2..=9 => offset_commit,
    OffsetFetch 1..=9 => offset_fetch,
    FindCoordinator 0..=6 => find_coordinator,
    JoinGroup 0..=9 => join_group,
    Heartbeat 0..=4 => heartbeat,
    LeaveGroup 0..=5 => leave_group,
    SyncGroup 0..=5 => sync_group,
    DescribeGroups 0..=6 => describe_groups,
    ListGroups 0..=5 => list_groups,
    ApiVersions 0..=4 => api_versions,
    CreateTopics 2..=7 => create_topics,
    DeleteTopics 1..=6 => delete_topics,
    DeleteRecords 0..=2 => delete_records,
    InitProducerId 0..=5 => init_producer_id,
    OffsetForLeaderEpoch 2..=4 => offset_for_leader_epoch,
    DescribeConfigs 1..=4 => describe_configs,
    AlterConfigs 0..=2 => alter_configs,
    DescribeLogDirs 1..=4 => describe_log_dirs,
    CreatePartitions 0..=3 => create_partitions,
    DeleteGroups 0..=2 => delete_groups,
    IncrementalAlterConfigs 0..=1 => incremental_alter_configs,
    OffsetDelete 0..=0 => offset_delete,
    DescribeCluster 0..=2 => describe_cluster,
    ConsumerGroupHeartbeat 0..=1 => refuse_consumer_protocol,
    ShareGroupHeartbeat 1..=1 => refuse_share_group,
}

impl<'a> Kafka<'a> {
    pub(super) async fn new(
        socket: &'a Socket,
        broker: &'a Broker,
        memory: &'a RequestMemory,
        node: &'a Node,
    ) -> io::Result<Self> {
        let (local, peer) = socket.addresses()?;
        Ok(Self {
            socket,
            broker,
            memory,
            node,
            advertised: node.advertised.clone().unwrap_or_else(|| local.into()),
            peer,
            cluster_id: broker.cluster_id().await.map_err(io::Error::other)?,
            is_librdkafka: Cell::new(false),
        })
    }

    async fn api_versions(
        &self,
        call: &Call<'_>,
        request: ApiVersionsRequest,
    ) -> Result<(), Refused> {
        let software = request.client_software_name;
        self.is_librdkafka.set(software.contains("rdkafka") || software.starts_with("confluent-"));
        call.reply(&self.versions(false))
    }

    /// A client that is `too_new` asks again, in a version from the list.
    fn versions(&self, too_new: bool) -> ApiVersionsResponse {
        let is_offered = |key| self.is_librdkafka.get() || !newer_groups::KEYS.contains(key);
        let offered = APIS.iter().filter(|(key, ..)| is_offered(key)).map(|&(key, min, max)| {
            ApiVersion::default()
                .with_api_key(key as i16)
                .with_min_version(min)
                .with_max_version(max)
        });
        ApiVersionsResponse::default()
            .with_error_code(if too_new { ResponseError::UnsupportedVersion.code() } else { 0 })
            .with_api_keys(offered.collect())
    }

    /// The cluster's id with the topic's in its last four bytes, so no table is needed.
    fn topic_uuid(&self, id: u32) -> Uuid {
        Uuid::from_u128(self.cluster_id >> 32 << 32 | u128::from(id))
    }

    /// The topic with that id, or with that name if the id is nil.
    fn find_readable<'c>(
        &self,
        catalog: &'c Catalog,
        name: &str,
        uuid: Uuid,
    ) -> Result<&'c Arc<Topic>, BrokerError> {
        if uuid.is_nil() {
            return catalog.readable_topic(name);
        }
        let topic = catalog.topic_by_id(uuid.as_u128() as u32);
        topic.filter(|topic| self.topic_uuid(topic.id) == uuid).ok_or(BrokerError::UnknownTopicId)
    }

    /// Like [`Self::find_readable`], for a topic that is to be changed.
    fn find_topic<'c>(
        &self,
        catalog: &'c Catalog,
        name: &str,
        uuid: Uuid,
    ) -> Result<&'c Arc<Topic>, BrokerError> {
        match self.find_readable(catalog, name, uuid)? {
            topic if topic.is_internal() => Err(BrokerError::InternalTopic(topic.name.clone())),
            topic => Ok(topic),
        }
    }

    fn produce_bytes_max(&self) -> usize {
        (self.broker.settings().shard_bytes / 4).clamp(FRAME_BYTES_MAX, PRODUCE_BYTES_MAX)
    }

    async fn answer_query(
        &self,
        mut frame: Bytes,
        outbox: &RefCell<Outbox>,
    ) -> Result<(), Refused> {
        let (header, mut client_id) = Header::take(&mut frame)?;
        // These give up their memory while they wait, so nothing may keep the frame.
        if matches!(header.key, ApiKey::JoinGroup | ApiKey::SyncGroup) {
            client_id = call::text(&client_id);
        }
        self.dispatch(&Call { header, client_id, outbox }, frame).await
    }
}

impl Protocol for Kafka<'_> {
    type Pending = Pending;

    fn framing(&self, start: &[u8]) -> Framing<Pending> {
        let Some(&[s0, s1, s2, s3, k0, k1]) = start.first_chunk() else { return Framing::Short(6) };
        let size_bytes = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
        let is_write = i16::from_be_bytes([k0, k1]) == ApiKey::Produce as i16;
        let size_bytes_max = if is_write { self.produce_bytes_max() } else { FRAME_BYTES_MAX };
        match is_write {
            _ if size_bytes > size_bytes_max => {
                Framing::Lost(Some(Pending::Refused(Refused::TooLarge {
                    size_bytes,
                    size_bytes_max,
                })))
            }
            true => Framing::Write(4 + size_bytes),
            false => Framing::Query(4 + size_bytes),
        }
    }

    async fn accept(&self, mut frame: Bytes, reservation: Option<&Reservation>) -> Pending {
        if frame.get(4..6) != Some(&(ApiKey::Produce as i16).to_be_bytes()) {
            return Pending::Unread(frame);
        }
        let start = async {
            let (header, _) = Header::take(&mut frame)?;
            Ok(Pending::Producing(header, self.produce(header, frame, reservation).await?))
        };
        start.await.unwrap_or_else(Pending::Refused)
    }

    async fn answer(&self, pending: Pending, outbox: &RefCell<Outbox>) -> io::Result<()> {
        let outcome = match pending {
            Pending::Producing(header, producing) => producing.answer(header, outbox).await,
            Pending::Unread(frame) => self.answer_query(frame, outbox).await,
            Pending::Refused(refused) => Err(refused),
        };
        outcome.map_err(|refused| refused.close(self.peer))
    }
}
