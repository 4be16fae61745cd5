//! The ingestion service.

use std::time::SystemTime;

use serde_json::{Value, json};
use streamflow::proto::ingestion::ErrorKind::{BadRequest, GoAway, NotFound};
use streamflow::proto::ingestion::ingestion_request::Payload;
use streamflow::proto::ingestion::*;

use crate::client::*;
use crate::common::{Server, eventually, two_cores};

fn text(text: &str) -> Option<String> {
    Some(text.to_owned())
}

fn headers(record: &Value) -> Value {
    let headers = record["headers"].as_array().unwrap().iter();
    headers.map(|header| (header["key"].as_str().unwrap(), header["value"].clone())).collect()
}

/// Sends `bytes` on a stream of their own, and closes it.
async fn outcome(channel: &Channel, bytes: Vec<u8>) -> Ending {
    let mut call = channel.call(INGEST, &[]).await;
    call.send(bytes);
    call.finish();
    call.ending().await
}

#[tokio::test]
async fn an_invocation_overrides_its_defaults_and_cannot_forge_headers() {
    let server = Server::start(&["--ingest-topic", "rest"]);
    let defaults = IngestionDefaults {
        handler: text("greet"),
        key: text("k"),
        headers: [("a".into(), "1".into()), ("b".into(), "2".into())].into(),
        ..to("first")
    };
    let overriding = invocation_with(1, |it| {
        (it.service, it.handler, it.key) = (text("second"), text("wave"), text(""));
        (it.scope, it.limit_key, it.idempotency_key) = (text("s"), text("x/y"), text("i"));
        (it.traceparent, it.tracestate) = (text("00-ab"), text("v=1"));
        let names = ["b", "Streamflow-Handler", "traceparent"];
        it.additional_headers = names.map(|name| (name.into(), "mine".into())).into();
    });
    let no_defaults = request(Payload::Defaults(Default::default()));
    let bytes = [start("", defaults), invocations([0]), overriding, no_defaults, invocations([2])];
    assert_eq!(outcome(&Channel::connect(&server).await, bytes.concat()).await, (Some(2), None));

    let only = |topic| match &records(&server, topic)[..] {
        [record] => json!([record["key"], record["value"], headers(record)]),
        records => panic!("{records:?}"),
    };
    assert_eq!(
        only("first"),
        json!(["k", "0", {"streamflow-handler": "greet", "a": "1", "b": "2"}])
    );
    let expected = json!({
        "streamflow-handler": "wave", "streamflow-scope": "s", "streamflow-limit-key": "x/y",
        "idempotency-key": "i", "traceparent": "00-ab", "tracestate": "v=1", "a": "1", "b": "mine",
        "streamflow-user-Streamflow-Handler": "mine", "streamflow-user-traceparent": "mine",
    });
    assert_eq!(only("second"), json!(["", "1", expected]));
    assert_eq!(only("rest"), json!([null, "2", {}]));
}

#[tokio::test]
async fn replays_are_acknowledged_and_dropped_and_an_older_stream_is_fenced() {
    let server = Server::start(&["--cores", two_cores()]);
    let channel = Channel::connect(&server).await;
    let mut old = channel.ingest(start("p", to("t"))).await;
    old.send(invocations([0, 5, 9]));
    old.acknowledged(9).await;
    assert_eq!(outcome(&channel, start("p", to("no name"))).await.1, Some((NotFound, None)));
    old.send(invocations([10]));
    old.acknowledged(10).await;

    let mut new = Channel::connect(&server).await.ingest(start("p", to("t"))).await;
    assert_eq!(old.ending().await, (Some(10), Some((GoAway, None))));
    new.send(invocations([7]));
    // The offset and a payload of one byte, each with its tag.
    assert_eq!(new.acknowledged(7).await, 5);
    new.send(invocations([10, 11]));
    new.finish();
    assert_eq!(new.ending().await, (Some(11), None));
    assert_eq!(stored(&server, "t"), [0, 5, 9, 10, 11]);
}

#[tokio::test]
async fn a_bad_invocation_ends_the_stream_after_those_before_it_are_stored() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    let big_header = [("h".to_owned(), "x".repeat(2048))].into();
    let bad = |change: fn(&mut IngestionInvocation)| invocation_with(3, change);
    let cases = [
        (invocations([2]), GoAway, None),
        (start("", to("t")), GoAway, None),
        (prefixed(0, b""), GoAway, None),
        (prefixed(0, &[0x1a, 3, 0x32, 1, 0xff]), GoAway, None),
        (bad(|it| it.service = text("no name")), NotFound, Some(3)),
        (bad(|it| it.service = text("__consumer_offsets")), NotFound, Some(3)),
        (request(Payload::Defaults(to(""))), NotFound, None),
        (bad(|it| it.limit_key = text("a")), BadRequest, Some(3)),
        (bad(|it| it.scope = text("a b")), BadRequest, Some(3)),
        (bad(|it| (it.scope, it.limit_key) = (text("s"), text("a/b/c"))), BadRequest, Some(3)),
        (bad(|it| it.idempotency_key = text("")), BadRequest, Some(3)),
        (bad(|it| it.invoke_time_ts_ms = Some(u64::MAX)), BadRequest, Some(3)),
        (sized(3, 10 << 20), BadRequest, Some(3)),
        (invocation_with(3, |it| it.additional_headers = big_header), BadRequest, None),
    ];
    for (index, (bad, kind, offset)) in cases.into_iter().enumerate() {
        let topic = format!("case-{index}");
        let bytes = [start("", to(&topic)), invocations([1, 2]), bad, invocations([4])].concat();
        assert_eq!(outcome(&channel, bytes).await, (Some(2), Some((kind, offset))), "{topic}");
        assert_eq!(stored(&server, &topic), [1, 2]);
    }
}

#[tokio::test]
async fn a_start_must_be_first_prompt_and_well_formed() {
    let server = Server::start(&["--auto-create-topics", "false"]);
    let channel = Channel::connect(&server).await;
    let raw = |id_bytes, integration_bytes, deduplication_mode| {
        let (producer_id, integration) = ("p".repeat(id_bytes), "i".repeat(integration_bytes));
        let start = IngestionStart { producer_id, integration, deduplication_mode, defaults: None };
        request(Payload::Start(start))
    };
    assert_eq!(outcome(&channel, raw(256, 64, 1)).await, (None, None));
    for (bytes, kind, offset) in [
        (Vec::new(), GoAway, None),
        (invocations([0]), GoAway, None),
        (raw(0, 0, 1), GoAway, None),
        (raw(257, 0, 1), GoAway, None),
        (raw(1, 65, 1), GoAway, None),
        (raw(1, 1, 2), BadRequest, None),
        (start("", to("missing")), NotFound, None),
        ([raw(0, 0, 0), invocations([8])].concat(), NotFound, Some(8)),
    ] {
        assert_eq!(outcome(&channel, bytes).await, (None, Some((kind, offset))));
    }
    let mut late = channel.call(INGEST, &[]).await;
    late.send(vec![0, 0]);
    assert_eq!(late.ending().await, (None, Some((GoAway, None))));
}

#[tokio::test]
async fn one_record_may_overdraw_the_window_but_none_may_follow_it() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    let mut call = channel.ingest(start("", to("t"))).await;
    call.send(sized(0, 9 << 20));
    assert_eq!(call.acknowledged(0).await, (9 << 20) + 5);

    // With no HTTP/2 window for its acknowledgements, this client gets nothing refunded.
    let socket = tokio::net::TcpStream::connect(&server.http_address).await.unwrap();
    let handshake = h2::client::Builder::new().initial_window_size(0).handshake(socket);
    let (sender, mut connection) = handshake.await.unwrap();
    let mut call = Channel(sender).call(INGEST, &[]).await;
    call.send([start("", to("u")), sized(0, 3 << 20), invocations([1])].concat());
    let is_stored = || {
        let (status, records) = (0..3)
            .map(|partition| {
                server.request("GET", &format!("/topics/u/records?partition={partition}"), "")
            })
            .max_by_key(|(_, records)| records.len())
            .unwrap();
        status == 200 && records.len() > 3 << 20
    };
    soon(async {
        while !is_stored() {
            let _ =
                tokio::time::timeout(std::time::Duration::from_millis(200), &mut connection).await;
        }
    })
    .await;
    connection.set_initial_window_size(65_535).unwrap();
    tokio::spawn(connection);
    assert_eq!(call.ending().await, (Some(0), Some((GoAway, None))));
}

#[tokio::test]
async fn an_idempotency_key_drops_repeats_from_any_producer() {
    let server = Server::start(&["--cores", two_cores()]);
    let channel = Channel::connect(&server).await;
    let keyed = |offset, key, handler| {
        invocation_with(offset, |it| (it.idempotency_key, it.handler) = (text(key), text(handler)))
    };
    let first = [start("p", to("invocations")), keyed(1, "a", "h"), keyed(2, "a", "h")];
    assert_eq!(outcome(&channel, first.concat()).await, (Some(2), None));
    let second =
        [start("", Default::default()), keyed(3, "a", "h"), keyed(4, "b", "h"), keyed(5, "a", "g")];
    assert_eq!(outcome(&channel, second.concat()).await, (Some(5), None));
    let mut stored = stored(&server, "invocations");
    stored.sort();
    assert_eq!(stored, [1, 4, 5]);
}

#[tokio::test]
async fn an_invocation_with_a_future_time_appears_when_it_is_due() {
    let server = Server::smallest();
    let now_ms = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let due_ms = now_ms() + 2000;
    let at = |offset, ms| invocation_with(offset, |it| it.invoke_time_ts_ms = Some(ms));
    let bytes = [start("p", to("t")), at(0, due_ms + 3_600_000), at(1, due_ms), at(2, 5)].concat();
    assert_eq!(outcome(&Channel::connect(&server).await, bytes).await, (Some(2), None));
    eventually("the record is due", || stored(&server, "t").contains(&1));
    assert!(now_ms() >= due_ms);
    let mut stored = stored(&server, "t");
    stored.sort();
    assert_eq!(stored, [1, 2]);
}

#[tokio::test]
async fn keyless_records_with_one_affinity_keep_their_order_across_streams() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    for offset in 0..12 {
        let mut call = channel.call(INGEST, &[("streamflow-affinity", "mine")]).await;
        call.send([start("", to("t")), invocations([offset])].concat());
        call.acknowledged(offset).await;
    }
    assert_eq!(stored(&server, "t"), Vec::from_iter(0..12));
}
