//! A call's request messages, each read only as memory is reserved for it.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::framing::{self, Front, PREFIX_BYTES};
use super::inbox::Inbox;
use super::memory::Memory;
use super::status::{Code, Status};
use super::windows::NARROW_BYTES;
use crate::api::frames::Pace;
use crate::record::{Codec, Decoder, InvalidBatch};
use crate::runtime::{self, Reservation};

/// Whole messages, expanded. Others may be waiting for their memory, so it must not be held while
/// waiting for the client, nor while waiting for more messages unless something else will free it.
pub(super) struct Messages {
    bytes: Bytes,
    pub(super) reservation: Reservation,
}

impl Messages {
    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || framing::take(&mut rest))
    }
}

/// Bytes are lost if a read is dropped, so that is only for ending the call.
pub(super) struct Requests {
    pub(super) inbox: Rc<Inbox>,
    pub(super) memory: Arc<Memory>,
    pub(super) codec: Option<Codec>,
    pub(super) message_bytes_max: usize,
}

impl Requests {
    /// All the messages that have arrived, and at least one. `None` once the client has finished.
    pub(super) async fn arrived(&self) -> Result<Option<Messages>, Status> {
        self.read(|bytes| Front::of(bytes, self.message_bytes_max)).await
    }

    /// The next message, undecoded, with a reservation like that of [`Messages`].
    pub(super) async fn next_bytes(&self) -> Result<Option<(Bytes, Reservation)>, Status> {
        let messages = self.read(|bytes| Front::first(bytes, self.message_bytes_max)).await?;
        Ok(messages.map(|one| (one.bytes.slice(PREFIX_BYTES..), one.reservation)))
    }

    /// The next message, for a method whose requests are too small to need their reservation.
    pub(super) async fn next<M: prost::Message + Default>(&self) -> Result<Option<M>, Status> {
        Ok(self.next_bytes().await?.map(|(bytes, _)| M::decode(&bytes[..])).transpose()?)
    }

    /// Like [`Self::next`], for a method that takes exactly one.
    pub(super) async fn only<M: prost::Message + Default>(&self) -> Result<M, Status> {
        match self.next().await? {
            Some(message) if !self.inbox.has(1).await? => Ok(message),
            _ => Err(Status::new(Code::Unimplemented, "the method takes exactly one message")),
        }
    }

    async fn read(
        &self,
        front: impl Fn(&[u8]) -> Result<Front, Status>,
    ) -> Result<Option<Messages>, Status> {
        let (messages, is_compressed) = loop {
            let wanted = match self.inbox.inspect(&front)? {
                Front::Whole { size_bytes, is_compressed } => {
                    let reservation = self.memory.reserve(size_bytes).await;
                    let bytes = self.inbox.take(size_bytes).freeze();
                    break (Messages { bytes, reservation }, is_compressed);
                }
                // Nothing is reserved for a message until its client has filled a window.
                Front::Part { size_bytes, is_compressed } if self.inbox.len() >= NARROW_BYTES => {
                    break (self.assemble(size_bytes).await?, is_compressed);
                }
                Front::Part { size_bytes, .. } => size_bytes.min(NARROW_BYTES),
                Front::Short => PREFIX_BYTES,
            };
            if !self.inbox.has(wanted).await? {
                return if self.inbox.len() == 0 { Ok(None) } else { Err(cut_short()) };
            }
        };
        Ok(Some(if is_compressed { self.expand(messages).await? } else { messages }))
    }

    /// Receives a message that may be larger than the window.
    async fn assemble(&self, size_bytes: usize) -> Result<Messages, Status> {
        let (reservation, _turn) = self.memory.reserve_ahead(size_bytes).await;
        let mut bytes = Vec::with_capacity(size_bytes);
        let mut pace = Pace::new(|| self.memory.is_contended(), size_bytes);
        while bytes.len() < size_bytes {
            let step = async {
                if self.inbox.has(1).await != Ok(true) {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                let part = self.inbox.take(self.inbox.len().min(size_bytes - bytes.len()));
                bytes.extend_from_slice(&part);
                Ok(part.len())
            };
            pace.step(step).await.map_err(|error| match error.kind() {
                io::ErrorKind::TimedOut => Status::too_slow(),
                _ => cut_short(),
            })?;
        }
        Ok(Messages { bytes: bytes.into(), reservation })
    }

    async fn expand(&self, compressed: Messages) -> Result<Messages, Status> {
        let unnamed = "a message is compressed, but grpc-encoding names no compression";
        let codec = self.codec.ok_or_else(|| Status::new(Code::Internal, unnamed))?;
        let turn = self.memory.expanding.reserve(1).await;
        let too_large = || {
            let limit = self.message_bytes_max;
            let message = format!("a message expands to more than {limit} bytes, the limit");
            Status::new(Code::ResourceExhausted, message)
        };
        let refuse = |error| match error {
            InvalidBatch::Compression(codec, flaw) => {
                Status::new(Code::Internal, format!("a message's {codec} data {flaw}"))
            }
            _ => too_large(),
        };
        let input = compressed.bytes.slice(PREFIX_BYTES..);
        let mut decoder = Decoder::new(codec, input).map_err(refuse)?;
        let mut bytes = vec![0; PREFIX_BYTES];
        loop {
            let is_done = decoder.step(&mut bytes).map_err(refuse)?;
            if bytes.len() - PREFIX_BYTES > self.message_bytes_max {
                return Err(too_large());
            }
            runtime::yield_now().await;
            if is_done {
                break;
            }
        }
        drop((decoder, compressed));
        let length = bytes.len() - PREFIX_BYTES;
        framing::put_prefix(&mut bytes[..], length);
        // Waiting for memory could be waiting for those who wait for the turn. So if there is none,
        // the message keeps the turn in its place.
        let reservation = self.memory.try_reserve(bytes.len()).unwrap_or(turn);
        Ok(Messages { bytes: bytes.into(), reservation })
    }
}

fn cut_short() -> Status {
    Status::new(Code::Internal, "the requests end in the middle of a message")
}
