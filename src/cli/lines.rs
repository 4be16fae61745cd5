//! Reading lines of bytes, many at a time, and each as soon as it is complete.

use std::io::{self, BufRead, BufReader, Read};

use crate::record::BATCH_BYTES_MAX;

const READ_BYTES: usize = 256 << 10;
/// No topic takes a longer line.
const LINE_BYTES_MAX: usize = BATCH_BYTES_MAX;

/// Why the next line cannot be had.
#[derive(Debug, thiserror::Error)]
pub(super) enum ReadError {
    #[error("cannot read it: {0}")]
    Io(io::Error),
    #[error("it is longer than {LINE_BYTES_MAX} bytes, the most that any topic takes")]
    TooLong,
    #[error("the input is UTF-16; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`")]
    Utf16,
    #[error("the input has CR but no LF; if CR ends its lines, pipe it through `tr '\\r' '\\n'`")]
    OnlyCr,
}

/// Whole lines with their endings. Only the input's last line can lack one.
#[derive(Debug)]
pub(super) struct Block(Vec<u8>);

impl Block {
    pub(super) fn bytes(&self) -> usize {
        self.0.len()
    }

    /// The lines, without their LF or CRLF.
    pub(super) fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let Some(end) = memchr::memchr(b'\n', rest) else {
                return Some(std::mem::take(&mut rest)).filter(|last| !last.is_empty());
            };
            let line = &rest[..end];
            rest = &rest[end + 1..];
            Some(line.strip_suffix(b"\r").unwrap_or(line))
        })
    }
}

/// Cuts an input into blocks. Stop at the first error.
pub(super) struct Blocks<R> {
    input: BufReader<R>,
    at_start: bool,
}

impl<R: Read> Blocks<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input: BufReader::with_capacity(READ_BYTES, input), at_start: true }
    }

    /// Waits for one line, and adds the others that arrived with it.
    fn read(&mut self) -> Result<Option<Block>, ReadError> {
        let mut block = Vec::new();
        let mut limited = self.input.by_ref().take(LINE_BYTES_MAX as u64 + 1);
        limited.read_until(b'\n', &mut block).map_err(ReadError::Io)?;
        if std::mem::take(&mut self.at_start) {
            match block[..] {
                // Its lines end in two bytes, so cutting at LF would garble every record.
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err(ReadError::Utf16),
                [0xef, 0xbb, 0xbf, ..] => drop(block.drain(..3)),
                _ => {}
            }
            // Otherwise a whole file would silently become one record.
            if !block.ends_with(b"\n") && block.contains(&b'\r') {
                return Err(ReadError::OnlyCr);
            }
        }
        if limited.limit() == 0 {
            return Err(ReadError::TooLong);
        }
        if let Some(last) = memchr::memrchr(b'\n', self.input.buffer()) {
            block.extend_from_slice(&self.input.buffer()[..=last]);
            self.input.consume(last + 1);
        }
        Ok((!block.is_empty()).then_some(Block(block)))
    }
}

impl<R: Read> Iterator for Blocks<R> {
    type Item = Result<Block, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn lines_do_not_depend_on_how_the_input_arrives(
            text in "[ab]{0,3}(\r?\n[ab\r\n]{0,30})?",
            bom in any::<bool>(),
            cut in any::<prop::sample::Index>(),
        ) {
            let input = format!("{}{text}", if bom { "\u{feff}" } else { "" });
            let (first, second) = input.as_bytes().split_at(cut.index(input.len() + 1));
            let blocks: Vec<_> = Blocks::new(first.chain(second)).map(Result::unwrap).collect();
            prop_assert_eq!(
                Vec::from_iter(blocks.iter().flat_map(Block::lines)),
                Vec::from_iter(text.lines().map(str::as_bytes))
            );
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let mut blocks = Blocks::new(b"short\n".chain(io::repeat(b'x')));
        assert!(blocks.next().unwrap().is_ok());
        assert!(matches!(blocks.next(), Some(Err(ReadError::TooLong))));
    }
}
