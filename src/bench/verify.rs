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
        let account = &mut ledger[partition as usize];
        stream.templates.check(batch, |offset, fingerprint| account.read_back(offset, fingerprint))
    };
    let reading =
        Reading { topic: &stream.topic, ranges, consumers: CONSUMERS, inspect: Some(&mut inspect) };
    let plan = Plan { reading: Some(reading), ..Plan::default() };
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::sync::Arc;

    use bytes::Bytes;

    use super::*;
    use crate::bench::batches::Label;
    use crate::bench::outbox::Outbox;
    use crate::bench::protocol::{FetchLimits, Native};
    use crate::bench::workload::{Fill, Shape, Workload};
    use crate::record::BatchHeader;
    use crate::wire::{self, ApiKey, Chunks, FrameHeader, v2};

    /// One partition of one-record batches. Those that retention dropped are empty.
    type Log = Vec<Vec<u8>>;

    /// Verifies 1,000 acknowledged batches against a broker that holds them as `change` left them.
    fn verify_after(retention: bool, change: impl FnOnce(&mut Log)) -> Result<Figures, String> {
        let mut stream = Stream::new(Shape { partitions: 1, ..Workload::Wide.shape(Fill::Wide) });
        let mut log = Log::new();
        for serial in 0..1000 {
            let mut out = Outbox::default();
            let label = Label { serial, due_ns: 0 };
            let fingerprint = label.fingerprint(stream.templates.put(&mut out, label, 0, None));
            stream.ledger[0].acknowledge(serial as i64, 1, fingerprint);
            log.push(out.inline);
        }
        change(&mut log);
        for (offset, batch) in (0..).zip(&mut log).filter(|(_, batch)| !batch.is_empty()) {
            BatchHeader::assign(batch, offset, 0);
        }

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, log) = (listener.local_addr().unwrap().to_string(), Arc::new(log));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten().take(8) {
                let log = log.clone();
                std::thread::spawn(move || serve(socket, &log));
            }
        });
        let fetch_limits = FetchLimits { wait_ms: 0, bytes: 1, partition_bytes: 1 };
        let interrupted = &false.into();
        let target = Target { address: &address, protocol: &Native, fetch_limits, interrupted };
        verify(target, &stream, retention).map_err(|error| format!("{error:#}"))
    }

    fn serve(mut socket: TcpStream, log: &Log) -> Option<()> {
        loop {
            let mut header = [0; FrameHeader::BYTES];
            socket.read_exact(&mut header).ok()?;
            let header = FrameHeader::peek(&header)?;
            let mut payload = vec![0; header.payload_bytes()?];
            socket.read_exact(&mut payload).ok()?;
            // Both requests end with their only position.
            let at = i64::from_be_bytes(*payload.last_chunk()?);
            let mut out = Chunks::default();
            match header.key {
                ApiKey::LIST_OFFSETS => {
                    let start = log.partition_point(Vec::is_empty);
                    let offset = if at == v2::TIME_LATEST { log.len() } else { start } as i64;
                    let partitions = vec![v2::Offset { offset, ..Default::default() }];
                    let reply = v2::Offsets { partitions, ..Default::default() };
                    wire::encode(&mut out, header.key, 2, &reply);
                }
                ApiKey::FETCH => {
                    let batches = v2::Batches(vec![Bytes::from(log[at as usize..].concat())]);
                    let partitions = vec![v2::FetchedPartition { batches, ..Default::default() }];
                    let reply = v2::Fetched { partitions, ..Default::default() };
                    wire::encode(&mut out, header.key, 2, &reply);
                }
                _ => wire::encode(&mut out, header.key, 2, &v2::Welcome::default()),
            }
            socket.write_all(&out.take().concat()).ok()?;
        }
    }

    #[test]
    fn lost_moved_and_damaged_batches_fail() {
        let failure = |change: fn(&mut Log)| verify_after(false, change).unwrap_err();
        assert_eq!(verify_after(false, |_| {}).unwrap()["verified_records"], 1000.0);
        assert!(failure(|log| log.truncate(999)).contains("0..1000 were acknowledged"));
        assert!(failure(|log| log[0].clear()).contains("holds offsets 1..1000"));
        assert!(failure(|log| log[900].clear()).contains("at offset 900"));
        assert!(failure(|log| log.swap(10, 11)).contains("do not hold what was acknowledged"));
        assert!(failure(|log| log[10][100] ^= 1).contains("checksum"));
    }

    #[test]
    fn retention_moves_the_start_of_verification() {
        let expire = |log: &mut Log| log[..200].fill(Vec::new());
        let figures = verify_after(true, expire).unwrap();
        assert_eq!(figures["verified_records"], 1000.0 - 256.0);
        assert_eq!(figures["verified_content_only_records"], 56.0);
        let expire_and_swap = |log: &mut Log| {
            expire(log);
            log.swap(300, 301);
        };
        assert!(verify_after(true, expire_and_swap).is_err());
    }
}
