//! Reading records for a consumer group.

mod membership;
mod progress;
mod session;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use tokio::time::timeout;

use self::membership::{Grant, Step};
use self::progress::{Progress, Start};
use self::session::Session;
use super::assignment::{PartitionKey, by_topic};
use super::offsets::{self, each_offset};
use super::{Consumer, ConsumerConfig, Message, Seek};
use crate::client::Error;
use crate::client::link::Link;
use crate::wire::{Name, v2};

/// A group consumer's settings.
#[derive(Clone, Copy, Debug)]
pub struct GroupConfig {
    /// How long a member may be silent before others get its partitions, from 500 ms to 30 minutes.
    /// 10 seconds.
    pub session_timeout: Duration,
    /// How to fetch and retry.
    pub consumer: ConsumerConfig,
}

impl Default for GroupConfig {
    fn default() -> Self {
        Self { session_timeout: Duration::from_secs(10), consumer: ConsumerConfig::default() }
    }
}

/// A consumer that resumes from its group's committed offsets. It either shares topics with the
/// group's other members ([`Self::subscribe`]), or picks its own partitions ([`Self::assign`]).
///
/// Only [`Self::commit`] commits. Whatever is not committed is delivered again to a partition's
/// next reader.
///
/// ```no_run
/// use std::time::Duration;
/// use streamflow::client::{GroupConsumer, Seek};
///
/// # async fn example() -> Result<(), streamflow::client::Error> {
/// let mut consumer = GroupConsumer::connect("127.0.0.1:9092", "kitchen").await?;
/// consumer.subscribe(&["orders"], Seek::Start).await?;
/// for _ in 0..100 {
///     for message in consumer.poll(1000, Duration::from_secs(1)).await? {
///         println!("{}/{}: {:?}", message.partition, message.offset, message.value);
///     }
///     consumer.commit().await?;
/// }
/// consumer.close().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct GroupConsumer {
    group: Name,
    config: GroupConfig,
    reader: Consumer,
    progress: Progress,
    /// Present once it has subscribed.
    session: Option<Session>,
    /// Of the join that gave it its partitions.
    generation: i32,
}

impl GroupConsumer {
    /// Connects to the broker at `HOST:PORT`, with the default settings.
    pub async fn connect(address: &str, group: &str) -> Result<Self, Error> {
        Self::connect_with(address, group, GroupConfig::default()).await
    }

    /// Connects to the broker at `HOST:PORT`. This first attempt is not repeated.
    pub async fn connect_with(
        address: &str,
        group: &str,
        config: GroupConfig,
    ) -> Result<Self, Error> {
        let reader = Consumer::connect_with(address, config.consumer).await?;
        let progress = Progress::default();
        Ok(Self { group: group.into(), config, reader, progress, session: None, generation: -1 })
    }

    /// Joins the group, which divides the partitions of `topics` among its members. One without a
    /// committed offset begins at `fallback`, or at its end if that comes first.
    ///
    /// Partitions that others hold arrive during later polls, as do those of a topic that does not
    /// exist yet. A consumer subscribes once, and not after [`Self::assign`].
    pub async fn subscribe(&mut self, topics: &[&str], fallback: Seek) -> Result<(), Error> {
        if self.session.is_some() || self.positions().next().is_some() {
            return Err(Error::Usage("a consumer subscribes once, and not after `assign`"));
        }
        let (link, group) = (self.reader.control.another(), self.group.clone());
        let topics = topics.iter().map(|&topic| topic.into()).collect();
        let session = Session::start(link, group, topics, fallback, self.config)?;
        if let Some(grant) = finish_join(&session).await? {
            self.adopt(grant);
        }
        self.session = Some(session);
        Ok(())
    }

    /// Reads `partitions` of `topic` from their committed offsets, without joining the group.
    /// `fallback` is as in [`Self::subscribe`]. A partition that a member holds cannot be committed.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use streamflow::client::{GroupConsumer, Seek};
    /// # async fn example() -> Result<(), streamflow::client::Error> {
    /// let mut consumer = GroupConsumer::connect("127.0.0.1:9092", "audit").await?;
    /// consumer.assign("orders", [0, 2], Seek::Start).await?;
    /// let messages = consumer.poll(10, Duration::from_secs(1)).await?;
    /// println!("{} records since the last run", messages.len());
    /// consumer.commit().await?;
    /// # Ok(()) }
    /// ```
    pub async fn assign(
        &mut self,
        topic: &str,
        partitions: impl IntoIterator<Item = u32>,
        fallback: Seek,
    ) -> Result<(), Error> {
        if self.session.is_some() {
            return Err(Error::Usage("a consumer that has subscribed cannot pick partitions"));
        }
        let partitions = Vec::from_iter(partitions);
        let committed = self.committed(topic, &partitions).await?;
        let committed = partitions.into_iter().zip(committed).collect();
        let (link, patience) = (&mut self.reader.control, self.config.consumer.retry_timeout);
        for start in find_starts(link, topic.into(), committed, fallback, patience).await? {
            self.start(&start);
        }
        Ok(())
    }

    /// The group's offset in each of `partitions`, if it has one.
    pub async fn committed(
        &mut self,
        topic: &str,
        partitions: &[u32],
    ) -> Result<Vec<Option<i64>>, Error> {
        let topics = offsets::all_at(topic, partitions, 0);
        let request = v2::OffsetFetch { group: self.group.clone(), topics };
        let read = |reply| {
            let offsets = each_offset(reply, partitions.len())?;
            offsets.map(|offset| offset.map(|offset| (offset >= 0).then_some(offset))).collect()
        };
        self.reader.control.call(&request, self.config.consumer.retry_timeout, read).await
    }

    /// Like [`Consumer::poll`], and as safe to cancel. When the group changes, one poll returns at
    /// once without records, and the next joins again: see [`Self::is_rebalancing`].
    ///
    /// It returns no records while the session may have expired, as others may have read them.
    pub async fn poll(
        &mut self,
        records_max: usize,
        wait: Duration,
    ) -> Result<Vec<Message>, Error> {
        if self.session.is_none() {
            return self.reader.poll(records_max, wait).await;
        }
        match timeout(wait, self.fill()).await.unwrap_or(Ok(false))? {
            true => self.reader.assignment.take(records_max),
            false => Ok(Vec::new()),
        }
    }

    /// Waits for records that may be handed out now. Returns false to announce a rebalance.
    async fn fill(&mut self) -> Result<bool, Error> {
        while let Some(session) = &self.session {
            let step = session.membership().poll_step(Instant::now())?;
            match step {
                Step::Read if self.reader.assignment.has_fetched() => return Ok(true),
                Step::Read => tokio::select! {
                    biased;
                    filled = self.reader.fill() => filled?,
                    () = session.news() => {}
                },
                Step::Wait => {
                    // No fetch is tried meanwhile, so this time must not count against fetching.
                    self.reader.failing_since = None;
                    session.news().await;
                }
                Step::Announce => break,
                Step::Join { expelled } => {
                    session.wake();
                    if expelled {
                        self.retain(&[]);
                    }
                }
                Step::Adopt(grant) => self.adopt(grant),
            }
        }
        Ok(false)
    }

    /// Whether the member's partitions are about to change. A caller that does not commit after
    /// every poll should do so when this is true, since the next poll may give partitions away.
    ///
    /// ```no_run
    /// # use std::time::{Duration, Instant};
    /// # use streamflow::client::{Error, GroupConsumer};
    /// # async fn example(mut consumer: GroupConsumer) -> Result<(), Error> {
    /// let mut committed_at = Instant::now();
    /// loop {
    ///     for message in consumer.poll(1000, Duration::from_secs(1)).await? {
    ///         println!("{:?}", message.value);
    ///     }
    ///     if consumer.is_rebalancing() || committed_at.elapsed().as_secs() >= 5 {
    ///         consumer.commit().await?;
    ///         committed_at = Instant::now();
    ///     }
    /// }
    /// # }
    /// ```
    pub fn is_rebalancing(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.membership().is_rebalancing())
    }

    /// Durably stores the position of each partition that the consumer has now. If none has moved,
    /// this sends nothing.
    ///
    /// Each partition succeeds or fails by itself, and the first failure is returned. After one for
    /// which [`Error::is_fenced`] holds, a member can poll on, and joins again.
    pub async fn commit(&mut self) -> Result<(), Error> {
        let mut due = self.poll_commit();
        // A join that is under way has ended the generation that the commit would name.
        if let Some(session) = self.session.as_ref().filter(|_| !due.is_empty())
            && let Some(grant) = finish_join(session).await?
        {
            self.adopt(grant);
            due = self.poll_commit();
        }
        if due.is_empty() {
            return Ok(());
        }
        let outcome = self.store(due).await;
        if let (Err(error), Some(session)) = (&outcome, &self.session) {
            session.membership().handle_refusal(error);
        }
        outcome
    }

    fn poll_commit(&mut self) -> Vec<(PartitionKey, i64)> {
        self.progress.poll_commit(|key| self.reader.assignment.position(key))
    }

    async fn store(&mut self, due: Vec<(PartitionKey, i64)>) -> Result<(), Error> {
        let request = v2::OffsetCommit {
            group: self.group.clone(),
            member: self.member_id().map(Name::from),
            generation: self.generation,
            topics: by_topic(&due),
        };
        let read = |reply| {
            let outcomes = Vec::from_iter(each_offset(reply, due.len())?);
            let setback = outcomes.iter().find(|o| o.as_ref().is_err_and(Error::is_retriable));
            setback.cloned().transpose()?;
            Ok(outcomes)
        };
        let patience = self.config.consumer.retry_timeout;
        let outcomes = self.reader.control.call(&request, patience, read).await?;
        let mut first_failure = Ok(());
        for ((key, offset), outcome) in due.into_iter().zip(outcomes) {
            first_failure = first_failure.and(outcome.map(|_| self.progress.confirm(key, offset)));
        }
        first_failure
    }

    /// Leaves the group, without committing. A consumer that is only dropped leaves in the
    /// background, if the process lives long enough.
    pub async fn close(self) -> Result<(), Error> {
        let Some(session) = self.session else { return Ok(()) };
        session.leave().await
    }

    /// Moves the position in a partition that the consumer has, and so what a commit will store.
    pub fn seek(&mut self, topic: &str, partition: u32, offset: i64) -> Result<(), Error> {
        let unassigned = Error::Usage("a consumer can seek only in a partition that it has");
        self.reader.position(topic, partition).ok_or(unassigned)?;
        self.reader.seek(topic, partition, offset);
        Ok(())
    }

    /// The topic, number and position of every partition that the consumer has.
    pub fn positions(&self) -> impl Iterator<Item = (&str, u32, i64)> {
        self.reader.positions()
    }

    /// Its name among the group's members, once it has subscribed.
    pub fn member_id(&self) -> Option<&str> {
        self.session.as_ref().map(|session| &*session.member)
    }

    fn adopt(&mut self, grant: Grant) {
        self.generation = grant.generation;
        self.retain(&grant.starts);
        for start in &grant.starts {
            if !self.progress.continues(start) {
                self.start(start);
            }
        }
    }

    fn retain(&mut self, starts: &[Start]) {
        for lost in self.progress.retain(starts) {
            self.reader.assignment.unassign(&lost);
        }
    }

    fn start(&mut self, start: &Start) {
        self.progress.start(start);
        self.reader.seek(&start.key.0, start.key.1, start.offset);
    }
}

/// Waits for the join that is under way, if one is.
async fn finish_join(session: &Session) -> Result<Option<Grant>, Error> {
    loop {
        let step = session.membership().poll_join()?;
        match step {
            None => return Ok(None),
            Some(Step::Adopt(grant)) => return Ok(Some(grant)),
            Some(_) => session.news().await,
        }
    }
}

/// Where to begin each partition: at its committed offset, or else at `fallback`.
async fn find_starts(
    link: &mut Link,
    topic: Name,
    committed: Vec<(u32, Option<i64>)>,
    fallback: Seek,
    patience: Duration,
) -> Result<Vec<Start>, Error> {
    let start = |partition, offset, is_committed| Start {
        key: (topic.clone(), partition),
        offset,
        is_committed,
    };
    let (mut starts, mut fresh) = (Vec::new(), Vec::new());
    for (partition, offset) in committed {
        match offset {
            Some(offset) => starts.push(start(partition, offset, true)),
            None => fresh.push(partition),
        }
    }
    if !fresh.is_empty() {
        let found = offsets::list(link, &topic, &fresh, fallback, patience).await?;
        let limit = if let Seek::Offset(offset) = fallback { offset } else { i64::MAX };
        starts.extend(fresh.into_iter().zip(found).map(|(p, at)| start(p, at.min(limit), false)));
    }
    Ok(starts)
}
