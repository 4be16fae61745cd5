//! Questions about partitions and about the broker as a whole.

use std::ops::Add;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::error::Result;
use super::handle::gather;
use super::shard::Shard;
use super::{Broker, BrokerError, PartitionRef, PartitionStatus};
use crate::runtime;

const PARTITIONS_PER_YIELD: usize = 1024;
/// A lookup by time can have to read and expand a batch.
const LOOKUPS_PER_PARTITION_MAX: usize = 16;

/// What has been written to topics: what they held at start-up, and what was acknowledged since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Records.
    pub record_count: u64,
    /// The size of their batches.
    pub size_bytes: u64,
}

/// A repair can move offsets so far that their sum would overflow.
impl Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            record_count: self.record_count.saturating_add(other.record_count),
            size_bytes: self.size_bytes + other.size_bytes,
        }
    }
}

/// Which offset of a partition to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    /// The first that is still stored.
    Start,
    /// The one that the next record will get.
    End,
    /// The first with a timestamp at or after this many milliseconds since the Unix epoch, or else
    /// the end.
    Time(i64),
}

/// The answer to an [`OffsetQuery`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FoundOffset {
    /// The offset.
    pub offset: i64,
    /// The timestamp of the record there, if one was found by time.
    pub timestamp_ms: Option<i64>,
}

impl Broker {
    /// Runs `job` for each item on the shard of its partition. The results keep the items' order.
    pub(super) async fn for_each_partition<T: Send + 'static, R: Send + 'static>(
        &self,
        items: impl IntoIterator<Item = (PartitionRef, T)>,
        job: impl AsyncFn(&Rc<Shard>, PartitionRef, T) -> R + Copy + Send + 'static,
    ) -> Result<Vec<R>> {
        let parts = self.by_shard(items.into_iter().enumerate(), |(_, (partition, _))| *partition);
        let ask = |(shard, items): (usize, Vec<_>)| {
            self.ask(shard, async move |shard| {
                let mut results = Vec::with_capacity(items.len());
                for (index, (partition, item)) in items {
                    results.push((index, job(&shard, partition, item).await));
                    if results.len().is_multiple_of(PARTITIONS_PER_YIELD) {
                        runtime::yield_now().await;
                    }
                }
                results
            })
        };
        gather(parts.into_iter().map(ask).collect()).await
    }

    /// The extent of each partition, in order.
    pub async fn partition_statuses(
        &self,
        partitions: Vec<PartitionRef>,
    ) -> Result<Vec<PartitionStatus>> {
        let items: Vec<_> = partitions.into_iter().map(|partition| (partition, ())).collect();
        self.for_each_partition(items, async |shard, partition, ()| shard.log.status(partition.key))
            .await
    }

    /// An offset in each partition, in order.
    pub async fn find_offsets(
        &self,
        queries: Vec<(PartitionRef, OffsetQuery)>,
    ) -> Result<Vec<Result<FoundOffset>>> {
        let mut lookup_counts = FxHashMap::<_, usize>::default();
        let limit = |(partition, query): (PartitionRef, OffsetQuery)| {
            let OffsetQuery::Time(_) = query else { return (partition, Some(query)) };
            let count = lookup_counts.entry(partition.key).or_default();
            *count += 1;
            (partition, Some(query).filter(|_| *count <= LOOKUPS_PER_PARTITION_MAX))
        };
        let queries: Vec<_> = queries.into_iter().map(limit).collect();
        self.for_each_partition(queries, async |shard, partition, query| {
            let refusal = "one request may look up at most 16 times in a partition";
            let query = query.ok_or(BrokerError::TooMuchWork(refusal))?;
            shard.check_exists(partition.key)?;
            let status = shard.log.status(partition.key);
            let (offset, timestamp_ms) = match query {
                OffsetQuery::Start => (status.start_offset, None),
                OffsetQuery::End => (status.end_offset, None),
                OffsetQuery::Time(time_ms) => {
                    let found = shard.log.offset_at_time(partition.key, time_ms).await;
                    let found = found.map_err(|error| shard.explain(error))?;
                    found.map_or((status.end_offset, None), |(offset, ms)| (offset, Some(ms)))
                }
            };
            Ok(FoundOffset { offset, timestamp_ms })
        })
        .await
    }

    /// What has been written to all topics.
    pub async fn totals(&self) -> Result<Totals> {
        let totals = self.ask_all(async |shard| shard.totals.get()).await?;
        Ok(totals.into_iter().fold(Totals::default(), Add::add))
    }

    /// Fails, with the cause, if any shard has stopped taking writes for good.
    pub async fn health(&self) -> Result<()> {
        let healths = self.ask_all(async |shard| shard.log.health()).await?;
        Ok(healths.into_iter().collect::<Result<(), _>>()?)
    }
}

impl Shard {
    pub(super) fn stored_totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.log.for_each_partition(|key, status| {
            if !key.is_internal() {
                totals = totals
                    + Totals {
                        record_count: status.end_offset as u64,
                        size_bytes: status.size_bytes,
                    };
            }
        });
        totals
    }
}
