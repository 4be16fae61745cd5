//! Which topics exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use streamflow::broker::{Catalog, Topic};
use streamflow::runtime;

use super::policy::{Period, Policy};

/// A change that has been asked for, with the partition count that it leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Create(u32, Policy),
    Configure(Policy),
    Grow(u32),
    Delete,
}

#[derive(Default)]
pub struct Topics {
    live: BTreeMap<Arc<str>, Arc<Topic>>,
    deleted: BTreeMap<u32, Arc<Topic>>,
    /// No request that looked these up can still be under way.
    pub deleted_before_restart: Vec<Arc<Topic>>,
    /// At most one for each name: it may take effect at any moment until the broker next starts.
    intents: BTreeMap<Arc<str>, Intent>,
    /// By topic id, oldest first.
    periods: BTreeMap<u32, Vec<Period>>,
}

impl Topics {
    pub fn partition_count(&self, name: &str) -> Option<u32> {
        self.live.get(name).map(|topic| topic.partition_count)
    }

    pub fn policy(&self, name: &str) -> Option<Policy> {
        Some(self.periods(self.live.get(name)?.id).last()?.policy)
    }

    pub fn periods(&self, id: u32) -> &[Period] {
        &self.periods[&id]
    }

    pub fn may_be_deleted(&self, topic: &Topic) -> bool {
        self.deleted.contains_key(&topic.id)
            || self.intents.get(&topic.name) == Some(&Intent::Delete)
    }

    pub fn intend(&mut self, name: &str, intent: Intent) {
        assert_eq!(self.intents.insert(name.into(), intent), None);
    }

    /// The change to `name` was acknowledged, so `catalog` must have it.
    pub fn acknowledge(&mut self, name: &str, catalog: &Catalog) {
        self.observe(catalog);
        let intent = self.intents.get(name);
        assert!(intent.is_none(), "{intent:?} of topic {name} was acknowledged and not done");
    }

    /// What a newly started broker has not done, it will never do.
    pub fn restart(&mut self, catalog: &Catalog) {
        self.observe(catalog);
        self.intents.clear();
        self.deleted_before_restart = self.deleted.values().cloned().collect();
    }

    /// `catalog` may differ from the last one only by changes that were asked for.
    pub fn observe(&mut self, catalog: &Catalog) {
        let shown = catalog.topics().map(|topic| &topic.name);
        let names: Vec<_> = self.live.keys().chain(shown).cloned().collect();
        for name in names {
            self.observe_topic(catalog.topic(&name).ok(), name.clone());
        }
    }

    fn observe_topic(&mut self, shown: Option<&Arc<Topic>>, name: Arc<str>) {
        let shape = |topic: &Arc<Topic>| (topic.id, topic.partition_count);
        let (before, after) = (self.live.get(&name).map(shape), shown.map(shape));
        let (old_config, config) =
            (self.live.get(&name).map(|t| &t.config), shown.map(|t| &t.config));
        let is_reconfigured = old_config != config;
        if before == after && !is_reconfigured {
            return;
        }
        let intent = self.intents.remove(&name);
        let has = |policy: Policy| config.is_some_and(|c| *c.overrides() == policy.config());
        let as_asked = match (intent, before, after) {
            (Some(Intent::Create(count, policy)), None, Some((id, shown_count))) => {
                let mut ever = self.live.values().chain(self.deleted.values());
                shown_count == count && has(policy) && ever.all(|topic| topic.id != id)
            }
            (Some(Intent::Grow(count)), Some((id, _)), _) => {
                after == Some((id, count)) && !is_reconfigured
            }
            (Some(Intent::Configure(policy)), Some(_), _) => before == after && has(policy),
            (Some(Intent::Delete), Some(_), None) => true,
            _ => false,
        };
        assert!(
            as_asked,
            "topic {name} went from (id, partitions) {before:?} to {after:?}, asked for {intent:?}"
        );
        if let (Some(Intent::Create(_, policy) | Intent::Configure(policy)), Some(topic)) =
            (intent, shown)
        {
            let periods = self.periods.entry(topic.id).or_default();
            if let Some(last) = periods.last_mut() {
                last.until_ms = Some(runtime::unix_time_ms());
            }
            periods.push(Period { policy, until_ms: None });
        }
        match shown {
            Some(topic) => drop(self.live.insert(name, topic.clone())),
            None => self.deleted.extend(self.live.remove(&name).map(|topic| (topic.id, topic))),
        }
    }
}
