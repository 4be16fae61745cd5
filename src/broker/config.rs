//! A topic's settings, under Kafka's names.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::BrokerError;
use super::error::{Result, excerpt};
use crate::record::{BATCH_BYTES_MAX, BatchHeader};
use crate::storage::Policy;

struct Setting {
    name: &'static str,
    get: fn(&TopicConfig) -> String,
    /// Fails with what the value should have been.
    set: fn(&mut TopicConfig, &str) -> Result<(), String>,
}

const SETTINGS: &[Setting] = &[
    Setting {
        name: "cleanup.policy",
        get: |config| {
            let policies = [(config.compacts, "compact"), (config.deletes, "delete")];
            let named = policies.into_iter().filter_map(|(is_set, name)| is_set.then_some(name));
            named.collect::<Vec<_>>().join(",")
        },
        set: |config, text| {
            (config.compacts, config.deletes) = (false, false);
            text.to_ascii_lowercase().split(',').try_for_each(|policy| {
                match policy.trim() {
                    "compact" => config.compacts = true,
                    "delete" => config.deletes = true,
                    _ => return Err("delete, compact, or both with a comma between".to_owned()),
                }
                Ok(())
            })
        },
    },
    Setting {
        name: "delete.retention.ms",
        get: |config| config.tombstone_retention_ms.to_string(),
        set: |config, text| {
            integer(text, 0..=i64::MAX).map(|ms| config.tombstone_retention_ms = ms)
        },
    },
    Setting {
        name: "max.message.bytes",
        get: |config| config.batch_bytes_max.to_string(),
        set: |config, text| {
            let allowed = BatchHeader::BYTES as i64..=BATCH_BYTES_MAX as i64;
            integer(text, allowed).map(|bytes| config.batch_bytes_max = bytes as usize)
        },
    },
    Setting {
        name: "retention.bytes",
        get: |config| config.retention_bytes.to_string(),
        set: |config, text| {
            integer(text, -1..=i64::MAX).map(|bytes| config.retention_bytes = bytes)
        },
    },
    Setting {
        name: "retention.ms",
        get: |config| config.retention_ms.to_string(),
        set: |config, text| integer(text, -1..=i64::MAX).map(|ms| config.retention_ms = ms),
    },
];

fn integer(text: &str, range: RangeInclusive<i64>) -> Result<i64, String> {
    let value = text.parse().ok().filter(|value| range.contains(value));
    value.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

/// A topic's settings, parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicConfig {
    /// `max.message.bytes`.
    pub batch_bytes_max: usize,
    /// `cleanup.policy` has `compact`.
    pub compacts: bool,
    /// `cleanup.policy` has `delete`, without which the two retention settings do nothing.
    deletes: bool,
    tombstone_retention_ms: i64,
    /// For both, -1 is no limit.
    retention_bytes: i64,
    retention_ms: i64,
    overrides: BTreeMap<String, String>,
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self {
            batch_bytes_max: BATCH_BYTES_MAX,
            compacts: false,
            deletes: true,
            tombstone_retention_ms: 24 * 3_600_000,
            retention_bytes: -1,
            retention_ms: -1,
            overrides: BTreeMap::new(),
        }
    }
}

impl TopicConfig {
    /// The defaults, with some settings given other values.
    pub fn new(overrides: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut config = Self::default();
        for (name, value) in overrides {
            let setting = find(&name)?;
            (setting.set)(&mut config, value.trim()).map_err(|expected| {
                let value = excerpt(&value);
                BrokerError::InvalidConfig(format!("{name} must be {expected}, not {value:?}"))
            })?;
            config.overrides.insert(name, (setting.get)(&config));
        }
        Ok(config)
    }

    /// These settings with some changed. `None` puts one back to its default.
    pub(super) fn changed(&self, changes: BTreeMap<String, Option<String>>) -> Result<Self> {
        let mut overrides = self.overrides.clone();
        for (name, value) in changes {
            find(&name)?;
            overrides.remove(&name);
            overrides.extend(value.map(|value| (name, value)));
        }
        Self::new(overrides)
    }

    /// These settings, without those that let records be removed.
    pub(super) fn keeping_everything(&self) -> Result<Self> {
        let removing = ["cleanup.policy", "retention.bytes", "retention.ms"];
        self.changed(removing.map(|name| (name.to_owned(), None)).into())
    }

    pub(super) fn policy(&self) -> Policy {
        let limit = |value: i64| (self.deletes && value >= 0).then_some(value);
        Policy {
            retention_ms: limit(self.retention_ms),
            retention_bytes: limit(self.retention_bytes).map(|bytes| bytes as u64),
            tombstone_retention_ms: self.compacts.then_some(self.tombstone_retention_ms),
        }
    }

    /// The settings that were given a value.
    pub fn overrides(&self) -> &BTreeMap<String, String> {
        &self.overrides
    }

    /// Every setting, with the value that is in force.
    pub fn values(&self) -> impl Iterator<Item = (&'static str, String)> {
        SETTINGS.iter().map(|setting| (setting.name, (setting.get)(self)))
    }
}

fn find(name: &str) -> Result<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name).ok_or_else(|| {
        let known: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
        let (name, known) = (excerpt(name), known.join(", "));
        BrokerError::InvalidConfig(format!("{name:?} is not a topic setting; there are: {known}"))
    })
}
