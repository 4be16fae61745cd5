//! Tasks and time on the calling core.
//!
//! Except for [`unix_time_ms`], these panic on a thread that is not running a core.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;

use super::timers::{Sleep, Timers};

/// A future that stays on its core.
pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// Which share of a busy core a task gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Somebody is waiting for it.
    Request,
    /// It can wait. It must yield often, since requests run only when it does.
    Background,
}

/// What a real or simulated core provides.
pub(super) trait Scheduler {
    fn spawn(&self, priority: Priority, task: Task);
    /// Time since some fixed moment. Never goes back.
    fn now(&self) -> Duration;
    fn unix_time_ms(&self) -> i64 {
        system_time_ms()
    }
    fn random(&self) -> u64;
    fn timers(&self) -> &Rc<Timers>;
}

thread_local! {
    static SCHEDULER: RefCell<Option<Rc<dyn Scheduler>>> = const { RefCell::new(None) };
}

/// Makes `scheduler` the one that this thread's tasks use, or leaves the thread without one.
pub(super) fn install(scheduler: Option<Rc<dyn Scheduler>>) {
    SCHEDULER.set(scheduler);
}

fn scheduler() -> Rc<dyn Scheduler> {
    SCHEDULER.with_borrow(Clone::clone).expect("this thread is not running a core")
}

/// Runs `future` on this core until it ends or the core stops.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    scheduler().spawn(Priority::Request, Box::pin(future));
}

/// Like [`spawn`], at [`Priority::Background`].
pub fn spawn_background(future: impl Future<Output = ()> + 'static) {
    scheduler().spawn(Priority::Background, Box::pin(future));
}

/// The output of a task that runs whether or not this is awaited or dropped.
#[derive(Debug)]
pub struct Pending<T>(oneshot::Receiver<T>);

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // The task is dropped unfinished only when its core stops, and then so is the caller.
        match Pin::new(&mut self.0).poll(context) {
            Poll::Ready(Ok(output)) => Poll::Ready(output),
            _ => Poll::Pending,
        }
    }
}

/// Like [`spawn`], for a future whose output is wanted.
pub fn start<T: 'static>(future: impl Future<Output = T> + 'static) -> Pending<T> {
    start_at(Priority::Request, future)
}

/// Like [`start`], at any priority.
pub fn start_at<T: 'static>(
    priority: Priority,
    future: impl Future<Output = T> + 'static,
) -> Pending<T> {
    let (sender, receiver) = oneshot::channel();
    scheduler().spawn(priority, Box::pin(async move { drop(sender.send(future.await)) }));
    Pending(receiver)
}

/// Lets the core's other tasks run.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// The time since a fixed moment that all cores share. It never goes back.
pub fn now() -> Duration {
    scheduler().now()
}

/// The wall clock, in milliseconds since the Unix epoch. Works on any thread.
pub fn unix_time_ms() -> i64 {
    SCHEDULER.with_borrow(|core| core.as_ref().map_or_else(system_time_ms, |c| c.unix_time_ms()))
}

fn system_time_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}

/// A number that clients cannot predict.
pub fn random() -> u64 {
    scheduler().random()
}

/// Completes once [`now`] has reached `deadline`.
pub fn sleep_until(deadline: Duration) -> impl Future<Output = ()> + Unpin {
    Sleep::new(scheduler().timers().clone(), deadline)
}

/// Completes after `duration`.
pub fn sleep(duration: Duration) -> impl Future<Output = ()> + Unpin {
    sleep_until(now() + duration)
}

/// The output of `future`, or `None` if `deadline` comes first.
pub async fn timeout_at<T>(deadline: Duration, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = sleep_until(deadline) => None,
    }
}

/// Yields each time that some amount of work has been done.
#[derive(Debug)]
pub struct Quota {
    limit: usize,
    spent: usize,
}

impl Quota {
    /// `limit` is in whatever unit the caller counts its work in.
    pub fn new(limit: usize) -> Self {
        Self { limit, spent: 0 }
    }

    /// Counts some work, and yields if that reaches the limit.
    pub async fn spend(&mut self, amount: usize) {
        self.spent += amount;
        if self.spent >= self.limit {
            self.spent = 0;
            yield_now().await;
        }
    }
}
