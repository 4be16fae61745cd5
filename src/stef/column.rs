//! The codes that columns are made of.

use super::StefError;

/// A frame is followed by this many zeros, so that any of its bytes starts a whole word.
pub(super) const PADDING_BYTES: usize = 8;

/// A [`StefError`] that is cheap to pass on.
pub(super) type Fault = &'static StefError;

const OVERRUN: Fault = &StefError::Corrupt("a column ends before its frame's records do");
const BAD_NUMBER: Fault = &StefError::Corrupt("a number is malformed");
/// The size of a compact integer, by its leading zeros.
const COMPACT_BITS: [u32; 8] = [1, 4, 8, 16, 24, 32, 40, 56];

/// A place in one column of a frame, and what its code remembers from one value to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Column {
    /// In bits from the start of the frame, most significant first.
    position: usize,
    end: usize,
    last: u64,
    /// An integer's last difference, or a float's numbers of leading and trailing zeros.
    trend: u64,
}

impl Column {
    pub(super) fn point_at(&mut self, bytes: std::ops::Range<usize>) {
        (self.position, self.end) = (bytes.start * 8, bytes.end * 8);
    }

    /// At least 57 bits from `position` on, at the top of a word.
    #[inline(always)]
    pub(super) fn peek_at(frame: &[u8], position: usize) -> u64 {
        let word = frame.get(position / 8..position / 8 + 8).and_then(<[u8]>::first_chunk);
        word.map_or(0, |word| u64::from_be_bytes(*word)) << (position % 8)
    }

    /// The varint at `position` and its size in bits, if it has one byte or two.
    #[inline(always)]
    pub(super) fn short_uvarint(frame: &[u8], position: usize) -> Option<(u64, usize)> {
        let &[first, second] = frame.get(position / 8..position / 8 + 2)? else { return None };
        // Without a branch, since references to a dictionary take one byte or two at random.
        let has_second = usize::from(first >> 7);
        let number = u64::from(first & 0x7f) | ((u64::from(second) << 7) * has_second as u64);
        (first & second < 0x80).then_some((number, 8 + 8 * has_second))
    }

    #[inline(always)]
    fn peek(&self, frame: &[u8]) -> u64 {
        Self::peek_at(frame, self.position)
    }

    #[inline(always)]
    pub(super) fn position(&self) -> usize {
        self.position
    }

    #[inline(always)]
    pub(super) fn move_to(&mut self, position: usize) -> Result<(), Fault> {
        self.position = position;
        if position <= self.end { Ok(()) } else { Err(OVERRUN) }
    }

    #[inline(always)]
    fn skip(&mut self, bit_count: usize) -> Result<(), Fault> {
        self.move_to(self.position + bit_count)
    }

    /// Up to 64 bits.
    #[inline(always)]
    pub(super) fn bits(&mut self, frame: &[u8], mut count: u32) -> Result<u64, Fault> {
        let mut high = 0;
        if count > 56 {
            count -= 32;
            high = self.peek(frame) >> 32 << count;
            self.position += 32;
        }
        let low = self.peek(frame) >> 1 >> (63 - count);
        self.skip(count as usize).map(|()| high | low)
    }

    #[inline(always)]
    pub(super) fn compact(&mut self, frame: &[u8]) -> Result<u64, Fault> {
        let word = self.peek(frame);
        let size_bits = *COMPACT_BITS.get(word.leading_zeros() as usize).ok_or(BAD_NUMBER)?;
        let marker = 1 << word.ilog2();
        self.skip(size_bits as usize).map(|()| (word ^ marker) >> (64 - size_bits))
    }

    /// Only for a column of whole bytes.
    #[inline(always)]
    pub(super) fn uvarint(&mut self, frame: &[u8]) -> Result<u64, Fault> {
        match Self::short_uvarint(frame, self.position) {
            Some((number, size_bits)) => self.skip(size_bits).map(|()| number),
            None => self.long_uvarint(frame),
        }
    }

    #[inline(never)]
    fn long_uvarint(&mut self, frame: &[u8]) -> Result<u64, Fault> {
        let word = self.peek(frame).swap_bytes();
        let size_bits = (!word & 0x8080_8080_8080_8080).trailing_zeros() + 1;
        if size_bits <= 64 {
            // Closes the gaps between the groups of seven bits, in three steps.
            let mut number = word & (u64::MAX >> (64 - size_bits));
            number = (number & 0x007f_007f_007f_007f) | (number & 0x7f00_7f00_7f00_7f00) >> 1;
            number = (number & 0x0000_3fff_0000_3fff) | (number & 0x3fff_0000_3fff_0000) >> 2;
            number = (number & 0x0fff_ffff) | (number >> 32) << 28;
            return self.skip(size_bits as usize).map(|()| number);
        }
        let whole = frame.get(self.position / 8..).unwrap_or_default();
        let mut rest = whole;
        let number = take_uvarint(&mut rest).ok_or(BAD_NUMBER)?;
        self.skip(8 * (whole.len() - rest.len())).map(|()| number)
    }

    #[inline(always)]
    pub(super) fn varint(&mut self, frame: &[u8]) -> Result<i64, Fault> {
        self.uvarint(frame).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline]
    pub(super) fn bytes<'a>(&mut self, frame: &'a [u8], length: usize) -> Result<&'a [u8], Fault> {
        let bytes =
            frame.get(self.position / 8..).and_then(|rest| rest.get(..length)).ok_or(OVERRUN)?;
        self.skip(8 * length).map(|()| bytes)
    }

    /// Coded as the change of its difference from the last.
    #[inline(always)]
    pub(super) fn integer(&mut self, frame: &[u8]) -> Result<u64, Fault> {
        self.trend = self.trend.wrapping_add_signed(self.varint(frame)?);
        self.last = self.last.wrapping_add(self.trend);
        Ok(self.last)
    }

    /// Coded as the window of bits in which it differs from the last.
    #[inline]
    pub(super) fn float(&mut self, frame: &[u8]) -> Result<u64, Fault> {
        let head = self.peek(frame) >> 51;
        match head >> 11 {
            0b00 | 0b01 => return self.skip(1).map(|()| self.last),
            0b10 => self.position += 2,
            _ => {
                let (leading, width) = (head >> 6 & 31, (head & 63) + 1);
                let trailing = 64u64.checked_sub(leading + width).ok_or(BAD_NUMBER)?;
                self.trend = leading << 8 | trailing;
                self.position += 13;
            }
        }
        let (leading, trailing) = ((self.trend >> 8) as u32, (self.trend & 0xff) as u32);
        self.last ^= self.bits(frame, 64 - leading - trailing)? << trailing;
        Ok(self.last)
    }
}

/// `None` if it is cut short or too long.
#[inline]
pub(super) fn take_uvarint(input: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(input).ok()
}

#[inline]
pub(super) fn put_uvarint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}
