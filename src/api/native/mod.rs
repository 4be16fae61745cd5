//! The native protocol: which request a frame is, and who serves it.

mod groups;
mod status;
mod v1;
mod v2;

use std::cell::RefCell;
use std::io;

use bytes::{Buf, Bytes};

use self::groups::done;
use super::connection::{Framing, Outbox, Protocol};
use crate::broker::{Appending, Broker, RequestMemory};
use crate::runtime::Reservation;
use crate::runtime::host::Socket;
use crate::wire::{
    self, ApiKey, ErrorCode, FRAME_BYTES_MAX, FrameHeader, REQUEST_ELEMENTS_MAX, Request, Status,
    Wire,
};

pub(super) struct Native<'a> {
    socket: &'a Socket,
    broker: &'a Broker,
    memory: &'a RequestMemory,
}

pub(super) struct Pending {
    header: FrameHeader,
    stage: Stage,
}

enum Stage {
    Appending(Appending),
    Unread(Bytes),
    Refused(Status),
}

/// A reply that can say that its request failed as a whole.
trait Refusal: Wire {
    fn refusal(status: Status) -> Self;
}

/// Where one request's reply goes.
struct Replier<'a> {
    header: FrameHeader,
    outbox: &'a RefCell<Outbox>,
}

impl Replier<'_> {
    fn reply<T: Refusal>(&self, outcome: Result<T, Status>) {
        let reply = outcome.unwrap_or_else(T::refusal);
        wire::encode(
            &mut self.outbox.borrow_mut().chunks,
            self.header.key,
            self.header.version,
            &reply,
        );
    }

    async fn serve<R: Request<Reply: Refusal>>(
        &self,
        payload: Result<Bytes, Status>,
        handler: impl AsyncFnOnce(R) -> Result<R::Reply, Status>,
    ) {
        self.reply(match payload.and_then(decode) {
            Ok(request) => handler(request).await,
            Err(status) => Err(status),
        });
    }
}

fn decode<R: Wire>(payload: Bytes) -> Result<R, Status> {
    Ok(wire::decode(payload, REQUEST_ELEMENTS_MAX)?)
}

impl<'a> Native<'a> {
    pub(super) fn new(socket: &'a Socket, broker: &'a Broker, memory: &'a RequestMemory) -> Self {
        Self { socket, broker, memory }
    }

    async fn answer_query(&self, to: Replier<'_>, payload: Result<Bytes, Status>) {
        let broker = self.broker;
        match (to.header.key, to.header.version) {
            (ApiKey::PRODUCE, 0 | 1) => {
                to.reply::<wire::v1::Produced>(Err(payload.err().unwrap_or_default()))
            }
            (ApiKey::PRODUCE, 2) => {
                to.reply::<wire::v2::Offsets>(Err(payload.err().unwrap_or_default()))
            }
            (ApiKey::FETCH, 0 | 1) => {
                to.serve(payload, async |r| self.fetch_v1(r, to.outbox).await).await
            }
            (ApiKey::FETCH, 2) => {
                to.serve(payload, async |r| self.fetch_v2(r, to.outbox).await).await
            }
            (ApiKey::METADATA, 0 | 1) => {
                to.serve(payload, async |r| Ok(self.metadata_v1(r, to.outbox).await)).await
            }
            (ApiKey::METADATA, 2) => {
                to.serve(payload, async |r| Ok(self.metadata_v2(r, to.outbox).await)).await
            }
            (ApiKey::HELLO, 2) => to.serve(payload, async |r| Ok(v2::welcome(r))).await,
            (ApiKey::LIST_OFFSETS, 2) => {
                to.serve(payload, async |r| self.list_offsets(r).await).await
            }
            (ApiKey::OFFSET_COMMIT, 0 | 1) => to.serve(payload, |r| self.commit_v1(r)).await,
            (ApiKey::OFFSET_COMMIT, 2) => to.serve(payload, |r| self.commit_v2(r)).await,
            (ApiKey::OFFSET_FETCH, 0 | 1) => to.serve(payload, |r| self.committed_v1(r)).await,
            (ApiKey::OFFSET_FETCH, 2) => to.serve(payload, |r| self.committed_v2(r)).await,
            (ApiKey::JOIN_GROUP, 0 | 1) => to.serve(payload, |r| self.join_v1(r)).await,
            (ApiKey::JOIN_GROUP, 2) => to.serve(payload, |r| self.join_v2(r)).await,
            (ApiKey::HEARTBEAT, 0 | 1) => {
                let handler = async |r: wire::v1::Heartbeat| {
                    done(broker.heartbeat(&r.group, &r.member).await)
                };
                to.serve(payload, handler).await;
            }
            (ApiKey::HEARTBEAT, 2) => {
                let handler = async |r: wire::v2::Heartbeat| {
                    done(broker.heartbeat(&r.group, &r.member).await)
                };
                to.serve(payload, handler).await;
            }
            (ApiKey::LEAVE_GROUP, 0 | 1) => {
                let handler = async |r: wire::v1::LeaveGroup| {
                    done(broker.leave_group(&r.group, &r.member).await)
                };
                to.serve(payload, handler).await;
            }
            (ApiKey::LEAVE_GROUP, 2) => {
                let handler = async |r: wire::v2::LeaveGroup| {
                    done(broker.leave_group(&r.group, &r.member).await)
                };
                to.serve(payload, handler).await;
            }
            (ApiKey(key), version) => {
                let cause =
                    format!("this broker has no request with key {key} and version {version}");
                to.reply::<Status>(Err(Status::new(ErrorCode::INVALID_MESSAGE, cause)));
            }
        }
    }
}

impl Protocol for Native<'_> {
    type Pending = Pending;

    fn framing(&self, start: &[u8]) -> Framing<Pending> {
        let Some(header) = FrameHeader::peek(start) else {
            return match start.first_chunk().map(|size| i32::from_be_bytes(*size)) {
                None => Framing::Short(4),
                Some(..4) => Framing::Lost(None),
                Some(_) => Framing::Short(FrameHeader::BYTES),
            };
        };
        match header.payload_bytes() {
            None => Framing::Lost(None),
            Some(_) if header.size as usize > FRAME_BYTES_MAX => {
                let cause = format!(
                    "the frame has {} bytes, and the limit is {FRAME_BYTES_MAX}",
                    header.size
                );
                let stage = Stage::Refused(Status::new(ErrorCode::INVALID_MESSAGE_SIZE, cause));
                Framing::Lost(Some(Pending { header, stage }))
            }
            Some(bytes) if header.key == ApiKey::PRODUCE => {
                Framing::Write(FrameHeader::BYTES + bytes)
            }
            Some(bytes) => Framing::Query(FrameHeader::BYTES + bytes),
        }
    }

    async fn accept(&self, mut frame: Bytes, reservation: Option<&Reservation>) -> Pending {
        let header = FrameHeader::peek(&frame).expect("framing saw the header");
        frame.advance(FrameHeader::BYTES);
        let appends = match (header.key, header.version) {
            (ApiKey::PRODUCE, 0 | 1) => self.produce_v1(frame).await,
            (ApiKey::PRODUCE, 2) => self.produce_v2(frame).await,
            _ => return Pending { header, stage: Stage::Unread(frame) },
        };
        let stage = appends.map_or_else(Stage::Refused, |appends| {
            Stage::Appending(self.broker.append(appends, reservation.cloned()))
        });
        Pending { header, stage }
    }

    async fn answer(
        &self,
        Pending { header, stage }: Pending,
        outbox: &RefCell<Outbox>,
    ) -> io::Result<()> {
        let to = Replier { header, outbox };
        let payload = match stage {
            Stage::Appending(appending) => {
                let outcomes = appending.durable().await;
                match header.version {
                    2 => to.reply(Ok(v2::offsets(outcomes))),
                    _ => to.reply(v1::produced(outcomes)),
                }
                return Ok(());
            }
            Stage::Unread(payload) => Ok(payload),
            Stage::Refused(status) => Err(status),
        };
        // Boxed, so that an idle connection does not carry the state of every kind of request.
        Box::pin(self.answer_query(to, payload)).await;
        Ok(())
    }
}
