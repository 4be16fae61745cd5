//! Running the simulated machine for a while.

use std::time::Duration;

use fastrand::Rng;
use streamflow::runtime;
use streamflow::runtime::sim::{Operation, STEPS_MAX, Simulation, Stuck};

use crate::world::any_magnitude;

/// The broker's own timers never stop, so a hang shows as a phase that outlasts this.
const PHASE_DURATION_MAX: Duration = Duration::from_secs(600);
/// Around these, what is visible and what is durable differ most, and only for a few steps.
const TURNING_POINTS: &[Operation] =
    &[Operation::SyncDirectory, Operation::SyncFile, Operation::Remove];

/// How far a phase runs.
#[derive(Clone, Copy)]
pub enum Until {
    Done,
    Steps(u64),
    /// Until this many of the [`TURNING_POINTS`] have started.
    TurningPoints(u64),
}

impl Until {
    /// A moment in a phase that takes up to about 2^`step_bits` steps.
    pub fn some_moment(rng: &mut Rng, step_bits: u32) -> Self {
        let steps = any_magnitude(rng, step_bits - 4, step_bits);
        if rng.bool() { Self::Steps(steps) } else { Self::TurningPoints(1 + steps / 32) }
    }
}

/// The output of `future`, or `None` if it is cut short.
pub fn run_phase<T>(
    simulation: &Simulation,
    phase: &str,
    until: Until,
    future: impl Future<Output = T>,
) -> Option<T> {
    let (steps, turning_points) = match until {
        Until::Done => (STEPS_MAX, u64::MAX),
        Until::Steps(steps) => (steps, u64::MAX),
        Until::TurningPoints(count) => (STEPS_MAX, count),
    };
    let disk = simulation.disk();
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
    match (simulation.block_on_within(steps, run), until) {
        (Ok(output), _) => output,
        (Err(Stuck::StepLimit(_)), Until::Steps(_)) => None,
        (Err(stuck), _) => panic!("{phase}: {stuck}"),
    }
}
