//! A TCP connection on the calling core's ring.

use std::cell::Cell;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use io_uring::{cqueue, opcode, types};

use super::ring::{Ring, consume, io_vectors};

/// Waits for data before trying to receive, which saves an attempt that is sure to fail.
const IORING_RECVSEND_POLL_FIRST: u16 = 1;

/// One receive and one send can be under way at a time. Dropping either loses bytes, so it is
/// only for closing the connection.
pub struct Socket {
    ring: Rc<Ring>,
    stream: Rc<TcpStream>,
    /// The last receive left nothing behind.
    drained: Cell<bool>,
}

impl Socket {
    /// Moves a connection to the calling core.
    pub fn adopt(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        // A peer that lost power would otherwise keep its connection for ever.
        rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
        let ring = super::executor::ring();
        Ok(Self { ring, stream: Rc::new(stream), drained: Cell::new(false) })
    }

    /// The address that the peer has reached, and its own.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.stream.local_addr()?, self.stream.peer_addr()?))
    }

    fn fd(&self) -> types::Fd {
        types::Fd(self.stream.as_raw_fd())
    }

    /// Adds between one byte and `bytes_max` to `buffer`, within its capacity, and says how many.
    /// The end of the stream is [`io::ErrorKind::UnexpectedEof`].
    pub async fn receive(&self, buffer: &mut BytesMut, bytes_max: usize) -> io::Result<usize> {
        let mut owned = std::mem::take(buffer);
        let spare = owned.spare_capacity_mut();
        let length = spare.len().min(bytes_max) as u32;
        let entry = opcode::Recv::new(self.fd(), spare.as_mut_ptr().cast(), length)
            .ioprio(if self.drained.get() { IORING_RECVSEND_POLL_FIRST } else { 0 })
            .build();
        // SAFETY: the resources own the buffer's heap memory and the descriptor.
        let started = unsafe { self.ring.start(entry, (owned, self.stream.clone())) };
        let (outcome, (owned, _)) = started.await;
        *buffer = owned;
        self.drained.set(!cqueue::sock_nonempty(outcome.flags));
        let received = outcome.bytes()?;
        if received == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the kernel has written this many bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + received) };
        Ok(received)
    }

    /// Sends up to `bytes_max` from the front of `buffers`, removes them, and says how many.
    pub async fn send(&self, buffers: &mut Vec<Bytes>, bytes_max: usize) -> io::Result<usize> {
        let owned = std::mem::take(buffers);
        let mut message = None;
        let entry = if let [only] = &owned[..] {
            opcode::Send::new(self.fd(), only.as_ptr(), only.len().min(bytes_max) as u32)
                .flags(libc::MSG_NOSIGNAL)
                .build()
        } else {
            let mut vectors = io_vectors(&owned, bytes_max);
            // SAFETY: all zeros is a valid `msghdr`, with no address and no control data.
            let mut header: Box<libc::msghdr> = Box::new(unsafe { std::mem::zeroed() });
            header.msg_iov = vectors.as_mut_ptr();
            header.msg_iovlen = vectors.len() as _;
            let (header, _) = message.insert((header, vectors));
            opcode::SendMsg::new(self.fd(), &raw const **header)
                .flags(libc::MSG_NOSIGNAL as u32)
                .build()
        };
        // SAFETY: the resources own the buffers, the boxed header, its vectors and the descriptor.
        let started = unsafe { self.ring.start(entry, (owned, message, self.stream.clone())) };
        let (outcome, (owned, ..)) = started.await;
        *buffers = owned;
        outcome.bytes().inspect(|&sent| consume(buffers, sent))
    }

    /// Waits until the kernel holds `bytes` that have not been received, or as many as it will
    /// hold, or the connection has ended.
    pub async fn arrived(&self, bytes: usize) -> io::Result<()> {
        self.set_receive_low_water(bytes.try_into().unwrap_or(i32::MAX))?;
        self.ready(libc::POLLIN).await?;
        self.set_receive_low_water(1)
    }

    fn set_receive_low_water(&self, bytes: i32) -> io::Result<()> {
        let (fd, value) = (self.stream.as_raw_fd(), (&raw const bytes).cast());
        // SAFETY: the option takes an `int`, and that is what the pointer and length describe.
        let result = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, 4) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Waits until the kernel has room for a send, and says about how much it will take at once.
    pub async fn room_to_send(&self) -> io::Result<usize> {
        self.ready(libc::POLLOUT).await?;
        // A writable socket has a third of its buffer free, which also holds some bookkeeping.
        Ok(rustix::net::sockopt::socket_send_buffer_size(&self.stream)? / 4)
    }

    async fn ready(&self, events: i16) -> io::Result<()> {
        let entry = opcode::PollAdd::new(self.fd(), events as u32).build();
        // SAFETY: the resources own the descriptor, and the entry points to nothing else.
        unsafe { self.ring.start(entry, self.stream.clone()) }.await.0.bytes().map(drop)
    }

    /// Whether bytes have arrived that no receive has taken.
    pub fn has_unread(&self) -> bool {
        rustix::io::ioctl_fionread(&self.stream).is_ok_and(|bytes| bytes > 0)
    }

    /// Tells the peer that nothing more will be sent.
    pub fn finish_sending(&self) {
        // It fails only if the connection is gone already.
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}
