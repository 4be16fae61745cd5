//! A topic's settings, under Kafka's names. `docs/topic-settings.md` describes them.

use std::collections::BTreeMap;

use super::BrokerError;
use super::error::{Result, excerpt};
use crate::record::{BATCH_BYTES_MAX, BatchHeader};
use crate::storage::Policy;

/// What a setting's value may be.
#[derive(Clone, Copy)]
enum Kind {
    /// From the first to the second.
    Whole(i64, i64),
    /// Any size is taken, and lowered to the one that is in force.
    BatchBytes,
    Ratio,
    OneOf(&'static [&'static str]),
    /// A switch for the named feature, which StreamFlow does not have.
    Off(&'static str),
    Policies,
    Replicas,
}

use Kind::*;

const INT_MAX: i64 = i32::MAX as i64;
const UNLIMITED: &str = "9223372036854775807";
const BOOLEAN: Kind = OneOf(&["true", "false"]);
const REPLICAS_BYTES_MAX: usize = 1024;

const fn at_least(min: i64) -> Kind {
    Whole(min, i64::MAX)
}

/// Each setting's name, default and kind. Those that [`TopicConfig::new`] does not read only tune
/// Kafka's own files and replication, and are kept for the tools that set them.
const SETTINGS: &[(&str, &str, Kind)] = &[
    ("cleanup.policy", "delete", Policies),
    ("compression.gzip.level", "-1", OneOf(&["-1", "1", "2", "3", "4", "5", "6", "7", "8", "9"])),
    ("compression.lz4.level", "9", Whole(1, 17)),
    ("compression.type", "producer", OneOf(COMPRESSION_TYPES)),
    ("compression.zstd.level", "3", Whole(-131_072, 22)),
    ("delete.retention.ms", "86400000", at_least(0)),
    ("file.delete.delay.ms", "60000", at_least(0)),
    ("flush.messages", UNLIMITED, at_least(1)),
    ("flush.ms", UNLIMITED, at_least(0)),
    ("follower.replication.throttled.replicas", "", Replicas),
    ("index.interval.bytes", "4096", Whole(0, INT_MAX)),
    ("leader.replication.throttled.replicas", "", Replicas),
    ("local.retention.bytes", "-2", at_least(-2)),
    ("local.retention.ms", "-2", at_least(-2)),
    ("max.compaction.lag.ms", UNLIMITED, at_least(1)),
    ("max.message.bytes", "10485760", BatchBytes),
    ("message.timestamp.after.max.ms", UNLIMITED, at_least(0)),
    ("message.timestamp.before.max.ms", UNLIMITED, at_least(0)),
    ("message.timestamp.type", "CreateTime", OneOf(&["CreateTime", "LogAppendTime"])),
    ("min.cleanable.dirty.ratio", "0.5", Ratio),
    ("min.compaction.lag.ms", "0", at_least(0)),
    ("min.insync.replicas", "1", Whole(1, INT_MAX)),
    ("preallocate", "false", BOOLEAN),
    ("remote.log.copy.disable", "false", BOOLEAN),
    ("remote.log.delete.on.disable", "false", BOOLEAN),
    ("remote.storage.enable", "false", Off("tiered storage")),
    ("retention.bytes", "-1", at_least(-1)),
    ("retention.ms", "-1", at_least(-1)),
    ("segment.bytes", "1073741824", Whole(14, INT_MAX)),
    ("segment.index.bytes", "10485760", Whole(4, INT_MAX)),
    ("segment.jitter.ms", "0", at_least(0)),
    ("segment.ms", "604800000", at_least(1)),
    ("unclean.leader.election.enable", "false", BOOLEAN),
];

const COMPRESSION_TYPES: &[&str] = &["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"];

/// These are worth showing even at their defaults.
const MAIN_SETTINGS: [&str; 5] = [
    "cleanup.policy",
    "delete.retention.ms",
    "max.message.bytes",
    "retention.bytes",
    "retention.ms",
];

impl Kind {
    /// The value in its usual spelling, if it is allowed.
    fn normalized(self, text: &str) -> Option<String> {
        let whole = |min, max| text.parse().ok().filter(|value: &i64| (min..=max).contains(value));
        let items = || text.split(',').map(str::trim);
        match self {
            Whole(min, max) => whole(min, max).map(|value| value.to_string()),
            BatchBytes => whole(BatchHeader::BYTES as i64, INT_MAX)
                .map(|bytes| bytes.min(BATCH_BYTES_MAX as i64).to_string()),
            Ratio => {
                let ratio = text.parse::<f32>().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
                ratio.map(|ratio| format!("{ratio:?}"))
            }
            OneOf(words) => {
                words.iter().find(|word| word.eq_ignore_ascii_case(text)).map(|&word| word.into())
            }
            Off(_) => OneOf(&["false"]).normalized(text),
            Policies => {
                let policies = items().map(|item| OneOf(&["compact", "delete"]).normalized(item));
                let policies: std::collections::BTreeSet<_> = policies.collect::<Option<_>>()?;
                Some(Vec::from_iter(policies).join(","))
            }
            Replicas => {
                let is_number = |text: &str| text.parse::<u32>().is_ok();
                let is_pair = |item: &str| {
                    item.split_once(':').is_some_and(|(a, b)| is_number(a) && is_number(b))
                };
                let is_list = text.len() <= REPLICAS_BYTES_MAX && items().all(is_pair);
                (is_list || matches!(text, "" | "*")).then(|| Vec::from_iter(items()).join(","))
            }
        }
    }

    fn expectation(self) -> String {
        match self {
            Whole(min, max) => format!("a whole number from {min} to {max}"),
            BatchBytes => Whole(BatchHeader::BYTES as i64, INT_MAX).expectation(),
            Ratio => "a number from 0 to 1".into(),
            OneOf(words) => format!("one of {}", words.join(", ")),
            Off(feature) => format!("false, since StreamFlow has no {feature}"),
            Policies => "delete, compact, or both with a comma between".into(),
            Replicas => format!(
                "*, or up to {REPLICAS_BYTES_MAX} bytes of partition:node pairs with commas between"
            ),
        }
    }
}

/// A topic's settings, parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicConfig {
    /// `max.message.bytes`.
    pub batch_bytes_max: usize,
    /// `cleanup.policy` has `compact`.
    pub compacts: bool,
    pub(super) timestamps: Timestamps,
    policy: Policy,
    overrides: BTreeMap<String, String>,
}

/// What a topic does about the timestamps of new records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timestamps {
    Any,
    /// They may be this far before and after the broker's clock.
    Near {
        before_ms_max: i64,
        after_ms_max: i64,
    },
    /// The broker's clock replaces them.
    AppendTime,
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::new([]).expect("the defaults are allowed")
    }
}

impl TopicConfig {
    /// The defaults, with some settings given other values.
    pub fn new(given: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut overrides = BTreeMap::new();
        for (name, value) in given {
            let (_, _, kind) = find(&name)?;
            let value = kind.normalized(value.trim()).ok_or_else(|| {
                let (expected, value) = (kind.expectation(), excerpt(&value));
                BrokerError::InvalidConfig(format!("{name} must be {expected}, not {value:?}"))
            })?;
            overrides.insert(name, value);
        }

        let text = |name: &str| match overrides.get(name) {
            Some(value) => value.as_str(),
            None => find(name).expect("it is in the table").1,
        };
        let number = |name| text(name).parse::<i64>().expect("its kind is a whole number");
        let has_policy = |policy| text("cleanup.policy").contains(policy);
        let retention = |name| Some(number(name)).filter(|&n| has_policy("delete") && n >= 0);
        let compaction = |name| has_policy("compact").then(|| number(name));
        if number("min.compaction.lag.ms") > number("max.compaction.lag.ms") {
            let cause = "min.compaction.lag.ms must not be above max.compaction.lag.ms";
            return Err(BrokerError::InvalidConfig(cause.into()));
        }
        let policy = Policy {
            retention_ms: retention("retention.ms"),
            retention_bytes: retention("retention.bytes").map(|bytes| bytes as u64),
            tombstone_retention_ms: compaction("delete.retention.ms"),
            compaction_lag_ms_min: compaction("min.compaction.lag.ms").unwrap_or(0),
            compaction_lag_ms_max: compaction("max.compaction.lag.ms").filter(|&ms| ms < i64::MAX),
        };
        let timestamps = match (
            text("message.timestamp.type"),
            number("message.timestamp.before.max.ms"),
            number("message.timestamp.after.max.ms"),
        ) {
            ("LogAppendTime", ..) => Timestamps::AppendTime,
            (_, i64::MAX, i64::MAX) => Timestamps::Any,
            (_, before_ms_max, after_ms_max) => Timestamps::Near { before_ms_max, after_ms_max },
        };
        let (batch_bytes_max, compacts) =
            (number("max.message.bytes") as usize, has_policy("compact"));
        Ok(Self { batch_bytes_max, compacts, timestamps, policy, overrides })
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
        self.policy
    }

    /// The settings that were given a value.
    pub fn overrides(&self) -> &BTreeMap<String, String> {
        &self.overrides
    }

    /// Every setting, with the value that is in force.
    pub fn values(&self) -> impl Iterator<Item = (&'static str, String)> {
        SETTINGS.iter().map(|&(name, default, _)| {
            (name, self.overrides.get(name).map_or(default, String::as_str).to_owned())
        })
    }

    /// Those of [`Self::values`] that people look for: the main ones, and any that were given.
    pub fn notable_values(&self) -> impl Iterator<Item = (&'static str, String)> {
        let is_notable = |name| MAIN_SETTINGS.contains(&name) || self.overrides.contains_key(name);
        self.values().filter(move |&(name, _)| is_notable(name))
    }
}

fn find(name: &str) -> Result<(&'static str, &'static str, Kind)> {
    SETTINGS.iter().copied().find(|setting| setting.0 == name).ok_or_else(|| {
        let (name, main) = (excerpt(name), MAIN_SETTINGS.join(", "));
        BrokerError::InvalidConfig(format!(
            "{name:?} is not a topic setting; they have the names of Kafka 4, such as {main}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_is_allowed_and_documented() {
        let manual = include_str!("../../docs/topic-settings.md");
        for &(name, default, kind) in SETTINGS {
            assert_eq!(kind.normalized(default).as_deref(), Some(default), "{name}");
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
        assert_eq!(TopicConfig::default().batch_bytes_max, BATCH_BYTES_MAX);
        assert_eq!(TopicConfig::default().policy(), Policy::default());
    }
}
