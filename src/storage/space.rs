//! Running out of disk space, and getting out of that again.
//!
//! Records are refused while less than the reserve is free, which leaves room to delete and rewrite.
//! Another program can take the reserve too, so each shard also holds some space of its own, the
//! ballast. It lets go of that when the disk is quite full, for the checkpoint that removals need.

use std::cell::Cell;
use std::time::Duration;

use super::Log;
use super::error::Result;
use super::files::NamedFile;
use crate::runtime::{self, BLOCK_BYTES};

const OUT_OF_SPACE_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Space {
    is_full: Cell<bool>,
    ballast: Cell<Option<NamedFile>>,
}

impl Log {
    /// Whether the disk is down to its reserve, which is kept for freeing space.
    pub fn is_full(&self) -> bool {
        self.space.is_full.get()
    }

    fn set_full(&self, is_full: bool) {
        let shard = self.shard.index;
        match (self.space.is_full.replace(is_full), is_full) {
            (false, true) => {
                tracing::warn!("shard {shard} refuses records: the disk is nearly full")
            }
            (true, false) => tracing::info!("shard {shard} takes records again"),
            _ => {}
        }
    }

    /// Returns how many bytes are free beyond the reserve.
    pub(super) async fn measure_free_space(&self) -> Result<u64> {
        let spare_bytes =
            self.files.free_bytes().await?.checked_sub(self.settings.disk_reserve_bytes);
        self.set_full(spare_bytes.is_none());
        Ok(spare_bytes.unwrap_or(0))
    }

    /// Takes on ballast, if there is none and the disk has plenty of room for it.
    pub(super) async fn keep_ballast(&self, spare_bytes: u64) -> Result<()> {
        let size_bytes = (self.settings.segment_bytes / 4).next_multiple_of(BLOCK_BYTES) as u64;
        let ballast = self.space.ballast.take();
        if ballast.is_some() || spare_bytes < 2 * size_bytes * u64::from(self.shard.count) {
            self.space.ballast.set(ballast);
            return Ok(());
        }
        let make = async {
            let file = self.create_nameless().await?;
            file.allocate(0, size_bytes).await.map(|()| self.space.ballast.set(Some(file)))
        };
        make.await.or_else(|error| if error.is_out_of_space() { Ok(()) } else { Err(error) })
    }

    /// A file whose space comes back when it is dropped, or when the process ends.
    pub(super) async fn create_nameless(&self) -> Result<NamedFile> {
        let id = self.journal.borrow_mut().new_segment_id(true);
        let file = self.files.create_temporary(id).await?;
        self.files.remove(&file.name).await.map(|()| file)
    }

    /// Repeats `step` for as long as it fails for lack of space. It must not leave anything that is
    /// relied on in doubt when it does.
    pub(super) async fn patiently<T>(&self, step: impl AsyncFn() -> Result<T>) -> Result<T> {
        loop {
            match step().await {
                Err(error) if error.is_out_of_space() => self.set_full(true),
                outcome => return outcome,
            }
            self.space.ballast.take();
            runtime::sleep(OUT_OF_SPACE_PAUSE).await;
        }
    }
}
