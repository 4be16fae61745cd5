//! gzip and zstd, whose libraries can stop anywhere.

use std::cell::Cell;

use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use zstd::zstd_safe::{self, DCtx, InBuffer, OutBuffer, ResetDirective};

use super::{Flaw, HISTORY_BYTES_MAX, STEP_INPUT_BYTES, ensure};

const GZIP_WINDOW_BITS: u8 = 15;
const ZSTD_WINDOW_BYTES_MAX: u64 = 128 << 20;
/// A context that has expanded more than this is not kept, since its window stays resident.
const REUSED_BYTES_MAX: usize = 2 << 20;

thread_local! {
    /// Making a context takes longer than expanding a small batch.
    /// With the largest window that it has had.
    static SPARE_ZSTD: Cell<Option<(DCtx<'static>, usize)>> = const { Cell::new(None) };
}

/// Gives `expand` some input and some room. It returns how much of each it used, and whether the
/// stream has ended.
fn pump(
    input: &mut Bytes,
    out: &mut Vec<u8>,
    expand: impl FnOnce(&[u8], &mut [u8]) -> Option<(usize, usize, bool)>,
) -> Result<bool, Flaw> {
    // The room has to be cleared, so a small batch gets little.
    let start = out.len();
    out.resize(start + (4 * input.len() + start).clamp(1 << 10, 64 << 10), 0);
    let some_input = &input[..input.len().min(STEP_INPUT_BYTES / 2)];
    let (taken, made, is_done) = expand(some_input, &mut out[start..]).ok_or(Flaw::Malformed)?;
    input.advance(taken);
    out.truncate(start + made);
    ensure(is_done || taken + made > 0).map(|()| is_done)
}

pub(super) struct Gzip(Box<Decompress>);

impl Gzip {
    pub(super) fn new() -> Self {
        Self(Box::new(Decompress::new_gzip(GZIP_WINDOW_BITS)))
    }

    pub(super) fn advance(&mut self, input: &mut Bytes, out: &mut Vec<u8>) -> Result<bool, Flaw> {
        pump(input, out, |input, room| {
            let (taken, made) = (self.0.total_in(), self.0.total_out());
            let status = self.0.decompress(input, room, FlushDecompress::None).ok()?;
            let (taken, made) = (self.0.total_in() - taken, self.0.total_out() - made);
            Some((taken as usize, made as usize, status == Status::StreamEnd))
        })
    }
}

pub(super) struct Zstd {
    /// Taken only when this is dropped.
    context: Option<DCtx<'static>>,
    window_bytes: usize,
    largest_window_bytes: usize,
    expanded_bytes: usize,
}

impl Zstd {
    pub(super) fn open(input: &[u8]) -> Result<Self, Flaw> {
        const SINGLE_SEGMENT: u8 = 0x20;
        let &[0x28, 0xb5, 0x2f, 0xfd, flags, window, ..] = input else {
            return Err(Flaw::Malformed);
        };
        let window_bytes = if flags & SINGLE_SEGMENT == 0 {
            (8 + u64::from(window & 7)) << (7 + (window >> 3))
        } else {
            zstd_safe::get_frame_content_size(input).ok().flatten().ok_or(Flaw::Malformed)?
        };
        if window_bytes > ZSTD_WINDOW_BYTES_MAX {
            return Err(Flaw::Window);
        }
        // A context keeps its buffers, and with larger ones it would follow a match from beyond
        // the window, which a consumer's fresh one refuses. A single segment is all window.
        let window_bytes = window_bytes as usize;
        let is_fit =
            |(_, largest): &(_, usize)| flags & SINGLE_SEGMENT != 0 || *largest <= window_bytes;
        let (context, largest) = SPARE_ZSTD.take().filter(is_fit).unwrap_or_default();
        let largest_window_bytes = largest.max(window_bytes);
        Ok(Self { context: Some(context), window_bytes, largest_window_bytes, expanded_bytes: 0 })
    }

    pub(super) fn advance(&mut self, input: &mut Bytes, out: &mut Vec<u8>) -> Result<bool, Flaw> {
        let is_done = pump(input, out, |input, room| {
            let (mut input, mut room) = (InBuffer::around(input), OutBuffer::around(room));
            let wanted = self.context.as_mut()?.decompress_stream(&mut room, &mut input).ok()?;
            self.expanded_bytes += room.pos();
            Some((input.pos(), room.pos(), wanted == 0))
        })?;
        // High levels declare a large window whatever the size. Only what is written to is resident.
        let resident_bytes = self.window_bytes.min(self.expanded_bytes);
        (resident_bytes <= HISTORY_BYTES_MAX).then_some(is_done).ok_or(Flaw::History)
    }
}

impl Drop for Zstd {
    fn drop(&mut self) {
        if let Some(mut context) = self.context.take()
            && self.expanded_bytes <= REUSED_BYTES_MAX
            && self.window_bytes <= HISTORY_BYTES_MAX
            && context.reset(ResetDirective::SessionOnly).is_ok()
        {
            // This fails only while the thread ends.
            let _ =
                SPARE_ZSTD.try_with(|spare| spare.set(Some((context, self.largest_window_bytes))));
        }
    }
}
