//! What the broker has promised, and what it has been asked and may have done.
//!
//! Anything a client has been told or shown is a promise. The model panics at the first answer that
//! contradicts one.

mod commits;
mod policy;
mod records;
mod removal;
mod topics;

pub use commits::Commits;
pub use policy::Policy;
pub use records::{BATCH_HEADER, BatchId, Key, Records, key_of};
pub use topics::{Intent, Topics};
