//! The bytes of a call that have arrived and still count against its window.
//!
//! The connection copies them here at once. Left with `h2`, each small frame would cost a large
//! queue entry and keep a whole read buffer alive.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use bytes::BytesMut;
use h2::RecvStream;

use super::status::Status;
use super::windows::NARROW_BYTES;

pub(super) struct Inbox {
    stream: RefCell<RecvStream>,
    bytes: RefCell<BytesMut>,
    /// The most that its buffer has held.
    peak_bytes: Cell<usize>,
    /// Set when no more will come.
    end: RefCell<Option<Result<(), Status>>>,
    reader: Cell<Option<Waker>>,
}

impl Inbox {
    pub(super) fn new(stream: RecvStream) -> Self {
        let (bytes, peak_bytes, end, reader) = Default::default();
        Self { stream: stream.into(), bytes, peak_bytes, end, reader }
    }

    /// Takes over what `h2` has read, and says how much that was.
    pub(super) fn fill(&self) -> usize {
        let (mut bytes, mut end) = (self.bytes.borrow_mut(), self.end.borrow_mut());
        let (mut context, before) = (Context::from_waker(Waker::noop()), bytes.len());
        while end.is_none()
            && let Poll::Ready(data) = self.stream.borrow_mut().poll_data(&mut context)
        {
            match data {
                Some(Ok(data)) => bytes.extend_from_slice(&data),
                Some(Err(error)) => *end = Some(Err(error.into())),
                None => *end = Some(Ok(())),
            }
            self.reader.take().into_iter().for_each(Waker::wake);
        }
        if bytes.len() > before {
            // `h2` holds back small window updates, and thinks again only at the next release.
            // Without this, a client could be left just short of finishing a message.
            self.release(0);
        }
        bytes.len() - before
    }

    /// Waits until `count` bytes are here. False if the client finishes with fewer.
    pub(super) async fn has(&self, count: usize) -> Result<bool, Status> {
        poll_fn(|context| match &*self.end.borrow() {
            _ if self.len() >= count => Poll::Ready(Ok(true)),
            Some(end) => Poll::Ready(end.clone().map(|()| false)),
            None => {
                self.reader.set(Some(context.waker().clone()));
                Poll::Pending
            }
        })
        .await
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.borrow().len()
    }

    pub(super) fn inspect<T>(&self, look: impl FnOnce(&[u8]) -> T) -> T {
        look(&self.bytes.borrow())
    }

    /// Removes `count` bytes, for which memory must be reserved, and lets the client send as many.
    pub(super) fn take(&self, count: usize) -> BytesMut {
        self.release(count);
        let mut bytes = self.bytes.borrow_mut();
        self.peak_bytes.update(|peak| peak.max(bytes.len()));
        let taken = bytes.split_to(count);
        if bytes.len() < NARROW_BYTES && self.peak_bytes.get() > 2 * NARROW_BYTES {
            // The call's window may be narrow from now on, and then nothing covers a wide buffer.
            *bytes = BytesMut::from(&bytes[..]);
            self.peak_bytes.set(0);
        }
        taken
    }

    fn release(&self, count: usize) {
        // It fails only for more than has arrived.
        let _ = self.stream.borrow_mut().flow_control().release_capacity(count);
    }
}
