//! Kills a real broker under load, again and again, and looks for every acknowledged record.
#![cfg(feature = "server")]

mod common;

use std::collections::{HashSet, VecDeque};
use std::io::Write;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use common::client::*;
use common::{Server, two_cores};
use streamflow::record::ProducerStamp;
use streamflow::wire::v2;

const ROUNDS: usize = 12;
const WRITERS: u64 = 6;
const PARTITIONS: usize = 5;
/// As many as the broker recognises when they are sent again.
const IN_FLIGHT_MAX: usize = 5;
const REQUESTS_PER_ROUND_MAX: usize = 2000;

/// Identifies a record, and is all that is needed to make its value again.
type Serial = u64;

fn value_of(serial: Serial) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(serial);
    let size_bytes_max = if random.u8(..50) == 0 { 300_000 } else { 2000 };
    value(serial, random.usize(8..size_bytes_max))
}

struct Sent {
    frame: Vec<u8>,
    /// The partition and the records of each batch.
    batches: Vec<(usize, Vec<Serial>)>,
}

struct Writer {
    random: fastrand::Rng,
    next_serial: Serial,
    /// With stamps, what a crash left unanswered is sent again. Without, it is given up.
    stamps: Option<[ProducerStamp; PARTITIONS]>,
    unanswered: VecDeque<Sent>,
    acknowledged: Vec<(usize, usize, Serial)>,
    given_up: Vec<Serial>,
}

impl Writer {
    fn new(id: u64) -> Self {
        let stamp = ProducerStamp { id: id as i64, epoch: 0, sequence: 0 };
        Self {
            random: fastrand::Rng::with_seed(id),
            next_serial: id << 32,
            stamps: id.is_multiple_of(2).then_some([stamp; PARTITIONS]),
            unanswered: VecDeque::new(),
            acknowledged: Vec::new(),
            given_up: Vec::new(),
        }
    }

    fn next_request(&mut self) -> Sent {
        let (mut batches, mut encoded) = (Vec::new(), Vec::new());
        let first = self.random.usize(..PARTITIONS);
        for partition in [first, (first + 1) % PARTITIONS] {
            let count = self.random.u32(1..5);
            let serials: Vec<_> = (self.next_serial..).take(count as usize).collect();
            self.next_serial += u64::from(count);
            let stamp = self.stamps.as_mut().map(|stamps| {
                let stamp = stamps[partition];
                stamps[partition] = stamp.advanced(count);
                stamp
            });
            let values: Vec<_> = serials.iter().copied().map(value_of).collect();
            encoded.push((partition as i32, stamped_batch(stamp, &values)));
            batches.push((partition, serials));
        }
        Sent { frame: frame(&produce("t", encoded)), batches }
    }

    /// Sends `count` new requests, and reports each answer. Fails when the connection does.
    fn write(
        &mut self,
        mut client: Client,
        mut count: usize,
        answered: impl Fn(),
    ) -> std::io::Result<()> {
        if self.stamps.is_none() {
            let batches = self.unanswered.drain(..).flat_map(|sent| sent.batches);
            self.given_up.extend(batches.flat_map(|(_, serials)| serials));
        }
        self.unanswered.iter().try_for_each(|sent| client.stream.write_all(&sent.frame))?;
        while count > 0 || !self.unanswered.is_empty() {
            if count > 0 && self.unanswered.len() < IN_FLIGHT_MAX {
                count -= 1;
                let sent = self.next_request();
                client.stream.write_all(&self.unanswered.push_back_mut(sent).frame)?;
                continue;
            }
            let offsets = outcomes(client.try_receive::<v2::Produce>()?);
            let batches = self.unanswered.pop_front().unwrap().batches;
            assert_eq!(offsets.len(), batches.len());
            for ((partition, serials), first) in batches.into_iter().zip(offsets) {
                let placed = (first.unwrap() as usize..).zip(serials);
                self.acknowledged
                    .extend(placed.map(|(offset, serial)| (partition, offset, serial)));
            }
            answered();
        }
        Ok(())
    }
}

/// The records of each partition, which must be intact.
fn read_log(server: &Server) -> Vec<Vec<Serial>> {
    let serial = |value: bytes::Bytes| {
        let serial = Serial::from_be_bytes(*value.first_chunk().unwrap());
        assert!(value == value_of(serial), "record {serial:#x} has changed");
        serial
    };
    let mut client = server.connect();
    let read = |p| client.read_all("t", p).into_iter().map(serial).collect();
    (0..PARTITIONS as i32).map(read).collect()
}

fn assert_acknowledged_are_in(log: &[Vec<Serial>], writers: &[Writer]) {
    for &(partition, offset, serial) in writers.iter().flat_map(|writer| &writer.acknowledged) {
        assert_eq!(log[partition].get(offset), Some(&serial), "{partition} at {offset}");
    }
}

fn kill_under_load(server: &mut Server, writers: &mut [Writer], answer_count: usize) {
    let (answered, answers) = mpsc::channel();
    thread::scope(|scope| {
        for writer in writers {
            let (client, answered) = (server.connect(), answered.clone());
            scope.spawn(move || {
                let outcome =
                    writer.write(client, REQUESTS_PER_ROUND_MAX, || answered.send(()).unwrap());
                outcome.expect_err("the broker must die while there is load");
            });
        }
        drop(answered);
        let count = answers.iter().take(answer_count).count();
        server.kill();
        assert_eq!(count, answer_count);
    });
}

#[test]
fn every_acknowledged_record_is_at_its_offset_after_each_kill() {
    // Little memory means small segments, so that some fill up.
    let mut server = Server::start(&["--cores", two_cores(), "--memory", "224MiB"]);
    server.create_topic("t", PARTITIONS as u32);
    let mut writers: Vec<_> = (0..WRITERS).map(Writer::new).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut log = vec![Vec::new(); PARTITIONS];
    for round in 0..ROUNDS {
        let answer_count = if round == 1 { 1600 } else { random.usize(1..200) };
        kill_under_load(&mut server, &mut writers, answer_count);
        if round % 3 == 1 {
            // Once more, at about the time of recovery.
            let mut process = server.serve_command().spawn().unwrap();
            thread::sleep(Duration::from_millis(random.u64(5..60)));
            process.kill().unwrap();
            process.wait().unwrap();
        }
        server.flags[1] = if round % 4 == 2 { "1" } else { two_cores() }.to_owned();
        server.restart();

        let earlier = std::mem::replace(&mut log, read_log(&server));
        assert!(log.iter().zip(earlier).all(|(now, earlier)| now.starts_with(&earlier)));
        assert_acknowledged_are_in(&log, &writers);
    }

    writers.iter_mut().for_each(|writer| writer.write(server.connect(), 1, || ()).unwrap());
    let log = read_log(&server);
    assert_acknowledged_are_in(&log, &writers);
    let mut unclaimed = HashSet::<Serial>::new();
    for writer in &writers {
        unclaimed.extend(writer.acknowledged.iter().map(|(.., serial)| serial));
        unclaimed.extend(&writer.given_up);
    }
    for serial in log.iter().flatten() {
        assert!(unclaimed.remove(serial), "record {serial:#x} is there twice, or was never sent");
    }
}
