//! One seed's story: a broker is started, worked and brought down, again and again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use streamflow::broker::{Broker, Settings};
use streamflow::runtime::sim::{Crash, Operation, STEPS_MAX, Simulation, Stuck};
use streamflow::runtime::{self, Pending, start};
use tokio::sync::Mutex;

use crate::admin::administer;
use crate::producer::Producer;
use crate::reader::{audit, browse};
use crate::world::{Event, Tally, World, any_magnitude, new_rng};

const TOPIC_NAMES: [&str; 3] = ["a", "b", "c"];
/// The broker's own timers never stop, so a hang shows as a phase that outlasts this.
const PHASE_DURATION_MAX: Duration = Duration::from_secs(600);
/// Around these, what is visible and what is durable differ most, and only for a few steps.
const TURNING_POINTS: &[Operation] =
    &[Operation::SyncDirectory, Operation::SyncFile, Operation::Remove];

/// How far a phase runs.
#[derive(Clone, Copy)]
enum Until {
    Done,
    Steps(u64),
    /// Until this many of the [`TURNING_POINTS`] have started.
    TurningPoints(u64),
}

/// Enough about a run to tell it from any other.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub tally: Tally,
    schedule: u64,
    files: u64,
}

struct Scenario {
    world: Rc<World>,
    producers: Vec<Rc<Mutex<Producer>>>,
    settings: Settings,
    rng: Rng,
    simulation: Simulation,
}

/// Panics if the broker breaks a promise. The disk lies about the flushes in `lying`.
pub fn run(seed: u64, lying: &[Operation]) -> Outcome {
    let simulation = Simulation::new(seed);
    simulation.disk().lie_about(lying);
    let mut rng = new_rng();
    let producers = (0..rng.usize(1..=4)).map(|number| Producer::new(number, rng.bool()));
    let producers = producers.map(|producer| Rc::new(Mutex::new(producer))).collect();
    let settings = small_settings(&mut rng);
    let mut scenario = Scenario { world: Rc::default(), producers, settings, rng, simulation };

    for _ in 0..scenario.rng.u32(1..=8) {
        if scenario.rng.u8(..3) == 0 {
            scenario.interrupt_recoveries();
        }
        scenario.live();
        scenario.crash_somehow();
    }
    scenario.settle();
    scenario.outcome()
}

/// Sizes at which a few kilobytes roll segments and overflow caches.
fn small_settings(rng: &mut Rng) -> Settings {
    let mut settings = Settings::new(rng.usize(1..=3), 1 << 30).unwrap();
    settings.shard_bytes = 1 << rng.u32(17..=24);
    let storage = &mut settings.storage;
    storage.segment_bytes = 1 << rng.u32(14..=18);
    storage.tail_bytes = 1 << rng.u32(14..=20);
    storage.index_cache_bytes = 1 << rng.u32(10..=18);
    storage.read_cache_bytes = 1 << rng.u32(13..=20);
    settings
}

impl Scenario {
    /// Crashes one recovery after another. Some faults show only when a kill leaves a change
    /// unflushed, the next start builds on it, and then the power fails.
    fn interrupt_recoveries(&mut self) {
        for _ in 0..any_magnitude(&mut self.rng, 1, 6) {
            self.maybe_change_cores(2);
            let until = self.some_moment(9);
            if self.recover(until).is_none() {
                self.world.count(Event::CrashInRecovery);
            }
            self.crash_somehow();
        }
    }

    /// Runs a broker up to the moment of its end: at work, idle, or shutting down.
    fn live(&mut self) {
        self.maybe_change_cores(5);
        let broker = self.recover(Until::Done).unwrap();
        let mut clients = join_all(self.start_clients(&broker));
        let until = if self.rng.u8(..4) == 0 { Until::Done } else { self.some_moment(12) };
        let finished = self.run_phase("the clients", until, &mut clients).is_some();
        if finished && self.rng.bool() {
            self.run_phase("idling", Until::Done, runtime::sleep(Duration::from_millis(1600)));
        }
        if self.rng.u8(..4) == 0 {
            let until = if self.rng.bool() { self.some_moment(7) } else { Until::Done };
            let clients = async {
                if !finished {
                    clients.await;
                }
            };
            self.shut_down(&broker, until, clients);
        }
    }

    fn maybe_change_cores(&mut self, odds: u8) {
        if self.rng.u8(..odds) == 0 {
            self.settings.shard_count = 1 + (self.settings.shard_count + self.rng.usize(..2)) % 3;
            self.world.count(Event::CoreCountChange);
        }
    }

    /// Has the producers settle every open batch, and reads all back before and after a last crash.
    fn settle(&mut self) {
        for _ in 0..2 {
            let broker = self.recover(Until::Done).unwrap();
            self.run_phase("the last retries and reads", Until::Done, async {
                for producer in &self.producers {
                    producer.lock().await.produce(&self.world, &broker, 0).await;
                }
                audit(&self.world, &broker).await;
            });
            self.crash(Crash::PowerLoss);
        }
    }

    /// A moment in a phase that takes up to about 2^`step_bits` steps.
    fn some_moment(&mut self, step_bits: u32) -> Until {
        let steps = any_magnitude(&mut self.rng, step_bits - 4, step_bits);
        if self.rng.bool() { Until::Steps(steps) } else { Until::TurningPoints(1 + steps / 32) }
    }

    /// The output of `future`, or `None` if it is cut short.
    fn run_phase<T>(
        &self,
        phase: &str,
        until: Until,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let (steps, turning_points) = match until {
            Until::Done => (STEPS_MAX, u64::MAX),
            Until::Steps(steps) => (steps, u64::MAX),
            Until::TurningPoints(count) => (STEPS_MAX, count),
        };
        let disk = self.simulation.disk();
        let interruption = async {
            for _ in 0..turning_points {
                disk.next_start(TURNING_POINTS).await;
            }
        };
        let run = async {
            tokio::select! {
                biased;
                output = future => Some(output),
                () = interruption => None,
                () = runtime::sleep(PHASE_DURATION_MAX) => panic!("{phase} hung"),
            }
        };
        match (self.simulation.block_on_within(steps, run), until) {
            (Ok(output), _) => output,
            (Err(Stuck::StepLimit(_)), Until::Steps(_)) => None,
            (Err(stuck), _) => panic!("{phase}: {stuck}"),
        }
    }

    fn recover(&self, until: Until) -> Option<Broker> {
        let disk = self.simulation.disk();
        tracing::debug!("starting {} cores on {:?}", self.settings.shard_count, disk.file_names());
        self.world.stopping.set(false);
        let (shards, started) = Broker::start(self.settings.clone(), disk);
        shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
        let started = self.run_phase("recovery", until, started)?;
        let broker = started.unwrap_or_else(|error| panic!("the broker does not start: {error}"));
        self.world.topics.borrow_mut().restart(&broker.catalog());
        Some(broker)
    }

    /// Starts the clients, each as a task of its own.
    fn start_clients(&mut self, broker: &Broker) -> Vec<Pending<()>> {
        let (rng, mut clients) = (&mut self.rng, Vec::new());
        let handles = || (self.world.clone(), broker.clone());
        for name in TOPIC_NAMES {
            // The first topic is never deleted, so that some records grow old.
            let changes_max = if name != TOPIC_NAMES[0] && rng.bool() { 2 } else { 0 };
            let (world, broker) = handles();
            clients
                .push(start(async move { administer(&world, &broker, name, changes_max).await }));
        }
        for producer in self.producers.clone() {
            let ((world, broker), rounds) = (handles(), rng.u32(..20));
            clients.push(start(async move {
                producer.lock().await.produce(&world, &broker, rounds).await;
            }));
        }
        for _ in 0..rng.u32(..=3) {
            let ((world, broker), rounds) = (handles(), rng.u32(..20));
            clients.push(start(async move { browse(&world, &broker, rounds).await }));
        }
        if rng.u8(..3) == 0 {
            let (world, broker) = handles();
            clients.push(start(async move { audit(&world, &broker).await }));
        }
        clients
    }

    fn shut_down(&self, broker: &Broker, until: Until, clients: impl Future<Output = ()>) {
        tracing::debug!("shutting down");
        self.world.stopping.set(true);
        match self.run_phase("the shutdown", until, join(broker.shutdown(), clients)) {
            Some((Ok(()), ())) => self.world.count(Event::CleanShutdown),
            Some((Err(error), ())) => panic!("the shutdown failed: {error}"),
            None => self.world.count(Event::CrashInShutdown),
        }
    }

    fn crash_somehow(&mut self) {
        let crash = if self.rng.bool() { Crash::Kill } else { Crash::PowerLoss };
        self.crash(crash);
    }

    fn crash(&self, crash: Crash) {
        tracing::debug!("{crash:?} with {:?}", self.simulation.disk().file_names());
        self.simulation.crash(crash);
        self.world.count(if crash == Crash::Kill { Event::Kill } else { Event::PowerLoss });
    }

    fn outcome(&self) -> Outcome {
        let (disk, mut files) = (self.simulation.disk(), DefaultHasher::new());
        for name in disk.file_names() {
            (disk.contents(&name).map(|bytes| crc32c::crc32c(&bytes)), name).hash(&mut files);
        }
        let (tally, schedule) = (self.world.tally.take(), self.simulation.fingerprint());
        Outcome { tally, schedule, files: files.finish() }
    }
}
