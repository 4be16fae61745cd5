//! Reading a topic back, to check it against what was acknowledged.

use std::ops::Range;

use anyhow::{Context, ensure};

use super::consumers::Reading;
use super::figures::Figures;
use super::generator::{Generator, Plan, Target};
use super::producers::Stream;
use crate::record::Batch;

const CONSUMERS: u32 = 4;
/// Retention that was already under way can move a partition's start during an attempt.
const ATTEMPTS_MAX: u32 = 3;

/// The offsets that each partition holds. Fails if any acknowledged record is missing, unless it is
/// at the start and the topic has `retention`.
pub(super) fn stored_ranges(
    target: Target<'_>,
    stream: &Stream,
    retention: bool,
) -> anyhow::Result<Vec<Range<i64>>> {
    let (topic, partitions) = (&stream.topic, stream.shape.partitions);
    let ranges = target.protocol.stored_ranges(&mut target.connect()?, topic, partitions)?;
    for (partition, (range, account)) in ranges.iter().zip(&stream.ledger).enumerate() {
        let end = account.end();
        ensure!(
            range.end == end && (range.start == 0 || retention),
            "partition {partition} holds offsets {range:?}, but 0..{end} were acknowledged"
        );
    }
    Ok(ranges)
}

/// Checks every batch that the topic holds, and says how many records that covered.
pub(super) fn verify(
    target: Target<'_>,
    stream: &Stream,
    retention: bool,
) -> anyhow::Result<Figures> {
    let mut ranges = stored_ranges(target, stream, retention)?;
    for _ in 1..ATTEMPTS_MAX {
        let result = read_back(target, stream, &ranges);
        match stored_ranges(target, stream, retention) {
            Ok(moved) if result.is_err() && moved != ranges => ranges = moved,
            _ => return result,
        }
    }
    read_back(target, stream, &ranges)
}

fn read_back(
    target: Target<'_>,
    stream: &Stream,
    ranges: &[Range<i64>],
) -> anyhow::Result<Figures> {
    let mut ledger = stream.ledger.clone();
    let mut inspect = |partition: u32, batch: &Batch| {
        let fingerprint = stream.templates.check(batch)?;
        ledger[partition as usize].read_back(batch.header().base_offset(), fingerprint);
        Ok(())
    };
    let reading =
        Reading { topic: &stream.topic, ranges, consumers: CONSUMERS, inspect: Some(&mut inspect) };
    let plan = Plan { reading: Some(reading), writing: None };
    let outcome = Generator::connect(target, plan)?.run(&mut |_, _| Ok(()))?;

    let (mut stored, mut unplaced) = (0, 0);
    for (partition, (account, range)) in ledger.iter().zip(ranges).enumerate() {
        unplaced +=
            account.settle(range.start).with_context(|| format!("in partition {partition}"))?;
        stored += range.end - range.start;
    }
    Ok(Figures::from([
        ("verified_records".into(), (stored - unplaced) as f64),
        ("verified_content_only_records".into(), unplaced as f64),
        ("verify_seconds".into(), outcome.elapsed.as_secs_f64()),
    ]))
}
