//! What the simulated clients share, and what outlives the broker's crashes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use streamflow::broker::{Broker, BrokerError, PartitionRef, Topic};
use streamflow::runtime;

use crate::faults::Faults;
use crate::model::{Commits, Key, Records, Topics};

macro_rules! events {
    ($($name:ident,)*) => {
        /// Something that a run is meant to bring about. Counting them shows that it does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Event { $($name,)* }

        impl Event {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

events! {
    Kill,
    PowerLoss,
    CrashInRecovery,
    CrashInShutdown,
    CrashInCleaning,
    CleanShutdown,
    CoreCountChange,
    TopicDeleted,
    TopicConfigured,
    PartitionsAdded,
    BatchAcknowledged,
    BatchAboveSegmentSize,
    BatchRetriedAfterCrash,
    BatchRead,
    FetchWoken,
    FoundByTime,
    OffsetCommitted,
    Trimmed,
    Expired,
    CompactedAway,
    TombstoneGone,
    SizeChecked,
    Rewrite,
    RewriteInWindows,
    SegmentsMerged,
    DeadSegmentDropped,
    Compaction,
    SieveSpilled,
    SpaceReturned,
    IoErrorReported,
    IoErrorAtStart,
    Unhealthy,
    RefusedAsFull,
    NoSpaceAtStart,
    WritesResumed,
    DamageNamed,
    DamageNamedAtStart,
}

pub type Tally = BTreeMap<Event, u64>;

/// One partition of one version of a topic.
#[derive(Clone)]
pub struct Target {
    pub topic: Arc<Topic>,
    pub partition: i32,
}

impl Target {
    pub fn all_of(topic: &Arc<Topic>) -> impl Iterator<Item = Self> {
        (0..topic.partition_count as i32).map(|partition| Self { topic: topic.clone(), partition })
    }

    pub fn reference(&self) -> PartitionRef {
        self.topic.partition(self.partition).unwrap()
    }

    pub fn key(&self) -> Key {
        (self.topic.id, self.partition)
    }
}

#[derive(Default)]
pub struct World {
    pub topics: RefCell<Topics>,
    pub records: RefCell<Records>,
    pub commits: RefCell<Commits>,
    pub faults: Faults,
    pub tally: RefCell<Tally>,
    /// The running broker has been asked to shut down.
    pub stopping: Cell<bool>,
}

impl World {
    pub fn count(&self, event: Event) {
        *self.tally.borrow_mut().entry(event).or_default() += 1;
    }

    /// Every partition that the broker has now, once the model has agreed.
    pub fn targets(&self, broker: &Broker) -> Vec<Target> {
        let catalog = broker.catalog();
        self.topics.borrow_mut().observe(&catalog);
        catalog.topics().flat_map(Target::all_of).collect()
    }

    /// The start and end offsets that a partition has been seen to reach.
    pub fn known_extent(&self, key: Key) -> (i64, i64) {
        let records = self.records.borrow();
        (records.start_offset(key), records.end_offset(key))
    }

    pub fn show_start_offset(&self, broker: &Broker, key: Key, offset: i64) {
        let mut topics = self.topics.borrow_mut();
        topics.observe(&broker.catalog());
        if self.records.borrow_mut().show_start_offset(key, offset, topics.periods(key.0)) {
            self.count(Event::Expired);
        }
    }

    /// The answer, or `None` for an error that has an [excuse](Self::excuse).
    pub fn accept<T>(&self, outcome: Result<T, BrokerError>, target: Option<&Target>) -> Option<T> {
        outcome.inspect_err(|error| self.excuse(error, target)).ok()
    }

    /// Fails the run unless the clients or the disk gave cause for `error`.
    pub fn excuse(&self, error: &BrokerError, target: Option<&Target>) {
        let excused = match (error, target) {
            (BrokerError::ShuttingDown, _) => self.stopping.get(),
            (BrokerError::TopicDeleted, Some(target)) => {
                self.topics.borrow().may_be_deleted(&target.topic)
            }
            _ => self.faults.explain(error).inspect(|event| self.count(*event)).is_some(),
        };
        assert!(excused, "unexpected error for {:?}: {error}", target.map(Target::key));
    }
}

/// Every client has its own, so what it does next does not depend on who ran before it.
pub fn new_rng() -> Rng {
    Rng::with_seed(runtime::random())
}

/// A number below 2^`bits_max`, with each magnitude from 2^`bits_min` on about as likely.
pub fn any_magnitude(rng: &mut Rng, bits_min: u32, bits_max: u32) -> u64 {
    let bits = rng.u32(bits_min..=bits_max);
    rng.u64(..1 << bits)
}

/// Usually short, and now and then long enough for the broker to go idle.
pub async fn pause(rng: &mut Rng) {
    let bits_max = if rng.u8(..16) == 0 { 21 } else { 13 };
    runtime::sleep(Duration::from_micros(any_magnitude(rng, 4, bits_max))).await;
}
