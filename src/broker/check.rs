//! The part of an offline check that needs the catalog: which topics exist, and their names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::{CATALOG_LOG, CatalogChange, TOPIC_KEY_PREFIX};
use super::error::Result;
use super::{Catalog, Topic, TopicConfig};
use crate::record::Batch;
use crate::runtime::{self, Disk};
use crate::storage::{Damage, Inspection, LogGroup, Missing, PartitionKey, Policy};

/// Ids are set aside for the topics that lost catalog records may have created, up to this many.
const SKIPPED_IDS_MAX: u64 = 1 << 24;

/// What [`check`] found.
#[derive(Debug, Default)]
pub struct CheckReport {
    /// What is not as it was written.
    pub damage: Vec<Damage>,
    /// Topics that have data for which the catalog has no place, as a repair enters them.
    pub restored_topics: Vec<Topic>,
    /// Topics, as they were, whose retention and compaction a repair turns off. A lost change to the
    /// catalog may have done that, and the earlier settings would then delete what is wanted.
    pub suspended_topics: Vec<Arc<Topic>>,
    /// The topics, with those restored.
    pub catalog: Catalog,
    /// How many segments there are.
    pub segment_count: usize,
    /// The size of the live batches that are intact.
    pub intact_bytes: u64,
    /// The names under which a repair has kept the damaged files.
    pub originals: Vec<String>,
}

impl CheckReport {
    /// Whether there was nothing to repair.
    pub fn is_sound(&self) -> bool {
        self.damage.is_empty() && self.restored_topics.is_empty()
    }
}

/// Verifies a directory that no broker is using. If there is damage, `should_repair` is shown the
/// findings before anything is written: once a repair is in force, they cannot be found again.
/// Damage that is beyond repair is an error. It must run on a core.
pub async fn check(
    disk: Arc<dyn Disk>,
    should_repair: impl FnOnce(&CheckReport) -> bool,
) -> Result<CheckReport> {
    let Some(mut inspection) = Inspection::open(disk).await? else {
        return Ok(CheckReport::default());
    };
    inspection.expect(CATALOG_LOG.key, CATALOG_LOG.group);
    let (mut history, mut outcome) = (History::default(), Ok(()));
    let visit = |batch| outcome = outcome.clone().and_then(|()| history.apply(&batch));
    let missing = inspection.read(CATALOG_LOG.key, visit).await?;
    outcome?;

    // Where records are lost, that a topic is not in the catalog does not show its deletion. Those
    // after the known end do not matter here: they can have created only topics with later ids.
    inspection.drop_topics(|id| {
        history.catalog.is_deleted(id) && (!missing.has_lost || history.ids.contains(&id))
    });
    let restored_topics = restore_topics(&inspection, &history.catalog)?;
    let mut change = CatalogChange::new(runtime::unix_time_ms());
    restored_topics.iter().for_each(|topic| change.put_topic(topic));
    let mut suspended_topics = Vec::new();
    if missing.has_lost || missing.has_unknown {
        for topic in
            history.catalog.topics().filter(|topic| topic.config.policy() != Policy::default())
        {
            let restored = restored_topics.iter().find(|restored| restored.id == topic.id);
            let config = topic.config.keeping_everything()?;
            change.put_topic(&Topic { config, ..restored.unwrap_or(topic).clone() });
            suspended_topics.push(topic.clone());
        }
        let ids = restored_topics.iter().map(|topic| topic.id + 1);
        let next_id = ids.fold(history.catalog.next_topic_id, u32::max);
        let next_id = unused_topic_id(next_id, missing, inspection.generation());
        change.put_counters(next_id, history.catalog.next_group);
    }
    let addition = change.records.finish(None);
    addition.iter().try_for_each(|batch| history.apply(batch))?;
    let catalog = history.catalog;
    for partition in catalog.topics().flat_map(|topic| topic.partitions()) {
        inspection.expect(partition.key, partition.group);
    }

    let mut verdict = inspection.verify().await?;
    let mut report = CheckReport {
        damage: std::mem::take(&mut verdict.damage),
        restored_topics,
        suspended_topics,
        catalog,
        segment_count: verdict.segment_count,
        intact_bytes: verdict.intact_bytes,
        originals: Vec::new(),
    };
    if !report.is_sound() && should_repair(&report) {
        let addition = addition.map(|batch| (CATALOG_LOG.key, CATALOG_LOG.group, batch));
        report.originals = verdict.repair(addition).await?;
    }
    Ok(report)
}

/// An id above all that can have been given out, where those before `next_id` are known to be.
///
/// After compaction, one lost record can be all that told of any number of ids. Each id took an
/// offset in the catalog, though, and the result keeps that true for the next repair.
fn unused_topic_id(next_id: u32, missing: Missing, generation: u64) -> u32 {
    let by_offsets = u64::from(PartitionKey::FIRST_USER_TOPIC) + missing.end_offset as u64;
    // An end that a repair moves can exceed every id, so the skip has a limit. It starts above
    // what earlier repairs can have skipped, since their records may be the lost ones.
    let skipped = generation.saturating_sub(1).saturating_mul(SKIPPED_IDS_MAX).min(1 << 31);
    let limit = skipped.max(next_id.into()) + SKIPPED_IDS_MAX;
    u32::try_from(by_offsets.min(limit)).unwrap_or(u32::MAX).max(next_id)
}

/// The catalog, and the id of every topic that it has ever been seen to have.
#[derive(Default)]
struct History {
    catalog: Catalog,
    ids: BTreeSet<u32>,
}

impl History {
    fn apply(&mut self, batch: &Batch) -> Result<()> {
        for record in batch.body()?.records() {
            let record = record?;
            let key = record.key.unwrap_or_default();
            self.catalog.apply(key, record.value)?;
            let name = str::from_utf8(key).ok().and_then(|key| key.strip_prefix(TOPIC_KEY_PREFIX));
            self.ids.extend(name.and_then(|name| self.catalog.topic(name).ok()).map(|t| t.id));
        }
        Ok(())
    }
}

/// The topics that the catalog lacks, or has with too few partitions, for the data that there is.
fn restore_topics(inspection: &Inspection, catalog: &Catalog) -> Result<Vec<Topic>> {
    let mut last_partitions = BTreeMap::new();
    for (key, LogGroup(group)) in inspection.partitions().filter(|(key, _)| !key.is_internal()) {
        let last = last_partitions.entry(key.topic).or_insert((key.partition, group));
        *last = (key.partition, group).max(*last);
    }
    let mut topics = Vec::new();
    for (id, (partition, group)) in last_partitions {
        let partition_count = partition + 1;
        match catalog.topic_by_id(id) {
            Some(topic) if topic.partition_count >= partition_count => {}
            Some(topic) => topics.push(Topic { partition_count, ..Topic::clone(topic) }),
            None => {
                let mut name = format!("recovered-{id}");
                while catalog.topic(&name).is_ok() {
                    name.push('_');
                }
                topics.push(Topic {
                    name: name.into(),
                    id,
                    partition_count,
                    original_partition_count: partition_count,
                    replication_factor: 1,
                    config: TopicConfig::new(BTreeMap::new())?,
                    first_group: LogGroup(group.wrapping_sub(partition as u8)),
                });
            }
        }
    }
    Ok(topics)
}
