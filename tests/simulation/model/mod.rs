//! What the broker has promised, and what it has been asked and may have done.
//!
//! Anything a client has been told or shown is a promise. The model panics at the first answer that
//! contradicts one.

mod records;
mod topics;

pub use records::{BatchId, Records};
pub use topics::{Intent, Topics};
