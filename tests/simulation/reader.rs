//! Clients that read: at random, at the tail, or everything.

use std::time::Duration;

use streamflow::broker::{Broker, BrokerError, Fetch, FetchTarget, FetchedPartition};
use streamflow::record::Batch;
use streamflow::runtime;

use crate::world::{Event, Target, World, any_magnitude, new_rng, pause};

/// A fetch that has had something to return for this long has missed its wake-up.
const DELAY_MAX: Duration = Duration::from_secs(5);
const LONG_WAIT: Duration = Duration::from_secs(10);

/// Fetches from a few partitions at a time, with all sorts of offsets, limits and waits.
pub async fn browse(world: &World, broker: &Broker, rounds: u32) {
    let mut rng = new_rng();
    for _ in 0..rounds {
        let targets = world.targets(broker);
        pause(&mut rng).await;
        let (count, at_tail) = (rng.usize(1..=4), rng.bool());
        let reads = rng.choose_multiple(targets, count).into_iter().map(|target| {
            let end_offset = world.records.borrow().end_offset(target.key());
            (target, if at_tail { end_offset } else { rng.i64(0..=end_offset) })
        });
        let reads: Vec<_> = reads.collect();
        let wait_max = match rng.u8(..16) {
            0 => LONG_WAIT,
            1..8 => Duration::from_millis(any_magnitude(&mut rng, 1, 7)),
            _ => Duration::ZERO,
        };
        fetch(world, broker, &reads, any_magnitude(&mut rng, 4, 20) as usize, wait_max).await;
    }
}

/// Reads every partition from its start, and makes sure that deleted topics are out of reach.
pub async fn audit(world: &World, broker: &Broker) {
    let deleted = world.topics.borrow().deleted_before_restart.clone();
    for target in deleted.iter().flat_map(Target::all_of) {
        let request = request(&[(target.clone(), 0)], 1, Duration::ZERO);
        let fetched = broker.fetch(request, &broker.memory(0).replies).await;
        match fetched.and_then(|mut fetched| fetched.partitions.remove(0).1) {
            Err(error) => world.excuse(&error, Some(&target)),
            Ok(_) => panic!("{:?} is back after its deletion", target.key()),
        }
    }
    let mut rng = new_rng();
    for target in world.targets(broker) {
        let (mut reads, bytes_max) = ([(target, 0)], 1 << rng.u32(12..=20));
        while let Some(offset) = fetch(world, broker, &reads, bytes_max, Duration::ZERO).await {
            reads[0].1 = offset;
        }
    }
}

fn request(reads: &[(Target, i64)], bytes_max: usize, wait_max: Duration) -> Fetch {
    let targets = reads.iter().enumerate().map(|(tag, (target, offset))| FetchTarget {
        tag,
        partition: target.topic.partition(target.partition).unwrap(),
        offset: *offset,
        bytes_max: bytes_max / (tag + 1),
    });
    Fetch { targets: targets.collect(), bytes_max, wait_max }
}

/// Fetches and checks the answer. Returns the offset after the last batch, if there is one.
async fn fetch(
    world: &World,
    broker: &Broker,
    reads: &[(Target, i64)],
    bytes_max: usize,
    wait_max: Duration,
) -> Option<i64> {
    let known_end = |(target, _): &(Target, i64)| world.records.borrow().end_offset(target.key());
    let (known_ends, started_at) =
        (reads.iter().map(known_end).collect::<Vec<_>>(), runtime::now());
    let budget = &broker.memory(runtime::random() as usize % broker.settings().shard_count).replies;
    let fetched = broker.fetch(request(reads, bytes_max, wait_max), budget).await;
    let fetched = fetched.inspect_err(|error| world.excuse(error, None)).ok()?;
    assert!(fetched.partitions.iter().map(|(tag, _)| *tag).eq(0..reads.len()));

    let (mut next_offset, mut any_failed) = (None, false);
    for (tag, outcome) in fetched.partitions {
        let (target, offset) = &reads[tag];
        match outcome {
            Ok(found) => {
                let (key, end_offset, known) =
                    (target.key(), found.status.end_offset, known_ends[tag]);
                assert!(end_offset >= known, "{key:?} ends at {end_offset}, but reached {known}");
                next_offset =
                    check_batches(world, target, *offset, found, started_at).or(next_offset);
            }
            Err(BrokerError::OffsetOutOfRange { range, .. }) => {
                panic!("{:?} holds {range:?}, but reached {}", target.key(), known_ends[tag]);
            }
            Err(error) => {
                world.excuse(&error, Some(target));
                any_failed = true;
            }
        }
    }

    let at_tail = reads.iter().map(|(_, offset)| *offset).eq(known_ends);
    if next_offset.is_none() && !any_failed && !reads.is_empty() {
        assert!(at_tail, "a fetch returned nothing, though there are records");
        assert!(runtime::now() >= started_at + wait_max, "an empty fetch did not wait");
    } else if next_offset.is_some() && at_tail && !wait_max.is_zero() {
        world.count(Event::FetchWoken);
    }
    next_offset
}

/// The batches must run on from `offset` without a gap. Returns where they end, if there are any.
fn check_batches(
    world: &World,
    target: &Target,
    offset: i64,
    found: FetchedPartition,
    started_at: Duration,
) -> Option<i64> {
    let (key, mut records) = (target.key(), world.records.borrow_mut());
    let mut next_offset = None;
    for mut bytes in found.batches {
        while let Some(batch) = Batch::split(&mut bytes).expect("a buffer holds whole batches") {
            let offsets = batch.header().base_offset()..batch.header().end_offset();
            let follows =
                next_offset.map_or(offsets.contains(&offset), |next| next == offsets.start);
            assert!(follows, "{key:?} gave {offsets:?} for {}", next_offset.unwrap_or(offset));
            assert!(offsets.end <= found.status.end_offset, "{key:?} gave records past its end");
            let delay = runtime::now() - records.show(key, &batch).max(started_at);
            assert!(delay < DELAY_MAX, "a fetch sat on {offsets:?} of {key:?} for {delay:?}");
            world.count(Event::BatchRead);
            next_offset = Some(offsets.end);
        }
    }
    tracing::debug!("read {key:?} from {offset} to {next_offset:?} of {:?}", found.status);
    records.show_end_offset(key, found.status.end_offset);
    next_offset
}
