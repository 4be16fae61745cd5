//! Messages in a call's bytes: each has a flag for compression and a length before it.

use super::status::{Code, Status};
use crate::wire::grpc::prefix;
pub(super) use crate::wire::grpc::{PREFIX_BYTES, encode, put_prefix};

/// What some bytes begin with. Sizes include the prefixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Front {
    /// Less than a prefix.
    Short,
    /// As many whole, plain messages as follow each other, or a single compressed one.
    Whole { size_bytes: usize, is_compressed: bool },
    /// The beginning of one message.
    Part { size_bytes: usize, is_compressed: bool },
}

impl Front {
    /// A bad message is an error only once it is the first, so those before it are served.
    pub(super) fn of(bytes: &[u8], message_bytes_max: usize) -> Result<Self, Status> {
        let first = Self::first(bytes, message_bytes_max)?;
        let Self::Whole { mut size_bytes, is_compressed: false } = first else { return Ok(first) };
        while let Ok(Self::Whole { size_bytes: next_bytes, is_compressed: false }) =
            Self::first(&bytes[size_bytes..], message_bytes_max)
        {
            size_bytes += next_bytes;
        }
        Ok(Self::Whole { size_bytes, is_compressed: false })
    }

    /// Looks no further than one message.
    #[inline]
    pub(super) fn first(bytes: &[u8], message_bytes_max: usize) -> Result<Self, Status> {
        let Some((flag, length)) = prefix(bytes) else { return Ok(Self::Short) };
        if flag > 1 {
            let message = format_args!("a message's compression flag is {flag}, not 0 or 1");
            return Err(Status::new(Code::Internal, message));
        }
        if length > message_bytes_max {
            let message =
                format_args!("a message has {length} bytes, but the limit is {message_bytes_max}");
            return Err(Status::new(Code::ResourceExhausted, message));
        }
        let (size_bytes, is_compressed) = (PREFIX_BYTES + length, flag == 1);
        Ok(match size_bytes <= bytes.len() {
            true => Self::Whole { size_bytes, is_compressed },
            false => Self::Part { size_bytes, is_compressed },
        })
    }
}

/// Takes one whole message off the front of `bytes`, and returns it without its prefix.
#[inline]
pub(super) fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (_, length) = prefix(bytes)?;
    Some(&bytes.split_off(..PREFIX_BYTES + length)?[PREFIX_BYTES..])
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const LIMIT: usize = 40;

    /// The messages that come out when `bytes` arrive `cuts` at a time, and the error after them.
    fn receive(mut bytes: &[u8], cuts: &[usize]) -> (Vec<(bool, Vec<u8>)>, Option<Code>) {
        let (mut buffer, mut messages, mut cuts) = (Vec::new(), Vec::new(), cuts.iter().cycle());
        loop {
            match Front::of(&buffer, LIMIT) {
                Err(status) => return (messages, Some(status.code)),
                Ok(Front::Whole { size_bytes, is_compressed }) => {
                    let mut whole = &buffer[..size_bytes];
                    while let Some(message) = take(&mut whole) {
                        messages.push((is_compressed, message.to_vec()));
                    }
                    assert!(whole.is_empty());
                    buffer.drain(..size_bytes);
                }
                Ok(_) if bytes.is_empty() => return (messages, None),
                Ok(_) => {
                    let count = bytes.len().min(*cuts.next().unwrap());
                    buffer.extend(bytes.split_off(..count).unwrap());
                }
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn messages_up_to_the_first_that_is_too_large_arrive_however_they_are_cut(
            mut messages in vec((any::<bool>(), vec(any::<u8>(), 0..LIMIT + 3)), 0..20),
            cuts in vec(1..200usize, 1..8),
        ) {
            let mut bytes = Vec::new();
            for (is_compressed, message) in &messages {
                bytes.push(u8::from(*is_compressed));
                bytes.extend((message.len() as u32).to_be_bytes());
                bytes.extend(message);
            }
            let too_large = messages.iter().position(|(_, message)| message.len() > LIMIT);
            messages.truncate(too_large.unwrap_or(usize::MAX));
            let error = too_large.map(|_| Code::ResourceExhausted);
            prop_assert_eq!(receive(&bytes, &cuts), (messages, error));
        }

        #[test]
        fn any_bytes_mean_the_same_however_they_are_cut(
            bytes in vec(prop_oneof![8 => Just(0), 2 => 0..3u8, 1 => any::<u8>()], 0..100),
            cuts in vec(1..20usize, 1..8),
        ) {
            prop_assert_eq!(receive(&bytes, &cuts), receive(&bytes, &[usize::MAX]));
        }
    }
}
