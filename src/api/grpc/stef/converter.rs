//! The costly part of a stream: from its bytes to compressed batches, in the background.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{Buf, Bytes};

use super::memory::Share;
use super::output::{Output, Sealed};
use super::target::Root;
use crate::api::grpc::status::{Code, Status};
use crate::record::{Codec, ValidBatch};
use crate::runtime::{self, Priority, Reservation};
use crate::stef::Reader;

/// How long requests on the same core are kept waiting.
const TURN: Duration = Duration::from_micros(200);
/// A step outlives a call that is cancelled, so it must end even if it has made nothing.
const STEP_TURNS_MAX: usize = 50;
/// The clock is read after this much estimated work, with a record counted as at least this.
const CLOCK_WORK_NS: usize = 16_000;
const RECORD_WORK_NS: usize = 500;

/// What a step has made.
#[derive(Default)]
pub(super) struct Step {
    pub(super) batches: Vec<Sealed<ValidBatch>>,
    /// The last id of a frame that these batches complete.
    pub(super) frame_end_id: Option<u64>,
}

/// Why a stream can go no further.
pub(super) struct Failure {
    pub(super) status: Status,
    /// The records of a frame that it would be no use to send again.
    pub(super) bad_ids: Option<RangeInclusive<u64>>,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { status, bad_ids: None }
    }
}

pub(super) struct Converter {
    reader: Reader,
    output: Output,
    share: Share,
    input: Bytes,
    /// The size of the message that `input` keeps in memory.
    message_bytes: usize,
    /// Covers that message at first. Writers wait for this memory, so it is soon given back.
    reservation: Option<Reservation>,
    has_begun: bool,
    /// The last id of the last frame that was read to its end.
    frame_end_id: u64,
    is_in_frame: bool,
}

impl Converter {
    pub(super) fn new(root: &Root, output: Output, share: Share) -> Result<Box<Self>, Status> {
        let unreadable = || Status::new(Code::NotFound, format!("cannot read {:?}", root.name));
        let mut converter = Box::new(Self {
            reader: Reader::new(root.schema.clone(), &root.name).ok_or_else(unreadable)?,
            output,
            share,
            input: Bytes::new(),
            message_bytes: 0,
            reservation: None,
            has_begun: false,
            frame_end_id: 0,
            is_in_frame: false,
        });
        converter.account(0)?;
        Ok(converter)
    }

    /// Whether there is no step to take before [`Self::give`].
    pub(super) fn is_hungry(&self) -> bool {
        self.input.is_empty() && !self.is_in_frame
    }

    /// `input` is part of a message of `message_bytes`, all of which it keeps in memory.
    pub(super) fn give(
        &mut self,
        input: Bytes,
        message_bytes: usize,
        reservation: Option<Reservation>,
    ) {
        if !input.is_empty() {
            (self.has_begun, self.message_bytes) = (true, message_bytes);
            (self.input, self.reservation) = (input, reservation);
        }
    }

    /// Fails unless the stream may end here.
    pub(super) fn finish(&self) -> Result<(), Failure> {
        if self.has_begun && !self.reader.is_between_frames() {
            let message = "the STEF stream is truncated: it ends within a header or a frame";
            return Err(Status::new(Code::InvalidArgument, message).into());
        }
        Ok(())
    }

    /// Works until a batch is full, a frame ends or the input is used up.
    pub(super) async fn step(mut self: Box<Self>) -> Result<(Box<Self>, Step), Failure> {
        let work = async move {
            let frame_end_id = self.decode().await?;
            self.reservation = None;
            let batches = self.compress().await?;
            Ok((self, Step { batches, frame_end_id }))
        };
        runtime::start_at(Priority::Background, work).await
    }

    async fn decode(&mut self) -> Result<Option<u64>, Failure> {
        for _ in 0..STEP_TURNS_MAX {
            let (turn_end, mut work_ns) = (runtime::now() + TURN, 0);
            loop {
                if self.advance().map_err(|status| self.blame_frame(status))? {
                    return Ok(Some(self.frame_end_id));
                }
                if self.output.has_sealed() || self.is_hungry() {
                    return Ok(None);
                }
                work_ns += self.reader.take_work().max(RECORD_WORK_NS);
                if work_ns >= CLOCK_WORK_NS {
                    if runtime::now() >= turn_end {
                        break;
                    }
                    work_ns = 0;
                }
            }
            self.account(0)?;
            runtime::yield_now().await;
        }
        Ok(None)
    }

    /// Takes some input or one record. True at the end of a frame with records.
    #[inline]
    fn advance(&mut self) -> Result<bool, Status> {
        if !self.is_in_frame {
            let mut rest = &self.input[..];
            self.reader.feed(&mut rest)?;
            self.input.advance(self.input.len() - rest.len());
            if self.input.is_empty() {
                (self.input, self.message_bytes, self.reservation) = (Bytes::new(), 0, None);
            }
        }
        if self.reader.advance()? {
            self.is_in_frame = true;
            self.output.push(&self.reader)?;
        } else if self.is_in_frame {
            (self.is_in_frame, self.frame_end_id) = (false, self.reader.record_id());
            self.output.end_frame();
            return Ok(true);
        }
        Ok(false)
    }

    fn blame_frame(&self, status: Status) -> Failure {
        let is_known =
            |ids: &RangeInclusive<u64>| !ids.is_empty() && *ids.start() > self.frame_end_id;
        Failure { status, bad_ids: Some(self.reader.frame_ids()).filter(is_known) }
    }

    async fn compress(&mut self) -> Result<Vec<Sealed<ValidBatch>>, Status> {
        self.account(0)?;
        let (mut batches, mut size_bytes) = (Vec::new(), 0);
        while let Some(Sealed { batch, bad_ids }) = self.output.take_sealed() {
            runtime::yield_now().await;
            let batch = batch.finish_with(Some(Codec::Zstd), None).expect("it has a record");
            size_bytes += batch.bytes().len();
            batches.push(Sealed { batch, bad_ids });
        }
        // They count here until they have memory for writes, which is before the next step.
        self.account(size_bytes)?;
        Ok(batches)
    }

    /// Called before each wait, so a core has at most one stream with memory that is not counted.
    fn account(&mut self, batch_bytes: usize) -> Result<(), Status> {
        let input_bytes = if self.reservation.is_some() { 0 } else { self.message_bytes };
        let held_bytes = self.reader.memory_bytes() + self.output.memory_bytes();
        self.share.resize(held_bytes + input_bytes + batch_bytes)
    }
}
