//! Version 2: many partitions for each request, record batches, and errors with their causes.
//!
//! Every reply starts with a [`Status`] for the request as a whole. If that is an error, its lists
//! are empty.

use bytes::Bytes;

use super::codec::messages;
use super::frame::requests;
use super::{Chunks, Decoder, Malformed, Name, Status, Wire};

/// Asks [`ListOffsets`] for the offset that the next record will get.
pub const TIME_LATEST: i64 = -1;
/// Asks [`ListOffsets`] for the first offset that is still stored.
pub const TIME_EARLIEST: i64 = -2;

requests! {
    Hello = HELLO 2 -> Welcome;
    Produce = PRODUCE 2 -> Offsets;
    Fetch = FETCH 2 -> Fetched;
    Metadata = METADATA 2 -> Topics;
    ListOffsets = LIST_OFFSETS 2 -> Offsets;
    OffsetCommit = OFFSET_COMMIT 2 -> Offsets;
    OffsetFetch = OFFSET_FETCH 2 -> Offsets;
    JoinGroup = JOIN_GROUP 2 -> Joined;
    Heartbeat = HEARTBEAT 2 -> Status;
    LeaveGroup = LEAVE_GROUP 2 -> Status;
}

messages! {
    /// The first request of our clients.
    Hello {
        /// The client's name and version.
        client: Name,
    }
    /// The answer to [`Hello`].
    Welcome {
        /// For the request as a whole.
        status: Status,
        /// The broker's release.
        version: Name,
        /// The largest size field that a request may have.
        frame_bytes_max: i32,
    }

    /// Appends one batch to each of some partitions. Each batch succeeds or fails by itself.
    Produce {
        /// A missing topic is created.
        topics: Vec<ProduceTopic>,
    }
    /// One topic's part of a [`Produce`].
    ProduceTopic {
        /// The topic.
        name: Name,
        /// Appended in this order. A partition may repeat.
        partitions: Vec<ProducePartition>,
    }
    /// One batch of a [`Produce`].
    ProducePartition {
        /// Counts from 0.
        partition: i32,
        /// Exactly one record batch. Its header has the producer's id and sequence.
        batch: Bytes,
    }
    /// The answer to [`Produce`], [`ListOffsets`], [`OffsetCommit`] and [`OffsetFetch`].
    Offsets {
        /// For the request as a whole.
        status: Status,
        /// One for each partition of the request, in its order.
        partitions: Vec<Offset>,
    }
    /// One partition's part of [`Offsets`].
    Offset {
        /// For this partition.
        status: Status,
        /// The batch's first offset, or the offset that was asked for. -1 with an error.
        offset: i64,
    }

    /// Reads from some partitions. Those listed first are served first.
    Fetch {
        /// How long to wait if there is nothing to return.
        wait_ms_max: i32,
        /// The most bytes of batches to return, unless the first alone is larger.
        bytes_max: i32,
        /// The same, for each partition.
        partition_bytes_max: i32,
        /// Each position is the first offset wanted.
        topics: Vec<TopicPositions>,
    }
    /// Places in some partitions of one topic.
    TopicPositions {
        /// The topic.
        name: Name,
        /// The places.
        partitions: Vec<Position>,
    }
    /// A place in one partition.
    Position {
        /// Counts from 0.
        partition: i32,
        /// An offset or a time, as the message says.
        at: i64,
    }
    /// The answer to [`Fetch`].
    Fetched {
        /// For the request as a whole.
        status: Status,
        /// Only the partitions that have batches or an error, in the request's order.
        partitions: Vec<FetchedPartition>,
    }
    /// One partition's part of [`Fetched`].
    FetchedPartition {
        /// Which of the request's partitions this is, counting from 0 across its topics.
        index: i32,
        /// For this partition.
        status: Status,
        /// The offset that the partition's next record will get, or -1 with an error.
        end_offset: i64,
        /// Whole batches. The first can begin before the offset that was asked for.
        batches: Batches,
    }

    /// Describes topics.
    Metadata {
        /// Whether to create missing topics, as a write would.
        create: bool,
        /// Null for all topics.
        topics: Option<Vec<Name>>,
    }
    /// The answer to [`Metadata`].
    Topics {
        /// For the request as a whole.
        status: Status,
        /// In the request's order, or by name.
        topics: Vec<Topic>,
    }
    /// One topic in [`Topics`].
    Topic {
        /// For this topic.
        status: Status,
        /// The topic.
        name: Name,
        /// 0 with an error.
        partition_count: i32,
        /// The largest batch that the topic accepts.
        batch_bytes_max: i32,
    }

    /// Finds the first offset with a timestamp at or after a time, or else the end.
    ListOffsets {
        /// Each position is milliseconds since the Unix epoch, [`TIME_LATEST`] or [`TIME_EARLIEST`].
        topics: Vec<TopicPositions>,
    }

    /// Stores a group's offsets. Each partition succeeds or fails by itself.
    OffsetCommit {
        /// Created if it is missing.
        group: Name,
        /// A member may commit the partitions that it holds. Null may commit those that none holds.
        member: Option<Name>,
        /// From the member's latest [`Joined`]. Ignored without a member.
        generation: i32,
        /// Each position is the next offset to read.
        topics: Vec<TopicPositions>,
    }
    /// Asks for a group's offsets. A partition without one gets -1, which is no error.
    OffsetFetch {
        /// Need not exist.
        group: Name,
        /// The positions are ignored.
        topics: Vec<TopicPositions>,
    }
    /// Joins a group, and gives up the partitions that the answer no longer lists. So a member
    /// stops reading and commits before it joins again.
    JoinGroup {
        /// Created if it is missing.
        group: Name,
        /// The client's own choice, unique in the group.
        member: Name,
        /// How long the member may be silent before it is put out.
        session_timeout_ms: i32,
        /// A topic that does not exist yet is divided when it appears.
        topics: Vec<Name>,
    }
    /// The answer to [`JoinGroup`].
    Joined {
        /// For the request as a whole.
        status: Status,
        /// Rises whenever the group is divided anew.
        generation: i32,
        /// The member's partitions. Each position is the committed offset, or -1.
        topics: Vec<TopicPositions>,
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
}

/// Record batches, sent as one string of bytes. Each buffer holds whole batches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batches(pub Vec<Bytes>);

impl Wire for Batches {
    fn encoded_bytes(&self) -> usize {
        4 + self.0.iter().map(Bytes::len).sum::<usize>()
    }
    fn encode(&self, out: &mut Chunks) {
        (self.encoded_bytes() as i32 - 4).encode(out);
        self.0.iter().for_each(|batches| out.share(batches));
    }
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self(vec![Wire::decode(input)?]))
    }
}
