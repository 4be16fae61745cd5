//! The thread that joins a group, sends heartbeats and leaves.
//!
//! A task would not do: it stops whenever the caller keeps the runtime's thread busy. Joins share
//! the heartbeats' connection, so that the answers to the two never cross.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};
use tokio::time::timeout_at;

use super::membership::{Grant, Membership, Request};
use super::{GroupConfig, find_starts};
use crate::client::link::Link;
use crate::client::{Error, Seek};
use crate::wire::{ErrorCode, Name, v2};

const ATTEMPT_TIMEOUT_MIN: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Shared {
    membership: Mutex<Membership>,
    /// Wakes the thread.
    work: Notify,
    /// Wakes the consumer.
    news: Notify,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Membership> {
        self.membership.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The consumer's end. Dropping it makes the thread leave the group.
#[derive(Debug)]
pub(super) struct Session {
    pub(super) member: Name,
    shared: Arc<Shared>,
    left: oneshot::Receiver<Result<(), Error>>,
}

impl Session {
    pub(super) fn start(
        link: Link,
        group: Name,
        topics: Vec<Name>,
        fallback: Seek,
        config: GroupConfig,
    ) -> Result<Self, Error> {
        let (session_timeout, retry_timeout) =
            (config.session_timeout, config.consumer.retry_timeout);
        let member = format!("rust-{}-{:016x}", std::process::id(), crate::client::random_id());
        let member = Name::from(member);
        let membership = Membership::new(session_timeout, retry_timeout, Instant::now());
        let shared = Arc::new(Shared {
            membership: Mutex::new(membership),
            work: Notify::new(),
            news: Notify::new(),
        });
        let session_timeout_ms = session_timeout.as_millis().try_into().unwrap_or(i32::MAX);
        let agent = Agent {
            shared: shared.clone(),
            link,
            join: v2::JoinGroup { group, member: member.clone(), session_timeout_ms, topics },
            fallback,
            patience: (session_timeout / 2).max(ATTEMPT_TIMEOUT_MIN).min(retry_timeout),
        };
        let left = agent.spawn().map_err(|cause| Error::NoThread(Arc::new(cause)))?;
        Ok(Self { member, shared, left })
    }

    pub(super) fn membership(&self) -> MutexGuard<'_, Membership> {
        self.shared.lock()
    }

    /// Makes the thread look for a request to send.
    pub(super) fn wake(&self) {
        self.shared.work.notify_one();
    }

    /// Waits until the thread has reported an outcome, unless it has since the last call.
    pub(super) async fn news(&self) {
        self.shared.news.notified().await;
    }

    pub(super) async fn leave(mut self) -> Result<(), Error> {
        self.begin_leaving();
        (&mut self.left).await.unwrap_or(Err(Error::Stopped))
    }

    fn begin_leaving(&self) {
        self.membership().leave();
        self.wake();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.begin_leaving();
    }
}

/// The thread's end.
struct Agent {
    shared: Arc<Shared>,
    link: Link,
    join: v2::JoinGroup,
    fallback: Seek,
    /// For one request. It is short, so that a dead connection is replaced within the session.
    patience: Duration,
}

impl Agent {
    /// Returns where the outcome of leaving will arrive.
    fn spawn(self) -> io::Result<oneshot::Receiver<Result<(), Error>>> {
        let (report, left) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (hand_over, handed_over) = oneshot::channel::<tokio::runtime::Runtime>();
        let spawned = std::thread::Builder::new().name("streamflow-group".into()).spawn(|| {
            if let Ok(runtime) = handed_over.blocking_recv() {
                // Nobody listens if the consumer was dropped.
                let _ = report.send(runtime.block_on(self.run()));
            }
        });
        // A runtime panics if it is dropped inside another, as a failed spawn would drop it.
        if let Err(runtime) = hand_over.send(runtime) {
            runtime.shutdown_background();
        }
        spawned.map(|_| left)
    }

    async fn run(mut self) -> Result<(), Error> {
        loop {
            let sent_at = Instant::now();
            let request = self.shared.lock().poll_request(sent_at);
            match request {
                Request::NoneUntil(due_at) => {
                    let _ = timeout_at(due_at.into(), self.shared.work.notified()).await;
                    continue;
                }
                Request::Join => {
                    let outcome = self.join().await;
                    self.shared.lock().handle_join(outcome, sent_at, Instant::now());
                }
                Request::Heartbeat => {
                    let outcome = self.heartbeat().await;
                    self.shared.lock().handle_heartbeat(outcome, sent_at, Instant::now());
                }
                Request::Leave => return self.leave().await,
            }
            self.shared.news.notify_one();
        }
    }

    async fn join(&mut self) -> Result<Grant, Error> {
        let read = |joined: v2::Joined| Error::check(&joined.status).map(|()| joined);
        let joined = self.link.call(&self.join, self.patience, read).await?;
        let mut starts = Vec::new();
        for v2::TopicPositions { name, partitions } in joined.topics {
            let committed = partitions
                .iter()
                .map(|held| (held.partition.cast_unsigned(), (held.at >= 0).then_some(held.at)));
            let committed = Vec::from_iter(committed);
            let found = find_starts(&mut self.link, name, committed, self.fallback, self.patience);
            starts.extend(found.await?);
        }
        Ok(Grant { generation: joined.generation, starts })
    }

    async fn heartbeat(&mut self) -> Result<(), Error> {
        let (group, member) = (self.join.group.clone(), self.join.member.clone());
        let request = v2::Heartbeat { group, member };
        self.link.call(&request, self.patience, |status| Error::check(&status)).await
    }

    async fn leave(mut self) -> Result<(), Error> {
        let request = v2::LeaveGroup { group: self.join.group, member: self.join.member };
        let read = |status: crate::wire::Status| match status.code {
            // It has expired, or an earlier attempt got through.
            ErrorCode::UNKNOWN_MEMBER => Ok(()),
            _ => Error::check(&status),
        };
        self.link.call(&request, self.patience, read).await
    }
}
