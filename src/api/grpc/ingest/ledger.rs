//! A stream's offsets and its window: what has been taken, what is durable, and what the client
//! has been told.

use super::refusal::{Refusal, Result};
use crate::proto::ingestion::ingestion_response::Response;
use crate::proto::ingestion::{IngestionResponse, WindowUpdate};

/// Enough for one round to fill while the one before it is flushed.
const WINDOW_BYTES: usize = 2 << 20;
/// What a client assumes before it has heard anything.
const FIRST_CREDIT_BYTES: usize = 32 << 10;

/// Successive invocations.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    last_offset: Option<u64>,
    size_bytes: usize,
}

pub(super) struct Ledger {
    last_offset: Option<u64>,
    /// One invocation may overdraw it.
    credit_bytes: i64,
    /// Taken, and not yet being stored.
    filling: Span,
    last_committed: Option<u64>,
    /// What the next window update grants, if one is due.
    refund_bytes: Option<usize>,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self {
            last_offset: None,
            credit_bytes: FIRST_CREDIT_BYTES as i64,
            filling: Span::default(),
            last_committed: None,
            refund_bytes: Some(WINDOW_BYTES - FIRST_CREDIT_BYTES),
        }
    }

    /// Fails unless an invocation at `offset` may come next.
    #[inline]
    pub(super) fn check(&self, offset: u64) -> Result<()> {
        if let Some(last) = self.last_offset.filter(|last| offset <= *last) {
            let message = format_args!("offsets must rise, but {offset} follows {last}");
            return Err(Refusal::go_away(message));
        }
        if self.credit_bytes < 0 {
            let message = format_args!("offset {offset} was sent with the window used up");
            return Err(Refusal::go_away(message));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn take(&mut self, offset: u64, size_bytes: usize) {
        self.last_offset = Some(offset);
        self.credit_bytes -= size_bytes as i64;
        self.filling.last_offset = Some(offset);
        self.filling.size_bytes += size_bytes;
    }

    /// What has been taken since the last call, if anything.
    pub(super) fn seal(&mut self) -> Option<Span> {
        Some(std::mem::take(&mut self.filling)).filter(|span| span.last_offset.is_some())
    }

    /// Spans must be committed in the order that they were sealed.
    pub(super) fn commit(&mut self, span: Span) {
        self.last_committed = span.last_offset;
        *self.refund_bytes.get_or_insert(0) += span.size_bytes;
    }

    /// The acknowledgement that is due, if any.
    pub(super) fn update(&mut self) -> Option<IngestionResponse> {
        self.refund_bytes.is_some().then(|| self.last_word(Ok(())))
    }

    pub(super) fn last_word(&mut self, outcome: Result<()>) -> IngestionResponse {
        let refund_bytes = self.refund_bytes.take().unwrap_or(0);
        self.credit_bytes += refund_bytes as i64;
        let response = match outcome {
            Ok(()) => Response::WindowUpdate(WindowUpdate { increment_bytes: refund_bytes as u32 }),
            Err(refusal) => Response::Error(*refusal.0),
        };
        IngestionResponse { last_committed: self.last_committed, response: Some(response) }
    }
}
