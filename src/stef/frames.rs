//! Cutting a stream into frames and expanding them, however its bytes are split.

use zstd::zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer, ResetDirective};

use super::StefError::{self, Corrupt, Limit, OlderFormat};
use super::column::{PADDING_BYTES, take_uvarint};

/// Four times what writers aim for.
const FRAME_BYTES_MAX: u64 = 16 << 20;
/// Twice the window of the Go library.
const WINDOW_LOG_MAX: u32 = 24;
const STEP_BYTES: usize = 128 << 10;
/// More than a stream's header or a frame's can take.
const HEAD_BYTES_MAX: usize = 64;
/// A buffer above this is given back when a much smaller frame comes.
const KEPT_BYTES_MAX: usize = 256 << 10;

pub(super) const RESTART_DICTIONARIES: u8 = 1;
const RESTART_COMPRESSION: u8 = 2;
pub(super) const RESTART_CODECS: u8 = 4;

const BAD_ZSTD: StefError = Corrupt("a frame is not valid zstd with a window of at most 16 MiB");

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Signature,
    Head,
    /// With the number of the frame's bytes that have yet to come.
    Content(usize),
}

#[derive(Default)]
pub(super) struct Frames {
    stage: Stage,
    head: Vec<u8>,
    zstd: Option<DCtx<'static>>,
    pub(super) flags: u8,
    /// The frame so far, or all of it with its padding.
    pub(super) content: Vec<u8>,
    pub(super) size_bytes: usize,
}

impl Frames {
    pub(super) fn is_between_frames(&self) -> bool {
        self.head.is_empty() && !matches!(self.stage, Stage::Content(_))
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.content.capacity() + self.zstd.as_ref().map_or(0, DCtx::sizeof)
    }

    /// Takes a step's worth of `input`, and says whether that has completed a frame.
    pub(super) fn feed(&mut self, input: &mut &[u8]) -> Result<bool, StefError> {
        loop {
            if let Stage::Content(missing_bytes) = self.stage {
                return self.feed_content(input, missing_bytes);
            }
            let Some(&byte) = input.split_off_first() else { return Ok(false) };
            self.head.push(byte);
            let next = match self.stage {
                Stage::Signature => self.read_signature()?,
                _ => self.read_head()?,
            };
            match next {
                Some(stage) => (self.stage, _) = (stage, self.head.clear()),
                None if self.head.len() > HEAD_BYTES_MAX => {
                    return Err(Corrupt("a header has no end"));
                }
                None => {}
            }
        }
    }

    fn read_signature(&mut self) -> Result<Option<Stage>, StefError> {
        let Some((signature, [length, fields @ ..])) = self.head.split_first_chunk() else {
            return Ok(None);
        };
        match (signature, length) {
            (b"STEF", 2..=32) => {}
            (b"STEF", ..2) => return Err(OlderFormat("its fixed header is too short")),
            _ => return Err(Corrupt("it does not start with STEF's header")),
        }
        if fields.len() < usize::from(*length) {
            return Ok(None);
        }
        match (fields[0] & 0xf, fields[1] & 3) {
            (0, 0) => {}
            (0, 1) => self
                .zstd
                .insert(DCtx::create())
                .set_parameter(DParameter::WindowLogMax(WINDOW_LOG_MAX))
                .map(drop)
                .or(Err(BAD_ZSTD))?,
            (0, _) => return Err(Corrupt("its compression is neither none nor zstd")),
            _ => return Err(Corrupt("its format version is not 0")),
        }
        Ok(Some(Stage::Head))
    }

    fn read_head(&mut self) -> Result<Option<Stage>, StefError> {
        let (flags, mut rest) = (self.head[0], &self.head[1..]);
        if flags & !(RESTART_DICTIONARIES | RESTART_COMPRESSION | RESTART_CODECS) != 0 {
            return Err(Corrupt("a frame has unknown flags"));
        }
        let Some(size_bytes) = take_uvarint(&mut rest) else { return Ok(None) };
        let sent_bytes =
            if self.zstd.is_some() { take_uvarint(&mut rest) } else { Some(size_bytes) };
        let Some(sent_bytes) = sent_bytes else { return Ok(None) };
        if size_bytes.max(sent_bytes) > FRAME_BYTES_MAX {
            return Err(Limit("a frame may have at most 16 MiB"));
        }
        if let Some(zstd) = self.zstd.as_mut().filter(|_| flags & RESTART_COMPRESSION != 0) {
            zstd.reset(ResetDirective::SessionOnly).or(Err(BAD_ZSTD))?;
        }
        (self.flags, self.size_bytes) = (flags, size_bytes as usize);
        self.content.clear();
        self.content.shrink_to(KEPT_BYTES_MAX.max(2 * self.size_bytes));
        Ok(Some(Stage::Content(sent_bytes as usize)))
    }

    fn feed_content(&mut self, input: &mut &[u8], missing_bytes: usize) -> Result<bool, StefError> {
        let offered = &input[..input.len().min(missing_bytes).min(STEP_BYTES)];
        // zstd fails once it has been called a few times with nothing to do.
        let taken_bytes = match self.zstd.is_some() && !offered.is_empty() {
            true => self.expand(offered)?,
            false => (self.content.extend_from_slice(offered), offered.len()).1,
        };
        *input = &input[taken_bytes..];
        if taken_bytes < missing_bytes {
            self.stage = Stage::Content(missing_bytes - taken_bytes);
            return Ok(false);
        }
        if self.content.len() < self.size_bytes {
            return Err(Corrupt("a frame expands to less than it says"));
        }
        self.content.extend([0; PADDING_BYTES]);
        self.stage = Stage::Head;
        Ok(true)
    }

    /// Returns how much of `input` it has taken. Nothing that this expands to is left in zstd.
    fn expand(&mut self, input: &[u8]) -> Result<usize, StefError> {
        let Some(zstd) = &mut self.zstd else { return Ok(0) };
        let (start, mut input) = (self.content.len(), InBuffer::around(input));
        let mut is_draining = false;
        loop {
            // One byte more than the frame has, to see whether it expands too far.
            let filled = self.content.len();
            self.content.resize((filled + STEP_BYTES).min(self.size_bytes + 1), 0);
            let (mut room, mut nothing) =
                (OutBuffer::around(&mut self.content[filled..]), InBuffer::around(&[]));
            zstd.decompress_stream(&mut room, if is_draining { &mut nothing } else { &mut input })
                .or(Err(BAD_ZSTD))?;
            let (made_bytes, is_full) = (room.pos(), room.pos() == room.capacity());
            self.content.truncate(filled + made_bytes);
            if self.content.len() > self.size_bytes {
                return Err(Corrupt("a frame expands to more than it says"));
            }
            is_draining = self.content.len() - start >= STEP_BYTES;
            // zstd also stops at the end of each of its own frames. So does the step, or thousands
            // of empty ones would each have room cleared for them with no pause.
            if !is_full {
                return Ok(input.pos());
            }
        }
    }
}
