//! Frames: a size, a key, a version and a payload.

use bytes::Bytes;

use super::{Chunks, Decoder, Malformed, Wire};

/// The largest size field that a request may have.
pub const FRAME_BYTES_MAX: usize = 12 << 20;

/// Names an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApiKey(pub i16);

impl ApiKey {
    /// Appends records.
    pub const PRODUCE: Self = Self(0);
    /// Reads records.
    pub const FETCH: Self = Self(1);
    /// Stores where a group has got to.
    pub const OFFSET_COMMIT: Self = Self(2);
    /// Lists topics and their partition counts.
    pub const METADATA: Self = Self(3);
    /// Asks where a group has got to.
    pub const OFFSET_FETCH: Self = Self(4);
    /// Keeps a member in its group.
    pub const HEARTBEAT: Self = Self(5);
    /// Joins a group, or joins it again, and gets partitions.
    pub const JOIN_GROUP: Self = Self(6);
    /// Leaves a group.
    pub const LEAVE_GROUP: Self = Self(7);
    /// Opens a connection, and tells the native protocol from others on the same port.
    pub const HELLO: Self = Self(1000);
    /// Finds a partition's start, its end, or the offset of a time.
    pub const LIST_OFFSETS: Self = Self(1001);
}

/// The first bytes of every request and reply. A reply has its request's key and version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    /// The size of the frame after this field, as the sender claims it.
    pub size: i32,
    /// The operation.
    pub key: ApiKey,
    /// Which layout the payload has.
    pub version: i16,
}

impl FrameHeader {
    /// The size of a header.
    pub const BYTES: usize = 8;

    /// Reads the header at the front of `bytes`, if all of it is there.
    pub fn peek(bytes: &[u8]) -> Option<Self> {
        let &[s0, s1, s2, s3, k0, k1, v0, v1] = bytes.first_chunk()?;
        Some(Self {
            size: i32::from_be_bytes([s0, s1, s2, s3]),
            key: ApiKey(i16::from_be_bytes([k0, k1])),
            version: i16::from_be_bytes([v0, v1]),
        })
    }

    /// The size of the payload, or `None` if the frame is too short to hold its own header.
    pub fn payload_bytes(self) -> Option<usize> {
        usize::try_from(self.size).ok()?.checked_sub(4)
    }
}

/// A message that asks for something, and the message that answers it.
pub trait Request: Wire {
    /// The operation.
    const KEY: ApiKey;
    /// The version that has this layout.
    const VERSION: i16;
    /// What comes back.
    type Reply: Wire;
}

/// Declares which key, version and reply each request has.
macro_rules! requests {
    ($($request:ident = $key:ident $version:literal -> $reply:ty;)*) => {$(
        impl $crate::wire::Request for $request {
            const KEY: $crate::wire::ApiKey = $crate::wire::ApiKey::$key;
            const VERSION: i16 = $version;
            type Reply = $reply;
        }
    )*};
}
pub(super) use requests;

/// Appends one frame to `out`.
pub fn encode(out: &mut Chunks, key: ApiKey, version: i16, message: &impl Wire) {
    ((4 + message.encoded_bytes()) as i32).encode(out);
    key.0.encode(out);
    version.encode(out);
    message.encode(out);
}

/// Appends a frame with `request` to `out`.
pub fn encode_request<R: Request>(out: &mut Chunks, request: &R) {
    encode(out, R::KEY, R::VERSION, request);
}

/// Reads a whole payload as one message whose lists have at most `elements_max` elements together.
pub fn decode<T: Wire>(payload: Bytes, elements_max: usize) -> Result<T, Malformed> {
    let mut input = Decoder::new(payload, elements_max);
    let message = T::decode(&mut input)?;
    input.is_empty().then_some(message).ok_or(Malformed::Trailing)
}
