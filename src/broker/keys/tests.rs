use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::key_log::Extents;
use super::{Claim, KEY_TOPICS, KeyHash, PAGES, SUMMARIES};
use crate::broker::error::Result;
use crate::broker::{Broker, BrokerError, PartitionRef, Settings};
use crate::runtime::sim::{Crash, Simulation};
use crate::runtime::{self, sleep};
use crate::storage::LogGroup;

const WINDOW: Duration = Duration::from_secs(30);
const GROUP_COUNT: u8 = 4;

fn key(number: u32) -> KeyHash {
    KeyHash::of(&[Some(&number.to_be_bytes())])
}

fn keys(numbers: Range<u32>) -> Vec<KeyHash> {
    numbers.map(key).collect()
}

fn settings(shard_count: usize, table_keys_max: usize) -> Settings {
    let mut settings = Settings::new(shard_count, 1 << 30).unwrap();
    settings.storage.segment_bytes = 256 << 10;
    settings.storage.disk_reserve_bytes = 0;
    settings.storage.cleaning_delay = Duration::from_secs(1);
    settings.idempotency_window = WINDOW;
    settings.idempotency_table_keys_max = table_keys_max;
    settings
}

fn start(simulation: &Simulation, settings: Settings) -> Broker {
    let (shards, starting) = Broker::start(settings, simulation.disk());
    shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
    simulation.block_on(starting).unwrap().unwrap()
}

/// Stands for the records of a group: it gets the same batches as the key log, and keeps them.
fn witness(group: u8) -> PartitionRef {
    PartitionRef::new(15, LogGroup(0), group.into())
}

async fn append(broker: &Broker, claim: &Claim, group: u8, keys: &[KeyHash]) {
    let (log, batch) = claim.record(LogGroup(group), keys);
    let appending = broker.ask(broker.shard_of(log), async move |shard| {
        shard.propose(log, &batch, 0).unwrap();
        shard.propose(witness(group), &batch, 0).unwrap();
        shard.log.durable(shard.log.proposed()).await.unwrap();
    });
    appending.await.unwrap();
}

fn new_keys(claim: &Claim, keys: &[KeyHash]) -> Vec<KeyHash> {
    (0..keys.len()).filter(|index| claim.is_new(*index)).map(|index| keys[index]).collect()
}

/// Returns how many were new.
async fn store(broker: &Broker, keys: Vec<KeyHash>) -> Result<usize> {
    let claim = broker.claim_keys(keys.clone()).await?;
    let new = new_keys(&claim, &keys);
    append(broker, &claim, 1, &new).await;
    let count = new.len();
    claim.settle(new);
    Ok(count)
}

async fn stored_bytes(broker: &Broker) -> u64 {
    let sizes = broker.ask_all(async |shard| {
        let mut size_bytes = 0;
        shard.log.for_each_partition(|key, status| {
            let holds_keys = KEY_TOPICS.iter().any(|(id, _)| *id == key.topic);
            size_bytes += if holds_keys { status.size_bytes } else { 0 };
        });
        size_bytes
    });
    sizes.await.unwrap().into_iter().sum()
}

#[derive(Default)]
struct Model {
    times_ms: BTreeMap<KeyHash, i64>,
    doubted: BTreeSet<KeyHash>,
}

impl Model {
    async fn recover(broker: &Broker) -> Self {
        let mut model = Self::default();
        for log in (0..GROUP_COUNT).map(witness) {
            let reading = broker.ask(broker.shard_of(log), async move |shard| {
                let mut found = Vec::new();
                let replay = shard.replay(log, |record| {
                    let hashes = record.value.unwrap().as_chunks().0.iter();
                    found.extend(hashes.map(|it| (KeyHash::from_bytes(*it), record.timestamp_ms)));
                    Ok(())
                });
                replay.await.map(|()| found)
            });
            for (key, time_ms) in reading.await.unwrap().unwrap() {
                let known_ms = model.times_ms.entry(key).or_default();
                *known_ms = time_ms.max(*known_ms);
            }
        }
        model
    }

    async fn claim(
        model: &RefCell<Self>,
        broker: &Broker,
        keys: &[KeyHash],
    ) -> Option<(Claim, i64)> {
        let Ok(claim) = broker.claim_keys(keys.to_vec()).await else {
            assert!(!model.borrow().doubted.is_empty());
            return None;
        };
        let time_ms = claim.record(LogGroup(0), &[]).1.header().max_timestamp_ms();
        let (model, mut seen) = (model.borrow(), BTreeSet::new());
        for (index, key) in keys.iter().enumerate() {
            let age_ms = model.times_ms.get(key).map_or(i64::MAX, |stored_ms| time_ms - stored_ms);
            let is_new = seen.insert(key) && age_ms >= WINDOW.as_millis() as i64;
            assert_eq!(claim.is_new(index), is_new, "a key that is {age_ms} ms old");
            assert!(!is_new || !model.doubted.contains(key));
        }
        Some((claim, time_ms))
    }
}

async fn produce(model: &RefCell<Model>, broker: &Broker, mut rng: Rng, key_count: u32) {
    for _ in 0..12 {
        let keys: Vec<_> =
            (0..rng.u32(..key_count / 8)).map(|_| key(rng.u32(..key_count))).collect();
        if rng.u8(..10) == 0 {
            // Given up on before the answer.
            assert!(broker.claim_keys(keys.clone()).now_or_never().is_none());
        }
        let Some((claim, time_ms)) = Model::claim(model, broker, &keys).await else { continue };
        let (new, mut stored) = (new_keys(&claim, &keys), Vec::new());
        for part in new.chunks(rng.usize(1..=new.len().max(1)).max(new.len() / 4)) {
            if rng.u8(..5) > 0 {
                append(broker, &claim, rng.u8(..GROUP_COUNT), part).await;
                model.borrow_mut().times_ms.extend(part.iter().map(|key| (*key, time_ms)));
                stored.extend(part);
            }
            sleep(Duration::from_millis(rng.u64(..3).pow(4))).await;
        }
        if rng.u8(..40) == 0 {
            model.borrow_mut().doubted.extend(new);
        } else {
            claim.settle(stored);
        }
        if rng.u8(..8) == 0 {
            sleep(WINDOW / rng.u32(2..20)).await;
        }
    }
}

#[test]
fn no_crash_loses_or_invents_a_key() {
    for seed in 0..40 {
        let (simulation, mut rng) = (Simulation::new(seed), Rng::with_seed(seed));
        let (table_keys_max, key_count) = [(3, 40), (30, 300), (200, 900)][seed as usize % 3];
        for _ in 0..6 {
            let broker = start(&simulation, settings(rng.usize(1..=3), table_keys_max));
            let model =
                Rc::new(RefCell::new(simulation.block_on(Model::recover(&broker)).unwrap()));
            let audit = async {
                let (claim, _) = Model::claim(&model, &broker, &keys(0..key_count)).await.unwrap();
                claim.settle(Vec::new());
            };
            simulation.block_on(audit).unwrap();
            let producers =
                join_all((0..3).map(|_| produce(&model, &broker, rng.fork(), key_count)));
            if rng.u8(..4) == 0 {
                simulation.block_on(producers).unwrap();
            } else {
                let _ = simulation.block_on_within(rng.u64(..2500), producers);
            }
            simulation.crash(if rng.bool() { Crash::Kill } else { Crash::PowerLoss });
        }
    }
}

#[test]
fn hashes_tell_lists_apart() {
    let (a, b, ab, empty) = (Some(&b"a"[..]), Some(&b"b"[..]), Some(&b"ab"[..]), Some(&b""[..]));
    let lists: [&[_]; 8] =
        [&[], &[None], &[empty], &[ab], &[a, b], &[ab, empty], &[ab, None], &[None, ab]];
    assert_eq!(BTreeSet::from(lists.map(KeyHash::of)).len(), lists.len());
}

#[test]
fn keys_move_to_runs_and_leave_nothing_once_they_have_expired() {
    let simulation = Simulation::new(1);
    let broker = start(&simulation, settings(2, 400));
    let story = async {
        for first in (0..2000).step_by(100) {
            assert_eq!(store(&broker, keys(first..first + 100)).await.unwrap(), 100);
        }
        sleep(WINDOW / 4).await;
        let in_key_logs = |_, _| panic!("the key logs were not trimmed");
        Extents::now(&broker).await.unwrap().read(&broker, in_key_logs).await.unwrap();
        assert_eq!(store(&broker, keys(0..2001)).await.unwrap(), 1);
    };
    simulation.block_on(story).unwrap();
    simulation.crash(Crash::PowerLoss);

    // Without a claim, the index is not even loaded.
    let broker = start(&simulation, settings(1, 400));
    assert!(simulation.block_on(stored_bytes(&broker)).unwrap() > 2000 * 24);
    simulation.block_on(sleep(WINDOW * 2)).unwrap();
    assert_eq!(simulation.block_on(stored_bytes(&broker)).unwrap(), 0);
}

#[test]
fn past_the_limit_new_keys_are_refused_and_old_ones_known() {
    let simulation = Simulation::new(1);
    let broker = start(&simulation, Settings { idempotency_keys_max: 100, ..settings(2, 30) });
    let story = async {
        assert_eq!(store(&broker, keys(0..60)).await.unwrap(), 60);
        assert_eq!(store(&broker, keys(50..100)).await.unwrap(), 40);
        assert!(matches!(store(&broker, keys(99..101)).await, Err(BrokerError::NoRoom(_))));
        assert_eq!(store(&broker, keys(0..100)).await.unwrap(), 0);
        sleep(WINDOW).await;
        assert_eq!(store(&broker, keys(99..101)).await.unwrap(), 2);
    };
    simulation.block_on(story).unwrap();
}

#[test]
fn an_abandoned_claim_is_in_doubt_until_a_restart() {
    let simulation = Simulation::new(1);
    let broker = start(&simulation, settings(2, 5));
    let story = async {
        let claim = broker.claim_keys(keys(0..2)).await.unwrap();
        append(&broker, &claim, 1, &[key(0)]).await;
        drop(claim);
        assert_eq!(store(&broker, keys(2..20)).await.unwrap(), 18);
        sleep(WINDOW / 4).await;
        for number in 0..2 {
            assert!(matches!(
                store(&broker, vec![key(number)]).await,
                Err(BrokerError::Storage(_))
            ));
        }
    };
    simulation.block_on(story).unwrap();
    simulation.crash(Crash::Kill);

    let broker = start(&simulation, settings(2, 5));
    let claim = simulation.block_on(broker.claim_keys(keys(0..20))).unwrap().unwrap();
    assert_eq!(new_keys(&claim, &keys(0..20)), [key(1)]);
}

#[test]
fn damage_is_an_error_and_never_makes_a_key_new() {
    for log in [PAGES, SUMMARIES] {
        let simulation = Simulation::new(1);
        let broker = start(&simulation, settings(1, 10));
        let story = async {
            store(&broker, keys(0..50)).await.unwrap();
            sleep(Duration::from_millis(500)).await;
            let reading = broker.ask(0, async move |shard| shard.log.read(log.key, 0, 1).await);
            let batch = reading.await.unwrap().unwrap().remove(0);
            broker.shutdown().await.unwrap();
            batch
        };
        let batch = simulation.block_on(story).unwrap();
        simulation.crash(Crash::Kill);
        let disk = simulation.disk();
        for name in disk.file_names() {
            if let Some(at) = memchr::memmem::find(&disk.contents(&name).unwrap(), batch.bytes()) {
                disk.flip_bit(&name, (at + batch.bytes().len() - 20) as u64, 0);
            }
        }

        let broker = start(&simulation, settings(1, 10));
        let outcome = simulation.block_on(store(&broker, keys(0..50))).unwrap();
        assert!(matches!(outcome, Err(BrokerError::Storage(error)) if error.is_damage()));
        simulation.block_on(sleep(WINDOW * 2)).unwrap();
        assert_eq!(simulation.block_on(store(&broker, keys(0..50))).unwrap().unwrap(), 50);
    }
}
