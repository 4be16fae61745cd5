//! The member's state machines, with the time given.

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::membership::{Grant, Membership, Request, Step};
use super::progress::{Progress, Start};
use crate::client::Error;
use crate::wire::ErrorCode;

const SECOND: Duration = Duration::from_secs(1);
const SESSION: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(30);

fn grant() -> Grant {
    Grant { generation: 1, starts: Vec::new() }
}

fn refused(code: ErrorCode) -> Result<(), Error> {
    Err(Error::Refused { code, message: String::new() })
}

fn joined(session_timeout: Duration) -> (Membership, Instant) {
    let now = Instant::now();
    let mut member = Membership::new(session_timeout, RETRY, now);
    assert_eq!(member.poll_request(now), Request::Join);
    member.handle_join(Ok(grant()), now, now);
    assert_eq!(member.poll_step(now).unwrap(), Step::Adopt(grant()));
    (member, now)
}

#[test]
fn a_join_waits_until_the_caller_has_been_told_and_polls_again() {
    for (code, expelled) in [(ErrorCode::REJOIN_GROUP, false), (ErrorCode::UNKNOWN_MEMBER, true)] {
        let (mut member, now) = joined(SESSION);
        member.handle_heartbeat(refused(code), now, now);
        assert_eq!(member.poll_step(now).unwrap(), Step::Announce);
        let now = now + SECOND;
        assert_eq!(member.poll_request(now), Request::Heartbeat);
        member.handle_heartbeat(refused(code), now, now);
        assert_eq!(member.poll_step(now).unwrap(), Step::Join { expelled });
        assert_eq!(member.poll_request(now), Request::Join);
    }
}

#[test]
fn the_lease_runs_from_when_a_heartbeat_was_sent() {
    let (mut member, now) = joined(SESSION);
    let late = now + SESSION;
    member.handle_heartbeat(Ok(()), now, late);
    assert_eq!(member.poll_step(late).unwrap(), Step::Wait);
    member.handle_heartbeat(Ok(()), late, late);
    assert_eq!(member.poll_step(late).unwrap(), Step::Read);

    let (mut member, now) = joined(1800 * SECOND);
    assert_eq!(member.poll_step(now + 300 * SECOND).unwrap(), Step::Wait);
}

#[test]
fn a_refusal_is_reported_at_once_and_silence_after_the_retry_timeout() {
    let (mut member, now) = joined(SESSION);
    member.handle_heartbeat(refused(ErrorCode::NOT_AUTHORIZED), now, now);
    assert_eq!(member.poll_step(now).unwrap_err().code(), Some(ErrorCode::NOT_AUTHORIZED));
    member.handle_heartbeat(Err(Error::TimedOut(None)), now, now + SECOND);
    assert_eq!(member.poll_step(now + SECOND).unwrap(), Step::Read);
    member.handle_heartbeat(Err(Error::TimedOut(None)), now + SECOND, now + RETRY);
    assert!(matches!(member.poll_step(now + RETRY), Err(Error::TimedOut(_))));
}

#[test]
fn a_partition_that_another_has_committed_meanwhile_is_not_continued() {
    let start = |offset| Start { key: ("t".into(), 0), offset, is_committed: true };
    let mut progress = Progress::default();
    progress.start(&start(5));
    assert!(progress.continues(&start(5)) && !progress.continues(&start(9)));
    assert_eq!(progress.retain(&[]), [start(5).key]);
    assert!(!progress.continues(&start(5)));
}

#[test]
fn an_unconfirmed_commit_is_overwritten_even_by_the_old_offset() {
    let key = || ("t".into(), 0);
    let mut progress = Progress::default();
    progress.start(&Start { key: key(), offset: 5, is_committed: true });
    assert_eq!(progress.poll_commit(|_| Some(5)), []);
    assert_eq!(progress.poll_commit(|_| Some(9)), [(key(), 9)]);
    assert_eq!(progress.poll_commit(|_| Some(5)), [(key(), 5)]);
    progress.confirm(key(), 5);
    assert_eq!(progress.poll_commit(|_| Some(5)), []);
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn records_are_handed_out_only_within_a_confirmed_session(
        events in prop::collection::vec((0..10_u8, 0..6000_u64), 0..100),
    ) {
        let (mut member, mut now) = joined(SESSION);
        let (mut confirmed_at, mut in_flight) = (Some(now), None);
        for (event, pause_ms) in events {
            now += Duration::from_millis(pause_ms);
            if event < 4 {
                let reads = matches!(member.poll_step(now), Ok(Step::Read));
                prop_assert!(!reads || confirmed_at.is_some_and(|at| now < at + SESSION));
                continue;
            }
            let outcome = match event {
                4 => Err(Error::TimedOut(None)),
                5 => refused(ErrorCode::REJOIN_GROUP),
                6 => refused(ErrorCode::UNKNOWN_MEMBER),
                _ => Ok(()),
            };
            match in_flight.take() {
                Some((Request::Join, sent_at)) => {
                    confirmed_at = outcome.is_ok().then_some(sent_at);
                    member.handle_join(outcome.map(|()| grant()), sent_at, now);
                }
                Some((Request::Heartbeat, sent_at)) => {
                    match &outcome {
                        Ok(()) => confirmed_at = confirmed_at.map(|_| sent_at),
                        Err(error) => confirmed_at = confirmed_at.filter(|_| !error.is_fenced()),
                    }
                    member.handle_heartbeat(outcome, sent_at, now);
                }
                _ => in_flight = Some((member.poll_request(now), now)),
            }
        }
    }
}
