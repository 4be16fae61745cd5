//! The Rust ingestion client against a real broker.

mod common;

use std::time::{Duration, SystemTime};

use common::Server;
use rustix::process::{Pid, Signal, kill_process};
use streamflow::client::ingest::{
    Error, ErrorKind, ExactlyOnceProducer, IntegrationClient, IntegrationClientBuilder, Invocation,
    InvocationMetadata,
};
use streamflow::client::{Consumer, Message, Seek};
use tokio::time::timeout;

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(200);

fn start(partitions: u32) -> Server {
    let server = Server::start(&["--cores", common::two_cores(), "--memory", "256MiB"]);
    server.create_topic("t", partitions);
    server
}

fn builder(server: &Server) -> IntegrationClientBuilder {
    IntegrationClient::builder(&format!("http://{}", server.http_address)).retry_timeout(LONG)
}

fn defaults() -> InvocationMetadata<'static> {
    InvocationMetadata::new().service_name("t")
}

async fn exactly_once(server: &Server) -> ExactlyOnceProducer {
    builder(server).build().unwrap().new_exactly_once_producer("p", defaults()).await.unwrap()
}

/// All that the topic holds now.
async fn stored(server: &Server) -> Vec<Message> {
    let mut consumer = Consumer::connect(&server.address).await.unwrap();
    consumer.assign_all("t", Seek::End).await.unwrap();
    let count = consumer.positions().map(|(_, _, end)| end as usize).sum();
    consumer.assign_all("t", Seek::Start).await.unwrap();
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

async fn texts(server: &Server) -> Vec<String> {
    stored(server).await.iter().map(|message| text(message).to_owned()).collect()
}

fn signal(server: &Server, signal: Signal) {
    kill_process(Pid::from_raw(server.pid().cast_signed()).unwrap(), signal).unwrap();
}

#[tokio::test]
async fn a_producer_numbers_invocations_and_lays_them_over_the_defaults() {
    let server = start(1);
    let client = builder(&server).auth_token("token").integration("test", "1").build().unwrap();
    let defaults = defaults().key("default").headers(&[("a", "default"), ("b", "default")]);
    let mut producer = client.new_producer_with(defaults).await.unwrap();
    assert_eq!(producer.last_sent_offset(), None);
    assert_eq!(producer.wait_acknowledged().await, Ok(None));

    assert_eq!(producer.try_send(Invocation::new("first")), Ok(0));
    let second = Invocation::new("second").key("own").headers(&[("b", "own")]).idempotency_key("i");
    assert_eq!(producer.send(second).await, Ok(1));
    assert_eq!(producer.send(second).await, Ok(2));
    assert_eq!(tokio::spawn(producer.wait_acknowledged()).await.unwrap(), Ok(Some(2)));
    assert_eq!(producer.wait_acknowledged_through(0).await, Ok(2));
    producer.close().await.unwrap();

    let messages = stored(&server).await;
    assert_eq!(messages.iter().map(text).collect::<Vec<_>>(), ["first", "second"]);
    for (message, expected) in messages.iter().zip(["default", "own"]) {
        assert_eq!(message.key, Some(expected.into()));
        assert!(message.headers.contains(&("a".into(), Some("default".into()))));
        assert!(message.headers.contains(&("b".into(), Some(expected.into()))));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kills_and_a_replay_lose_and_repeat_nothing() {
    const COUNT: u64 = 20_000;
    let mut server = start(4);
    for range in [0..COUNT - 1000, COUNT / 2..COUNT] {
        let mut producer = exactly_once(&server).await;
        for offset in range.clone() {
            let (value, key) = (format!("{offset:0200}"), (offset % 50).to_string());
            producer.send(offset * 3, Invocation::new(&value).key(&key)).await.unwrap();
            match offset % 7000 {
                3000 => server.restart(),
                6500 if range.start > 0 => {
                    assert!(server.stop().success());
                    server.restart();
                }
                _ => {}
            }
        }
        assert_eq!(producer.wait_acknowledged().await, Ok(Some((range.end - 1) * 3)));
    }

    let mut messages = stored(&server).await;
    let number = |message: &Message| text(message).parse::<u64>().unwrap();
    messages.sort_by_key(|message| (message.partition, message.offset));
    assert!(messages.is_sorted_by_key(|message| (message.partition, number(message))));
    messages.sort_by_key(number);
    assert!(messages.iter().map(number).eq(0..COUNT));
}

#[tokio::test]
async fn keyless_records_keep_their_partition_across_a_restart() {
    let mut server = start(64);
    let client = builder(&server).build().unwrap();
    let mut producer = client.new_producer_with(defaults()).await.unwrap();
    for value in ["a", "b", "c"] {
        producer.send(Invocation::new(value)).await.unwrap();
        producer.wait_acknowledged().await.unwrap();
        server.restart();
    }
    let messages = stored(&server).await;
    assert_eq!(messages.iter().map(text).collect::<Vec<_>>(), ["a", "b", "c"]);
    assert!(messages.iter().all(|message| message.partition == messages[0].partition));
}

#[tokio::test]
async fn a_fenced_producer_stays_away() {
    let server = start(1);
    let mut old = exactly_once(&server).await;
    old.send(0, Invocation::new("old")).await.unwrap();
    old.wait_acknowledged().await.unwrap();
    let mut new = exactly_once(&server).await;
    new.send(1, Invocation::new("new")).await.unwrap();
    new.wait_acknowledged().await.unwrap();

    let late = async {
        old.send(2, Invocation::new("late")).await?;
        old.wait_acknowledged().await
    };
    let error = late.await.unwrap_err();
    assert!(matches!(error, Error::Refused { kind: ErrorKind::GoAway, .. }), "{error}");
    new.send(2, Invocation::new("newer")).await.unwrap();
    new.close().await.unwrap();
    assert_eq!(texts(&server).await, ["old", "new", "newer"]);
}

#[tokio::test]
async fn a_full_window_holds_the_sender_back() {
    let server = start(1);
    signal(&server, Signal::STOP);
    let mut producer = exactly_once(&server).await;
    let invocation = Invocation::new(&[b'x'; 10_000]);
    // The fourth overdraws the 32 KiB that a stream starts with.
    (0..4).for_each(|offset| producer.try_send(offset, invocation).unwrap());
    assert_eq!(producer.try_send(4, invocation), Err(Error::NotReady));
    assert!(timeout(SHORT, producer.send(4, invocation)).await.is_err());
    assert!(timeout(SHORT, producer.wait_ready()).await.is_err());
    assert_eq!((producer.last_sent_offset(), producer.last_acknowledged_offset()), (Some(3), None));

    signal(&server, Signal::CONT);
    producer.wait_ready().await.unwrap();
    producer.try_send(4, invocation).unwrap();
    producer.close().await.unwrap();
    assert_eq!(stored(&server).await.len(), 5);
}

#[tokio::test]
async fn misuse_spares_the_producer_and_a_refusal_ends_it() {
    let server = start(1);
    let mut producer = exactly_once(&server).await;
    producer.send(5, Invocation::new("kept")).await.unwrap();
    let repeated = producer.send(5, Invocation::new("again")).await;
    assert_eq!(repeated, Err(Error::OffsetNotIncreasing { offset: 5, last_sent: 5 }));
    assert_eq!(producer.wait_acknowledged_through(6).await, Err(Error::NotSent(6)));
    let huge = producer.send(6, Invocation::new(&vec![0; 32 << 20])).await;
    assert!(matches!(huge, Err(Error::TooLarge(_))));
    assert_eq!(producer.wait_acknowledged().await, Ok(Some(5)));

    producer.send(7, Invocation::new("refused").limit_key("without-a-scope")).await.unwrap();
    let error = producer.wait_acknowledged().await.unwrap_err();
    let Error::Refused { kind, offset, message } = &error else { panic!("{error}") };
    assert_eq!((*kind, *offset), (ErrorKind::BadRequest, Some(7)));
    assert!(message.contains("scope"), "{message}");
    assert_eq!(producer.try_send(8, Invocation::new("later")), Err(error.clone()));
    assert_eq!(producer.wait_acknowledged_through(5).await, Ok(5));
    assert_eq!(producer.close().await, Err(error));
    assert_eq!(texts(&server).await, ["kept"]);
}

#[tokio::test]
async fn a_broker_that_stays_away_is_reported() {
    let mut server = start(1);
    let client = builder(&server).retry_timeout(SHORT).build().unwrap();
    let mut producer = client.new_producer_with(defaults()).await.unwrap();
    server.kill();
    let sending = async {
        producer.send(Invocation::new("lost")).await?;
        producer.wait_acknowledged().await
    };
    let error = timeout(LONG, sending).await.unwrap().unwrap_err();
    assert!(matches!(error, Error::TimedOut(Some(_))), "{error}");
    assert!(error.to_string().contains(&server.http_address), "{error}");
    assert!(matches!(client.new_producer().await, Err(Error::Connection { .. })));
}

#[tokio::test]
async fn scheduled_invocations_appear_when_due_though_the_producer_is_dropped() {
    let server = start(1);
    let mut consumer = Consumer::connect(&server.address).await.unwrap();
    consumer.assign_all("t", Seek::Start).await.unwrap();
    let (mut producer, sent_at) = (exactly_once(&server).await, SystemTime::now());
    let tomorrow = sent_at + Duration::from_secs(86_400);
    producer.send(0, Invocation::new("tomorrow").invoke_time(tomorrow)).await.unwrap();
    producer.send(1, Invocation::new("soon").delay(SHORT * 2)).await.unwrap();
    drop(producer);

    assert_eq!(text(&consumer.poll(1, LONG).await.unwrap()[0]), "soon");
    assert!(sent_at.elapsed().unwrap() >= SHORT);
    assert_eq!(texts(&server).await, ["soon"]);
}
