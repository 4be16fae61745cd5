//! What a repair must not do about a loss: reuse offsets or ids, invent data, or keep quiet.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::{Output, Stdio};
use std::time::Duration;

use streamflow::broker::{self, Appends, Broker, CheckReport, NewTopic, Settings};
use streamflow::record::{BatchBuilder, RECORDS_PER_BYTE_MAX};
use streamflow::runtime::sim::{Crash, Operation, Simulation};
use streamflow::runtime::{self, BLOCK_BYTES, Disk};
use streamflow::storage::{Damage, Fate};

use crate::CHECKPOINT;
use crate::common::{Server, streamflow};
use crate::fixture::*;

const SEGMENT_BYTES_MAX: u64 = 64 << 20;

/// Unlike [`check`], this does not read the directory itself.
fn run_repair(server: &Server, stdout: impl Into<Stdio>) -> Output {
    let mut command = streamflow();
    command.args(["check", "--repair", "--data-dir"]).arg(server.data_dir());
    command.stdout(stdout).output().unwrap()
}

fn repair_simulated(simulation: &Simulation) -> CheckReport {
    simulation.block_on(broker::check(simulation.disk(), |_| true)).unwrap().unwrap()
}

#[test]
fn no_segment_is_larger_than_a_repair_assumes() {
    let settings = Settings::new(1, 1 << 40).unwrap();
    assert!(settings.storage.segment_bytes as u64 <= SEGMENT_BYTES_MAX);
}

#[test]
fn the_offsets_of_a_blank_journal_are_skipped_at_no_cost() {
    for length in [0, 64 << 10] {
        let mut server = with_catalog_apart();
        server.restart();
        server.connect().append("orders", 0, crate::common::client::batch(&["gone"])).unwrap();
        server.kill();
        fs::write(Spot::of_bytes(&server, b"gone").0, vec![0; length]).unwrap();
        repair(&mut server);
        let output = server.cli(&["consume", "orders", "--timeout", "5s"]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap().lines().count(), 10);
        let end = assert_holds(&server, "orders", 0, &ALL);
        assert!(end as u64 > SEGMENT_BYTES_MAX * RECORDS_PER_BYTE_MAX);
        server.create_topic("new", 1);
        server.stop();
        let segments = files(&server.data_dir()).into_iter().filter(|f| f.0.ends_with(".sorted"));
        assert!(segments.map(|(_, content)| content.len()).sum::<usize>() < 1 << 20);
    }
}

#[test]
fn an_unreadable_end_of_the_journal_counts_as_lost() {
    let server = killed();
    let (simulation, spot) = (Simulation::new(0), Spot::of_batch(&server, 0, 3));
    load(&simulation, &files(&server.data_dir()));
    // Once opened, the file is read whole and, when that fails, block by block.
    let (journal, readable) = (spot.name().to_owned(), 2..2 + spot.1 as usize / BLOCK_BYTES);
    let mut read_count = 0;
    simulation.disk().fail_when(move |operation, name| {
        if name == journal {
            read_count = if operation == Operation::Read { read_count + 1 } else { 0 };
        }
        name == journal && operation == Operation::Read && !readable.contains(&read_count)
    });
    let report = repair_simulated(&simulation);
    let id = report.catalog.topic("orders").unwrap().id;
    let skipped = report.damage.iter().filter(|damage| {
        matches!(damage, Damage::Records { key, offsets, fate: Fate::Unknown, .. }
            if key.topic == id && offsets.start == 3 && offsets.end >= 5)
    });
    assert_eq!(skipped.count(), 2, "{:?}", report.damage);
}

#[test]
fn a_misdirected_block_is_not_saved() {
    for (partition, offset) in [(1, 2), (1, 3), (0, 1)] {
        let mut server = stopped();
        let (from, to) =
            (Spot::of_batch(&server, partition, offset), Spot::of_batch(&server, 0, 2));
        let [source, target] = [&from, &to].map(|s| s.1 as usize / BLOCK_BYTES * BLOCK_BYTES);
        let mut content = fs::read(&to.0).unwrap();
        content.copy_within(source..source + BLOCK_BYTES, target);
        fs::write(&to.0, content).unwrap();
        assert_has(&repair(&mut server).1, r#"2 to 2 of partition 0 of topic "orders" are lost"#);
        assert_eq!(assert_holds(&server, "orders", 0, &[0, 1, 3, 4]), 5);
    }
}

#[test]
fn the_findings_are_out_before_a_repair_begins() {
    let server = stopped();
    let spot = Spot::of_batch(&server, 0, 2);
    spot.flip(RECORD);
    let before = files(&server.data_dir());
    let output = run_repair(&server, File::options().write(true).open("/dev/full").unwrap());
    assert_has(&String::from_utf8(output.stderr).unwrap(), "nothing was repaired");
    assert!(output.status.code() == Some(1) && files(&server.data_dir()) == before);

    // This is in the way of the repair's first write.
    fs::create_dir(server.data_dir().join(format!("{}.damaged-1.tmp", spot.name()))).unwrap();
    let output = run_repair(&server, Stdio::piped());
    assert_eq!(output.status.code(), Some(1));
    assert_has(&String::from_utf8(output.stdout).unwrap(), "are lost");
}

#[test]
fn a_huge_length_is_not_allocated() {
    let mut server = stopped();
    let spot = Spot::of_batch(&server, 0, 2);
    spot.flip(ENTRY_HEADER);
    for name in ["layout", CHECKPOINT, spot.name()] {
        let file = File::options().write(true).open(server.data_dir().join(name)).unwrap();
        file.set_len(1 << 40).unwrap();
    }
    let output = run_repair(&server, Stdio::piped());
    assert!(output.status.success(), "{output:?}");
    server.restart();
    assert_whole(&server);
}

/// Runs a broker of two shards until `work` is done and the cleaner is idle, and stops it.
fn serve<T>(simulation: &Simulation, work: impl AsyncFnOnce(&Broker) -> T) -> T {
    let mut settings = Settings::new(2, 1 << 30).unwrap();
    settings.storage.segment_bytes = 64 << 10;
    settings.storage.cleaning_delay = Duration::from_millis(50);
    let (shards, started) = Broker::start(settings, simulation.disk());
    shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
    let run = async {
        let broker = started.await.unwrap();
        let outcome = work(&broker).await;
        runtime::sleep(Duration::from_secs(10)).await;
        broker.shutdown().await.unwrap();
        outcome
    };
    let outcome = simulation.block_on(run).unwrap();
    simulation.crash(Crash::PowerLoss);
    outcome
}

async fn create(broker: &Broker, name: &str, partition_count: i64) -> u32 {
    let config = BTreeMap::new();
    let new = NewTopic { name: name.into(), partition_count, replication_factor: 1, config };
    broker.create_topic(new).await.unwrap();
    broker.catalog().topic(name).unwrap().id
}

/// Creates and deletes topics, so that the catalog gets compacted. Returns the last id.
async fn churn(broker: &Broker) -> u32 {
    let mut id = 0;
    for _ in 0..500 {
        id = create(broker, "brief", 1).await;
        broker.delete_topic("brief").await.unwrap();
    }
    id
}

fn simulated_files(simulation: &Simulation, prefix: &str) -> BTreeMap<String, Vec<u8>> {
    let disk = simulation.disk();
    let names = disk.file_names().into_iter().filter(|name| name.starts_with(prefix));
    names.map(|name| (name.clone(), disk.contents(&name).unwrap().to_vec())).collect()
}

/// Leaves the first shard, which has the catalog, with a newest journal file of zeros.
fn blank_journal(simulation: &Simulation) {
    let blank = ("000-000001000000.journal".to_owned(), vec![0; BLOCK_BYTES]);
    load(simulation, &[blank].into());
}

#[test]
fn topic_ids_are_not_reused_after_losses_in_a_compacted_catalog() {
    let simulation = Simulation::new(0);
    for has_moved_end in [false, false, true] {
        if has_moved_end {
            blank_journal(&simulation);
            repair_simulated(&simulation);
        }
        let last_id = serve(&simulation, churn);
        for (name, content) in simulated_files(&simulation, "") {
            for (position, _) in content.windows(8).enumerate().filter(|w| w.1 == b"counters") {
                simulation.disk().flip_bit(&name, position as u64, 0);
            }
        }
        assert!(!repair_simulated(&simulation).is_sound());
        let id = serve(&simulation, async |broker| {
            let id = create(broker, "new", 1).await;
            broker.delete_topic("new").await.unwrap();
            id
        });
        assert!(id > last_id, "{id} after {last_id}");
    }
}

#[test]
fn an_unknown_end_of_the_catalog_brings_no_deleted_topic_back() {
    let simulation = Simulation::new(0);
    serve(&simulation, async |broker| {
        create(broker, "gone", 256).await;
        let (topic, mut appends) =
            (broker.catalog().topic("gone").unwrap().clone(), Appends::default());
        for partition in 0..256 {
            let mut builder = BatchBuilder::default();
            builder.push(1, None, Some(b"deleted"), &[]);
            appends.push(&topic, partition, builder.finish(None).unwrap());
        }
        assert!(broker.append(appends, None).durable().await.iter().all(Result::is_ok));
    });
    let second_shard = simulated_files(&simulation, "001-");
    serve(&simulation, async |broker| {
        broker.delete_topic("gone").await.unwrap();
        churn(broker).await
    });
    // As if the second shard had not got to removing the topic's data.
    for name in simulated_files(&simulation, "001-").keys() {
        simulation.block_on(simulation.disk().remove(name)).unwrap().unwrap();
    }
    load(&simulation, &second_shard);
    blank_journal(&simulation);
    let report = repair_simulated(&simulation);
    assert!(!report.is_sound());
    assert_eq!(report.catalog.topics().len(), 0, "{:?}", report.restored_topics);
}
