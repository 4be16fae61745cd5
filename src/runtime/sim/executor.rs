//! Seeded scheduling under a virtual clock.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use rustc_hash::FxHasher;

use crate::runtime::task::{Priority, Scheduler, Task};
use crate::runtime::timers::Timers;

/// The wall clock when a simulation starts.
const START_UNIX_TIME_MS: i64 = 1_700_000_000_000;
/// Steps take time, so that timers fire among tasks that are always runnable.
const STEP_NS_MAX: u64 = 10_000;
/// A task is sometimes held back, as if its core were busy, for longer than most disk operations.
const STALL_US_MAX: u64 = 2_000;

type TaskId = u64;

/// Why a future did not end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stuck {
    /// Nothing can ever run again.
    #[error("deadlock: no task is runnable and no timer is set")]
    Deadlock,
    /// Tasks were still running.
    #[error("still running after {0} steps")]
    StepLimit(u64),
}

/// Sorted, so that the order of waking, which some channels pick at random, decides nothing.
#[derive(Default)]
struct Runnable(Mutex<Vec<TaskId>>);

impl Runnable {
    fn ids(&self) -> MutexGuard<'_, Vec<TaskId>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, id: TaskId) {
        let mut ids = self.ids();
        if let Err(index) = ids.binary_search(&id) {
            ids.insert(index, id);
        }
    }

    fn take_any(&self, rng: &mut Rng) -> Option<TaskId> {
        let mut ids = self.ids();
        let index = rng.choice(0..ids.len())?;
        Some(ids.remove(index))
    }
}

struct TaskWaker {
    id: TaskId,
    runnable: Arc<Runnable>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.runnable.insert(self.id);
    }
}

pub(super) struct Executor {
    rng: RefCell<Rng>,
    now: Cell<Duration>,
    timers: Rc<Timers>,
    /// Every spawned task but the one being polled.
    tasks: RefCell<BTreeMap<TaskId, (Task, Waker)>>,
    next_id: Cell<TaskId>,
    runnable: Arc<Runnable>,
    /// Tasks that are held back, and until when.
    stalled: RefCell<BTreeSet<(Duration, TaskId)>>,
    /// One step in this many is a stall.
    stall_odds: u32,
    history: RefCell<FxHasher>,
}

impl Executor {
    pub(super) fn new(mut rng: Rng) -> Self {
        Self {
            stall_odds: 1 << rng.u32(4..12),
            rng: RefCell::new(rng),
            now: Cell::default(),
            timers: Rc::default(),
            tasks: RefCell::default(),
            next_id: Cell::default(),
            runnable: Arc::default(),
            stalled: RefCell::default(),
            history: RefCell::default(),
        }
    }

    pub(super) fn run<T>(&self, steps: u64, future: impl Future<Output = T>) -> Result<T, Stuck> {
        let mut future = pin!(future);
        let (main, waker) = self.admit();
        for _ in 0..steps {
            let id = self.next_task().ok_or(Stuck::Deadlock)?;
            (id, self.now.get()).hash(&mut *self.history.borrow_mut());
            if id != main {
                self.poll_task(id);
            } else if let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                return Ok(output);
            }
        }
        Err(Stuck::StepLimit(steps))
    }

    pub(super) fn drop_tasks(&self) {
        // One at a time, because a destructor may spawn another.
        loop {
            let Some(task) = self.tasks.borrow_mut().pop_first() else { break };
            drop(task);
        }
        self.runnable.ids().clear();
        self.stalled.borrow_mut().clear();
    }

    pub(super) fn fingerprint(&self) -> u64 {
        self.history.borrow().finish()
    }

    /// Names a new task and makes it runnable.
    fn admit(&self) -> (TaskId, Waker) {
        let id = self.next_id.replace(self.next_id.get() + 1);
        self.runnable.insert(id);
        (id, Arc::new(TaskWaker { id, runnable: self.runnable.clone() }).into())
    }

    fn poll_task(&self, id: TaskId) {
        // A waker can outlive its task.
        let Some((mut task, waker)) = self.tasks.borrow_mut().remove(&id) else { return };
        if task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            self.tasks.borrow_mut().insert(id, (task, waker));
        }
    }

    /// Lets time pass until some task can run, and picks one.
    fn next_task(&self) -> Option<TaskId> {
        let step = Duration::from_nanos(self.rng.borrow_mut().u64(..STEP_NS_MAX));
        self.advance_to(self.now.get() + step);
        loop {
            let picked = self.runnable.take_any(&mut self.rng.borrow_mut());
            let Some(id) = picked else {
                self.advance_to(self.next_deadline()?);
                continue;
            };
            let mut rng = self.rng.borrow_mut();
            if rng.u32(..self.stall_odds) != 0 {
                return Some(id);
            }
            let until = self.now.get() + Duration::from_micros(rng.u64(..STALL_US_MAX));
            self.stalled.borrow_mut().insert((until, id));
        }
    }

    fn next_deadline(&self) -> Option<Duration> {
        let stall_end = self.stalled.borrow().first().map(|(until, _)| *until);
        stall_end.into_iter().chain(self.timers.next_deadline()).min()
    }

    fn advance_to(&self, now: Duration) {
        self.now.set(now);
        self.timers.fire(now);
        let mut stalled = self.stalled.borrow_mut();
        while let Some(&(_, id)) = stalled.first().filter(|(until, _)| *until <= now) {
            stalled.pop_first();
            self.runnable.insert(id);
        }
    }
}

impl Scheduler for Executor {
    /// Priorities are ignored: with several cores, any order can occur.
    fn spawn(&self, _: Priority, task: Task) {
        let (id, waker) = self.admit();
        self.tasks.borrow_mut().insert(id, (task, waker));
    }

    fn now(&self) -> Duration {
        self.now.get()
    }

    fn unix_time_ms(&self) -> i64 {
        START_UNIX_TIME_MS + self.now.get().as_millis() as i64
    }

    fn random(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }

    fn timers(&self) -> &Rc<Timers> {
        &self.timers
    }
}
