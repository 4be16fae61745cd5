//! The memory of STEF streams: their decoders, and the records that are not yet on their way to
//! the disk.
//!
//! A stream keeps its dictionaries for as long as it lasts, so waiting for another's memory could
//! be waiting for ever. One that needs more than there is ends instead.
//!
//! The budget is borrowed from the broker's other shares, which are seldom all in use. So a stream
//! also ends if it needs more while the process is near `--memory`.

use std::sync::Arc;

use crate::api::grpc::status::{Code, Status};
use crate::broker::Settings;
use crate::runtime::{Budget, Reservation, host};

const PERCENT: usize = 40;
const UNIT_BYTES: usize = 128 << 10;
/// A new stream must find this part of the budget free, so that those that are open can grow.
const HEADROOM_DIVISOR: usize = 8;

/// One budget for all cores, since a core's part of it could be too little for one stream.
pub(in crate::api::grpc) struct StreamMemory {
    /// Counts units, so that it can be of any size.
    units: Budget,
    unit_count: usize,
    process_bytes_max: usize,
}

impl StreamMemory {
    pub(in crate::api::grpc) fn new(settings: &Settings) -> Self {
        let unit_count = settings.shard_bytes * settings.shard_count / 100 * PERCENT / UNIT_BYTES;
        Self {
            units: Budget::new(unit_count),
            unit_count,
            process_bytes_max: settings.memory_bytes - settings.memory_bytes / HEADROOM_DIVISOR,
        }
    }

    fn reserve(&self, unit_count: usize) -> Result<Reservation, Status> {
        self.units.try_reserve(unit_count).ok_or_else(|| {
            let size_mib = (self.unit_count * UNIT_BYTES) >> 20;
            let message = format!(
                "the {size_mib} MiB of memory for STEF streams are used up: try again later, or \
                 raise --memory"
            );
            Status::new(Code::ResourceExhausted, message)
        })
    }
}

/// What one stream has of it.
pub(super) struct Share {
    memory: Arc<StreamMemory>,
    units: Vec<Reservation>,
}

impl Share {
    pub(super) fn admit(memory: Arc<StreamMemory>) -> Result<Self, Status> {
        drop(memory.reserve(memory.unit_count / HEADROOM_DIVISOR)?);
        Ok(Self { memory, units: Vec::new() })
    }

    pub(super) fn resize(&mut self, size_bytes: usize) -> Result<(), Status> {
        let unit_count = size_bytes.div_ceil(UNIT_BYTES);
        self.units.truncate(unit_count);
        if self.units.len() < unit_count && host::uses_more_than(self.memory.process_bytes_max) {
            let message = "the broker's memory is used up: try again later, or raise --memory";
            return Err(Status::new(Code::ResourceExhausted, message));
        }
        while self.units.len() < unit_count {
            self.units.push(self.memory.reserve(1)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_cannot_grow_while_the_process_is_above_its_memory() {
        let share_within = |process_bytes_max| {
            let memory = StreamMemory { units: Budget::new(8), unit_count: 8, process_bytes_max };
            Share::admit(Arc::new(memory)).unwrap()
        };
        assert!(share_within(usize::MAX).resize(UNIT_BYTES).is_ok());
        assert!(share_within(1 << 20).resize(UNIT_BYTES).is_err());
    }
}
