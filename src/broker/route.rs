//! Writing loose records: choosing their partitions and packing them into batches.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::error::Result;
use super::{Appends, Broker, BrokerError, Topic};
use crate::record::{BatchBuilder, Header, partition_for_key};
use crate::runtime::{self, Reservation};

/// A reader loads a whole batch to get one record, so only a single record makes a larger one.
const PACKED_BYTES_MAX: usize = 1 << 20;

/// A record that is not in a batch yet.
#[derive(Clone, Copy, Debug, Default)]
pub struct LooseRecord<'a> {
    /// Without one, the key chooses.
    pub partition: Option<i32>,
    /// Milliseconds since the Unix epoch. Without them, the time of writing.
    pub timestamp_ms: Option<i64>,
    /// Null and empty are different keys.
    pub key: Option<&'a [u8]>,
    /// Null is a tombstone in a compacted topic.
    pub value: Option<&'a [u8]>,
    /// In order. A name can repeat.
    pub headers: &'a [Header<'a>],
}

/// The records of one request to one topic. None is stored before [`Broker::append_routed`].
#[derive(Debug)]
pub struct RoutedRecords {
    topic: Arc<Topic>,
    now_ms: i64,
    /// Records without a key stay together, and so keep their order.
    keyless_partition: i32,
    /// Each with its partition. Those of one partition are in order.
    batches: Vec<(i32, BatchBuilder)>,
    /// The index of each partition's last batch.
    last_batches: FxHashMap<i32, usize>,
    places: Vec<Place>,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    batch: u32,
    offset_delta: u32,
}

/// What became of [`RoutedRecords`].
#[derive(Debug)]
pub struct RoutedOutcomes {
    /// Each one's partition and first offset.
    batches: Vec<(i32, Result<i64>)>,
    places: Vec<Place>,
}

/// Adds a record to `open` if it has room. Otherwise returns a new batch with the record, unless
/// the topic cannot take it.
#[inline]
pub(super) fn pack(
    topic: &Topic,
    open: Option<&mut BatchBuilder>,
    timestamp_ms: i64,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
    headers: &[Header<'_>],
) -> Result<Option<BatchBuilder>> {
    topic.check_keyed(key.is_some())?;
    let record_bytes = BatchBuilder::record_bytes_max(key, value, headers);
    let size_bytes_max = topic.config.batch_bytes_max.min(PACKED_BYTES_MAX);
    if let Some(open) = open.filter(|open| open.batch_bytes() + record_bytes <= size_bytes_max) {
        open.push(timestamp_ms, key, value, headers);
        return Ok(None);
    }
    let mut batch = BatchBuilder::with_capacity(record_bytes);
    batch.push(timestamp_ms, key, value, headers);
    topic.check_size(batch.batch_bytes()).map(|()| Some(batch))
}

impl RoutedRecords {
    /// No records yet.
    pub fn new(topic: Arc<Topic>) -> Self {
        Self {
            now_ms: runtime::unix_time_ms(),
            keyless_partition: fastrand::u32(..topic.partition_count) as i32,
            topic,
            batches: Vec::new(),
            last_batches: FxHashMap::default(),
            places: Vec::new(),
        }
    }

    /// Adds a record, unless the topic cannot take it.
    pub fn push(&mut self, record: LooseRecord<'_>) -> Result<()> {
        let LooseRecord { partition, timestamp_ms, key, value, headers } = record;
        let by_key = || key.map(|key| partition_for_key(key, self.topic.partition_count) as i32);
        let partition = partition.or_else(by_key).unwrap_or(self.keyless_partition);
        self.topic.partition(partition)?;

        let timestamp_ms = timestamp_ms.unwrap_or(self.now_ms);
        let last = self.last_batches.get(&partition).copied();
        let open = last.map(|index| &mut self.batches[index].1);
        let index = match pack(&self.topic, open, timestamp_ms, key, value, headers)? {
            None => last.expect("it went into that batch"),
            Some(batch) => {
                self.last_batches.insert(partition, self.batches.len());
                self.batches.push((partition, batch));
                self.batches.len() - 1
            }
        };
        let offset_delta = self.batches[index].1.record_count() - 1;
        self.places.push(Place { batch: index as u32, offset_delta });
        Ok(())
    }

    /// How many records have been added.
    pub fn record_count(&self) -> usize {
        self.places.len()
    }

    /// How many batches they make.
    pub fn batch_count(&self) -> usize {
        self.batches.len()
    }
}

impl Broker {
    /// Starts appending at once, as [`Self::append`] does. The future ends when every record is on
    /// the device or has failed. Each batch is stored whole or not at all.
    pub fn append_routed(
        &self,
        records: RoutedRecords,
        reservation: Option<Reservation>,
    ) -> impl Future<Output = RoutedOutcomes> + use<> {
        let RoutedRecords { topic, batches, places, .. } = records;
        let mut appends = Appends::with_capacity(batches.len());
        let mut partitions = Vec::with_capacity(batches.len());
        for (partition, batch) in batches {
            appends.push(&topic, partition, batch.finish(None).expect("it began with a record"));
            partitions.push(partition);
        }
        let appending = self.append(appends, reservation);
        async move {
            let batches = partitions.into_iter().zip(appending.durable().await).collect();
            RoutedOutcomes { batches, places }
        }
    }
}

impl RoutedOutcomes {
    /// Each record's partition and offset, in the order they were added.
    pub fn records(&self) -> impl Iterator<Item = (i32, Result<i64, &BrokerError>)> + Clone {
        self.places.iter().map(|place| {
            let (partition, outcome) = &self.batches[place.batch as usize];
            (*partition, outcome.as_ref().map(|first| first + i64::from(place.offset_delta)))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::broker::TopicConfig;
    use crate::storage::LogGroup;
    use crate::testing::seeded;

    fn topic(partition_count: u32, batch_bytes_max: usize) -> Arc<Topic> {
        let setting = ("max.message.bytes".to_owned(), batch_bytes_max.to_string());
        Arc::new(Topic {
            name: "t".into(),
            id: 1,
            partition_count,
            replication_factor: 1,
            config: TopicConfig::new([setting]).unwrap(),
            original_partition_count: partition_count,
            first_group: LogGroup(0),
        })
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn records_keep_their_order_in_batches_that_fit(
            partition_count in 1..6u32,
            bytes_max in 70..600usize,
            records in vec((0..i64::MAX, any::<[u8; 1]>(), 0..200usize), 0..200),
        ) {
            let mut routed = RoutedRecords::new(topic(partition_count, bytes_max));
            let mut accepted = Vec::new();
            for (time_ms, key, value_bytes) in &records {
                let (key, value) = (Some(&key[..]), Some(&[7; 200][..*value_bytes]));
                let mut alone = BatchBuilder::default();
                alone.push(0, key, value, &[]);
                let fits = alone.batch_bytes() <= bytes_max;
                let timestamp_ms = Some(*time_ms);
                let record = LooseRecord { timestamp_ms, key, value, ..LooseRecord::default() };
                assert_eq!(routed.push(record).is_ok(), fits);
                accepted.extend(fits.then_some((*time_ms, key, value)));
            }

            let finish = |(partition, batch): (i32, BatchBuilder)| (partition, batch.finish(None));
            let batches: Vec<_> = routed.batches.into_iter().map(finish).collect();
            let mut last_places = FxHashMap::default();
            assert_eq!(routed.places.len(), accepted.len());
            for (place, (time_ms, key, value)) in routed.places.iter().zip(accepted) {
                let (partition, batch) = &batches[place.batch as usize];
                let batch = batch.as_ref().unwrap();
                assert!(batch.bytes().len() <= bytes_max);
                assert_eq!(*partition as u32, partition_for_key(key.unwrap(), partition_count));
                let body = batch.body().unwrap();
                let record = body.records().nth(place.offset_delta as usize).unwrap().unwrap();
                assert_eq!((record.timestamp_ms, record.key, record.value), (time_ms, key, value));
                let place = (place.batch, place.offset_delta);
                assert!(last_places.insert(partition, place) < Some(place));
            }
        }
    }
}
