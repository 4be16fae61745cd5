//! Clients that read: at random, at the tail, or everything.

use std::ops::Range;
use std::time::Duration;

use streamflow::broker::{
    Broker, BrokerError, Fetch, FetchTarget, FetchedPartition, PartitionStatus,
};
use streamflow::record::Batch;
use streamflow::runtime;

use crate::model::key_of;
use crate::world::{Event, Target, World, any_magnitude, new_rng, pause};

/// A fetch that has had something to return for this long has missed its wake-up.
const DELAY_MAX: Duration = Duration::from_secs(5);
const LONG_WAIT: Duration = Duration::from_secs(7);
/// A rewrite joins batches into entries of up to this size, which count until all are deleted.
const ENTRY_BYTES_MAX: u64 = 64 << 10;

/// What a fetch found in one partition.
struct Progress {
    /// Where to go on, if there is a reason to.
    next_offset: Option<i64>,
    /// `None` if the offset has been deleted.
    status: Option<PartitionStatus>,
    size_bytes: u64,
    gone_tombstone_count: usize,
}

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
        let wait_max = match rng.u8(..64) {
            0 => LONG_WAIT,
            1..32 => Duration::from_millis(any_magnitude(&mut rng, 1, 7)),
            _ => Duration::ZERO,
        };
        fetch(world, broker, &reads, any_magnitude(&mut rng, 4, 20) as usize, wait_max).await;
    }
}

/// Reads every partition from its start, and makes sure that deleted topics are out of reach.
/// `is_alone` says that nothing is being written.
pub async fn audit(world: &World, broker: &Broker, is_alone: bool) {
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
        let bytes_max = 1 << rng.u32(12..=20);
        // Older values come before their tombstone, so it takes another pass to see that they went.
        while scan(world, broker, &target, bytes_max, is_alone).await.is_some_and(|gone| gone > 0) {
        }
    }
}

/// Reads a whole partition. Returns how many tombstones it newly found gone, or `None` on an error.
async fn scan(
    world: &World,
    broker: &Broker,
    target: &Target,
    bytes_max: usize,
    is_alone: bool,
) -> Option<usize> {
    let mut reads = [(target.clone(), world.known_extent(target.key()).0)];
    let before = world.accept(broker.partition_statuses(vec![target.reference()]).await, None)?;
    let (mut statuses, mut read_bytes, mut gone_tombstone_count) = (vec![Some(before[0])], 0, 0);
    loop {
        let progress = fetch(world, broker, &reads, bytes_max, Duration::ZERO).await.pop()?;
        statuses.push(progress.status);
        read_bytes += progress.size_bytes;
        gone_tombstone_count += progress.gone_tombstone_count;
        let Some(offset) = progress.next_offset else { break };
        reads[0].1 = offset;
    }
    statuses.dedup();
    if is_alone && let [Some(status)] = statuses[..] {
        let is_exact = status.start_offset == 0 || status.start_offset == status.end_offset;
        let allowed = read_bytes..=read_bytes + if is_exact { 0 } else { ENTRY_BYTES_MAX };
        let key = target.key();
        assert!(allowed.contains(&status.size_bytes), "{key:?} has {read_bytes} bytes: {status:?}");
        world.count(Event::SizeChecked);
    }
    Some(gone_tombstone_count)
}

fn request(reads: &[(Target, i64)], bytes_max: usize, wait_max: Duration) -> Fetch {
    let targets = reads.iter().enumerate().map(|(tag, (target, offset))| FetchTarget {
        tag,
        partition: target.reference(),
        offset: *offset,
        bytes_max: bytes_max / (tag + 1),
    });
    Fetch { targets: targets.collect(), bytes_min: 1, bytes_max, wait_max }
}

/// Fetches and checks the answer. Partitions that fail with an excuse are left out.
async fn fetch(
    world: &World,
    broker: &Broker,
    reads: &[(Target, i64)],
    bytes_max: usize,
    wait_max: Duration,
) -> Vec<Progress> {
    let known: Vec<_> = reads.iter().map(|(target, _)| world.known_extent(target.key())).collect();
    let started_at = runtime::now();
    let budget = &broker.memory(runtime::random() as usize % broker.settings().shard_count).replies;
    let fetched = broker.fetch(request(reads, bytes_max, wait_max), budget).await;
    let Some(fetched) = world.accept(fetched, None) else { return Vec::new() };
    assert!(fetched.partitions.iter().map(|(tag, _)| *tag).eq(0..reads.len()));

    let mut all = Vec::new();
    for (tag, outcome) in fetched.partitions {
        let ((target, offset), (start, end)) = (&reads[tag], known[tag]);
        let key = target.key();
        let show_extent = |extent: Range<i64>| {
            let is_forward = extent.start >= start && extent.end >= end;
            assert!(is_forward, "{key:?} holds {extent:?}, but reached {start}..{end}");
            world.show_start_offset(broker, key, extent.start);
        };
        match outcome {
            Ok(found) => {
                assert!(*offset >= start, "{key:?} serves {offset}, but started at {start}");
                show_extent(found.status.start_offset..found.status.end_offset);
                all.push(check_batches(world, target, *offset, found, started_at));
            }
            Err(BrokerError::OffsetOutOfRange { range, .. }) => {
                show_extent(range.clone());
                assert!(*offset < range.start, "{key:?} refuses {offset}, but holds {range:?}");
                let next_offset = Some(range.start);
                all.push(Progress {
                    next_offset,
                    status: None,
                    size_bytes: 0,
                    gone_tombstone_count: 0,
                });
            }
            Err(error) => world.excuse(&error, Some(target)),
        }
    }

    let at_tail = reads.iter().map(|(_, offset)| *offset).eq(known.iter().map(|(_, end)| *end));
    let is_undisturbed = |(progress, (_, offset)): (&Progress, &(Target, i64))| {
        progress.next_offset.is_none() && progress.status.is_some_and(|s| s.start_offset <= *offset)
    };
    if !all.is_empty() && all.len() == reads.len() && all.iter().zip(reads).all(is_undisturbed) {
        assert!(at_tail, "a fetch returned nothing, though there are records");
        assert!(runtime::now() >= started_at + wait_max, "an empty fetch did not wait");
    } else if at_tail && !wait_max.is_zero() && all.iter().any(|found| found.size_bytes > 0) {
        world.count(Event::FetchWoken);
    }
    all
}

/// The records must run on from `offset`, with no gaps but those that compaction may leave.
fn check_batches(
    world: &World,
    target: &Target,
    offset: i64,
    found: FetchedPartition,
    started_at: Duration,
) -> Progress {
    let (key, status) = (target.key(), found.status);
    let (mut records, topics) = (world.records.borrow_mut(), world.topics.borrow());
    let (mut next_offset, mut size_bytes, mut present) = (None, 0, Vec::new());
    for mut bytes in found.batches {
        while let Some(batch) = Batch::split(&mut bytes).expect("a buffer holds whole batches") {
            let offsets = batch.header().base_offset()..batch.header().end_offset();
            let follows = next_offset.map_or(offsets.end > offset, |next| next <= offsets.start);
            assert!(follows, "{key:?} gave {offsets:?} for {}", next_offset.unwrap_or(offset));
            assert!(offsets.end <= status.end_offset, "{key:?} gave records past its end");
            let delay = runtime::now() - records.show(key, &batch).max(started_at);
            assert!(delay < DELAY_MAX, "a fetch sat on {offsets:?} of {key:?} for {delay:?}");
            let body = batch.body().unwrap();
            for record in body.records().map(Result::unwrap).filter(|r| r.offset >= offset) {
                records.check_not_deleted(key, key_of(&record), record.offset, started_at);
                present.push(record.offset);
            }
            world.count(Event::BatchRead);
            size_bytes += batch.bytes().len() as u64;
            next_offset = Some(offsets.end);
        }
    }
    tracing::debug!("read {key:?} from {offset} to {next_offset:?} of {status:?}");
    records.show_end_offset(key, status.end_offset);

    let (mut expected, mut gone_tombstone_count) = (offset.max(status.start_offset), 0);
    for shown in present.into_iter().chain(next_offset) {
        if shown > expected {
            gone_tombstone_count += records.show_gap(key, expected..shown, topics.periods(key.0));
            world.count(Event::CompactedAway);
        }
        expected = expected.max(shown + 1);
    }
    (0..gone_tombstone_count).for_each(|_| world.count(Event::TombstoneGone));
    Progress { next_offset, status: Some(status), size_bytes, gone_tombstone_count }
}
