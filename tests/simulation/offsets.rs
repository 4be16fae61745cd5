//! Clients that delete records up to an offset, and look offsets up by time.

use fastrand::Rng;
use streamflow::broker::{Broker, OffsetQuery};
use streamflow::runtime;

use crate::world::{Event, Target, World, any_magnitude, new_rng, pause};

pub async fn trim(world: &World, broker: &Broker, rounds: u32) {
    let mut rng = new_rng();
    for _ in 0..rounds {
        let Some(target) = some_target(world, broker, &mut rng).await else { continue };
        let key = target.key();
        let (start, end) = world.known_extent(key);
        let before = (rng.u8(..4) != 0).then(|| rng.i64(0..=end));
        world.records.borrow_mut().begin_trim(key, before);
        let outcome = broker.delete_records(vec![(target.reference(), before)]).await;
        let outcome = outcome.and_then(|mut outcomes| outcomes.remove(0));
        tracing::debug!("trim of {key:?} before {before:?}: {outcome:?}");
        world.records.borrow_mut().end_trim(key, before);
        if let Some(offset) = world.accept(outcome, Some(&target)) {
            let offset_min = before.unwrap_or(end).max(start);
            assert!(offset >= offset_min, "{key:?} starts at {offset}, not {offset_min}");
            world.show_start_offset(broker, key, offset);
            world.count(Event::Trimmed);
        }
    }
}

pub async fn look_up(world: &World, broker: &Broker, rounds: u32) {
    let mut rng = new_rng();
    for _ in 0..rounds {
        let Some(target) = some_target(world, broker, &mut rng).await else { continue };
        let key = target.key();
        let (start, end) = world.known_extent(key);
        let time_ms = runtime::unix_time_ms() - any_magnitude(&mut rng, 4, 14) as i64;
        let queries = [OffsetQuery::Time(time_ms), OffsetQuery::Start];
        let found = broker.find_offsets(queries.map(|query| (target.reference(), query)).into());
        let found = found.await.and_then(|found| {
            found
                .into_iter()
                .map(|found| found.map(|found| found.offset))
                .collect::<Result<Vec<_>, _>>()
        });
        tracing::debug!("lookup of {time_ms} in {key:?}: {found:?}");
        let Some(found) = world.accept(found, Some(&target)) else { continue };
        if world.topics.borrow().may_be_deleted(&target.topic) {
            continue;
        }
        assert!(found.iter().all(|&offset| offset >= start), "{key:?} is back before {start}");
        world.show_start_offset(broker, key, found[1]);
        let topics = world.topics.borrow();
        world.records.borrow().check_lookup(key, time_ms, found[0], end, topics.periods(key.0));
        if found[0] < end {
            world.count(Event::FoundByTime);
        }
    }
}

async fn some_target(world: &World, broker: &Broker, rng: &mut Rng) -> Option<Target> {
    let targets = world.targets(broker);
    pause(rng).await;
    rng.choice(targets)
}
