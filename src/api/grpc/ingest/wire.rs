//! Requests, decoded in place: the generated code would allocate for each string of an invocation.

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use smallvec::SmallVec;

use super::refusal::{Refusal, Result};
use crate::proto::ingestion::{IngestionDefaults, IngestionStart};

/// A stream keeps its defaults without a reservation.
const DEFAULTS_BYTES_MAX: usize = 8 << 10;
/// Bounds the work for one message. Each header is a field.
const FIELDS_MAX: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum Request<'a> {
    Start(&'a [u8]),
    Defaults(&'a [u8]),
    Invocation(&'a [u8]),
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn parse(message: &'a [u8]) -> Result<Self> {
        let mut request = None;
        for_each_field(message, |number, value| {
            request = match number {
                1 => Some(Self::Start(value.bytes()?)),
                2 => Some(Self::Defaults(value.bytes()?)),
                3 => Some(Self::Invocation(value.bytes()?)),
                _ => request,
            };
            Ok(())
        })?;
        request.ok_or_else(|| Refusal::go_away("a request has no start, defaults or invocation"))
    }
}

pub(super) fn start(bytes: &[u8]) -> Result<IngestionStart> {
    small(bytes)
}

pub(super) fn defaults(bytes: &[u8]) -> Result<IngestionDefaults> {
    small(bytes)
}

fn small<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    if bytes.len() > DEFAULTS_BYTES_MAX {
        let message = format!("a start or defaults may have at most {DEFAULTS_BYTES_MAX} bytes");
        return Err(Refusal::bad_request(message));
    }
    Ok(M::decode(bytes)?)
}

/// An `IngestionInvocation`.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Fields<'a> {
    pub(super) offset: u64,
    pub(super) scope: Option<&'a str>,
    pub(super) limit_key: Option<&'a str>,
    pub(super) service: Option<&'a str>,
    pub(super) handler: Option<&'a str>,
    pub(super) key: Option<&'a str>,
    pub(super) idempotency_key: Option<&'a str>,
    pub(super) headers: SmallVec<[(&'a str, &'a str); 8]>,
    pub(super) invoke_time_ms: Option<u64>,
    pub(super) traceparent: Option<&'a str>,
    pub(super) tracestate: Option<&'a str>,
    pub(super) payload: &'a [u8],
}

impl<'a> Fields<'a> {
    #[inline]
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut fields = Self::default();
        for_each_field(bytes, |number, value| {
            match number {
                1 => fields.offset = value.number()?,
                2 => fields.scope = Some(value.text()?),
                3 => fields.limit_key = Some(value.text()?),
                4 => fields.service = Some(value.text()?),
                5 => fields.handler = Some(value.text()?),
                6 => fields.key = Some(value.text()?),
                7 => fields.idempotency_key = Some(value.text()?),
                8 => fields.add_header(value.bytes()?)?,
                10 => fields.invoke_time_ms = Some(value.number()?),
                11 => fields.traceparent = Some(value.text()?),
                12 => fields.tracestate = Some(value.text()?),
                13 => fields.payload = value.bytes()?,
                _ => {}
            }
            Ok(())
        })?;
        Ok(fields)
    }

    /// As in any protobuf map, the last entry for a name wins.
    fn add_header(&mut self, entry: &'a [u8]) -> Result<()> {
        let (mut name, mut text) = ("", "");
        for_each_field(entry, |number, value| {
            match number {
                1 => name = value.text()?,
                2 => text = value.text()?,
                _ => {}
            }
            Ok(())
        })?;
        self.headers.retain(|(other, _)| *other != name);
        self.headers.push((name, text));
        // At once, since each further name is compared with all of these.
        super::record::check_headers(self.headers.iter().copied())
    }
}

#[derive(Clone, Copy)]
enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Other,
}

impl<'a> Value<'a> {
    #[inline]
    fn number(self) -> Result<u64> {
        let Self::Number(number) = self else { return Err(malformed("is not a number")) };
        Ok(number)
    }

    #[inline]
    fn bytes(self) -> Result<&'a [u8]> {
        let Self::Bytes(bytes) = self else { return Err(malformed("has no length")) };
        Ok(bytes)
    }

    #[inline]
    fn text(self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| malformed("is not UTF-8"))
    }
}

#[inline]
fn for_each_field<'a>(
    mut bytes: &'a [u8],
    mut visit: impl FnMut(u32, Value<'a>) -> Result<()>,
) -> Result<()> {
    for _ in 0..=FIELDS_MAX {
        if bytes.is_empty() {
            return Ok(());
        }
        let (number, wire_type) = decode_key(&mut bytes)?;
        let value = match wire_type {
            WireType::Varint => Value::Number(decode_varint(&mut bytes)?),
            WireType::LengthDelimited => {
                let length = decode_varint(&mut bytes)? as usize;
                Value::Bytes(bytes.split_off(..length).ok_or_else(|| malformed("is cut short"))?)
            }
            WireType::StartGroup => return Err(malformed("is a group")),
            _ => {
                skip_field(wire_type, number, &mut bytes, DecodeContext::default())?;
                Value::Other
            }
        };
        visit(number, value)?;
    }
    Err(Refusal::bad_request(format!("a message has more than {FIELDS_MAX} fields and headers")))
}

fn malformed(flaw: &str) -> Refusal {
    Refusal::go_away(format_args!("a request is malformed: a field {flaw}"))
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::proto::ingestion::IngestionInvocation;

    fn owned(fields: Fields<'_>) -> IngestionInvocation {
        let text = |text: Option<&str>| text.map(str::to_owned);
        let headers = fields.headers.iter().map(|&(name, value)| (name.into(), value.into()));
        IngestionInvocation {
            offset: fields.offset,
            scope: text(fields.scope),
            limit_key: text(fields.limit_key),
            service: text(fields.service),
            handler: text(fields.handler),
            key: text(fields.key),
            idempotency_key: text(fields.idempotency_key),
            additional_headers: headers.collect(),
            invoke_time_ts_ms: fields.invoke_time_ms,
            traceparent: text(fields.traceparent),
            tracestate: text(fields.tracestate),
            payload: fields.payload.to_vec().into(),
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn invocations_decode_as_the_generated_code_has_them_even_when_damaged(
            (offset, invoke_time_ms) in any::<(u64, Option<u64>)>(),
            texts in vec(prop::option::of("\\PC{0,6}"), 8),
            headers in btree_map("[ab]{0,2}", "\\PC{0,3}", 0..4),
            payload in vec(any::<u8>(), 0..20),
            (place, byte) in any::<(prop::sample::Index, u8)>(),
        ) {
            let text = |index: usize| texts[index].as_deref();
            let invocation = owned(Fields {
                offset,
                scope: text(0),
                limit_key: text(1),
                service: text(2),
                handler: text(3),
                key: text(4),
                idempotency_key: text(5),
                headers: headers.iter().map(|(name, value)| (&**name, &**value)).collect(),
                invoke_time_ms,
                traceparent: text(6),
                tracestate: text(7),
                payload: &payload,
            });
            let mut bytes = invocation.encode_to_vec();
            prop_assert_eq!(Fields::parse(&bytes).map(owned), Ok(invocation));

            bytes.insert(place.index(bytes.len() + 1), byte);
            if let Ok(fields) = Fields::parse(&bytes) {
                prop_assert_eq!(IngestionInvocation::decode(&bytes[..]), Ok(owned(fields)));
            }
        }
    }
}
