//! The data directory, as storage sees it.
//!
//! After a power loss, only what a method here calls durable can be relied on. Anything else may be
//! kept, lost or, for writes, kept in part and in any order.

use std::io;
use std::pin::Pin;
use std::rc::Rc;

use bytes::Bytes;

/// An operation under way. If it is dropped, it may or may not take effect.
pub type Io<'a, T> = Pin<Box<dyn Future<Output = io::Result<T>> + 'a>>;

/// One flat directory. Every core has a handle to the same one.
pub trait Disk: Send + Sync {
    /// The names of the files, in any order.
    fn list(&self) -> Io<'_, Vec<String>>;
    /// Opens a file that exists.
    fn open(&self, name: &str) -> Io<'_, Rc<dyn File>>;
    /// Creates an empty file, or empties the one with that name.
    fn create(&self, name: &str) -> Io<'_, Rc<dyn File>>;
    /// Atomically renames a file, in place of any that has the name. It stays open where it is open.
    fn rename(&self, from: &str, to: &str) -> Io<'_, ()>;
    /// Removes a file's name. It stays readable where it is open.
    fn remove(&self, name: &str) -> Io<'_, ()>;
    /// Makes durable every creation, renaming and removal that has completed.
    fn sync(&self) -> Io<'_, ()>;
    /// How many more bytes the file system can hold.
    fn free_bytes(&self) -> Io<'_, u64>;
}

/// A file under direct I/O: positions, lengths and buffers are multiples of
/// [`BLOCK_BYTES`](super::BLOCK_BYTES).
pub trait File {
    /// Reads `length` bytes, or fewer if the file ends first.
    fn read_at(&self, position: u64, length: usize) -> Io<'_, Bytes>;
    /// Writes all the buffers, one after another.
    fn write_at(&self, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()>;
    /// Like [`Self::write_at`], and completes only when these bytes, and the length needed to read
    /// them, are durable.
    fn write_durably_at(&self, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()>;
    /// Makes durable the length and every write that has completed.
    fn sync(&self) -> Io<'_, ()>;
    /// Reserves space for a range, so that writes to it cannot run out. The file grows to include
    /// it, and what is new reads as zeros.
    fn allocate(&self, position: u64, length: u64) -> Io<'_, ()>;
    /// Cuts the file to `length`.
    fn truncate(&self, length: u64) -> Io<'_, ()>;
    /// The file's length.
    fn length(&self) -> Io<'_, u64>;
}
