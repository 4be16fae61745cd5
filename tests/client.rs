//! The Rust client against a real broker.

mod common;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::time::Duration;

use common::Server;
use futures_util::future::try_join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use streamflow::client::{
    Connection, Consumer, ConsumerConfig, Error, Message, NewRecord, Producer, ProducerConfig,
    Receipt, Seek,
};
use streamflow::record::partition_for_key;
use streamflow::wire::{ErrorCode, v2};
use tokio::time::{sleep, timeout};

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(200);

async fn store(producer: &Producer, record: NewRecord<'_>) -> Result<Receipt, Error> {
    producer.send("t", record).await?.await
}

async fn consumer(server: &Server, at: Seek) -> Consumer {
    let mut consumer = Consumer::connect(&server.address).await.unwrap();
    consumer.assign_all("t", at).await.unwrap();
    consumer
}

async fn read(consumer: &mut Consumer, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let polled = consumer.poll(count - messages.len(), LONG).await.unwrap();
        assert!(!polled.is_empty(), "only {} of {count} records came", messages.len());
        messages.extend(polled);
    }
    messages
}

fn text(message: &Message) -> &str {
    str::from_utf8(message.value.as_ref().unwrap()).unwrap()
}

fn signal(server: &Server, signal: Signal) {
    kill_process(Pid::from_raw(server.pid().cast_signed()).unwrap(), signal).unwrap();
}

/// Freezes the broker, and waits until all its threads have stopped.
fn freeze(server: &Server) {
    signal(server, Signal::STOP);
    let pid = Pid::from_raw(server.pid().cast_signed());
    rustix::process::waitpid(pid, rustix::process::WaitOptions::UNTRACED).unwrap();
}

#[tokio::test]
async fn every_field_of_a_record_comes_back() {
    let server = Server::start(&[]);
    let producer = Producer::connect(&server.address).await.unwrap();
    let headers = [("a", Some(&b"\xff"[..])), ("a", None)];
    let full = NewRecord::new(&[0, 0xfe]).key("k").headers(&headers).timestamp_ms(42);
    let receipt = store(&producer, full).await.unwrap();
    assert_eq!(receipt, Receipt { partition: partition_for_key(b"k", 3), offset: 0 });
    store(&producer, NewRecord::tombstone("").partition(receipt.partition)).await.unwrap();

    let messages = read(&mut consumer(&server, Seek::Start).await, 2).await;
    let [full, tombstone] = &messages[..] else { panic!() };
    assert_eq!((&*full.topic, full.partition, full.timestamp_ms), ("t", receipt.partition, 42));
    assert_eq!((&full.key, &full.value), (&Some("k".into()), &Some(vec![0, 0xfe].into())));
    assert_eq!(full.headers, [("a".into(), Some(vec![0xff].into())), ("a".into(), None)]);
    assert_eq!((tombstone.key.as_deref(), &tombstone.value), (Some(&[][..]), &None));
    assert!(tombstone.timestamp_ms > 1_700_000_000_000);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn killing_the_broker_neither_loses_nor_repeats_nor_reorders() {
    const COUNT: usize = 60_000;
    let mut server = Server::start(&[]);
    server.create_topic("t", 4);
    let mut consumer = consumer(&server, Seek::Start).await;
    let reading = tokio::spawn(async move { read(&mut consumer, COUNT).await });

    let config = ProducerConfig {
        buffer_bytes_max: 64 << 10,
        batch_bytes_max: 1 << 10,
        ..Default::default()
    };
    let producer = Producer::connect_with(&server.address, config).await.unwrap();
    let mut deliveries = Vec::new();
    for number in 0..COUNT {
        let (key, value) = ((number % 50).to_string(), number.to_string());
        deliveries.push(producer.send("t", NewRecord::new(&value).key(&key)).await.unwrap());
        if number % 10_000 == 9_000 {
            server.restart();
        }
    }
    producer.close().await.unwrap();

    let receipts = try_join_all(deliveries).await.unwrap();
    let mut last_numbers = BTreeMap::new();
    for message in reading.await.unwrap() {
        let number: usize = text(&message).parse().unwrap();
        let place = Receipt { partition: message.partition, offset: message.offset };
        assert_eq!(receipts[number], place);
        assert!(last_numbers.insert(message.partition, number) < Some(number));
    }
    assert_eq!(server.rest("GET", "/topics/t", Value::Null).1["totalMessages"], COUNT);
}

#[tokio::test]
async fn a_full_buffer_holds_senders_back() {
    let server = Server::start(&[]);
    let config = ProducerConfig { buffer_bytes_max: 1500, ..Default::default() };
    let producer = Producer::connect_with(&server.address, config).await.unwrap();
    let record = NewRecord::new(&[0; 1000]).partition(0);
    store(&producer, record).await.unwrap();

    freeze(&server);
    producer.send("t", record).await.unwrap();
    assert!(timeout(SHORT, producer.send("t", record)).await.is_err());
    signal(&server, Signal::CONT);
    assert_eq!(store(&producer, record).await.unwrap().offset, 2);
}

#[tokio::test]
async fn a_timeout_tells_whether_the_record_may_be_stored() {
    let mut server = Server::start(&[]);
    let config = ProducerConfig { delivery_timeout: Duration::from_secs(2), ..Default::default() };
    let producer = Producer::connect_with(&server.address, config).await.unwrap();
    let record = NewRecord::new("v").partition(0);
    store(&producer, record).await.unwrap();

    freeze(&server);
    let sent = store(&producer, record).await;
    assert!(matches!(sent, Err(Error::Unconfirmed(_))), "{sent:?}");
    server.kill();
    let unsent = store(&producer, record).await;
    assert!(matches!(unsent, Err(Error::TimedOut(Some(_)))), "{unsent:?}");
    assert!(matches!(producer.flush().await, Err(Error::Unconfirmed(_))));

    server.restart();
    store(&producer, record).await.unwrap();
    producer.close().await.unwrap();
}

#[tokio::test]
async fn a_record_that_cannot_be_stored_is_refused_by_send() {
    let server = Server::start(&[]);
    let producer = Producer::connect(&server.address).await.unwrap();
    let huge = store(&producer, NewRecord::new(&vec![0; 11 << 20])).await;
    assert!(matches!(huge, Err(Error::RecordTooLarge { .. })), "{huge:?}");
    let astray = store(&producer, NewRecord::new("v").partition(3)).await;
    assert!(matches!(astray, Err(Error::NoSuchPartition { partition: 3, partition_count: 3 })));
    let misnamed = producer.send("no/slash", NewRecord::new("v")).await.unwrap_err();
    assert_eq!(misnamed.code(), Some(ErrorCode::INVALID_MESSAGE));
    store(&producer, NewRecord::new(&vec![0; 600 << 10])).await.unwrap();
}

#[tokio::test]
async fn a_producer_follows_a_topic_that_grows_or_is_created_again() {
    let server = Server::start(&[]);
    server.create_topic("t", 1);
    let config = ProducerConfig { metadata_refresh: SHORT / 4, ..Default::default() };
    let producer = Producer::connect_with(&server.address, config).await.unwrap();
    let record = NewRecord::new("v");
    store(&producer, record).await.unwrap();

    assert_eq!(server.rest("DELETE", "/topics/t", Value::Null).0, 204);
    server.create_topic("t", 1);
    assert_eq!(store(&producer, record).await.unwrap(), Receipt { partition: 0, offset: 0 });

    assert_eq!(server.rest("PATCH", "/topics/t", json!({"partitions": 2})).0, 200);
    let reaches_the_new_partition = async {
        while store(&producer, record).await.unwrap().partition == 0 {
            sleep(SHORT / 10).await;
        }
    };
    timeout(LONG, reaches_the_new_partition).await.unwrap();
}

#[tokio::test]
async fn a_dropped_producer_still_delivers() {
    let server = Server::start(&[]);
    let producer = Producer::connect(&server.address).await.unwrap();
    let delivery = producer.send("t", NewRecord::new("v")).await.unwrap();
    drop(producer);
    assert_eq!(delivery.await.unwrap().offset, 0);
}

#[test]
fn deliveries_fail_when_the_producers_runtime_stops() {
    let server = Server::start(&[]);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (producer, delivery) = runtime().block_on(async {
        let producer = Producer::connect(&server.address).await.unwrap();
        let delivery = producer.send("t", NewRecord::new("v")).await.unwrap();
        (producer, delivery)
    });
    runtime().block_on(async {
        assert!(delivery.await.is_err());
        assert!(matches!(store(&producer, NewRecord::new("v")).await, Err(Error::Stopped)));
        assert!(producer.close().await.is_err());
    });
}

#[tokio::test]
async fn a_consumer_seeks_to_an_offset_a_time_the_start_and_the_end() {
    let server = Server::start(&[]);
    server.create_topic("t", 1);
    let producer = Producer::connect(&server.address).await.unwrap();
    for number in 0..10 {
        producer.send("t", NewRecord::new("v").timestamp_ms(1000 * number)).await.unwrap();
    }
    producer.flush().await.unwrap();

    let mut consumer = consumer(&server, Seek::End).await;
    assert_eq!(consumer.poll(10, SHORT).await.unwrap(), []);
    for (at, offset) in [(Seek::Offset(7), 7), (Seek::TimeMs(3500), 4), (Seek::Start, 0)] {
        consumer.assign("t", [0], at).await.unwrap();
        assert_eq!(read(&mut consumer, 1).await[0].offset, offset);
        assert_eq!(consumer.position("t", 0), Some(offset + 1));
    }

    consumer.seek("t", 0, 11);
    let error = consumer.poll(10, LONG).await.unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::OFFSET_OUT_OF_RANGE));
    consumer.assign("t", [0], Seek::End).await.unwrap();
    let late = async {
        sleep(SHORT).await;
        store(&producer, NewRecord::new("late")).await.unwrap()
    };
    assert_eq!(text(&tokio::join!(read(&mut consumer, 1), late).0[0]), "late");
}

#[tokio::test]
async fn a_busy_partition_does_not_starve_another() {
    let server = Server::start(&[]);
    let producer = Producer::connect(&server.address).await.unwrap();
    for partition in [0, 0, 0, 0, 2] {
        store(&producer, NewRecord::new(&[0; 2000]).partition(partition)).await.unwrap();
    }
    let config = ConsumerConfig { fetch_bytes_max: 1000, ..Default::default() };
    let mut consumer = Consumer::connect_with(&server.address, config).await.unwrap();
    consumer.assign_all("t", Seek::Start).await.unwrap();
    let partitions = Vec::from_iter(read(&mut consumer, 5).await.iter().map(|m| m.partition));
    assert_eq!(partitions, [0, 2, 0, 0, 0]);
}

#[tokio::test]
async fn a_consumer_reports_a_long_outage_and_then_resumes() {
    let mut server = Server::start(&[]);
    server.create_topic("t", 1);
    let config = ConsumerConfig { retry_timeout: SHORT, ..Default::default() };
    let mut consumer = Consumer::connect_with(&server.address, config).await.unwrap();
    consumer.seek("t", 0, 0);
    server.kill();
    assert!(matches!(consumer.poll(1, LONG).await, Err(Error::TimedOut(Some(_)))));

    server.restart();
    store(&Producer::connect(&server.address).await.unwrap(), NewRecord::new("v")).await.unwrap();
    let impatient = async { while consumer.poll(1, Duration::ZERO).await.unwrap().is_empty() {} };
    timeout(LONG, impatient).await.unwrap();
}

#[tokio::test]
async fn pipelined_replies_come_in_order() {
    let server = Server::start(&[]);
    let mut connection = Connection::open(&server.address).await.unwrap();
    let names = Vec::from_iter((0..500).map(|number| format!("missing-{number}")));
    for name in &names {
        let topics = Some(vec![name.as_str().into()]);
        connection.send(&v2::Metadata { create: false, topics }).unwrap();
    }
    for name in &names {
        assert_eq!(&*connection.receive::<v2::Metadata>().await.unwrap().topics[0].name, name);
    }
}

#[tokio::test]
async fn another_kind_of_server_is_named_as_such() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        socket.read_to_end(&mut Vec::new())
    });
    let error = Connection::open(&address).await.unwrap_err();
    assert!(matches!(&error, Error::Protocol(cause) if cause.contains("HTTP/1.1")), "{error}");
}
