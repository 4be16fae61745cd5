//! What a topic's settings let the broker remove.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::world::any_magnitude;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<i64>,
    /// Set if the topic is compacted.
    pub tombstone_retention_ms: Option<i64>,
}

/// A policy that a topic has or had.
#[derive(Clone, Copy, Debug)]
pub struct Period {
    pub policy: Policy,
    /// When its successor was first seen. Nothing may go by it that was not due by then.
    pub until_ms: Option<i64>,
}

impl Policy {
    pub fn any(rng: &mut Rng) -> Self {
        let mut maybe = |odds, bits_min, bits_max| {
            (rng.u8(..odds) == 0).then(|| any_magnitude(rng, bits_min, bits_max) as i64)
        };
        Self {
            retention_ms: maybe(4, 6, 13),
            retention_bytes: maybe(4, 10, 17),
            tombstone_retention_ms: maybe(2, 2, 11),
        }
    }

    pub fn config(self) -> BTreeMap<String, String> {
        let deletes = self.retention_ms.or(self.retention_bytes).is_some();
        let cleanup = match (self.tombstone_retention_ms, deletes) {
            (None, _) => "delete",
            (Some(_), false) => "compact",
            (Some(_), true) => "compact,delete",
        };
        let numbers = [
            ("retention.ms", self.retention_ms.unwrap_or(-1)),
            ("retention.bytes", self.retention_bytes.unwrap_or(-1)),
            ("delete.retention.ms", self.tombstone_retention_ms.unwrap_or(0)),
        ];
        let numbers = numbers.map(|(name, value)| (name.to_owned(), value.to_string()));
        numbers.into_iter().chain([("cleanup.policy".into(), cleanup.into())]).collect()
    }
}
