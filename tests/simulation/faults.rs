//! What the disk does wrong, and which errors that accounts for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use streamflow::broker::{Broker, BrokerError};
use streamflow::runtime;
use streamflow::runtime::sim::{Operation, SimDisk};
use streamflow::storage::StorageError;

use crate::model::{BatchId, Key};
use crate::offsets::trim;
use crate::reader::audit;
use crate::world::{Event, World, any_magnitude, new_rng, pause};

/// More than a seed writes, so that a disk at this reserve never runs out.
pub const AMPLE_RESERVE_BYTES: u64 = 1 << 28;
const ROOMY_BYTES: u64 = 1 << 40;
/// Longer than the broker takes to notice free space, to vouch for a commit, or to finish a write.
pub const NOTICE_DELAY: Duration = Duration::from_millis(1600);
const WRITES: &[Operation] =
    &[Operation::Write, Operation::WriteDurably, Operation::SyncFile, Operation::SyncDirectory];

/// The one kind of fault that a seed has besides crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    IoErrors,
    DownToReserve,
    NoSpace,
    FlippedBit,
}

#[derive(Default)]
pub struct Faults {
    /// The operations that were made to fail since the last crash.
    failed: Arc<Mutex<Vec<Operation>>>,
    /// Partitions that have reported a failed write, each with the first batch sent after that.
    pub stopped: RefCell<BTreeMap<Key, BatchId>>,
    is_squeezed: Cell<bool>,
    /// It stays set for a moment after the squeeze.
    may_be_full: Cell<bool>,
    damaged_file: RefCell<Option<String>>,
}

impl Fault {
    pub fn any(rng: &mut Rng) -> Option<Self> {
        use Fault::*;
        [IoErrors, IoErrors, DownToReserve, NoSpace, FlippedBit].get(rng.usize(..8)).copied()
    }
}

impl Faults {
    /// The event that `error` is, if a fault accounts for it.
    pub fn explain(&self, error: &BrokerError) -> Option<Event> {
        use StorageError::{Damaged, DamagedRecords, Io, Version};
        match error {
            BrokerError::StorageFull => self.may_be_full.get().then_some(Event::RefusedAsFull),
            BrokerError::Storage(Io { cause, .. }) if cause.raw_os_error() == Some(libc::EIO) => {
                (!self.failed.lock().unwrap().is_empty()).then_some(Event::IoErrorReported)
            }
            BrokerError::DamagedRecords { file, .. }
            | BrokerError::Storage(
                Damaged { file, .. } | DamagedRecords { file, .. } | Version { file, .. },
            ) => (self.damaged_file.borrow().as_ref() == Some(file)).then_some(Event::DamageNamed),
            _ => None,
        }
    }

    /// Like [`Self::explain`], for a start. Recovery does not wait for space.
    pub fn explain_failed_start(&self, error: &BrokerError) -> Option<Event> {
        if let BrokerError::Storage(StorageError::Io { cause, .. }) = error
            && cause.raw_os_error() == Some(libc::ENOSPC)
        {
            return self.is_squeezed.get().then_some(Event::NoSpaceAtStart);
        }
        match self.explain(error)? {
            Event::IoErrorReported => Some(Event::IoErrorAtStart),
            Event::DamageNamed => Some(Event::DamageNamedAtStart),
            _ => None,
        }
    }

    /// Makes a share of all operations fail, until the next crash.
    pub fn start_failing(&self, disk: &SimDisk) {
        let (mut rng, failed) = (new_rng(), self.failed.clone());
        let odds = 1 << rng.u32(4..=9);
        disk.fail_when(move |operation, name| {
            let fails = rng.u32(..odds) == 0;
            if fails {
                tracing::debug!("{operation:?} of {name:?} fails");
                failed.lock().unwrap().push(operation);
            }
            fails
        });
    }

    pub fn note_crash(&self, disk: &SimDisk) {
        disk.stop_failing();
        self.failed.lock().unwrap().clear();
        self.stopped.take();
        self.may_be_full.set(self.is_squeezed.get());
    }

    pub fn give_room(&self, disk: &SimDisk) {
        disk.set_capacity_bytes(ROOMY_BYTES);
        self.is_squeezed.set(false);
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged_file.borrow().is_some()
    }

    /// Flips a bit in some file, and most often not in its padding.
    pub fn flip_bit(&self, disk: &SimDisk, rng: &mut Rng) {
        let files = disk.file_names().into_iter().map(|name| (disk.contents(&name).unwrap(), name));
        let files: Vec<_> = files.filter(|(bytes, _)| !bytes.is_empty()).collect();
        let (bytes, name) = rng.choice(files).unwrap();
        let mut positions = std::iter::repeat_with(|| rng.usize(..bytes.len())).take(1000);
        let position = positions.find(|&position| bytes[position] != 0).unwrap_or(0);
        tracing::debug!("flipping a bit of byte {position} in {name}");
        disk.flip_bit(&name, position as u64, rng.u8(..8));
        self.damaged_file.replace(Some(name));
    }
}

/// A write or flush that has failed must show, and nothing else but a fault may.
pub async fn check_health(world: &World, broker: &Broker) {
    let failed = world.faults.failed.lock().unwrap().iter().copied().find(|o| WRITES.contains(o));
    if failed.is_some() {
        runtime::sleep(NOTICE_DELAY).await;
    }
    match world.accept(broker.health().await, None) {
        Some(()) => assert!(failed.is_none(), "the broker is healthy after a failed {failed:?}"),
        None => world.count(Event::Unhealthy),
    }
}

/// Plays another program that takes the disk's space for a while. Afterwards no write may be
/// refused.
pub async fn squeeze(world: &World, broker: &Broker, disk: &SimDisk, fault: Fault) {
    let (mut rng, faults) = (new_rng(), &world.faults);
    pause(&mut rng).await;
    let kept_bytes = if fault == Fault::DownToReserve { AMPLE_RESERVE_BYTES } else { 0 };
    let free_bytes = kept_bytes + any_magnitude(&mut rng, 10, 17);
    tracing::debug!("leaving {free_bytes} bytes free");
    disk.set_capacity_bytes(disk.used_bytes() + free_bytes);
    faults.is_squeezed.set(true);
    faults.may_be_full.set(true);
    runtime::sleep(Duration::from_millis(any_magnitude(&mut rng, 6, 11))).await;

    // If these waited for space, they would hang.
    audit(world, broker, false).await;
    if fault == Fault::DownToReserve {
        trim(world, broker, 1).await;
    }
    tracing::debug!("giving room");
    faults.give_room(disk);
    runtime::sleep(NOTICE_DELAY).await;
    faults.may_be_full.set(false);
}
