//! The producers that the broker remembers: loading them, and making room for more.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Mutex, OnceCell, watch};

use super::marks::{MARKS_TOPIC, Progress, Recollection};
use crate::broker::bundle::Bundle;
use crate::broker::error::Result;
use crate::broker::schedule::lone_record;
use crate::broker::shard::Shard;
use crate::broker::{Broker, BrokerError, PartitionRef};
use crate::runtime::{self, Quota};
use crate::storage::{LogGroup, StorageError};

/// About what is remembered of one producer.
pub(in crate::broker) const PRODUCER_BYTES: usize = 1024;
const FORGOTTEN_AT_ONCE_MAX: usize = 64;
const PRODUCERS_PER_YIELD: usize = 1024;

type ById = BTreeMap<Arc<str>, Arc<Producer>>;
/// Each producer's latest mark in one log group, and when it was written.
type LatestMarks = BTreeMap<Arc<str>, (i64, Vec<u8>)>;

/// Loaded when the first stream opens. Only the opening of a stream takes the lock.
#[derive(Default)]
pub(in crate::broker) struct Producers(OnceCell<Mutex<ById>>);

#[derive(Default)]
pub(super) struct Producer {
    /// Counts the streams that it has opened. Only the latest may store.
    pub(super) epoch: watch::Sender<u64>,
    /// Locked while a round is stored.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) progress: Progress,
    /// The log groups that may have marks.
    pub(super) groups: BTreeSet<u8>,
    pub(super) seen_at_ms: i64,
    /// A write has failed, and only a restart can tell what it left.
    pub(super) doubt: Option<BrokerError>,
}

impl Broker {
    pub(super) async fn producer(&self, id: &str) -> Result<Arc<Producer>> {
        let producers = self.shared.producers.0.get_or_try_init(|| self.load_producers()).await?;
        let mut producers = producers.lock().await;
        if !producers.contains_key(id) && producers.len() >= self.settings().ingest_producers_max {
            self.forget_some(&mut producers).await?;
        }
        Ok(producers.entry(id.into()).or_default().clone())
    }

    async fn load_producers(&self) -> Result<Mutex<ById>> {
        let (mut found, mut quota) = (BTreeMap::new(), Quota::new(PRODUCERS_PER_YIELD));
        for group in (0..=u8::MAX).map(LogGroup) {
            let shard = group.shard(self.settings().shard_count);
            for (id, (time_ms, mark)) in
                self.ask(shard, move |shard| shard.latest_marks(group)).await??
            {
                let (recollection, state): &mut (Recollection, State) =
                    found.entry(id).or_default();
                recollection.add(group, &mark).ok_or_else(|| unreadable(group))?;
                state.groups.insert(group.0);
                state.seen_at_ms = state.seen_at_ms.max(time_ms);
                quota.spend(1).await;
            }
        }
        let restore = |(id, (recollection, state)): (_, (Recollection, State))| {
            let state = Mutex::new(State { progress: recollection.finish(), ..state });
            (id, Arc::new(Producer { state, ..Producer::default() }))
        };
        Ok(Mutex::new(found.into_iter().map(restore).collect()))
    }

    /// Fails unless there is room for another producer afterwards.
    async fn forget_some(&self, producers: &mut ById) -> Result<()> {
        let (now_ms, mut quota) = (runtime::unix_time_ms(), Quota::new(PRODUCERS_PER_YIELD));
        let silence_ms_min = self.settings().ingest_silence_min.as_millis() as i64;
        let mut silent = Vec::new();
        for (id, producer) in producers.iter().filter(|(_, it)| Arc::strong_count(it) == 1) {
            let state = producer.state.lock().await;
            if state.doubt.is_none()
                && (state.groups.is_empty() || now_ms - state.seen_at_ms >= silence_ms_min)
            {
                silent.push((state.seen_at_ms, id.clone()));
            }
            quota.spend(1).await;
        }
        silent.sort_unstable();
        for (_, id) in silent.into_iter().take(FORGOTTEN_AT_ONCE_MAX) {
            let tombstone = |&group: &u8| {
                let mut bundle = Bundle::new(LogGroup(group));
                bundle.note(MARKS_TOPIC, lone_record(now_ms, id.as_bytes(), None));
                bundle
            };
            let tombstones =
                producers[&id].state.lock().await.groups.iter().map(tombstone).collect();
            // Its rounds would count from 1 again, so no old mark may outlive it.
            let outcomes = self.store_bundles(tombstones).await;
            outcomes
                .into_iter()
                .try_for_each(|outcome| outcome.map_err(|failure| failure.error))?;
            producers.remove(&id);
        }
        let refusal = BrokerError::NoRoom(
            "there is no memory for more producer ids, and none has been silent for a week: raise --memory",
        );
        (producers.len() < self.settings().ingest_producers_max).then_some(()).ok_or(refusal)
    }
}

impl Shard {
    async fn latest_marks(self: Rc<Self>, group: LogGroup) -> Result<LatestMarks> {
        let mut latest = LatestMarks::new();
        self.replay(PartitionRef::of_group(MARKS_TOPIC, group), |record| {
            let id =
                str::from_utf8(record.key.unwrap_or_default()).map_err(|_| unreadable(group))?;
            match record.value {
                Some(mark) => latest.insert(id.into(), (record.timestamp_ms, mark.to_vec())),
                None => latest.remove(id),
            };
            Ok(())
        })
        .await?;
        Ok(latest)
    }
}

fn unreadable(group: LogGroup) -> BrokerError {
    let what = format!("it cannot be understood, in log group {}", group.0);
    StorageError::Damaged { file: "a producer's mark".to_owned(), what }.into()
}
