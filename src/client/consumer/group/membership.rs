//! A member's state machine: what to send to the group, and whether records may be handed out.
//!
//! The heartbeat thread calls [`Membership::poll_request`] and reports each outcome. The consumer
//! follows [`Membership::poll_step`]. Only the consumer starts a join, since that gives partitions
//! away, and its caller must have had the chance to commit them.

use std::time::{Duration, Instant};

use super::progress::Start;
use crate::client::Error;
use crate::wire::ErrorCode;

/// Also how long a change in the group can go unnoticed.
const HEARTBEAT_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// The broker waits this long for a member to join again, however long its session is.
const REJOIN_PATIENCE: Duration = Duration::from_secs(300);

/// What a join gave the member.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Grant {
    pub(super) generation: i32,
    pub(super) starts: Vec<Start>,
}

/// What the heartbeat thread does next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Request {
    Join,
    Heartbeat,
    Leave,
    NoneUntil(Instant),
}

/// What a poll does next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Hand out records.
    Read,
    /// Hand out nothing until the heartbeat thread has news.
    Wait,
    /// Return to the caller, who may want to commit.
    Announce,
    /// A join is now due. An expelled member first drops all its partitions.
    Join { expelled: bool },
    /// Read these partitions from now on.
    Adopt(Grant),
}

#[derive(Debug, PartialEq, Eq)]
enum Phase {
    Joining,
    Current,
    Outdated { announced: bool, expelled: bool },
}

#[derive(Debug)]
pub(super) struct Membership {
    session_timeout: Duration,
    retry_timeout: Duration,
    phase: Phase,
    /// From the last join, until the consumer adopts it.
    grant: Option<Grant>,
    /// Before this, the broker cannot have given the member's partitions to another.
    lease_end: Instant,
    request_at: Instant,
    leaving: bool,
    failing_since: Option<Instant>,
    /// For the caller, unless a later request succeeds first.
    failure: Option<Error>,
}

impl Membership {
    pub(super) fn new(session_timeout: Duration, retry_timeout: Duration, now: Instant) -> Self {
        Self {
            session_timeout,
            retry_timeout,
            phase: Phase::Joining,
            grant: None,
            lease_end: now,
            request_at: now,
            leaving: false,
            failing_since: None,
            failure: None,
        }
    }

    pub(super) fn poll_request(&mut self, now: Instant) -> Request {
        if self.leaving {
            return Request::Leave;
        }
        if now < self.request_at {
            return Request::NoneUntil(self.request_at);
        }
        self.request_at = now + (self.session_timeout / 4).min(HEARTBEAT_INTERVAL_MAX);
        if self.phase == Phase::Joining { Request::Join } else { Request::Heartbeat }
    }

    pub(super) fn handle_join(
        &mut self,
        outcome: Result<Grant, Error>,
        sent_at: Instant,
        now: Instant,
    ) {
        match outcome {
            Ok(grant) => {
                (self.phase, self.grant) = (Phase::Current, Some(grant));
                self.renew(sent_at);
            }
            Err(error) => self.fail(error, sent_at, now),
        }
    }

    pub(super) fn handle_heartbeat(
        &mut self,
        outcome: Result<(), Error>,
        sent_at: Instant,
        now: Instant,
    ) {
        match outcome {
            Err(error) if !self.handle_refusal(&error) => self.fail(error, sent_at, now),
            // After a refusal the phase withholds records, whatever the lease says.
            _ => self.renew(sent_at),
        }
    }

    /// Takes the error of a heartbeat or a commit. Returns whether it calls for a join.
    pub(super) fn handle_refusal(&mut self, error: &Error) -> bool {
        let is_expelled = match error.code() {
            Some(ErrorCode::UNKNOWN_MEMBER) => true,
            Some(ErrorCode::REJOIN_GROUP) => false,
            _ => return false,
        };
        match &mut self.phase {
            Phase::Joining => {}
            Phase::Current => {
                self.phase = Phase::Outdated { announced: false, expelled: is_expelled };
            }
            Phase::Outdated { expelled, .. } => *expelled |= is_expelled,
        }
        true
    }

    /// The broker's timer started after `sent_at`. A tenth is kept back for clocks that differ,
    /// and for the time that it takes to hand records out.
    fn renew(&mut self, sent_at: Instant) {
        self.lease_end = sent_at + self.session_timeout.min(REJOIN_PATIENCE) * 9 / 10;
        (self.failing_since, self.failure) = (None, None);
    }

    fn fail(&mut self, error: Error, sent_at: Instant, now: Instant) {
        let failing_for = now - *self.failing_since.get_or_insert(sent_at);
        if !matches!(error, Error::TimedOut(_)) || failing_for >= self.retry_timeout {
            (self.failing_since, self.failure) = (None, Some(error));
        }
    }

    pub(super) fn poll_step(&mut self, now: Instant) -> Result<Step, Error> {
        if let Some(step) = self.poll_join()? {
            return Ok(step);
        }
        self.failure.take().map_or(Ok(()), Err)?;
        Ok(match self.phase {
            Phase::Outdated { announced: false, expelled } => {
                self.phase = Phase::Outdated { announced: true, expelled };
                Step::Announce
            }
            Phase::Outdated { announced: true, expelled } => {
                (self.phase, self.request_at) = (Phase::Joining, now);
                Step::Join { expelled }
            }
            Phase::Current if now < self.lease_end => Step::Read,
            Phase::Current | Phase::Joining => Step::Wait,
        })
    }

    /// The next step of a join that is under way, if one is. This never starts one.
    pub(super) fn poll_join(&mut self) -> Result<Option<Step>, Error> {
        if self.phase == Phase::Joining {
            return self.failure.take().map_or(Ok(Some(Step::Wait)), Err);
        }
        Ok(self.grant.take().map(Step::Adopt))
    }

    pub(super) fn is_rebalancing(&self) -> bool {
        self.phase != Phase::Current || self.grant.is_some()
    }

    pub(super) fn leave(&mut self) {
        self.leaving = true;
    }
}
