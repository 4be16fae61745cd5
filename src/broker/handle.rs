//! The handle, and how it reaches the shards.

use std::rc::Rc;
use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use futures_util::future::{Map, join_all};
use tokio::sync::{mpsc, oneshot, watch};

use super::error::Result;
use super::ingest::Producers;
use super::shard::{Message, Shard};
use super::{BrokerError, Catalog, PartitionRef, RequestMemory, Settings};
use crate::runtime;

/// A running broker. Clones are cheap, and they and their futures work on any thread.
#[derive(Clone)]
pub struct Broker {
    pub(super) shared: Arc<Shared>,
    /// A queue is unbounded because its messages already count against [`RequestMemory`].
    pub(super) mailboxes: Arc<[mpsc::UnboundedSender<Message>]>,
}

/// What the handle and the shards all read.
pub(super) struct Shared {
    pub(super) settings: Settings,
    pub(super) catalog: ArcSwap<Catalog>,
    pub(super) catalog_changed: watch::Sender<()>,
    /// By shard.
    pub(super) memory: Vec<RequestMemory>,
    pub(super) producers: Producers,
}

impl Shared {
    /// Puts a catalog whose records are durable in force.
    pub(super) fn publish(&self, catalog: Catalog) -> Arc<Catalog> {
        let catalog = Arc::new(catalog);
        self.catalog.store(catalog.clone());
        self.catalog_changed.send_replace(());
        catalog
    }
}

/// A shard's answer, which fails if the shard stops first.
pub(super) type Answer<T> =
    Map<oneshot::Receiver<T>, fn(Result<T, oneshot::error::RecvError>) -> Result<T>>;

pub(super) fn answer_channel<T>() -> (oneshot::Sender<T>, Answer<T>) {
    let (sender, receiver) = oneshot::channel();
    (sender, receiver.map(|outcome| outcome.map_err(|_| BrokerError::ShuttingDown)))
}

/// Puts the results from several shards back into the order of their indexes.
pub(super) async fn gather<T>(answers: Vec<Answer<Vec<(usize, T)>>>) -> Result<Vec<T>> {
    let mut results = Vec::new();
    for answer in answers {
        results.extend(answer.await?);
    }
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

impl Broker {
    /// What the broker was started with.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// The topics as they are now.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.shared.catalog.load_full()
    }

    /// The budgets of the connections on a shard's core.
    ///
    /// # Panics
    /// If there is no such shard.
    pub fn memory(&self, shard: usize) -> &RequestMemory {
        &self.shared.memory[shard]
    }

    pub(super) fn shard_of(&self, partition: PartitionRef) -> usize {
        partition.group.shard(self.mailboxes.len())
    }

    /// A shard that has stopped drops the message, and with it the sender of its answer.
    pub(super) fn send(&self, shard: usize, message: Message) {
        let _ = self.mailboxes[shard].send(message);
    }

    /// Runs the future that `task` returns on a shard's core.
    pub fn spawn_on<F>(&self, shard: usize, task: impl FnOnce() -> F + Send + 'static)
    where
        F: Future<Output = ()> + 'static,
    {
        self.send(shard, Message::Run(Box::new(|_| runtime::spawn(task()))));
    }

    /// Starts `job` on a shard at once. It runs to its end even if the answer is dropped.
    pub(super) fn ask<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        shard: usize,
        job: impl FnOnce(Rc<Shard>) -> F + Send + 'static,
    ) -> Answer<T> {
        let (sender, answer) = answer_channel();
        let run = |shard| runtime::spawn(async { drop(sender.send(job(shard).await)) });
        self.send(shard, Message::Run(Box::new(run)));
        answer
    }

    /// Like [`Self::ask`], for a job that changes nothing, and so stops when the answer is dropped.
    pub(super) fn query<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        shard: usize,
        job: impl FnOnce(Rc<Shard>) -> F + Send + 'static,
    ) -> Answer<T> {
        let (mut sender, answer) = answer_channel();
        let task = async move |shard| {
            tokio::select! {
                biased;
                output = job(shard) => drop(sender.send(output)),
                () = sender.closed() => {}
            }
        };
        self.send(shard, Message::Run(Box::new(|shard| runtime::spawn(task(shard)))));
        answer
    }

    /// Asks every shard the same.
    pub(super) async fn ask_all<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        job: impl FnOnce(Rc<Shard>) -> F + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let answers: Vec<_> =
            (0..self.mailboxes.len()).map(|shard| self.ask(shard, job.clone())).collect();
        join_all(answers).await.into_iter().collect()
    }

    /// Sorts `items` by the shard of their partition, keeping their order within each. The shards
    /// come in the order of their first items.
    pub(super) fn by_shard<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        partition: impl Fn(&T) -> PartitionRef,
    ) -> Vec<(usize, Vec<T>)> {
        if self.mailboxes.len() == 1 {
            return vec![(0, items.into_iter().collect())];
        }
        let mut parts: Vec<(usize, Vec<T>)> = Vec::new();
        for item in items {
            let shard = self.shard_of(partition(&item));
            match parts.iter_mut().find(|(other, _)| *other == shard) {
                Some((_, part)) => part.push(item),
                None => parts.push((shard, vec![item])),
            }
        }
        parts
    }

    /// Makes everything durable, leaves nothing for the next start to recover, and ends each
    /// [`ShardMain`](super::ShardMain). Later requests fail.
    pub async fn shutdown(&self) -> Result<()> {
        let closed = self.ask_all(async |shard| shard.close().await).await;
        (0..self.mailboxes.len()).for_each(|shard| self.send(shard, Message::Stop));
        closed?.into_iter().collect()
    }
}
