//! Clients that stall or flood, against a broker with the least memory.

use std::time::Duration;

use futures_util::future::join_all;
use streamflow::proto::health::HealthCheckResponse;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::client::*;
use crate::common::Server;
use crate::layer::compress;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn preface() -> Vec<u8> {
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[])].concat()
}

/// The headers of a call, from HPACK's static table and literals.
fn open(stream: u32, method: &str) -> Vec<u8> {
    let path = [&[0x83, 0x86, 0x04, method.len() as u8 + 1, b'/'], method.as_bytes()].concat();
    frame(HEADERS, END_HEADERS, stream, &[&path[..], b"\x0f\x10\x10application/grpc"].concat())
}

fn streams(count: u32, frames: impl Fn(u32) -> Vec<u8>) -> Vec<u8> {
    (0..count).flat_map(|index| frames(2 * index + 1)).collect()
}

async fn assert_served(channel: &Channel, size_bytes: usize) {
    let mut call = channel.ingest(start("", to("good"))).await;
    call.send(sized(0, size_bytes));
    call.acknowledged(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn floods_of_frames_from_clients_that_never_read_stay_within_memory() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    assert_served(&channel, 10).await;
    let long_header = [&b"\x00\x01h\x64"[..], &[b'v'; 100]].concat().repeat(100);
    let floods = [
        frame(PING, 0, 0, &[0; 8]).repeat(500_000),
        frame(SETTINGS, 0, 0, &[]).repeat(500_000),
        streams(20_000, |id| open(id, INGEST)),
        streams(20_000, |id| open(id, "no/Such")),
        streams(20_000, |id| [open(id, WATCH), frame(RST_STREAM, 0, id, &[0, 0, 0, 8])].concat()),
        [frame(HEADERS, 0, 1, &[0x83]), frame(CONTINUATION, 0, 1, &long_header).repeat(500)]
            .concat(),
        [open(1, INGEST), frame(DATA, 0, 1, &[]).repeat(100_000)].concat(),
        [
            open(1, INGEST),
            frame(DATA, 0, 1, &[0, 0, 9, 0, 0]),
            frame(DATA, 0, 1, &[1]).repeat(100_000),
        ]
        .concat(),
    ];
    let flood = async |bytes: &Vec<u8>| {
        let mut socket = TcpStream::connect(&server.http_address).await.unwrap();
        socket.write_all(&preface()).await.unwrap();
        // The broker may stop reading, or hang up.
        let _ = timeout(Duration::from_secs(3), socket.write_all(bytes)).await;
        socket
    };
    let flooding = join_all(floods.iter().cycle().take(8 * floods.len()).map(flood));
    let (_still_open, ()) = tokio::join!(flooding, assert_served(&channel, 100_000));
    assert_served(&Channel::connect(&server).await, 100_000).await;
    server.assert_within_least_memory();
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_stall_in_a_message_make_way_for_those_that_finish() {
    let server = Server::smallest();
    let mut stalled = Vec::new();
    for index in 0..200 {
        let channel = Channel::connect(&server).await;
        for _ in 0..4 {
            let mut call = channel.ingest(start("", to("t"))).await;
            let (size_bytes, sent_bytes) = [(1 << 20, 16_000), (9 << 20, 100_000)][index % 2];
            call.send([&[0], &u32::to_be_bytes(size_bytes)[..], &vec![0; sent_bytes]].concat());
            stalled.push(call);
        }
    }
    let channel = Channel::connect(&server).await;
    for size_bytes in [10, 10_000, 1 << 20] {
        assert_served(&channel, size_bytes).await;
    }
    server.connect().assert_served(&[10, 1 << 20]);
    // Once the 400 that wait for a turn are overdue, a new message goes ahead of them.
    sleep(Duration::from_secs(6)).await;
    assert_served(&channel, 9 << 20).await;
    // This one was the first to be given memory.
    let (code, message) = stalled[4].status().await;
    assert!(code == 14 && message.contains("too slowly"), "{message}");
    server.assert_within_least_memory();
}

#[tokio::test(flavor = "multi_thread")]
async fn more_producers_than_there_is_memory_for_all_finish() {
    let server = Server::smallest();
    let mut channels = Vec::new();
    for _ in 0..12 {
        channels.push(Channel::connect(&server).await);
    }
    let compressed = compress("zstd", &sized(0, 6 << 20)[5..]);
    let produce = async |index: usize| {
        let mut call = channels[index / 4].call(INGEST, &[("grpc-encoding", "zstd")]).await;
        let mut defaults = to("t");
        let (bytes, last_offset) = match index % 4 {
            0 => (sized(0, 5 << 20), 0),
            1 => (compressed.clone(), 0),
            2 => ((0..50).flat_map(|offset| sized(offset, 30_000)).collect(), 49),
            _ => {
                defaults.headers.insert("h".into(), "x".repeat(2000));
                (invocations(0..5000), 4999)
            }
        };
        call.send([start(&format!("p{index}"), defaults), bytes].concat());
        call.finish();
        assert_eq!(call.ending().await, (Some(last_offset), None));
    };
    join_all((0..48).map(produce)).await;
    server.assert_within_least_memory();
}

#[tokio::test]
async fn calls_and_connections_past_their_limits_are_refused() {
    let server = Server::smallest();
    let (mut held, mut refused_count) = (Vec::new(), 0);
    for _ in 0..4 {
        let channel = Channel::connect(&server).await;
        for index in 0..99 {
            let mut call = channel.ask(WATCH, &()).await;
            if call.next::<HealthCheckResponse>().await.is_none() {
                assert!(index >= 4, "every connection has room for four calls");
                assert_eq!(call.status().await.0, 8);
                refused_count += 1;
            }
            held.push(call);
        }
    }
    assert!((1..200).contains(&refused_count), "{refused_count}");

    let mut sockets = Vec::new();
    let connect = async || {
        let mut socket = TcpStream::connect(&server.http_address).await.unwrap();
        socket.write_all(&preface()).await.unwrap();
        soon(socket.read_u8()).await.ok().map(|_| socket)
    };
    while let Some(socket) = connect().await {
        sockets.push(socket);
        assert!(sockets.len() <= 252);
    }
    assert_eq!((sockets.len(), server.request("GET", "/topics", "").0), (252, 200));
    sockets.pop();
    soon(async {
        while connect().await.is_none() {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    server.assert_within_least_memory();
}

#[tokio::test]
async fn the_preface_may_come_a_byte_at_a_time() {
    let server = Server::smallest();
    let post = b"POST /none HTTP/1.1\r\nhost: h\r\n\r\n".to_vec();
    // The fourth byte of a frame is its kind.
    for (request, fourth_byte) in [(preface(), SETTINGS), (post, b'P')] {
        let mut socket = TcpStream::connect(&server.http_address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        for byte in request {
            socket.write_u8(byte).await.unwrap();
            sleep(Duration::from_millis(2)).await;
        }
        assert_eq!(soon(socket.read_u32()).await.unwrap() as u8, fourth_byte);
    }
}
