//! What the group has stored for a consumer's partitions, and so what is left to commit.

use std::collections::{BTreeMap, BTreeSet};

use crate::client::consumer::assignment::PartitionKey;

/// Where to begin a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Start {
    pub(super) key: PartitionKey,
    pub(super) offset: i64,
    /// The offset is the group's, rather than the fallback.
    pub(super) is_committed: bool,
}

impl Start {
    fn committed(&self) -> Option<i64> {
        self.is_committed.then_some(self.offset)
    }
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    /// Has every assigned partition.
    committed: BTreeMap<PartitionKey, Option<i64>>,
    /// A commit of these was sent and not confirmed.
    in_doubt: BTreeSet<PartitionKey>,
}

impl Progress {
    pub(super) fn start(&mut self, start: &Start) {
        self.committed.insert(start.key.clone(), start.committed());
    }

    /// Whether the partition can be read on from where it is. A member can lose a partition and get
    /// it back without hearing of it, and then only the committed offset shows another's work.
    pub(super) fn continues(&self, start: &Start) -> bool {
        self.committed.get(&start.key) == Some(&start.committed())
    }

    /// Forgets the partitions that `starts` does not list, and returns them.
    pub(super) fn retain(&mut self, starts: &[Start]) -> Vec<PartitionKey> {
        let kept: BTreeSet<_> = starts.iter().map(|start| &start.key).collect();
        self.in_doubt.retain(|key| kept.contains(key));
        self.committed.extract_if(.., |key, _| !kept.contains(key)).map(|(key, _)| key).collect()
    }

    /// The positions that the group may not have. They stay in doubt until they are confirmed.
    pub(super) fn poll_commit(
        &mut self,
        position: impl Fn(&PartitionKey) -> Option<i64>,
    ) -> Vec<(PartitionKey, i64)> {
        let due = self.committed.iter().filter_map(|(key, committed)| {
            let position = position(key)?;
            (*committed != Some(position) || self.in_doubt.contains(key))
                .then(|| (key.clone(), position))
        });
        let due = Vec::from_iter(due);
        self.in_doubt.extend(due.iter().map(|(key, _)| key.clone()));
        due
    }

    pub(super) fn confirm(&mut self, key: PartitionKey, offset: i64) {
        self.in_doubt.remove(&key);
        self.committed.insert(key, Some(offset));
    }
}
