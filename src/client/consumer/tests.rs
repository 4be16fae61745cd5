//! The assignment against replies that a healthy broker seldom sends.

use std::time::Duration;

use bytes::Bytes;

use super::assignment::{Assignment, PartitionKey};
use crate::client::Error;
use crate::record::{Batch, BatchBuilder, BatchHeader};
use crate::wire::{ErrorCode, Status, v2};

fn key(partition: u32) -> PartitionKey {
    ("t".into(), partition)
}

fn assigned(offsets: &[i64]) -> Assignment {
    let mut assignment = Assignment::default();
    (0..).zip(offsets).for_each(|(partition, &offset)| assignment.seek(key(partition), offset));
    assignment
}

/// A batch that spans five offsets from `base_offset`, and has records at `kept`.
fn batch(base_offset: i64, kept: &[i64]) -> Bytes {
    let mut builder = BatchBuilder::default();
    (0..5).for_each(|_| builder.push(1, None, Some(b"value"), &[]));
    let mut bytes = builder.finish(None).unwrap().bytes().to_vec();
    BatchHeader::assign(&mut bytes, base_offset, 0);
    let batch = Batch::split(&mut bytes.into()).unwrap().unwrap();
    batch.retain(|record| kept.contains(&record.offset)).unwrap().unwrap().bytes().clone()
}

/// The partitions and offsets of the next fetch.
fn fetch(assignment: &mut Assignment) -> Vec<(i32, i64)> {
    let fetch = assignment.poll_fetch(1 << 20, Duration::ZERO).unwrap();
    fetch.topics.iter().flat_map(|t| &t.partitions).map(|p| (p.partition, p.at)).collect()
}

fn reply(index: i32, status: Status, batches: Vec<Bytes>) -> v2::Fetched {
    let part =
        v2::FetchedPartition { index, status, end_offset: 99, batches: v2::Batches(batches) };
    v2::Fetched { status: Status::default(), partitions: vec![part] }
}

fn serve(assignment: &mut Assignment, index: i32, batches: Vec<Bytes>) {
    assignment.handle_reply(reply(index, Status::default(), batches)).unwrap();
}

fn offsets(assignment: &mut Assignment, records_max: usize) -> Vec<i64> {
    assignment.take(records_max).unwrap().iter().map(|message| message.offset).collect()
}

#[test]
fn the_position_follows_what_was_taken_and_passes_gaps() {
    let mut assignment = assigned(&[1]);
    fetch(&mut assignment);
    serve(&mut assignment, 0, vec![batch(0, &[0, 1, 2]), batch(20, &[21, 22])]);
    assert_eq!(fetch(&mut assignment), [(0, 25)]);

    assert_eq!(offsets(&mut assignment, 1), [1]);
    assert_eq!(assignment.position(&key(0)), Some(2));
    assert_eq!(offsets(&mut assignment, 10), [2, 21, 22]);
    assert_eq!(assignment.position(&key(0)), Some(25));
}

#[test]
fn a_damaged_batch_is_reported_after_the_records_before_it_and_never_skipped() {
    let mut damaged = batch(5, &[5]).to_vec();
    damaged[BatchHeader::BYTES + 8] ^= 1;
    let mut assignment = assigned(&[0]);
    fetch(&mut assignment);
    serve(&mut assignment, 0, vec![batch(0, &[4]), damaged.into(), batch(10, &[10])]);
    fetch(&mut assignment);

    assert_eq!(offsets(&mut assignment, 10), [4]);
    let error = assignment.take(10).unwrap_err();
    assert!(matches!(error, Error::Unreadable { offset: 5, .. }), "{error}");
    assert!(error.to_string().contains("checksum"), "{error}");

    serve(&mut assignment, 0, vec![batch(15, &[15])]);
    assert_eq!(offsets(&mut assignment, 10), [0; 0]);
    assert_eq!(fetch(&mut assignment), [(0, 5)]);
}

#[test]
fn the_partition_that_was_served_first_goes_last() {
    let mut assignment = assigned(&[0, 0, 0]);
    assert_eq!(fetch(&mut assignment), [(0, 0), (1, 0), (2, 0)]);
    serve(&mut assignment, 1, vec![batch(0, &[0])]);
    assert_eq!(fetch(&mut assignment), [(2, 0), (0, 0), (1, 5)]);
}

#[test]
fn an_unassigned_partition_delivers_nothing_more() {
    let mut assignment = assigned(&[0]);
    fetch(&mut assignment);
    serve(&mut assignment, 0, vec![batch(0, &[0, 1]), batch(5, &[5])]);
    fetch(&mut assignment);
    assert_eq!(offsets(&mut assignment, 1), [0]);
    assignment.unassign(&key(0));
    serve(&mut assignment, 0, vec![batch(10, &[10])]);
    assert!(!assignment.has_fetched());
}

#[test]
fn an_unavailable_partition_is_tried_again() {
    let mut assignment = assigned(&[3]);
    fetch(&mut assignment);
    let status = Status::new(ErrorCode::LEADER_NOT_AVAILABLE, "later");
    assert!(assignment.handle_reply(reply(0, status, vec![])).unwrap_err().is_retriable());
    assert_eq!(fetch(&mut assignment), [(0, 3)]);
}
