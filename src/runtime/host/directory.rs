//! A real data directory. Reads and writes use the core's ring, and the rest a pool of threads.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blocking::unblock;
use bytes::Bytes;
use io_uring::{opcode, types};
use rustix::fs::FallocateFlags;
use scopeguard::ScopeGuard;

use super::executor::ring;
use super::ring::{consume, io_vectors};
use crate::runtime::{BLOCK_BYTES, Disk, File, Io, aligned_buffer};

/// An empty file, opened to learn whether direct I/O works.
const PROBE_FILE: &str = "probe";
/// A killed broker keeps the lock until the kernel has finished its last writes.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Why a directory cannot hold a broker's data.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    /// Another process has the lock.
    #[error("the data directory {0} is in use by another StreamFlow process")]
    InUse(PathBuf),
    /// Nothing written there would survive a power loss.
    #[error(
        "the data directory {0} is in memory (tmpfs or ramfs), where nothing is durable. \
         Choose another with --data-dir, or pass --allow-tmpfs"
    )]
    Volatile(PathBuf),
    /// The file system refuses `O_DIRECT`.
    #[error(
        "the file system of {0} does not support direct I/O (O_DIRECT). \
         Choose a --data-dir on one that does, such as ext4 or XFS"
    )]
    NoDirectIo(PathBuf),
    /// Anything else.
    #[error("cannot use {0} as the data directory: {1}")]
    Io(PathBuf, io::Error),
}

/// A data directory that this process has to itself.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    /// Holds the lock. It is on the directory itself, so no file can be deleted to get around it.
    handle: Arc<fs::File>,
}

impl Directory {
    /// Creates the directory if it is missing, locks it and checks that it is fit for data. Blocks.
    pub fn lock(path: &Path, allow_tmpfs: bool) -> Result<Self, DirectoryError> {
        let failed = |error| DirectoryError::Io(path.to_owned(), error);
        create_durably(&std::path::absolute(path).map_err(failed)?).map_err(failed)?;
        let handle = fs::File::open(path).map_err(failed)?;

        let kind = rustix::fs::fstatfs(&handle).map_err(|error| failed(error.into()))?.f_type;
        const RAMFS_MAGIC: u32 = 0x8584_58f6;
        if [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(kind as u32)) && !allow_tmpfs {
            return Err(DirectoryError::Volatile(path.to_owned()));
        }

        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Err(error) = handle.try_lock() {
            match error {
                TryLockError::Error(error) => return Err(failed(error)),
                _ if Instant::now() > deadline => {
                    return Err(DirectoryError::InUse(path.to_owned()));
                }
                _ => std::thread::sleep(Duration::from_millis(5)),
            }
        }

        match direct_options().create(true).open(path.join(PROBE_FILE)) {
            Ok(_) => Ok(Self { path: path.to_owned(), handle: Arc::new(handle) }),
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                Err(DirectoryError::NoDirectIo(path.to_owned()))
            }
            Err(error) => Err(failed(error)),
        }
    }

    fn open_with(&self, name: &str, options: OpenOptions) -> Io<'_, Rc<dyn File>> {
        let path = self.path.join(name);
        Box::pin(async move {
            let file = unblock(move || options.open(path)).await?;
            Ok(Rc::new(DirectFile(scopeguard::guard(Arc::new(file), close_off_core)))
                as Rc<dyn File>)
        })
    }
}

/// A new directory survives a power loss only once its parent has been flushed.
fn create_durably(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    fs::File::open(parent)?.sync_all()
}

fn direct_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_DIRECT);
    options
}

fn off_core<T: Send + 'static>(
    file: &Arc<fs::File>,
    call: impl FnOnce(&fs::File) -> io::Result<T> + Send + 'static,
) -> Io<'static, T> {
    let file = file.clone();
    Box::pin(unblock(move || call(&file)))
}

impl Disk for Directory {
    fn list(&self) -> Io<'_, Vec<String>> {
        let path = self.path.clone();
        Box::pin(unblock(move || {
            let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
            fs::read_dir(path)?.map(|entry| entry.map(name)).collect()
        }))
    }

    fn open(&self, name: &str) -> Io<'_, Rc<dyn File>> {
        self.open_with(name, direct_options())
    }

    fn create(&self, name: &str) -> Io<'_, Rc<dyn File>> {
        self.open_with(name, direct_options().create(true).truncate(true).clone())
    }

    fn rename(&self, from: &str, to: &str) -> Io<'_, ()> {
        let (from, to) = (self.path.join(from), self.path.join(to));
        Box::pin(unblock(move || fs::rename(from, to)))
    }

    fn remove(&self, name: &str) -> Io<'_, ()> {
        let path = self.path.join(name);
        Box::pin(unblock(move || fs::remove_file(path)))
    }

    fn sync(&self) -> Io<'_, ()> {
        off_core(&self.handle, fs::File::sync_all)
    }

    fn free_bytes(&self) -> Io<'_, u64> {
        off_core(&self.handle, |handle| {
            let usage = rustix::fs::fstatvfs(handle)?;
            Ok(usage.f_bavail.saturating_mul(usage.f_frsize))
        })
    }
}

struct DirectFile(ScopeGuard<Arc<fs::File>, fn(Arc<fs::File>)>);

impl DirectFile {
    fn fd(&self) -> types::Fd {
        types::Fd(self.0.as_raw_fd())
    }

    async fn write(
        &self,
        mut position: u64,
        mut buffers: Vec<Bytes>,
        flags: i32,
    ) -> io::Result<()> {
        buffers.retain(|buffer| !buffer.is_empty());
        while !buffers.is_empty() {
            let vectors = io_vectors(&buffers, usize::MAX);
            let entry = opcode::Writev::new(self.fd(), vectors.as_ptr(), vectors.len() as u32)
                .offset(position)
                .rw_flags(flags)
                .build();
            // SAFETY: the resources own the buffers, their vectors and the descriptor.
            let started = unsafe { ring().start(entry, (buffers, vectors, Arc::clone(&self.0))) };
            let outcome;
            (outcome, (buffers, _, _)) = started.await;
            let written = outcome.bytes()?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            consume(&mut buffers, written);
            position += written as u64;
        }
        Ok(())
    }
}

impl File for DirectFile {
    fn read_at(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        Box::pin(async move {
            let mut buffer = aligned_buffer(length);
            // A read can stop early at a block boundary before the end of the file.
            while buffer.len() < length && buffer.len().is_multiple_of(BLOCK_BYTES) {
                let (done, spare) = (buffer.len(), buffer.spare_capacity_mut().as_mut_ptr());
                let entry = opcode::Read::new(self.fd(), spare.cast(), (length - done) as u32)
                    .offset(position + done as u64)
                    .build();
                // SAFETY: the resources own the buffer, with room for `length`, and the descriptor.
                let started = unsafe { ring().start(entry, (buffer, Arc::clone(&self.0))) };
                let outcome;
                (outcome, (buffer, _)) = started.await;
                match outcome.bytes()? {
                    0 => break,
                    // SAFETY: the kernel has written this many bytes of the spare capacity.
                    read => unsafe { buffer.set_len(done + read) },
                }
            }
            Ok(buffer.freeze())
        })
    }

    fn write_at(&self, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(self.write(position, buffers, 0))
    }

    fn write_durably_at(&self, position: u64, buffers: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(self.write(position, buffers, libc::RWF_DSYNC))
    }

    fn sync(&self) -> Io<'_, ()> {
        off_core(&self.0, fs::File::sync_all)
    }

    fn allocate(&self, position: u64, length: u64) -> Io<'_, ()> {
        off_core(&self.0, move |file| {
            Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), position, length)?)
        })
    }

    fn truncate(&self, length: u64) -> Io<'_, ()> {
        off_core(&self.0, move |file| file.set_len(length))
    }

    fn length(&self) -> Io<'_, u64> {
        off_core(&self.0, |file| Ok(file.metadata()?.len()))
    }
}

/// Closing a removed file frees its blocks, which can take long.
fn close_off_core(file: Arc<fs::File>) {
    unblock(move || drop(file)).detach();
}
