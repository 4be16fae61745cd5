//! The task that makes commits durable, and the journal files that it writes them to.

use std::rc::Rc;

use super::Log;
use super::error::Result;
use super::files::NamedFile;
use super::journal::Write;
use super::segment::{DATA_POSITION, SegmentId, SegmentInfo};
use crate::runtime::{self, BLOCK_BYTES, Pending};

/// A file grows by its own size, up to this, so an idle shard holds little and a busy one rarely waits.
const GROWTH_BYTES_MAX: u64 = 16 << 20;
/// An unsealed segment's index is in memory, so the writer does not run further ahead of sealing.
const UNSEALED_BEHIND_MAX: usize = 2;
/// After a write of this many batches, the replies leave before the next write starts. The first
/// producers to answer then join that write, where they would otherwise wait for the one after it.
const CROWD_BATCHES_MIN: usize = 8;
/// About two turns of the ring: one to send, and one to receive.
const CROWD_YIELDS: usize = 8;

struct JournalFile {
    id: SegmentId,
    file: NamedFile,
    allocated_bytes: u64,
}

impl Log {
    pub(super) async fn write_journal(self: Rc<Self>) -> Result<()> {
        let first = self.journal.borrow().active().segment.info.clone();
        let mut open = Some(self.clone().prepare_file(first, 0).await?);
        let mut next: Option<Pending<Result<JournalFile>>> = None;
        loop {
            let Some(write) = self.journal.borrow_mut().take_write() else {
                // A removed file keeps its space for as long as it is open.
                open.take_if(|file| file.id != self.journal.borrow().active().segment.info.id);
                self.proposed.notified().await;
                continue;
            };
            let info = &write.segment.info;
            let current = match open.take().filter(|file| file.id == info.id) {
                Some(file) => open.insert(file),
                None => open.insert(self.enter_segment(info, next.take()).await?),
            };

            let length = write.commits.iter().map(|commit| commit.len() as u64).sum::<u64>();
            let end = u64::from(write.position) + length;
            if end > current.allocated_bytes {
                self.grow(current, end).await?;
            }
            if next.is_none() && end > self.settings.segment_bytes as u64 / 2 {
                next = self.prepare_ahead(current.id);
            }
            self.health()?;
            current.file.write_durably_at(write.position.into(), write.commits.clone()).await?;
            let is_crowd = write.ends.len() >= CROWD_BATCHES_MIN;
            self.apply(write);
            for _ in 0..if is_crowd { CROWD_YIELDS } else { 0 } {
                runtime::yield_now().await;
            }
        }
    }

    async fn enter_segment(
        self: &Rc<Self>,
        info: &SegmentInfo,
        prepared: Option<Pending<Result<JournalFile>>>,
    ) -> Result<JournalFile> {
        self.wait_until(|| {
            self.journal.borrow().unsealed_before(info.order) <= UNSEALED_BEHIND_MAX
        })
        .await?;
        let file = match prepared {
            Some(prepared) => prepared.await?,
            None => self.clone().prepare_file(info.clone(), 0).await?,
        };
        assert_eq!(file.id, info.id, "no segment ends without a commit");
        Ok(file)
    }

    /// Shows a durable write to readers and to those who wait for it.
    fn apply(&self, write: Write) {
        let mut position = write.position;
        for commit in write.commits {
            let length = commit.len() as u32;
            self.tail.borrow_mut().insert(write.segment.info.id, position, commit);
            position += length;
        }
        let mut partitions = self.partitions.borrow_mut();
        for (key, end_offset) in write.ends {
            if let Some(partition) = partitions.get_mut(&key) {
                partition.end_offset = end_offset;
                self.watchers.wake(key);
            }
        }
        let mut journal = self.journal.borrow_mut();
        journal.mark_durable(write.last_sequence);
        if journal.sealable().is_some() {
            self.upkeep.wake();
        }
        self.progressed.notify_waiters();
    }

    /// Starts on the file after `current`, so that the writer need not wait for it.
    fn prepare_ahead(self: &Rc<Self>, current: SegmentId) -> Option<Pending<Result<JournalFile>>> {
        let mut journal = self.journal.borrow_mut();
        let upcoming = (journal.active().segment.info.id == current).then(|| journal.upcoming())?;
        let log = self.clone();
        Some(runtime::start(async move {
            let prepared = log.clone().prepare_file(upcoming, log.growth_bytes_max()).await;
            // The writer may not ask for the file for a long time.
            prepared.inspect_err(|error| log.fail(error.clone()))
        }))
    }

    /// A file gets its name only when its header is durable, so a bad header is always damage.
    async fn prepare_file(
        self: Rc<Self>,
        info: SegmentInfo,
        room_bytes: u64,
    ) -> Result<JournalFile> {
        let file = self.patiently(async || self.files.create_temporary(info.id).await).await?;
        let mut prepared = JournalFile { id: info.id, allocated_bytes: 0, file };
        self.grow(&mut prepared, u64::from(DATA_POSITION) + room_bytes).await?;
        prepared.file.write_durably_at(0, vec![info.id.header(info.salt)]).await?;
        prepared.file = self.files.publish(prepared.file, info.id).await?;
        Ok(prepared)
    }

    fn growth_bytes_max(&self) -> u64 {
        GROWTH_BYTES_MAX
            .min(self.settings.segment_bytes as u64 / 4)
            .next_multiple_of(BLOCK_BYTES as u64)
    }

    /// Reserves the file's space up to `end` and some beyond, so that no write finds the disk full.
    async fn grow(&self, journal: &mut JournalFile, end: u64) -> Result<()> {
        let (start, step_max) = (journal.allocated_bytes, self.growth_bytes_max());
        let grow = async || {
            let step_bytes = if self.is_full() { 0 } else { start }.clamp(step_max / 16, step_max);
            let ahead = (start + step_bytes).min(self.settings.segment_bytes as u64);
            let end = end.max(ahead).next_multiple_of(BLOCK_BYTES as u64);
            journal.file.allocate(start, end - start).await.map(|()| end)
        };
        journal.allocated_bytes = self.patiently(grow).await?;
        self.upkeep.note_space_used();
        Ok(())
    }
}
