//! What a reply says about how a request went.

use super::{Chunks, Decoder, Malformed, Name, Wire};

/// An error code. A newer broker may send one that is not named here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ErrorCode(pub i16);

impl ErrorCode {
    /// Success.
    pub const NONE: Self = Self(0);
    /// The broker failed, or stored data is damaged.
    pub const UNKNOWN: Self = Self(1);
    /// The offset is before the partition's start or after its end.
    pub const OFFSET_OUT_OF_RANGE: Self = Self(2);
    /// The request, or a name or record in it, is malformed.
    pub const INVALID_MESSAGE: Self = Self(3);
    /// There is no such topic or partition.
    pub const UNKNOWN_TOPIC_OR_PARTITION: Self = Self(4);
    /// A frame or batch is above its size limit.
    pub const INVALID_MESSAGE_SIZE: Self = Self(5);
    /// The broker cannot serve this at the moment. Try again.
    pub const LEADER_NOT_AVAILABLE: Self = Self(6);
    /// Another node serves the partition.
    pub const NOT_LEADER_FOR_PARTITION: Self = Self(7);
    /// The outcome is not known.
    pub const REQUEST_TIMED_OUT: Self = Self(8);
    /// The group has no such member.
    pub const UNKNOWN_MEMBER: Self = Self(9);
    /// The group has moved on, and the member must join it again.
    pub const REJOIN_GROUP: Self = Self(10);
    /// The client may not do this.
    pub const NOT_AUTHORIZED: Self = Self(11);
    /// The disk is nearly full. Nothing was stored.
    pub const STORAGE_FULL: Self = Self(12);
    /// The batch does not follow its producer's last, or has an old epoch. Nothing was stored.
    pub const OUT_OF_SEQUENCE: Self = Self(13);
}

impl Wire for ErrorCode {
    fn encoded_bytes(&self) -> usize {
        2
    }
    fn encode(&self, out: &mut Chunks) {
        self.0.encode(out);
    }
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        i16::decode(input).map(Self)
    }
}

/// An error code, followed by its cause in words unless it is [`ErrorCode::NONE`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// What a program should act on.
    pub code: ErrorCode,
    /// What a person should read. Empty on success.
    pub message: Name,
}

impl Status {
    /// A failure with its cause.
    pub fn new(code: ErrorCode, cause: impl ToString) -> Self {
        Self { code, message: cause.to_string().into() }
    }

    /// Whether this is success.
    pub fn is_ok(&self) -> bool {
        self.code == ErrorCode::NONE
    }
}

impl Wire for Status {
    fn encoded_bytes(&self) -> usize {
        2 + if self.is_ok() { 0 } else { self.message.encoded_bytes() }
    }
    fn encode(&self, out: &mut Chunks) {
        self.code.encode(out);
        if !self.is_ok() {
            self.message.encode(out);
        }
    }
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        match ErrorCode::decode(input)? {
            ErrorCode::NONE => Ok(Self::default()),
            code => Ok(Self { code, message: Name::decode(input)? }),
        }
    }
}
