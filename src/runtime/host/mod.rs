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

/// The memory that this process has now, or 0 if the kernel does not say. No disk is involved.
pub fn resident_bytes() -> usize {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let page_count: Option<usize> = sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok());
    page_count.unwrap_or(0) * rustix::param::page_size()
}
