//! Damage to each part of a data directory: what the broker does, what `check` says, and what a
//! repair leaves.

#[path = "../common/mod.rs"]
mod common;
mod fixture;
mod losses;
mod random;

use std::fs;
use std::process::Command;

use common::{scratch, streamflow, two_cores};
use fixture::*;
use serde_json::Value;
use streamflow::broker;
use streamflow::runtime::sim::{Crash, Simulation};

const CHECKPOINT: &str = "000-000001.checkpoint";

#[test]
fn a_sound_directory_passes_unless_it_is_in_use() {
    let mut server = filled(two_cores());
    let output = streamflow().arg("check").arg("--data-dir").arg(server.data_dir()).output();
    assert_has(&String::from_utf8(output.unwrap().stderr).unwrap(), "in use");
    server.kill();
    assert_has(&check(&server.data_dir(), &[], 0), "no damage: 1 topic");
    server.restart();
    server.stop();
    assert_has(&check(&server.data_dir(), &[], 0), "no damage: 1 topic");
}

#[test]
fn a_missing_or_foreign_directory_is_left_alone() {
    let directory = scratch();
    assert_has(&check(directory.path(), &[], 1), "no file named layout");
    let missing = directory.path().join("missing");
    let output = streamflow().arg("check").arg("--data-dir").arg(&missing).output().unwrap();
    assert_eq!((output.status.code(), missing.exists()), (Some(1), false));
}

#[test]
fn a_torn_tail_and_dead_data_are_not_damage() {
    let server = killed();
    let Spot(path, position) = Spot::of_bytes(&server, b"topic/last");
    let mut content = fs::read(&path).unwrap();
    content[position as usize..].fill(0);
    fs::write(path, content).unwrap();
    check(&server.data_dir(), &[], 0);

    let mut server = filled("1");
    assert!(server.rest("DELETE", "/topics/orders", Value::Null).0 < 300);
    server.stop();
    Spot::of_batch(&server, 0, 2).flip(RECORD);
    check(&server.data_dir(), &[], 0);
}

#[test]
fn a_damaged_record_costs_only_its_batch() {
    for mut server in [stopped(), killed()] {
        let spot = Spot::of_batch(&server, 0, 2);
        spot.flip(RECORD);
        let place = r#"offsets 2 to 2 of partition 0 of topic "orders""#;
        let line = format!("{}: {place} are lost", spot.name());
        assert_has(&check(&server.data_dir(), &[], 1), &line);

        server.restart();
        let error = format!("{place} are damaged in {}", spot.name());
        assert_eq!(read(&server, "orders", 0, 0), (vec![0, 1], error));
        assert_eq!(read(&server, "orders", 0, 3).0, [3, 4]);
        assert_eq!(read(&server, "orders", 1, 0).0, ALL);
        server.kill();

        let (_, repaired) = repair(&mut server);
        assert_has(&repaired, &line);
        assert_has(&repaired, &format!("kept the original as {}.damaged-1", spot.name()));
        assert_eq!(assert_holds(&server, "orders", 0, &[0, 1, 3, 4]), 5);
        assert_eq!(assert_holds(&server, "orders", 1, &ALL), 5);
    }
}

#[test]
fn readers_get_past_a_lost_last_batch() {
    let mut server = stopped();
    Spot::of_batch(&server, 0, 4).flip(RECORD);
    repair(&mut server);
    let output = server.cli(&["consume", "orders", "--timeout", "5s"]).output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stdout).unwrap().lines().count(), 9);
    assert_eq!(assert_holds(&server, "orders", 0, &[0, 1, 2, 3]), 5);
}

#[test]
fn a_sealed_entry_with_a_damaged_header_is_saved() {
    for field in [ENTRY_HEADER, BASE_OFFSET] {
        let mut server = stopped();
        Spot::of_batch(&server, 0, 2).flip(field);
        server.restart();
        assert_has(&read(&server, "orders", 0, 0).1, "offsets 2 to 2 of partition 0");
        server.stop();
        assert_has(&repair(&mut server).0, "a repair saves them");
        assert_whole(&server);
    }
}

#[test]
fn the_good_batches_of_a_damaged_run_are_saved() {
    let (length, without_2) = (11, &[0, 1, 3, 4][..]);
    for (field, left) in [(RECORD, without_2), (length, without_2), (BASE_OFFSET, &ALL)] {
        // The segment that a repair writes has each partition's batches in one entry.
        let mut server = stopped();
        flip(&Spot::of_batch(&server, 0, 0).0, 9);
        assert_has(&repair(&mut server).0, "its header is not intact");
        server.stop();

        Spot::of_batch(&server, 0, 2).flip(field);
        server.restart();
        assert_has(&read(&server, "orders", 0, 0).1, "offsets 0 to 4 of partition 0");
        server.stop();
        repair(&mut server);
        assert_eq!(assert_holds(&server, "orders", 0, left), 5);
    }
}

#[test]
fn a_damaged_index_is_rebuilt() {
    let (page, directory) = (-8192 + 10, -4096 + 10);
    for position in [page, directory] {
        let mut server = with_catalog_apart();
        let spot = Spot::of_batch(&server, 0, 0);
        flip(&spot.0, position);
        server.restart();
        let place = r#"offsets 0 to 4 of partition 1 of topic "orders""#;
        assert_eq!(
            read(&server, "orders", 1, 0).1,
            format!("{place} are damaged in {}", spot.name())
        );
        server.stop();
        let (found, repaired) = repair(&mut server);
        assert_has(&found, &format!("{} is damaged: its index", spot.name()));
        assert_has(&repaired, &format!("{place} are unreadable, and a repair saves them"));
        assert_whole(&server);
    }
}

#[test]
fn a_missing_segment_loses_its_records_and_not_their_offsets() {
    let mut server = with_catalog_apart();
    let spot = Spot::of_batch(&server, 0, 0);
    fs::remove_file(&spot.0).unwrap();
    server.restart();
    let place = r#"offsets 0 to 4 of partition 1 of topic "orders""#;
    assert_eq!(read(&server, "orders", 1, 0).1, format!("{place} are damaged in {}", spot.name()));
    server.stop();
    assert_has(&repair(&mut server).0, &format!("{}: {place} are lost", spot.name()));
    assert_eq!(assert_holds(&server, "orders", 1, &[]), 5);
}

#[test]
fn a_journal_with_a_damaged_commit_or_segment_header_loses_nothing() {
    for is_commit in [true, false] {
        let mut server = killed();
        let spot = Spot::of_batch(&server, 0, 2);
        flip(&spot.0, if is_commit { spot.1 + COMMIT_HEADER } else { 35 });
        assert_refuses_to_start(&server, spot.name());
        assert_has(&repair(&mut server).0, spot.name());
        assert_whole(&server);
    }
}

#[test]
fn offsets_that_a_lost_journal_entry_may_have_had_are_not_reused() {
    let mut server = killed();
    Spot::of_batch(&server, 0, 4).flip(ENTRY_HEADER);
    Spot::of_batch(&server, 1, 2).flip(ENTRY_HEADER);
    assert_refuses_to_start(&server, "was acknowledged");
    let (_, repaired) = repair(&mut server);
    assert_has(&repaired, r#"offsets 2 to 2 of partition 1 of topic "orders" are lost"#);
    assert_eq!(assert_holds(&server, "orders", 1, &[0, 1, 3, 4]), 5);
    let end = assert_holds(&server, "orders", 0, &[0, 1, 2, 3]);
    assert!(end >= 5);
    assert_has(
        &repaired,
        &format!(r#"0 of topic "orders" may have been used, so a repair moves the end to {end}"#),
    );
}

#[test]
fn one_copy_of_the_layout_or_a_checkpoint_is_enough() {
    for (name, position) in [("layout", 9), ("layout", 4096 + 30), (CHECKPOINT, 100)] {
        let mut server = stopped();
        flip(&server.data_dir().join(name), position);
        server.restart();
        assert_eq!(read(&server, "orders", 0, 0).0, ALL);
        server.kill();
        assert_has(&repair(&mut server).0, &format!("{name} is damaged: one of its two copies"));
        assert_whole(&server);
    }
}

#[test]
fn without_the_layout_or_a_checkpoint_nothing_is_touched() {
    for name in ["layout", CHECKPOINT] {
        let server = stopped();
        let path = server.data_dir().join(name);
        let assert_refused = || {
            let before = files(&server.data_dir());
            assert_refuses_to_start(&server, name);
            assert_has(&check(&server.data_dir(), &["--repair"], 1), "beyond repair");
            assert!(files(&server.data_dir()) == before);
        };
        flip(&path, 30);
        flip(&path, fs::metadata(&path).unwrap().len() as i64 / 2 + 30);
        assert_refused();
        fs::remove_file(&path).unwrap();
        assert_refused();
    }
}

#[test]
fn data_outlives_the_catalog_record_of_its_topic() {
    let mut server = filled(two_cores());
    server.create_topic("later", 1);
    server.stop();
    Spot::of_bytes(&server, b"topic/orders").flip(0);
    assert_refuses_to_start(&server, "is damaged");
    let (found, _) = repair(&mut server);
    assert_has(&found, "of the catalog of topics are lost");
    assert_has(&found, r#"topic "recovered-16" with 2 partitions"#);
    server.create_topic("new", 2);
    assert!(read(&server, "new", 0, 0).0.is_empty());
    assert_eq!(
        [0, 1].map(|partition| assert_holds(&server, "recovered-16", partition, &ALL)),
        [5, 5]
    );
}

#[test]
fn a_lost_change_of_settings_does_not_bring_back_a_shorter_retention() {
    let mut server = filled(two_cores());
    for age_ms in ["86400000000000", "99999999999999"] {
        let change = serde_json::json!({"config": {"retention.ms": age_ms}});
        assert_eq!(server.rest("PATCH", "/topics/orders", change).0, 200);
    }
    server.stop();
    Spot::of_bytes(&server, b"99999999999999").flip(0);
    assert_has(&repair(&mut server).0, r#"than {"retention.ms": "86400000000000"}"#);
    let (_, details) = server.rest("GET", "/topics/orders", serde_json::Value::Null);
    assert_eq!(details["config"]["retention.ms"], "-1");
}

#[test]
fn a_segment_that_several_shards_list_is_repaired_for_all() {
    let mut server = stopped();
    server.flags[1] = two_cores().to_owned();
    server.restart();
    server.stop();
    Spot::of_batch(&server, 1, 1).flip(RECORD);
    assert_eq!(repair(&mut server).0.matches("are lost").count(), 1);
    assert_holds(&server, "orders", 0, &ALL);
    assert_holds(&server, "orders", 1, &[0, 2, 3, 4]);
}

#[test]
fn a_copy_of_a_stopped_or_killed_broker_restores_with_other_cores() {
    for is_clean in [true, false] {
        let mut original = filled(two_cores());
        if is_clean {
            original.stop();
        }
        original.kill();
        let mut restored = common::Server::smallest();
        restored.kill();
        fs::remove_dir_all(restored.data_dir()).unwrap();
        let mut copy = Command::new("cp");
        copy.arg("-a").arg(original.data_dir()).arg(restored.data_dir());
        assert!(copy.status().unwrap().success());
        check(&restored.data_dir(), &[], 0);
        restored.restart();
        assert_whole(&restored);
    }
}

#[test]
fn a_power_loss_during_a_repair_leaves_it_undone_or_done() {
    let server = stopped();
    Spot::of_bytes(&server, b"topic/orders").flip(0);
    let spot = Spot::of_batch(&server, 0, 4);
    spot.flip(RECORD);
    let damaged = files(&server.data_dir());

    let (mut sizes_bytes, mut undone_count) = (Vec::new(), 0);
    for steps in 0..2000 {
        let simulation = Simulation::new(steps);
        let disk = simulation.disk();
        load(&simulation, &damaged);
        let finished =
            simulation.block_on_within(steps, broker::check(disk.clone(), |_| true)).is_ok();
        simulation.crash(Crash::PowerLoss);

        let run =
            |repair| simulation.block_on(broker::check(disk.clone(), |_| repair)).unwrap().unwrap();
        undone_count += u64::from(!run(true).is_sound());
        let report = run(false);
        assert!(report.is_sound() && report.catalog.topic("recovered-16").is_ok());
        let original = disk.contents(&format!("{}.damaged-1", spot.name()));
        assert!(original.unwrap() == damaged[spot.name()]);
        sizes_bytes.push(report.intact_bytes);
        if finished {
            assert!((1..steps).contains(&undone_count));
            assert!(sizes_bytes.iter().all(|&size_bytes| size_bytes == report.intact_bytes));
            return;
        }
    }
    panic!("the repair never finished");
}
