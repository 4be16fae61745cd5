//! The task that gives a [`Pipeline`] its streams and its clock.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::Error;
use super::call::{Call, Endpoint};
use super::pipeline::{Limits, Pipeline};
use crate::client::backoff::Backoff;
use crate::client::random_id;
use crate::proto::ingestion::ingestion_request::Payload;
use crate::proto::ingestion::{IngestionRequest, IngestionStart};
use crate::wire::grpc;

/// The precision of the retry timeout.
const TICK: Duration = Duration::from_millis(100);

/// What a producer and its task share.
#[derive(Debug)]
pub(super) struct Shared {
    state: Mutex<State>,
    /// There may be something to write, a reason to reconnect, or nothing left to do.
    pub(super) work: Notify,
    /// The pipeline has become busy.
    pub(super) activity: Notify,
    /// There may be room, an acknowledgement or a failure.
    progress: Notify,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) pipeline: Pipeline,
    /// The producer has been dropped.
    pub(super) closed: bool,
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Lets a caller act on the pipeline, and wakes the task only if that has given it new work.
    pub(super) fn update<T>(&self, act: impl FnOnce(&mut Pipeline) -> T) -> T {
        let mut state = self.lock();
        let pipeline = &mut state.pipeline;
        let (was_busy, was_drained) = (pipeline.is_busy(), pipeline.is_drained());
        let outcome = act(pipeline);
        let became_busy = !was_busy && pipeline.is_busy();
        let has_work = became_busy || was_drained && !pipeline.is_drained();
        drop(state);
        if became_busy {
            self.activity.notify_one();
        }
        if has_work {
            self.work.notify_one();
        }
        outcome
    }

    /// Repeats `attempt` after each step of progress, for as long as it says [`Error::NotReady`].
    pub(super) async fn wait<T>(
        &self,
        attempt: impl Fn(&mut Pipeline) -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let progress = self.progress.notified();
            match self.update(&attempt) {
                Err(Error::NotReady) => progress.await,
                outcome => return outcome,
            }
        }
    }
}

/// Opens the first stream, and starts the task that keeps one open.
pub(super) async fn spawn(
    endpoint: Arc<Endpoint>,
    start: IngestionStart,
    limits: Limits,
) -> Result<Arc<Shared>, Error> {
    let shared = Arc::new(Shared {
        state: Mutex::new(State { pipeline: Pipeline::new(limits), closed: false }),
        work: Notify::new(),
        activity: Notify::new(),
        progress: Notify::new(),
    });
    let driver = Driver {
        shared: shared.clone(),
        endpoint,
        start: grpc::encode(&IngestionRequest { payload: Some(Payload::Start(start)) }),
        affinity: random_id(),
        started_at: Instant::now(),
    };
    let call = driver.open().await?;
    tokio::spawn(async move {
        tokio::select! {
            () = driver.tick() => {}
            () = driver.transmit(call) => {}
        }
    });
    Ok(shared)
}

/// Owned by the task, so that callers fail rather than hang if its runtime shuts down.
struct Driver {
    shared: Arc<Shared>,
    endpoint: Arc<Endpoint>,
    /// The first message of each stream.
    start: Bytes,
    affinity: u64,
    started_at: Instant,
}

impl Driver {
    async fn open(&self) -> Result<Call, Error> {
        let mut call = self.endpoint.call(self.affinity).await?;
        call.write(self.start.clone());
        self.shared.lock().pipeline.handle_open(self.started_at.elapsed());
        self.shared.progress.notify_waiters();
        Ok(call)
    }

    /// Returns when the producer has failed.
    async fn tick(&self) {
        let shared = &self.shared;
        while shared.lock().pipeline.failure().is_none() {
            if !shared.lock().pipeline.is_busy() {
                shared.activity.notified().await;
            }
            sleep(TICK).await;
            shared.lock().pipeline.handle_tick(self.started_at.elapsed());
            shared.work.notify_one();
        }
    }

    /// Returns when the producer has failed, or is dropped and has nothing unacknowledged.
    async fn transmit(&self, first: Call) {
        let (mut opened, mut backoff) = (Ok(first), Backoff::default());
        loop {
            let acknowledged = self.shared.lock().pipeline.acknowledged();
            let Err(cause) = async { self.exchange(opened?).await }.await else { return };
            self.shared.lock().pipeline.handle_disconnect(cause);
            if self.shared.lock().pipeline.acknowledged() != acknowledged {
                backoff = Backoff::default();
                self.shared.progress.notify_waiters();
            }
            if !self.await_need().await {
                return;
            }
            sleep(backoff.next_pause()).await;
            opened = self.open().await;
        }
    }

    /// Whether another stream is needed. An idle producer opens none, which could fence its successor.
    async fn await_need(&self) -> bool {
        loop {
            if self.is_done() {
                return false;
            }
            if self.shared.lock().pipeline.is_busy() {
                return true;
            }
            self.shared.work.notified().await;
        }
    }

    fn is_done(&self) -> bool {
        let State { pipeline, closed } = &*self.shared.lock();
        pipeline.failure().is_some() || *closed && pipeline.buffered_bytes() == 0
    }

    /// Writes invocations and takes responses, for as long as one stream lasts.
    async fn exchange(&self, mut call: Call) -> Result<(), Error> {
        let shared = &self.shared;
        while !self.is_done() {
            if shared.lock().pipeline.is_silent(self.started_at.elapsed()) {
                return Err(self.endpoint.lost("the server has fallen silent"));
            }
            for messages in std::iter::from_fn(|| shared.lock().pipeline.poll_write()) {
                call.write(messages);
            }
            tokio::select! {
                biased;
                response = call.receive(&self.endpoint) => {
                    shared.lock().pipeline.handle_response(response?)?;
                    shared.progress.notify_waiters();
                }
                () = shared.work.notified() => {}
            }
        }
        call.finish(&self.endpoint).await;
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Ok(mut state) = self.shared.state.lock() {
            state.pipeline.fail(Error::Stopped);
        }
        self.shared.progress.notify_waiters();
    }
}
