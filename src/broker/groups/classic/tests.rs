use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::GroupError::*;
use super::GroupState::{Assigning, Empty, Rebalancing, Stable};
use super::join::{GATHERING_MAX, GATHERING_QUIET};
use super::*;

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);
const AMPLE: Room = Room { free_bytes: 1 << 30, kept_bytes: 0 };

struct Answer<T>(oneshot::Receiver<Result<T, GroupError>>);

impl<T> Answer<T> {
    fn poll(&mut self) -> Option<Result<T, GroupError>> {
        match self.0.try_recv() {
            Err(TryRecvError::Closed) => panic!("a request was dropped unanswered"),
            answer => answer.ok(),
        }
    }

    #[track_caller]
    fn ok(mut self) -> T {
        self.poll().expect("it is still waiting").unwrap()
    }

    #[track_caller]
    fn error(mut self) -> GroupError {
        self.poll().expect("it is still waiting").err().unwrap()
    }
}

/// A group and a clock. A member's id is the name that the story gives it, and its assignment is
/// that id too. `s/1` is a process of the static member `s`.
struct Story {
    group: Classic,
    now: Duration,
    room: Room,
}

fn who(id: &str) -> Identity {
    Identity { member: id.into(), instance: id.split_once('/').map(|(name, _)| name.into()) }
}

fn request(id: &str, protocols: &[&str]) -> ClassicJoin {
    let profile = Profile {
        instance: who(id).instance,
        session_timeout: SESSION,
        rebalance_timeout: REBALANCE,
        protocols: protocols.iter().map(|&name| (name.into(), Bytes::new())).collect(),
        ..Profile::default()
    };
    ClassicJoin {
        member: id.into(),
        protocol_type: "consumer".into(),
        profile,
        can_confirm_id: false,
        can_skip_assignment: false,
    }
}

fn newcomer(id: &str, protocols: &[&str]) -> ClassicJoin {
    ClassicJoin { member: "".into(), ..request(id, protocols) }
}

impl Story {
    fn new() -> Self {
        Self { group: Classic::default(), now: Duration::ZERO, room: AMPLE }
    }

    /// In generation 1, led by the member whose id comes first.
    fn joined(ids: &[&str]) -> Self {
        let mut story = Self::new();
        ids.iter().for_each(|id| drop(story.arrive(id)));
        story.pass(GATHERING_QUIET);
        story
    }

    fn stable(ids: &[&str]) -> Self {
        let mut story = Self::joined(ids);
        ids.iter().for_each(|id| drop(story.sync(id)));
        assert_eq!(story.group.state(), Stable);
        story
    }

    /// Like the coordinator, it looks at the group whenever the alarm says so.
    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(alarm) = self.group.alarm().filter(|&alarm| alarm <= end) {
            assert!(alarm > self.now, "the alarm would ring for ever");
            self.now = alarm;
            self.group.advance(alarm);
        }
        self.now = end;
        self.group.advance(end);
    }

    fn pass_with_heartbeats(&mut self, time: Duration, id: &str) {
        for _ in 0..time.as_secs() {
            drop(self.heartbeat(id));
            self.pass(Duration::from_secs(1));
        }
    }

    fn join(&mut self, fresh_id: &str, request: ClassicJoin) -> Answer<ClassicJoined> {
        let (reply, answer) = oneshot::channel();
        self.group.join(request, fresh_id.into(), reply, self.room, self.now);
        Answer(answer)
    }

    fn arrive(&mut self, id: &str) -> Answer<ClassicJoined> {
        self.join(id, newcomer(id, &["range"]))
    }

    fn rejoin(&mut self, id: &str) -> Answer<ClassicJoined> {
        self.join("unused", request(id, &["range"]))
    }

    fn sync(&mut self, id: &str) -> Answer<ClassicSynced> {
        let Summary { generation, leader, .. } = self.group.summary().clone();
        let ids = self.group.members().keys().take_while(|_| *id == *leader);
        let assignments = ids.map(|id| (id.clone(), id.to_string().into())).collect();
        let request = ClassicSync { identity: who(id), generation, assignments, ..<_>::default() };
        let (reply, answer) = oneshot::channel();
        self.group.sync(request, reply, self.room, self.now);
        Answer(answer)
    }

    fn heartbeat(&mut self, id: &str) -> Result<(), GroupError> {
        self.group.heartbeat(&who(id), self.group.summary().generation, self.now)
    }

    fn leave(&mut self, identity: Identity) -> Result<(), GroupError> {
        self.group.leave(&[identity], self.now).remove(0)
    }

    fn ids(&self) -> Vec<&str> {
        self.group.members().keys().map(|id| &**id).collect()
    }
}

#[test]
fn members_that_start_together_share_a_generation() {
    let mut story = Story::new();
    let mut a = story.arrive("a");
    story.pass(GATHERING_QUIET * 2 / 3);
    let b = story.arrive("b");
    story.pass(GATHERING_QUIET * 2 / 3);
    assert!(a.poll().is_none());
    story.pass(GATHERING_QUIET / 3);
    let (a, b) = (a.ok(), b.ok());
    assert_eq!((a.generation, &*a.leader, a.members.len()), (1, "a", 2));
    assert_eq!((b.generation, &*b.leader, b.members.len()), (1, "a", 0));

    let mut b = story.sync("b");
    assert!(b.poll().is_none());
    assert_eq!(story.sync("a").ok().assignment, "a");
    assert_eq!(b.ok().assignment, "b");
}

#[test]
fn a_stream_of_newcomers_cannot_put_off_the_first_generation() {
    let mut story = Story::new();
    let first = story.arrive("first");
    for index in 0..30 {
        story.arrive(&index.to_string());
        story.pass(GATHERING_MAX / 30);
    }
    assert_eq!(first.ok().generation, 1);
}

#[test]
fn a_pending_id_is_waited_for_until_it_comes_back_or_expires() {
    let mut story = Story::stable(&["a"]);
    for id in ["b", "c"] {
        let request = ClassicJoin { can_confirm_id: true, ..newcomer(id, &["range"]) };
        assert_eq!(story.join(id, request).error(), ConfirmId(id.into()));
    }
    assert_eq!(story.heartbeat("a"), Ok(()));
    let (mut b, _) = (story.rejoin("b"), story.rejoin("a"));
    assert!(b.poll().is_none());
    story.pass(SESSION);
    assert_eq!(b.ok().generation, 2);
    assert_eq!(story.rejoin("c").error(), UnknownMember);
}

#[test]
fn the_common_protocol_that_most_prefer_wins() {
    let mut story = Story::new();
    let a = story.join("a", newcomer("a", &["own", "z", "z", "y"]));
    story.join("b", newcomer("b", &["y", "z"]));
    story.join("c", newcomer("c", &["other", "y", "z"]));
    for stranger in [
        newcomer("d", &["own"]),
        newcomer("d", &[]),
        ClassicJoin { protocol_type: "connect".into(), ..newcomer("d", &["y"]) },
    ] {
        assert_eq!(story.join("d", stranger).error(), NoCommonProtocol);
    }
    story.pass(GATHERING_QUIET);
    assert_eq!(&*a.ok().protocol, "y");
}

#[test]
fn only_the_leader_or_a_changed_member_causes_a_rebalance_by_rejoining() {
    let mut story = Story::stable(&["a", "b"]);
    assert_eq!(story.rejoin("b").ok().generation, 1);
    assert_eq!(story.sync("b").ok().assignment, "b");
    assert!(story.rejoin("a").poll().is_none());
    assert_eq!(story.heartbeat("b"), Err(Rejoin));

    // A cooperative member says that it has given up partitions.
    let (mut story, mut changed) = (Story::stable(&["a", "b"]), request("b", &["range"]));
    changed.profile.protocols[0].1 = "owns less".into();
    story.join("unused", changed);
    assert_eq!(story.rejoin("a").ok().members[1].1, "owns less");
}

#[test]
fn a_waiting_member_outlasts_its_session_and_one_that_never_rejoins_is_dropped() {
    let mut story = Story::stable(&["a", "b"]);
    let (b, _) = (story.rejoin("b").ok(), story.arrive("c"));
    let answer = story.rejoin(&b.member);
    story.pass_with_heartbeats(REBALANCE, "a");
    assert_eq!(&*answer.ok().leader, "b");
    assert_eq!(story.ids(), ["b", "c"]);
}

#[test]
fn members_are_kept_through_overlapping_rebalances() {
    let mut story = Story::joined(&["a", "b"]);
    let (b, c) = (story.sync("b"), story.arrive("c"));
    assert_eq!(b.error(), Rejoin);
    assert_eq!(story.sync("a").error(), Rejoin);
    let (given_up, _, _) = (story.rejoin("b"), story.rejoin("b"), story.rejoin("a"));
    assert_eq!(given_up.error(), Rejoin);
    assert_eq!((c.ok().generation, story.ids()), (2, vec!["a", "b", "c"]));
}

#[test]
fn a_member_that_never_syncs_is_dropped_despite_its_heartbeats() {
    let mut story = Story::joined(&["a", "b"]);
    let b = story.sync("b");
    story.pass_with_heartbeats(REBALANCE, "a");
    assert_eq!((b.error(), story.ids()), (Rejoin, vec!["b"]));
}

#[test]
fn commits_are_allowed_before_rejoining_but_not_before_the_assignment() {
    let mut story = Story::stable(&["a"]);
    story.arrive("b");
    assert_eq!(story.group.allow_commit(&who("a"), 1, story.now), Ok(()));
    story.rejoin("a");
    assert_eq!(story.group.allow_commit(&who("a"), 1, story.now), Err(WrongGeneration));
    assert_eq!(story.group.allow_commit(&who("a"), 2, story.now), Err(Rejoin));
    assert_eq!(story.group.allow_commit(&who("x"), 2, story.now), Err(UnknownMember));
}

#[test]
fn a_static_member_is_replaced_without_a_rebalance() {
    let mut story = Story::stable(&["s/1", "t/1"]);
    assert_eq!(story.arrive("t/2").ok().generation, 1);
    assert_eq!(story.sync("t/2").ok().assignment, "t/1");
    assert_eq!(story.heartbeat("t/1"), Err(Fenced));
    assert_eq!(story.rejoin("t/1").error(), Fenced);

    let old_client = story.arrive("s/2").ok();
    assert_eq!((&*old_client.leader, old_client.members.len()), ("s/1", 0));
    let request = ClassicJoin { can_skip_assignment: true, ..newcomer("s/3", &["range"]) };
    let joined = story.join("s/3", request).ok();
    assert_eq!((&*joined.leader, joined.members.len(), joined.skip_assignment), ("s/3", 2, true));
    assert_eq!(story.group.state(), Stable);

    assert_eq!(story.leave(who("t/1")), Err(Fenced));
    assert_eq!(story.leave(Identity { member: "".into(), ..who("t/2") }), Ok(()));
    assert_eq!((story.group.state(), story.ids()), (Rebalancing, vec!["s/3"]));
}

#[test]
fn a_successor_causes_a_rebalance_while_assigning_or_with_another_protocol() {
    let mut story = Story::joined(&["s/1", "t/1"]);
    let (old, _) = (story.sync("t/1"), story.arrive("t/2"));
    assert_eq!((old.error(), story.group.state()), (Fenced, Rebalancing));

    let joined = Story::stable(&["s/1"]).join("s/2", newcomer("s/2", &["sticky"])).ok();
    assert_eq!((joined.generation, &*joined.protocol), (2, "sticky"));
}

#[test]
fn a_static_member_that_misses_a_rebalance_keeps_its_place_but_does_not_lead() {
    let mut story = Story::stable(&["s/1"]);
    let x = story.arrive("x");
    story.pass_with_heartbeats(REBALANCE, "s/1");
    let x = x.ok();
    assert_eq!((&*x.leader, x.members.len()), ("x", 2));
}

#[test]
fn without_room_members_go_on_and_newcomers_are_refused() {
    let mut story = Story::stable(&["a"]);
    story.room = Room { free_bytes: 100, kept_bytes: 100 };
    assert_eq!(story.arrive("b").error(), Full);
    let mut grown = request("a", &["range"]);
    grown.profile.protocols[0].1 = vec![0; 101].into();
    assert_eq!(story.join("unused", grown).error(), Full);
    assert_eq!(story.rejoin("a").ok().generation, 2);
    assert_eq!(story.sync("a").ok().assignment, "a");
}

/// Quadratic work would take minutes.
#[test]
fn the_largest_group_rebalances_and_takes_no_more() {
    let ids: Vec<_> = (0..10_000).map(|index| format!("{index:05}")).collect();
    let mut story = Story::stable(&Vec::from_iter(ids.iter().map(|id| &**id)));
    assert_eq!(story.arrive("extra").error(), TooManyMembers);
    let answers: Vec<_> = ids.iter().map(|id| story.rejoin(id)).collect();
    assert!(answers.into_iter().all(|answer| answer.ok().generation == 2));
    assert!(ids.iter().all(|id| story.heartbeat(id).is_ok()));
}

/// A story of random requests, with what a coordinator would have stored and clients were told.
struct Chaos {
    story: Story,
    stored: BTreeMap<Seat, (Arc<str>, Profile, Bytes)>,
    joins: Vec<Answer<ClassicJoined>>,
    syncs: Vec<Answer<ClassicSynced>>,
    protocols: BTreeMap<i32, Arc<str>>,
}

impl Chaos {
    fn step(&mut self, serial: usize, kind: u8, pick: usize) {
        let story = &mut self.story;
        let known = story.ids().get(pick % 4).map_or("nobody".into(), ToString::to_string);
        let protocols = [&["range"][..], &["sticky", "range"], &["sticky"]][pick % 3];
        let fresh = if pick < 6 { format!("s{}/{serial}", pick % 2) } else { serial.to_string() };
        match kind {
            0 | 1 => {
                let request =
                    ClassicJoin { can_confirm_id: kind == 1, ..newcomer(&fresh, protocols) };
                self.joins.push(story.join(&fresh, request));
            }
            2 => self.joins.push(story.rejoin(&serial.saturating_sub(1).to_string())),
            3..=5 => self.joins.push(story.join("unused", request(&known, protocols))),
            6..=8 => self.syncs.push(story.sync(&known)),
            9 => drop(story.heartbeat(&known)),
            10 => drop(story.leave(who(&known))),
            11 | 12 => story.pass([GATHERING_QUIET, SESSION / 2, REBALANCE / 2][pick % 3]),
            _ => self.restart(),
        }
    }

    fn restart(&mut self) {
        let Story { group, now, .. } = &mut self.story;
        let members =
            self.stored.values().cloned().map(|(id, it, share)| Member::new(id, it, share));
        let restored = Classic::restore(group.summary().clone(), members, *now);
        assert_eq!(restored.state() == Stable, group.state() == Stable);
        (*group, self.joins, self.syncs) = (restored, Vec::new(), Vec::new());
    }

    fn check(&mut self) {
        let group = &mut self.story.group;
        let copy = |it: &Member| (it.id.clone(), it.profile.clone(), it.assignment.clone());
        for (seat, member) in group.take_changed() {
            self.stored.remove(&seat);
            self.stored.extend(member.map(|member| (seat, copy(member))));
        }
        let members = group.members().values();
        assert_eq!(self.stored, members.clone().map(|it| (it.seat(), copy(it))).collect());
        assert_eq!(self.stored.len(), members.len(), "an instance has two members");

        self.syncs.retain_mut(|answer| match answer.poll() {
            Some(Ok(synced)) => {
                assert!(group.state() == Stable && !synced.assignment.is_empty());
                false
            }
            answer => answer.is_none(),
        });
        self.joins.retain_mut(|answer| match answer.poll() {
            Some(Ok(ClassicJoined { generation, protocol, .. })) => {
                assert_eq!(*self.protocols.entry(generation).or_insert(protocol.clone()), protocol);
                false
            }
            answer => answer.is_none(),
        });
        assert_eq!(group.roster.waiting_count(), self.joins.len() + self.syncs.len());
        assert_eq!(group.alarm().is_some(), group.roster.waiting_count() > 0);
        assert!(self.joins.is_empty() || group.state() == Rebalancing);
        assert!(self.syncs.is_empty() || group.state() == Assigning);
        assert_eq!(group.state() == Empty, group.members().is_empty());
        if matches!(group.state(), Assigning | Stable) {
            let Summary { leader, protocol, .. } = group.summary();
            assert!(group.members().contains_key(leader));
            assert!(members.clone().all(|member| member.profile.payload(protocol).is_some()));
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(500))]

    #[test]
    fn every_request_is_answered_and_every_change_is_stored(
        steps in prop::collection::vec((0..14u8, 0..12usize), 0..120),
    ) {
        let mut chaos = Chaos {
            story: Story::new(),
            stored: BTreeMap::new(),
            joins: Vec::new(),
            syncs: Vec::new(),
            protocols: BTreeMap::new(),
        };
        for (serial, (kind, pick)) in steps.into_iter().enumerate() {
            chaos.step(serial, kind, pick);
            chaos.check();
        }
        chaos.story.pass(REBALANCE * 3);
        chaos.story.pass(SESSION);
        chaos.check();
        prop_assert!(!chaos.story.group.is_in_use());
        prop_assert_eq!(chaos.story.group.roster.size_bytes(), 0);
    }
}
