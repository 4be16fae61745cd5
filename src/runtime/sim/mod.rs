//! A simulated machine for tests, on which one seed decides everything.
//!
//! All its cores share the calling thread, so a test starts a shard with [`spawn`](super::spawn).
//! A run repeats exactly if the code under test takes time and randomness only from
//! [`runtime`](super): that rules out threads, `select!` without `biased`, and iterating over a map
//! with a random hasher.

mod device;
mod executor;
mod file;
mod image;
mod inode;
#[cfg(test)]
mod tests;
mod volume;

use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::task;
pub use device::{Operation, SimDisk};
use executor::Executor;
pub use executor::Stuck;

/// How many steps [`Simulation::block_on`] takes before it decides that tasks are going in circles.
pub const STEPS_MAX: u64 = 5_000_000;

/// A way for the process to end without warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// The machine stays up. Completed operations stay visible, but are no more durable than they
    /// were. Writes under way may land in part.
    Kill,
    /// The machine goes down. Each change that is not durable is kept, lost or torn.
    PowerLoss,
}

/// A clock, a scheduler and a disk. While it exists, it is this thread's runtime.
pub struct Simulation {
    executor: Rc<Executor>,
    disk: Arc<SimDisk>,
}

impl Simulation {
    /// A machine with no tasks and an empty disk. A thread can have one at a time.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let executor = Rc::new(Executor::new(rng.fork()));
        task::install(Some(executor.clone()));
        Self { executor, disk: Arc::new(SimDisk::new(rng.fork())) }
    }

    /// The data directory, which outlives crashes.
    pub fn disk(&self) -> Arc<SimDisk> {
        self.disk.clone()
    }

    /// Runs `future` among the spawned tasks until it ends. They go on at the next call.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T, Stuck> {
        self.block_on_within(STEPS_MAX, future)
    }

    /// Like [`Self::block_on`], but gives up after `steps` polls: the way to pick a crash's moment.
    pub fn block_on_within<T>(
        &self,
        steps: u64,
        future: impl Future<Output = T>,
    ) -> Result<T, Stuck> {
        self.executor.run(steps, future)
    }

    /// Drops every spawned task and closes every file. Destructors cannot reach the disk.
    pub fn crash(&self, crash: Crash) {
        self.disk.crash(crash, || self.executor.drop_tasks());
    }

    /// A digest of which task ran when. Two runs of a seed must agree on it.
    pub fn fingerprint(&self) -> u64 {
        self.executor.fingerprint()
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        self.crash(Crash::Kill);
        task::install(None);
    }
}
