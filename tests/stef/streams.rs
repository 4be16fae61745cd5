//! Handshakes, acknowledgements, and what is stored.

use prost::Message;
use serde_json::{Value, json};
use streamflow::proto::stef::stef_silent_server_message::Message as Said;
use streamflow::proto::stef::*;

use crate::client::{Channel, framed, records};
use crate::common::Server;
use crate::encoder::{Gauge, compressed_stream, headers, notes, spans};
use crate::exporter::*;

#[tokio::test]
async fn each_frame_is_acknowledged_again_and_again_and_survives_a_kill() {
    let mut server = Server::smallest();
    let (mut exporter, mut gauge) =
        (Exporter::open(&server, "Metrics", &[]).await, Gauge::default());
    let capabilities = exporter.capabilities().await;
    assert_eq!(capabilities.schema[..], [15, 6, 1, 8, 7, 3, 5, 4, 5, 5, 9, 2, 3, 2, 5, 2]);
    assert!(capabilities.dictionary_limits.unwrap().max_dict_bytes > 0);
    exporter.send(&headers(&[]));
    exporter.send(&gauge.frame(&[Some(1), Some(-2)]));
    for _ in 0..3 {
        assert!(exporter.acknowledged(2).await);
    }
    gauge.frame(&[Some(30)]).chunks(1).for_each(|byte| exporter.send(byte));
    assert!(exporter.acknowledged(3).await);
    server.restart();
    assert_eq!(gauge_values(&server, "otlp_metrics"), [1, -2, 30]);
}

#[tokio::test]
async fn a_silent_client_gets_json_acknowledgements_and_listed_ids() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    // One waits to be greeted. The other's header could be taken for a `first_message`.
    for (method, waits) in [(STREAM, true), ("stef.STEFDestination/Stream", false)] {
        let mut call = channel.call(method, &[]).await;
        let mut greeting = if waits { call.next::<StefSilentServerMessage>().await } else { None };
        let bytes =
            [headers(&[]), Gauge::default().frame(&[Some(1), None, None, Some(4)])].concat();
        for part in [&bytes[..7], &bytes[7..]] {
            let stef_bytes = part.to_vec().into();
            call.send(framed(&StefSilentClientMessage { stef_bytes, is_end_of_chunk: false }));
        }
        if !waits {
            greeting = call.next().await;
        }
        let Some(Said::Capabilities(greeting)) = greeting.unwrap().message else { panic!() };
        let schema: Value = serde_json::from_slice(&greeting.schema).unwrap();
        assert_eq!(schema["main"], "Metrics");
        let array = json!({"array": {"struct": "AnyValue"}, "name": "Array"});
        assert_eq!(schema["structs"]["AnyValue"]["fields"][4], array);
        let key = json!({"type": {"primitive": 4, "dict": "AttributeKey"}});
        assert_eq!(schema["multimaps"]["Attributes"]["key"], key);
        assert_eq!(schema["structs"]["Span"], Value::Null);
        let response = StefSilentDataResponse { ack_record_id: 4, bad_data_record_ids: vec![2, 3] };
        let said = call.next::<StefSilentServerMessage>().await.unwrap().message;
        assert_eq!(said, Some(Said::Response(response)));
        call.finish();
        assert_eq!(call.status().await, (0, String::new()));
    }
    assert_eq!(gauge_values(&server, "otlp_metrics"), [1, 4, 1, 4]);
}

#[tokio::test]
async fn a_late_first_message_chooses_the_root_and_gets_no_second_greeting() {
    let server = Server::start(&["--cores", "1", "--stef-spans-topic", "traces"]);
    let mut exporter = Exporter(Channel::connect(&server).await.call(STREAM, &[]).await);
    assert!(exporter.capabilities().await.schema.starts_with(b"{"));
    exporter.announce("Spans");
    exporter.send(&[headers(&[]), spans("", 1)].concat());
    assert!(matches!(exporter.next().await, Some(stef_server_message::Message::Response(_))));
    let spans = otlp_items::<Otlp>(&server, "traces");
    let ids = Otlp { first: vec![vec![0xab; 16]], second: vec![vec![0xcd; 8]] };
    assert_eq!(Vec::from_iter(spans.iter().map(Otlp::encode_to_vec)), [ids.encode_to_vec()]);
}

#[tokio::test]
async fn invalid_records_are_reported_and_kept_as_dead_letters() {
    let mut server = Server::smallest();
    let frame = Gauge::default().frame(&[None, Some(2), None, None, Some(5)]);
    let ending =
        export(&server, "", &[("streamflow-topic", "mine")], &[&headers(&[]), &frame]).await;
    ending.is(5, &[(1, 1), (3, 4)], 0, "");
    server.restart();
    assert_eq!(gauge_values(&server, "mine"), [2, 5]);
    assert_eq!(server.request("GET", "/topics/otlp_metrics", "").0, 404);
    let letters = json_values(&server, "stef_dead_letters");
    assert_eq!(letters.len(), 3);
    assert_eq!(letters[0]["Point"]["Value"]["Histogram"]["Count"], 0);
    let headers = records(&server, "stef_dead_letters")[1]["headers"].to_string();
    for words in ["stef.error", "\"mine\"", "\"Metrics\"", "\"3\""] {
        assert!(headers.contains(words), "{headers}");
    }
}

#[tokio::test]
async fn requests_keep_their_order_within_a_topics_limit() {
    let server = Server::smallest();
    create_limited_topic(&server, "otlp_metrics", 2000);
    let sent: Vec<i64> = (0..30_000).map(|index| index * index * 7919 % 1_000_003).collect();
    let (mut gauge, mut bytes) = (Gauge::default(), headers(&[]));
    for frame in sent.chunks(7000) {
        bytes.extend(gauge.frame(&Vec::from_iter(frame.iter().copied().map(Some))));
    }
    export(&server, "Metrics", &[], &[&bytes]).await.is(30_000, &[], 0, "");
    assert_eq!(gauge_values(&server, "otlp_metrics"), sent);
    let stored = records(&server, "otlp_metrics");
    assert!(stored.iter().all(|record| record["partition"] == stored[0]["partition"]));
}

#[tokio::test]
async fn registered_schemas_are_stored_as_json() {
    let server = with_notes();
    let frame = notes(&[Some("a \"b\""), None, Some("é")]);
    export(&server, "Note", &[], &[&headers(&[]), &frame]).await.is(3, &[], 0, "");
    let expected = ["a \"b\"", "a \"b\"", "é"].map(|text| json!({"Text": text}));
    assert_eq!(json_values(&server, "stef_records"), expected);

    // Its root hides the built-in one, and the client has an earlier version without `More`.
    register(&server, "own", "package own\nstruct Metrics root {\n Own string\n More bool\n}\n");
    let wishes = [("streamflow-schema", "own"), ("streamflow-topic", "own")];
    export(&server, "", &wishes, &[&headers(&[1, 1]), &notes(&[Some("x")])]).await.is(
        1,
        &[],
        0,
        "",
    );
    assert_eq!(json_values(&server, "own"), [json!({"Own": "x"})]);

    let mut silent = Exporter(
        Channel::connect(&server).await.call(STREAM, &[("streamflow-root", "Note")]).await,
    );
    let schema: Value = serde_json::from_slice(&silent.capabilities().await.schema).unwrap();
    let note = json!({"root": true, "fields": [{"primitive": 4, "name": "Text"}]});
    assert_eq!(schema, json!({"structs": {"Note": note}, "multimaps": {}, "main": "Note"}));
}

#[tokio::test]
async fn a_default_broker_takes_three_dozen_compressed_streams() {
    let server = Server::start(&[]);
    let bytes = compressed_stream(&Gauge::default().frame(&[Some(7); 100]));
    let mut open = Vec::new();
    for _ in 0..36 {
        let mut exporter = Exporter::open(&server, "Metrics", &[]).await;
        exporter.send(&bytes);
        assert!(exporter.acknowledged(100).await, "{}: {:?}", open.len(), exporter.finish().await);
        open.push(exporter);
    }
    assert_eq!(gauge_values(&server, "otlp_metrics"), [7; 3600]);
}

#[tokio::test]
async fn shutdown_ends_a_stream_as_unavailable() {
    let mut server = with_notes();
    let mut exporter = Exporter::open(&server, "Note", &[]).await;
    exporter.send(&[headers(&[]), notes(&[Some("x")])].concat());
    assert!(exporter.acknowledged(1).await);
    let stopping = tokio::task::spawn_blocking(move || server.stop());
    assert_eq!(exporter.0.status().await.0, 14);
    drop(exporter);
    assert!(stopping.await.unwrap().success());
}
