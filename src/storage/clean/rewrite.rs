//! Copying what is live in some neighbouring segments into one that is sorted by partition.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use super::gather::{Window, cost};
use super::sorted::Outputs;
use super::usage::{self, Candidate, Survey};
use super::{ITEMS_PER_YIELD, Topics};
use crate::runtime::{self, BLOCK_BYTES, Quota};
use crate::storage::error::Result;
use crate::storage::index::IndexEntry;
use crate::storage::key::GroupSet;
use crate::storage::segment::Segment;
use crate::storage::{Log, LogGroup, PartitionKey};

/// Lets retention have a turn while many segments wait for their surveys.
const SURVEYS_PER_STEP_MAX: usize = 64;
/// Dropping dead segments is cheap, so many share the cost of a checkpoint.
const DEAD_PER_STEP_MAX: usize = 256;
/// A quiet shard leaves an active segment smaller than this as it is.
const ROLL_BYTES_MIN: u32 = 256 << 10;

/// Whose an entry is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Live,
    Dead,
    Foreign,
}

impl Log {
    /// Surveys some segments and rewrites those most worth it. Returns whether it did anything.
    pub(super) async fn rewrite_some(self: &Rc<Self>, topics: &dyn Topics) -> Result<bool> {
        let surveyed = self.survey_some(topics).await?;
        let mut replaced = false;
        for _ in 0..DEAD_PER_STEP_MAX {
            let Some(inputs) = self.choose_inputs() else { break };
            let is_dead = inputs
                .iter()
                .all(|input| input.usage.survey.get().is_some_and(|s| s.live_bytes == 0));
            match self.rewrite(&inputs, topics).await {
                Ok(()) => replaced = true,
                Err(error) => {
                    let retry_at = runtime::now() + self.put_off(error)?;
                    // Each of several is tried alone at once, to find the one that is at fault.
                    let retry_at = if inputs.len() > 1 { runtime::now() } else { retry_at };
                    inputs.iter().for_each(|input| input.usage.retry_at.set(Some(retry_at)));
                }
            }
            if !is_dead {
                break;
            }
        }
        if replaced {
            self.checkpoint_now().await?;
        }
        Ok(surveyed || replaced)
    }

    async fn survey_some(&self, topics: &dyn Topics) -> Result<bool> {
        let now = runtime::now();
        let is_wanted = |segment: &&Rc<Segment>| {
            segment.summary().is_some()
                && segment.usage.survey.get().is_none()
                && segment.usage.retry_at.get().is_none_or(|retry_at| now >= retry_at)
        };
        let wanted: Vec<_> = self
            .segments
            .borrow()
            .iter()
            .filter(is_wanted)
            .take(SURVEYS_PER_STEP_MAX)
            .cloned()
            .collect();
        for segment in &wanted {
            if let Err(error) = self.survey(segment, topics).await {
                segment.usage.retry_at.set(Some(runtime::now() + self.put_off(error)?));
            }
        }
        Ok(!wanted.is_empty())
    }

    async fn survey(&self, segment: &Segment, topics: &dyn Topics) -> Result<Survey> {
        // A topic that is dropped meanwhile takes this away again, and so calls for another survey.
        segment.usage.survey.set(Some(Survey::default()));
        let (mut survey, mut previous) = (Survey::default(), None::<IndexEntry>);
        let outcome = self.visit_standings(segment, topics, |entry, standing| match standing {
            Standing::Dead => {}
            Standing::Foreign => survey.foreign_bytes += entry.size_bytes(),
            Standing::Live => {
                survey.live_bytes += entry.size_bytes();
                survey.live_count += 1;
                let gap = previous.replace(*entry).filter(|previous| previous.key == entry.key);
                survey.jump_count +=
                    u64::from(gap.is_some_and(|last| last.end_position() != entry.position));
            }
        });
        let outcome = outcome.await;
        segment.usage.survey.update(|marker| marker.and(outcome.is_ok().then_some(survey)));
        outcome.map(|()| survey)
    }

    /// Visits a segment's index in order.
    async fn visit_standings(
        &self,
        segment: &Segment,
        topics: &dyn Topics,
        mut visit: impl FnMut(&IndexEntry, Standing),
    ) -> Result<()> {
        // Entries come by partition: up to an offset they have one standing, and then are live.
        let mut known: Option<(PartitionKey, i64, Standing)> = None;
        let look_up = |key: PartitionKey| {
            let start = self.with_partition(key, |partition| {
                let counts = segment.info.groups.contains(partition.group)
                    && segment.info.order >= partition.first_order;
                if counts { partition.start_offset } else { i64::MAX }
            });
            match start {
                Some(start_offset) => (key, start_offset, Standing::Dead),
                None if topics.policy(key.topic).is_none() => (key, i64::MAX, Standing::Dead),
                None => (key, i64::MAX, Standing::Foreign),
            }
        };
        self.index_cache
            .visit_index(segment, |entry| {
                known = known.filter(|(key, ..)| *key == entry.key);
                let (_, until_offset, standing) = *known.get_or_insert_with(|| look_up(entry.key));
                visit(
                    entry,
                    if entry.end_offset > until_offset { Standing::Live } else { standing },
                );
            })
            .await
    }

    fn candidate(
        &self,
        segment: &Segment,
        end_position: u32,
        next: Option<&Rc<Segment>>,
    ) -> Option<Candidate> {
        let (usage, now, delay) = (&segment.usage, runtime::now(), self.settings.cleaning_delay);
        Some(Candidate {
            survey: usage
                .survey
                .get()
                .filter(|_| usage.retry_at.get().is_none_or(|at| now >= at))?,
            end_position,
            is_shared: segment.info.claim.is_shared(),
            is_settled: now >= usage.sealed_at.get() + delay,
            is_steady: now >= usage.shrunk_at.get() + delay,
            is_suspect: usage.retry_at.get().is_some(),
            is_tied: next.is_some_and(|next| next.info.order == segment.info.order),
        })
    }

    fn choose_inputs(&self) -> Option<Vec<Rc<Segment>>> {
        let segments = self.segments.borrow();
        let candidates = segments.iter().enumerate().map(|(index, segment)| {
            self.candidate(segment, segment.summary()?.position, segments.get(index + 1))
        });
        let (segment_bytes, entry_count_max) =
            (self.settings.segment_bytes, self.settings.segment_entries_max());
        let chosen = usage::choose(
            &Vec::from_iter(candidates),
            segment_bytes as u64,
            entry_count_max as u64,
            self.is_full(),
        )?;
        Some(segments[chosen].to_vec())
    }

    /// Ends the active segment of a quiet shard, if a rewrite of it would be worth something.
    pub(super) async fn roll_if_wasteful(&self, topics: &dyn Topics) {
        let (segment, end_position) = {
            let journal = self.journal.borrow();
            (journal.active().segment.clone(), journal.active().end_position)
        };
        let size_min =
            ROLL_BYTES_MIN.min(self.settings.segment_bytes as u32 / 4).max(2 * BLOCK_BYTES as u32);
        if end_position < size_min {
            return;
        }
        let is_surveyed = self.cleaning.surveyed_end.replace((segment.info.order, end_position))
            == (segment.info.order, end_position);
        if !is_surveyed || segment.usage.survey.get().is_none() {
            // The index is in memory, so this cannot fail.
            let _ = self.survey(&segment, topics).await;
        }
        let candidate = self.candidate(&segment, end_position, None);
        if candidate
            .is_some_and(|active| active.is_wasteful(self.is_full()) || active.is_scattered())
        {
            self.roll();
        }
    }

    /// Replaces `inputs` in the list. The next checkpoint makes that durable.
    async fn rewrite(&self, inputs: &[Rc<Segment>], topics: &dyn Topics) -> Result<()> {
        let groups =
            inputs.iter().fold(GroupSet::default(), |all, input| all.union(input.info.groups));
        let order = inputs.iter().map(|input| input.info.order).max().unwrap_or_default();
        let mut outputs = Outputs::new(self, groups, order, usize::MAX);
        let keys = match self.copy_live(inputs, topics, &mut outputs).await {
            Ok(keys) => keys,
            Err(error) => {
                outputs.abandon().await;
                return Err(error);
            }
        };

        // Looking one segment too far is harmless, so this need not be atomic with the swap.
        let mut quota = Quota::new(ITEMS_PER_YIELD);
        for key in keys {
            self.with_partition(key, |partition| {
                partition.last_order = partition.last_order.max(order)
            });
            quota.spend(1).await;
        }
        let _no_checkpoint = self.upkeep.checkpointing.lock().await;
        self.replace_segments(inputs, outputs.finished);
        Ok(())
    }

    /// Returns the partitions that had something to copy.
    async fn copy_live(
        &self,
        inputs: &[Rc<Segment>],
        topics: &dyn Topics,
        outputs: &mut Outputs<'_>,
    ) -> Result<Vec<PartitionKey>> {
        let (mut lists, mut next) = (Vec::new(), BinaryHeap::new());
        for (index, input) in inputs.iter().enumerate() {
            let mut live =
                Vec::with_capacity(input.usage.survey.get().map_or(0, |s| s.live_count as usize));
            let keep = |entry: &IndexEntry, standing| {
                live.extend((standing == Standing::Live).then_some(*entry))
            };
            self.visit_standings(input, topics, keep).await?;
            next.extend(live.first().map(|first| Reverse((first.bound(), index))));
            lists.push(live.into_iter().peekable());
        }

        let (mut keys, mut quota) =
            (Vec::<(PartitionKey, Option<LogGroup>)>::new(), Quota::new(ITEMS_PER_YIELD));
        let mut window_count = 0u64;
        while !next.is_empty() {
            window_count += 1;
            let mut window = Window::default();
            while window.size_bytes() < self.settings.rewrite_bytes
                && let Some(Reverse((_, index))) = next.pop()
            {
                lists[index]
                    .next()
                    .into_iter()
                    .for_each(|entry| window.push(&inputs[index], entry));
                next.extend(lists[index].peek().map(|entry| Reverse((entry.bound(), index))));
                quota.spend(1).await;
            }
            for (IndexEntry { key, .. }, payload) in window.load(self).await? {
                if keys.last().is_none_or(|(last, _)| *last != key) {
                    keys.push((key, self.with_partition(key, |partition| partition.group)));
                }
                // Without a group, its topic has been deleted meanwhile.
                if let Some(&(_, Some(group))) = keys.last() {
                    outputs.push(key, group, &payload).await?;
                }
                quota.spend(cost(&payload)).await;
            }
        }
        outputs.finish().await?;
        tracing::debug!(input_count = inputs.len(), window_count, "copied what is live");
        Ok(keys.into_iter().map(|(key, _)| key).collect())
    }
}
