//! The text of the errors in a reply.

use std::fmt::Display;

/// The most text that the errors of one reply have together.
const CAUSES_BYTES_MAX: usize = 64 << 10;

/// Once a reply's errors have had their share of text, the rest get only a code, so that a reply
/// cannot dwarf its request.
#[derive(Default)]
pub(super) struct Causes {
    used_bytes: usize,
}

impl Causes {
    pub(super) fn text(&mut self, error: &impl Display) -> Option<String> {
        let text = (self.used_bytes < CAUSES_BYTES_MAX).then(|| error.to_string())?;
        self.used_bytes += text.len();
        Some(text)
    }
}
