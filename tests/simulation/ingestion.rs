//! Exactly-once ingestion: producers replay through crashes, failed writes and growing topics.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use streamflow::broker::{
    Broker, BrokerError, Fetch, FetchTarget, IngestProducer, Invocation, KeyHash, PartitionRef,
    Round, Settings, TopicChange,
};
use streamflow::record::Batch;
use streamflow::runtime;
use streamflow::runtime::sim::{Crash, Simulation};

use crate::faults::{Faults, NOTICE_DELAY};
use crate::machine::{Until, run_phase};
use crate::scenario::small_settings;
use crate::world::{any_magnitude, new_rng, pause};

const TOPICS: [&str; 2] = ["a", "b"];
const DELAY_MS_MAX: i64 = 3000;

/// One invocation, the same in every replay.
struct Planned {
    offset: u64,
    topic: &'static str,
    key: Option<[u8; 1]>,
    idempotency: Option<u8>,
    due_ms: Option<i64>,
    value: Vec<u8>,
}

struct Producer {
    id: String,
    plan: Vec<Planned>,
    acknowledged_count: Cell<usize>,
}

impl Producer {
    fn new(number: u8, rng: &mut Rng) -> Self {
        let (mut offset, now_ms) = (0, runtime::unix_time_ms());
        let plan = (0..rng.u8(1..150)).map(|index| {
            offset += rng.u64(1..4);
            Planned {
                offset,
                topic: TOPICS[rng.usize(..2)],
                key: rng.bool().then(|| [rng.u8(..)]),
                idempotency: (rng.u8(..3) == 0).then(|| rng.u8(..60)),
                due_ms: (rng.u8(..5) == 0).then(|| now_ms + rng.i64(0..DELAY_MS_MAX)),
                value: [vec![number, index], vec![7; any_magnitude(rng, 2, 13) as usize]].concat(),
            }
        });
        Self { id: format!("p{number}"), plan: plan.collect(), acknowledged_count: Cell::new(0) }
    }

    /// Sends the plan from somewhere at or before what is acknowledged.
    async fn replay(&self, broker: &Broker) -> Result<(), BrokerError> {
        let mut rng = new_rng();
        pause(&mut rng).await;
        let who = IngestProducer { id: &self.id, deduplicates: true, affinity: None };
        let session = broker.open_ingest(who).await?;
        let mut sent_count =
            self.acknowledged_count.get().saturating_sub(any_magnitude(&mut rng, 0, 7) as usize);
        while sent_count < self.plan.len() {
            let mut round = Round::default();
            for planned in
                self.plan[sent_count..].iter().take(1 + any_magnitude(&mut rng, 1, 5) as usize)
            {
                let invocation = Invocation {
                    offset: planned.offset,
                    topic: &broker.topic_for_writing(planned.topic).await?,
                    key: planned.key.as_ref().map(|key| &key[..]),
                    value: &planned.value,
                    headers: &[("name", None)],
                    idempotency: planned.idempotency.map(|key| KeyHash::of(&[Some(&[key])])),
                    due_ms: planned.due_ms,
                };
                session.push(&mut round, invocation)?;
                sent_count += 1;
            }
            session.store(round, Vec::new()).await?;
            self.acknowledged_count.update(|count| count.max(sent_count));
            pause(&mut rng).await;
        }
        Ok(())
    }
}

async fn add_partitions(broker: &Broker) {
    let mut rng = new_rng();
    for name in TOPICS.into_iter().take(rng.usize(..3)) {
        pause(&mut rng).await;
        let partition_count =
            broker.catalog().topic(name).ok().map(|topic| i64::from(topic.partition_count) + 1);
        let _ = broker
            .alter_topic(name, TopicChange { partition_count, ..TopicChange::default() })
            .await;
    }
}

/// The producer's number and the index in its plan, for each record.
async fn read(broker: &Broker, partition: PartitionRef) -> Vec<(usize, usize)> {
    let mut found = Vec::new();
    loop {
        let target =
            FetchTarget { tag: 0, partition, offset: found.len() as i64, bytes_max: 1 << 20 };
        let fetch = Fetch {
            targets: vec![target],
            bytes_min: 1,
            bytes_max: 1 << 20,
            wait_max: Duration::ZERO,
        };
        let mut fetched =
            broker.fetch(fetch, &Arc::new(runtime::Budget::new(1 << 30))).await.unwrap();
        let buffers = fetched.partitions.remove(0).1.unwrap().batches;
        if buffers.is_empty() {
            return found;
        }
        for mut bytes in buffers {
            while let Some(batch) = Batch::split(&mut bytes).unwrap() {
                let body = batch.body().unwrap();
                let values = body.records().map(|record| record.unwrap().value.unwrap());
                found.extend(values.map(|value| (usize::from(value[0]), usize::from(value[1]))));
            }
        }
    }
}

/// Nothing is stored twice or early. Nothing acknowledged is missing, unless it may not be due.
async fn audit(broker: &Broker, producers: &[Producer], is_all_due: bool) {
    let (mut stored, mut keys, mut keyless) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    for topic in broker.catalog().topics() {
        for partition in topic.partitions() {
            for (number, index) in read(broker, partition).await {
                let planned = &producers[number].plan[index];
                assert!(stored.insert((number, index)), "{index} of p{number} is stored twice");
                assert!(
                    planned.idempotency.is_none_or(|key| keys.insert(key)),
                    "a key is stored twice"
                );
                assert!(
                    planned.due_ms <= Some(runtime::unix_time_ms()),
                    "{index} of p{number} is early"
                );
                assert_eq!(planned.topic, &*topic.name);
                if planned.key.is_none() && planned.due_ms.is_none() {
                    let before = keyless.insert((number, topic.id), (partition, index));
                    let is_in_order =
                        before.is_none_or(|before| before.0 == partition && before.1 < index);
                    assert!(is_in_order, "{index} of p{number} is out of order");
                }
            }
        }
    }
    for (number, producer) in producers.iter().enumerate() {
        for (index, planned) in
            producer.plan[..producer.acknowledged_count.get()].iter().enumerate()
        {
            let is_there = match planned.idempotency {
                Some(key) => keys.contains(&key) || !is_all_due,
                None => {
                    stored.contains(&(number, index)) || (planned.due_ms.is_some() && !is_all_due)
                }
            };
            assert!(is_there, "{index} of p{number} is lost");
        }
    }
}

fn start(simulation: &Simulation, settings: &Settings) -> Broker {
    let (shards, starting) = Broker::start(settings.clone(), simulation.disk());
    shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
    run_phase(simulation, "recovery", Until::Done, starting).unwrap().unwrap()
}

/// Panics if the broker breaks a promise. Returns how many crashes cut producers short.
pub fn run(seed: u64) -> u64 {
    let (simulation, faults) = (Simulation::new(seed), Faults::default());
    let (disk, mut rng) = (simulation.disk(), new_rng());
    let mut settings = small_settings(&mut rng, None);
    settings.storage.disk_reserve_bytes = 1 << 28;
    settings.idempotency_table_keys_max = 1 << rng.u32(2..8);
    let producers: Rc<[Producer]> =
        (0..rng.u8(1..=3)).map(|number| Producer::new(number, &mut rng)).collect();
    let mut interruption_count = 0;
    for _ in 0..rng.u32(1..=8) {
        settings.shard_count = rng.usize(1..=3);
        let broker = start(&simulation, &settings);
        if rng.u8(..3) == 0 {
            run_phase(&simulation, "the audit", Until::Done, audit(&broker, &producers, false));
        }
        match rng.u8(..4) {
            0 => faults.start_failing(&disk),
            1 => disk.set_capacity_bytes(
                disk.used_bytes() + (1 << 28) + any_magnitude(&mut rng, 12, 18),
            ),
            _ => {}
        }
        // A producer's streams come one after another, or at once and fence each other.
        let replays = producers.iter().flat_map(|producer| vec![producer; rng.usize(1..=2)]).map(
            async |producer| {
                for _ in 0..3 {
                    let _ = producer.replay(&broker).await;
                }
            },
        );
        let work = join(join_all(replays.collect::<Vec<_>>()), add_partitions(&broker));
        let until = Until::some_moment(&mut rng, 12);
        interruption_count += u64::from(run_phase(&simulation, "ingestion", until, work).is_none());
        simulation.crash(if rng.bool() { Crash::Kill } else { Crash::PowerLoss });
        faults.give_room(&disk);
        faults.note_crash(&disk);
    }

    for _ in 0..2 {
        let broker = start(&simulation, &settings);
        run_phase(&simulation, "the last replays", Until::Done, async {
            for producer in producers.iter() {
                producer.replay(&broker).await.unwrap();
            }
            runtime::sleep(Duration::from_millis(DELAY_MS_MAX as u64) + NOTICE_DELAY).await;
            audit(&broker, &producers, true).await;
        });
        simulation.crash(Crash::PowerLoss);
    }
    interruption_count
}

/// Sends one invocation as a stream of its own.
async fn send(broker: &Broker, id: &str, offset: u64, delay_ms: i64) -> Result<(), BrokerError> {
    let session =
        broker.open_ingest(IngestProducer { id, deduplicates: true, affinity: None }).await?;
    let (topic, mut round) = (&broker.topic_for_writing("a").await?, Round::default());
    let (key, value, due_ms) =
        (Some(&b"k"[..]), &[0, offset as u8], Some(runtime::unix_time_ms() + delay_ms));
    session.push(
        &mut round,
        Invocation { offset, topic, key, value, headers: &[], idempotency: None, due_ms },
    )?;
    session.store(round, Vec::new()).await
}

async fn stored_offsets(broker: &Broker) -> Vec<usize> {
    let topic = broker.topic_for_writing("a").await.unwrap();
    let partitions = join_all(topic.partitions().map(|partition| read(broker, partition))).await;
    partitions.into_iter().flatten().map(|(_, offset)| offset).collect()
}

#[test]
fn a_producer_id_is_forgotten_only_when_its_room_is_needed_and_it_is_silent() {
    let (simulation, mut settings) = (Simulation::new(0), Settings::new(2, 1 << 30).unwrap());
    (settings.ingest_producers_max, settings.ingest_silence_min) = (1, Duration::from_secs(5));
    let broker = start(&simulation, &settings);
    run_phase(&simulation, "making room", Until::Done, async {
        for offset in [1, 2, 3] {
            send(&broker, "old", offset, 0).await.unwrap();
        }
        assert!(matches!(send(&broker, "new", 4, 0).await, Err(BrokerError::NoRoom(_))));
        runtime::sleep(settings.ingest_silence_min).await;
        send(&broker, "old", 3, 0).await.unwrap();
        send(&broker, "new", 4, 0).await.unwrap();
        runtime::sleep(settings.ingest_silence_min).await;
        send(&broker, "old", 1, 0).await.unwrap();
    });
    simulation.crash(Crash::PowerLoss);
    let broker = start(&simulation, &settings);
    run_phase(&simulation, "replaying", Until::Done, async {
        for offset in [1, 2] {
            send(&broker, "old", offset, 0).await.unwrap();
        }
        assert_eq!(stored_offsets(&broker).await, [1, 2, 3, 4, 1, 2]);
    });
}

#[test]
fn scheduled_records_have_a_limit_come_in_order_and_go_with_their_topic() {
    let (simulation, mut settings) = (Simulation::new(0), Settings::new(1, 1 << 30).unwrap());
    settings.timers_max = 2;
    let broker = start(&simulation, &settings);
    run_phase(&simulation, "scheduling", Until::Done, async {
        send(&broker, "p", 1, 3000).await.unwrap();
        send(&broker, "p", 2, 2000).await.unwrap();
        assert!(matches!(send(&broker, "p", 3, 1000).await, Err(BrokerError::NoRoom(_))));
        send(&broker, "p", 3, 0).await.unwrap();
        assert_eq!(stored_offsets(&broker).await, [3]);
        runtime::sleep(Duration::from_secs(4)).await;
        assert_eq!(stored_offsets(&broker).await, [3, 2, 1]);

        send(&broker, "p", 4, 1000).await.unwrap();
        send(&broker, "p", 5, 1 << 50).await.unwrap();
        broker.delete_topic("a").await.unwrap();
        runtime::sleep(NOTICE_DELAY).await;
        for offset in [6, 7] {
            send(&broker, "p", offset, 1000).await.unwrap();
        }
        runtime::sleep(Duration::from_secs(2)).await;
        assert_eq!(stored_offsets(&broker).await, [6, 7]);
    });
}
