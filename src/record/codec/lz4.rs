//! LZ4 frames.
//!
//! The library's reader of frames accepts some that Kafka's clients refuse, and clears room for the
//! largest block that a frame allows, which is 4 MiB for the smallest batch of a Go client.

use bytes::{Buf, Bytes};
use xxhash_rust::xxh32::{Xxh32, xxh32};

use super::block::{Element, LargeBlock, WHOLE_BYTES_MAX};
use super::{Flaw, ensure, take};

const MAGIC: u32 = 0x184d_2204;
/// Independent blocks of up to 64 KiB, without checksums.
pub(super) const PLAIN_HEADER: &[u8; 7] = b"\x04\x22\x4d\x18\x60\x40\x82";
/// In a block's length: it is not compressed.
pub(super) const STORED: u32 = 1 << 31;

const VERSION_AND_RESERVED: u8 = 0b1100_0010;
const VERSION_1: u8 = 0b0100_0000;
const INDEPENDENT: u8 = 1 << 5;
const BLOCK_CHECKSUMS: u8 = 1 << 4;
const CONTENT_SIZE: u8 = 1 << 3;
const CONTENT_CHECKSUM: u8 = 1 << 2;
const DICTIONARY: u8 = 1;

/// A block's last match is followed by a token and at least five literals.
const AFTER_MATCH_BYTES_MIN: usize = 6;

pub(super) struct Frame {
    flags: u8,
    block_bytes_max: usize,
    claimed_bytes: Option<u64>,
    expanded_bytes: u64,
    checksum: Xxh32,
    /// What is left of a block that is not compressed.
    stored: Bytes,
    large: Option<Box<LargeBlock>>,
}

impl Frame {
    pub(super) fn open(input: &mut Bytes) -> Result<Self, Flaw> {
        ensure(input.try_get_u32_le()? == MAGIC)?;
        let descriptor = input.clone();
        let (flags, sizes) = (input.try_get_u8()?, input.try_get_u8()?);
        ensure(flags & VERSION_AND_RESERVED == VERSION_1 && sizes & 0b1100_1111 == 0b0100_0000)?;
        if flags & (INDEPENDENT | DICTIONARY) != INDEPENDENT {
            return Err(Flaw::Dependent);
        }
        let claimed_bytes =
            (flags & CONTENT_SIZE != 0).then(|| input.try_get_u64_le()).transpose()?;
        let checksum = xxh32(&descriptor[..descriptor.len() - input.len()], 0);
        ensure(input.try_get_u8()? == (checksum >> 8) as u8)?;
        Ok(Self {
            flags,
            block_bytes_max: 1 << (8 + 2 * (sizes >> 4)),
            claimed_bytes,
            expanded_bytes: 0,
            checksum: Xxh32::new(0),
            stored: Bytes::new(),
            large: None,
        })
    }

    pub(super) fn advance(&mut self, input: &mut Bytes, out: &mut Vec<u8>) -> Result<bool, Flaw> {
        let start = out.len();
        if let Some(block) = &mut self.large {
            if block.advance(out)?.is_some() {
                self.large = None;
            }
        } else if !self.stored.is_empty() {
            out.extend_from_slice(&self.stored.split_to(self.stored.len().min(WHOLE_BYTES_MAX)));
        } else {
            match input.try_get_u32_le()? {
                0 => return self.end(input).map(|()| true),
                length => self.start_block(length, input, out)?,
            }
        }
        self.expanded_bytes += (out.len() - start) as u64;
        if self.flags & CONTENT_CHECKSUM != 0 {
            self.checksum.update(&out[start..]);
        }
        Ok(false)
    }

    fn start_block(
        &mut self,
        length: u32,
        input: &mut Bytes,
        out: &mut Vec<u8>,
    ) -> Result<(), Flaw> {
        let block = take(input, (length & !STORED) as usize)?;
        ensure((1..=self.block_bytes_max).contains(&block.len()))?;
        ensure(self.flags & BLOCK_CHECKSUMS == 0 || input.try_get_u32_le()? == xxh32(&block, 0))?;
        if length & STORED != 0 {
            self.stored = block;
        } else if let Some(size_bytes) = small_size(&block)? {
            ensure((1..=self.block_bytes_max).contains(&size_bytes))?;
            let start = out.len();
            out.resize(start + size_bytes, 0);
            ensure(lz4_flex::block::decompress_into(&block, &mut out[start..]).is_ok())?;
        } else {
            self.large = Some(Box::new(LargeBlock::new(element, block, self.block_bytes_max)));
        }
        Ok(())
    }

    fn end(&self, input: &mut Bytes) -> Result<(), Flaw> {
        ensure(self.claimed_bytes.is_none_or(|bytes| bytes == self.expanded_bytes))?;
        let is_unchecked = self.flags & CONTENT_CHECKSUM == 0;
        ensure(is_unchecked || input.try_get_u32_le()? == self.checksum.digest())
    }
}

/// What a block expands to, if that can be done in one step.
fn small_size(mut block: &[u8]) -> Result<Option<usize>, Flaw> {
    let mut size_bytes = 0;
    while !block.is_empty() && size_bytes <= WHOLE_BYTES_MAX {
        let Element { literal, length, .. } = element(&mut block).ok_or(Flaw::Malformed)?;
        size_bytes += literal.len() + length;
    }
    Ok((size_bytes <= WHOLE_BYTES_MAX).then_some(size_bytes))
}

#[inline]
fn element<'a>(input: &mut &'a [u8]) -> Option<Element<'a>> {
    let token = *input.split_off_first()?;
    let literal_bytes = length(token >> 4, input)?;
    let literal = input.split_off(..literal_bytes)?;
    if input.is_empty() {
        return Some(Element { literal, ..Element::default() });
    }
    let distance = input.try_get_u16_le().ok()?.into();
    let length = 4 + length(token & 15, input)?;
    let is_allowed = distance > 0 && input.len() >= AFTER_MATCH_BYTES_MIN;
    is_allowed.then_some(Element { literal, distance, length })
}

#[inline]
fn length(nibble: u8, input: &mut &[u8]) -> Option<usize> {
    let (mut length, mut has_more) = (usize::from(nibble), nibble == 15);
    while has_more {
        let byte = *input.split_off_first()?;
        (length, has_more) = (length + usize::from(byte), byte == u8::MAX);
    }
    Some(length)
}
