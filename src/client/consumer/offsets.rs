//! Asking the broker for offsets.

use std::time::Duration;

use super::Seek;
use crate::client::Error;
use crate::client::link::Link;
use crate::wire::v2;

/// The offset of `at` in each partition. For [`Seek::Offset`], that of the partition's end.
pub(super) async fn list(
    link: &mut Link,
    topic: &str,
    partitions: &[u32],
    at: Seek,
    patience: Duration,
) -> Result<Vec<i64>, Error> {
    let time = match at {
        Seek::Start => v2::TIME_EARLIEST,
        Seek::End | Seek::Offset(_) => v2::TIME_LATEST,
        Seek::TimeMs(time_ms) => time_ms.max(0),
    };
    let request = v2::ListOffsets { topics: all_at(topic, partitions, time) };
    link.call(&request, patience, |reply| each_offset(reply, partitions.len())?.collect()).await
}

/// The same position in each of `partitions`.
pub(super) fn all_at(topic: &str, partitions: &[u32], at: i64) -> Vec<v2::TopicPositions> {
    let positions =
        partitions.iter().map(|number| v2::Position { partition: number.cast_signed(), at });
    vec![v2::TopicPositions { name: topic.into(), partitions: positions.collect() }]
}

/// Each partition's outcome, in a reply that must have `count` of them.
pub(super) fn each_offset(
    reply: v2::Offsets,
    count: usize,
) -> Result<impl Iterator<Item = Result<i64, Error>>, Error> {
    Error::check(&reply.status)?;
    if reply.partitions.len() != count {
        return Err(Error::mismatched_reply());
    }
    Ok(reply.partitions.into_iter().map(|part| Error::check(&part.status).map(|()| part.offset)))
}
