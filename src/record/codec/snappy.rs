//! Snappy: one raw block, as librdkafka writes it, or blocks in the xerial framing, as Java does.

use bytes::{Buf, Bytes};

use super::block::{Element, LargeBlock, WHOLE_BYTES_MAX};
use super::{Flaw, HISTORY_BYTES_MAX, ensure, take};

/// A magic number, which no raw block can start with, a version and the oldest compatible one.
pub(super) const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_MAGIC_BYTES: usize = 8;

pub(super) struct Blocks {
    is_framed: bool,
    /// With the size that it claims.
    large: Option<(Box<LargeBlock>, usize)>,
}

impl Blocks {
    pub(super) fn open(input: &mut Bytes) -> Result<Self, Flaw> {
        let is_framed = input.starts_with(&XERIAL_HEADER[..XERIAL_MAGIC_BYTES]);
        if is_framed {
            input.advance(XERIAL_MAGIC_BYTES);
            let (version, _oldest_version) = (input.try_get_i32()?, input.try_get_i32()?);
            ensure(version >= 1)?;
        }
        Ok(Self { is_framed, large: None })
    }

    pub(super) fn advance(&mut self, input: &mut Bytes, out: &mut Vec<u8>) -> Result<bool, Flaw> {
        match &mut self.large {
            Some((block, claimed_bytes)) => {
                if let Some(size_bytes) = block.advance(out)? {
                    ensure(size_bytes == *claimed_bytes)?;
                    self.large = None;
                }
            }
            None => {
                let length =
                    if self.is_framed { input.try_get_u32()? as usize } else { input.len() };
                self.start_block(take(input, length)?, out)?;
            }
        }
        Ok(self.large.is_none() && input.is_empty())
    }

    fn start_block(&mut self, block: Bytes, out: &mut Vec<u8>) -> Result<(), Flaw> {
        match snap::raw::decompress_len(&block).map_err(|_| Flaw::Malformed)? {
            0 => return Err(Flaw::Malformed),
            size_bytes if size_bytes > HISTORY_BYTES_MAX => return Err(Flaw::History),
            size_bytes if size_bytes > WHOLE_BYTES_MAX => {
                let size_length = 1 + block.iter().take_while(|&&byte| byte >= 0x80).count();
                let large = LargeBlock::new(element, block.slice(size_length..), size_bytes);
                self.large = Some((Box::new(large), size_bytes));
            }
            size_bytes => {
                let start = out.len();
                out.resize(start + size_bytes, 0);
                ensure(snap::raw::Decoder::new().decompress(&block, &mut out[start..]).is_ok())?;
            }
        }
        Ok(())
    }
}

fn element<'a>(input: &mut &'a [u8]) -> Option<Element<'a>> {
    let tag = usize::from(*input.split_off_first()?);
    let mut number = |width| input.try_get_uint_le(width).ok().map(|number| number as usize);
    let (distance, length) = match (tag & 3, tag >> 2) {
        (0, length) => {
            let length = if length < 60 { length } else { number(length - 59)? };
            return Some(Element { literal: input.split_off(..length + 1)?, ..Element::default() });
        }
        (1, bits) => (bits >> 3 << 8 | number(1)?, 4 + (bits & 7)),
        (2, length) => (number(2)?, length + 1),
        (_, length) => (number(4)?, length + 1),
    };
    Some(Element { literal: &[], distance, length })
}
