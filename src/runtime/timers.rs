//! The deadlines that a core's tasks are waiting for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// A deadline, and a number that tells equal deadlines apart.
type Key = (Duration, u64);

#[derive(Default)]
pub(super) struct Timers {
    waiting: RefCell<BTreeMap<Key, Waker>>,
    created: Cell<u64>,
}

impl Timers {
    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.waiting.borrow().first_key_value().map(|((deadline, _), _)| *deadline)
    }

    /// Wakes the tasks whose deadlines are not after `now`.
    pub(super) fn fire(&self, now: Duration) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let due = self.waiting.borrow_mut().pop_first();
            due.into_iter().for_each(|(_, waker)| waker.wake());
        }
    }
}

pub(super) struct Sleep {
    timers: Rc<Timers>,
    key: Key,
    registered: bool,
}

impl Sleep {
    pub(super) fn new(timers: Rc<Timers>, deadline: Duration) -> Self {
        let key = (deadline, timers.created.replace(timers.created.get() + 1));
        Self { timers, key, registered: false }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let registered = std::mem::replace(&mut self.registered, true);
        let mut waiting = self.timers.waiting.borrow_mut();
        match waiting.get_mut(&self.key) {
            Some(waker) => waker.clone_from(context.waker()),
            None if registered => return Poll::Ready(()),
            None => drop(waiting.insert(self.key, context.waker().clone())),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.registered {
            let _waker = self.timers.waiting.borrow_mut().remove(&self.key);
        }
    }
}
