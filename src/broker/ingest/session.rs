//! One stream of a producer: what it drops, where it sends the rest, and storing its rounds.

use std::sync::{Arc, OnceLock};

use super::marks::{MARKS_TOPIC, Progress};
use super::producers::{Producer, State};
use super::round::{Invocation, Part, ROUND_INVOCATIONS_MAX, Round};
use crate::broker::bundle::Bundle;
use crate::broker::error::Result;
use crate::broker::schedule::lone_record;
use crate::broker::{Broker, BrokerError};
use crate::record::partition_for_key;
use crate::runtime::{self, Reservation};
use crate::storage::LogGroup;

const MARK_BYTES_PER_YIELD: usize = 128 << 10;

/// Who is sending.
#[derive(Clone, Copy, Debug)]
pub struct IngestProducer<'a> {
    /// Empty if it has none.
    pub id: &'a str,
    /// Whether offsets that have been stored under that id are dropped.
    pub deduplicates: bool,
    /// Stands in for a missing id in choosing the partition of keyless records.
    pub affinity: Option<&'a [u8]>,
}

/// A producer's right to store, until it opens another.
pub struct IngestSession(Arc<Session>);

struct Session {
    broker: Broker,
    id: Box<str>,
    /// Set if it deduplicates, with the epoch of this stream.
    producer: Option<(Arc<Producer>, u64)>,
    /// As it was when the stream opened. Offsets only rise, so it need not be kept up.
    earlier: Progress,
    /// Chooses one partition of each topic for keyless records, so that they keep their order.
    affinity: u32,
    /// After a round has failed, a later one would hide the gap.
    failure: OnceLock<BrokerError>,
}

impl Broker {
    /// Fences the producer's older stream, and waits for the round that it may be storing. Like
    /// the session's methods, this must run on a core.
    pub async fn open_ingest(&self, who: IngestProducer<'_>) -> Result<IngestSession> {
        let (mut producer, mut earlier) = (None, Progress::default());
        if who.deduplicates {
            let (known, mut epoch) = (self.producer(who.id).await?, 0);
            known.epoch.send_modify(|latest| (*latest, epoch) = (*latest + 1, *latest + 1));
            let state = known.state.lock().await;
            state.doubt.clone().map_or(Ok(()), Err)?;
            earlier = state.progress.clone();
            drop(state);
            producer = Some((known, epoch));
        }
        let affinity = Some(who.id.as_bytes()).filter(|id| !id.is_empty()).or(who.affinity);
        Ok(IngestSession(Arc::new(Session {
            broker: self.clone(),
            id: who.id.into(),
            producer,
            affinity: affinity.map_or_else(|| runtime::random() as u32, crc32c::crc32c),
            earlier,
            failure: OnceLock::new(),
        })))
    }
}

impl IngestSession {
    /// Adds an invocation to `round`, or drops it as a replay. After an error, `round` can still
    /// be stored.
    pub fn push(&self, round: &mut Round, invocation: Invocation<'_>) -> Result<()> {
        let Invocation { offset, topic, key, .. } = invocation;
        if !self.0.earlier.has(offset) {
            let partition = match key {
                Some(key) => partition_for_key(key, topic.partition_count),
                None => self.0.affinity % topic.original_partition_count,
            };
            round.add(invocation, partition)?;
        }
        round.pass(offset);
        Ok(())
    }

    /// Succeeds once each invocation of the round is durable or has turned out to be a repeat. It
    /// goes on if the future is dropped. Only one may be under way, and all fail after one has.
    pub fn store(
        &self,
        round: Round,
        reservations: Vec<Reservation>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let session = self.0.clone();
        runtime::start(async move {
            let _reservations = reservations;
            session.failure.get().cloned().map_or(Ok(()), Err)?;
            session.store(round).await.inspect_err(|error| drop(session.failure.set(error.clone())))
        })
    }

    /// Completes when the producer has opened a newer stream.
    pub async fn fenced(&self) {
        let Some((producer, epoch)) = &self.0.producer else { return std::future::pending().await };
        let _ = producer.epoch.subscribe().wait_for(|latest| latest != epoch).await;
    }
}

impl Session {
    async fn store(&self, round: Round) -> Result<()> {
        let Some((first_offset, last_offset)) = round.offsets else { return Ok(()) };
        let mut state = None;
        if let Some((producer, epoch)) = &self.producer {
            let state = state.insert(producer.state.lock().await);
            if *producer.epoch.borrow() != *epoch {
                return Err(BrokerError::Fenced);
            }
            if state.progress.is_past(last_offset) {
                return Ok(());
            }
            if !state.progress.make_room(first_offset, ROUND_INVOCATIONS_MAX) {
                return Err(BrokerError::TooMuchWork(
                    "too many of this producer's failed invocations were never sent again: resume above them",
                ));
            }
        }
        let claim = match round.keys.is_empty() {
            true => None,
            false => Some(self.broker.claim_keys(round.keys.clone()).await?),
        };
        let mut parts = match round.into_parts(claim.as_ref()).await {
            Ok(parts) => Vec::from_iter(parts.into_values()),
            Err(error) => {
                claim.into_iter().for_each(|claim| claim.settle(Vec::new()));
                return Err(error);
            }
        };
        for Part { bundle, keys, .. } in parts.iter_mut().filter(|part| !part.keys.is_empty()) {
            bundle.batches.extend(claim.as_ref().map(|claim| claim.record(bundle.group, keys)));
        }
        if let Some(state) = &mut state {
            self.add_marks(state, &mut parts, last_offset).await;
        }

        let (bundles, contents): (_, Vec<_>) =
            parts.into_iter().map(|part| (part.bundle, (part.offsets, part.keys))).unzip();
        let outcomes = self.broker.store_bundles(bundles).await;
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        if let Some(doubt) = errors.clone().find(|failure| failure.is_in_doubt) {
            state.iter_mut().for_each(|state| state.doubt = Some(doubt.error.clone()));
            return Err(doubt.error.clone());
        }
        let stored = || {
            contents.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(it, _)| it)
        };
        claim
            .into_iter()
            .for_each(|claim| claim.settle(stored().flat_map(|(_, keys)| keys).copied().collect()));
        let error = errors.next().map(|failure| failure.error.clone());
        match (&mut state, &error) {
            (Some(state), None) => state.progress.complete(last_offset),
            (Some(state), Some(_)) => {
                state.progress.add_part(stored().flat_map(|(offsets, _)| offsets).copied())
            }
            (None, _) => {}
        }
        error.map_or(Ok(()), Err)
    }

    /// Starts the producer's next round.
    async fn add_marks(&self, state: &mut State, parts: &mut Vec<Part>, last_offset: u64) {
        if parts.is_empty() {
            // Repeats must stay dropped after their idempotency keys have expired.
            let group = state.groups.first().copied().unwrap_or_default();
            parts.push(Part::new(Bundle::new(LogGroup(group))));
        }
        state.seen_at_ms = runtime::unix_time_ms();
        state.progress.round += 1;
        let (part_count, mut quota) = (parts.len(), runtime::Quota::new(MARK_BYTES_PER_YIELD));
        for Part { bundle, offsets, .. } in parts {
            let mark = state.progress.mark(last_offset, part_count, offsets);
            bundle
                .note(MARKS_TOPIC, lone_record(state.seen_at_ms, self.id.as_bytes(), Some(&mark)));
            state.groups.insert(bundle.group.0);
            quota.spend(mark.len()).await;
        }
    }
}
