//! Clients that stop in the middle of a request, or never read their replies.

use std::io::Write;
use std::time::Duration;

use bytes::Bytes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use streamflow::wire::{FRAME_BYTES_MAX, v1, v2};

use crate::common::Server;
use crate::common::client::*;

const CROWD: usize = 300;
/// One for each of the budgets that writes are divided between.
const SIZES_BYTES: [usize; 3] = [10, 100_000, 3 << 20];

/// Connections that each send their bytes and then do nothing.
fn stalled(server: &Server, count: usize, bytes: impl Fn(usize) -> Vec<u8>) -> Vec<Client> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let connect = |index| {
        let mut client = server.connect();
        client.send_bytes(&bytes(index));
        client
    };
    (0..count).map(connect).collect()
}

/// The first `size_bytes` of a write or a fetch that is large, but within the limit.
fn frame_start(index: usize, size_bytes: usize) -> Vec<u8> {
    let claimed = [FRAME_BYTES_MAX as i32, 2_000_000, 200_000][index % 3];
    let mut frame = header(claimed, (index % 2) as i16, 2);
    frame.resize(size_bytes, 0);
    frame
}

fn halfway_senders(server: &Server, count: usize) -> Vec<Client> {
    stalled(server, count, |index| frame_start(index, 5000 + 100 * index))
}

/// Clients that ask for far more than their sockets hold, and read none of it.
fn deaf_readers(server: &Server, count: usize) -> Vec<Client> {
    let mut client = server.connect();
    for seed in 0..200 {
        client.append("t", 0, batch(&[value(seed, 64 << 10)])).unwrap();
    }
    let (max_records, max_bytes) = (i32::MAX, i32::MAX);
    let old = v1::Fetch { topic: "t".into(), max_records, max_bytes, ..Default::default() };
    let requests = [frame(&fetch("t", [(0, 0)])), frame(&old)];
    let readers = stalled(server, count, |index| requests[index % 2].repeat(20));
    readers[0].stream.peek(&mut [0]).unwrap();
    readers
}

#[test]
fn a_crowd_that_sends_a_size_and_little_more_holds_up_nobody() {
    let server = Server::smallest();
    let sizes_bytes = [4, 7, 8, 100, 4000];
    let _crowd = stalled(&server, CROWD, |index| frame_start(index, sizes_bytes[index % 5]));
    server.connect().assert_served(&SIZES_BYTES);
    server.assert_within_least_memory();
}

#[test]
fn a_crowd_that_stops_within_large_frames_holds_up_no_small_request() {
    let server = Server::smallest();
    let crowd = halfway_senders(&server, CROWD);
    server.connect().assert_served(&[1000; 100]);
    drop(crowd);
    server.connect().assert_served(&SIZES_BYTES);
    server.assert_within_least_memory();
}

#[test]
fn a_crowd_that_stops_within_large_frames_holds_up_no_large_request() {
    let server = Server::smallest();
    let _crowd = halfway_senders(&server, CROWD);
    server.connect().assert_served(&SIZES_BYTES);
    server.assert_within_least_memory();
}

#[test]
fn a_sender_that_stalls_is_disconnected_when_another_needs_its_memory() {
    let server = Server::smallest();
    // More than the kernel holds, so the broker has had to reserve memory for it.
    let mut senders = stalled(&server, 1, |index| frame_start(index, 11 << 20));
    server.connect().assert_served(&SIZES_BYTES);
    senders[0].expect_end();
}

#[test]
fn a_crowd_that_does_not_read_holds_up_no_writer() {
    let server = Server::smallest();
    let crowd = deaf_readers(&server, CROWD);
    let mut client = server.connect();
    for (offset, size_bytes) in (0..).zip(SIZES_BYTES.repeat(10)) {
        assert_eq!(client.append("t", 1, batch(&[value(1, size_bytes)])), Ok(offset));
    }
    drop(crowd);
    client.assert_served(&[10]);
    server.assert_within_least_memory();
}

#[test]
fn a_crowd_that_does_not_read_holds_up_no_reader() {
    let server = Server::smallest();
    let _crowd = deaf_readers(&server, CROWD);
    server.connect().assert_served(&SIZES_BYTES);
    server.assert_within_least_memory();
}

#[test]
fn a_reader_that_stalls_is_disconnected_when_another_needs_its_memory() {
    let server = Server::smallest();
    // One batch that is more than the kernel takes, so the broker has to hold the rest.
    server.connect().append("t", 0, batch(&[value(1, 10_000_000)])).unwrap();
    let mut readers = stalled(&server, 1, |_| frame(&fetch("t", [(0, 0)])).repeat(20));
    readers[0].stream.peek(&mut [0]).unwrap();
    assert_eq!(server.connect().read_all("t", 0).len(), 1);
    assert!((0..20).any(|_| readers[0].try_receive::<v2::Fetch>().is_err()));
}

#[test]
fn a_writer_that_does_not_read_is_no_longer_read_from() {
    let server = Server::smallest();
    let mut deaf = server.connect();
    deaf.stream.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    // Refusals are larger than these requests, so the sockets soon fill.
    let requests = frame(&produce("no name", [(0, Bytes::new())])).repeat(10_000);
    assert!((0..1000).any(|_| deaf.stream.write_all(&requests).is_err()));
    server.connect().assert_served(&SIZES_BYTES);
    server.assert_within_least_memory();
}
