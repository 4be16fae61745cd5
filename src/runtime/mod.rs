//! Tasks, time, files and sockets: all that the broker needs from the machine.
//!
//! Storage and broker code calls only what is here, so it runs unchanged on the real cores of
//! [`host`] and on the simulated ones of [`sim`]. Buffers are owned by the operation that uses them.
//! Any task can be woken from any thread, so ordinary channels serve as cross-core queues.

mod budget;
mod buffer;
mod disk;
pub mod host;
pub mod sim;
mod task;
mod timers;

pub use budget::{Budget, Reservation};
pub use buffer::{BLOCK_BYTES, aligned_buffer, pad_to_block};
pub use disk::{Disk, File, Io};
pub use task::{
    Pending, Priority, Quota, Task, now, random, sleep, sleep_until, spawn, spawn_background,
    start, start_at, timeout_at, unix_time_ms, yield_now,
};
