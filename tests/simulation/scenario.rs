//! One seed's story: a broker is started, worked and brought down, again and again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all, join3};
use streamflow::broker::{Broker, Settings};
use streamflow::runtime::sim::{Crash, Operation, Simulation};
use streamflow::runtime::{self, Pending, start};
use tokio::sync::Mutex;

use crate::admin::{TOPIC_NAMES, administer, change};
use crate::cleaning;
use crate::consumer::{audit_commits, commit};
use crate::faults::{AMPLE_RESERVE_BYTES, Fault, NOTICE_DELAY, check_health, squeeze};
use crate::machine::{Until, run_phase};
use crate::model::Intent;
use crate::offsets::{look_up, trim};
use crate::producer::Producer;
use crate::reader::{audit, browse};
use crate::world::{Event, Tally, World, any_magnitude, new_rng};

/// What a core may keep on the disk when there are no topics, besides half a segment. The cleaner
/// leaves up to seven small segments unmerged, each with 16 KiB of waste, 12 KiB of header and index,
/// and a block of the broker's own state. The checkpoint, layout and journal header count as an eighth.
const EMPTY_SHARD_BYTES_MAX: u64 = 8 * (32 << 10);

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
    fault: Option<Fault>,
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
    let fault = Fault::any(&mut rng);
    let settings = small_settings(&mut rng, fault);
    tracing::debug!("{fault:?} with {:?}", settings.storage);
    cleaning::SEEN.take();
    let mut scenario =
        Scenario { world: Rc::default(), producers, settings, fault, rng, simulation };
    let _ = scenario.play();
    scenario.outcome()
}

/// The broker refuses to start and names the damaged file, which ends the story.
struct Refusal;

/// Sizes at which a few kilobytes roll segments and overflow caches.
pub fn small_settings(rng: &mut Rng, fault: Option<Fault>) -> Settings {
    let mut settings = Settings::new(rng.usize(1..=3), 1 << 30).unwrap();
    settings.shard_bytes = 1 << rng.u32(17..=24);
    let storage = &mut settings.storage;
    storage.segment_bytes = 1 << rng.u32(14..=18);
    storage.tail_bytes = 1 << rng.u32(14..=20);
    storage.index_cache_bytes = 1 << rng.u32(10..=18);
    storage.read_cache_bytes = 1 << rng.u32(13..=20);
    storage.rewrite_bytes = 1 << rng.u32(12..=17);
    storage.cleaning_delay = Duration::from_millis(1 << rng.u32(5..=10));
    storage.disk_reserve_bytes = match fault {
        Some(Fault::DownToReserve) => AMPLE_RESERVE_BYTES,
        _ => storage.segment_bytes as u64 * rng.u64(..=4),
    };
    settings
}

impl Scenario {
    fn play(&mut self) -> Result<(), Refusal> {
        for _ in 0..self.rng.u32(1..=6) {
            if self.rng.u8(..4) == 0 {
                self.interrupt_recoveries()?;
            }
            self.live()?;
            self.crash_somehow();
        }
        self.settle()
    }

    /// Crashes one recovery after another. Some faults show only when a kill leaves a change
    /// unflushed, the next start builds on it, and then the power fails.
    fn interrupt_recoveries(&mut self) -> Result<(), Refusal> {
        for _ in 0..any_magnitude(&mut self.rng, 1, 6) {
            self.maybe_change_cores(2);
            self.maybe_start_failing(2);
            let until = Until::some_moment(&mut self.rng, 9);
            self.try_recovery(until)?;
            self.crash_somehow();
        }
        Ok(())
    }

    /// Runs a broker up to the moment of its end: at work, idle, or shutting down.
    fn live(&mut self) -> Result<(), Refusal> {
        self.maybe_change_cores(5);
        self.maybe_start_failing(4);
        let broker = self.recover()?;
        self.maybe_start_failing(2);
        let mut clients = join_all(self.start_clients(&broker));
        let wants_damage = self.fault == Some(Fault::FlippedBit) && !self.world.faults.is_damaged();
        let until = if wants_damage { Until::Done } else { self.end_or_moment(3, 12) };
        let finished = self.run_phase("the clients", until, &mut clients).is_some();
        if finished {
            self.run_phase("the health check", Until::Done, check_health(&self.world, &broker));
        }
        if wants_damage && self.rng.bool() {
            self.damage();
            if self.rng.bool() {
                return Ok(());
            }
        }
        if finished && self.rng.bool() {
            let until = self.end_or_moment(2, 9);
            self.run_phase("idling", until, runtime::sleep(NOTICE_DELAY));
        }
        if self.rng.u8(..4) == 0 {
            let until = self.end_or_moment(2, 7);
            let clients = async {
                if !finished {
                    clients.await;
                }
            };
            self.shut_down(&broker, until, clients);
        }
        Ok(())
    }

    /// Waits until every commit is vouched for, since until then damage passes for a torn write.
    fn damage(&mut self) {
        let disk = self.simulation.disk();
        self.run_phase("coming to rest", Until::Done, async {
            let next_write = || disk.next_start(&[Operation::WriteDurably]);
            while runtime::timeout_at(runtime::now() + NOTICE_DELAY, next_write()).await.is_some() {
            }
        });
        self.world.faults.flip_bit(&disk, &mut self.rng);
    }

    fn maybe_start_failing(&mut self, odds: u8) {
        if self.fault == Some(Fault::IoErrors) && self.rng.u8(..odds) == 0 {
            self.world.faults.start_failing(&self.simulation.disk());
        }
    }

    fn maybe_change_cores(&mut self, odds: u8) {
        if self.rng.u8(..odds) == 0 {
            self.settings.shard_count = 1 + (self.settings.shard_count + self.rng.usize(..2)) % 3;
            self.world.count(Event::CoreCountChange);
        }
    }

    /// Has the producers settle every open batch, and reads all back before and after a last crash.
    fn settle(&mut self) -> Result<(), Refusal> {
        self.world.faults.give_room(&self.simulation.disk());
        self.world.faults.note_crash(&self.simulation.disk());
        for is_last in [false, true] {
            let broker = self.recover()?;
            self.run_phase("the last retries and reads", Until::Done, async {
                for producer in &self.producers {
                    producer.lock().await.produce(&self.world, &broker, 0).await;
                }
                audit(&self.world, &broker, true).await;
                audit_commits(&self.world, &broker).await;
            });
            if is_last && !self.world.faults.is_damaged() && self.rng.bool() {
                self.run_phase("emptying", Until::Done, self.empty(&broker));
            }
            self.crash(Crash::PowerLoss);
        }
        Ok(())
    }

    /// Deletes every topic, and waits for the space to come back.
    async fn empty(&self, broker: &Broker) {
        for topic in broker.catalog().topics() {
            change(&self.world, broker, &topic.name, Intent::Delete).await;
        }
        let (disk, storage) = (self.simulation.disk(), self.settings.storage);
        runtime::sleep(NOTICE_DELAY + 8 * storage.cleaning_delay).await;
        let sizes = disk.file_names().into_iter().map(|n| (disk.contents(&n).unwrap().len(), n));
        let sizes: Vec<_> = sizes.collect();
        // What recovery cut off is kept for the operator.
        let cuts = sizes.iter().filter(|(_, name)| name.contains(".cut-"));
        let used_bytes = disk.used_bytes() - cuts.map(|(size, _)| *size as u64).sum::<u64>();
        let shard_bytes = EMPTY_SHARD_BYTES_MAX + storage.segment_bytes as u64 / 2;
        let bound_bytes = self.settings.shard_count as u64 * shard_bytes;
        assert!(used_bytes <= bound_bytes, "{used_bytes} bytes stay, not {bound_bytes}: {sizes:?}");
        self.world.count(Event::SpaceReturned);
    }

    /// The end of a phase one time in `odds`, and otherwise some moment in it.
    fn end_or_moment(&mut self, odds: u8, step_bits: u32) -> Until {
        let moment = Until::some_moment(&mut self.rng, step_bits);
        if self.rng.u8(..odds) == 0 { Until::Done } else { moment }
    }

    fn run_phase<T>(
        &self,
        phase: &str,
        until: Until,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        run_phase(&self.simulation, phase, until, future)
    }

    /// Starts a broker, a second time if the disk has to be put right first.
    fn recover(&mut self) -> Result<Broker, Refusal> {
        if let Some(broker) = self.try_recovery(Until::Done)? {
            return Ok(broker);
        }
        self.world.faults.give_room(&self.simulation.disk());
        self.crash_somehow();
        Ok(self.try_recovery(Until::Done)?.expect("nothing is in the way"))
    }

    fn try_recovery(&self, until: Until) -> Result<Option<Broker>, Refusal> {
        let disk = self.simulation.disk();
        tracing::debug!("starting {} cores on {:?}", self.settings.shard_count, disk.file_names());
        self.world.stopping.set(false);
        let (shards, started) = Broker::start(self.settings.clone(), disk);
        shards.into_iter().for_each(|shard| runtime::spawn(shard.run()));
        let event = match self.run_phase("recovery", until, started) {
            Some(Ok(broker)) => {
                self.world.topics.borrow_mut().restart(&broker.catalog());
                self.world.records.borrow_mut().restart();
                return Ok(Some(broker));
            }
            Some(Err(error)) => {
                let event = self.world.faults.explain_failed_start(&error);
                event.unwrap_or_else(|| panic!("the broker does not start: {error}"))
            }
            None => Event::CrashInRecovery,
        };
        self.world.count(event);
        if event == Event::DamageNamedAtStart { Err(Refusal) } else { Ok(None) }
    }

    /// Starts the clients, each as a task of its own.
    fn start_clients(&mut self, broker: &Broker) -> Vec<Pending<()>> {
        let (rng, mut clients) = (&mut self.rng, Vec::new());
        let handles = || (self.world.clone(), broker.clone());
        for name in TOPIC_NAMES {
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
            clients.push(start(async move { audit(&world, &broker, false).await }));
        }
        let ((world, broker), rounds) = (handles(), [rng.u32(..8), rng.u32(..3), rng.u32(..6)]);
        clients.push(start(async move {
            let commits = async {
                audit_commits(&world, &broker).await;
                commit(&world, &broker, rounds[0]).await;
            };
            join3(commits, trim(&world, &broker, rounds[1]), look_up(&world, &broker, rounds[2]))
                .await;
        }));
        if let Some(fault @ (Fault::DownToReserve | Fault::NoSpace)) = self.fault {
            let ((world, broker), disk) = (handles(), self.simulation.disk());
            let producer = self.producers[0].clone();
            clients.push(start(async move {
                squeeze(&world, &broker, &disk, fault).await;
                producer.lock().await.produce(&world, &broker, 2).await;
                world.count(Event::WritesResumed);
            }));
        }
        clients
    }

    fn shut_down(&self, broker: &Broker, until: Until, clients: impl Future<Output = ()>) {
        tracing::debug!("shutting down");
        self.world.stopping.set(true);
        match self.run_phase("the shutdown", until, join(broker.shutdown(), clients)) {
            Some((Ok(()), ())) => self.world.count(Event::CleanShutdown),
            Some((Err(error), ())) => self.world.excuse(&error, None),
            None => self.world.count(Event::CrashInShutdown),
        }
    }

    fn crash_somehow(&mut self) {
        let crash = if self.rng.bool() { Crash::Kill } else { Crash::PowerLoss };
        self.crash(crash);
    }

    fn crash(&self, crash: Crash) {
        let disk = self.simulation.disk();
        tracing::debug!("{crash:?} with {:?}", disk.file_names());
        if disk.file_names().iter().any(|name| name.ends_with(".sorted.tmp")) {
            self.world.count(Event::CrashInCleaning);
        }
        self.simulation.crash(crash);
        self.world.faults.note_crash(&disk);
        self.world.count(if crash == Crash::Kill { Event::Kill } else { Event::PowerLoss });
    }

    fn outcome(&self) -> Outcome {
        let (disk, mut files) = (self.simulation.disk(), DefaultHasher::new());
        for name in disk.file_names() {
            (disk.contents(&name).map(|bytes| crc32c::crc32c(&bytes)), name).hash(&mut files);
        }
        cleaning::SEEN.take().into_iter().for_each(|event| self.world.count(event));
        let (tally, schedule) = (self.world.tally.take(), self.simulation.fingerprint());
        Outcome { tally, schedule, files: files.finish() }
    }
}
