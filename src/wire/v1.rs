//! Versions 0 and 1, which are the same: one partition for each request, and plain messages.

use bytes::Bytes;

use super::codec::messages;
use super::frame::requests;
use super::{Chunks, Decoder, ErrorCode, Malformed, Name, Wire};

requests! {
    Produce = PRODUCE 1 -> Produced;
    Fetch = FETCH 1 -> Fetched;
    Metadata = METADATA 1 -> TopicSizes;
    OffsetCommit = OFFSET_COMMIT 1 -> Done;
    OffsetFetch = OFFSET_FETCH 1 -> Committed;
    JoinGroup = JOIN_GROUP 1 -> Joined;
    Heartbeat = HEARTBEAT 1 -> Done;
    LeaveGroup = LEAVE_GROUP 1 -> Done;
}

messages! {
    /// Appends messages to one partition, all or none.
    Produce {
        /// Created if it is missing.
        topic: Name,
        /// Counts from 0.
        partition: i32,
        /// At least one.
        messages: Messages,
    }
    /// The answer to [`Produce`].
    Produced {
        /// Success means that the messages are on the device.
        error: ErrorCode,
        /// The first message's offset, or -1.
        offset: i64,
    }
    /// Reads from one partition, without waiting.
    Fetch {
        /// Must exist.
        topic: Name,
        /// Counts from 0.
        partition: i32,
        /// The first offset wanted.
        offset: i64,
        /// The most messages to return.
        max_records: i32,
        /// The most bytes of messages to return, unless the first alone is larger.
        max_bytes: i32,
    }
    /// The answer to [`Fetch`].
    Fetched {
        /// With an error there are no messages.
        error: ErrorCode,
        /// In offset order.
        messages: Messages,
    }
    /// Asks how many partitions topics have.
    Metadata {
        /// Null for all topics.
        topic: Option<Name>,
    }
    /// One topic in [`TopicSizes`].
    TopicSize {
        /// Null if the request could not be read.
        name: Option<Name>,
        /// 0 with an error.
        partition_count: i32,
    }

    /// Stores a group's offset in one partition, whoever asks.
    OffsetCommit {
        /// Created if it is missing.
        group: Name,
        /// Must exist.
        topic: Name,
        /// Counts from 0.
        partition: i32,
        /// The next offset to read.
        offset: i64,
    }
    /// Asks for a group's offset in one partition.
    OffsetFetch {
        /// Need not exist.
        group: Name,
        /// Must exist.
        topic: Name,
        /// Counts from 0.
        partition: i32,
    }
    /// The answer to [`OffsetFetch`].
    Committed {
        /// Having no offset is no error.
        error: ErrorCode,
        /// The next offset to read, or -1.
        offset: i64,
    }
    /// Joins a group, and gives up the partitions that the answer no longer lists.
    JoinGroup {
        /// Created if it is missing.
        group: Name,
        /// The client's own choice, unique in the group.
        member: Name,
        /// These must exist, and be the same for every member.
        topics: Vec<Name>,
    }
    /// The answer to [`JoinGroup`].
    Joined {
        /// With an error there are no partitions.
        error: ErrorCode,
        /// Rises whenever the group is divided anew. -1 with an error.
        generation: i32,
        /// Each stands for that partition of every topic that has it.
        partitions: Vec<i32>,
    }
    /// Keeps a member in its group, and learns whether it must join again.
    Heartbeat {
        /// The group.
        group: Name,
        /// The member.
        member: Name,
    }
    /// Leaves a group, and gives up all partitions.
    LeaveGroup {
        /// The group.
        group: Name,
        /// The member.
        member: Name,
    }
    /// An answer with nothing but an error code.
    Done {
        /// How it went.
        error: ErrorCode,
    }
}

/// The answer to [`Metadata`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicSizes {
    /// Whether the topic that was asked for exists.
    pub error: ErrorCode,
    /// These have no count: they run to the end of the frame.
    pub topics: Vec<TopicSize>,
}

impl Wire for TopicSizes {
    fn encoded_bytes(&self) -> usize {
        2 + self.topics.iter().map(Wire::encoded_bytes).sum::<usize>()
    }
    fn encode(&self, out: &mut Chunks) {
        self.error.encode(out);
        self.topics.iter().for_each(|topic| topic.encode(out));
    }
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let mut reply = Self { error: Wire::decode(input)?, topics: Vec::new() };
        while !input.is_empty() {
            reply.topics.push(Wire::decode(input)?);
        }
        Ok(reply)
    }
}

/// One record, as these versions carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// Ignored in a request.
    pub offset: i64,
    /// Milliseconds since the Unix epoch. In a request, 0 means now.
    pub timestamp_ms: i64,
    /// Any bytes, or null.
    pub key: Option<&'a [u8]>,
    /// Any bytes, or null.
    pub value: Option<&'a [u8]>,
}

impl<'a> Message<'a> {
    /// The size of the message with its length prefix.
    pub fn encoded_bytes(&self) -> usize {
        28 + self.key.map_or(0, <[u8]>::len) + self.value.map_or(0, <[u8]>::len)
    }

    /// Appends the message with its length prefix.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend((self.encoded_bytes() as i32 - 4).to_be_bytes());
        out.extend(self.offset.to_be_bytes());
        out.extend(self.timestamp_ms.to_be_bytes());
        for part in [self.key, self.value] {
            out.extend(part.map_or(-1, |part| part.len() as i32).to_be_bytes());
            out.extend_from_slice(part.unwrap_or_default());
        }
    }

    fn take(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        let fields = &mut take_nullable(input)?.ok_or(Malformed::Negative)?;
        let message = Self {
            offset: i64::from_be_bytes(take_array(fields)?),
            timestamp_ms: i64::from_be_bytes(take_array(fields)?),
            key: take_nullable(fields)?,
            value: take_nullable(fields)?,
        };
        fields.is_empty().then_some(message).ok_or(Malformed::Trailing)
    }
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (array, rest) = input.split_first_chunk().ok_or(Malformed::Truncated)?;
    *input = rest;
    Ok(*array)
}

fn take_nullable<'a>(input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Malformed> {
    match i32::from_be_bytes(take_array(input)?) {
        -1 => Ok(None),
        ..0 => Err(Malformed::Negative),
        length => input.split_off(..length as usize).map(Some).ok_or(Malformed::Truncated),
    }
}

/// A count and that many messages, which end the frame. They stay encoded until they are read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Messages {
    /// How many messages the sender claims.
    pub count: i32,
    /// The messages, one after another.
    pub encoded: Bytes,
}

impl Messages {
    /// Calls `visit` with each message, and fails if they are not exactly what the count claims.
    pub fn read(&self, mut visit: impl FnMut(Message<'_>)) -> Result<(), Malformed> {
        let mut rest = &self.encoded[..];
        for _ in 0..u32::try_from(self.count).map_err(|_| Malformed::Negative)? {
            visit(Message::take(&mut rest)?);
        }
        rest.is_empty().then_some(()).ok_or(Malformed::Trailing)
    }
}

impl Wire for Messages {
    fn encoded_bytes(&self) -> usize {
        4 + self.encoded.len()
    }
    fn encode(&self, out: &mut Chunks) {
        self.count.encode(out);
        out.share(&self.encoded);
    }
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self { count: Wire::decode(input)?, encoded: input.take_rest() })
    }
}
