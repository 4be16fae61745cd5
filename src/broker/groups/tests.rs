use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;

use super::membership::{Member, Membership, Subscription};
use super::{GroupError, GroupState};
use crate::storage::PartitionKey;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A group, a clock, and topics named "a", "b" and so on.
#[derive(Default)]
struct Story {
    group: Membership,
    now: Duration,
    partition_counts: Vec<u32>,
}

fn lookup(counts: &[u32]) -> impl Fn(&str) -> Option<(u32, u32)> {
    |name| {
        let id = name.as_bytes()[0] - b'a';
        counts.get(usize::from(id)).map(|&count| (id.into(), count))
    }
}

impl Story {
    fn new(partition_counts: &[u32]) -> Self {
        Self { partition_counts: partition_counts.to_vec(), ..Self::default() }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.group.refresh(lookup(&self.partition_counts), true, self.now);
    }

    fn try_join(
        &mut self,
        id: &str,
        topics: &str,
        by_number: bool,
    ) -> Result<Vec<PartitionKey>, GroupError> {
        let topics = topics.chars().map(|name| name.to_string().into()).collect();
        let subscription = Subscription { topics, session_timeout: TIMEOUT, by_number };
        let member =
            self.group.join(&id.into(), subscription, lookup(&self.partition_counts), self.now)?;
        Ok(member.held.clone())
    }

    fn join(&mut self, id: &str) -> Vec<u32> {
        self.try_join(id, "a", false).unwrap().iter().map(|key| key.partition).collect()
    }

    fn heartbeat(&mut self, id: &str) -> Result<(), GroupError> {
        self.group.heartbeat(id, self.now)
    }

    /// Every member does as its heartbeats say, until they say nothing.
    fn settle(&mut self) {
        for _ in 0..2 {
            for id in self.held().into_keys() {
                if self.heartbeat(&id).is_err() {
                    let subscription = self.group.members()[&*id].subscription.clone();
                    self.group
                        .join(&id.into(), subscription, lookup(&self.partition_counts), self.now)
                        .unwrap();
                }
            }
        }
        assert_ne!(self.group.state(), GroupState::Rebalancing);
    }

    fn held(&self) -> BTreeMap<String, BTreeSet<PartitionKey>> {
        let held = |member: &Member| member.held.iter().copied().collect();
        self.group.members().iter().map(|(id, member)| (id.to_string(), held(member))).collect()
    }

    fn restart(&mut self) {
        let stored = self.group.members().iter().map(|(id, member)| {
            (
                id.clone(),
                Member::new(
                    member.subscription.clone(),
                    member.generation,
                    member.held.clone(),
                    self.now,
                ),
            )
        });
        self.group = Membership::restore(
            self.group.generation,
            stored.collect(),
            lookup(&self.partition_counts),
            self.now,
        );
    }
}

#[test]
fn a_partition_moves_only_after_its_reader_has_rejoined() {
    let mut story = Story::new(&[4]);
    assert_eq!(story.join("old"), [0, 1, 2, 3]);
    assert!(story.join("new").is_empty());
    assert_eq!(story.heartbeat("new"), Ok(()));
    assert_eq!(story.heartbeat("old"), Err(GroupError::Rejoin));
    assert_eq!(story.join("old"), [0, 1]);
    assert_eq!(story.heartbeat("new"), Err(GroupError::Rejoin));
    assert_eq!(story.join("new"), [2, 3]);
    assert_eq!(story.group.state(), GroupState::Stable);
}

#[test]
fn a_silent_member_expires() {
    let mut story = Story::new(&[2]);
    story.join("silent");
    story.join("alive");
    story.pass(TIMEOUT / 2);
    assert_eq!(story.heartbeat("alive"), Ok(()));
    story.pass(TIMEOUT / 2);
    assert_eq!(story.heartbeat("silent"), Err(GroupError::UnknownMember));
    assert_eq!(story.heartbeat("alive"), Err(GroupError::Rejoin));
    assert_eq!(story.join("alive"), [0, 1]);
}

#[test]
fn heartbeats_alone_do_not_keep_partitions_that_are_wanted() {
    let mut story = Story::new(&[2]);
    story.join("stuck");
    story.join("waiting");
    for _ in 0..60 {
        assert_eq!(story.heartbeat("stuck"), Err(GroupError::Rejoin));
        assert_eq!(story.heartbeat("waiting"), Ok(()));
        story.pass(TIMEOUT / 2);
    }
    assert_eq!(story.join("waiting"), [0, 1]);
}

#[test]
fn a_restart_goes_unnoticed() {
    let mut story = Story::new(&[5]);
    story.join("x");
    story.join("y");
    story.settle();
    story.restart();
    assert_eq!((story.heartbeat("x"), story.heartbeat("y")), (Ok(()), Ok(())));
}

#[test]
fn a_newcomer_gets_some_of_every_topic() {
    let mut story = Story::new(&[4, 4]);
    story.try_join("x", "ab", false).unwrap();
    story.try_join("y", "ab", false).unwrap();
    story.settle();
    assert_eq!(story.held()["y"].iter().map(|key| key.topic).collect::<Vec<_>>(), [0, 0, 1, 1]);
}

#[test]
fn numbers_need_equal_subscriptions_and_cover_all_topics() {
    let mut story = Story::new(&[3, 2]);
    story.try_join("named", "ab", false).unwrap();
    assert_eq!(story.try_join("numbered", "a", true), Err(GroupError::MixedSubscriptions));
    story.try_join("numbered", "ab", true).unwrap();
    assert_eq!(story.try_join("third", "b", false), Err(GroupError::MixedSubscriptions));
    story.settle();
    let numbers =
        |id: &str| story.held()[id].iter().map(|key| key.partition).collect::<BTreeSet<_>>();
    assert!(numbers("named").is_disjoint(&numbers("numbered")) && !numbers("numbered").is_empty());
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn no_partition_is_held_twice_and_all_end_up_held(
        steps in prop::collection::vec((0..7, "[v-z]", "[abc]{1,3}"), 1..40),
    ) {
        let mut story = Story::new(&[5, 3]);
        for (kind, id, topics) in steps {
            match kind {
                0..3 => drop(story.try_join(&id, &topics, kind == 0)),
                3 => drop(story.group.leave(&id, lookup(&story.partition_counts), story.now)),
                4 => story.partition_counts = [story.partition_counts[0] + 1, 3, 7].into(),
                5 => story.restart(),
                _ => story.pass(TIMEOUT / 3),
            }
            story.pass(Duration::ZERO);
            let held: Vec<_> = story.held().into_values().flatten().collect();
            prop_assert_eq!(held.iter().collect::<BTreeSet<_>>().len(), held.len());
        }
        story.settle();
        let members = story.group.members().values();
        let topics: BTreeSet<_> = members.flat_map(|member| &member.subscription.topics).collect();
        let counts = topics.into_iter().filter_map(|name| lookup(&story.partition_counts)(name));
        let wanted: u32 = counts.map(|(_, count)| count).sum();
        prop_assert_eq!(story.held().values().map(BTreeSet::len).sum::<usize>(), wanted as usize);
    }

    #[test]
    fn assignment_is_even_and_sticky(
        counts in prop::collection::vec(1..30u32, 3), member_count in 1..9usize, leaver in 0..9usize,
    ) {
        let mut story = Story::new(&counts);
        for index in 0..member_count {
            let before = story.held();
            story.try_join(&index.to_string(), "abc", false).unwrap();
            story.settle();
            let after = story.held();
            prop_assert!(before.iter().all(|(id, held)| after[id].is_subset(held)));
            let loads = || after.values().map(BTreeSet::len);
            prop_assert!(loads().max().unwrap() - loads().min().unwrap() <= 1);
        }
        let before = story.held();
        story.group.leave(&(leaver % member_count).to_string(), lookup(&counts), story.now).unwrap();
        story.settle();
        prop_assert!(story.held().iter().all(|(id, held)| held.is_superset(&before[id])));
    }
}
