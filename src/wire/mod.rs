//! The native protocol's codec, shared by the server and the client. `docs/protocol.md` has the
//! layouts.
//!
//! Each message is declared once, as a struct whose fields are sent in order. [`encode`] frames
//! one, and [`decode`] reads one from the payload that follows a [`FrameHeader`].

mod codec;
mod error;
mod frame;
pub mod grpc;
pub mod v1;
pub mod v2;

pub use codec::{Chunks, Decoder, Malformed, Name, Wire};
pub use error::{ErrorCode, Status};
pub use frame::{ApiKey, FRAME_BYTES_MAX, FrameHeader, Request, decode, encode, encode_request};

/// The most elements that the lists of one request may have together.
pub const REQUEST_ELEMENTS_MAX: usize = 200_000;

#[cfg(test)]
mod tests;
