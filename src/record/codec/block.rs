//! Snappy and LZ4 blocks that are too large for one step.
//!
//! The libraries expand a block in one call, and some clients make a whole batch one block.

use bytes::{Buf, Bytes};

use super::{Flaw, STEP_OUTPUT_BYTES, ensure};

/// A block that expands to more than this is not left to its library.
pub(super) const WHOLE_BYTES_MAX: usize = 2 * STEP_OUTPUT_BYTES;

/// Some bytes as they are, then `length` bytes repeated from `distance` back.
#[derive(Default)]
pub(super) struct Element<'a> {
    pub(super) literal: &'a [u8],
    pub(super) distance: usize,
    pub(super) length: usize,
}

/// Takes one element off the front of a block. `None` if it is malformed.
pub(super) type Parse = for<'a> fn(&mut &'a [u8]) -> Option<Element<'a>>;

pub(super) struct LargeBlock {
    parse: Parse,
    input: Bytes,
    history: Vec<u8>,
    size_bytes_max: usize,
    /// How much of the history has been handed out.
    given_bytes: usize,
    /// What is left of the current element.
    literal: Bytes,
    distance: usize,
    length: usize,
}

impl LargeBlock {
    pub(super) fn new(parse: Parse, input: Bytes, size_bytes_max: usize) -> Self {
        let (history, literal) = (Vec::with_capacity(size_bytes_max), Bytes::new());
        Self {
            parse,
            input,
            history,
            size_bytes_max,
            given_bytes: 0,
            literal,
            distance: 0,
            length: 0,
        }
    }

    /// Appends up to a step's worth to `out`. Returns the block's size once it has ended.
    pub(super) fn advance(&mut self, out: &mut Vec<u8>) -> Result<Option<usize>, Flaw> {
        let end = self.history.len() + STEP_OUTPUT_BYTES;
        let resumed = std::mem::take(&mut self.literal);
        let (mut literal, mut input) = (&resumed[..], &self.input[..]);
        let history = &mut self.history;
        while history.len() < end {
            let room = end - history.len();
            if !literal.is_empty() {
                let (now, later) = literal.split_at(literal.len().min(room));
                history.extend_from_slice(now);
                literal = later;
            } else if self.length > 0 {
                ensure((1..=history.len()).contains(&self.distance))?;
                let length = self.length.min(room);
                repeat(history, self.distance, length);
                self.length -= length;
            } else if input.is_empty() {
                break;
            } else {
                let element = (self.parse)(&mut input).ok_or(Flaw::Malformed)?;
                Element { literal, distance: self.distance, length: self.length } = element;
                ensure(history.len() + literal.len() + self.length <= self.size_bytes_max)?;
            }
        }
        let is_fresh = input.len() < self.input.len();
        self.literal = if is_fresh { &self.input } else { &resumed }.slice_ref(literal);
        self.input.advance(self.input.len() - input.len());
        out.extend_from_slice(&history[self.given_bytes..]);
        self.given_bytes = history.len();
        let is_done = self.input.is_empty() && self.literal.is_empty() && self.length == 0;
        Ok(is_done.then_some(history.len()))
    }
}

/// The copy may overlap what it makes, so each round can take twice as much as the last.
fn repeat(history: &mut Vec<u8>, distance: usize, length: usize) {
    let (start, end) = (history.len() - distance, history.len() + length);
    while history.len() < end {
        let count = (history.len() - start).min(end - history.len());
        history.extend_from_within(start..start + count);
    }
}
