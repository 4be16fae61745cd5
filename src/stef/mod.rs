//! The STEF format: a columnar stream of records, each a difference from the one before.
//!
//! A [`Reader`] is given a [`Schema`] and bytes, and does no I/O. Where STEF's specification and its
//! Go library disagree, this follows the library, from v0.0.8 on.

mod column;
mod decode;
mod frames;
mod idl;
mod json;
mod labels;
mod otlp;
mod plan;
mod reader;
mod schema;
mod schema_json;
#[cfg(test)]
mod tests;
mod value;

pub use idl::IdlError;
pub use otlp::{OtlpWriter, Signal};
pub use reader::Reader;
pub use schema::{Definition, Field, Primitive, Schema, Shape, Type};
pub use value::Value;

/// What senders are asked to keep their dictionaries within, as they count them. Here they take a
/// few times as much.
pub const DICTIONARY_BYTES_ADVERTISED: u64 = 1 << 20;
/// The most that one stream's dictionaries and current record may take.
pub const MEMORY_BYTES_MAX: usize = 32 << 20;
/// How deeply values, and a schema's types, may be nested.
const DEPTH_MAX: usize = 100;

/// Why a stream cannot be read any further.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StefError {
    /// The sender's library is too old.
    #[error("the stream is in an older STEF format ({0}): use a library of v0.0.8 or later")]
    OlderFormat(&'static str),
    /// The sender's schema is neither the reader's nor an earlier version of it.
    #[error("the stream's schema does not fit the destination's: {0}")]
    Incompatible(String),
    /// The stream may be sound, but asks for too much.
    #[error("the stream is past a limit: {0}")]
    Limit(&'static str),
    /// The bytes are not STEF.
    #[error("the stream is corrupt: {0}")]
    Corrupt(&'static str),
}

/// Why a record that decodes cannot be written. The stream can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub &'static str);

impl Invalid {
    const TOO_LARGE: Self = Self("the record is too large for its topic");
    const TOO_DEEP: Self = Self("the record's values are nested too deeply");
}
