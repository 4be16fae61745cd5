//! The generator's writes and their replies, read and made without allocating.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::bench::outbox::Outbox;
use crate::bench::protocol::Dialect;
use crate::record::BatchHeader;
use crate::wire::{ApiKey, Request, v2};

/// Counts the batches in what follows a request's version, if all have the right checksum.
pub(super) fn check_batches(dialect: Dialect, mut payload: &[u8]) -> Option<u32> {
    if dialect == Dialect::Kafka {
        // The correlation id, the client's id, and then a null transactional id, acks and a timeout.
        payload.split_off(..4)?;
        take_sized(&mut payload, 2)?;
        payload.split_off(..8)?;
    }
    let mut batches = 0;
    for _ in 0..payload.try_get_u32().ok()? {
        take_sized(&mut payload, if dialect == Dialect::Kafka { 2 } else { 4 })?;
        for _ in 0..payload.try_get_u32().ok()? {
            payload.try_get_u32().ok()?;
            let batch = take_sized(&mut payload, 4)?;
            BatchHeader::new(batch)?.checksum_matches(batch).then_some(())?;
            batches += 1;
        }
    }
    Some(batches)
}

fn take_sized<'a>(input: &mut &'a [u8], size_bytes: usize) -> Option<&'a [u8]> {
    let size = input.try_get_uint(size_bytes).ok()?;
    input.split_off(..size as usize)
}

/// Acknowledges a batch at each of `offsets`.
pub(super) fn put_reply(dialect: Dialect, out: &mut Outbox, offsets: Range<i64>) {
    out.put_sized(|out| match dialect {
        Dialect::Native => put_native_reply(&mut out.inline, offsets),
        Dialect::Kafka => put_kafka_reply(&mut out.inline, offsets),
    });
}

fn put_native_reply(out: &mut Vec<u8>, offsets: Range<i64>) {
    out.put_i16(ApiKey::PRODUCE.0);
    out.put_i16(v2::Produce::VERSION);
    out.put_i16(0);
    out.put_u32((offsets.end - offsets.start) as u32);
    for offset in offsets {
        out.put_i16(0);
        out.put_i64(offset);
    }
}

/// The topic has no name, and partitions count from 0: the generator goes by their order alone.
fn put_kafka_reply(out: &mut Vec<u8>, offsets: Range<i64>) {
    out.put_i32(0);
    out.put_u32(1);
    out.put_u16(0);
    out.put_u32((offsets.end - offsets.start) as u32);
    for (partition, offset) in (0..).zip(offsets) {
        out.put_u32(partition);
        out.put_i16(0);
        out.put_i64(offset);
        // Zero for the append time and the log's start, no refused records and an empty message.
        out.put_bytes(0, 8 + 8 + 4 + 2);
    }
    out.put_i32(0);
}
