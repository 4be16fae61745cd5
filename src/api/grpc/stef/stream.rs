//! A stream after its handshake: converting and storing, side by side with acknowledging.

use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::sync::mpsc;

use super::converter::{Converter, Failure, Step};
use super::not_stored;
use super::output::Sealed;
use super::revision::Revision;
use super::target::Destination;
use crate::api::grpc::{Call, Status};
use crate::broker::{Appending, Appends};
use crate::runtime;

/// With this many steps unanswered, be it for the disk or the client, a stream is not read from.
const UNANSWERED_MAX: usize = 32;
/// The collector's exporter misses an acknowledgement that comes before it has begun to wait. So
/// the latest is repeated: soon, and then now and again.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
const LATER_REPEATS: Duration = Duration::from_secs(1);

/// What the client is told once some batches are durable.
#[derive(Default)]
struct Progress<'a> {
    /// Each with its topic's name.
    writes: Vec<(&'a str, Appending)>,
    frame_end_id: Option<u64>,
    bad_ids: Vec<RangeInclusive<u64>>,
}

pub(super) struct Stream<'a> {
    pub(super) call: &'a Call,
    pub(super) revision: Revision,
    pub(super) records: Destination,
    pub(super) dead_letters: Destination,
}

impl Stream<'_> {
    /// Runs until all that was handed to the disk is acknowledged, or cannot be.
    pub(super) async fn run(&self, converter: Box<Converter>) -> Result<(), Status> {
        let (sender, receiver) = mpsc::channel(UNANSWERED_MAX);
        let read = async move {
            let outcome = tokio::select! {
                biased;
                () = self.call.context.draining() => Err(Status::shutting_down().into()),
                outcome = self.read(converter, &sender) => outcome,
            };
            let Err(Failure { status, bad_ids }) = outcome else { return Ok(Ok(())) };
            let bad_ids = bad_ids.into_iter().collect();
            let _ = sender.send(Progress { bad_ids, ..Progress::default() }).await;
            Ok(Err(status))
        };
        futures_util::future::try_join(read, self.acknowledge(receiver)).await?.0
    }

    async fn read<'a>(
        &'a self,
        mut converter: Box<Converter>,
        sender: &mpsc::Sender<Progress<'a>>,
    ) -> Result<(), Failure> {
        loop {
            // Taken first, so that no message's memory is held while waiting for the client.
            let place = sender.reserve().await.map_err(|_| Status::cancelled())?;
            if converter.is_hungry() {
                let Some((message, reservation)) = self.call.requests.next_bytes().await? else {
                    return converter.finish();
                };
                let message_bytes = message.len();
                converter.give(
                    self.revision.stef_bytes(message)?,
                    message_bytes,
                    Some(reservation),
                );
            }
            let step;
            (converter, step) = converter.step().await?;
            if !step.batches.is_empty() || step.frame_end_id.is_some() {
                place.send(self.store(step).await?);
            }
        }
    }

    async fn store(&self, step: Step) -> Result<Progress<'_>, Status> {
        let broker = self.call.broker();
        let mut progress = Progress { frame_end_id: step.frame_end_id, ..Progress::default() };
        for Sealed { batch, bad_ids } in step.batches {
            let destination = if bad_ids.is_empty() { &self.records } else { &self.dead_letters };
            let (topic, partition) = destination.topic(broker).await?;
            let reservation = self.call.context.memory.reserve(batch.bytes().len()).await;
            let mut appends = Appends::with_capacity(1);
            appends.push(&topic, partition, batch);
            progress.writes.push((destination.name(), broker.append(appends, Some(reservation))));
            progress.bad_ids.extend(bad_ids);
        }
        Ok(progress)
    }

    async fn acknowledge(&self, mut receiver: mpsc::Receiver<Progress<'_>>) -> Result<(), Status> {
        let (mut acknowledged_id, mut pause) = (0, LATER_REPEATS);
        loop {
            let mut bad_ids = Vec::new();
            match runtime::timeout_at(runtime::now() + pause, receiver.recv()).await {
                Some(Some(progress)) => {
                    for (topic, appending) in progress.writes {
                        for outcome in appending.durable().await {
                            outcome.map_err(|error| not_stored(topic, error))?;
                        }
                    }
                    if progress.frame_end_id.is_none() && progress.bad_ids.is_empty() {
                        continue;
                    }
                    acknowledged_id = progress.frame_end_id.unwrap_or(acknowledged_id);
                    (bad_ids, pause) = (progress.bad_ids, FIRST_REPEAT);
                }
                Some(None) => return Ok(()),
                None if acknowledged_id == 0 => continue,
                None => pause = LATER_REPEATS,
            }
            self.revision.respond(&self.call.responses, acknowledged_id, bad_ids).await?;
        }
    }
}
