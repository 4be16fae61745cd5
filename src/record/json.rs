//! The JSON form of a record, shared by the REST API and the command line.
//!
//! ```json
//! {"partition":0,"offset":7,"timestamp":1700000000000,"key":null,"valueBase64":"/w==",
//!  "headers":[{"key":"source","value":"till 4"}]}
//! ```
//!
//! Bytes that are UTF-8, with at most a quarter control characters, appear as text under `key` or
//! `value`, and others under `keyBase64` or `valueBase64`. What [`Stored`] writes, [`NewRecord`] reads.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Header, Headers, Record};
use crate::decode::Format;

const KEY: [&str; 2] = ["key", "keyBase64"];
const VALUE: [&str; 2] = ["value", "valueBase64"];

/// A record that was read from a partition, ready to be serialized.
#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    /// Where it was read.
    pub partition: u32,
    /// What was read.
    pub record: &'a Record<'a>,
}

impl<'a> Stored<'a> {
    pub(crate) fn fields(&self) -> Fields<'a, Headers<'a>> {
        let Record { offset, timestamp_ms, key, value, headers, .. } = self.record.clone();
        let partition = self.partition;
        Fields { partition, offset, timestamp_ms, key, value, headers, decoding: None }
    }
}

impl Serialize for Stored<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.fields().serialize(serializer)
    }
}

/// How a value is to be shown. One that cannot be is shown as it is stored, with `decodeError`.
#[derive(Clone, Copy)]
pub(crate) struct Decoding {
    pub(crate) format: Format,
    pub(crate) json_bytes_max: usize,
}

/// A stored record's fields, however the record is held.
pub(crate) struct Fields<'a, H> {
    pub(crate) partition: u32,
    pub(crate) offset: i64,
    pub(crate) timestamp_ms: i64,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: H,
    pub(crate) decoding: Option<Decoding>,
}

impl<'a, H: Iterator<Item = Header<'a>> + Clone> Serialize for Fields<'a, H> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("partition", &self.partition)?;
        map.serialize_entry("offset", &self.offset)?;
        map.serialize_entry("timestamp", &self.timestamp_ms)?;
        put_bytes(&mut map, KEY, self.key)?;
        let decoded = self
            .decoding
            .zip(self.value)
            .map(|(decoding, value)| decoding.format.to_json(value, decoding.json_bytes_max));
        match decoded {
            None => put_bytes(&mut map, VALUE, self.value)?,
            Some(Ok(json)) => map.serialize_entry("value", &json)?,
            Some(Err(error)) => {
                put_bytes(&mut map, VALUE, self.value)?;
                map.serialize_entry("decodeError", &error.to_string())?;
            }
        }
        map.serialize_entry("headers", &Vec::from_iter(self.headers.clone().map(StoredHeader)))?;
        map.end()
    }
}

struct StoredHeader<'a>(Header<'a>);

impl Serialize for StoredHeader<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (name, value) = self.0;
        let mut map = serializer.serialize_map(Some(2))?;
        map.serialize_entry("key", name)?;
        put_bytes(&mut map, VALUE, value)?;
        map.end()
    }
}

/// JSON takes six bytes for most control characters, so bytes with many are not counted as text.
fn as_text(bytes: &[u8]) -> Option<&str> {
    let is_control = |byte: &&u8| **byte < b' ' && !matches!(byte, b'\t' | b'\n' | b'\r');
    str::from_utf8(bytes)
        .ok()
        .filter(|_| bytes.iter().filter(is_control).count() <= bytes.len() / 4)
}

fn put_bytes<M: SerializeMap>(
    map: &mut M,
    [text_field, base64_field]: [&str; 2],
    bytes: Option<&[u8]>,
) -> Result<(), M::Error> {
    match bytes.map(|bytes| as_text(bytes).ok_or(bytes)).transpose() {
        Ok(text) => map.serialize_entry(text_field, &text),
        Err(bytes) => map.serialize_entry(base64_field, &BASE64_STANDARD.encode(bytes)),
    }
}

/// A record to be written. Only `value` or `valueBase64` is required, and `offset` is ignored.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "RecordFields")]
pub struct NewRecord {
    /// Without one, the key chooses.
    pub partition: Option<u32>,
    /// Milliseconds since the Unix epoch. Without them, the time of writing.
    pub timestamp_ms: Option<i64>,
    /// Null and empty are different keys.
    pub key: Option<Vec<u8>>,
    /// Null is a tombstone in a compacted topic.
    pub value: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
}

impl NewRecord {
    /// The headers, as [`super::BatchBuilder::push`] takes them.
    pub fn headers(&self) -> Vec<Header<'_>> {
        self.headers.iter().map(|(name, value)| (name.as_str(), value.as_deref())).collect()
    }
}

#[derive(Debug, thiserror::Error)]
enum InvalidRecord {
    #[error("give either `{}` or `{}`, not both", .0[0], .0[1])]
    Both([&'static str; 2]),
    #[error("`{0}` is not base64: {1}")]
    Base64(&'static str, base64::DecodeError),
    #[error("a record needs `value`, which may be null, or `valueBase64`")]
    NoValue,
    #[error("`timestamp` is milliseconds since 1970 and cannot be negative")]
    Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a record, as an object")]
struct RecordFields {
    partition: Option<u32>,
    #[serde(rename = "offset")]
    _offset: Option<i64>,
    timestamp: Option<i64>,
    key: Option<String>,
    key_base64: Option<String>,
    /// A null value deletes its key from a compacted topic, so it is never assumed.
    #[serde(default, deserialize_with = "present")]
    value: Option<Option<String>>,
    value_base64: Option<String>,
    headers: Option<Vec<HeaderFields>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a header, as an object")]
struct HeaderFields {
    key: String,
    value: Option<String>,
    value_base64: Option<String>,
}

fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(input).map(Some)
}

impl TryFrom<RecordFields> for NewRecord {
    type Error = InvalidRecord;

    fn try_from(fields: RecordFields) -> Result<Self, InvalidRecord> {
        if fields.value.is_none() && fields.value_base64.is_none() {
            return Err(InvalidRecord::NoValue);
        }
        if fields.timestamp.is_some_and(i64::is_negative) {
            return Err(InvalidRecord::Timestamp);
        }
        let headers = fields.headers.into_iter().flatten().map(|header| {
            take_bytes(VALUE, header.value, header.value_base64).map(|value| (header.key, value))
        });
        Ok(Self {
            partition: fields.partition,
            timestamp_ms: fields.timestamp,
            key: take_bytes(KEY, fields.key, fields.key_base64)?,
            value: take_bytes(VALUE, fields.value.flatten(), fields.value_base64)?,
            headers: headers.collect::<Result<_, _>>()?,
        })
    }
}

fn take_bytes(
    fields: [&'static str; 2],
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Vec<u8>>, InvalidRecord> {
    match (text, base64) {
        (text, None) => Ok(text.map(String::into_bytes)),
        (None, Some(base64)) => BASE64_STANDARD
            .decode(base64)
            .map(Some)
            .map_err(|error| InvalidRecord::Base64(fields[1], error)),
        (Some(_), Some(_)) => Err(InvalidRecord::Both(fields)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::BatchBuilder;

    #[test]
    fn what_is_written_reads_back() {
        let headers = [("a", Some(&b"\xfe"[..])), ("a", None)];
        let mut builder = BatchBuilder::default();
        builder.push(5, Some("é".as_bytes()), Some(b"\xff"), &headers);
        let batch = builder.finish(None).unwrap();
        let body = batch.body().unwrap();
        let record = &body.records().next().unwrap().unwrap();

        let json = serde_json::to_string(&Stored { partition: 2, record }).unwrap();
        let expected = concat!(
            r#"{"partition":2,"offset":0,"timestamp":5,"key":"é","valueBase64":"/w==","#,
            r#""headers":[{"key":"a","valueBase64":"/g=="},{"key":"a","value":null}]}"#,
        );
        assert_eq!(json, expected);

        let new: NewRecord = serde_json::from_str(&json).unwrap();
        assert_eq!((new.partition, new.timestamp_ms), (Some(2), Some(5)));
        assert_eq!((new.key.as_deref(), new.value.as_deref()), (record.key, record.value));
        assert_eq!(new.headers(), headers);
    }

    #[test]
    fn bytes_that_are_mostly_control_characters_are_not_text() {
        assert_eq!(as_text(b"\0\0\0\x01"), None);
        assert!(as_text(b"\x1b[1mbold\x1b[0m").is_some() && as_text(b"\r\n\t").is_some());
    }

    #[test]
    fn a_doubtful_record_is_refused_with_its_cause() {
        for (json, cause) in [
            (r#"{"key":"k"}"#, "needs `value`"),
            (r#"{"vaule":"v"}"#, "unknown field `vaule`"),
            (r#"{"value":"v","valueBase64":"dg=="}"#, "not both"),
            (r#"{"value":null,"keyBase64":"?"}"#, "`keyBase64` is not base64"),
            (r#"{"value":"v","timestamp":-1}"#, "cannot be negative"),
        ] {
            let error = serde_json::from_str::<NewRecord>(json).unwrap_err().to_string();
            assert!(error.contains(cause), "{json}: {error}");
        }
    }
}
