//! Batches as other programs compress them, made with the libraries' own framing.

use std::io::Write;

use bytes::Bytes;
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use streamflow::record::{BatchBuilder, BatchHeader, Codec};

pub type Compress = fn(&[u8]) -> Vec<u8>;

/// Each way in which some client writes a codec.
pub const STYLES: [(Codec, Compress); 7] = [
    (Codec::Gzip, gzip),
    (Codec::Snappy, raw_snappy),
    (Codec::Snappy, xerial),
    (Codec::Lz4, |plain| lz4(FrameInfo::new().block_size(BlockSize::Max64KB), plain)),
    (Codec::Lz4, |plain| {
        let frame = FrameInfo::new().block_size(BlockSize::Max4MB).block_checksums(true);
        lz4(frame.content_checksum(true).content_size(Some(plain.len() as u64)), plain)
    }),
    (Codec::Zstd, |plain| zstd::bulk::compress(plain, 1).unwrap()),
    (Codec::Zstd, |plain| zstd(21, plain)),
];

pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

pub fn raw_snappy(plain: &[u8]) -> Vec<u8> {
    snap::raw::Encoder::new().compress_vec(plain).unwrap()
}

fn xerial(plain: &[u8]) -> Vec<u8> {
    let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in plain.chunks(32 << 10).map(raw_snappy) {
        framed.extend((block.len() as u32).to_be_bytes());
        framed.extend_from_slice(&block);
    }
    framed
}

pub fn lz4(frame: FrameInfo, plain: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A frame that does not state its size.
pub fn zstd(window_log: u32, plain: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(window_log).unwrap();
    encoder.long_distance_matching(window_log == 23).unwrap();
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A plain batch of records with a timestamp, a key and a value.
pub fn plain<V: AsRef<[u8]>>(records: impl IntoIterator<Item = (i64, u32, V)>) -> Bytes {
    let mut builder = BatchBuilder::default();
    for (time_ms, key, value) in records {
        builder.push(time_ms, Some(key.to_string().as_bytes()), Some(value.as_ref()), &[]);
    }
    builder.finish(None).unwrap().bytes().clone()
}

pub fn zeros(record_count: u32, value_bytes: usize) -> Bytes {
    let value = vec![0; value_bytes];
    plain((0..record_count).map(|key| (1, key, &value)))
}

/// `batch` with other bytes at a place, and its length and checksum put right.
pub fn edited(batch: &[u8], at: usize, bytes: &[u8]) -> Bytes {
    let mut batch = batch.to_vec();
    batch[at..][..bytes.len()].copy_from_slice(bytes);
    let (length, checksum) = (batch.len() as u32 - 12, crc32c::crc32c(&batch[21..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch.into()
}

pub fn compressed(plain: &[u8], codec: Codec, compress: impl Fn(&[u8]) -> Vec<u8>) -> Bytes {
    let (header, records) = plain.split_at(BatchHeader::BYTES);
    edited(&[header, &compress(records)].concat(), 22, &[codec as u8])
}
