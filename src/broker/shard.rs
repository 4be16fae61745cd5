//! One core's part of the broker.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Mutex, Notify, mpsc};

use super::append::{ShardAppend, Unacknowledged};
use super::cleanup::Policies;
use super::error::Result;
use super::groups::Coordinator;
use super::handle::Shared;
use super::keys::Keys;
use super::schedule::Schedule;
use super::{BrokerError, PartitionRef, Totals};
use crate::record::{Record, ValidBatch};
use crate::runtime;
use crate::storage::{Log, PartitionKey, Proposed, StorageError};

/// How many messages a shard handles before it lets its other tasks run.
const MESSAGES_PER_YIELD: usize = 256;
const REPLAY_BYTES_PER_READ: usize = 1 << 20;

pub(super) enum Message {
    Append(ShardAppend),
    Run(Box<dyn FnOnce(Rc<Shard>) + Send>),
    Stop,
}

pub(super) struct Shard {
    pub(super) index: usize,
    pub(super) shared: Arc<Shared>,
    pub(super) log: Rc<Log>,
    /// Proposed appends, in the order in which they become durable.
    pub(super) unacknowledged: RefCell<VecDeque<Unacknowledged>>,
    pub(super) has_unacknowledged: Notify,
    pub(super) totals: Cell<Totals>,
    /// Used only on the shard that has the catalog's log.
    pub(super) catalog_writer: Mutex<()>,
    pub(super) coordinator: Coordinator,
    pub(super) keys: Keys,
    pub(super) schedule: Schedule,
    closing: Cell<bool>,
}

impl Shard {
    pub(super) fn new(index: usize, shared: Arc<Shared>, log: Rc<Log>) -> Rc<Self> {
        Rc::new(Self {
            index,
            shared,
            log,
            unacknowledged: RefCell::default(),
            has_unacknowledged: Notify::new(),
            totals: Cell::default(),
            catalog_writer: Mutex::new(()),
            coordinator: Coordinator::default(),
            keys: Keys::default(),
            schedule: Schedule::default(),
            closing: Cell::new(false),
        })
    }

    /// Handles messages until told to stop, or until no handle is left.
    pub(super) async fn serve(self: Rc<Self>, mut mailbox: mpsc::UnboundedReceiver<Message>) {
        runtime::spawn(self.clone().acknowledge());
        let mut messages = Vec::new();
        while mailbox.recv_many(&mut messages, MESSAGES_PER_YIELD).await > 0 {
            let (now_ms, is_busy) = (runtime::unix_time_ms(), messages.len() == MESSAGES_PER_YIELD);
            for message in messages.drain(..) {
                match message {
                    Message::Append(append) => self.handle_append(append, now_ms),
                    Message::Run(job) => job(self.clone()),
                    Message::Stop => return,
                }
            }
            if is_busy {
                runtime::yield_now().await;
            }
        }
    }

    /// Starts what needs the catalog, once that has been loaded.
    pub(super) fn begin(self: &Rc<Self>) {
        let mut changes = self.shared.catalog_changed.subscribe();
        let mut deleted_count = self.drop_deleted_topics(0);
        self.totals.set(self.stored_totals());
        self.log.start_cleaning(Policies(self.shared.clone()));
        runtime::spawn(self.clone().sweep_groups());
        runtime::spawn(self.clone().run_schedule());
        let shard = self.clone();
        runtime::spawn(async move {
            while changes.changed().await.is_ok() {
                deleted_count = shard.drop_deleted_topics(deleted_count);
            }
        });
    }

    /// Returns how many topics have been deleted, given how many had been when it last ran.
    fn drop_deleted_topics(&self, deleted_count: usize) -> usize {
        let catalog = self.shared.catalog.load();
        if catalog.deleted_count() != deleted_count {
            self.log.drop_topics(|id| catalog.is_deleted(id));
        }
        catalog.deleted_count()
    }

    /// Fails if the partition's topic has been deleted since the request looked it up.
    pub(super) fn check_exists(&self, key: PartitionKey) -> Result<()> {
        if !self.log.has_partition(key) && self.shared.catalog.load().is_deleted(key.topic) {
            return Err(BrokerError::TopicDeleted);
        }
        Ok(())
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.closing.get() {
            return Err(BrokerError::ShuttingDown);
        }
        Ok(self.log.health()?)
    }

    /// Gives a batch its offsets. It is not durable yet.
    pub(super) fn propose(
        &self,
        partition: PartitionRef,
        batch: &ValidBatch,
        now_ms: i64,
    ) -> Result<Proposed> {
        self.check_writable()?;
        self.check_exists(partition.key)?;
        Ok(self.log.append(partition.key, partition.group, batch, now_ms)?)
    }

    /// Calls `apply` with each record of one of the broker's own logs, in order.
    pub(super) async fn replay(
        &self,
        partition: PartitionRef,
        mut apply: impl FnMut(Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut offset = 0;
        loop {
            let batches = self.log.read(partition.key, offset, REPLAY_BYTES_PER_READ).await?;
            let Some(last) = batches.last() else { return Ok(()) };
            offset = last.header().end_offset();
            for batch in &batches {
                batch.body()?.records().try_for_each(|record| apply(record?))?;
            }
        }
    }

    /// Puts the topic's name into an error that has only its id, and logs damage.
    pub(super) fn explain(&self, error: StorageError) -> BrokerError {
        let catalog = self.shared.catalog.load();
        let error = match error {
            StorageError::DamagedRecords { file, key, offsets }
                if let Some(topic) = catalog.topic_by_id(key.topic) =>
            {
                let (topic, partition) = (topic.name.clone(), key.partition);
                BrokerError::DamagedRecords { topic, partition, offsets, file }
            }
            other => other.into(),
        };
        tracing::error!("{error}");
        error
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.closing.set(true);
        Ok(self.log.close().await?)
    }
}
