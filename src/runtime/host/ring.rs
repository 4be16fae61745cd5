//! One core's io_uring, with a future for each operation.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes};
use io_uring::{IoUring, cqueue, opcode, squeue, types};
use slab::Slab;

const SUBMISSIONS_MAX: u32 = 512;
/// The user data of an operation whose result nobody wants.
const UNTRACKED: u64 = u64::MAX;

enum Operation {
    Running(Option<Waker>),
    Done(Outcome),
    /// Its future is gone, but the kernel may still be using these resources.
    Abandoned {
        _resources: Box<dyn Any>,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Outcome {
    result: i32,
    pub(super) flags: u32,
}

impl Outcome {
    pub(super) fn bytes(self) -> io::Result<usize> {
        usize::try_from(self.result).map_err(|_| io::Error::from_raw_os_error(-self.result))
    }
}

pub(super) struct Ring {
    uring: RefCell<IoUring>,
    operations: RefCell<Slab<Operation>>,
}

impl Ring {
    pub(super) fn new() -> io::Result<Self> {
        let uring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(SUBMISSIONS_MAX * 8)
            .build(SUBMISSIONS_MAX)?;
        Ok(Self { uring: RefCell::new(uring), operations: RefCell::default() })
    }

    /// Queues an operation for the next [`Self::turn`].
    ///
    /// # Safety
    /// `resources` must keep alive every descriptor and address in `entry`, also when it is moved.
    pub(super) unsafe fn start<T: Unpin + 'static>(
        self: &Rc<Self>,
        entry: squeue::Entry,
        resources: T,
    ) -> Completion<T> {
        let key = self.operations.borrow_mut().insert(Operation::Running(None));
        // SAFETY: the resources stay in the `Completion`, or else in the slab, until the kernel
        // has posted the result.
        unsafe { self.push(&entry.user_data(key as u64)) };
        Completion { ring: self.clone(), key, resources: Some(resources) }
    }

    /// # Safety
    /// Whatever `entry` points to must stay valid until it completes.
    unsafe fn push(&self, entry: &squeue::Entry) {
        // SAFETY: passed on to the caller.
        while unsafe { self.uring.borrow_mut().submission().push(entry) }.is_err() {
            self.enter(0, None);
        }
    }

    /// Submits what is queued and wakes the owners of what has completed. First waits up to
    /// `patience` for a completion, or without limit if that is `None`.
    pub(super) fn turn(&self, patience: Option<Duration>) {
        if patience != Some(Duration::ZERO) {
            self.enter(1, patience);
        } else if self.has_work() {
            self.enter(0, None);
        }
        while let Some(completion) = self.next_completion() {
            self.complete(&completion);
        }
    }

    fn has_work(&self) -> bool {
        let mut uring = self.uring.borrow_mut();
        let queue = uring.submission();
        !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
    }

    fn enter(&self, completions_min: u32, patience: Option<Duration>) {
        let mut uring = self.uring.borrow_mut();
        let result = if let Some(patience) = patience {
            let timespec = types::Timespec::from(patience);
            let arguments = types::SubmitArgs::new().timespec(&timespec);
            uring.submitter().submit_with_args(completions_min as usize, &arguments)
        } else {
            let queued = uring.submission().len() as u32;
            // Deferred completions are posted only when events are asked for, even none.
            let flags = io_uring::EnterFlags::GETEVENTS.bits();
            // SAFETY: no argument is passed, and the count is what the queue holds.
            unsafe { uring.submitter().enter::<()>(queued, completions_min, flags, None) }
        };
        if let Err(error) = result {
            let passing = [libc::EINTR, libc::ETIME, libc::EBUSY, libc::EAGAIN, libc::ENOMEM];
            let code = error.raw_os_error().unwrap_or_default();
            assert!(passing.contains(&code), "io_uring_enter failed: {error}");
        }
    }

    fn next_completion(&self) -> Option<cqueue::Entry> {
        self.uring.borrow_mut().completion().next()
    }

    fn complete(&self, completion: &cqueue::Entry) {
        if completion.user_data() == UNTRACKED {
            return;
        }
        let key = completion.user_data() as usize;
        let outcome = Outcome { result: completion.result(), flags: completion.flags() };
        let mut operations = self.operations.borrow_mut();
        let previous = std::mem::replace(&mut operations[key], Operation::Done(outcome));
        if matches!(previous, Operation::Abandoned { .. }) {
            operations.remove(key);
        }
        drop(operations);
        if let Operation::Running(Some(waker)) = previous {
            waker.wake();
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The kernel cancels what is left some time after the ring closes, and may write until then.
        std::mem::forget(self.operations.take());
    }
}

/// An operation under way. Dropping it cancels the operation, if it is not too late.
pub(super) struct Completion<T: Unpin + 'static> {
    ring: Rc<Ring>,
    key: usize,
    /// `None` once the outcome has been handed over.
    resources: Option<T>,
}

impl<T: Unpin> Future for Completion<T> {
    type Output = (Outcome, T);

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let mut operations = this.ring.operations.borrow_mut();
        if let Operation::Done(outcome) = operations[this.key] {
            let resources = this.resources.take().expect("polled after completion");
            operations.remove(this.key);
            return Poll::Ready((outcome, resources));
        }
        match &mut operations[this.key] {
            Operation::Running(Some(waker)) => waker.clone_from(context.waker()),
            operation => *operation = Operation::Running(Some(context.waker().clone())),
        }
        Poll::Pending
    }
}

impl<T: Unpin> Drop for Completion<T> {
    fn drop(&mut self) {
        let Some(resources) = self.resources.take() else { return };
        let mut operations = self.ring.operations.borrow_mut();
        if matches!(operations[self.key], Operation::Done(_)) {
            operations.remove(self.key);
            return;
        }
        operations[self.key] = Operation::Abandoned { _resources: Box::new(resources) };
        let cancel = opcode::AsyncCancel::new(self.key as u64).build().user_data(UNTRACKED);
        // SAFETY: a cancellation points to nothing. It cannot hit a later user of the key, because
        // submissions are taken in order.
        unsafe { self.ring.push(&cancel) };
    }
}

/// Describes as much of the first `bytes_max` of `buffers` as one operation can take.
pub(super) fn io_vectors(buffers: &[Bytes], mut bytes_max: usize) -> Vec<libc::iovec> {
    let vectors = buffers.iter().take(libc::UIO_MAXIOV as usize).map_while(|buffer| {
        let iov_len = (bytes_max > 0).then_some(buffer.len().min(bytes_max))?;
        bytes_max -= iov_len;
        Some(libc::iovec { iov_base: buffer.as_ptr().cast_mut().cast(), iov_len })
    });
    vectors.collect()
}

/// Removes the first `count` bytes from `buffers`.
pub(super) fn consume(buffers: &mut Vec<Bytes>, mut count: usize) {
    buffers.retain_mut(|buffer| {
        let step = count.min(buffer.len());
        buffer.advance(step);
        count -= step;
        !buffer.is_empty()
    });
}
