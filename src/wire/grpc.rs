//! How gRPC marks off the messages of a stream, for the server and the client.

use bytes::{BufMut, BytesMut};
use prost::Message;

/// What precedes each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// 0 for a plain message, and 1 for a compressed one.
    pub flag: u8,
    /// The length of the message that follows.
    pub message_bytes: usize,
}

impl Prefix {
    /// Its own length.
    pub const BYTES: usize = 5;

    /// The prefix that `bytes` start with, if all of it is there.
    pub fn peek(bytes: &[u8]) -> Option<Self> {
        let [flag, length @ ..] = *bytes.first_chunk::<{ Self::BYTES }>()?;
        Some(Self { flag, message_bytes: u32::from_be_bytes(length) as usize })
    }
}

/// Appends `message`, which must be shorter than 4 GiB, uncompressed and with its prefix.
pub fn put_message(out: &mut BytesMut, message: &impl Message) {
    let message_bytes = message.encoded_len();
    out.reserve(Prefix::BYTES + message_bytes);
    out.put_u8(0);
    out.put_u32(message_bytes as u32);
    message.encode(out).expect("the buffer grows");
}
