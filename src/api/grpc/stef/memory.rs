//! The memory of STEF streams: their decoders, and the records that are not yet on their way to
//! the disk.
//!
//! A stream keeps its dictionaries for as long as it lasts, so waiting for another's memory could
//! be waiting for ever. One that needs more than there is ends instead.

use std::sync::Arc;

use crate::api::grpc::status::{Code, Status};
use crate::broker::Settings;
use crate::runtime::{Budget, Reservation};

const PERCENT: usize = 40;
const UNIT_BYTES: usize = 128 << 10;
/// A new stream must find this part of the budget free, so that those that are open can grow.
const HEADROOM_DIVISOR: usize = 8;

/// One budget for all cores, since a core's part of it could be too little for one stream.
pub(in crate::api::grpc) struct StreamMemory {
    /// Counts units, so that it can be of any size.
    units: Budget,
    unit_count: usize,
}

impl StreamMemory {
    pub(in crate::api::grpc) fn new(settings: &Settings) -> Self {
        let unit_count = settings.shard_bytes * settings.shard_count / 100 * PERCENT / UNIT_BYTES;
        Self { units: Budget::new(unit_count), unit_count }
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
        while self.units.len() < unit_count {
            self.units.push(self.memory.reserve(1)?);
        }
        Ok(())
    }
}
