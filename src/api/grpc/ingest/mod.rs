//! `dev.restate.ingress.ingestion.v1.IngestionSvc`: a producer's invocations become records.

mod ledger;
mod record;
mod refusal;
mod stream;
mod wire;

use std::pin::pin;
use std::time::Duration;

use http::HeaderValue;
use xxhash_rust::xxh3::xxh3_64;

use self::ledger::Ledger;
use self::refusal::{Refusal, Result};
use self::stream::Stream;
use self::wire::Request;
use super::requests::Messages;
use super::{Call, Status};
use crate::broker::{BrokerError, IngestProducer};
use crate::proto::ingestion::{DeduplicationMode, IngestionStart};
use crate::record::BATCH_BYTES_MAX;
use crate::runtime;

/// Somewhat more than any record, so that one just past that limit is refused with its offset.
pub(super) const MESSAGE_BYTES_MAX: usize = BATCH_BYTES_MAX + (1 << 20);
const START_PATIENCE: Duration = Duration::from_secs(2);
const PRODUCER_ID_BYTES_MAX: usize = 256;
const INTEGRATION_BYTES_MAX: usize = 64;
/// Keeps the keyless records of a producer without an id in one partition when it reconnects.
const AFFINITY: &str = "streamflow-affinity";

/// Why a stream ends before its client has finished.
enum Failure {
    /// Told in an Error message, after which the call ends well.
    Refused(Refusal),
    /// The call itself is broken.
    Call(Status),
}

impl<T: Into<Refusal>> From<T> for Failure {
    fn from(refusal: T) -> Self {
        Self::Refused(refusal.into())
    }
}

pub(super) async fn serve(call: &Call) -> Result<(), Status> {
    let affinity = call.metadata.take().get(AFFINITY).map(HeaderValue::as_bytes).map(xxh3_64);
    let opened = tokio::select! {
        biased;
        () = call.context.draining() => Err(BrokerError::ShuttingDown.into()),
        opened = open(call, affinity.map(u64::to_be_bytes)) => opened,
    };
    let (mut ledger, outcome) = match opened {
        Ok((stream, first)) => stream.run(first).await?,
        Err(failure) => (Ledger::new(), Err(failure)),
    };
    let outcome = match outcome {
        Ok(()) => Ok(()),
        Err(Failure::Refused(refusal)) => Err(refusal),
        Err(Failure::Call(status)) => return Err(status),
    };
    call.responses.send(&ledger.last_word(outcome)).await
}

/// Returns the stream, and the messages that begin with its start.
async fn open(call: &Call, affinity: Option<[u8; 8]>) -> Result<(Stream<'_>, Messages), Failure> {
    let (mut arrived, memory) = (pin!(call.requests.arrived()), &call.context.memory);
    let first = loop {
        match runtime::timeout_at(runtime::now() + START_PATIENCE, &mut arrived).await {
            Some(first) => break first.map_err(Failure::Call)?,
            // It may be the broker that is late.
            None if memory.is_contended() || memory.expanding.is_contended() => {}
            None => return Err(Refusal::go_away("no start came within 2 s").into()),
        }
    };
    let missing = || Refusal::go_away("a stream must begin with a start");
    let first = first.ok_or_else(missing)?;
    let Some(Request::Start(start)) = first.iter().next().map(Request::parse).transpose()? else {
        return Err(missing().into());
    };
    let start = wire::start(start)?;
    let deduplicates = deduplicates(&start)?;
    // Before the session, so that a start that is refused fences nobody.
    let defaults = start.defaults.unwrap_or_default();
    stream::check_defaults(call.broker(), &defaults).await?;
    let affinity = affinity.as_ref().map(|bytes| &bytes[..]);
    let producer = IngestProducer { id: &start.producer_id, deduplicates, affinity };
    let session = call.broker().open_ingest(producer).await?;
    Ok((Stream::new(call, session, defaults), first))
}

/// Checks a start, and says whether it asks for replays to be dropped.
fn deduplicates(start: &IngestionStart) -> Result<bool> {
    for (name, text, bytes_max) in [
        ("producer id", &start.producer_id, PRODUCER_ID_BYTES_MAX),
        ("integration", &start.integration, INTEGRATION_BYTES_MAX),
    ] {
        if text.len() > bytes_max {
            return Err(Refusal::go_away(format!("the {name} has more than {bytes_max} bytes")));
        }
    }
    match DeduplicationMode::try_from(start.deduplication_mode) {
        Ok(DeduplicationMode::Disabled) => Ok(false),
        Ok(DeduplicationMode::OffsetBased) if start.producer_id.is_empty() => {
            Err(Refusal::go_away("deduplication by offset needs a producer id"))
        }
        Ok(DeduplicationMode::OffsetBased) => Ok(true),
        Err(_) => {
            let mode = start.deduplication_mode;
            Err(Refusal::bad_request(format!("there is no deduplication mode {mode}")))
        }
    }
}
