//! A core's thread, and the loop that drives its ring.
//!
//! The loop is a task like any other, and the only place where the thread sleeps. To know when it
//! may, it sees every wake-up: each task is polled with a [`TaskWaker`] in place of glommio's.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::hash::BuildHasher;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::{Arc, LazyLock, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_queue::SegQueue;
use glommio::{Latency, LocalExecutorBuilder, Placement, Shares, TaskQueueHandle};
use io_uring::{opcode, types};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};
use slab::Slab;

use super::ring::Ring;
use crate::runtime::task::{self, Priority, Scheduler, Task, yield_now};
use crate::runtime::timers::Timers;

const REQUEST_SHARES: usize = 1000;
const BACKGROUND_SHARES: usize = 100;
/// glommio's timer must never fire. If it does just after being set, as it can on a busy machine,
/// glommio takes that for having no work and sleeps on its own rings, where nothing wakes it.
/// Queues change over without it, whenever a background task yields.
const PREEMPT_INTERVAL: Duration = Duration::from_secs(50 * 365 * 24 * 3600);
/// Tasks wake each other in short chains. Letting a chain finish gathers its I/O into one call.
const ROUNDS_PER_TURN_MAX: usize = 4;
/// A core is quiet if little more than its timers has run for this long.
const QUIET_INTERVAL: Duration = Duration::from_secs(5);
const QUIET_TURNS_MAX: u64 = 200;
const LOCKED_MEMORY_BYTES_MIN: u64 = 512 << 10;

/// Why a core could not start.
#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    /// The kernel, or a sandbox, does not allow io_uring.
    #[error(
        "io_uring is not available ({0}). It needs Linux 6.1 or later, the sysctl \
         kernel.io_uring_disabled at 0, and in a container a seccomp profile that allows \
         io_uring_setup, io_uring_enter and io_uring_register"
    )]
    Uring(io::Error),
    /// The rings do not fit in the memory that the process may lock.
    #[error(
        "the limit on locked memory is too low. Raise it to 512 KiB for each core, or more: \
         `ulimit -l`, LimitMEMLOCK= in a systemd unit, or --ulimit memlock= for a container"
    )]
    LockedMemory,
    /// Anything else.
    #[error("cannot start a core: {0}")]
    Other(String),
}

/// A running core.
#[derive(Debug)]
pub struct CoreThread(thread::JoinHandle<()>);

impl CoreThread {
    /// Waits until the core's main future has ended.
    pub fn join(self) {
        if let Err(panic) = self.0.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

/// Starts a thread pinned to `cpu` that runs the future `main` returns, and stops when that ends.
pub fn start_core<F>(
    cpu: usize,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<CoreThread, CoreError>
where
    F: Future<Output = ()> + 'static,
{
    let (report, started) = mpsc::channel();
    let body = move || match prepare(cpu) {
        Err(error) => drop(report.send(Err(error))),
        Ok((executor, ring, doorbell)) => {
            let _ = report.send(Ok(()));
            executor.run(run(ring, doorbell, main));
        }
    };
    let other = |error: &dyn std::error::Error| CoreError::Other(error.to_string());
    let thread = thread::Builder::new().name(format!("shard-cpu{cpu}")).spawn(body);
    let thread = thread.map_err(|error| other(&error))?;
    started.recv().map_err(|error| other(&error))??;
    Ok(CoreThread(thread))
}

fn prepare(cpu: usize) -> Result<(glommio::LocalExecutor, Ring, OwnedFd), CoreError> {
    if getrlimit(Resource::Memlock).current.is_some_and(|bytes| bytes < LOCKED_MEMORY_BYTES_MIN) {
        return Err(CoreError::LockedMemory);
    }
    let ring = Ring::new().map_err(|error| match error.kind() {
        io::ErrorKind::OutOfMemory => CoreError::LockedMemory,
        _ => CoreError::Uring(error),
    })?;
    let executor = LocalExecutorBuilder::new(Placement::Fixed(cpu))
        .io_memory(0)
        .preempt_timer(PREEMPT_INTERVAL)
        .make();
    let executor = executor.map_err(|error| CoreError::Other(error.to_string()))?;
    let doorbell = eventfd(0, EventfdFlags::CLOEXEC);
    Ok((executor, ring, doorbell.map_err(|error| CoreError::Other(error.to_string()))?))
}

async fn run<F: Future<Output = ()> + 'static>(
    ring: Ring,
    doorbell: OwnedFd,
    main: impl FnOnce() -> F,
) {
    let queue = |shares, name| {
        glommio::executor().create_task_queue(Shares::Static(shares), Latency::NotImportant, name)
    };
    let core = Rc::new(Core {
        ring: Rc::new(ring),
        timers: Rc::default(),
        inbox: Arc::new(Inbox { woken: SegQueue::new(), sleeping: false.into(), doorbell }),
        queues: [queue(REQUEST_SHARES, "requests"), queue(BACKGROUND_SHARES, "background")],
        tasks: RefCell::default(),
        runnable: Default::default(),
        parked_driver: Cell::default(),
        stopped: Cell::new(false),
        turn_count: Cell::new(0),
    });
    CORE.with(|slot| drop(slot.set(core.clone())));
    task::install(Some(core.clone()));

    task::spawn(answer_doorbell(core.clone()));
    task::spawn(release_memory_when_quiet(core.clone()));
    let main = main();
    task::spawn(async {
        main.await;
        current().stopped.set(true);
    });
    glommio::spawn_local_into(core.clone().drive(), core.queues[Priority::Request as usize])
        .expect("the queue exists")
        .await;
}

thread_local! {
    static CORE: OnceCell<Rc<Core>> = const { OnceCell::new() };
}

fn current() -> Rc<Core> {
    CORE.with(|core| core.get().cloned()).expect("this thread is not running a core")
}

/// The calling core's ring.
pub(super) fn ring() -> Rc<Ring> {
    current().ring.clone()
}

struct Core {
    ring: Rc<Ring>,
    timers: Rc<Timers>,
    inbox: Arc<Inbox>,
    /// By [`Priority`].
    queues: [TaskQueueHandle; 2],
    tasks: RefCell<Slab<TaskState>>,
    /// How many tasks are waiting to be polled, by [`Priority`].
    runnable: [Cell<usize>; 2],
    /// Set while the loop stands aside for one step of background work.
    parked_driver: Cell<Option<Waker>>,
    stopped: Cell<bool>,
    /// How many times tasks have run since this was last taken.
    turn_count: Cell<u64>,
}

struct TaskState {
    priority: Priority,
    runnable: bool,
    /// glommio's waker, from the first poll on. It never leaves this thread.
    waker: Option<Waker>,
}

/// How other threads wake a core's tasks.
struct Inbox {
    woken: SegQueue<usize>,
    sleeping: AtomicBool,
    doorbell: OwnedFd,
}

struct TaskWaker {
    id: usize,
    inbox: Arc<Inbox>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let woken_at_home = CORE.try_with(|core| {
            let home = core.get().filter(|core| Arc::ptr_eq(&core.inbox, &self.inbox));
            home.map(|core| core.wake(self.id)).is_some()
        });
        if woken_at_home != Ok(true) {
            self.inbox.woken.push(self.id);
            // Pairs with the fence in `Core::sleep`: one side always sees the other's store.
            fence(SeqCst);
            if self.inbox.sleeping.swap(false, SeqCst) {
                let _ = rustix::io::write(&self.inbox.doorbell, &1u64.to_ne_bytes());
            }
        }
    }
}

/// Keeps a read pending on the doorbell, so that ringing it ends the core's sleep.
async fn answer_doorbell(core: Rc<Core>) {
    let mut resources = (Box::new([0u8; 8]), core.inbox.clone());
    loop {
        let doorbell = types::Fd(core.inbox.doorbell.as_raw_fd());
        let read = opcode::Read::new(doorbell, resources.0.as_mut_ptr(), 8).build();
        // SAFETY: the resources own the boxed counter and the descriptor.
        (_, resources) = unsafe { core.ring.start(read, resources) }.await;
    }
}

/// The allocator returns freed memory only as it goes on allocating, which a quiet core does not.
async fn release_memory_when_quiet(core: Rc<Core>) {
    loop {
        task::sleep(QUIET_INTERVAL).await;
        if core.turn_count.take() <= QUIET_TURNS_MAX {
            mimalloc::collect(true);
        }
    }
}

impl Core {
    fn runnable(&self, priority: Priority) -> &Cell<usize> {
        &self.runnable[priority as usize]
    }

    fn has_runnable(&self, priority: Priority) -> bool {
        self.runnable(priority).get() > 0
    }

    fn is_idle(&self) -> bool {
        !self.has_runnable(Priority::Request) && !self.has_runnable(Priority::Background)
    }

    /// A waker can outlive its task. It then wakes nothing, or needlessly the next user of its id.
    fn wake(&self, id: usize) {
        let mut tasks = self.tasks.borrow_mut();
        if let Some(task) = tasks.get_mut(id).filter(|task| !task.runnable) {
            task.runnable = true;
            self.runnable(task.priority).update(|count| count + 1);
            task.waker.iter().for_each(Waker::wake_by_ref);
        }
    }

    fn poll_task(&self, id: usize, task: &mut Task, ours: &Waker, glommios: &Waker) -> Poll<()> {
        let priority = {
            let state = &mut self.tasks.borrow_mut()[id];
            state.waker.get_or_insert_with(|| glommios.clone());
            if std::mem::take(&mut state.runnable) {
                self.runnable(state.priority).update(|count| count - 1);
            }
            state.priority
        };
        let poll = task.as_mut().poll(&mut Context::from_waker(ours));
        if poll.is_ready() && self.tasks.borrow_mut().remove(id).runnable {
            self.runnable(priority).update(|count| count - 1);
        }
        if priority == Priority::Background {
            self.parked_driver.take().into_iter().for_each(Waker::wake);
            end_queue_turn();
        }
        poll
    }

    async fn drive(self: Rc<Self>) {
        while !self.stopped.get() {
            self.take_wakeups();
            if self.is_idle() {
                self.sleep();
                continue;
            }
            self.turn_count.update(|count| count + 1);
            self.run_tasks().await;
            self.take_wakeups();
            // An idle core submits as it goes to sleep, which saves a system call.
            if !self.is_idle() {
                self.ring.turn(Some(Duration::ZERO));
            }
        }
    }

    async fn run_tasks(&self) {
        if !self.has_runnable(Priority::Request) {
            let mut parked = false;
            return poll_fn(|context| {
                if std::mem::replace(&mut parked, true) {
                    return Poll::Ready(());
                }
                self.parked_driver.set(Some(context.waker().clone()));
                Poll::Pending
            })
            .await;
        }
        if self.has_runnable(Priority::Background) {
            end_queue_turn();
        }
        for _ in 0..ROUNDS_PER_TURN_MAX {
            yield_now().await;
            if !self.has_runnable(Priority::Request) {
                break;
            }
        }
    }

    fn take_wakeups(&self) {
        while let Some(id) = self.inbox.woken.pop() {
            self.wake(id);
        }
        self.timers.fire(self.now());
    }

    fn sleep(&self) {
        self.inbox.sleeping.store(true, SeqCst);
        fence(SeqCst);
        let patience = if self.inbox.woken.is_empty() {
            self.timers.next_deadline().map(|deadline| deadline.saturating_sub(self.now()))
        } else {
            Some(Duration::ZERO)
        };
        self.ring.turn(patience);
        self.inbox.sleeping.store(false, SeqCst);
    }
}

/// Makes glommio choose a queue by shares again once the running task returns.
fn end_queue_turn() {
    // The first poll marks the queue. The wake-up that goes with it is not wanted.
    let executor = glommio::executor();
    let marking = std::pin::pin!(executor.yield_task_queue_now());
    let _ = marking.poll(&mut Context::from_waker(Waker::noop()));
}

impl Scheduler for Core {
    fn spawn(&self, priority: Priority, mut task: Task) {
        let state = TaskState { priority, runnable: true, waker: None };
        let id = self.tasks.borrow_mut().insert(state);
        self.runnable(priority).update(|count| count + 1);
        let waker = Waker::from(Arc::new(TaskWaker { id, inbox: self.inbox.clone() }));
        let core = current();
        let task = poll_fn(move |context| core.poll_task(id, &mut task, &waker, context.waker()));
        glommio::spawn_local_into(task, self.queues[priority as usize])
            .expect("the queue exists")
            .detach();
    }

    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn random(&self) -> u64 {
        std::hash::RandomState::new().hash_one(())
    }

    fn timers(&self) -> &Rc<Timers> {
        &self.timers
    }
}
