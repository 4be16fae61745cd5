//! Reading batches on a core that has other work, for any number of clients at once.
//!
//! An expansion holds memory while it yields, so a core has two lanes, with room for one each. A
//! batch that takes one step needs neither. One that goes on enters the first, and moves to the
//! second if it turns out huge, so that ordinary batches do not queue behind those. While it waits
//! for a lane it holds nothing, and afterwards it expands again what it has been through.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::validate::Census;
use super::{BATCH_BYTES_MAX, Batch, BatchHeader, InvalidBatch, Record, ValidBatch};
use crate::runtime::{self, Quota};

/// An expansion is huge after this many steps, or once it meets a record of this size.
const HUGE_STEPS: usize = 16;
const HUGE_RECORD_BYTES: usize = 1 << 20;
/// A byte that is expanded counts as this many plain ones, and a decoder as this many bytes.
const EXPANSION_COST: usize = 4;
const DECODER_COST_BYTES: usize = 8 << 10;

thread_local! {
    static LANES: [Arc<Mutex<()>>; 2] = Default::default();
}

impl Batch {
    /// How many bytes the [`Quota`] of a [`Self::scan`] should allow between yields.
    pub const SCAN_BYTES_PER_YIELD: usize = 1 << 20;

    /// Shows `visit` each record until it returns something. Must run on a core.
    pub async fn scan<T>(
        &self,
        quota: &mut Quota,
        mut visit: impl FnMut(Record<'_>) -> Option<T>,
    ) -> Result<Option<T>, InvalidBatch> {
        let mut read = |body: super::Body| {
            let found = body.records().find_map(|record| record.map(&mut visit).transpose());
            found.transpose().map(|found| (found, body.size_bytes()))
        };
        if !self.header().is_compressed() {
            let (found, size_bytes) = read(self.body()?)?;
            quota.spend(size_bytes).await;
            return Ok(found);
        }

        let (mut _turn, mut in_huge_lane, mut visited_count) = (None, None, 0);
        'expansion: loop {
            let mut parts = self.parts()?;
            for _ in 0..visited_count {
                parts.next().transpose()?;
                runtime::yield_now().await;
            }
            loop {
                let outcome = parts.next().map_or(Ok((None, 0)), |body| read(body?));
                if parts.is_done() || !matches!(outcome, Ok((None, _))) {
                    drop((parts, _turn));
                    // How far a failed step got is not known.
                    let size_bytes = outcome.as_ref().map_or(Self::SCAN_BYTES_PER_YIELD, |o| o.1);
                    quota.spend(DECODER_COST_BYTES + EXPANSION_COST * size_bytes).await;
                    return outcome.map(|(found, _)| found);
                }
                visited_count += 1;
                let is_huge =
                    visited_count >= HUGE_STEPS || parts.next_record_bytes() > HUGE_RECORD_BYTES;
                if Some(is_huge) > in_huge_lane {
                    in_huge_lane = Some(is_huge);
                    let lane = LANES.with(|lanes| lanes[usize::from(is_huge)].clone());
                    _turn = lane.clone().try_lock_owned().ok();
                    if _turn.is_none() {
                        drop(parts);
                        _turn = Some(lane.lock_owned().await);
                        continue 'expansion;
                    }
                }
                runtime::yield_now().await;
            }
        }
    }

    /// [`Self::validate`], with the yields and the bounded memory of [`Self::scan`]. Adds what it
    /// has expanded to `expanded_bytes`.
    pub async fn validate_paced(
        bytes: Bytes,
        quota: &mut Quota,
        expanded_bytes: &mut usize,
    ) -> Result<ValidBatch, InvalidBatch> {
        quota.spend(bytes.len()).await;
        if !BatchHeader::new(&bytes).is_some_and(BatchHeader::is_compressed) {
            return Self::validate(bytes);
        }
        let batch = Self::with_valid_header(bytes)?;
        let mut census = Census::new(batch.header());
        let count = |record: Record<'_>| {
            *expanded_bytes += record.encoded.len();
            census.add(&record).err()
        };
        // Boxed, so that the future of a plain batch stays small.
        match Box::pin(batch.scan(quota, count)).await {
            Ok(None) => census.finish(batch),
            Ok(Some(error)) | Err(error) => {
                // It may have failed within a record of the largest size.
                *expanded_bytes += BATCH_BYTES_MAX;
                Err(error)
            }
        }
    }
}
