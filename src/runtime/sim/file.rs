//! An open file on the simulated disk.

use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::device::{Attempt, Operation, SimDisk, crashed};
use super::image::Change;
use super::volume::{InodeId, Landing, Volume};
use crate::runtime::{BLOCK_BYTES, File, Io};

/// Keeps a file's space in use. Operations under way share it, as they do in the kernel.
struct Handle {
    disk: SimDisk,
    inode: InodeId,
    name: String,
    boot: u64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut device = self.disk.device();
        if device.boot == self.boot {
            device.volume.inode(self.inode).handles -= 1;
        }
    }
}

pub(super) struct SimFile(Rc<Handle>);

impl SimFile {
    pub(super) fn open(disk: SimDisk, inode: InodeId, name: String) -> Self {
        disk.device().volume.inode(inode).handles += 1;
        let boot = disk.device().boot;
        Self(Rc::new(Handle { disk, inode, name, boot }))
    }

    fn start(&self, operation: Operation) -> io::Result<Attempt> {
        if self.0.disk.device().boot != self.0.boot {
            return Err(crashed());
        }
        self.0.disk.start(operation, &self.0.name)
    }

    async fn finish<T: 'static>(
        &self,
        attempt: Attempt,
        effect: impl FnOnce(&mut Volume, InodeId, Attempt) -> io::Result<T> + 'static,
    ) -> io::Result<T> {
        let handle = self.0.clone();
        let effect = move |disk: &SimDisk| {
            // Bound here so that it is dropped after the lock, which dropping it takes.
            let handle = handle;
            let mut device = disk.device();
            effect(&mut device.volume, handle.inode, attempt)
        };
        self.0.disk.finish(attempt, effect).await
    }

    fn submit<T: 'static>(
        &self,
        operation: Operation,
        effect: impl FnOnce(&mut Volume, InodeId, Attempt) -> io::Result<T> + 'static,
    ) -> Io<'_, T> {
        Box::pin(async move { self.finish(self.start(operation)?, effect).await })
    }

    fn write(&self, operation: Operation, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()> {
        self.assert_aligned("position", position);
        for buffer in buffers.iter().filter(|buffer| !buffer.is_empty()) {
            self.assert_aligned("buffer address", buffer.as_ptr().addr() as u64);
            self.assert_aligned("buffer length", buffer.len() as u64);
        }
        Box::pin(async move {
            let attempt = self.start(operation)?;
            let landing = match operation {
                _ if attempt.fails => Landing::Partial,
                Operation::WriteDurably if attempt.flushes() => Landing::Durable,
                _ => Landing::Unflushed,
            };
            let ticket = attempt.sequence;
            self.0.disk.device().volume.start_write(ticket, self.0.inode, position, buffers);
            self.finish(attempt, move |volume, _, _| volume.finish_write(ticket, landing)).await
        })
    }

    fn assert_aligned(&self, what: &str, value: u64) {
        let name = &self.0.name;
        assert!(value.is_multiple_of(BLOCK_BYTES as u64), "{name}: unaligned {what} {value}");
    }
}

impl File for SimFile {
    fn read_at(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        self.assert_aligned("position", position);
        self.assert_aligned("length", length as u64);
        self.submit(Operation::Read, move |volume, inode, _| {
            Ok(volume.image(inode).read(position..position + length as u64))
        })
    }

    fn write_at(&self, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()> {
        self.write(Operation::Write, position, buffers)
    }

    fn write_durably_at(&self, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()> {
        self.write(Operation::WriteDurably, position, buffers)
    }

    fn sync(&self) -> Io<'_, ()> {
        self.submit(Operation::SyncFile, |volume, inode, attempt| {
            if attempt.fails {
                volume.fail_flush(inode);
            } else if attempt.flushes() {
                volume.inode(inode).flush(attempt.sequence);
            }
            Ok(())
        })
    }

    fn allocate(&self, position: u64, length: u64) -> Io<'_, ()> {
        self.assert_aligned("position", position);
        self.assert_aligned("length", length);
        self.submit(Operation::Allocate, move |volume, inode, attempt| {
            if attempt.takes_effect(volume) {
                volume.allocate(inode, position..position + length)?;
            }
            Ok(())
        })
    }

    fn truncate(&self, length: u64) -> Io<'_, ()> {
        self.assert_aligned("length", length);
        self.submit(Operation::Truncate, move |volume, inode, attempt| {
            if attempt.takes_effect(volume) {
                volume.change(inode, Change::Cut(length), false);
            }
            Ok(())
        })
    }

    fn length(&self) -> Io<'_, u64> {
        self.submit(Operation::Length, |volume, inode, _| Ok(volume.image(inode).length()))
    }
}
