//! The production broker on the simulated runtime, under crashes and faults of the disk.
//!
//! `SIM_SEEDS=17` replays one seed with a log, and `SIM_SEEDS=0..100000` runs a range.
#![cfg(feature = "server")]

mod admin;
mod cleaning;
mod consumer;
mod faults;
mod ingestion;
mod machine;
mod model;
mod offsets;
mod producer;
mod reader;
mod scenario;
mod stories;
mod world;

use std::ops::Range;
use std::sync::{Mutex, Once};
use std::{env, fmt, panic, thread};

use streamflow::runtime::{self, sim::Operation};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

use cleaning::CleaningSpy;
use scenario::Outcome;
use world::{Event, Tally};

const QUICK_SEEDS: Range<u64> = 0..100;
/// A long run stops once it has found this many.
const FAILURES_MAX: usize = 10;

/// The outcome of a seed, or the message that the model or the broker panicked with.
fn run(seed: u64, lying: &[Operation]) -> Result<Outcome, String> {
    watch_cleaning();
    panic::catch_unwind(|| scenario::run(seed, lying)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(ToString::to_string);
        payload.downcast_ref::<String>().cloned().or(literal).unwrap_or_default()
    })
}

/// Runs seeds on every core, and fails with those that do.
fn run_all(seeds: Range<u64>) -> Tally {
    let state = Mutex::new((seeds, Tally::new(), Vec::new()));
    let work = || {
        loop {
            let Some(seed) = state.lock().unwrap().0.next() else { break };
            let outcome = run(seed, &[]);
            let (_, tally, failures) = &mut *state.lock().unwrap();
            match outcome {
                Ok(outcome) => {
                    outcome.tally.iter().for_each(|(e, n)| *tally.entry(*e).or_default() += n);
                }
                Err(message) => failures.push(format!("SIM_SEEDS={seed}: {message}")),
            }
            if failures.len() >= FAILURES_MAX {
                break;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (_, tally, failures) = state.into_inner().unwrap();
    assert!(failures.is_empty(), "replay with one of:\n{}", failures.join("\n"));
    println!("{tally:#?}");
    tally
}

fn watch_cleaning() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let cleaner = Targets::new().with_target("streamflow::storage::clean", Level::DEBUG);
        tracing_subscriber::registry().with(CleaningSpy).with(cleaner).init();
    });
}

fn replay(seed: u64) {
    let clock: fn(&mut Writer<'_>) -> fmt::Result =
        |out| write!(out, "{:10.6}", runtime::now().as_secs_f64());
    let log = tracing_subscriber::fmt().with_test_writer().with_timer(clock);
    let log = log.with_max_level(Level::DEBUG).finish();
    tracing::subscriber::with_default(log, || scenario::run(seed, &[]));
}

#[test]
fn crashes_lose_nothing() {
    match wanted_seeds() {
        None => {
            let tally = run_all(QUICK_SEEDS);
            let missed: Vec<_> = Event::ALL.iter().filter(|e| !tally.contains_key(e)).collect();
            assert!(missed.is_empty(), "the quick seeds never led to {missed:?}");
        }
        Some(seeds) if seeds.end == seeds.start + 1 => replay(seeds.start),
        Some(seeds) => assert!(!run_all(seeds).is_empty(), "SIM_SEEDS names no seed"),
    }
}

#[test]
fn replayed_invocations_are_stored_once() {
    let run = |seed| {
        panic::catch_unwind(|| ingestion::run(seed)).unwrap_or_else(|_| panic!("SIM_SEEDS={seed}"))
    };
    let interruption_count: u64 = wanted_seeds().unwrap_or(QUICK_SEEDS).map(run).sum();
    println!("{interruption_count} crashes cut producers short");
    assert!(interruption_count > 0 || wanted_seeds().is_some());
}

fn wanted_seeds() -> Option<Range<u64>> {
    let wanted = env::var("SIM_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("SIM_SEEDS is a seed, or a range like 0..1000");
    Some(match wanted.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&wanted)..number(&wanted) + 1,
    })
}

#[test]
fn a_seed_repeats_exactly() {
    watch_cleaning();
    for seed in 0..10 {
        // On a thread of its own, so that no thread-local state is the same.
        let again = thread::spawn(move || scenario::run(seed, &[]));
        assert_eq!(scenario::run(seed, &[]), again.join().unwrap(), "seed {seed}");
    }
}

#[test]
fn every_kind_of_lying_flush_is_caught() {
    for operation in [Operation::WriteDurably, Operation::SyncFile, Operation::SyncDirectory] {
        let mut seeds = QUICK_SEEDS;
        let caught = seeds.find_map(|seed| Some((seed, run(seed, &[operation]).err()?)));
        let (seed, message) = caught.unwrap_or_else(|| panic!("no seed needs {operation:?}"));
        println!("a lying {operation:?} fails seed {seed}: {message}");
        assert!(run(seed, &[]).is_ok(), "seed {seed} fails on an honest disk too");
    }
}
