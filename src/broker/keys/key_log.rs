//! The key logs. A record's value is any number of hashes, and its timestamp is their time.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{KEY_LOGS_TOPIC, KEYS_PER_YIELD, KeyHash, unreadable};
use crate::broker::error::Result;
use crate::broker::shard::Shard;
use crate::broker::{Broker, PartitionRef};
use crate::record::{BatchBuilder, ValidBatch};
use crate::runtime::Quota;
use crate::storage::LogGroup;

const BYTES_PER_READ: usize = 256 << 10;
const READS_IN_FLIGHT_MAX: usize = 8;

/// The durable offsets of each key log that had any, at some moment.
pub(super) struct Extents(Vec<(PartitionRef, Range<i64>)>);

pub(super) fn of(group: LogGroup) -> PartitionRef {
    PartitionRef::of_group(KEY_LOGS_TOPIC, group)
}

pub(super) fn batch(time_ms: i64, keys: &[KeyHash]) -> ValidBatch {
    let hashes: Vec<_> = keys.iter().map(|key| key.to_bytes()).collect();
    let mut batch = BatchBuilder::default();
    batch.push(time_ms, None, Some(hashes.as_flattened()), &[]);
    batch.finish(None).expect("it has a record")
}

impl Extents {
    pub(super) async fn now(broker: &Broker) -> Result<Self> {
        let of_shard = |shard: &Shard| -> Vec<_> {
            let logs = (0..=u8::MAX).map(LogGroup).map(of);
            let statuses = logs.map(|log| (log, shard.log.status(log.key)));
            let extents =
                statuses.map(|(log, status)| (log, status.start_offset..status.end_offset));
            extents.filter(|(_, offsets)| !offsets.is_empty()).collect()
        };
        Ok(Self(broker.ask_all(async move |shard| of_shard(&shard)).await?.concat()))
    }

    /// Calls `visit` with each key and its time.
    pub(super) async fn read(&self, broker: &Broker, visit: impl Fn(KeyHash, i64)) -> Result<()> {
        let reads = self.0.iter().map(|(log, offsets)| read(broker, *log, offsets.clone(), &visit));
        stream::iter(reads).buffer_unordered(READS_IN_FLIGHT_MAX).try_collect().await
    }

    pub(super) async fn delete(self, broker: &Broker) -> Result<()> {
        let ends = self.0.into_iter().map(|(log, offsets)| (log, Some(offsets.end))).collect();
        broker.delete_records(ends).await?.into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}

async fn read(
    broker: &Broker,
    log: PartitionRef,
    offsets: Range<i64>,
    visit: &impl Fn(KeyHash, i64),
) -> Result<()> {
    let (mut offset, mut quota) = (offsets.start, Quota::new(KEYS_PER_YIELD));
    while offset < offsets.end {
        let reading = broker.query(broker.shard_of(log), async move |shard| {
            shard.log.read(log.key, offset, BYTES_PER_READ).await
        });
        let batches = reading.await??;
        let Some(last) = batches.last() else { break };
        offset = last.header().end_offset();
        for batch in &batches {
            for record in batch.body()?.records() {
                let record = record?;
                let Some((hashes, [])) = record.value.map(<[u8]>::as_chunks) else {
                    return Err(unreadable(log, record.offset));
                };
                for hash in hashes {
                    visit(KeyHash::from_bytes(*hash), record.timestamp_ms);
                    quota.spend(1).await;
                }
            }
        }
    }
    Ok(())
}
