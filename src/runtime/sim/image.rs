//! A sparse picture of one file's bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::runtime::aligned_buffer;

/// One step in a file's life. Data and length change apart, as they do in a file system.
#[derive(Clone)]
pub(super) enum Change {
    Write(u64, Bytes),
    /// Gives space to the holes in a range.
    Reserve(Range<u64>),
    /// Makes the file at least this long.
    Grow(u64),
    /// Makes the file exactly this long.
    Cut(u64),
}

/// A run of bytes that takes up space.
#[derive(Clone)]
struct Extent {
    end: u64,
    /// `None` reads as zeros.
    data: Option<Bytes>,
}

#[derive(Clone, Default)]
pub(super) struct Image {
    /// By start. They never overlap.
    extents: BTreeMap<u64, Extent>,
    length: u64,
    used_bytes: u64,
}

impl Image {
    pub(super) fn length(&self) -> u64 {
        self.length
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Write(position, data) => {
                let range = *position..position + data.len() as u64;
                self.punch(range.clone());
                self.insert(range, Some(data.clone()));
            }
            Change::Reserve(range) => {
                self.holes(range.clone()).into_iter().for_each(|hole| self.insert(hole, None));
            }
            Change::Grow(length) => self.length = self.length.max(*length),
            Change::Cut(length) => {
                self.punch(*length..u64::MAX);
                self.length = *length;
            }
        }
    }

    /// The part of `range` that is inside the file, in an aligned buffer.
    pub(super) fn read(&self, range: Range<u64>) -> Bytes {
        let range = range.start..range.end.min(self.length).max(range.start);
        let length = (range.end - range.start) as usize;
        let mut buffer = aligned_buffer(length);
        for (start, extent) in self.overlapping(range.clone()) {
            let Some(data) = &extent.data else { continue };
            let (from, to) = (start.max(range.start), extent.end.min(range.end));
            buffer.resize((from - range.start) as usize, 0);
            buffer.extend_from_slice(&data[(from - start) as usize..(to - start) as usize]);
        }
        buffer.resize(length, 0);
        buffer.freeze()
    }

    /// The parts of `range` that take up no space.
    pub(super) fn holes(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut holes = Vec::new();
        let mut position = range.start;
        for (start, extent) in self.overlapping(range.clone()) {
            holes.push(position..start);
            position = extent.end;
        }
        holes.push(position..range.end);
        holes.retain(|hole| !hole.is_empty());
        holes
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &Extent)> {
        let before = self.extents.range(..range.start).next_back();
        let before = before.filter(|(_, extent)| extent.end > range.start);
        before.into_iter().chain(self.extents.range(range)).map(|(start, extent)| (*start, extent))
    }

    fn insert(&mut self, range: Range<u64>, data: Option<Bytes>) {
        if !range.is_empty() {
            self.used_bytes += range.end - range.start;
            self.extents.insert(range.start, Extent { end: range.end, data });
        }
    }

    fn punch(&mut self, range: Range<u64>) {
        self.split_at(range.start);
        self.split_at(range.end);
        for (start, extent) in self.extents.extract_if(range, |_, _| true) {
            self.used_bytes -= extent.end - start;
        }
    }

    fn split_at(&mut self, position: u64) {
        let Some((start, left)) = self.extents.range_mut(..position).next_back() else { return };
        if left.end > position {
            let data = left.data.as_mut().map(|data| data.split_off((position - start) as usize));
            let right = Extent { end: std::mem::replace(&mut left.end, position), data };
            self.extents.insert(position, right);
        }
    }
}
