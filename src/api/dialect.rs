//! Telling the native protocol from Kafka's, by a connection's first frame.
//!
//! Both start with a size, a key and a version, and their low keys overlap. Next comes the length
//! of a string in one, and a correlation id in the other. The byte after that is the first of the
//! string, which is printable, or the high byte of a client id's length, which is 00 or FF.

use std::io;

use super::frames::FrameReader;
use super::kafka::PRODUCE_BYTES_MAX;
use crate::wire::{ApiKey, FrameHeader};

/// A size, a key, a version, a correlation id, and one byte more.
const TELLING_BYTES: usize = 13;
const KAFKA_HEADER_BYTES_MIN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    Native,
    Kafka,
}

impl Dialect {
    /// Reads no further than it must, and leaves the bytes for the protocol.
    pub(super) async fn detect(frames: &mut FrameReader<'_>) -> io::Result<Self> {
        let mut wanted = 1;
        loop {
            let start = frames.peek(wanted).await?;
            match Self::of(start) {
                Some(dialect) => return Ok(dialect),
                None => wanted = start.len() + 1,
            }
        }
    }

    /// `None` if more bytes are needed. What cannot be Kafka's is native, which explains refusals.
    fn of(start: &[u8]) -> Option<Self> {
        let size_bytes = u32::from_be_bytes(*start.first_chunk()?) as usize;
        if !(KAFKA_HEADER_BYTES_MIN..=PRODUCE_BYTES_MAX).contains(&size_bytes) {
            return Some(Self::Native);
        }
        let key = FrameHeader::peek(start)?.key.0;
        if !(0..ApiKey::HELLO.0).contains(&key) {
            return Some(Self::Native);
        }
        let &[.., l0, l1, l2, l3, next] = start.first_chunk::<TELLING_BYTES>()?;
        let is_string = match i32::from_be_bytes([l0, l1, l2, l3]) {
            -1 => true,
            length => {
                (1..=size_bytes as i32 - 8).contains(&length) && (0x20..=0xF4).contains(&next)
            }
        };
        Some(if key <= ApiKey::LEAVE_GROUP.0 && is_string { Self::Native } else { Self::Kafka })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(key: i16, rest: &[&[u8]]) -> Vec<u8> {
        let body = [&key.to_be_bytes()[..], &[0, 1], &rest.concat()].concat();
        [&(body.len() as i32).to_be_bytes()[..], &body].concat()
    }

    /// The verdict, which must be the same from the moment that there is one.
    fn verdict(frame: &[u8]) -> Option<Dialect> {
        let mut verdicts = (0..=frame.len()).filter_map(|length| Dialect::of(&frame[..length]));
        verdicts.next().filter(|first| verdicts.all(|later| later == *first))
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn kafka_frames_are_known_whatever_their_correlation_id(
            key in 0..100i16,
            correlation_id in prop_oneof![0..40, 0..i32::MAX].prop_map(i32::to_be_bytes),
            client_id in prop::option::of("[a-z]{0,300}"),
            body in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            let length = client_id.as_ref().map_or(-1, |id| id.len() as i16).to_be_bytes();
            let client_id = client_id.unwrap_or_default();
            let fields = [&correlation_id[..], &length, client_id.as_bytes(), &body];
            prop_assert_eq!(verdict(&frame(key, &fields)), Some(Dialect::Kafka));
        }

        #[test]
        fn native_frames_are_known_by_their_first_string(
            key in prop_oneof![0..8i16, 1000..1010i16],
            name in prop::option::of("\\PC{1,60}"),
            body in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            let length = name.as_ref().map_or(-1, |name| name.len() as i32).to_be_bytes();
            let fields = frame(key, &[&length, name.unwrap_or_default().as_bytes(), &body]);
            prop_assert_eq!(verdict(&fields), Some(Dialect::Native));
        }
    }
}
