//! `STEFDestination`: the records of a STEF stream are decoded and stored in a topic.

mod converter;
mod memory;
mod output;
mod revision;
mod stream;
mod target;

use std::pin::pin;
use std::time::Duration;

use self::converter::Converter;
use self::memory::Share;
pub(super) use self::memory::StreamMemory;
use self::revision::Revision;
use self::stream::Stream;
pub use self::target::StefTopics;
use self::target::{Destination, Wishes};
use super::status::Code;
use super::{Call, Status};
use crate::broker::BrokerError;
use crate::runtime;
use crate::stef::StefError;

/// Writers end a frame once it has passed 4 MiB, and send it as one message.
pub(super) const MESSAGE_BYTES_MAX: usize = 11 << 20;
/// A client that says nothing for this long is waiting for the broker to speak.
const SILENCE: Duration = Duration::from_millis(500);

pub(super) async fn serve(call: &Call) -> Result<(), Status> {
    let wishes = Wishes::of(&call.metadata.take());
    let opened = tokio::select! {
        biased;
        () = call.context.draining() => return Err(Status::shutting_down()),
        opened = open(call, &wishes) => opened?,
    };
    match opened {
        Some((stream, converter)) => stream.run(converter).await,
        None => Ok(()),
    }
}

/// The handshake. `None` if the client finishes without a message.
async fn open<'a>(
    call: &'a Call,
    wishes: &Wishes,
) -> Result<Option<(Stream<'a>, Box<Converter>)>, Status> {
    let (broker, grpc) = (call.broker(), &call.context.grpc);
    let mut share = Share::admit(grpc.stef_memory.clone())?;
    let mut first = pin!(call.requests.next_bytes());
    let mut greeted = None;
    let first = match runtime::timeout_at(runtime::now() + SILENCE, &mut first).await {
        Some(first) => first?,
        None => {
            let root = wishes.root(&broker.catalog(), None)?;
            call.responses.send(&Revision::Silent.capabilities(&root)).await?;
            greeted = Some(root);
            first.await?
        }
    };
    let Some((first, reservation)) = first else { return Ok(None) };
    let first_bytes = first.len();
    share.resize(first_bytes)?;
    drop(reservation);

    let (revision, announced, input) = Revision::detect(first)?;
    // Today's clients panic at a second greeting. One that was merely late makes do with the first.
    let needs_greeting = greeted.is_none();
    let root = match greeted {
        Some(root) if announced.is_none() => root,
        _ => wishes.root(&broker.catalog(), announced.as_deref())?,
    };
    let records = Destination::new(wishes.topic(&root, &grpc.stef_topics));
    let dead_letters = Destination::new(&grpc.stef_topics.dead_letters);
    records.topic(broker).await?;
    if needs_greeting {
        call.responses.send(&revision.capabilities(&root)).await?;
    }
    let limits = [&records, &dead_letters].map(|to| to.batch_bytes_max(broker));
    let output = output::Output::new(&root, records.name(), limits);
    let mut converter = Converter::new(&root, output, share)?;
    converter.give(input, first_bytes, None);
    Ok(Some((Stream { call, revision, records, dead_letters }, converter)))
}

impl From<StefError> for Status {
    fn from(error: StefError) -> Self {
        let code = match error {
            StefError::OlderFormat(..) | StefError::Incompatible(..) => Code::FailedPrecondition,
            StefError::Limit(..) => Code::ResourceExhausted,
            StefError::Corrupt(..) => Code::InvalidArgument,
        };
        Self::new(code, error)
    }
}

/// How a stream ends when its records cannot be stored in `topic`.
fn not_stored(topic: &str, error: BrokerError) -> Status {
    use BrokerError::*;
    let code = match error {
        InvalidTopicName(_) | InternalTopic(_) => return Status::new(Code::InvalidArgument, error),
        UnknownTopic(_) => return Status::new(Code::NotFound, error),
        KeyRequired | BatchTooLarge { .. } | InvalidTimestamp { .. } => Code::FailedPrecondition,
        _ => Code::Unavailable,
    };
    Status::new(code, format_args!("cannot store records in {topic:?}: {error}"))
}
