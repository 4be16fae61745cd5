//! Creating, changing and deleting topics. The catalog has one writer, on the shard with its log.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{CATALOG_LOG, CatalogChange};
use super::error::Result;
use super::shard::Shard;
use super::topic::check_name;
use super::{Broker, BrokerError, Catalog, Settings, Topic, TopicConfig};
use crate::runtime;
use crate::storage::LogGroup;

const DEFAULT_PARTITIONS: i64 = 3;
const NODE_COUNT: u16 = 1;

/// A topic to create. The numbers are as the client gave them, and are checked.
#[derive(Clone, Debug)]
pub struct NewTopic {
    /// Its name.
    pub name: String,
    /// How many partitions it has.
    pub partition_count: i64,
    /// How many nodes hold each.
    pub replication_factor: i64,
    /// The settings that are not to have their defaults.
    pub config: BTreeMap<String, String>,
}

impl NewTopic {
    /// The topic that a write to a missing one creates.
    pub fn with_defaults(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            partition_count: DEFAULT_PARTITIONS,
            replication_factor: 1,
            config: BTreeMap::new(),
        }
    }
}

/// What to change about a topic.
#[derive(Clone, Debug, Default)]
pub struct TopicChange {
    /// The new number of partitions, which cannot be lower than the old.
    pub partition_count: Option<i64>,
    /// New values for settings. `None` puts one back to its default.
    pub config: BTreeMap<String, Option<String>>,
}

impl Broker {
    /// Creates a topic, durably.
    pub async fn create_topic(&self, new: NewTopic) -> Result<Arc<Topic>> {
        let name = new.name.clone();
        let catalog = self.change_catalog(|catalog, settings, change| {
            let topic = created(catalog, settings, new)?;
            change.put_topic(&topic);
            let next_group = topic.first_group.0.wrapping_add(topic.partition_count as u8);
            change.put_counters(topic.id + 1, LogGroup(next_group));
            Ok(())
        });
        catalog.await?.topic(&name).cloned()
    }

    /// What [`Self::create_topic`] would return now. Nothing changes.
    pub fn preview_creation(&self, new: NewTopic) -> Result<Topic> {
        created(&self.catalog(), self.settings(), new)
    }

    /// The topic that a write to `name` goes to. It is created if that is allowed.
    pub async fn topic_for_writing(&self, name: &str) -> Result<Arc<Topic>> {
        let missing = match self.shared.catalog.load().topic(name) {
            Ok(topic) => return Ok(topic.clone()),
            Err(missing) => missing,
        };
        check_name(name)?;
        if !self.settings().auto_create_topics {
            return Err(missing);
        }
        match self.create_topic(NewTopic::with_defaults(name)).await {
            Err(BrokerError::TopicExists(_)) => self.catalog().topic(name).cloned(),
            outcome => outcome,
        }
    }

    /// Changes a topic, durably: all of the change or none.
    pub async fn alter_topic(&self, name: &str, wanted: TopicChange) -> Result<Arc<Topic>> {
        let owned_name = name.to_owned();
        let catalog = self.change_catalog(move |catalog, settings, change| {
            change.put_topic(&changed(catalog, settings, &owned_name, wanted)?);
            Ok(())
        });
        catalog.await?.topic(name).cloned()
    }

    /// What [`Self::alter_topic`] would return now. Nothing changes.
    pub fn preview_change(&self, name: &str, wanted: TopicChange) -> Result<Topic> {
        changed(&self.catalog(), self.settings(), name, wanted)
    }

    /// Deletes a topic and its records, durably.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        self.delete_topic_by_id(self.catalog().topic(name)?.id).await
    }

    /// Like [`Self::delete_topic`], and never hits a later topic of the same name.
    pub async fn delete_topic_by_id(&self, id: u32) -> Result<()> {
        let catalog = self.change_catalog(move |catalog, _, change| {
            change.delete_topic(&catalog.topic_by_id(id).ok_or(BrokerError::TopicDeleted)?.name);
            Ok(())
        });
        catalog.await.map(drop)
    }

    /// What tells this cluster from all others. It is drawn, durably, when it is first wanted.
    pub async fn cluster_id(&self) -> Result<u128> {
        let mut catalog = self.catalog();
        loop {
            if let Some(id) = catalog.cluster_id {
                return Ok(id);
            }
            let drawn = self.change_catalog(|catalog, _, change| {
                // Without its top bit, its base64 never starts with a hyphen, as an option does.
                let random =
                    u128::from(runtime::random() >> 1) << 64 | u128::from(runtime::random());
                change.put_cluster_id(catalog.cluster_id.unwrap_or(random));
                Ok(())
            });
            catalog = drawn.await?;
        }
    }

    /// Stores what `decide` makes of the latest catalog, and returns the catalog that results.
    pub(super) async fn change_catalog(
        &self,
        decide: impl FnOnce(&Catalog, &Settings, &mut CatalogChange) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Catalog>> {
        let job = async move |shard: std::rc::Rc<Shard>| {
            let _only_writer = shard.catalog_writer.lock().await;
            let mut catalog = Catalog::clone(&shard.shared.catalog.load());
            let mut change = CatalogChange::new(runtime::unix_time_ms());
            decide(&catalog, &shard.shared.settings, &mut change)?;
            if let Some(batch) = change.records.finish(None) {
                for record in batch.body()?.records() {
                    let record = record?;
                    catalog.apply(record.key.unwrap_or_default(), record.value)?;
                }
                change.schemas.into_iter().for_each(|schema| catalog.schemas.adopt(schema));
                shard.propose(CATALOG_LOG, &batch, runtime::unix_time_ms())?;
                shard.log.durable(shard.log.proposed()).await?;
            }
            Ok(shard.shared.publish(catalog))
        };
        self.ask(self.shard_of(CATALOG_LOG), job).await?
    }
}

fn changed(
    catalog: &Catalog,
    settings: &Settings,
    name: &str,
    wanted: TopicChange,
) -> Result<Topic> {
    let mut topic = Topic::clone(catalog.topic(name)?);
    if let Some(count) = wanted.partition_count {
        topic.partition_count = partition_count(catalog, settings, topic.partition_count, count)?;
    }
    topic.config = topic.config.changed(wanted.config)?;
    Ok(topic)
}

fn created(catalog: &Catalog, settings: &Settings, new: NewTopic) -> Result<Topic> {
    check_name(&new.name)?;
    if catalog.topic(&new.name).is_ok() {
        return Err(BrokerError::TopicExists(new.name));
    }
    if !(1..=NODE_COUNT.into()).contains(&new.replication_factor) {
        let (requested, node_count) = (new.replication_factor, NODE_COUNT);
        return Err(BrokerError::InvalidReplicationFactor { requested, node_count });
    }
    if catalog.next_topic_id == u32::MAX || catalog.topics().len() >= settings.topics_max {
        return Err(BrokerError::InvalidPartitionCount(format!(
            "the broker has its limit of {} topics, which rises with --memory",
            settings.topics_max
        )));
    }
    let partition_count = partition_count(catalog, settings, 0, new.partition_count)?;
    Ok(Topic {
        name: new.name.into(),
        id: catalog.next_topic_id,
        partition_count,
        original_partition_count: partition_count,
        replication_factor: new.replication_factor as u16,
        config: TopicConfig::new(new.config)?,
        first_group: catalog.next_group,
    })
}

/// Checks that a topic with `current` partitions may have `wanted`.
fn partition_count(
    catalog: &Catalog,
    settings: &Settings,
    current: u32,
    wanted: i64,
) -> Result<u32> {
    let free = settings.partitions_max.saturating_sub(catalog.partition_count());
    let most = (u64::from(current) + free).min(i32::MAX as u64) as i64;
    let refusal = if wanted < 1 {
        "a topic must have at least 1 partition".to_owned()
    } else if wanted < current.into() {
        format!("the topic has {current} partitions, and cannot be given fewer")
    } else if wanted > most {
        format!(
            "the topic can have at most {most} partitions: all topics together may have {}, \
             a limit that rises with --memory",
            settings.partitions_max
        )
    } else {
        return Ok(wanted as u32);
    };
    Err(BrokerError::InvalidPartitionCount(refusal))
}
