//! A record as a consumer delivers it.

use bytes::Bytes;

use crate::record::{Body, Record};
use crate::wire::Name;

/// A record that was read. Its bytes share the buffer of the whole reply that brought them, so copy
/// those that are kept for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its topic.
    pub topic: Name,
    /// Its partition.
    pub partition: u32,
    /// Its place in the partition.
    pub offset: i64,
    /// Milliseconds since the Unix epoch, from the producer or, if the topic says so, the broker.
    pub timestamp_ms: i64,
    /// Null and empty are different keys.
    pub key: Option<Bytes>,
    /// Null is a tombstone in a compacted topic.
    pub value: Option<Bytes>,
    /// In the producer's order. A name can repeat.
    pub headers: Vec<(String, Option<Bytes>)>,
}

impl Message {
    pub(super) fn new(topic: Name, partition: u32, record: Record<'_>, body: &Body) -> Self {
        let share = |bytes: Option<&[u8]>| bytes.map(|bytes| body.share(bytes));
        Self {
            topic,
            partition,
            offset: record.offset,
            timestamp_ms: record.timestamp_ms,
            key: share(record.key),
            value: share(record.value),
            headers: record.headers.map(|(name, value)| (name.to_owned(), share(value))).collect(),
        }
    }
}

#[cfg(feature = "server")]
impl Message {
    pub(crate) fn fields(
        &self,
    ) -> crate::record::json::Fields<'_, impl Iterator<Item = crate::record::Header<'_>> + Clone>
    {
        crate::record::json::Fields {
            partition: self.partition,
            offset: self.offset,
            timestamp_ms: self.timestamp_ms,
            key: self.key.as_deref(),
            value: self.value.as_deref(),
            headers: self.headers.iter().map(|(name, value)| (name.as_str(), value.as_deref())),
            decoding: None,
        }
    }
}

#[cfg(feature = "server")]
impl serde::Serialize for Message {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.fields().serialize(serializer)
    }
}
