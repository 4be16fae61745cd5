//! A client of today's revision, and reading back what it has sent.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;
use serde_json::{Value, json};
use streamflow::proto::stef::stef_server_message::Message as Said;
use streamflow::proto::stef::*;

use crate::client::{Call, Channel, framed, records};
use crate::common::Server;
use crate::encoder::NOTES;

pub const STREAM: &str = "STEFDestination/Stream";

pub struct Exporter(pub Call);

/// How a stream has ended.
#[derive(Debug, Default)]
pub struct Ending {
    pub acknowledged_id: u64,
    pub bad_ids: Vec<(u64, u64)>,
    pub code: u8,
    pub message: String,
}

impl Ending {
    #[track_caller]
    pub fn is(&self, acknowledged_id: u64, bad_ids: &[(u64, u64)], code: u8, words: &str) {
        let seen = (self.acknowledged_id, &self.bad_ids[..], self.code);
        assert_eq!(seen, (acknowledged_id, bad_ids, code), "{}", self.message);
        assert!(self.message.contains(words), "{}", self.message);
    }
}

impl Exporter {
    pub async fn open(server: &Server, root: &str, headers: &[(&str, &str)]) -> Self {
        let mut exporter =
            Self(Channel::to(&server.stef_address).await.call(STREAM, headers).await);
        exporter.announce(root);
        exporter
    }

    pub fn announce(&mut self, root: &str) {
        let first_message = Some(StefClientFirstMessage { root_struct_name: root.into() });
        self.0.send(framed(&StefClientMessage { first_message, ..Default::default() }));
    }

    pub fn send(&mut self, bytes: &[u8]) {
        let stef_bytes = bytes.to_vec().into();
        self.0.send(framed(&StefClientMessage { stef_bytes, ..Default::default() }));
    }

    pub async fn next(&mut self) -> Option<Said> {
        self.0.next::<StefServerMessage>().await?.message
    }

    pub async fn capabilities(&mut self) -> StefDestinationCapabilities {
        match self.next().await {
            Some(Said::Capabilities(capabilities)) => capabilities,
            other => panic!("{other:?}, {:?}", self.0.status().await),
        }
    }

    /// Waits until `id` is acknowledged. False if the stream ends first.
    pub async fn acknowledged(&mut self, id: u64) -> bool {
        while let Some(said) = self.next().await {
            if matches!(said, Said::Response(response) if response.ack_record_id == id) {
                return true;
            }
        }
        false
    }

    pub async fn finish(mut self) -> Ending {
        self.0.finish();
        let mut ending = Ending::default();
        while let Some(said) = self.next().await {
            let Said::Response(response) = said else { continue };
            assert!(response.ack_record_id >= ending.acknowledged_id);
            ending.acknowledged_id = response.ack_record_id;
            let ranges = response.bad_data_record_id_ranges.iter();
            ending.bad_ids.extend(ranges.map(|range| (range.from_id, range.to_id)));
        }
        (ending.code, ending.message) = self.0.status().await;
        ending
    }
}

/// A whole stream, with a message for each of `chunks`.
pub async fn export(
    server: &Server,
    root: &str,
    headers: &[(&str, &str)],
    chunks: &[&[u8]],
) -> Ending {
    let mut exporter = Exporter::open(server, root, headers).await;
    chunks.iter().for_each(|chunk| exporter.send(chunk));
    exporter.finish().await
}

pub fn register(server: &Server, name: &str, idl: &str) {
    let (status, text) = server.request("PUT", &format!("/schemas/{name}"), idl);
    assert!((200..300).contains(&status), "{text}");
}

/// The smallest broker, with [`NOTES`] registered.
pub fn with_notes() -> Server {
    let server = Server::smallest();
    register(&server, "notes", NOTES);
    server
}

pub fn create_limited_topic(server: &Server, name: &str, batch_bytes_max: usize) {
    let config = json!({"max.message.bytes": batch_bytes_max.to_string()});
    let body = json!({"name": name, "partitions": 3, "replicationFactor": 1, "config": config});
    let (status, reply) = server.rest("POST", "/topics", body);
    assert_eq!(status, 201, "{reply}");
}

pub fn values(server: &Server, topic: &str) -> Vec<Vec<u8>> {
    let value = |record: &Value| match record["value"].as_str() {
        Some(text) => text.into(),
        None => STANDARD.decode(record["valueBase64"].as_str().unwrap()).unwrap(),
    };
    records(server, topic).iter().map(value).collect()
}

pub fn json_values(server: &Server, topic: &str) -> Vec<Value> {
    values(server, topic).iter().map(|value| serde_json::from_slice(value).unwrap()).collect()
}

/// The fields of OTLP's messages on the way to a gauge's values, or to a span's ids.
#[derive(Message)]
pub struct Otlp {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub first: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub second: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Metric {
    #[prost(message, optional, tag = "5")]
    gauge: Option<Otlp>,
}

#[derive(Message)]
struct Point {
    #[prost(sfixed64, tag = "6")]
    value: i64,
}

/// The metrics or spans in a topic's export requests.
pub fn otlp_items<M: Message + Default>(server: &Server, topic: &str) -> Vec<M> {
    let open = |bytes: Vec<u8>| Otlp::decode(&bytes[..]).unwrap();
    let resources = values(server, topic).into_iter().flat_map(|request| open(request).first);
    let items = resources.flat_map(|it| open(it).second).flat_map(|scope| open(scope).second);
    items.map(|item| M::decode(&item[..]).unwrap()).collect()
}

pub fn gauge_values(server: &Server, topic: &str) -> Vec<i64> {
    let metrics = otlp_items::<Metric>(server, topic).into_iter();
    let points = metrics.flat_map(|metric| metric.gauge.unwrap().first);
    points.map(|point| Point::decode(&point[..]).unwrap().value).collect()
}
