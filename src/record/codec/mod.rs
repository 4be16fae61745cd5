//! Kafka's four compression formats, expanded a bounded step at a time.
//!
//! The decoders accept only what both Java's client and librdkafka can read: one stream, with
//! nothing after it.

mod block;
mod encoder;
mod lz4;
mod snappy;
mod stream;

use std::fmt;

use bytes::Bytes;
pub(super) use encoder::Encoder;

use super::{EXPANDED_BYTES_MAX, InvalidBatch};

/// A step ends once it has made or taken this much, which is less than a millisecond's work.
const STEP_OUTPUT_BYTES: usize = 256 << 10;
const STEP_INPUT_BYTES: usize = 64 << 10;
/// The most output that a decoder has to keep because later input may refer to it.
const HISTORY_BYTES_MAX: usize = 16 << 20;

/// How a batch's records are compressed. The numbers are those in its attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// One gzip member.
    Gzip = 1,
    /// One raw block, or blocks in the framing of Java's xerial library.
    Snappy = 2,
    /// One LZ4 frame of independent blocks.
    Lz4 = 3,
    /// One Zstandard frame.
    Zstd = 4,
}

impl Codec {
    /// Every codec.
    pub const ALL: [Self; 4] = [Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];
}

impl fmt::Display for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["gzip", "snappy", "lz4", "zstd"][*self as usize - 1])
    }
}

/// Why compressed data was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    /// It breaks its format's rules, ends too soon or fails its own checksum.
    #[error("is malformed or cut short")]
    Malformed,
    /// Consumers disagree on what to do with the rest.
    #[error("goes on after the end of its stream")]
    Trailing,
    /// The zstd library refuses such a frame unless it is told otherwise.
    #[error("has a window above 128 MiB, which Kafka's clients refuse")]
    Window,
    /// An LZ4 frame's blocks refer to each other or to a dictionary.
    #[error("has linked blocks or a dictionary, which Kafka's Java client refuses")]
    Dependent,
    /// A raw snappy block, or a zstd frame with a larger window, expands too far.
    #[error("needs more than {} MiB of memory to expand: send smaller batches", HISTORY_BYTES_MAX >> 20)]
    History,
}

enum Format {
    Gzip(stream::Gzip),
    Snappy(snappy::Blocks),
    Lz4(lz4::Frame),
    Zstd(stream::Zstd),
}

pub(crate) struct Decoder {
    codec: Codec,
    format: Format,
    input: Bytes,
    expanded_bytes: usize,
}

impl Decoder {
    pub(crate) fn new(codec: Codec, mut input: Bytes) -> Result<Self, InvalidBatch> {
        let format = match codec {
            Codec::Gzip => Ok(Format::Gzip(stream::Gzip::new())),
            Codec::Snappy => snappy::Blocks::open(&mut input).map(Format::Snappy),
            Codec::Lz4 => lz4::Frame::open(&mut input).map(Format::Lz4),
            Codec::Zstd => stream::Zstd::open(&input).map(Format::Zstd),
        };
        let format = format.map_err(|flaw| InvalidBatch::Compression(codec, flaw))?;
        Ok(Self { codec, format, input, expanded_bytes: 0 })
    }

    /// Appends some more to `out`. Returns whether that was the last, after which this must not be
    /// called again.
    pub(crate) fn step(&mut self, out: &mut Vec<u8>) -> Result<bool, InvalidBatch> {
        let Self { codec, format, input, expanded_bytes } = self;
        let (mut made_bytes, mut taken_bytes) = (0, 0);
        while made_bytes < STEP_OUTPUT_BYTES && taken_bytes < STEP_INPUT_BYTES {
            let (input_bytes, out_bytes) = (input.len(), out.len());
            let is_done = match format {
                Format::Gzip(format) => format.advance(input, out),
                Format::Snappy(format) => format.advance(input, out),
                Format::Lz4(format) => format.advance(input, out),
                Format::Zstd(format) => format.advance(input, out),
            };
            let is_done = is_done.map_err(|flaw| InvalidBatch::Compression(*codec, flaw))?;
            taken_bytes += input_bytes - input.len();
            made_bytes += out.len() - out_bytes;
            *expanded_bytes += out.len() - out_bytes;
            if *expanded_bytes > EXPANDED_BYTES_MAX {
                return Err(InvalidBatch::ExpandsTooFar);
            }
            if is_done {
                let trailing = InvalidBatch::Compression(*codec, Flaw::Trailing);
                return input.is_empty().then_some(true).ok_or(trailing);
            }
        }
        Ok(false)
    }
}

fn take(input: &mut Bytes, length: usize) -> Result<Bytes, Flaw> {
    ensure(length <= input.len()).map(|()| input.split_to(length))
}

fn ensure(is_well_formed: bool) -> Result<(), Flaw> {
    is_well_formed.then_some(()).ok_or(Flaw::Malformed)
}

impl From<bytes::TryGetError> for Flaw {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Malformed
    }
}
