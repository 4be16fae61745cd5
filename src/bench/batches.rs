//! Batches that are all different, at a cost that does not grow with their size.
//!
//! A batch is a short head, patched for each use, and one of a few random tails that were built in
//! advance. The head ends with a [`Label`] at the start of the first record's value.
//!
//! Where a request may have only one batch for a partition, those that share one are merged, as a
//! client would do. Each is then a *part* of the merged batch, with its own label.

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut, Bytes};
use smallvec::SmallVec;

use super::outbox::Outbox;
use super::workload::Shape;
use crate::record::{Batch, BatchBuilder, ProducerStamp, header};

/// The size of a [`Label`], and so of the smallest value.
pub(super) const LABEL_BYTES: usize = 16;
/// The tails together stay near this size, so that they come from the processor's cache.
const TAILS_BYTES: usize = 1 << 20;

/// What tells a batch from every other of its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    /// Counts the topic's batches.
    pub(super) serial: u64,
    /// When the batch was due to be sent, since the start of its run.
    pub(super) due_ns: u64,
}

impl Label {
    /// Shows `visit` the label of each part of `batch`, of which each has `part_records`.
    pub(super) fn each(
        batch: &Batch,
        part_records: u32,
        mut visit: impl FnMut(Self),
    ) -> anyhow::Result<()> {
        let parts = batch.header().record_count().div_ceil(part_records) as usize;
        for first in batch.body()?.records().step_by(part_records as usize).take(parts) {
            let mut value = first?.value.filter(|v| v.len() >= LABEL_BYTES).context("no label")?;
            visit(Self { serial: value.get_u64(), due_ns: value.get_u64() });
        }
        Ok(())
    }

    /// The key of a keyed batch's first record.
    pub(super) fn key(self) -> [u8; 8] {
        self.serial.to_be_bytes()
    }

    /// Stands for the content of a part, in a batch with this checksum.
    pub(super) fn fingerprint(self, checksum: u32) -> u64 {
        self.serial << 32 | u64::from(checksum)
    }
}

pub(super) struct Templates {
    head: Vec<u8>,
    key_at: Option<usize>,
    /// Each with its checksum.
    tails: Vec<(Bytes, u32)>,
    /// What each bit of a head's checksum adds to the whole batch's, since a CRC is linear.
    carry: [u32; 32],
    /// The values of the batch that each tail is from.
    values: Vec<Vec<Bytes>>,
}

impl Templates {
    pub(super) fn new(shape: &Shape) -> Self {
        let count =
            (TAILS_BYTES / (shape.record_bytes * shape.batch_records as usize)).clamp(3, 61);
        let batches: Vec<Batch> = (0..count).map(|_| random_batch(shape)).collect();

        let bytes = batches[0].bytes();
        let body = batches[0].body().expect("a builder makes readable batches");
        let first = body.records().flatten().next().expect("a batch has a record");
        let position = |part: &[u8]| part.as_ptr().addr() - bytes.as_ptr().addr();
        let head_bytes = first.value.map_or(0, position) + LABEL_BYTES;
        let tail_bytes = bytes.len() - head_bytes;

        let tails = batches.iter().map(|batch| batch.bytes().slice(head_bytes..));
        Self {
            head: bytes[..head_bytes].to_vec(),
            key_at: first.key.map(position),
            tails: tails.map(|tail| (tail.clone(), crc32c::crc32c(&tail))).collect(),
            carry: std::array::from_fn(|bit| crc32c::crc32c_combine(1 << bit, 0, tail_bytes)),
            values: batches.iter().map(values).collect(),
        }
    }

    /// The size of every batch that is not merged.
    pub(super) fn batch_bytes(&self) -> usize {
        self.head.len() + self.tails[0].0.len()
    }

    fn tail(&self, label: Label) -> &(Bytes, u32) {
        &self.tails[label.serial as usize % self.tails.len()]
    }

    /// Appends a batch to `out`, and returns its checksum.
    pub(super) fn put(
        &self,
        out: &mut Outbox,
        label: Label,
        timestamp_ms: i64,
        stamp: Option<ProducerStamp>,
    ) -> u32 {
        let start = out.inline.len();
        out.inline.extend_from_slice(&self.head);
        let head = &mut out.inline[start..];

        let mut fields = &mut head[header::BASE_TIMESTAMP..];
        fields.put_i64(timestamp_ms);
        fields.put_i64(timestamp_ms);
        if let Some(stamp) = stamp {
            fields.put_i64(stamp.id);
            fields.put_i16(stamp.epoch);
            fields.put_i32(stamp.sequence);
        }
        if let Some(at) = self.key_at {
            (&mut head[at..]).put_slice(&label.key());
        }
        let mut fields = &mut head[self.head.len() - LABEL_BYTES..];
        fields.put_u64(label.serial);
        fields.put_u64(label.due_ns);

        let (tail, tail_checksum) = self.tail(label);
        let head_checksum = crc32c::crc32c(&head[header::ATTRIBUTES..]);
        let carried =
            (0..32).map(|bit| self.carry[bit] & (head_checksum >> bit & 1).wrapping_neg());
        let checksum = carried.fold(*tail_checksum, |sum, term| sum ^ term);
        (&mut head[header::CRC..]).put_u32(checksum);
        out.share(tail);
        checksum
    }

    /// One batch with a part for each label. Unlike [`Self::put`], this copies the records.
    pub(super) fn merge(
        &self,
        labels: impl ExactSizeIterator<Item = Label>,
        timestamp_ms: i64,
        stamp: Option<ProducerStamp>,
    ) -> Batch {
        let mut builder = BatchBuilder::with_capacity(labels.len() * self.batch_bytes());
        let mut first = Vec::new();
        for label in labels {
            let values = &self.values[label.serial as usize % self.values.len()];
            first.clear();
            first.put_u64(label.serial);
            first.put_u64(label.due_ns);
            first.put_slice(&values[0][LABEL_BYTES..]);
            let key = label.key();
            builder.push(timestamp_ms, self.key_at.map(|_| &key[..]), Some(&first), &[]);
            values[1..].iter().for_each(|value| builder.push(timestamp_ms, None, Some(value), &[]));
        }
        Batch::clone(&builder.finish(stamp).expect("a batch has a part"))
    }

    /// Checks a batch that was read back, and shows `visit` each part's offset and fingerprint.
    pub(super) fn check(
        &self,
        batch: &Batch,
        mut visit: impl FnMut(i64, u64),
    ) -> anyhow::Result<()> {
        batch.verify_checksum()?;
        let (header, part_records) = (batch.header(), self.values[0].len());
        let mut labels = SmallVec::<[Label; 1]>::new();
        Label::each(batch, part_records as u32, |label| labels.push(label))?;
        let is_intact = match labels[..] {
            [] => false,
            [label] => batch.bytes().get(self.head.len()..) == Some(&self.tail(label).0),
            _ => {
                let labels = labels.iter().copied();
                let built = self.merge(labels, header.max_timestamp_ms(), header.producer());
                built.bytes()[header::CRC..] == batch.bytes()[header::CRC..]
            }
        };
        ensure!(is_intact, "the batch's records are not those written");
        for (offset, label) in (header.base_offset()..).step_by(part_records).zip(labels) {
            visit(offset, label.fingerprint(checksum(batch)));
        }
        Ok(())
    }
}

pub(super) fn checksum(batch: &Batch) -> u32 {
    (&batch.bytes()[header::CRC..]).get_u32()
}

fn values(batch: &Batch) -> Vec<Bytes> {
    let body = batch.body().expect("a builder makes readable batches");
    body.records().flatten().filter_map(|record| Some(body.share(record.value?))).collect()
}

fn random_batch(shape: &Shape) -> Batch {
    let mut builder = BatchBuilder::default();
    let mut value = vec![0; shape.record_bytes];
    for index in 0..shape.batch_records {
        fastrand::fill(&mut value);
        let key = (shape.keyed && index == 0).then_some(&[0; 8][..]);
        builder.push(0, key, Some(&value), &[]);
    }
    Batch::clone(&builder.finish(None).expect("a batch has a record"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::bench::workload::{Fill, Workload};
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn a_patched_batch_is_valid_and_only_its_own_templates_accept_it(
            record_bytes in LABEL_BYTES + 8..3000,
            batch_records in 1..20u32,
            (keyed, serial, due_ns, timestamp_ms) in any::<(bool, u64, u64, i64)>(),
            sequence in proptest::option::of(0..i32::MAX),
        ) {
            let base = Workload::Bulk.shape(Fill::Bulk);
            let shape = Shape { record_bytes, batch_records, keyed, ..base };
            let templates = Templates::new(&shape);
            let label = Label { serial, due_ns };
            let stamp = sequence.map(|sequence| ProducerStamp { id: 7, epoch: 0, sequence });
            let mut out = Outbox::default();
            let fingerprint = label.fingerprint(templates.put(&mut out, label, timestamp_ms, stamp));

            let bytes = Bytes::from(out.slices().collect::<Vec<_>>().concat());
            let batch = Batch::validate(bytes.clone()).unwrap();
            prop_assert_eq!(batch.bytes(), &bytes);
            prop_assert_eq!(bytes.len(), templates.batch_bytes());
            prop_assert_eq!(batch.header().max_timestamp_ms(), timestamp_ms);
            prop_assert_eq!(batch.header().producer(), stamp);
            Label::each(&batch, batch_records, |found| assert_eq!(found, label)).unwrap();
            let key = batch.body().unwrap().records().next().unwrap().unwrap().key.map(Vec::from);
            prop_assert_eq!(key, keyed.then(|| label.key().to_vec()));
            prop_assert_eq!(parts(&templates, &batch).unwrap(), [(0, fingerprint)]);
            prop_assert!(parts(&Templates::new(&shape), &batch).is_err());

            let next = Label { serial: serial ^ 1, due_ns };
            let merged = templates.merge([label, next].into_iter(), timestamp_ms, stamp);
            let expected = [(0, label), (batch_records.into(), next)]
                .map(|(offset, label)| (offset, label.fingerprint(checksum(&merged))));
            prop_assert_eq!(parts(&templates, &merged).unwrap(), expected);
            prop_assert!(parts(&Templates::new(&shape), &merged).is_err());
        }
    }

    fn parts(templates: &Templates, batch: &Batch) -> anyhow::Result<Vec<(i64, u64)>> {
        let mut parts = Vec::new();
        templates.check(batch, |offset, fingerprint| parts.push((offset, fingerprint)))?;
        Ok(parts)
    }
}
