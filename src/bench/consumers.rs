//! The reading side of a load.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;

use super::batches::Label;
use super::figures::Flow;
use super::producers::Stream;
use super::protocol::{FetchLimits, Position, Protocol};
use super::ring::Ring;
use crate::record::Batch;

/// Is shown each batch, with its partition.
pub(super) type Inspect<'a> = &'a mut dyn FnMut(u32, &Batch) -> anyhow::Result<()>;

/// Stored offsets to read once.
pub(super) struct Reading<'a> {
    pub(super) topic: &'a str,
    /// For each partition from 0.
    pub(super) ranges: &'a [Range<i64>],
    /// How many connections share the partitions.
    pub(super) consumers: u32,
    pub(super) inspect: Option<Inspect<'a>>,
}

/// Connections that each keep one fetch in flight, and check that offsets come without gaps.
pub(super) struct Consumers<'a> {
    protocol: &'a dyn Protocol,
    limits: FetchLimits,
    topic: String,
    /// What each connection has yet to read, in the order of its fetch.
    positions: Vec<Vec<Position>>,
    /// Where each partition's reading stops. `None` at the tail, where it never does.
    ends: Option<Vec<i64>>,
    /// At the tail, the records that each label stands for.
    part_records: Option<u32>,
    inspect: Option<Inspect<'a>>,
    /// The first connection's link. The others follow it.
    pub(super) first_link: usize,
    /// What has been delivered.
    pub(super) flow: Flow,
}

impl<'a> Consumers<'a> {
    /// Consumers that each read all that is written to `stream` from now on.
    pub(super) fn tails(protocol: &'a dyn Protocol, limits: FetchLimits, stream: &Stream) -> Self {
        let ends: Vec<_> = (0..).zip(stream.ledger.iter().map(|account| account.end())).collect();
        Self {
            protocol,
            limits,
            topic: stream.topic.clone(),
            positions: vec![ends; stream.shape.tails as usize],
            ends: None,
            part_records: Some(stream.shape.batch_records),
            inspect: None,
            first_link: 0,
            flow: Flow::default(),
        }
    }

    pub(super) fn readers(
        protocol: &'a dyn Protocol,
        limits: FetchLimits,
        reading: Reading<'a>,
    ) -> Self {
        let mut positions = vec![Vec::new(); reading.consumers.max(1) as usize];
        let wanted = (0..).zip(reading.ranges).filter(|(_, range)| !range.is_empty());
        for (consumer, (partition, range)) in (0..positions.len()).cycle().zip(wanted) {
            positions[consumer].push((partition, range.start));
        }
        positions.retain(|positions| !positions.is_empty());
        Self {
            protocol,
            limits,
            topic: reading.topic.into(),
            positions,
            ends: Some(reading.ranges.iter().map(|range| range.end).collect()),
            part_records: None,
            inspect: reading.inspect,
            first_link: 0,
            flow: Flow::default(),
        }
    }

    pub(super) fn links(&self) -> Range<usize> {
        self.first_link..self.first_link + self.positions.len()
    }

    pub(super) fn is_done(&self) -> bool {
        self.positions.iter().all(Vec::is_empty)
    }

    pub(super) fn fetch(&self, ring: &mut Ring, link: usize) {
        let positions = &self.positions[link - self.first_link];
        if !positions.is_empty() {
            self.protocol.put_fetch(ring.outbox(link), &self.topic, positions, self.limits);
        }
    }

    pub(super) fn handle_reply(
        &mut self,
        link: usize,
        frame: Bytes,
        now: Duration,
    ) -> anyhow::Result<()> {
        let mut positions = std::mem::take(&mut self.positions[link - self.first_link]);
        let mut served = 0;
        for (index, mut run) in self.protocol.read_fetched(frame, &positions)? {
            let (partition, next) =
                positions.get_mut(index).context("a reply has a partition that was not fetched")?;
            while let Some(batch) = Batch::split(&mut run)? {
                self.deliver(*partition, *next, &batch, now)
                    .with_context(|| format!("at offset {next} of partition {partition}"))?;
                *next = batch.header().end_offset();
            }
            served = index + 1;
        }
        // Those listed first are served first, so the ones that went without go to the front.
        positions.rotate_left(served);
        if let Some(ends) = &self.ends {
            positions.retain(|&(partition, next)| next < ends[partition as usize]);
        }
        self.positions[link - self.first_link] = positions;
        self.flow.requests += 1;
        Ok(())
    }

    fn deliver(
        &mut self,
        partition: u32,
        wanted: i64,
        batch: &Batch,
        now: Duration,
    ) -> anyhow::Result<()> {
        let header = batch.header();
        let offsets = header.base_offset()..header.end_offset();
        ensure!(offsets.contains(&wanted), "the broker returned offsets {offsets:?}");
        self.flow.count_batch(header.record_count(), batch.bytes().len(), now);
        if let Some(part_records) = self.part_records {
            Label::each(batch, part_records, |label| {
                self.flow.count_latency(Duration::from_nanos(label.due_ns), now);
            })?;
        }
        self.inspect.as_mut().map_or(Ok(()), |inspect| inspect(partition, batch))
    }
}
