//! The pipeline against a model of the broker, over connections that fail.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use futures_util::FutureExt;
use proptest::prelude::*;

use super::pipeline::{Pipeline, Rejection};
use super::{Delivery, NewRecord, ProducerConfig, Receipt};
use crate::client::Error;
use crate::client::link::TopicShape;
use crate::record::{Batch, ProducerStamp, partition_for_key};
use crate::testing::seeded;
use crate::wire::{ErrorCode, Status, v2};

const SHAPE: TopicShape = TopicShape { partition_count: 2, batch_bytes_max: 1000 };
const CONFIG: ProducerConfig = ProducerConfig {
    buffer_bytes_max: 2000,
    batch_bytes_max: 110,
    delivery_timeout: Duration::from_secs(60),
    metadata_refresh: Duration::MAX,
};

/// One partition of the broker, which remembers one producer's last five batches.
#[derive(Default)]
struct Log {
    values: Vec<u32>,
    recent: VecDeque<(ProducerStamp, i64)>,
    next: Option<ProducerStamp>,
}

impl Log {
    fn append(&mut self, batch: &Batch) -> Result<i64, ErrorCode> {
        let stamp = batch.header().producer().unwrap();
        if let Some(&(_, offset)) = self.recent.iter().find(|(seen, _)| *seen == stamp) {
            return Ok(offset);
        }
        match self.next {
            Some(next) if stamp == next => {}
            next if stamp.sequence == 0 && next.is_none_or(|next| stamp.epoch > next.epoch) => {
                self.recent.clear();
            }
            _ => return Err(ErrorCode::OUT_OF_SEQUENCE),
        }
        let offset = self.values.len() as i64;
        for record in batch.body().unwrap().records() {
            self.values
                .push(u32::from_be_bytes(record.unwrap().value.unwrap().try_into().unwrap()));
        }
        self.next = Some(stamp.advanced(batch.header().record_count()));
        self.recent.push_front((stamp, offset));
        self.recent.truncate(5);
        Ok(offset)
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Unavailable,
    /// The batch is appended, and the answer says that its outcome is unknown.
    Unsure,
    Full,
}

#[derive(Clone, Debug)]
enum Step {
    Push(u32),
    Send,
    Serve(Option<Fault>),
    Reply,
    Disconnect,
    /// The broker gets to a request of a connection that the producer has given up.
    ServeLate,
    Tick(u64),
}

struct World {
    pipeline: Pipeline,
    now: Duration,
    logs: [Log; 2],
    requests: VecDeque<v2::Produce>,
    late_requests: VecDeque<v2::Produce>,
    replies: VecDeque<v2::Offsets>,
    /// A record's value is its place here.
    deliveries: Vec<Delivery>,
}

impl World {
    fn new() -> Self {
        Self {
            pipeline: Pipeline::new(CONFIG, 7),
            now: Duration::ZERO,
            logs: Default::default(),
            requests: VecDeque::new(),
            late_requests: VecDeque::new(),
            replies: VecDeque::new(),
            deliveries: Vec::new(),
        }
    }

    fn push(&mut self, template: NewRecord<'_>) -> Option<u32> {
        let value = (self.deliveries.len() as u32).to_be_bytes();
        let record = NewRecord { value: Some(&value), ..template };
        self.pipeline.handle_shape("t", SHAPE);
        match self.pipeline.push("t", &record, 1, || self.now) {
            Ok(delivery) => self.deliveries.push(delivery),
            Err(Rejection::Full) => return None,
            Err(other) => panic!("{other:?}"),
        }
        assert!(self.pipeline.buffered_bytes() <= CONFIG.buffer_bytes_max);
        self.deliveries.last().map(|delivery| delivery.partition)
    }

    fn serve(&mut self, request: &v2::Produce, mut fault: Option<Fault>) -> v2::Offsets {
        let partitions = request.topics[0].partitions.iter().map(|part| {
            let batch = Batch::validate(part.batch.clone()).unwrap();
            let log = &mut self.logs[part.partition as usize];
            let appended = match fault.take() {
                None => log.append(&batch),
                Some(Fault::Unavailable) => Err(ErrorCode::LEADER_NOT_AVAILABLE),
                Some(Fault::Unsure) => log.append(&batch).and(Err(ErrorCode::REQUEST_TIMED_OUT)),
                Some(Fault::Full) => Err(ErrorCode::STORAGE_FULL),
            };
            let status = appended.err().map(|code| Status::new(code, "no")).unwrap_or_default();
            v2::Offset { status, offset: appended.unwrap_or(-1) }
        });
        v2::Offsets { status: Status::default(), partitions: partitions.collect() }
    }

    fn step(&mut self, step: &Step) {
        match *step {
            Step::Push(partition) => _ = self.push(NewRecord::default().partition(partition)),
            Step::Send => self.requests.extend(self.pipeline.poll_request()),
            Step::Serve(fault) => {
                let reply = self.requests.pop_front().map(|request| self.serve(&request, fault));
                self.replies.extend(reply);
            }
            Step::Reply => {
                if let Some(reply) = self.replies.pop_front() {
                    self.pipeline.handle_reply(&reply).unwrap();
                }
            }
            Step::Disconnect => {
                self.late_requests.append(&mut self.requests);
                self.replies.clear();
                self.pipeline.handle_disconnect(Error::Protocol("cut".into()));
            }
            Step::ServeLate => _ = self.late_requests.pop_front().map(|r| self.serve(&r, None)),
            Step::Tick(seconds) => {
                self.now += Duration::from_secs(seconds);
                self.pipeline.handle_tick(self.now);
            }
        }
    }

    /// Lets everything finish without further faults, and checks each outcome against the logs.
    fn finish(&mut self) -> Vec<Result<Receipt, Error>> {
        for _ in 0..200 {
            for step in [Step::Tick(0), Step::Send, Step::ServeLate, Step::Serve(None), Step::Reply]
            {
                self.step(&step);
            }
        }
        assert!(!self.pipeline.is_busy());

        let mut stored = HashMap::new();
        for (partition, log) in (0..).zip(&self.logs) {
            assert!(log.values.is_sorted_by(|a, b| a < b), "twice or reordered: {:?}", log.values);
            stored.extend(
                (0..).zip(&log.values).map(|(offset, v)| (v, Receipt { partition, offset })),
            );
        }
        let outcomes: Vec<_> = self
            .deliveries
            .iter()
            .map(|delivery| delivery.clone().now_or_never().unwrap())
            .collect();
        for (value, outcome) in (0..).zip(&outcomes) {
            if !matches!(outcome, Err(Error::Unconfirmed(_))) {
                assert_eq!(outcome.as_ref().ok(), stored.get(&value), "{value}: {outcome:?}");
            }
        }
        assert_eq!(self.pipeline.take_failure().is_some(), outcomes.iter().any(Result::is_err));
        outcomes
    }
}

/// Steps that can delay a record, and with `fatal` also steps that can fail it.
fn steps(fatal: bool) -> impl Strategy<Value = Vec<Step>> {
    let (refusal, seconds_max) = if fatal { (Fault::Full, 40) } else { (Fault::Unsure, 0) };
    let faults = prop::sample::select(vec![Fault::Unavailable, Fault::Unsure, refusal]);
    let step = prop_oneof![
        6 => prop::bool::weighted(0.2).prop_map(|second| Step::Push(second.into())),
        6 => Just(Step::Send),
        5 => prop::option::weighted(0.3, faults).prop_map(Step::Serve),
        5 => Just(Step::Reply),
        1 => Just(Step::Disconnect),
        1 => Just(Step::ServeLate),
        3 => (0..=seconds_max as u64).prop_map(Step::Tick),
    ];
    prop::collection::vec(step, 0..300)
}

fn run(steps: &[Step]) -> Vec<Result<Receipt, Error>> {
    let mut world = World::new();
    steps.iter().for_each(|step| world.step(step));
    world.finish()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn passing_faults_lose_nothing(steps in steps(false)) {
        prop_assert!(run(&steps).iter().all(Result::is_ok));
    }

    #[test]
    fn every_outcome_is_true_whatever_fails(steps in steps(true)) {
        run(&steps);
    }
}

#[test]
fn batches_behind_a_refused_one_are_stored_under_a_new_epoch() {
    use Step::*;
    let outcomes = run(&[Push(0), Send, Push(0), Send, Push(0), Serve(Some(Fault::Full))]);
    assert_eq!(outcomes[0].as_ref().unwrap_err().code(), Some(ErrorCode::STORAGE_FULL));
    assert_eq!(outcomes[1].as_ref().unwrap().offset, 0);
    assert_eq!(outcomes[2].as_ref().unwrap().offset, 1);
}

#[test]
fn a_batch_that_a_lost_connection_may_still_deliver_is_not_restamped() {
    use Step::*;
    let lost = [Push(0), Send, Push(0), Send, Disconnect, Tick(0)];
    let refused = [Send, Send, Serve(Some(Fault::Full)), Serve(None), Reply, Reply, Tick(0)];
    let outcomes = run(&[&lost[..], &refused, &[ServeLate, ServeLate]].concat());
    assert!(matches!(outcomes[..], [Err(Error::Unconfirmed(_)), Err(Error::Unconfirmed(_))]));
}

#[test]
fn a_topic_that_was_created_again_is_written_from_its_start() {
    let mut world = World::new();
    world.step(&Step::Push(0));
    world.finish();
    (world.logs, world.deliveries) = Default::default();
    world.step(&Step::Push(0));
    assert_eq!(world.finish()[0].as_ref().unwrap().offset, 0);
}

#[test]
fn keys_choose_their_partition_and_other_records_fill_a_batch_before_moving_on() {
    let mut world = World::new();
    let keyless: Vec<_> = (0..6).map(|_| world.push(NewRecord::default()).unwrap()).collect();
    assert_eq!(keyless, [0, 0, 1, 1, 0, 0]);
    for key in ["a", "b", "c", "d"] {
        let partition = world.push(NewRecord::default().key(key));
        assert_eq!(partition, Some(partition_for_key(key.as_bytes(), 2)));
    }
}
