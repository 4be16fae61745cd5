//! The ceiling's files, allocated as the broker allocates its own: new, reserved ahead, not zeroed.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::Context;
use rustix::fs::{FallocateFlags, fallocate};

use crate::bench::probes::create_direct;

const SEGMENT_BYTES: u64 = 64 << 20;
const ALLOCATION_BYTES: u64 = 16 << 20;

pub(super) struct Segments {
    /// From a thread that keeps one file ready, so that the loop does not wait for the directory.
    prepared: Receiver<io::Result<File>>,
    file: File,
    position: u64,
    allocated: u64,
}

impl Segments {
    pub(super) fn new(directory: &Path) -> anyhow::Result<Self> {
        let (sender, prepared) = sync_channel(0);
        let directory = directory.to_owned();
        std::thread::spawn(move || (0..).try_for_each(|id| sender.send(create(&directory, id))));
        let file = next(&prepared)?;
        Ok(Self { prepared, file, position: 0, allocated: ALLOCATION_BYTES })
    }

    /// The file and position for the next `length` bytes.
    pub(super) fn reserve(&mut self, length: u64) -> anyhow::Result<(&File, u64)> {
        if self.position > 0 && self.position + length > SEGMENT_BYTES {
            self.file = next(&self.prepared)?;
            (self.position, self.allocated) = (0, ALLOCATION_BYTES);
        }
        let position = self.position;
        self.position += length;
        while self.allocated < self.position {
            allocate(&self.file, self.allocated).context("cannot reserve disk space")?;
            self.allocated += ALLOCATION_BYTES;
        }
        Ok((&self.file, position))
    }
}

fn next(prepared: &Receiver<io::Result<File>>) -> anyhow::Result<File> {
    prepared.recv()?.context("cannot create a file for direct I/O")
}

fn create(directory: &Path, id: u64) -> io::Result<File> {
    let file = create_direct(&directory.join(format!("{id:08}.segment")))?;
    allocate(&file, 0)?;
    File::open(directory)?.sync_all()?;
    Ok(file)
}

fn allocate(file: &File, position: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::empty(), position, ALLOCATION_BYTES)?)
}
