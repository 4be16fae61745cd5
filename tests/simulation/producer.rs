//! A client that writes. An idempotent one sends a batch until it is acknowledged, across crashes.
//! A plain one sends it once. Either way it may be stored only once.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fastrand::Rng;
use streamflow::broker::{Appends, Broker, BrokerError};
use streamflow::record::{BatchBuilder, Codec, ProducerStamp, ValidBatch};
use streamflow::runtime;

use crate::model::{BATCH_HEADER, BatchId};
use crate::world::{Event, Target, World, any_magnitude, new_rng, pause};

/// As many as a partition remembers of one producer.
const IN_FLIGHT_MAX: usize = 5;
const VALUE_BYTES_MAX: usize = 1 << 18;

/// Values are cut from this. It has zeros too, since a lost sector looks like them.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 2 * VALUE_BYTES_MAX];
    Rng::with_seed(0).fill(&mut noise[VALUE_BYTES_MAX / 8..]);
    noise
});

#[derive(Clone)]
struct Outgoing {
    id: BatchId,
    target: Target,
    batch: ValidBatch,
}

pub struct Producer {
    number: usize,
    is_idempotent: bool,
    rng: Rng,
    epoch: i16,
    next_stamps: BTreeMap<(u32, i32), ProducerStamp>,
    /// In the order they were first sent.
    unacknowledged: Vec<Outgoing>,
}

impl Producer {
    pub fn new(number: usize, is_idempotent: bool) -> Self {
        let (next_stamps, unacknowledged) = Default::default();
        Self { number, is_idempotent, rng: new_rng(), epoch: 0, next_stamps, unacknowledged }
    }

    /// Settles what the last broker left open, then writes for a number of rounds.
    pub async fn produce(&mut self, world: &World, broker: &Broker, rounds: u32) {
        if !self.is_idempotent {
            self.unacknowledged.clear();
        }
        self.unacknowledged.iter().for_each(|_| world.count(Event::BatchRetriedAfterCrash));
        self.send(world, broker).await;
        for _ in 0..rounds {
            let targets = world.targets(broker);
            // The pause leaves time for a topic to be deleted under the producer.
            pause(&mut self.rng).await;
            if world.stopping.get() {
                return;
            }
            if !self.unacknowledged.is_empty() {
                self.send(world, broker).await;
                continue;
            }
            if self.rng.u8(..16) == 0 {
                self.epoch += 1;
                self.next_stamps.clear();
            }
            for _ in 0..self.rng.usize(1..=IN_FLIGHT_MAX) {
                let Some(target) = self.rng.choice(&targets) else { break };
                self.queue(world, target, broker.settings().storage.segment_bytes);
            }
            self.send(world, broker).await;
        }
    }

    fn queue(&mut self, world: &World, target: &Target, segment_bytes: usize) {
        let mut records = world.records.borrow_mut();
        let (id, rng) = (records.next_id(), &mut self.rng);
        let mut builder = BatchBuilder::default();
        let (is_long, key_bits) = (rng.u8(..16) == 0, rng.u32(1..=8));
        for _ in 0..=any_magnitude(rng, 0, 2) + if is_long { rng.u64(..128) } else { 0 } {
            let value_bytes = match rng.u8(..128) {
                _ if is_long => rng.usize(..8),
                0 => VALUE_BYTES_MAX.min(segment_bytes + rng.usize(..segment_bytes)),
                1..16 => any_magnitude(rng, 10, 14) as usize,
                _ => any_magnitude(rng, 0, 9) as usize,
            };
            let value = &NOISE[rng.usize(..VALUE_BYTES_MAX)..][..value_bytes];
            let (key, value) = (rng.u16(..1 << key_bits), (rng.u8(..6) != 0).then_some(value));
            let skew_ms = if rng.u8(..16) == 0 { rng.i64(-20_000..2_000) } else { 0 };
            let id = id.to_be_bytes();
            let headers = [(BATCH_HEADER, Some(&id[..]))];
            builder.push(
                runtime::unix_time_ms() + skew_ms,
                Some(&key.to_be_bytes()),
                value,
                &headers,
            );
        }
        let stamp = self.is_idempotent.then(|| {
            let first = ProducerStamp { id: self.number as i64, epoch: self.epoch, sequence: 0 };
            let next = self.next_stamps.entry(target.key()).or_insert(first);
            std::mem::replace(next, next.advanced(builder.record_count()))
        });
        let codec = rng.choice(Codec::ALL).filter(|_| rng.u8(..8) == 0);
        let batch = builder.finish_with(codec, stamp).unwrap();
        if batch.bytes().len() > segment_bytes {
            world.count(Event::BatchAboveSegmentSize);
        }
        records.send(target.key(), self.number, batch.clone());
        self.unacknowledged.push(Outgoing { id, target: target.clone(), batch });
    }

    /// Sends what is unacknowledged in pipelined requests, and takes in the answers.
    async fn send(&mut self, world: &World, broker: &Broker) {
        let is_impatient = self.is_idempotent && self.rng.u8(..8) == 0;
        let copies = vec![self.unacknowledged.clone(); 1 + usize::from(is_impatient)].concat();
        let requests = copies.chunks(self.rng.usize(1..=IN_FLIGHT_MAX)).map(|request| {
            let mut appends = Appends::with_capacity(request.len());
            for Outgoing { id, target, batch } in request {
                tracing::debug!("batch {id} to {:?}: {} bytes", target.key(), batch.bytes().len());
                appends.push(&target.topic, target.partition, batch.clone());
            }
            (request, broker.append(appends, None))
        });
        for (request, appending) in requests.collect::<Vec<_>>() {
            let outcomes = appending.durable().await;
            assert_eq!(outcomes.len(), request.len());
            request
                .iter()
                .zip(outcomes)
                .for_each(|(sent, outcome)| self.hear(world, sent, outcome));
        }
    }

    fn hear(&mut self, world: &World, sent: &Outgoing, outcome: Result<i64, BrokerError>) {
        tracing::debug!("batch {} to {:?}: {outcome:?}", sent.id, sent.target.key());
        let (id, key) = (sent.id, sent.target.key());
        let (mut records, mut stopped) =
            (world.records.borrow_mut(), world.faults.stopped.borrow_mut());
        let follows_open = |other: &Outgoing| other.id < id && other.target.key() == key;
        match &outcome {
            Ok(offset) => {
                let is_stopped = stopped.get(&key).is_some_and(|&first| id >= first);
                assert!(!is_stopped, "batch {id} was acknowledged after a failed write");
                records.place(id, *offset);
                world.count(Event::BatchAcknowledged);
            }
            Err(BrokerError::Sequence(_)) if self.unacknowledged.iter().any(follows_open) => {}
            Err(error) => world.excuse(error, Some(&sent.target)),
        }
        match outcome {
            Err(BrokerError::Storage(_)) => drop(stopped.entry(key).or_insert(records.next_id())),
            Err(BrokerError::StorageFull) if !self.is_idempotent => records.refuse(id),
            _ => {}
        }
        if !self.is_idempotent || matches!(outcome, Ok(_) | Err(BrokerError::TopicDeleted)) {
            self.unacknowledged.retain(|other| other.id != id);
        }
    }
}
