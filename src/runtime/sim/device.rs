//! The simulated disk: latency, injected faults and inspection around a [`Volume`].

use std::io;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tokio::sync::oneshot;

use super::Crash;
use super::file::SimFile;
use super::volume::{InodeId, Volume};
use crate::runtime::{Disk, File, Io, sleep, spawn};

/// A method of [`Disk`] or [`File`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named after its method")]
pub enum Operation {
    List,
    Open,
    Create,
    Rename,
    Remove,
    SyncDirectory,
    FreeBytes,
    Read,
    Write,
    WriteDurably,
    SyncFile,
    Allocate,
    Truncate,
    Length,
}

type Faults = Box<dyn FnMut(Operation, &str) -> bool + Send>;

pub(super) struct Device {
    pub(super) volume: Volume,
    /// Counts crashes, which close every file.
    pub(super) boot: u64,
    /// While tasks are dropped in a crash.
    down: bool,
    /// The usual limit. It differs from seed to seed.
    latency_us: u64,
    faults: Option<Faults>,
    lying: Vec<Operation>,
    watchers: Vec<(&'static [Operation], oneshot::Sender<()>)>,
}

/// What is settled about an operation when it starts.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    /// Comes after every change that had completed by then.
    pub(super) sequence: u64,
    pub(super) fails: bool,
    pub(super) lies: bool,
    latency: Duration,
}

impl Attempt {
    /// Whether this is a flush that does its job.
    pub(super) fn flushes(self) -> bool {
        !self.fails && !self.lies
    }

    /// A change that reports an error may have been made all the same.
    pub(super) fn takes_effect(self, volume: &mut Volume) -> bool {
        !self.fails || volume.rng.bool()
    }
}

/// A [`Disk`] that keeps that trait's promises and no others.
///
/// An operation starts when it is first polled, and from then on runs to its end even if it is
/// dropped. Clones are the same disk.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<Device>>);

impl SimDisk {
    pub(super) fn new(mut rng: Rng) -> Self {
        let latency_us = 1 << rng.u32(4..11);
        let volume = Volume::new(rng);
        let device = Device {
            volume,
            boot: 0,
            down: false,
            latency_us,
            faults: None,
            lying: Vec::new(),
            watchers: Vec::new(),
        };
        Self(Arc::new(Mutex::new(device)))
    }

    /// From now on, an operation fails with `EIO` if `faults` says so, given the name that it
    /// addresses or that its file was opened by. `faults` must not use the disk.
    ///
    /// A failed change may have been made, a failed write in part. What a failed [`File::sync`]
    /// should have saved stays readable, but may not survive a power loss even after another sync.
    pub fn fail_when(&self, faults: impl FnMut(Operation, &str) -> bool + Send + 'static) {
        self.device().faults = Some(Box::new(faults));
    }

    /// Undoes [`Self::fail_when`].
    pub fn stop_failing(&self) {
        self.device().faults = None;
    }

    /// Makes these flushing operations report success and flush nothing.
    pub fn lie_about(&self, operations: &[Operation]) {
        self.device().lying = operations.to_vec();
    }

    /// Changes how much the disk holds. Space that files already have stays theirs.
    pub fn set_capacity_bytes(&self, capacity_bytes: u64) {
        self.device().volume.capacity_bytes = capacity_bytes;
    }

    /// Damages a file for good. Panics if it has no such byte.
    pub fn flip_bit(&self, name: &str, position: u64, bit: u8) {
        let volume = &mut self.device().volume;
        volume.flip_bit(volume.find(name).expect("the file exists"), position, bit);
    }

    /// Completes once one of `operations` next starts: a telling moment for a crash.
    pub async fn next_start(&self, operations: &'static [Operation]) {
        let (sender, started) = oneshot::channel();
        self.device().watchers.push((operations, sender));
        let _ = started.await;
    }

    /// The names of the files, sorted.
    pub fn file_names(&self) -> Vec<String> {
        self.device().volume.list()
    }

    /// What reading the whole file would return, if it exists.
    pub fn contents(&self, name: &str) -> Option<Bytes> {
        let volume = &self.device().volume;
        Some(volume.image(volume.find(name).ok()?).read(0..u64::MAX))
    }

    /// The space that files take up, counting removed ones that are still open.
    pub fn used_bytes(&self) -> u64 {
        self.device().volume.used_bytes()
    }

    pub(super) fn crash(&self, crash: Crash, drop_tasks: impl FnOnce()) {
        {
            let mut device = self.device();
            device.volume.crash(crash);
            device.boot += 1;
            device.down = true;
        }
        drop_tasks();
        self.device().down = false;
    }

    pub(super) fn device(&self) -> MutexGuard<'_, Device> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn start(&self, operation: Operation, name: &str) -> io::Result<Attempt> {
        let device = &mut *self.device();
        if device.down {
            return Err(crashed());
        }
        for (_, watcher) in
            device.watchers.extract_if(.., |(wanted, _)| wanted.contains(&operation))
        {
            let _ = watcher.send(());
        }
        let rng = &mut device.volume.rng;
        let slowdown = if rng.u8(..16) == 0 { 16 } else { 1 };
        Ok(Attempt {
            latency: Duration::from_micros(rng.u64(..=device.latency_us * slowdown)),
            sequence: device.volume.next_sequence(),
            fails: device.faults.as_mut().is_some_and(|faults| faults(operation, name)),
            lies: device.lying.contains(&operation),
        })
    }

    /// Runs `effect` after the attempt's latency, in a task of its own, so that dropping the
    /// future does not call it off.
    pub(super) async fn finish<T: 'static>(
        &self,
        attempt: Attempt,
        effect: impl FnOnce(&Self) -> io::Result<T> + 'static,
    ) -> io::Result<T> {
        let (sender, receiver) = oneshot::channel();
        let disk = self.clone();
        spawn(async move {
            sleep(attempt.latency).await;
            let _ = sender.send(effect(&disk));
        });
        let result = receiver.await.map_err(|_| crashed())?;
        if attempt.fails { Err(io::Error::from_raw_os_error(libc::EIO)) } else { result }
    }

    fn submit<T: 'static>(
        &self,
        operation: Operation,
        name: &str,
        effect: impl FnOnce(&mut Volume, Attempt, &str) -> io::Result<T> + 'static,
    ) -> Io<'_, T> {
        let name = name.to_owned();
        Box::pin(async move {
            let attempt = self.start(operation, &name)?;
            let effect = move |disk: &Self| effect(&mut disk.device().volume, attempt, &name);
            self.finish(attempt, effect).await
        })
    }

    fn submit_open(
        &self,
        operation: Operation,
        name: &str,
        find: fn(&mut Volume, &str) -> io::Result<InodeId>,
    ) -> Io<'_, Rc<dyn File>> {
        let name = name.to_owned();
        Box::pin(async move {
            let attempt = self.start(operation, &name)?;
            let effect = move |disk: &Self| {
                if !attempt.takes_effect(&mut disk.device().volume) {
                    return Err(io::ErrorKind::Other.into());
                }
                let inode = find(&mut disk.device().volume, &name)?;
                Ok(Rc::new(SimFile::open(disk.clone(), inode, name)) as Rc<dyn File>)
            };
            self.finish(attempt, effect).await
        })
    }

    fn submit_naming(&self, operation: Operation, from: &str, to: Option<&str>) -> Io<'_, ()> {
        let to = to.map(str::to_owned);
        self.submit(operation, from, move |volume, attempt, from| {
            if attempt.takes_effect(volume) {
                volume.set_name(volume.find(from)?, to.as_deref());
            }
            Ok(())
        })
    }
}

impl Disk for SimDisk {
    fn list(&self) -> Io<'_, Vec<String>> {
        self.submit(Operation::List, "", |volume, _, _| {
            let mut names = volume.list();
            volume.rng.shuffle(&mut names);
            Ok(names)
        })
    }

    fn open(&self, name: &str) -> Io<'_, Rc<dyn File>> {
        self.submit_open(Operation::Open, name, |volume, name| volume.find(name))
    }

    fn create(&self, name: &str) -> Io<'_, Rc<dyn File>> {
        self.submit_open(Operation::Create, name, |volume, name| Ok(volume.create(name)))
    }

    fn rename(&self, from: &str, to: &str) -> Io<'_, ()> {
        self.submit_naming(Operation::Rename, from, Some(to))
    }

    fn remove(&self, name: &str) -> Io<'_, ()> {
        self.submit_naming(Operation::Remove, name, None)
    }

    fn sync(&self) -> Io<'_, ()> {
        self.submit(Operation::SyncDirectory, "", |volume, attempt, _| {
            if attempt.flushes() {
                volume.flush_names(attempt.sequence);
            }
            Ok(())
        })
    }

    fn free_bytes(&self) -> Io<'_, u64> {
        self.submit(Operation::FreeBytes, "", |volume, _, _| Ok(volume.free_bytes()))
    }
}

pub(super) fn crashed() -> io::Error {
    io::Error::other("the simulated process has crashed")
}
