//! Compressing, in the framings that Kafka's Java client writes.

use std::io::Write;

use bytes::BufMut;
use flate2::write::GzEncoder;

use super::{Codec, lz4, snappy};

const BLOCK_BYTES: usize = 64 << 10;
/// Compresses a block in about a millisecond.
const GZIP_LEVEL: u32 = 3;
const IN_MEMORY: &str = "compressing into memory cannot fail";

pub(in crate::record) enum Encoder {
    Gzip(Box<GzEncoder<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
    Snappy(Blocks),
    Lz4(Blocks),
}

pub(in crate::record) struct Blocks {
    out: Vec<u8>,
    pending: Vec<u8>,
    put: fn(&mut Vec<u8>, &[u8]),
}

impl Encoder {
    /// The most that an encoder holds back from [`Self::size_bytes`], with its trailer.
    pub(in crate::record) const HELD_BYTES_MAX: usize = 512 << 10;

    /// An encoder that appends to `out`.
    pub(in crate::record) fn new(codec: Codec, out: Vec<u8>) -> Self {
        let blocks = |mut out: Vec<u8>, header: &[u8], put| {
            out.extend_from_slice(header);
            Blocks { out, pending: Vec::new(), put }
        };
        match codec {
            Codec::Gzip => {
                Self::Gzip(Box::new(GzEncoder::new(out, flate2::Compression::new(GZIP_LEVEL))))
            }
            Codec::Zstd => Self::Zstd(zstd::Encoder::new(out, 0).expect(IN_MEMORY)),
            Codec::Snappy => Self::Snappy(blocks(out, snappy::XERIAL_HEADER, put_snappy)),
            Codec::Lz4 => Self::Lz4(blocks(out, lz4::PLAIN_HEADER, put_lz4)),
        }
    }

    /// `header` and then `records`, compressed in one go.
    pub(in crate::record) fn compress(codec: Codec, header: &[u8], records: &[u8]) -> Vec<u8> {
        let mut encoder = Self::new(codec, header.to_vec());
        // Knowing the size, zstd sets up no more memory than that needs.
        if let Self::Zstd(encoder) = &mut encoder {
            encoder.set_pledged_src_size(Some(records.len() as u64)).expect(IN_MEMORY);
        }
        encoder.write(records);
        encoder.finish()
    }

    pub(in crate::record) fn write(&mut self, bytes: &[u8]) {
        match self {
            Self::Gzip(encoder) => encoder.write_all(bytes).expect(IN_MEMORY),
            Self::Zstd(encoder) => encoder.write_all(bytes).expect(IN_MEMORY),
            Self::Snappy(blocks) | Self::Lz4(blocks) => blocks.write(bytes),
        }
    }

    /// The size of the output so far.
    pub(in crate::record) fn size_bytes(&self) -> usize {
        match self {
            Self::Snappy(Blocks { out, .. }) | Self::Lz4(Blocks { out, .. }) => out.len(),
            Self::Gzip(encoder) => encoder.get_ref().len(),
            Self::Zstd(encoder) => encoder.get_ref().len(),
        }
    }

    pub(in crate::record) fn finish(self) -> Vec<u8> {
        match self {
            Self::Gzip(encoder) => encoder.finish().expect(IN_MEMORY),
            Self::Zstd(encoder) => encoder.finish().expect(IN_MEMORY),
            Self::Snappy(blocks) => blocks.finish(&[]),
            Self::Lz4(blocks) => blocks.finish(&[0; 4]),
        }
    }
}

impl Blocks {
    fn write(&mut self, mut bytes: &[u8]) {
        while let Some(filling) = bytes.split_off(..BLOCK_BYTES - self.pending.len()) {
            self.pending.extend_from_slice(filling);
            (self.put)(&mut self.out, &self.pending);
            self.pending.clear();
        }
        self.pending.extend_from_slice(bytes);
    }

    fn finish(mut self, trailer: &[u8]) -> Vec<u8> {
        if !self.pending.is_empty() {
            (self.put)(&mut self.out, &self.pending);
        }
        self.out.extend_from_slice(trailer);
        self.out
    }
}

fn put_snappy(out: &mut Vec<u8>, block: &[u8]) {
    let compressed = snap::raw::Encoder::new().compress_vec(block).expect(IN_MEMORY);
    out.put_u32(compressed.len() as u32);
    out.extend_from_slice(&compressed);
}

fn put_lz4(out: &mut Vec<u8>, block: &[u8]) {
    let compressed = lz4_flex::block::compress(block);
    let (bytes, flag) =
        if compressed.len() < block.len() { (&compressed[..], 0) } else { (block, lz4::STORED) };
    out.put_u32_le(bytes.len() as u32 | flag);
    out.extend_from_slice(bytes);
}
