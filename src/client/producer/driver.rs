//! The task that gives a [`Pipeline`] its connection and its clock.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::ProducerConfig;
use super::pipeline::Pipeline;
use crate::client::Error;
use crate::client::link::Link;
use crate::wire::v2;

/// The pause before a refused batch is tried again, and the precision of the delivery timeout.
const TICK: Duration = Duration::from_millis(50);
/// Short, because the first record for a new topic waits behind a refresh.
const REFRESH_PATIENCE: Duration = Duration::from_secs(2);

/// What a producer and its task share.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) config: ProducerConfig,
    state: Mutex<State>,
    /// For metadata, which would otherwise wait behind batches.
    pub(super) control: tokio::sync::Mutex<Link>,
    /// There may be a request to send.
    pub(super) work: Notify,
    /// The pipeline has become busy, or the producer has been dropped.
    pub(super) activity: Notify,
    /// The buffer may have room.
    pub(super) room: Notify,
    started_at: Instant,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) pipeline: Pipeline,
    /// No more records will come, or none can be sent.
    pub(super) closed: bool,
    /// How much has been buffered since a sender last gave way to other tasks.
    pub(super) unyielded_bytes: usize,
}

impl Shared {
    pub(super) fn new(config: ProducerConfig, control: Link, producer_id: i64) -> Self {
        let pipeline = Pipeline::new(config, producer_id);
        Self {
            config,
            state: Mutex::new(State { pipeline, closed: false, unyielded_bytes: 0 }),
            control: control.into(),
            work: Notify::new(),
            activity: Notify::new(),
            room: Notify::new(),
            started_at: Instant::now(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    pub(super) fn now(&self) -> Duration {
        self.started_at.elapsed()
    }
}

/// Owned by the task, so that deliveries fail rather than hang if its runtime shuts down.
pub(super) struct Driver(pub(super) Arc<Shared>);

impl Driver {
    /// Runs until the producer is dropped and every record is settled.
    pub(super) async fn run(self, link: Link) {
        tokio::select! {
            () = self.tick() => {}
            _ = self.transmit(link) => {}
            _ = self.refresh_topics() => {}
        }
    }

    async fn tick(&self) {
        let shared = &self.0;
        loop {
            let (busy, closed) = {
                let state = shared.lock();
                (state.pipeline.is_busy(), state.closed)
            };
            match (busy, closed) {
                (false, true) => return,
                (false, false) => shared.activity.notified().await,
                (true, _) => {
                    sleep(TICK).await;
                    shared.lock().pipeline.handle_tick(shared.now());
                    shared.work.notify_one();
                    shared.room.notify_waiters();
                }
            }
        }
    }

    async fn transmit(&self, mut link: Link) -> Infallible {
        loop {
            let Err(cause) = self.exchange(&mut link).await;
            link.failed();
            self.0.lock().pipeline.handle_disconnect(cause);
            while !self.0.lock().pipeline.is_busy() {
                self.0.work.notified().await;
            }
        }
    }

    /// Sends requests and takes replies, for as long as one connection lasts.
    async fn exchange(&self, link: &mut Link) -> Result<Infallible, Error> {
        let shared = &self.0;
        loop {
            let connection = link.connection().await?;
            if shared.lock().pipeline.is_stalled(shared.now()) {
                return Err(connection.silent());
            }
            for request in std::iter::from_fn(|| shared.lock().pipeline.poll_request()) {
                connection.send(&request)?;
            }
            tokio::select! {
                biased;
                reply = connection.receive::<v2::Produce>() => {
                    shared.lock().pipeline.handle_reply(&reply?)?;
                    shared.room.notify_waiters();
                    link.succeeded();
                }
                () = shared.work.notified() => {}
            }
        }
    }

    async fn refresh_topics(&self) -> Infallible {
        let shared = &self.0;
        loop {
            sleep(shared.config.metadata_refresh.max(TICK)).await;
            let names = shared.lock().pipeline.topic_names();
            for name in names {
                let mut control = shared.control.lock().await;
                // Whatever makes this fail is met by the next batch too, which reports it.
                if let Ok(shape) = control.topic_shape(&name, false, REFRESH_PATIENCE).await {
                    shared.lock().pipeline.handle_shape(&name, shape);
                }
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.state.lock() {
            state.closed = true;
            state.pipeline.abort();
        }
        self.0.room.notify_waiters();
    }
}
