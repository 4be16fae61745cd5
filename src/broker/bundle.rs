//! Batches for several partitions of one log group, which are stored together or not at all.
//!
//! This is how a record and the broker's own note about it stay in step through any crash.

use std::rc::Rc;

use futures_util::future::join_all;

use super::error::Result;
use super::shard::Shard;
use super::{Broker, BrokerError, PartitionRef, Totals};
use crate::record::ValidBatch;
use crate::runtime;
use crate::storage::LogGroup;

const BYTES_PER_YIELD: usize = 1 << 20;

pub(super) struct Bundle {
    pub(super) group: LogGroup,
    pub(super) batches: Vec<(PartitionRef, ValidBatch)>,
}

impl Bundle {
    pub(super) fn new(group: LogGroup) -> Self {
        Self { group, batches: Vec::new() }
    }

    /// Adds a batch for the group's partition of one of the broker's own topics.
    pub(super) fn note(&mut self, topic: u32, batch: ValidBatch) {
        self.batches.push((PartitionRef::of_group(topic, self.group), batch));
    }

    fn size_bytes(&self) -> usize {
        self.batches.iter().map(|(_, batch)| batch.bytes().len()).sum()
    }
}

#[derive(Clone)]
pub(super) struct Failure {
    pub(super) error: BrokerError,
    /// The bundle may have been stored all the same.
    pub(super) is_in_doubt: bool,
}

type Outcome = Result<(), Failure>;

impl Broker {
    /// Each bundle's outcome, in order, once all have one.
    pub(super) async fn store_bundles(&self, bundles: Vec<Bundle>) -> Vec<Outcome> {
        let unanswered = Failure { error: BrokerError::ShuttingDown, is_in_doubt: true };
        let mut outcomes = vec![Err(unanswered); bundles.len()];
        let place = |(_, bundle): &(usize, Bundle)| PartitionRef::of_group(0, bundle.group);
        let parts = self.by_shard(bundles.into_iter().enumerate(), place).into_iter();
        let answers = parts.map(|(shard, part)| self.ask(shard, |shard| shard.store_bundles(part)));
        for (index, outcome) in join_all(answers).await.into_iter().flatten().flatten() {
            outcomes[index] = outcome;
        }
        outcomes
    }
}

impl Shard {
    async fn store_bundles(self: Rc<Self>, bundles: Vec<(usize, Bundle)>) -> Vec<(usize, Outcome)> {
        let (mut proposed, mut quota) = (Vec::new(), runtime::Quota::new(BYTES_PER_YIELD));
        for (index, bundle) in bundles {
            let propose = async {
                let timers = self.expect_timers(&bundle).await?;
                Ok((self.propose_bundle(&bundle)?, timers))
            };
            proposed.push((index, propose.await));
            quota.spend(bundle.size_bytes()).await;
        }
        let written = self.log.durable(self.log.proposed()).await;
        let finish = |(index, proposed): (usize, Result<_>)| {
            let proposed = proposed.map_err(|error| Failure { error, is_in_doubt: false });
            let outcome = proposed.and_then(|(totals, timers)| {
                written
                    .clone()
                    .map_err(|error| Failure { error: error.into(), is_in_doubt: true })?;
                self.totals.update(|sum| sum + totals);
                self.start_timers(timers);
                Ok(())
            });
            (index, outcome)
        };
        proposed.into_iter().map(finish).collect()
    }

    /// Returns what it adds to the topics once it is durable.
    pub(super) fn propose_bundle(&self, bundle: &Bundle) -> Result<Totals> {
        self.check_writable()?;
        let mut totals = Totals::default();
        for (partition, batch) in bundle.batches.iter().filter(|(at, _)| !at.key.is_internal()) {
            self.check_exists(partition.key)?;
            totals.record_count += u64::from(batch.header().record_count());
            totals.size_bytes += batch.bytes().len() as u64;
        }
        let batches = bundle.batches.iter().map(|(partition, batch)| (partition.key, batch));
        self.log.append_together(bundle.group, batches, runtime::unix_time_ms())?;
        Ok(totals)
    }
}
