//! `__consumer_offsets`, which lag monitors read: the groups' logs, in Kafka's format.
//!
//! Each commit appears at its own offset. The records of members are left out, as if compacted.

use bytes::{BufMut, Bytes};

use crate::broker::{BrokerError, Catalog, Commit, CommitRecord};
use crate::record::{Batch, BatchBuilder, BatchHeader, Record};
use crate::runtime::Quota;

/// A commit is larger in Kafka's format, so one fetch converts only this much.
const CONVERTED_BYTES_MAX: usize = 512 << 10;
const RECORDS_PER_YIELD: usize = 512;
const KEY_VERSION: i16 = 1;
const VALUE_VERSION: i16 = 3;

/// Converts the batches of one fetch.
pub(super) struct Converter<'a> {
    catalog: &'a Catalog,
    room_bytes: usize,
}

impl<'a> Converter<'a> {
    pub(super) fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, room_bytes: CONVERTED_BYTES_MAX }
    }

    /// The commits in `stored` from `offset` on, each in a batch of its own.
    pub(super) async fn convert(
        &mut self,
        stored: Vec<Bytes>,
        mut offset: i64,
    ) -> Result<Bytes, BrokerError> {
        let (mut converted, mut quota) = (Vec::new(), Quota::new(RECORDS_PER_YIELD));
        let mut end_offset = offset;
        for mut bytes in stored {
            while let Some(batch) = Batch::split(&mut bytes)? {
                for record in batch.body()?.records() {
                    let record = record?;
                    if self.room_bytes == 0 {
                        return Ok(converted.into());
                    }
                    if let Some(commit) = self.batch_of(&record).filter(|_| record.offset >= offset)
                    {
                        self.room_bytes = self.room_bytes.saturating_sub(commit.len());
                        converted.extend(commit);
                        offset = record.offset + 1;
                    }
                    quota.spend(1).await;
                }
                end_offset = batch.header().end_offset();
            }
        }
        if offset < end_offset {
            converted.extend_from_slice(Batch::placeholder(end_offset, 1).bytes());
        }
        Ok(converted.into())
    }

    /// `None` unless the record is about an offset in a topic that still exists.
    fn batch_of(&self, record: &Record<'_>) -> Option<Vec<u8>> {
        let CommitRecord { group, topic_id, partition, commit } = CommitRecord::decode(record)?;
        let mut key = KEY_VERSION.to_be_bytes().to_vec();
        put_text(&mut key, group);
        put_text(&mut key, &self.catalog.topic_by_id(topic_id)?.name);
        key.put_u32(partition);
        let value = commit.map(|Commit { offset, leader_epoch, metadata }| {
            let mut value = VALUE_VERSION.to_be_bytes().to_vec();
            value.put_i64(offset);
            value.put_i32(leader_epoch);
            put_text(&mut value, &metadata);
            value.put_i64(record.timestamp_ms);
            value
        });
        let mut builder = BatchBuilder::default();
        builder.push(record.timestamp_ms, Some(&key), value.as_deref(), &[]);
        let mut batch = builder.finish(None)?.bytes().to_vec();
        BatchHeader::assign(&mut batch, record.offset, crate::broker::LEADER_EPOCH);
        Some(batch)
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_i16(text.len() as i16);
    out.put_slice(text.as_bytes());
}
