//! Zigzag variable-length integers, as Kafka's records and our segment indexes use them.

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

/// How many bytes [`put`] writes for `value`.
#[inline]
pub(crate) fn size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub(crate) fn put(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

/// Takes one integer off the front of `input`. `None` if it is cut short or overflows 64 bits.
#[inline]
pub(crate) fn take(input: &mut &[u8]) -> Option<i64> {
    let mut value = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (shift < 63 || byte < 2).then_some((value >> 1) as i64 ^ -((value & 1) as i64));
        }
    }
    None
}

/// Like [`take`], for a field that Kafka's clients read as 32 bits from at most five bytes.
#[inline]
pub(crate) fn take_i32(input: &mut &[u8]) -> Option<i32> {
    let before = input.len();
    let value = i32::try_from(take(input)?).ok()?;
    (before - input.len() <= 5).then_some(value)
}
