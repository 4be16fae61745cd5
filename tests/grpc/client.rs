//! A gRPC client that is no more than `h2`.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request};
use prost::Message;
use serde_json::Value;
use streamflow::proto::ingestion::ingestion_request::Payload;
use streamflow::proto::ingestion::ingestion_response::Response;
use streamflow::proto::ingestion::*;
use tokio::net::TcpStream;

use crate::common::Server;

pub const INGEST: &str = "dev.restate.ingress.ingestion.v1.IngestionSvc/Ingest";
pub const CHECK: &str = "grpc.health.v1.Health/Check";
pub const WATCH: &str = "grpc.health.v1.Health/Watch";

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("no answer in a minute")
}

pub fn prefixed(flag: u8, message: &[u8]) -> Vec<u8> {
    [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

pub fn framed(message: &impl Message) -> Vec<u8> {
    prefixed(0, &message.encode_to_vec())
}

pub struct Channel(pub SendRequest<Bytes>);

impl Channel {
    pub async fn connect(server: &Server) -> Self {
        Self::to(&server.http_address).await
    }

    pub async fn to(address: &str) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub async fn call(&self, method: &str, headers: &[(&str, &str)]) -> Call {
        let mut request = Request::post(format!("http://broker/{method}"));
        for (name, value) in [("content-type", "application/grpc")].iter().chain(headers) {
            request = request.header(*name, *value);
        }
        let mut sender = soon(self.0.clone().ready()).await.unwrap();
        let (head, out) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        Call { out, head, body: None, headers: HeaderMap::new(), buffer: BytesMut::new() }
    }

    /// A call with one request.
    pub async fn ask(&self, method: &str, request: &impl Message) -> Call {
        let mut call = self.call(method, &[]).await;
        call.send(framed(request));
        call.finish();
        call
    }

    /// An ingestion stream that has been given its window.
    pub async fn ingest(&self, start: Vec<u8>) -> Call {
        let mut call = self.call(INGEST, &[]).await;
        call.send(start);
        let grant =
            Response::WindowUpdate(WindowUpdate { increment_bytes: (2 << 20) - (32 << 10) });
        let expected = IngestionResponse { last_committed: None, response: Some(grant) };
        assert_eq!(call.next().await, Some(expected));
        call
    }
}

pub struct Call {
    pub out: SendStream<Bytes>,
    head: ResponseFuture,
    body: Option<RecvStream>,
    headers: HeaderMap,
    buffer: BytesMut,
}

/// How an ingestion stream ended: the last offset acknowledged, and the error's kind and offset.
pub type Ending = (Option<u64>, Option<(ErrorKind, Option<u64>)>);

impl Call {
    /// One DATA frame, if it fits. The broker may have ended the call already.
    pub fn send(&mut self, bytes: impl Into<Bytes>) {
        let _ = self.out.send_data(bytes.into(), false);
    }

    pub fn finish(&mut self) {
        let _ = self.out.send_data(Bytes::new(), true);
    }

    pub async fn next<M: Message + Default>(&mut self) -> Option<M> {
        if self.body.is_none() {
            let (head, body) = soon(&mut self.head).await.unwrap().into_parts();
            assert_eq!(head.status, 200);
            (self.headers, self.body) = (head.headers, Some(body));
        }
        let body = self.body.as_mut().unwrap();
        while !self.headers.contains_key("grpc-status") {
            if let Some(mut length) = self.buffer.get(1..5)
                && let size_bytes = 5 + length.get_u32() as usize
                && size_bytes <= self.buffer.len()
            {
                return Some(M::decode(&self.buffer.split_to(size_bytes)[5..]).unwrap());
            }
            match soon(body.data()).await.transpose().unwrap() {
                Some(data) => {
                    body.flow_control().release_capacity(data.len()).unwrap();
                    self.buffer.extend(data);
                }
                None => self.headers = body.trailers().await.unwrap().unwrap(),
            }
        }
        None
    }

    /// Skips to the end, and returns the status code and its message as sent.
    pub async fn status(&mut self) -> (u8, String) {
        while self.next::<()>().await.is_some() {}
        let text = |name| self.headers.get(name).map_or("", |value| value.to_str().unwrap());
        (text("grpc-status").parse().unwrap(), text("grpc-message").to_owned())
    }

    /// Waits until `offset` is acknowledged, and returns how much window has come back.
    pub async fn acknowledged(&mut self, offset: u64) -> usize {
        let mut refund_bytes = 0;
        loop {
            let IngestionResponse { last_committed, response } = self.next().await.unwrap();
            let Some(Response::WindowUpdate(update)) = response else { panic!("{response:?}") };
            refund_bytes += update.increment_bytes as usize;
            if last_committed == Some(offset) {
                return refund_bytes;
            }
        }
    }

    pub async fn ending(&mut self) -> Ending {
        let mut last = IngestionResponse::default();
        while let Some(response) = self.next().await {
            last = response;
        }
        assert_eq!(self.status().await, (0, String::new()));
        let error = match last.response.unwrap() {
            Response::Error(error) => Some((error.kind(), error.invocation_offset)),
            Response::WindowUpdate(_) => None,
        };
        (last.last_committed, error)
    }
}

pub fn request(payload: Payload) -> Vec<u8> {
    framed(&IngestionRequest { payload: Some(payload) })
}

pub fn to(service: &str) -> IngestionDefaults {
    IngestionDefaults { service: Some(service.into()), ..Default::default() }
}

/// It deduplicates if it has an id.
pub fn start(id: &str, defaults: IngestionDefaults) -> Vec<u8> {
    request(Payload::Start(IngestionStart {
        producer_id: id.into(),
        integration: "tests/1".into(),
        deduplication_mode: i32::from(!id.is_empty()),
        defaults: Some(defaults),
    }))
}

/// An invocation whose payload is its offset, unless `change` says otherwise.
pub fn invocation_with(offset: u64, change: impl FnOnce(&mut IngestionInvocation)) -> Vec<u8> {
    let payload = offset.to_string().into();
    let mut invocation = IngestionInvocation { offset, payload, ..Default::default() };
    change(&mut invocation);
    request(Payload::Invocation(invocation))
}

pub fn invocations(offsets: impl IntoIterator<Item = u64>) -> Vec<u8> {
    offsets.into_iter().flat_map(|offset| invocation_with(offset, |_| {})).collect()
}

pub fn sized(offset: u64, size_bytes: usize) -> Vec<u8> {
    invocation_with(offset, |it| it.payload = vec![b'x'; size_bytes].into())
}

/// The records of a topic that was created by a write, partition by partition.
pub fn records(server: &Server, topic: &str) -> Vec<Value> {
    let read = |partition| {
        let path = format!("/topics/{topic}/records?partition={partition}&limit=10000");
        let (status, records) = server.rest("GET", &path, Value::Null);
        assert_eq!(status, 200, "{records}");
        records.as_array().unwrap().clone()
    };
    (0..3).flat_map(read).collect()
}

/// The payloads of [`invocation_with`].
pub fn stored(server: &Server, topic: &str) -> Vec<u64> {
    let payload = |record: &Value| record["value"].as_str().unwrap().parse().unwrap();
    records(server, topic).iter().map(payload).collect()
}
