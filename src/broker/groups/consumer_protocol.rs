//! The payloads of classic groups of type `consumer`, as far as operators' requests need them.
//! Every version starts with the same fields, and those after them are ignored.

use bytes::{Buf, BufMut, Bytes};

use super::TopicPartitions;

pub(super) const PROTOCOL_TYPE: &str = "consumer";

/// The topics that a member subscribes to. `None` if the payload is something else.
pub(super) fn read_subscription(mut payload: &[u8]) -> Option<Vec<&str>> {
    payload.try_get_i16().ok()?;
    read_list(&mut payload, read_text)
}

/// The partitions that a member was given. `None` if the payload is something else.
pub(super) fn read_assignment(mut payload: &[u8]) -> Option<Vec<(&str, Vec<u32>)>> {
    payload.try_get_i16().ok()?;
    read_list(&mut payload, |rest| {
        Some((read_text(rest)?, read_list(rest, |rest| rest.try_get_u32().ok())?))
    })
}

pub(super) fn write_subscription<'a>(topics: impl ExactSizeIterator<Item = &'a str>) -> Bytes {
    write_payload(topics, write_text)
}

pub(super) fn write_assignment(topics: &[TopicPartitions<()>]) -> Bytes {
    write_payload(topics.iter(), |out, (name, partitions)| {
        write_text(out, name);
        out.put_u32(partitions.len() as u32);
        partitions.iter().for_each(|&(partition, ())| out.put_u32(partition));
    })
}

fn read_list<'a, T>(
    rest: &mut &'a [u8],
    read: impl Fn(&mut &'a [u8]) -> Option<T>,
) -> Option<Vec<T>> {
    (0..rest.try_get_u32().ok()?).map(|_| read(rest)).collect()
}

fn read_text<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let length = rest.try_get_u16().ok()?;
    str::from_utf8(rest.split_off(..usize::from(length))?).ok()
}

/// Version 0, a list, and no user data.
fn write_payload<T>(
    items: impl ExactSizeIterator<Item = T>,
    write: impl Fn(&mut Vec<u8>, T),
) -> Bytes {
    let mut out = vec![0, 0];
    out.put_u32(items.len() as u32);
    items.for_each(|item| write(&mut out, item));
    out.put_i32(-1);
    out.into()
}

fn write_text(out: &mut Vec<u8>, text: &str) {
    out.put_u16(text.len() as u16);
    out.put_slice(text.as_bytes());
}
