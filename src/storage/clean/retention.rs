//! Moving start offsets, by policy or on request.

use std::rc::Rc;

use super::{ITEMS_PER_YIELD, Policy, Topics};
use crate::runtime::{self, Quota};
use crate::storage::error::Result;
use crate::storage::format::{EntryKind, Trim};
use crate::storage::index::IndexEntry;
use crate::storage::segment::Segment;
use crate::storage::{Log, PartitionKey};

const TRIMS_PER_COMMIT_MAX: usize = 1024;

/// A trim that has been measured, with what it frees in each segment.
struct PlannedTrim {
    key: PartitionKey,
    trim: Trim,
    freed: Vec<(Rc<Segment>, u64)>,
}

impl Log {
    /// Durably deletes each partition's records before an offset, which must not be past its end.
    /// After an error, some partitions may have been trimmed and others not.
    pub async fn delete_before(
        &self,
        offsets: impl Iterator<Item = (PartitionKey, i64)>,
    ) -> Result<()> {
        // Each trim is measured from the present start, so a partition can have only one.
        let mut offsets: Vec<_> = offsets.collect();
        offsets.sort_unstable_by(|left, right| right.cmp(left));
        offsets.dedup_by_key(|(key, _)| *key);

        let _exclusive = self.cleaning.exclusive.lock().await;
        for offsets in offsets.chunks(TRIMS_PER_COMMIT_MAX) {
            let mut planned = Vec::new();
            for &(key, offset) in offsets {
                if offset > self.status(key).start_offset {
                    planned.push(self.plan_trim(key, offset).await?);
                }
            }
            self.commit_trims(planned, |_| true).await?;
        }
        Ok(())
    }

    pub(super) async fn apply_retention(&self, topics: &dyn Topics) -> Result<()> {
        let mut quota = Quota::new(ITEMS_PER_YIELD);
        for partitions in self.partitions_to_clean(topics).await.chunks(TRIMS_PER_COMMIT_MAX) {
            let (mut planned, now_ms) = (Vec::new(), runtime::unix_time_ms());
            for &(key, policy) in partitions {
                quota.spend(1).await;
                let plan = async {
                    let Some(offset) = self.first_retained(key, policy, now_ms).await? else {
                        return Ok(None);
                    };
                    self.plan_trim(key, offset).await.map(Some)
                };
                match plan.await {
                    Ok(trim) => planned.extend(trim),
                    Err(error) => drop(self.put_off(error)?),
                }
            }
            // Once a longer retention has been acknowledged, nothing may go by the shorter.
            let is_current = |key: PartitionKey| {
                let index = partitions.partition_point(|(other, _)| *other < key);
                topics.policy(key.topic) == Some(partitions[index].1)
            };
            self.commit_trims(planned, is_current).await?;
        }
        Ok(())
    }

    /// The start offset that `policy` gives a partition, if that is a later one than it has.
    async fn first_retained(
        &self,
        key: PartitionKey,
        policy: Policy,
        now_ms: i64,
    ) -> Result<Option<i64>> {
        let expired_before_ms =
            policy.retention_ms.map_or(i64::MIN, |age| now_ms.saturating_sub(age));
        let Some((size_bytes, oldest)) = self.with_partition(key, |p| (p.size_bytes, p.oldest))
        else {
            return Ok(None);
        };
        let mut excess_bytes =
            policy.retention_bytes.map_or(0, |limit| size_bytes.saturating_sub(limit));
        let (oldest_ms, first_bytes) = oldest.unwrap_or((i64::MIN, 1));
        if excess_bytes < first_bytes.into() && oldest_ms >= expired_before_ms {
            return Ok(None);
        }

        let (mut start_offset, mut oldest_ms, mut first_bytes) = (None, None, None);
        self.walk(key, |_, entry| {
            first_bytes.get_or_insert(entry.payload_bytes);
            let is_excess = u64::from(entry.payload_bytes) <= excess_bytes;
            excess_bytes =
                if is_excess { excess_bytes - u64::from(entry.payload_bytes) } else { 0 };
            // A batch without a timestamp has no age. It goes when one after it does.
            let has_timestamp = entry.max_timestamp_ms >= 0;
            if is_excess || (has_timestamp && entry.max_timestamp_ms < expired_before_ms) {
                start_offset = Some(entry.end_offset);
            } else if has_timestamp || policy.retention_ms.is_none() {
                oldest_ms = Some(entry.max_timestamp_ms);
            }
            oldest_ms.is_none()
        })
        .await?;
        let oldest = oldest_ms.or(Some(now_ms)).zip(first_bytes).filter(|_| start_offset.is_none());
        self.with_partition(key, |partition| partition.oldest = oldest);
        Ok(start_offset)
    }

    async fn plan_trim(&self, key: PartitionKey, start_offset: i64) -> Result<PlannedTrim> {
        let (mut freed, mut freed_bytes) = (Vec::<(Rc<Segment>, u64)>::new(), 0);
        self.walk(key, |segment, entry| {
            if entry.end_offset <= start_offset {
                freed_bytes += u64::from(entry.payload_bytes);
                match freed.last_mut().filter(|(last, _)| Rc::ptr_eq(last, segment)) {
                    Some((_, bytes)) => *bytes += entry.size_bytes(),
                    None => freed.push((segment.clone(), entry.size_bytes())),
                }
            }
            entry.end_offset < start_offset
        })
        .await?;
        Ok(PlannedTrim { key, trim: Trim { start_offset, freed_bytes }, freed })
    }

    /// Visits a partition's entries from its start, for as long as `visit` returns true.
    async fn walk(
        &self,
        key: PartitionKey,
        mut visit: impl FnMut(&Rc<Segment>, &IndexEntry) -> bool,
    ) -> Result<()> {
        let Some(mut cursor) = self.cursor(key, 0) else { return Ok(()) };
        while let Some((segment, entries)) = cursor.next().await? {
            runtime::yield_now().await;
            if !entries.iter().all(|entry| visit(&segment, entry)) {
                break;
            }
        }
        Ok(())
    }

    /// Writes the trims that are still wanted to the journal, and applies them once they are durable.
    async fn commit_trims(
        &self,
        mut planned: Vec<PlannedTrim>,
        is_wanted: impl Fn(PartitionKey) -> bool,
    ) -> Result<()> {
        if planned.is_empty() {
            return Ok(());
        }
        // A checkpoint between the write and its effect could cover the one and lack the other.
        let _no_checkpoint = self.upkeep.checkpointing.lock().await;
        self.health()?;
        planned.retain(|&PlannedTrim { key, trim, .. }| {
            let group =
                self.with_partition(key, |partition| partition.group).filter(|_| is_wanted(key));
            let payload = trim.encode();
            let push = |group| {
                self.journal_with_room(payload.len()).push(
                    EntryKind::Trim,
                    (key, group),
                    &payload,
                    |_| {},
                )
            };
            group.map(push).is_some()
        });
        self.durable(self.proposed()).await?;
        for PlannedTrim { key, trim, freed } in planned {
            self.with_partition(key, |partition| partition.trim(trim));
            freed.iter().for_each(|(segment, bytes)| segment.usage.free(*bytes));
        }
        Ok(())
    }
}
