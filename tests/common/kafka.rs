//! A blocking client of Kafka's protocol that sends just what it is told to, and never retries.

use std::collections::VecDeque;
use std::io::{self, Read};

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::client::Client;

pub struct Kafka {
    pub raw: Client,
    sent_count: i32,
    /// The correlation id and version of each request that awaits its reply.
    awaited: VecDeque<(i32, i16)>,
}

impl Kafka {
    pub fn connect(address: &str) -> Self {
        Self { raw: Client::connect_silently(address), sent_count: 0, awaited: VecDeque::new() }
    }

    /// Sends a request that gets no reply.
    pub fn send_only<R: Request>(&mut self, version: i16, request: &R) {
        self.raw.send_bytes(&frame(self.sent_count, version, request));
        self.sent_count += 1;
    }

    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        self.awaited.push_back((self.sent_count, version));
        self.send_only(version, request);
    }

    pub fn receive_frame(&mut self) -> io::Result<Bytes> {
        let mut size = [0; 4];
        self.raw.stream.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.raw.stream.read_exact(&mut frame).map(|()| frame.into())
    }

    /// The reply to the oldest request, which must be of type `R`. It must have no byte to spare.
    pub fn try_receive<R: Request>(&mut self) -> io::Result<R::Response> {
        let (correlation_id, version) = self.awaited.pop_front().unwrap();
        let mut frame = self.receive_frame()?;
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        assert_eq!(header.unwrap().correlation_id, correlation_id);
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty(), "the reply has {} bytes too many", frame.len());
        Ok(response)
    }

    #[track_caller]
    pub fn receive<R: Request>(&mut self) -> R::Response {
        self.try_receive::<R>().unwrap()
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>()
    }

    /// Fails unless the broker closes the connection with nothing more to say.
    #[track_caller]
    pub fn expect_closed(&mut self) {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let error = self.receive_frame().unwrap_err();
        assert!(matches!(error.kind(), UnexpectedEof | ConnectionReset), "{error}");
    }
}

pub fn frame<R: Request>(correlation_id: i32, version: i16, request: &R) -> Vec<u8> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(text("tester")));
    let mut body = Vec::new();
    header.encode(&mut body, R::header_version(version)).unwrap();
    request.encode(&mut body, version).unwrap();
    sized(&body)
}

/// A frame with this content.
pub fn sized(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32).to_be_bytes(), content].concat()
}

pub fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

pub fn topic_name(name: &str) -> TopicName {
    text(name).into()
}
