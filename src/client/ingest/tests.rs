//! The pipeline against a model of the server.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Buf;
use proptest::prelude::*;
use prost::Message;

use super::pipeline::{INITIAL_CREDIT_BYTES, Limits, Pipeline};
use super::{Error, ErrorKind, IntegrationClient, Invocation};
use crate::proto::ingestion::ingestion_request::Payload;
use crate::proto::ingestion::ingestion_response::Response;
use crate::proto::ingestion::{
    self, IngestionInvocation, IngestionRequest, IngestionResponse, WindowUpdate,
};
use crate::testing::seeded;
use crate::wire::grpc::{PREFIX_BYTES, prefix};

const LIMITS: Limits = Limits { buffer_bytes_max: 200_000, retry_timeout: seconds(120) };

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn lost() -> Error {
    Error::Connection { address: "here".into(), cause: "lost".into() }
}

fn update(last_committed: Option<u64>, increment_bytes: u32) -> IngestionResponse {
    let response = Some(Response::WindowUpdate(WindowUpdate { increment_bytes }));
    IngestionResponse { last_committed, response }
}

fn opened() -> Pipeline {
    let mut pipeline = Pipeline::new(LIMITS);
    pipeline.handle_open(Duration::ZERO);
    pipeline
}

#[derive(Clone, Debug)]
enum Step {
    Push { gap: u64, bytes: usize },
    Write,
    Grant(u32),
    Commit { count: usize, is_heard: bool },
    Reconnect,
}

fn step() -> impl Strategy<Value = Step> {
    let bytes = prop_oneof![8 => 0..3000usize, 1 => 0..100_000usize];
    prop_oneof![
        12 => (1..4u64, bytes).prop_map(|(gap, bytes)| Step::Push { gap, bytes }),
        4 => Just(Step::Write),
        1 => (0..200_000u32).prop_map(Step::Grant),
        3 => (1..9usize, prop::bool::weighted(0.8))
            .prop_map(|(count, is_heard)| Step::Commit { count, is_heard }),
        1 => Just(Step::Reconnect),
    ]
}

struct World {
    pipeline: Pipeline,
    sent: Vec<IngestionInvocation>,
    credit_bytes: i64,
    stream_offset: Option<u64>,
    received: VecDeque<IngestionInvocation>,
    stored: Vec<IngestionInvocation>,
}

impl World {
    fn apply(&mut self, step: Step) {
        match step {
            Step::Push { gap, bytes } => {
                let offset = self.pipeline.last_sent().map_or(0, |last| last + gap);
                let message = Invocation::new(&vec![offset as u8; bytes]).to_message(offset);
                let was_full = self.pipeline.buffered_bytes() >= LIMITS.buffer_bytes_max;
                match self.pipeline.push(message.clone()) {
                    Ok(()) if !was_full => self.sent.push(message),
                    outcome => assert_eq!(outcome, Err(Error::NotReady)),
                }
            }
            Step::Write => self.write(),
            Step::Grant(bytes) => self.respond(None, bytes),
            Step::Commit { count, is_heard } => self.commit(count, is_heard),
            Step::Reconnect => {
                self.pipeline.handle_disconnect(lost());
                assert_eq!(self.pipeline.check_ready(), Err(Error::NotReady));
                self.pipeline.handle_open(Duration::ZERO);
                (self.credit_bytes, self.stream_offset) = (INITIAL_CREDIT_BYTES, None);
                self.received.clear();
            }
        }
        assert!(self.pipeline.acknowledged() <= self.stored.last().map(|last| last.offset));
    }

    fn write(&mut self) {
        let mut bytes = self.pipeline.poll_write().unwrap_or_default();
        while let Some((_, length)) = prefix(&bytes) {
            bytes.advance(PREFIX_BYTES);
            let request = IngestionRequest::decode(bytes.split_to(length)).unwrap();
            let Some(Payload::Invocation(invocation)) = request.payload else { panic!() };
            assert!(self.credit_bytes > 0, "the window is overdrawn");
            self.credit_bytes -= invocation.encoded_len() as i64;
            assert!(self.stream_offset.replace(invocation.offset) < Some(invocation.offset));
            assert!(self.pipeline.acknowledged() < Some(invocation.offset));
            self.received.push_back(invocation);
        }
        assert!(bytes.is_empty());
    }

    fn commit(&mut self, count: usize, is_heard: bool) {
        let (mut last, mut refund) = (None, 0);
        for invocation in self.received.drain(..count.min(self.received.len())) {
            (last, refund) = (Some(invocation.offset), refund + invocation.encoded_len() as u32);
            if self.stored.last().map(|stored| stored.offset) < last {
                self.stored.push(invocation);
            }
        }
        if is_heard { self.respond(last, refund) } else { self.apply(Step::Reconnect) }
    }

    fn respond(&mut self, last_committed: Option<u64>, bytes: u32) {
        self.credit_bytes += i64::from(bytes);
        self.pipeline.handle_response(update(last_committed, bytes)).unwrap();
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn all_is_stored_once_in_order_within_the_window(steps in prop::collection::vec(step(), 0..200)) {
        let mut world = World {
            pipeline: opened(),
            sent: Vec::new(),
            credit_bytes: INITIAL_CREDIT_BYTES,
            stream_offset: None,
            received: VecDeque::new(),
            stored: Vec::new(),
        };
        steps.into_iter().for_each(|step| world.apply(step));
        for _ in 0..world.sent.len() {
            world.write();
            world.commit(usize::MAX, true);
        }
        prop_assert!(world.stored == world.sent);
        prop_assert_eq!(world.pipeline.acknowledged(), world.pipeline.last_sent());
        prop_assert!(!world.pipeline.is_busy());
    }
}

#[test]
fn only_an_acknowledgement_restarts_the_retry_timeout() {
    let mut pipeline = opened();
    pipeline.handle_tick(seconds(500));
    (0..2).for_each(|offset| pipeline.push(Invocation::new("a").to_message(offset)).unwrap());
    pipeline.poll_write().unwrap();
    pipeline.handle_tick(seconds(1000));
    assert!(!pipeline.is_silent(seconds(1039)) && pipeline.is_silent(seconds(1040)));
    pipeline.handle_response(update(Some(0), 0)).unwrap();

    pipeline.handle_tick(seconds(1100));
    pipeline.handle_disconnect(lost());
    pipeline.handle_open(seconds(1200));
    pipeline.handle_response(update(None, 1000)).unwrap();
    pipeline.handle_tick(seconds(1219));
    assert!(pipeline.failure().is_none() && !pipeline.is_silent(seconds(1219)));
    pipeline.handle_tick(seconds(1220));
    assert_eq!(pipeline.check_ready(), Err(Error::TimedOut(Some(lost().into()))));
    assert_eq!(pipeline.acknowledged(), Some(0));
}

#[test]
fn an_error_acknowledges_and_its_kind_decides_on_a_retry() {
    use ErrorKind::*;
    for kind in [Unknown, ShuttingDown, GoAway, NotFound, BadRequest] {
        let mut pipeline = opened();
        pipeline.push(Invocation::new("written").to_message(3)).unwrap();
        pipeline.poll_write().unwrap();
        pipeline.push(Invocation::new("not written").to_message(4)).unwrap();
        let error = Response::Error(ingestion::Error { kind: kind.into(), ..Default::default() });
        let response = IngestionResponse { last_committed: Some(9), response: Some(error) };
        let cause = pipeline.handle_response(response).unwrap_err();
        pipeline.handle_disconnect(cause);
        assert_eq!(pipeline.acknowledged(), Some(3));
        assert_eq!(pipeline.failure().is_none(), matches!(kind, Unknown | ShuttingDown));
    }
}

#[test]
fn only_plain_http_urls_are_taken() {
    let builds = |url| IntegrationClient::builder(url).build().is_ok();
    for url in ["http://localhost", "HTTP://localhost:8080/", "http://[::1]:8080"] {
        assert!(builds(url), "{url}");
    }
    for url in ["", "a:80", "https://a", "http://a/b", "http://u@a", "http://a:99999", "http://:1"]
    {
        assert!(!builds(url), "{url}");
    }
}
