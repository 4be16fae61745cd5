//! Records and their batches, in Kafka's record batch format (v2, CRC32C).
//!
//! The same bytes travel on the wire and rest on disk. A producer fills a [`BatchBuilder`], the
//! broker admits the result through [`Batch::validate`], and a consumer takes stored bytes apart
//! with [`Batch::split`] and [`Batch::parts`].

mod batch;
mod builder;
mod codec;
pub(crate) mod header;
#[cfg(feature = "server")]
pub mod json;
mod partitioner;
mod parts;
mod records;
#[cfg(feature = "server")]
mod scan;
mod thin;
mod validate;
pub(crate) mod varint;

pub use batch::{Batch, InvalidBatch, ValidBatch};
pub use builder::BatchBuilder;
#[cfg(feature = "server")]
pub(crate) use codec::Decoder;
pub use codec::{Codec, Flaw};
pub use header::{BatchHeader, ProducerStamp};
pub use partitioner::partition_for_key;
pub use parts::Parts;
pub use records::{Body, Headers, Record, Records};
pub use thin::Thinner;

/// The largest batch that any topic accepts, and so the limit on one record.
pub const BATCH_BYTES_MAX: usize = 10 << 20;

/// The most records that a stored batch, compressed or not, holds for each of its bytes.
pub const RECORDS_PER_BYTE_MAX: u64 = 4096;

/// The most that the records of a compressed batch may expand to.
pub const EXPANDED_BYTES_MAX: usize = 64 << 20;

/// The most headers that one record may have.
pub const HEADERS_MAX: usize = 10_000;

/// A record header: a name, and a value that may be null.
pub type Header<'a> = (&'a str, Option<&'a [u8]>);

#[cfg(test)]
mod tests;
