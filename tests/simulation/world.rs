//! What the simulated clients share, and what outlives the broker's crashes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use streamflow::broker::{Broker, BrokerError, Topic};
use streamflow::runtime;

use crate::model::{Records, Topics};

/// Something that a run is meant to bring about. Counting them shows that it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Kill,
    PowerLoss,
    CrashInRecovery,
    CrashInShutdown,
    CleanShutdown,
    CoreCountChange,
    TopicDeleted,
    PartitionsAdded,
    BatchAcknowledged,
    BatchAboveSegmentSize,
    BatchRetriedAfterCrash,
    BatchRead,
    FetchWoken,
}

impl Event {
    pub const ALL: &[Self] = &[
        Self::Kill,
        Self::PowerLoss,
        Self::CrashInRecovery,
        Self::CrashInShutdown,
        Self::CleanShutdown,
        Self::CoreCountChange,
        Self::TopicDeleted,
        Self::PartitionsAdded,
        Self::BatchAcknowledged,
        Self::BatchAboveSegmentSize,
        Self::BatchRetriedAfterCrash,
        Self::BatchRead,
        Self::FetchWoken,
    ];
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

    pub fn key(&self) -> (u32, i32) {
        (self.topic.id, self.partition)
    }
}

#[derive(Default)]
pub struct World {
    pub topics: RefCell<Topics>,
    pub records: RefCell<Records>,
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

    /// Fails the run unless the clients themselves gave cause for `error`.
    pub fn excuse(&self, error: &BrokerError, target: Option<&Target>) {
        let excused = match (error, target) {
            (BrokerError::ShuttingDown, _) => self.stopping.get(),
            (BrokerError::TopicDeleted, Some(target)) => {
                self.topics.borrow().may_be_deleted(&target.topic)
            }
            _ => false,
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
