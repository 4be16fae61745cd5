//! The real runtime: pinned threads, io_uring and direct I/O.
//!
//! Each core is a glommio executor, which pins the thread and shares it between task queues. Its
//! sockets and files go through a ring of our own, because that lets a turn of the loop submit all
//! its sends in one system call, and lets buffers outlive and leave the core that read them.

mod directory;
mod executor;
mod ring;
mod socket;

pub use directory::{Directory, DirectoryError};
pub use executor::{CoreError, CoreThread, start_core};
pub use socket::Socket;
