//! A stream after its start: filling a round, storing the one before, and acknowledging.
//!
//! The three run side by side in one task. Storing never waits for the client, so one that stops
//! reading or sending holds no memory.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use prost::Message;
use tokio::sync::Notify;

use super::Failure;
use super::ledger::Ledger;
use super::record;
use super::refusal::{Refusal, Result};
use super::wire::{self, Fields, Request};
use crate::api::grpc::requests::Messages;
use crate::api::grpc::{Call, Status};
use crate::broker::{Broker, BrokerError, IngestSession, Invocation, Round, Topic};
use crate::proto::ingestion::IngestionDefaults;
use crate::runtime::{Quota, Reservation};

/// Defaults and bookkeeping can make records much larger than the messages that memory was
/// reserved for. A round may have this much excess for nothing, and reserves for the rest in steps.
const EXCESS_FREE_BYTES: usize = 4 << 10;
const EXCESS_STEP_BYTES: usize = 64 << 10;
/// How much is done before the core's other tasks run, with a message counted as at least this.
const TURN_BYTES: usize = 256 << 10;
const MESSAGE_BYTES_MIN: usize = 128;

/// The round that is being filled.
#[derive(Default)]
struct Filling {
    round: Round,
    reservations: Vec<Reservation>,
    /// Whether they include that of the messages being taken.
    covers_messages: bool,
    message_bytes: usize,
    excess_reserved_bytes: usize,
}

/// What invocations are read against.
struct Reader {
    defaults: IngestionDefaults,
    defaults_bytes: usize,
    /// That of the last invocation. Forgotten after each read, since topics change.
    topic: Option<Arc<Topic>>,
    quota: Quota,
}

pub(super) struct Stream<'a> {
    call: &'a Call,
    session: IngestSession,
    first_defaults: Cell<IngestionDefaults>,
    ledger: RefCell<Ledger>,
    filling: RefCell<Filling>,
    is_reading: Cell<bool>,
    is_storing: Cell<bool>,
    filled: Notify,
    emptied: Notify,
    committed: Notify,
}

/// A default service must have a topic straight away.
pub(super) async fn check_defaults(broker: &Broker, defaults: &IngestionDefaults) -> Result<()> {
    record::check_defaults(defaults)?;
    if let Some(service) = &defaults.service {
        topic_for(broker, service).await?;
    }
    Ok(())
}

async fn topic_for(broker: &Broker, service: &str) -> Result<Arc<Topic>> {
    if let Ok(topic) = broker.catalog().topic(service) {
        return Ok(topic.clone());
    }
    // Boxed, because it is rare and would make every stream's task large.
    Box::pin(broker.topic_for_writing(service)).await.map_err(Refusal::no_topic)
}

impl<'a> Stream<'a> {
    pub(super) fn new(call: &'a Call, session: IngestSession, defaults: IngestionDefaults) -> Self {
        Self {
            call,
            session,
            first_defaults: defaults.into(),
            ledger: Ledger::new().into(),
            filling: RefCell::default(),
            is_reading: true.into(),
            is_storing: true.into(),
            filled: Notify::new(),
            emptied: Notify::new(),
            committed: Notify::new(),
        }
    }

    /// Runs until all that was taken is stored and acknowledged, or cannot be.
    pub(super) async fn run(
        self,
        first: Messages,
    ) -> Result<(Ledger, Result<(), Failure>), Status> {
        // The first grant counts before any invocation, for a client that has not waited for it.
        let grant = self.ledger.borrow_mut().update();
        let work = async {
            let outcome = self.read_and_store(first).await;
            self.filling.take();
            self.is_storing.set(false);
            self.committed.notify_one();
            Ok(outcome)
        };
        let acknowledge = async {
            let mut update = grant;
            loop {
                match update {
                    Some(update) => self.call.responses.send(&update).await?,
                    None if self.is_storing.get() => self.committed.notified().await,
                    None => return Ok::<_, Status>(()),
                }
                update = self.ledger.borrow_mut().update();
            }
        };
        let (outcome, ()) = futures_util::future::try_join(work, acknowledge).await?;
        Ok((self.ledger.into_inner(), outcome))
    }

    async fn read_and_store(&self, first: Messages) -> Result<(), Failure> {
        let read = async {
            let outcome = tokio::select! {
                biased;
                () = self.call.context.draining() => Err(BrokerError::ShuttingDown.into()),
                () = self.session.fenced() => Err(BrokerError::Fenced.into()),
                outcome = self.read(first) => outcome,
            };
            self.is_reading.set(false);
            self.filled.notify_one();
            Ok(outcome)
        };
        futures_util::future::try_join(read, self.store()).await?.0
    }

    async fn store(&self) -> Result<(), BrokerError> {
        loop {
            let sealed = self.ledger.borrow_mut().seal();
            match sealed {
                Some(span) => {
                    let Filling { round, reservations, .. } = self.filling.take();
                    self.emptied.notify_one();
                    self.session.store(round, reservations).await?;
                    self.ledger.borrow_mut().commit(span);
                    self.committed.notify_one();
                }
                None if self.is_reading.get() => self.filled.notified().await,
                None => return Ok(()),
            }
        }
    }

    async fn read(&self, first: Messages) -> Result<(), Failure> {
        let defaults = self.first_defaults.take();
        let (defaults_bytes, quota) = (defaults.encoded_len(), Quota::new(TURN_BYTES));
        let mut reader = Reader { defaults, defaults_bytes, topic: None, quota };
        self.take_all(&mut reader, first, 1).await?;
        while let Some(messages) = self.call.requests.arrived().await.map_err(Failure::Call)? {
            self.take_all(&mut reader, messages, 0).await?;
        }
        Ok(())
    }

    async fn take_all(&self, reader: &mut Reader, messages: Messages, skip: usize) -> Result<()> {
        reader.topic = None;
        self.filling.borrow_mut().covers_messages = false;
        for message in messages.iter().skip(skip) {
            match Request::parse(message)? {
                Request::Invocation(bytes) => {
                    self.take(reader, bytes, &messages.reservation).await?;
                }
                Request::Defaults(bytes) => {
                    reader.defaults = wire::defaults(bytes)?;
                    reader.defaults_bytes = bytes.len();
                    check_defaults(self.call.broker(), &reader.defaults).await?;
                }
                Request::Start(_) => return Err(Refusal::go_away("a stream has only one start")),
            }
            reader.quota.spend(MESSAGE_BYTES_MIN.max(message.len() + reader.defaults_bytes)).await;
        }
        Ok(())
    }

    async fn take(&self, reader: &mut Reader, bytes: &[u8], memory: &Reservation) -> Result<()> {
        let mut fields = Fields::parse(bytes)?;
        let offset = fields.offset;
        self.ledger.borrow().check(offset)?;
        record::complete(&mut fields, &reader.defaults)?;
        // Each header has been compared with the others.
        reader.quota.spend(fields.headers.len().pow(2)).await;
        let service = fields.service.unwrap_or(&self.call.context.grpc.ingest_topic);
        let topic = match &mut reader.topic {
            Some(topic) if *topic.name == *service => &*topic,
            other => {
                let topic = topic_for(self.call.broker(), service).await;
                other.insert(topic.map_err(|refusal| refusal.at(offset))?)
            }
        };
        while !self.has_room() {
            self.emptied.notified().await;
        }

        let filling = &mut *self.filling.borrow_mut();
        let pushed = record::with_headers(&fields, |headers| {
            let invocation = Invocation {
                offset,
                topic,
                key: fields.key.map(str::as_bytes),
                value: fields.payload,
                headers,
                idempotency: record::idempotency(&fields, service),
                due_ms: fields.invoke_time_ms.map(|ms| ms as i64),
            };
            self.session.push(&mut filling.round, invocation)
        });
        pushed.map_err(|error| Refusal::from(error).at(offset))?;
        self.ledger.borrow_mut().take(offset, bytes.len());
        filling.message_bytes += bytes.len();
        if !std::mem::replace(&mut filling.covers_messages, true) {
            filling.reservations.push(memory.clone());
            self.filled.notify_one();
        }
        Ok(())
    }

    /// Whether the round can take another invocation. An empty one always can.
    #[inline]
    fn has_room(&self) -> bool {
        let filling = &mut *self.filling.borrow_mut();
        let excess_bytes = filling.round.size_bytes().saturating_sub(filling.message_bytes);
        if excess_bytes > EXCESS_FREE_BYTES + filling.excess_reserved_bytes {
            let memory = &self.call.context.memory;
            let Some(reservation) = memory.try_reserve(EXCESS_STEP_BYTES) else { return false };
            filling.reservations.push(reservation);
            filling.excess_reserved_bytes += EXCESS_STEP_BYTES;
        }
        !filling.round.is_full()
    }
}
