//! Protobuf's fields as they lie in a message, whatever they mean.

use prost::encoding::{WireType, decode_key, decode_varint};

/// A field's value, or one item of a packed list.
#[derive(Clone, Copy)]
pub(super) enum Item<'a> {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    Bytes(&'a [u8]),
}

impl<'a> Item<'a> {
    /// Takes one off the front of `input`. `None` if it is cut short, or is a group.
    pub(super) fn take(wire_type: WireType, input: &mut &'a [u8]) -> Option<Self> {
        Some(match wire_type {
            WireType::Varint => Self::Varint(decode_varint(input).ok()?),
            WireType::ThirtyTwoBit => Self::Fixed32(u32::from_le_bytes(take_array(input)?)),
            WireType::SixtyFourBit => Self::Fixed64(u64::from_le_bytes(take_array(input)?)),
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(input).ok()?).ok()?;
                Self::Bytes(input.split_off(..length)?)
            }
            WireType::StartGroup | WireType::EndGroup => return None,
        })
    }

    pub(super) fn is_default(self) -> bool {
        matches!(self, Self::Varint(0) | Self::Fixed32(0) | Self::Fixed64(0) | Self::Bytes([]))
    }
}

/// Takes a field off the front of `input`, and returns its number and value.
pub(super) fn take_field<'a>(input: &mut &'a [u8]) -> Option<(u32, Item<'a>)> {
    let (number, wire_type) = decode_key(input).ok()?;
    Some((number, Item::take(wire_type, input)?))
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}
