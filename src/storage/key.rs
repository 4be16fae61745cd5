//! How storage names partitions and the groups that they are in.

use std::fmt;

/// A partition. Topic ids are never reused, so neither is this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartitionKey {
    /// The topic's id.
    pub topic: u32,
    /// Counts from 0.
    pub partition: u32,
}

impl PartitionKey {
    /// Lower topic ids are the broker's own.
    pub const FIRST_USER_TOPIC: u32 = 16;

    /// Whether the partition holds the broker's own state, which may use the disk's reserve.
    pub fn is_internal(self) -> bool {
        self.topic < Self::FIRST_USER_TOPIC
    }

    /// One number that sorts as the key does.
    pub(super) fn packed(self) -> u64 {
        u64::from(self.topic) << 32 | u64::from(self.partition)
    }

    pub(super) fn unpack(packed: u64) -> Self {
        Self { topic: (packed >> 32) as u32, partition: packed as u32 }
    }
}

impl fmt::Display for PartitionKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "partition {} of topic id {}", self.partition, self.topic)
    }
}

/// A set of partitions whose entries are numbered in one sequence, and that one shard runs. A
/// partition stays in its group for life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogGroup(pub u8);

impl LogGroup {
    /// How many groups there are, and so the most shards that can have work.
    pub const COUNT: usize = 256;

    /// Which of a node's shards runs the group.
    pub fn shard(self, shard_count: usize) -> usize {
        usize::from(self.0) % shard_count
    }
}

/// Some log groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct GroupSet(pub(super) [u64; 4]);

impl GroupSet {
    pub(super) fn of_shard(shard: usize, shard_count: usize) -> Self {
        let mut set = Self::default();
        for group in (0..=u8::MAX).filter(|&group| LogGroup(group).shard(shard_count) == shard) {
            set.0[usize::from(group / 64)] |= 1 << (group % 64);
        }
        set
    }

    pub(super) fn contains(self, LogGroup(group): LogGroup) -> bool {
        self.0[usize::from(group / 64)] >> (group % 64) & 1 == 1
    }

    pub(super) fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub(super) fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub(super) fn intersection(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}
