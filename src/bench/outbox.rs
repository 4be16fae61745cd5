//! Bytes on their way to a socket.

use bytes::Bytes;

/// A buffer at least this long is sent from where it is, rather than copied.
const SHARE_BYTES_MIN: usize = 8 << 10;

/// Unlike [`crate::wire::Chunks`], this can be patched in place, and keeps its memory when cleared.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Everything but the shared buffers.
    pub(super) inline: Vec<u8>,
    /// Each goes before the inline byte at its position.
    shared: Vec<(usize, Bytes)>,
}

impl Outbox {
    /// Appends `bytes`, without copying them if they are large.
    pub(super) fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARE_BYTES_MIN {
            self.inline.extend_from_slice(bytes);
        } else {
            self.shared.push((self.inline.len(), bytes.clone()));
        }
    }

    /// Appends what `put` does, after its size as a `u32`.
    pub(super) fn put_sized(&mut self, put: impl FnOnce(&mut Self)) {
        self.inline.extend_from_slice(&[0; 4]);
        let (inline_start, shared_start) = (self.inline.len(), self.shared.len());
        put(self);
        let shared = self.shared[shared_start..].iter().map(|(_, bytes)| bytes.len());
        let size = self.inline.len() - inline_start + shared.sum::<usize>();
        self.inline[inline_start - 4..inline_start].copy_from_slice(&(size as u32).to_be_bytes());
    }

    /// The content in order, as slices that are not empty.
    pub(super) fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let rest = &self.inline[self.shared.last().map_or(0, |(at, _)| *at)..];
        let mut from = 0;
        let pairs = self.shared.iter().flat_map(move |(at, bytes)| {
            [&self.inline[std::mem::replace(&mut from, *at)..*at], bytes]
        });
        pairs.chain([rest]).filter(|slice| !slice.is_empty())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.inline.is_empty() && self.shared.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.inline.clear();
        self.shared.clear();
    }
}
