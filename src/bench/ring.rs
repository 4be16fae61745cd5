//! Sockets and one file write on an io_uring, for the generator and the ceiling alike.
//!
//! The ring owns every buffer that the kernel may touch, until the operation's [`Event`] hands it
//! back. Operations are only queued until [`Ring::wait`] submits them together.

use std::fs::File;
use std::io;
use std::mem;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::BytesMut;
use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};

use super::outbox::Outbox;

/// The most buffers that one system call takes.
pub(super) const BUFFERS_MAX: usize = 1024;
/// `IORING_RECVSEND_POLL_FIRST`: do not try a socket that is most likely empty.
const POLL_FIRST: u16 = 1;

// An operation's user data is its link's number, then two bits for one of these.
const RECEIVE: u64 = 0;
const SEND: u64 = 1;
const ACCEPT: u64 = 2;
const WRITE: u64 = 3;

pub(super) enum Event {
    /// The buffer that was given to [`Ring::receive`], with more bytes in it.
    Received { link: usize, inbox: BytesMut },
    /// The peer has gone.
    Closed,
    /// The listener has a new link.
    Accepted { link: usize },
    /// The buffers that were given to [`Ring::write_durably`] are on the device.
    Written { buffers: Vec<BytesMut> },
}

struct Link {
    socket: TcpStream,
    /// Present while a receive is in flight.
    inbox: Option<BytesMut>,
    queued: Outbox,
    /// Not empty while a send is in flight. `iovecs` and `message` describe what is left of it.
    sending: Outbox,
    sent_bytes: usize,
    iovecs: Vec<libc::iovec>,
    message: Box<libc::msghdr>,
}

pub(super) struct Ring {
    ring: IoUring,
    links: Vec<Link>,
    /// Links that may have something queued.
    unsent: Vec<usize>,
    listener: Option<TcpListener>,
    writing: Option<Vec<BytesMut>>,
    write_iovecs: Vec<libc::iovec>,
}

impl Ring {
    pub(super) fn new() -> anyhow::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_submit_all()
            .build(1024)
            .context("cannot set up io_uring, which must be allowed, on Linux 6.1 or later")?;
        let (links, unsent, write_iovecs) = Default::default();
        Ok(Self { ring, links, unsent, listener: None, writing: None, write_iovecs })
    }

    /// Takes a socket over. Links are numbered from 0, in the order that they are added.
    pub(super) fn add(&mut self, socket: TcpStream) -> io::Result<usize> {
        socket.set_nodelay(true)?;
        // SAFETY: null pointers and zero lengths make a valid `msghdr`.
        let message = Box::new(unsafe { mem::zeroed() });
        let (queued, sending, iovecs) = Default::default();
        let link = Link { socket, inbox: None, queued, sending, sent_bytes: 0, iovecs, message };
        self.links.push(link);
        Ok(self.links.len() - 1)
    }

    /// Adds every connection that `listener` gets.
    pub(super) fn listen(&mut self, listener: TcpListener) -> io::Result<()> {
        let accept = opcode::AcceptMulti::new(Fd(listener.as_raw_fd()));
        self.listener = Some(listener);
        self.push(accept.build(), 0, ACCEPT)
    }

    /// What is appended here is sent by the next [`Self::wait`].
    pub(super) fn outbox(&mut self, link: usize) -> &mut Outbox {
        let queued = &mut self.links[link].queued;
        if queued.is_empty() {
            self.unsent.push(link);
        }
        queued
    }

    /// Appends up to `bytes_max` to `inbox`, which must have room for at least one.
    pub(super) fn receive(
        &mut self,
        link: usize,
        inbox: BytesMut,
        bytes_max: usize,
    ) -> io::Result<()> {
        let Link { socket, inbox: slot, .. } = &mut self.links[link];
        assert!(slot.is_none(), "a link has one receive at a time");
        let flags = if inbox.is_empty() { POLL_FIRST } else { 0 };
        let room = slot.insert(inbox).spare_capacity_mut();
        let length = room.len().min(bytes_max) as u32;
        let receive = opcode::Recv::new(Fd(socket.as_raw_fd()), room.as_mut_ptr().cast(), length);
        self.push(receive.ioprio(flags).build(), link, RECEIVE)
    }

    /// Starts writing up to [`BUFFERS_MAX`] buffers, at once: submitted with other operations, the
    /// write would reach the device only after the last of them.
    pub(super) fn write_durably(
        &mut self,
        file: &File,
        position: u64,
        buffers: Vec<BytesMut>,
    ) -> io::Result<()> {
        assert!(self.writing.is_none(), "a ring has one write at a time");
        self.write_iovecs.clear();
        self.write_iovecs.extend(self.writing.insert(buffers).iter().map(|buffer| iovec(buffer)));
        let (iovecs, count) = (self.write_iovecs.as_ptr(), self.write_iovecs.len() as u32);
        let write = opcode::Writev::new(Fd(file.as_raw_fd()), iovecs, count);
        self.push(write.offset(position).rw_flags(libc::RWF_DSYNC).build(), 0, WRITE)?;
        self.ring.submit().map(drop)
    }

    /// Submits what is queued, waits up to `timeout` for a completion, and appends what happened.
    pub(super) fn wait(
        &mut self,
        timeout: Duration,
        events: &mut Vec<Event>,
    ) -> anyhow::Result<()> {
        for index in 0..self.unsent.len() {
            self.send_queued(self.unsent[index])?;
        }
        self.unsent.clear();
        let timeout = Timespec::from(timeout);
        match self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout)) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR)) => {
                return Err(error).context("cannot submit to io_uring");
            }
            _ => {}
        }
        loop {
            let Some(entry) = self.ring.completion().next() else { return Ok(()) };
            events.extend(self.complete(entry.user_data(), entry.result())?);
        }
    }

    fn complete(&mut self, user_data: u64, result: i32) -> anyhow::Result<Option<Event>> {
        let link = (user_data >> 2) as usize;
        let count = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        Ok(Some(match (user_data & 3, count) {
            (RECEIVE | SEND, Ok(0) | Err(_)) => Event::Closed,
            (RECEIVE, Ok(count)) => {
                let mut inbox = self.links[link].inbox.take().expect("a receive was in flight");
                // SAFETY: the kernel has filled that much of the spare capacity.
                unsafe { inbox.set_len(inbox.len() + count) };
                Event::Received { link, inbox }
            }
            (SEND, Ok(count)) => {
                self.links[link].sent_bytes += count;
                self.send_rest(link)?;
                return Ok(None);
            }
            (ACCEPT, count) => {
                count.context("cannot accept a connection")?;
                // SAFETY: the result of an accept is a new descriptor that nothing else owns.
                Event::Accepted { link: self.add(unsafe { TcpStream::from_raw_fd(result) })? }
            }
            (_, count) => {
                let buffers = self.writing.take().expect("a write was in flight");
                let length: usize = buffers.iter().map(BytesMut::len).sum();
                ensure!(count.context("cannot write")? == length, "the disk took part of a write");
                Event::Written { buffers }
            }
        }))
    }

    fn send_queued(&mut self, link: usize) -> io::Result<()> {
        let Link { queued, sending, .. } = &mut self.links[link];
        if !sending.is_empty() || queued.is_empty() {
            return Ok(());
        }
        mem::swap(queued, sending);
        self.send_rest(link)
    }

    fn send_rest(&mut self, link: usize) -> io::Result<()> {
        let Link { socket, sending, sent_bytes, iovecs, message, .. } = &mut self.links[link];
        let mut skip = *sent_bytes;
        let rest = sending.slices().filter_map(|slice| {
            let skipped = skip.min(slice.len());
            skip -= skipped;
            (skipped < slice.len()).then(|| iovec(&slice[skipped..]))
        });
        iovecs.clear();
        iovecs.extend(rest.take(BUFFERS_MAX));

        let socket = Fd(socket.as_raw_fd());
        let send = match iovecs[..] {
            [] => {
                sending.clear();
                *sent_bytes = 0;
                return self.send_queued(link);
            }
            [only] => opcode::Send::new(socket, only.iov_base.cast(), only.iov_len as u32).build(),
            _ => {
                (message.msg_iov, message.msg_iovlen) = (iovecs.as_mut_ptr(), iovecs.len() as _);
                opcode::SendMsg::new(socket, ptr::from_ref(&**message)).build()
            }
        };
        self.push(send, link, SEND)
    }

    fn push(&mut self, entry: squeue::Entry, link: usize, operation: u64) -> io::Result<()> {
        let entry = entry.user_data((link as u64) << 2 | operation);
        // SAFETY: an entry points only into heap memory that `self` owns and leaves alone until the
        // entry completes, and `drop` cancels every entry before that memory is freed.
        while unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.ring.submit()?;
        }
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let cancelled = self.ring.submitter().register_sync_cancel(None, CancelBuilder::any());
        if cancelled.is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            mem::forget(mem::take(&mut self.links));
        }
        // A write that the device has begun cannot be cancelled.
        mem::forget(self.writing.take());
    }
}

fn iovec(bytes: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
}
