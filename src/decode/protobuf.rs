//! Protobuf to JSON, by a descriptor, with the scalar types and the hex ids that OTLP has.
//!
//! The JSON is written straight from the bytes. A `DynamicMessage` takes hundreds of bytes for each
//! nested message, which can be two bytes of input, so one record could use up a broker's memory.

use std::io::{self, Write};
use std::ops::Range;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use bytesize::ByteSize;
use prost::encoding::WireType;
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::value::RawValue;

use super::wire::{Item, take_field};

/// Messages within messages. A map within an attribute's value takes three.
const DEPTH_MAX: usize = 256;

type Result<T = ()> = std::result::Result<T, Flaw>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Flaw {
    #[error("its {0} is cut short, or is not protobuf")]
    Malformed(String),
    #[error("it has a field {0}, which such a message has not")]
    Foreign(u32),
    #[error("its {} has the wrong type", name(.0))]
    WrongType(FieldDescriptor),
    #[error("its {} is not UTF-8", name(.0))]
    NotText(FieldDescriptor),
    #[error("it is nested more than {DEPTH_MAX} messages deep")]
    TooDeep,
    #[error(transparent)]
    Output(#[from] io::Error),
}

fn name(field: &FieldDescriptor) -> String {
    format!("{}.{}", field.parent_message().name(), field.name())
}

pub(super) fn to_json(
    message: &MessageDescriptor,
    bytes: &[u8],
    bytes_max: usize,
) -> Result<Box<RawValue>> {
    let mut out = Output { json: Vec::new(), spent_bytes: 0, bytes_max };
    out.put_message(message, bytes, 1)?;
    let json = String::from_utf8(out.json).map_err(io::Error::other)?;
    Ok(RawValue::from_string(json).map_err(io::Error::from)?)
}

/// A field that a message has, and the bytes from its first value to its last.
struct Present {
    field: FieldDescriptor,
    span: Range<usize>,
}

/// Finds a message's fields. One can come many times and in any order, but JSON names it once.
fn survey(message: &MessageDescriptor, bytes: &[u8], is_root: bool) -> Result<Vec<Present>> {
    let (mut found, mut rest) = (Vec::<Present>::new(), bytes);
    while !rest.is_empty() {
        let start = bytes.len() - rest.len();
        let (number, _) =
            take_field(&mut rest).ok_or_else(|| Flaw::Malformed(message.name().to_owned()))?;
        let end = bytes.len() - rest.len();
        if let Some(present) = found.iter_mut().find(|present| present.field.number() == number) {
            present.span.end = end;
        } else if let Some(field) = message.get_field(number) {
            if let Some(oneof) = field.containing_oneof() {
                found.retain(|other| other.field.containing_oneof().as_ref() != Some(&oneof));
            }
            found.push(Present { field, span: start..end });
        } else if is_root {
            // Many a text is also a run of unknown fields, and would pass for an empty message.
            return Err(Flaw::Foreign(number));
        }
    }
    found.sort_unstable_by_key(|present| present.field.number());
    Ok(found)
}

/// The values of one field, in bytes that have been surveyed.
fn items(number: u32, mut bytes: &[u8]) -> impl Iterator<Item = Item<'_>> + Clone {
    let fields =
        std::iter::from_fn(move || if bytes.is_empty() { None } else { take_field(&mut bytes) });
    fields.filter_map(move |(other, item)| (other == number).then_some(item))
}

/// How each item of a packed list is encoded, for the kinds that can be packed.
fn packed_type(kind: &Kind) -> Option<WireType> {
    Some(kind.wire_type()).filter(|wire_type| *wire_type != WireType::LengthDelimited)
}

struct Output {
    json: Vec<u8>,
    /// The JSON, and the copies that were made on the way.
    spent_bytes: usize,
    bytes_max: usize,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.spend(bytes.len())?;
        self.json.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Output {
    fn spend(&mut self, size_bytes: usize) -> io::Result<()> {
        self.spent_bytes += size_bytes;
        if self.spent_bytes > self.bytes_max {
            let limit = ByteSize(self.bytes_max as u64);
            return Err(io::Error::other(format!("as JSON it is above the limit of {limit}")));
        }
        Ok(())
    }

    /// Writes a comma, unless an object or an array has just been opened.
    fn separate(&mut self) -> io::Result<()> {
        if matches!(self.json.last(), Some(b'{' | b'[')) { Ok(()) } else { self.write_all(b",") }
    }

    fn put_message(&mut self, message: &MessageDescriptor, bytes: &[u8], depth: usize) -> Result {
        if depth > DEPTH_MAX {
            return Err(Flaw::TooDeep);
        }
        self.write_all(b"{")?;
        for Present { field, span } in survey(message, bytes, depth == 1)? {
            let items = items(field.number(), &bytes[span]);
            let Some(last) = items.clone().last() else { continue };
            if last.is_default() && !field.is_list() && !field.supports_presence() {
                continue;
            }
            self.separate()?;
            write!(self, "\"{}\":", field.json_name())?;
            if field.is_list() {
                self.put_list(&field, items, depth)?;
            } else if field.kind().as_message().is_some() && items.clone().nth(1).is_some() {
                let merged = self.merge(&field, items)?;
                self.put_item(&field, Item::Bytes(&merged), depth)?;
            } else {
                self.put_item(&field, last, depth)?;
            }
        }
        Ok(self.write_all(b"}")?)
    }

    /// A message that comes in several parts means what they would mean if they were joined.
    fn merge<'a>(
        &mut self,
        field: &FieldDescriptor,
        parts: impl Iterator<Item = Item<'a>>,
    ) -> Result<Vec<u8>> {
        let mut merged = Vec::new();
        for part in parts {
            let Item::Bytes(part) = part else { return Err(Flaw::WrongType(field.clone())) };
            self.spend(part.len())?;
            merged.extend_from_slice(part);
        }
        Ok(merged)
    }

    fn put_list<'a>(
        &mut self,
        field: &FieldDescriptor,
        items: impl Iterator<Item = Item<'a>>,
        depth: usize,
    ) -> Result {
        let packed_type = packed_type(&field.kind());
        self.write_all(b"[")?;
        for item in items {
            let (Some(wire_type), Item::Bytes(mut packed)) = (packed_type, item) else {
                self.separate()?;
                self.put_item(field, item, depth)?;
                continue;
            };
            while !packed.is_empty() {
                let item = Item::take(wire_type, &mut packed)
                    .ok_or_else(|| Flaw::Malformed(name(field)))?;
                self.separate()?;
                self.put_item(field, item, depth)?;
            }
        }
        Ok(self.write_all(b"]")?)
    }

    fn put_item(&mut self, field: &FieldDescriptor, item: Item<'_>, depth: usize) -> Result {
        match (field.kind(), item) {
            (Kind::Message(message), Item::Bytes(bytes)) => {
                self.put_message(&message, bytes, depth + 1)
            }
            _ => self.put_scalar(field, item),
        }
    }

    fn put_scalar(&mut self, field: &FieldDescriptor, item: Item<'_>) -> Result {
        Ok(match (field.kind(), item) {
            (Kind::String, Item::Bytes(bytes)) => {
                let text = str::from_utf8(bytes).map_err(|_| Flaw::NotText(field.clone()))?;
                serde_json::to_writer(self, text).map_err(io::Error::from)
            }
            (Kind::Bytes, Item::Bytes(id)) if field.name().ends_with("_id") => {
                write!(self, "\"{}\"", const_hex::display(id))
            }
            (Kind::Bytes, Item::Bytes(bytes)) => {
                write!(self, "\"{}\"", Base64Display::new(bytes, &BASE64_STANDARD))
            }
            (Kind::Bool, Item::Varint(bits)) => write!(self, "{}", bits != 0),
            (Kind::Int32, Item::Varint(bits)) => write!(self, "{}", bits as i32),
            (Kind::Uint32, Item::Varint(bits)) => write!(self, "{}", bits as u32),
            (Kind::Sint32, Item::Varint(bits)) => {
                write!(self, "{}", (bits as u32 >> 1) as i32 ^ -(bits as i32 & 1))
            }
            (Kind::Fixed32, Item::Fixed32(bits)) => write!(self, "{bits}"),
            (Kind::Int64, Item::Varint(bits)) | (Kind::Sfixed64, Item::Fixed64(bits)) => {
                write!(self, "\"{}\"", bits as i64)
            }
            (Kind::Uint64, Item::Varint(bits)) | (Kind::Fixed64, Item::Fixed64(bits)) => {
                write!(self, "\"{bits}\"")
            }
            (Kind::Double, Item::Fixed64(bits)) => self.put_double(f64::from_bits(bits)),
            _ => return Err(Flaw::WrongType(field.clone())),
        }?)
    }

    fn put_double(&mut self, number: f64) -> io::Result<()> {
        match number {
            f64::INFINITY => self.write_all(b"\"Infinity\""),
            f64::NEG_INFINITY => self.write_all(b"\"-Infinity\""),
            _ if number.is_nan() => self.write_all(b"\"NaN\""),
            _ => Ok(serde_json::to_writer(self, &number)?),
        }
    }
}
