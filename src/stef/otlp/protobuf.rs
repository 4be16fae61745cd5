//! Writing protobuf in one pass, and the attributes that every signal has.

use crate::stef::column::put_uvarint;
use crate::stef::{Invalid, Value};

pub(super) type Result<T, E = Invalid> = std::result::Result<T, E>;

/// Protobuf's readers stop at 100 messages, and each level of a map takes three.
const VALUE_DEPTH_MAX: usize = 28;
const NOT_UTF8: Invalid = Invalid("a string is not UTF-8");

const VARINT: u8 = 0;
const FIXED64: u8 = 1;
const LENGTH_DELIMITED: u8 = 2;
const FIXED32: u8 = 5;

/// A message's fields. As in proto3, zero and empty are left out unless a method says otherwise.
#[derive(Default)]
pub(super) struct Message {
    pub(super) bytes: Vec<u8>,
    bytes_max: usize,
}

impl Message {
    pub(super) fn restart(&mut self, bytes_max: usize) {
        self.bytes.clear();
        self.bytes_max = bytes_max;
    }

    /// Right for numbers up to 15, and the first byte for 16.
    #[inline(always)]
    fn tag(number: u8, wire_type: u8) -> u8 {
        number << 3 | wire_type
    }

    /// Starts a field whose length [`Self::close`] fills in, and returns where its content starts.
    #[inline(always)]
    pub(super) fn open(&mut self, number: u8) -> usize {
        self.bytes.extend_from_slice(&[Self::tag(number, LENGTH_DELIMITED), 0]);
        self.bytes.len()
    }

    #[inline(always)]
    pub(super) fn close(&mut self, start: usize) {
        match self.bytes.len() - start {
            length @ ..0x80 => self.bytes[start - 1] = length as u8,
            length => self.close_long(start, length),
        }
    }

    /// Moves the content to make room for the rest of its length.
    fn close_long(&mut self, start: usize, length: usize) {
        let (mut prefix, prefix_bytes) =
            ([0; 10], prost::encoding::encoded_len_varint(length as u64));
        prost::encoding::encode_varint(length as u64, &mut &mut prefix[..]);
        self.bytes.resize(self.bytes.len() + prefix_bytes - 1, 0);
        self.bytes.copy_within(start..start + length, start + prefix_bytes - 1);
        self.bytes[start - 1..][..prefix_bytes].copy_from_slice(&prefix[..prefix_bytes]);
    }

    /// Written even if it is empty. A small record can refer to a large string many times, so this
    /// is also where the size is checked.
    #[inline(always)]
    pub(super) fn nested(
        &mut self,
        number: u8,
        write: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let start = self.open(number);
        write(self)?;
        self.close(start);
        if self.bytes.len() > self.bytes_max { Err(Invalid::TOO_LARGE) } else { Ok(()) }
    }

    /// Written even if it is empty.
    #[inline(always)]
    pub(super) fn bytes(&mut self, number: u8, bytes: &[u8]) {
        self.varint_as(Self::tag(number, LENGTH_DELIMITED), bytes.len() as u64);
        self.bytes.extend_from_slice(bytes);
    }

    #[inline(always)]
    pub(super) fn string(&mut self, number: u8, value: &Value) -> Result<()> {
        if value.text.is_some() {
            self.bytes(number, value.utf8().ok_or(NOT_UTF8)?);
        }
        Ok(())
    }

    #[inline(always)]
    fn varint_as(&mut self, tag: u8, value: u64) {
        if value < 0x80 {
            return self.bytes.extend_from_slice(&[tag, value as u8]);
        }
        self.bytes.push(tag);
        put_uvarint(&mut self.bytes, value);
    }

    #[inline(always)]
    pub(super) fn uint32(&mut self, number: u8, value: u64) -> Result<()> {
        if value != 0 {
            self.varint_as(Self::tag(number, VARINT), narrowed(value)?.into());
        }
        Ok(())
    }

    pub(super) fn sint32(&mut self, number: u8, value: u64) -> Result<()> {
        self.uint32(number, value << 1 ^ (value as i64 >> 63) as u64)
    }

    /// Written even if it is zero.
    #[inline(always)]
    pub(super) fn fixed64(&mut self, number: u8, bits: u64) {
        let mut field = [Self::tag(number, FIXED64); 9];
        field[1..].copy_from_slice(&bits.to_le_bytes());
        self.bytes.extend_from_slice(&field);
    }

    /// For numbers up to 31.
    pub(super) fn fixed32(&mut self, number: u8, value: u64) -> Result<()> {
        if value != 0 {
            put_uvarint(&mut self.bytes, Self::tag(number, FIXED32).into());
            self.bytes.extend_from_slice(&narrowed(value)?.to_le_bytes());
        }
        Ok(())
    }

    pub(super) fn packed(
        &mut self,
        number: u8,
        array: &Value,
        put: impl Fn(&mut Vec<u8>, u64),
    ) -> Result<()> {
        if array.parts.is_empty() {
            return Ok(());
        }
        self.nested(number, |out| {
            array.parts.iter().for_each(|element| put(&mut out.bytes, element.bits));
            Ok(())
        })
    }

    /// A trace's or span's id of `N` bytes, which senders write as they are or in hexadecimal.
    #[inline]
    pub(super) fn id<const N: usize>(&mut self, number: u8, id: &Value) -> Result<()> {
        const MALFORMED: Invalid =
            Invalid("an id is not 16 bytes for a trace or 8 for a span, as they are or in hex");
        let mut bytes = [0; N];
        match id.bytes() {
            [] => {}
            raw if raw.len() == N => bytes.copy_from_slice(raw),
            hex => const_hex::decode_to_slice(hex, &mut bytes).or(Err(MALFORMED))?,
        }
        if bytes != [0; N] {
            self.bytes(number, &bytes);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn attributes(&mut self, number: u8, attributes: &Value) -> Result<()> {
        self.pairs(number, attributes, 0)
    }

    fn pairs(&mut self, number: u8, multimap: &Value, depth: usize) -> Result<()> {
        for [key, value] in multimap.parts.as_chunks().0 {
            self.nested(number, |out| {
                out.string(1, key)?;
                out.nested(2, |out| out.any_value(value, depth))
            })?;
        }
        Ok(())
    }

    /// STEF's choices have the numbers of OTLP's fields.
    #[inline(always)]
    fn any_value(&mut self, value: &Value, depth: usize) -> Result<()> {
        match value.choice {
            1 => self.bytes(1, value.utf8().ok_or(NOT_UTF8)?),
            number @ (2 | 3) => self.varint_as(Self::tag(number, VARINT), value.bits),
            4 => self.fixed64(4, value.bits),
            5 | 6 => self.collection(value, depth + 1)?,
            7 => self.bytes(7, value.bytes()),
            _ => {}
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<()> {
        if depth > VALUE_DEPTH_MAX {
            return Err(Invalid::TOO_DEEP);
        }
        self.nested(value.choice, |out| match value.choice {
            5 => {
                value.parts.iter().try_for_each(|it| out.nested(1, |out| out.any_value(it, depth)))
            }
            _ => out.pairs(1, value, depth),
        })
    }
}

fn narrowed(value: u64) -> Result<u32> {
    value.try_into().or(Err(Invalid("a number is too large for OTLP's 32 bits")))
}
