//! Storing a producer's invocations exactly once, wherever they go.
//!
//! They are stored a *round* at a time. Each log group's part of a round is one bundle with a
//! *mark*, which lists the offsets in that part. So after a crash the marks say exactly which
//! offsets are stored, and a replay need not take the same way as the original did.

mod marks;
mod producers;
mod round;
mod session;

pub(super) use marks::MARKS_TOPIC;
pub(super) use producers::{PRODUCER_BYTES, Producers};
pub use round::{Invocation, Round};
pub use session::{IngestProducer, IngestSession};
