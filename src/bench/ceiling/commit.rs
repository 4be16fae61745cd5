//! The buffers of one write. Small frames are gathered, and large ones stay where they arrived.

use std::mem;

use bytes::BytesMut;

use crate::bench::ring::BUFFERS_MAX;
use crate::runtime::{BLOCK_BYTES, aligned_buffer, pad_to_block};

/// From this size on, padding frames to a block costs less than copying them.
const IN_PLACE_BYTES_MIN: usize = 32 << 10;

/// Aligned buffers whose pages have been touched already.
#[derive(Default)]
pub(super) struct Pool(Vec<BytesMut>);

impl Pool {
    /// An empty buffer that stays aligned when `capacity` bytes in it are padded to a block.
    pub(super) fn take(&mut self, capacity: usize) -> BytesMut {
        let capacity = capacity.next_multiple_of(BLOCK_BYTES);
        match self.0.iter().rposition(|buffer| buffer.capacity() >= capacity) {
            Some(index) => self.0.swap_remove(index),
            None => aligned_buffer(capacity.next_power_of_two()),
        }
    }

    /// The same bytes, in a buffer that is as [`Self::take`] would give.
    pub(super) fn grow(&mut self, buffer: BytesMut, capacity: usize) -> BytesMut {
        if buffer.capacity() >= capacity.next_multiple_of(BLOCK_BYTES) {
            return buffer;
        }
        let mut larger = self.take(capacity);
        larger.extend_from_slice(&buffer);
        // The smaller one is dropped, so the pool settles on the size that the load needs.
        larger
    }

    fn give(&mut self, mut buffer: BytesMut) {
        buffer.clear();
        self.0.push(buffer);
    }
}

#[derive(Default)]
pub(super) struct Commit {
    /// Each request's link, and its number of batches.
    pub(super) requests: Vec<(usize, u32)>,
    gathered: BytesMut,
    in_place: Vec<BytesMut>,
}

impl Commit {
    /// Takes the first `length` bytes of `inbox`, and returns a buffer with the rest.
    pub(super) fn absorb(
        &mut self,
        mut inbox: BytesMut,
        length: usize,
        pool: &mut Pool,
    ) -> BytesMut {
        if length >= IN_PLACE_BYTES_MIN && self.in_place.len() + 1 < BUFFERS_MAX {
            let mut rest = pool.take(length);
            rest.extend_from_slice(&inbox[length..]);
            inbox.truncate(length);
            self.in_place.push(inbox);
            return rest;
        }
        if length > 0 {
            let capacity = self.gathered.len() + length;
            self.gathered = pool.grow(mem::take(&mut self.gathered), capacity);
            self.gathered.extend_from_slice(&inbox[..length]);
            inbox.copy_within(length.., 0);
            inbox.truncate(inbox.len() - length);
        }
        inbox
    }

    /// Takes the buffers to write.
    pub(super) fn seal(&mut self) -> Vec<BytesMut> {
        let mut buffers = mem::take(&mut self.in_place);
        if !self.gathered.is_empty() {
            buffers.push(mem::take(&mut self.gathered));
        }
        buffers.iter_mut().for_each(pad_to_block);
        buffers
    }

    /// Takes back what [`Self::seal`] gave.
    pub(super) fn recycle(&mut self, mut buffers: Vec<BytesMut>, pool: &mut Pool) {
        buffers.drain(..).for_each(|buffer| pool.give(buffer));
        self.in_place = buffers;
    }
}
