//! The simulated file system, free of time: names, space, and what a crash does to them.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::Bytes;
use fastrand::Rng;

use super::Crash;
use super::image::{Change, Image};
use super::inode::{Inode, SECTOR_BYTES, remains};
use crate::runtime::BLOCK_BYTES;

const CAPACITY_BYTES_DEFAULT: u64 = 1 << 40;

pub(super) type InodeId = u64;
type Names = BTreeMap<String, InodeId>;

/// A creation, renaming or removal: from here on, the file has this name or none.
struct Naming {
    sequence: u64,
    inode: InodeId,
    name: Option<String>,
}

impl Naming {
    fn apply(&self, names: &mut Names) {
        names.retain(|_, inode| *inode != self.inode);
        names.extend(self.name.clone().map(|name| (name, self.inode)));
    }
}

/// A write that has started and not completed.
struct Write {
    inode: InodeId,
    position: u64,
    buffers: Vec<Bytes>,
}

/// How a write ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Landing {
    Durable,
    Unflushed,
    Partial,
}

pub(super) struct Volume {
    pub(super) rng: Rng,
    pub(super) capacity_bytes: u64,
    /// Numbers the changes, so that a flush covers only those that completed before it started.
    sequence: u64,
    inodes: BTreeMap<InodeId, Inode>,
    names: Names,
    durable_names: Names,
    unflushed_names: VecDeque<Naming>,
    writes: BTreeMap<u64, Write>,
}

impl Volume {
    pub(super) fn new(rng: Rng) -> Self {
        Self {
            rng,
            capacity_bytes: CAPACITY_BYTES_DEFAULT,
            sequence: 0,
            inodes: BTreeMap::new(),
            names: Names::new(),
            durable_names: Names::new(),
            unflushed_names: VecDeque::new(),
            writes: BTreeMap::new(),
        }
    }

    pub(super) fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    pub(super) fn list(&self) -> Vec<String> {
        self.names.keys().cloned().collect()
    }

    pub(super) fn find(&self, name: &str) -> io::Result<InodeId> {
        self.names.get(name).copied().ok_or_else(|| ErrorKind::NotFound.into())
    }

    pub(super) fn inode(&mut self, id: InodeId) -> &mut Inode {
        self.inodes.get_mut(&id).expect("a file that is named or open exists")
    }

    pub(super) fn image(&self, id: InodeId) -> &Image {
        &self.inodes[&id].visible
    }

    pub(super) fn create(&mut self, name: &str) -> InodeId {
        if let Ok(id) = self.find(name) {
            self.change(id, Change::Cut(0), false);
            return id;
        }
        let id = self.next_sequence();
        self.inodes.insert(id, Inode::default());
        self.set_name(id, Some(name));
        id
    }

    pub(super) fn set_name(&mut self, inode: InodeId, name: Option<&str>) {
        let naming = Naming { sequence: self.next_sequence(), inode, name: name.map(Into::into) };
        naming.apply(&mut self.names);
        self.unflushed_names.push_back(naming);
    }

    /// Makes durable the names that were given or taken before `sequence`.
    pub(super) fn flush_names(&mut self, sequence: u64) {
        while let Some(naming) = self.unflushed_names.pop_front_if(|n| n.sequence < sequence) {
            naming.apply(&mut self.durable_names);
        }
        self.forget_unreachable();
    }

    pub(super) fn fail_flush(&mut self, id: InodeId) {
        let mut rng = self.rng.fork();
        self.inode(id).fail_flush(&mut rng);
    }

    pub(super) fn change(&mut self, id: InodeId, change: Change, durable: bool) {
        let sequence = self.next_sequence();
        self.inode(id).apply(sequence, change, durable);
    }

    /// A removed file counts until it is closed.
    pub(super) fn used_bytes(&self) -> u64 {
        let named = self.names.values().map(|id| &self.inodes[id]).filter(|i| i.handles == 0);
        let open = self.inodes.values().filter(|inode| inode.handles > 0);
        named.chain(open).map(|inode| inode.visible.used_bytes()).sum()
    }

    pub(super) fn free_bytes(&self) -> u64 {
        let free_bytes = self.capacity_bytes.saturating_sub(self.used_bytes());
        free_bytes - free_bytes % BLOCK_BYTES as u64
    }

    /// Where in `range` the space runs out, if it does.
    fn end_of_space(&self, id: InodeId, range: Range<u64>) -> Option<u64> {
        let holes = self.image(id).holes(range);
        let mut free_bytes = if holes.is_empty() { 0 } else { self.free_bytes() };
        for hole in holes {
            match free_bytes.checked_sub(hole.end - hole.start) {
                Some(rest) => free_bytes = rest,
                None => return Some(hole.start + free_bytes),
            }
        }
        None
    }

    /// Like ext4, it may keep what it got before the space ran out.
    pub(super) fn allocate(&mut self, id: InodeId, range: Range<u64>) -> io::Result<()> {
        let end_of_space = self.end_of_space(id, range.clone());
        let range = range.start..end_of_space.unwrap_or(range.end);
        if !range.is_empty() && (end_of_space.is_none() || self.rng.bool()) {
            self.change(id, Change::Grow(range.end), false);
            self.change(id, Change::Reserve(range), false);
        }
        end_of_space.map_or(Ok(()), |_| Err(no_space()))
    }

    /// Notes a write, which a crash can land in part until [`Self::finish_write`] gets `ticket`.
    pub(super) fn start_write(
        &mut self,
        ticket: u64,
        inode: InodeId,
        position: u64,
        buffers: Vec<Bytes>,
    ) {
        self.writes.insert(ticket, Write { inode, position, buffers });
    }

    pub(super) fn finish_write(&mut self, ticket: u64, landing: Landing) -> io::Result<()> {
        let Write { inode, position, buffers } =
            self.writes.remove(&ticket).expect("the write has started");
        let end = position + buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
        let end_of_space = self.end_of_space(inode, position..end);
        let (end, landing) = end_of_space.map_or((end, landing), |end| (end, Landing::Partial));

        // A copy, because the writer counts its buffers as memory in use until they are dropped.
        let mut data = buffers.iter().map(Bytes::as_ref).collect::<Vec<_>>().concat();
        data.truncate((end - position) as usize);
        let whole = Change::Write(position, data.into());
        let parts = match landing {
            _ if end == position => Vec::new(),
            Landing::Partial => remains(whole, &mut self.rng),
            Landing::Durable | Landing::Unflushed => vec![whole],
        };
        if !parts.is_empty() {
            for change in
                parts.into_iter().chain([Change::Reserve(position..end), Change::Grow(end)])
            {
                self.change(inode, change, landing == Landing::Durable);
            }
        }
        end_of_space.map_or(Ok(()), |_| Err(no_space()))
    }

    pub(super) fn flip_bit(&mut self, id: InodeId, position: u64, bit: u8) {
        assert!(position < self.image(id).length(), "byte {position} is past the file's end");
        let start = position - position % SECTOR_BYTES as u64;
        let mut sector = self.image(id).read(start..start + SECTOR_BYTES as u64).to_vec();
        sector[(position - start) as usize] ^= 1 << bit;
        self.change(id, Change::Write(start, sector.into()), true);
    }

    pub(super) fn crash(&mut self, crash: Crash) {
        let mut tickets: Vec<u64> = self.writes.keys().copied().collect();
        self.rng.shuffle(&mut tickets);
        for ticket in tickets {
            // Nobody is left to hear that the disk is full.
            let _ = self.finish_write(ticket, Landing::Partial);
        }
        self.inodes.values_mut().for_each(|inode| inode.handles = 0);
        if crash == Crash::PowerLoss {
            for naming in self.unflushed_names.drain(..).filter(|_| self.rng.bool()) {
                naming.apply(&mut self.durable_names);
            }
            self.names = self.durable_names.clone();
            self.inodes.values_mut().for_each(|inode| inode.lose_power(&mut self.rng));
        }
        self.forget_unreachable();
    }

    /// Frees the memory of files that not even a power loss could bring back.
    fn forget_unreachable(&mut self) {
        let unflushed = self.unflushed_names.iter().map(|naming| naming.inode);
        let mut named: Vec<_> = self.durable_names.values().copied().chain(unflushed).collect();
        named.sort_unstable();
        self.inodes.retain(|id, inode| inode.handles > 0 || named.binary_search(id).is_ok());
    }
}

fn no_space() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOSPC)
}
