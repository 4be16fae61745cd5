//! How gRPC marks off the messages of a call, for the server and the client: each has a flag for
//! compression and its length before it.

use bytes::{BufMut, Bytes};
use prost::Message;

/// The size of the flag and the length.
pub const PREFIX_BYTES: usize = 5;

/// The flag and the length that `bytes` start with, if both are there.
#[inline]
pub fn prefix(bytes: &[u8]) -> Option<(u8, usize)> {
    let &[flag, length @ ..] = bytes.first_chunk::<PREFIX_BYTES>()?;
    Some((flag, u32::from_be_bytes(length) as usize))
}

/// The prefix of a plain message of `length` bytes.
pub fn put_prefix(mut out: impl BufMut, length: usize) {
    out.put_u8(0);
    out.put_u32(length as u32);
}

/// Appends a plain message, with its prefix, to a buffer that grows.
pub fn put_message(out: &mut impl BufMut, message: &impl Message) {
    put_prefix(&mut *out, message.encoded_len());
    message.encode(out).expect("the buffer grows as needed");
}

/// A plain message with its prefix.
pub fn encode(message: &impl Message) -> Bytes {
    let mut out = Vec::with_capacity(PREFIX_BYTES + message.encoded_len());
    put_message(&mut out, message);
    out.into()
}
