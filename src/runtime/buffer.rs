//! Buffers that direct I/O accepts and that any core can hold.

use bytes::{Buf, BytesMut};

/// Direct I/O needs its addresses, positions and lengths to be multiples of this. It is also the
/// most that a torn write is assumed to disturb around itself, whatever the device reports.
pub const BLOCK_BYTES: usize = 4096;

/// An empty buffer that starts on a block boundary, and stays there up to `capacity` bytes.
pub fn aligned_buffer(capacity: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(capacity + BLOCK_BYTES);
    let skip = buffer.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
    buffer.resize(skip, 0);
    buffer.advance(skip);
    buffer
}

/// Fills the buffer's last block with zeros.
pub fn pad_to_block(buffer: &mut BytesMut) {
    buffer.resize(buffer.len().next_multiple_of(BLOCK_BYTES), 0);
}
