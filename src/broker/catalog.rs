//! Which topics and schemas exist: an immutable snapshot, and the records that it is built from.

use std::sync::{Arc, LazyLock};

use flatbuffers::FlatBufferBuilder;
use imbl::OrdMap;

use super::error::{Result, excerpt};
use super::groups::GROUP_LOGS;
use super::schemas::{NewSchema, Schemas};
use super::{BrokerError, PartitionRef, Topic, TopicConfig};
use crate::generated::catalog as stored;
use crate::record::BatchBuilder;
use crate::storage::{LogGroup, PartitionKey, StorageError};

/// The log that the catalog is kept in.
pub(super) const CATALOG_LOG: PartitionRef = PartitionRef::new(0, LogGroup(0), 0);

pub(super) const TOPIC_KEY_PREFIX: &str = "topic/";
const SCHEMA_KEY_PREFIX: &str = "schema/";
const COUNTERS_KEY: &str = "counters";
const CLUSTER_ID_KEY: &str = "cluster-id";

/// The groups' logs, under the name that Kafka gives its own. They can be read, and nothing else.
pub(super) static GROUPS_TOPIC: LazyLock<Arc<Topic>> = LazyLock::new(|| {
    let compacted = [("cleanup.policy".to_owned(), "compact".to_owned())];
    Arc::new(Topic {
        name: "__consumer_offsets".into(),
        id: GROUP_LOGS.0,
        partition_count: GROUP_LOGS.1,
        original_partition_count: GROUP_LOGS.1,
        replication_factor: 1,
        config: TopicConfig::new(compacted).expect("the setting exists"),
        first_group: LogGroup(0),
    })
});

/// The topics and schemas at one moment. A copy is cheap, and shares its parts with the original.
#[derive(Clone, Debug)]
pub struct Catalog {
    by_name: OrdMap<Arc<str>, Arc<Topic>>,
    by_id: OrdMap<u32, Arc<Topic>>,
    partition_count: u64,
    pub(super) schemas: Schemas,
    /// Rises with each change.
    pub(super) version: u64,
    pub(super) next_topic_id: u32,
    pub(super) next_group: LogGroup,
    pub(super) cluster_id: Option<u128>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self {
            by_name: OrdMap::new(),
            by_id: OrdMap::new(),
            partition_count: 0,
            schemas: Schemas::default(),
            version: 0,
            next_topic_id: PartitionKey::FIRST_USER_TOPIC,
            next_group: LogGroup(0),
            cluster_id: None,
        }
    }
}

impl Catalog {
    /// The topic with that name.
    pub fn topic(&self, name: &str) -> Result<&Arc<Topic>> {
        self.by_name.get(name).ok_or_else(|| BrokerError::UnknownTopic(excerpt(name)))
    }

    /// Like [`Self::topic`], or the [internal](Topic::is_internal) one with that name.
    pub fn readable_topic(&self, name: &str) -> Result<&Arc<Topic>> {
        if name == &*GROUPS_TOPIC.name { Ok(&GROUPS_TOPIC) } else { self.topic(name) }
    }

    /// The readable topic with that id, unless it has been deleted.
    pub fn topic_by_id(&self, id: u32) -> Option<&Arc<Topic>> {
        self.by_id.get(&id).or_else(|| (id == GROUPS_TOPIC.id).then(|| &*GROUPS_TOPIC))
    }

    /// Like [`Self::topics`], and then the internal ones that can be read.
    pub fn readable_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics().chain([&*GROUPS_TOPIC])
    }

    /// All topics, by name.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    /// How many partitions the topics have together.
    pub fn partition_count(&self) -> u64 {
        self.partition_count
    }

    /// How many topics have ever been deleted.
    pub(super) fn deleted_count(&self) -> usize {
        (self.next_topic_id - PartitionKey::FIRST_USER_TOPIC) as usize - self.by_id.len()
    }

    /// Whether the id was a topic's, and is no more.
    pub(super) fn is_deleted(&self, id: u32) -> bool {
        (PartitionKey::FIRST_USER_TOPIC..self.next_topic_id).contains(&id)
            && !self.by_id.contains_key(&id)
    }

    /// Takes in one record of the catalog's log.
    pub(super) fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.version += 1;
        let key = str::from_utf8(key).map_err(unreadable)?;
        match (key.strip_prefix(TOPIC_KEY_PREFIX), value) {
            (Some(name), value) => {
                let topic = value.map(|value| decode_topic(name, value)).transpose()?;
                if let Some(old) = self.by_name.remove(name) {
                    self.by_id.remove(&old.id);
                    self.partition_count -= u64::from(old.partition_count);
                }
                if let Some(topic) = topic.map(Arc::new) {
                    self.partition_count += u64::from(topic.partition_count);
                    self.next_topic_id = self.next_topic_id.max(topic.id + 1);
                    self.by_id.insert(topic.id, topic.clone());
                    self.by_name.insert(topic.name.clone(), topic);
                }
            }
            (None, value) if let Some(name) = key.strip_prefix(SCHEMA_KEY_PREFIX) => {
                self.schemas.apply(name, value)?;
            }
            (None, Some(value)) if key == COUNTERS_KEY => {
                let counters =
                    flatbuffers::root::<stored::Counters<'_>>(value).map_err(unreadable)?;
                self.next_topic_id = self.next_topic_id.max(counters.next_topic_id());
                self.next_group = LogGroup(counters.next_group());
            }
            (None, Some(value)) if key == CLUSTER_ID_KEY => {
                self.cluster_id = Some(u128::from_be_bytes(value.try_into().map_err(unreadable)?));
            }
            _ => return Err(unreadable(format!("it has the unknown key {key:?}"))),
        }
        Ok(())
    }
}

/// The records of one change to the catalog, which is stored whole or not at all.
pub(super) struct CatalogChange {
    pub(super) records: BatchBuilder,
    /// The schemas that the records register, already parsed.
    pub(super) schemas: Vec<NewSchema>,
    time_ms: i64,
}

impl CatalogChange {
    pub(super) fn new(time_ms: i64) -> Self {
        Self { records: BatchBuilder::default(), schemas: Vec::new(), time_ms }
    }

    fn push(&mut self, key: &str, value: Option<&[u8]>) {
        self.records.push(self.time_ms, Some(key.as_bytes()), value, &[]);
    }

    pub(super) fn put_topic(&mut self, topic: &Topic) {
        let mut builder = FlatBufferBuilder::new();
        let settings = topic.config.overrides().iter().map(|(name, value)| {
            let (name, value) =
                (Some(builder.create_string(name)), Some(builder.create_string(value)));
            stored::Setting::create(&mut builder, &stored::SettingArgs { name, value })
        });
        let settings: Vec<_> = settings.collect();
        let fields = stored::TopicArgs {
            id: topic.id,
            partition_count: topic.partition_count,
            original_partition_count: topic.original_partition_count,
            replication_factor: topic.replication_factor,
            first_group: topic.first_group.0,
            settings: Some(builder.create_vector(&settings)),
        };
        let root = stored::Topic::create(&mut builder, &fields);
        builder.finish_minimal(root);
        self.push(&format!("{TOPIC_KEY_PREFIX}{}", topic.name), Some(builder.finished_data()));
    }

    pub(super) fn delete_topic(&mut self, name: &str) {
        self.push(&format!("{TOPIC_KEY_PREFIX}{name}"), None);
    }

    pub(super) fn put_schema(&mut self, schema: NewSchema) {
        self.push(&format!("{SCHEMA_KEY_PREFIX}{}", schema.name), Some(&schema.encode()));
        self.schemas.push(schema);
    }

    pub(super) fn delete_schema(&mut self, name: &str) {
        self.push(&format!("{SCHEMA_KEY_PREFIX}{name}"), None);
    }

    pub(super) fn put_cluster_id(&mut self, id: u128) {
        self.push(CLUSTER_ID_KEY, Some(&id.to_be_bytes()));
    }

    /// The counters have a record of their own so that they outlive the topics that raised them.
    pub(super) fn put_counters(&mut self, next_topic_id: u32, next_group: LogGroup) {
        let mut builder = FlatBufferBuilder::new();
        let fields = stored::CountersArgs { next_topic_id, next_group: next_group.0 };
        let root = stored::Counters::create(&mut builder, &fields);
        builder.finish_minimal(root);
        self.push(COUNTERS_KEY, Some(builder.finished_data()));
    }
}

fn decode_topic(name: &str, value: &[u8]) -> Result<Topic> {
    let topic = flatbuffers::root::<stored::Topic<'_>>(value).map_err(unreadable)?;
    let settings = topic.settings().iter().map(|s| (s.name().to_owned(), s.value().to_owned()));
    Ok(Topic {
        name: name.into(),
        id: topic.id(),
        partition_count: topic.partition_count(),
        original_partition_count: topic.original_partition_count().max(1),
        replication_factor: topic.replication_factor(),
        config: TopicConfig::new(settings).map_err(unreadable)?,
        first_group: LogGroup(topic.first_group()),
    })
}

pub(super) fn unreadable(cause: impl ToString) -> BrokerError {
    StorageError::Damaged { file: "a catalog record".to_owned(), what: cause.to_string() }.into()
}
