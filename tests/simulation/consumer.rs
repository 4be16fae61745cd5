//! A client that commits offsets for consumer groups, and reads them back.

use streamflow::broker::{Broker, Committer};

use crate::world::{Event, Target, World, new_rng, pause};

const GROUPS: [&str; 2] = ["g", "h"];

pub async fn commit(world: &World, broker: &Broker, rounds: u32) {
    let mut rng = new_rng();
    for _ in 0..rounds {
        let (group, count) = (GROUPS[rng.usize(..GROUPS.len())], rng.usize(1..=3));
        let targets = rng.choose_multiple(world.targets(broker), count);
        pause(&mut rng).await;
        let intend = |target: &Target| {
            (target.reference(), world.commits.borrow_mut().intend(group, target.key()))
        };
        let offsets = targets.iter().map(intend).collect();
        let outcomes = broker.commit_offsets(group, Committer::Outsider, offsets).await;
        tracing::debug!("commit of group {group}: {outcomes:?}");
        let outcomes = world.accept(outcomes, None).unwrap_or_default();
        for (target, outcome) in targets.iter().zip(outcomes) {
            if let Some(offset) = world.accept(outcome, Some(target)) {
                world.commits.borrow_mut().show(group, target.key(), Some(offset));
                world.count(Event::OffsetCommitted);
            }
        }
    }
}

/// Must not run beside [`commit`].
pub async fn audit_commits(world: &World, broker: &Broker) {
    for group in GROUPS {
        let targets = world.targets(broker);
        let partitions = targets.iter().map(Target::reference).collect();
        let offsets = world.accept(broker.committed_offsets(group, partitions).await, None);
        for (target, offset) in targets.iter().zip(offsets.unwrap_or_default()) {
            if !world.topics.borrow().may_be_deleted(&target.topic) {
                world.commits.borrow_mut().show(group, target.key(), offset);
            }
        }
    }
}
