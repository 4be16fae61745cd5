//! Random damage to a simulated directory that has been through crashes, rewrites and compaction.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use streamflow::broker::{
    self, Appends, Broker, CheckReport, Fetch, FetchTarget, NewTopic, PartitionRef,
    PartitionStatus, Settings,
};
use streamflow::record::{Batch, BatchBuilder};
use streamflow::runtime::sim::{Crash, Simulation};
use streamflow::runtime::{self, BLOCK_BYTES, Disk, aligned_buffer};
use streamflow::storage::{Damage, Fate, PartitionKey};

const SEEDS: u64 = 50;
const NEVER: Duration = Duration::from_secs(86_400);

type Contents = BTreeMap<PartitionKey, (PartitionStatus, BTreeMap<i64, Vec<u8>>)>;

fn start(simulation: &Simulation, rng: &mut Rng, cleaning_delay: Duration) -> Broker {
    let mut settings = Settings::new(rng.usize(1..=3), 1 << 30).unwrap();
    settings.storage.segment_bytes = 64 << 10;
    settings.storage.cleaning_delay = cleaning_delay;
    let (shards, started) = Broker::start(settings, simulation.disk());
    shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
    simulation.block_on(started).unwrap().unwrap()
}

async fn work(broker: &Broker, rng: &mut Rng) {
    for _ in 0..rng.u32(5..60) {
        let (name, policy) = [("a", "delete"), ("b", "delete"), ("c", "compact")][rng.usize(..3)];
        let Ok(topic) = broker.catalog().topic(name).cloned() else {
            let config = [("cleanup.policy".to_owned(), policy.to_owned())].into();
            let new =
                NewTopic { name: name.into(), partition_count: 3, replication_factor: 1, config };
            broker.create_topic(new).await.unwrap();
            continue;
        };
        match (rng.u8(..20), name) {
            (0, "b") => broker.delete_topic(name).await.unwrap(),
            (0 | 1, "a") => {
                let partition = topic.partition(rng.i32(0..3)).unwrap();
                let status = broker.partition_statuses(vec![partition]).await.unwrap()[0];
                let before = Some(rng.i64(0..=status.end_offset));
                broker.delete_records(vec![(partition, before)]).await.unwrap();
            }
            (2, _) => runtime::sleep(Duration::from_millis(300)).await,
            _ => {
                let mut appends = Appends::default();
                for _ in 0..rng.u32(1..6) {
                    let mut builder = BatchBuilder::default();
                    for _ in 0..rng.u32(1..4) {
                        let value = rng.u64(..).to_le_bytes().repeat(rng.usize(1..100));
                        builder.push(1, Some(&[rng.u8(..16)]), Some(&value), &[]);
                    }
                    appends.push(&topic, rng.i32(0..3), builder.finish(None).unwrap());
                }
                assert!(broker.append(appends, None).durable().await.iter().all(Result::is_ok));
            }
        }
    }
}

/// Reads a partition to its end.
async fn read(
    broker: &Broker,
    partition: PartitionRef,
) -> (PartitionStatus, BTreeMap<i64, Vec<u8>>) {
    let status = broker.partition_statuses(vec![partition]).await.unwrap()[0];
    let (mut offset, mut values, mut size_bytes) = (status.start_offset, BTreeMap::new(), 0);
    while offset < status.end_offset {
        let targets = vec![FetchTarget { tag: 0, partition, offset, bytes_max: 1 << 20 }];
        let fetch = Fetch { targets, bytes_min: 1, bytes_max: 1 << 20, wait_max: Duration::ZERO };
        let mut fetched = broker.fetch(fetch, &broker.memory(0).replies).await.unwrap();
        let mut bytes = Bytes::from(fetched.partitions.remove(0).1.unwrap().batches.concat());
        assert!(!bytes.is_empty(), "{partition:?} is stuck at {offset}");
        size_bytes += bytes.len() as u64;
        while let Some(batch) = Batch::split(&mut bytes).unwrap() {
            let body = batch.body().unwrap();
            let records = body.records().map(Result::unwrap).filter(|r| r.offset >= offset);
            values.extend(records.map(|record| (record.offset, record.value.unwrap().to_vec())));
            offset = batch.header().end_offset();
        }
    }
    assert!(status.start_offset > 0 || status.size_bytes == size_bytes);
    (status, values)
}

async fn contents(broker: &Broker) -> Contents {
    let mut contents = Contents::new();
    for topic in broker.catalog().topics() {
        for (partition, found) in (0..).zip(topic.partitions()) {
            contents.insert(PartitionKey { topic: topic.id, partition }, read(broker, found).await);
        }
    }
    contents
}

/// Flips a bit in a segment, blanks one of its blocks or, if that is allowed, removes it.
async fn damage(simulation: &Simulation, rng: &mut Rng, may_remove: bool) {
    let disk = simulation.disk();
    let mut names = disk.file_names();
    names.retain(|name| name.ends_with(".journal") || name.ends_with(".sorted"));
    let Some(name) = rng.choice(names) else { return };
    let content = disk.contents(&name).unwrap();
    let used = (0..content.len()).filter(|&position| content[position] != 0 || position == 0);
    let position = rng.choice(used.collect::<Vec<_>>()).unwrap() as u64;
    match rng.u8(..5) {
        0 if may_remove => disk.remove(&name).await.unwrap(),
        0..3 => {
            let mut block = aligned_buffer(BLOCK_BYTES);
            block.resize(BLOCK_BYTES, 0);
            let (file, start) =
                (disk.open(&name).await.unwrap(), position & !(BLOCK_BYTES as u64 - 1));
            file.write_durably_at(start, vec![block.freeze()]).await.unwrap();
        }
        _ => disk.flip_bit(&name, position, rng.u8(..8)),
    }
}

/// Only what the report gives up may be missing, and no end may have moved back.
fn compare(before: &Contents, after: &Contents, report: &CheckReport) {
    let is_given_up = |wanted: PartitionKey, offset: Option<i64>| {
        report.damage.iter().any(|damage| {
            matches!(damage, Damage::Records { key, offsets, fate: Fate::Lost | Fate::Unknown, .. }
                if *key == wanted && offset.is_none_or(|offset| offsets.contains(&offset)))
        })
    };
    for (key, (status, values)) in before {
        let Some((new_status, new_values)) = after.get(key) else {
            assert!(is_given_up(PartitionKey::default(), None), "{key} is gone");
            continue;
        };
        assert!(new_status.end_offset >= status.end_offset, "{key} would reuse offsets");
        for (offset, value) in values {
            let expected = (!is_given_up(*key, Some(*offset))).then_some(value);
            assert!(new_values.get(offset) == expected, "{offset} of {key}: {:?}", report.damage);
        }
    }
}

/// Returns whether the damage hit something that counts.
fn run(seed: u64) -> bool {
    println!("seed {seed}");
    let (simulation, rng) = (Simulation::new(seed), &mut Rng::with_seed(seed));
    let check = |repair| {
        simulation.block_on(broker::check(simulation.disk(), |_| repair)).unwrap().unwrap()
    };
    let crash_and_check = || {
        simulation.crash(Crash::PowerLoss);
        let report = check(false);
        assert!(report.is_sound(), "{:?}", report.damage);
    };
    let clean_and_crash = |rng: &mut Rng| {
        let broker = start(&simulation, rng, Duration::from_millis(50));
        let _ = simulation.block_on_within(rng.u64(..3000), work(&broker, rng));
        crash_and_check();
    };
    (0..3).for_each(|_| clean_and_crash(rng));

    let (broker, is_stopped) = (start(&simulation, rng, NEVER), rng.bool());
    let settle = async {
        work(&broker, rng).await;
        let before = contents(&broker).await;
        runtime::sleep(Duration::from_secs(2)).await;
        if is_stopped {
            broker.shutdown().await.unwrap();
        }
        before
    };
    let before = simulation.block_on(settle).unwrap();
    crash_and_check();
    for _ in 0..if is_stopped { 3 } else { 1 } {
        simulation.block_on(damage(&simulation, rng, is_stopped)).unwrap();
    }
    let report = check(true);
    crash_and_check();
    let broker = start(&simulation, rng, NEVER);
    compare(&before, &simulation.block_on(contents(&broker)).unwrap(), &report);
    crash_and_check();

    // Readers still get to every end once the cleaner has been over what the repair wrote.
    let broker = start(&simulation, rng, Duration::from_millis(50));
    simulation.block_on(runtime::sleep(Duration::from_secs(3))).unwrap();
    simulation.block_on(contents(&broker)).unwrap();
    crash_and_check();
    !report.is_sound()
}

#[test]
fn a_repair_loses_only_what_it_lists() {
    let damaged_count = (0..SEEDS).filter(|&seed| run(seed)).count() as u64;
    assert!(damaged_count > SEEDS / 2, "only {damaged_count} runs met damage");
}
