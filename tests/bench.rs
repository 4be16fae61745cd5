//! Very short runs of `streamflow bench`, each with the servers that it starts for itself.

use std::process::{Command, Output};

use serde_json::Value;

/// Runs the command, and checks that it leaves no data behind.
fn bench(flags: &str) -> Output {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_streamflow"))
        .arg("bench")
        .args(flags.split_whitespace())
        .current_dir(&directory)
        .output()
        .unwrap();
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    output
}

fn succeed(flags: &str) -> String {
    let output = bench(flags);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs that end after a number of records, however slow the machine is.
fn results(flags: &str) -> Vec<Value> {
    let json = succeed(&format!("--json --warmup 0s --duration 5m --bytes-max 8MiB {flags}"));
    serde_json::from_str::<Value>(&json).unwrap()["results"].as_array().unwrap().clone()
}

fn medians<'a>(results: &'a [Value], workload: &str, server: &str) -> &'a Value {
    let row = results.iter().find(|row| row["workload"] == workload && row["server"] == server);
    &row.unwrap_or_else(|| panic!("no {workload} against {server} in {results:?}"))["median"]
}

#[test]
fn every_workload_is_measured_and_verified() {
    check_every_workload("native");
}

#[test]
fn every_workload_runs_over_kafkas_protocol() {
    check_every_workload("kafka");
}

#[test]
fn batches_for_one_partition_are_merged_over_kafkas_protocol() {
    let results = results(
        "wide latency --protocol kafka --records-max 2400 --partitions 3 --batch-records 2 \
         --idempotent --in-flight 4 --rate 1000000",
    );
    for workload in ["wide", "latency"] {
        assert_eq!(medians(&results, workload, "ceiling")["records"], 2400.0);
        assert_eq!(medians(&results, workload, "broker")["verified_records"], 2400.0);
    }
}

fn check_every_workload(protocol: &str) {
    let results = results(&format!("--records-max 4096 --protocol {protocol}"));
    for workload in ["bulk", "wide", "chatty", "latency", "fanout"] {
        for server in ["ceiling", "broker"] {
            let figures = medians(&results, workload, server);
            assert_eq!(figures["records"], 4096.0, "{workload} against the {server}");
            assert!(figures["device_bytes_per_byte_written"].as_f64().unwrap() >= 1.0);
            assert!(figures["ack_p50_us"].as_f64().unwrap() > 0.0);
        }
        let figures = medians(&results, workload, "broker");
        assert_eq!(figures["verified_records"], 4096.0, "{workload}");
        assert!(figures["percent_of_ceiling"].is_number());
        let has_consumers = matches!(workload, "latency" | "fanout");
        assert_eq!(figures["delivery_p999_us"].is_number(), has_consumers);
    }
    assert_eq!(medians(&results, "replay-one", "broker")["records"], 256.0);
    let replay = medians(&results, "replay-all", "broker");
    assert_eq!(replay["records"], 4096.0);
    assert!(replay["device_bytes_per_byte_returned"].as_f64().unwrap() >= 1.0, "caches were warm");
    for yardstick in ["disk", "loopback"] {
        assert!(medians(&results, "replay", yardstick)["megabytes_per_second"].is_number());
    }
}

#[test]
fn pipelined_idempotent_producers_are_compared_across_partition_counts() {
    let results = results(
        "wide --records-max 2000 --partitions 1,5000 --idempotent --in-flight 4 --rounds 2 \
         --against broker",
    );
    for (row, partitions) in results.iter().zip([1, 5000]) {
        assert_eq!(row["shape"]["partitions"], partitions);
        assert_eq!(row["rounds"].as_array().unwrap().len(), 2);
        assert_eq!(row["median"]["verified_records"], 2000.0);
    }
    assert!(results[1]["median"]["percent_of_first"].is_number());
}

#[test]
fn committing_groups_are_compared_with_none_and_verified() {
    let results = results("chatty --rate 100 --records-max 150 --committing-groups 0,40");
    let groups: Vec<_> = results.iter().map(|row| &row["shape"]["committing_groups"]).collect();
    assert_eq!(groups, [0, 0, 40], "the ceiling runs once, and then the broker twice");
    assert!(results[1]["median"]["commits_per_second"].is_null());

    let figures = &results[2]["median"];
    let number = |name: &str| figures[name].as_f64().unwrap();
    let commits = (number("commits_per_second") * number("seconds")).round();
    assert!((1.0..=40.0 * number("seconds") + 1.0).contains(&commits), "{figures}");
    assert_eq!(number("verified_groups"), commits.min(40.0));
    assert_eq!(number("verified_records"), 150.0);
    assert!(figures["percent_of_first"].is_number() && figures["percent_of_ceiling"].is_number());
}

#[test]
fn groups_commit_during_a_replay() {
    for protocol in ["native", "kafka"] {
        let flags = "replay --records-max 4096 --against broker --committing-groups 1000";
        let results = results(&format!("{flags} --protocol {protocol}"));
        let figures = medians(&results, "replay-all", "broker");
        assert!(figures["verified_groups"].as_f64().unwrap() >= 2.0);
    }
}

#[test]
fn scattered_batches_are_replayed() {
    let results = results("replay --fill wide --during chatty --records-max 2000 --against broker");
    let replay = medians(&results, "replay-all", "broker");
    assert_eq!(replay["records"], 2000.0);
    assert_eq!(replay["verified_records"], 2000.0);
}

#[test]
fn the_ceiling_takes_pipelined_frames_of_any_size() {
    for size in ["16", "20KiB", "33KiB", "1MiB"] {
        let flags = "chatty --against ceiling --producers 2 --in-flight 3 --records-max 7";
        let results = results(&format!("{flags} --record-bytes {size}"));
        assert_eq!(medians(&results, "chatty", "ceiling")["records"], 7.0);
    }
}

#[test]
fn a_timed_run_prints_progress_and_tables() {
    let output = bench("chatty --against ceiling --warmup 20ms --duration 200ms --progress 20ms");
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("server RSS"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("p99.9"));
}

#[test]
fn ingestion_is_measured_and_verified() {
    for flags in ["", "--keyed --idempotent"] {
        let results = results(&format!("ingest --records-max 5001 {flags}"));
        let figures = medians(&results, "ingest", "broker");
        assert_eq!(
            (&figures["records"], &figures["verified_records"]),
            (&5001.0.into(), &5001.0.into())
        );
        assert!(
            figures["ack_p99_us"].is_f64() && figures["cpu_seconds_per_million_records"].is_f64()
        );
    }
}

#[test]
fn a_run_that_cannot_work_says_why() {
    for (flags, cause) in [
        ("bulk --record-bytes 3", "--record-bytes"),
        ("bulk --request-batches 100", "10 MiB"),
        ("bulk --address 127.0.0.1:0", "--http"),
        ("bulk --against ceiling --before-writing false", "`false` failed"),
        ("bulk --against broker --protocol kafka --topic-config no.such=1", "no.such"),
        ("bulk --keyed", "`ingest` alone"),
        ("ingest --rate 5", "does not take --rate"),
        ("bulk --dir missing", "missing"),
        ("bulk --against broker -- --no-such-flag", "did not start"),
        ("bulk --against broker --topic-config no.such.setting=1", "no.such.setting"),
    ] {
        let output = bench(flags);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{flags}: {message}");
    }
}
