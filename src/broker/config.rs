//! A topic's settings, under Kafka's names.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::BrokerError;
use super::error::{Result, excerpt};
use crate::record::{BATCH_BYTES_MAX, BatchHeader};

struct Setting {
    name: &'static str,
    get: fn(&TopicConfig) -> String,
    /// Fails with what the value should have been.
    set: fn(&mut TopicConfig, &str) -> Result<(), String>,
}

const SETTINGS: &[Setting] = &[Setting {
    name: "max.message.bytes",
    get: |config| config.batch_bytes_max.to_string(),
    set: |config, text| {
        config.batch_bytes_max =
            integer(text, BatchHeader::BYTES as i64..=BATCH_BYTES_MAX as i64)? as usize;
        Ok(())
    },
}];

fn integer(text: &str, range: RangeInclusive<i64>) -> Result<i64, String> {
    let value = text.parse().ok().filter(|value| range.contains(value));
    value.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

/// A topic's settings, parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicConfig {
    /// `max.message.bytes`.
    pub batch_bytes_max: usize,
    overrides: BTreeMap<String, String>,
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self { batch_bytes_max: BATCH_BYTES_MAX, overrides: BTreeMap::new() }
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
