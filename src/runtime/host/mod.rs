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

/// Whether this process has more memory than that, even after giving back what it has freed.
pub fn uses_more_than(size_bytes: usize) -> bool {
    // The kernel answers from counters, so this never blocks.
    let is_above = || {
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let page_count = sizes.split(' ').nth(1).and_then(|pages| pages.parse::<usize>().ok());
        page_count.is_some_and(|count| count * rustix::param::page_size() > size_bytes)
    };
    is_above() && {
        mimalloc::collect(true);
        is_above()
    }
}
