use std::cell::{Cell, RefCell};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use super::outcomes;
use crate::runtime::sim::{Crash, Simulation, Stuck};
use crate::runtime::{now, random, sleep, spawn, timeout_at, unix_time_ms, yield_now};

const HOUR: Duration = Duration::from_secs(3600);

fn order_of_three_tasks(simulation: &Simulation) -> Vec<u8> {
    let order = Rc::new(RefCell::new(Vec::new()));
    for task in 0..3 {
        let order = order.clone();
        spawn(async move { order.borrow_mut().push(task) });
    }
    simulation.block_on(sleep(HOUR)).unwrap();
    order.take()
}

#[test]
fn tasks_run_in_every_order() {
    assert_eq!(outcomes(order_of_three_tasks).len(), 6);
}

#[test]
fn a_seed_decides_the_run() {
    let run = |seed| {
        let simulation = Simulation::new(seed);
        (order_of_three_tasks(&simulation), random(), now(), simulation.fingerprint())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1).3, run(2).3);
}

#[test]
fn both_clocks_jump_to_the_next_deadline() {
    let simulation = Simulation::new(0);
    let start_ms = unix_time_ms();
    assert_eq!(simulation.block_on(timeout_at(HOUR, pending::<()>())), Ok(None));
    assert_eq!(now().as_secs(), 3600);
    assert_eq!((unix_time_ms() - start_ms) / 1000, 3600);
}

#[test]
fn waiting_for_nothing_is_a_deadlock() {
    let simulation = Simulation::new(0);
    spawn(sleep(HOUR));
    assert_eq!(simulation.block_on(pending::<()>()), Err(Stuck::Deadlock));
}

#[test]
fn a_spinning_task_meets_the_step_limit_and_starves_no_timer() {
    let simulation = Simulation::new(0);
    spawn(async {
        loop {
            yield_now().await;
        }
    });
    assert_eq!(simulation.block_on_within(100, pending::<()>()), Err(Stuck::StepLimit(100)));
    assert_eq!(simulation.block_on(sleep(Duration::from_millis(1))), Ok(()));
}

#[test]
fn a_crash_drops_tasks_and_what_their_destructors_spawn() {
    let simulation = Simulation::new(0);
    let ran = Rc::new(Cell::new(false));
    let guard = scopeguard::guard(ran.clone(), |ran| spawn(async move { ran.set(true) }));
    spawn(async move {
        let _guard = guard;
        sleep(2 * HOUR).await;
    });
    simulation.block_on(sleep(HOUR)).unwrap();
    simulation.crash(Crash::Kill);
    assert_eq!(Rc::strong_count(&ran), 1);
    assert_eq!(simulation.block_on(pending::<()>()), Err(Stuck::Deadlock));
    assert!(!ran.get() && now() < 2 * HOUR);
}
