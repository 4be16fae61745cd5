//! One file: what reads see, what is durable, and the changes between the two.

use std::collections::VecDeque;

use bytes::Bytes;
use fastrand::Rng;

use super::image::{Change, Image};
use crate::runtime::BLOCK_BYTES;

/// The unit in which a write is torn.
pub(super) const SECTOR_BYTES: usize = 512;

struct Unflushed {
    /// Its place among all the changes to the disk.
    sequence: u64,
    change: Change,
    /// A durable change waits here only so that older ones cannot undo it.
    durable: bool,
}

#[derive(Default)]
pub(super) struct Inode {
    pub(super) visible: Image,
    /// How many handles are open.
    pub(super) handles: usize,
    durable: Image,
    unflushed: VecDeque<Unflushed>,
}

impl Inode {
    pub(super) fn apply(&mut self, sequence: u64, change: Change, durable: bool) {
        self.visible.apply(&change);
        if durable && self.unflushed.is_empty() {
            self.durable.apply(&change);
        } else {
            self.unflushed.push_back(Unflushed { sequence, change, durable });
        }
    }

    /// Makes durable the changes that came before `sequence`.
    pub(super) fn flush(&mut self, sequence: u64) {
        while let Some(entry) = self.unflushed.pop_front_if(|entry| entry.sequence < sequence) {
            self.durable.apply(&entry.change);
        }
    }

    /// Forgets parts of the unflushed writes. Reads still see them, but no flush will save them.
    pub(super) fn fail_flush(&mut self, rng: &mut Rng) {
        for entry in std::mem::take(&mut self.unflushed) {
            if entry.durable || !matches!(entry.change, Change::Write(..)) {
                self.unflushed.push_back(entry);
            } else {
                let parts = remains(entry.change, rng).into_iter();
                self.unflushed.extend(parts.map(|change| Unflushed { change, ..entry }));
            }
        }
    }

    /// Each sector ends up with any one of the values it has had since it was last durable, which
    /// covers every order in which the device could have taken the writes.
    pub(super) fn lose_power(&mut self, rng: &mut Rng) {
        // Among many changes, chance alone would hardly ever lose them all.
        let lose_all = rng.u8(..4) == 0;
        for Unflushed { change, durable, .. } in std::mem::take(&mut self.unflushed) {
            if durable {
                self.durable.apply(&change);
            } else if !lose_all {
                remains(change, rng).iter().for_each(|part| self.durable.apply(part));
            }
        }
        self.durable.apply(&Change::Cut(self.durable.length()));
        self.visible = self.durable.clone();
    }
}

/// What is left of an interrupted change: all, nothing or, of a write, some sectors.
pub(super) fn remains(change: Change, rng: &mut Rng) -> Vec<Change> {
    match (change, rng.u8(..4)) {
        (_, 0) => Vec::new(),
        (Change::Write(position, data), 1 | 2) => tear(position, &data, rng),
        (Change::Grow(length), 1) => {
            let block = BLOCK_BYTES as u64;
            vec![Change::Grow(rng.u64(..=length / block) * block)]
        }
        (Change::Cut(_) | Change::Reserve(_), 1) => Vec::new(),
        (change, _) => vec![change],
    }
}

fn tear(position: u64, data: &Bytes, rng: &mut Rng) -> Vec<Change> {
    let sectors = data.len() / SECTOR_BYTES;
    let pivot = rng.usize(..sectors.max(1));
    let runs = match rng.u8(..4) {
        0 => [0..pivot, 0..0].to_vec(),
        1 => [0..0, pivot..sectors].to_vec(),
        2 => [0..pivot, pivot + 1..sectors].to_vec(),
        _ => (0..sectors).filter(|_| rng.bool()).map(|sector| sector..sector + 1).collect(),
    };
    let runs = runs.into_iter().filter(|run| !run.is_empty());
    runs.map(|run| run.start * SECTOR_BYTES..run.end * SECTOR_BYTES)
        .map(|bytes| Change::Write(position + bytes.start as u64, data.slice(bytes)))
        .collect()
}
