//! One request's header, decoding its body within limits, and framing its reply.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::{ApiKey, RequestHeader};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use crate::api::connection::Outbox;
use crate::broker::BrokerError;
use crate::runtime;
use crate::wire::Chunks;

/// Enough to fetch or commit 100,000 partitions at once.
const FIELDS_MAX: usize = 1 << 20;
/// A batch takes more than this for each field around it.
const PRODUCE_BYTES_PER_FIELD: usize = 8;
const WARNING_PAUSE: Duration = Duration::from_secs(1);

/// Why a connection is closed without a reply.
#[derive(Debug, thiserror::Error)]
pub(in crate::api) enum Refused {
    #[error("its request has {size_bytes} bytes, and the limit is {size_bytes_max}")]
    TooLarge { size_bytes: usize, size_bytes_max: usize },
    #[error("its request lists too many items")]
    TooManyItems,
    #[error("requests with key {key} and version {version} are not supported")]
    Unsupported { key: i16, version: i16 },
    #[error("its request is malformed: {0}")]
    Malformed(anyhow::Error),
    #[error("the reply does not fit its request's version: {0}")]
    Unencodable(anyhow::Error),
    /// The client has no other way to learn of it.
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

impl Refused {
    /// The log is the only place for the cause, and a client that retries must not flood it.
    pub(super) fn close(self, peer: SocketAddr) -> io::Error {
        thread_local!(static QUIET_UNTIL: Cell<Duration> = const { Cell::new(Duration::ZERO) });
        if runtime::now() >= QUIET_UNTIL.get() {
            QUIET_UNTIL.set(runtime::now() + WARNING_PAUSE);
            tracing::warn!("disconnecting the Kafka client at {peer}: {self}");
        }
        io::Error::other(self)
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::api) struct Header {
    pub(super) key: ApiKey,
    pub(super) version: i16,
    correlation_id: i32,
}

impl Header {
    /// Takes the size and the header off a frame, and returns the header and the client's id.
    pub(super) fn take(frame: &mut Bytes) -> Result<(Self, StrBytes), Refused> {
        let Some(&[_, _, _, _, k0, k1, v0, v1]) = frame.first_chunk() else {
            return Err(Refused::Malformed(anyhow::anyhow!("it has no header")));
        };
        let (key, version) = (i16::from_be_bytes([k0, k1]), i16::from_be_bytes([v0, v1]));
        let key = ApiKey::try_from(key).map_err(|_| Refused::Unsupported { key, version })?;
        frame.advance(4);
        let header: RequestHeader = decode(frame, key.request_header_version(version), 64)?;
        let RequestHeader { correlation_id, client_id, .. } = header;
        Ok((Self { key, version, correlation_id }, client_id.unwrap_or_default()))
    }

    /// Reads the body. Bytes after it are ignored.
    pub(super) fn decode<R: Decodable>(self, mut body: Bytes) -> Result<R, Refused> {
        let fields_max = match self.key {
            ApiKey::Produce => FIELDS_MAX.min(64 + body.len() / PRODUCE_BYTES_PER_FIELD),
            _ => FIELDS_MAX,
        };
        decode(&mut body, self.version, fields_max)
    }

    /// Whether this version has compact lengths and tagged fields.
    pub(super) fn is_flexible(self) -> bool {
        self.key.request_header_version(self.version) >= 2
    }

    fn start_reply(self, out: &mut Chunks, body_bytes: usize, room_bytes: usize) {
        let has_tags = self.key.response_header_version(self.version) >= 1;
        let buffer = out.room(9 + room_bytes);
        buffer.put_u32((4 + usize::from(has_tags) + body_bytes) as u32);
        buffer.put_i32(self.correlation_id);
        buffer.put_bytes(0, has_tags.into());
    }

    pub(super) fn reply(
        self,
        outbox: &RefCell<Outbox>,
        response: &impl Encodable,
    ) -> Result<(), Refused> {
        let body_bytes = response.compute_size(self.version).map_err(Refused::Unencodable)?;
        let out = &mut outbox.borrow_mut().chunks;
        self.start_reply(out, body_bytes, body_bytes);
        response.encode(out.room(0), self.version).map_err(Refused::Unencodable)
    }
}

fn decode<T: Decodable>(rest: &mut Bytes, version: i16, fields_max: usize) -> Result<T, Refused> {
    let mut input = Metered { rest, fields_left: fields_max };
    T::decode(&mut input, version).map_err(|error| match input.fields_left {
        ..4 => Refused::TooManyItems,
        _ => Refused::Malformed(error),
    })
}

/// A decoded field can be far larger than its encoding, so their number is limited. The decoder
/// believes no list to be longer than what remains, which is why that counts fields too.
struct Metered<'a> {
    rest: &'a mut Bytes,
    fields_left: usize,
}

impl Buf for Metered<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.rest.len().min(self.fields_left.saturating_mul(2))
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        &self.rest[..self.remaining()]
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.fields_left = self.fields_left.saturating_sub(1);
        self.rest.advance(count);
    }
}

impl ByteBuf for Metered<'_> {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.rest.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.rest.get_bytes(size)
    }

    #[inline]
    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.rest.try_get_bytes(size)
    }
}

/// A request other than Produce, and where its reply goes.
pub(super) struct Call<'a> {
    pub(super) header: Header,
    pub(super) client_id: StrBytes,
    pub(super) outbox: &'a RefCell<Outbox>,
}

impl Call<'_> {
    pub(super) fn version(&self) -> i16 {
        self.header.version
    }

    pub(super) fn reply(&self, response: &impl Encodable) -> Result<(), Refused> {
        self.header.reply(self.outbox, response)
    }

    pub(super) fn reply_in_version(
        &self,
        version: i16,
        response: &impl Encodable,
    ) -> Result<(), Refused> {
        Header { version, ..self.header }.reply(self.outbox, response)
    }

    /// Starts a reply that is written field by field: one that shares buffers, or is too long to
    /// hold decoded.
    pub(super) fn body(&self) -> Body<'_> {
        Body { call: self, is_flexible: self.header.is_flexible(), chunks: Chunks::default() }
    }
}

pub(super) struct Body<'a> {
    call: &'a Call<'a>,
    is_flexible: bool,
    pub(super) chunks: Chunks,
}

impl Body<'_> {
    pub(super) fn put(&mut self, bytes: impl AsRef<[u8]>) {
        self.chunks.copy(bytes.as_ref());
    }

    pub(super) fn put_message(&mut self, message: &impl Encodable) -> Result<(), Refused> {
        message.encode(self.chunks.room(0), self.call.version()).map_err(Refused::Unencodable)
    }

    /// The length of the list or the bytes that follow.
    pub(super) fn put_length(&mut self, length: usize) {
        if !self.is_flexible {
            return self.put((length as i32).to_be_bytes());
        }
        let mut rest = length + 1;
        while rest >= 0x80 {
            self.put([rest as u8 | 0x80]);
            rest >>= 7;
        }
        self.put([rest as u8]);
    }

    /// The text must be from the request, so that its length fits.
    pub(super) fn put_text(&mut self, text: &str) {
        match self.is_flexible {
            true => self.put_length(text.len()),
            false => self.put((text.len() as i16).to_be_bytes()),
        }
        self.put(text);
    }

    /// Ends a structure, with no tagged fields.
    pub(super) fn put_end(&mut self) {
        if self.is_flexible {
            self.put([0]);
        }
    }

    pub(super) fn send(mut self) -> Result<(), Refused> {
        self.put_end();
        let out = &mut self.call.outbox.borrow_mut().chunks;
        self.call.header.start_reply(out, self.chunks.len(), 0);
        self.chunks.take().iter().for_each(|buffer| out.share(buffer));
        Ok(())
    }
}

pub(super) fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}
