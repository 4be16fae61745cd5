//! How much a connection's client may send that nothing has been reserved for.
//!
//! The connection's window covers those of all its calls together, so a call that waits for memory
//! does not hold up one that has it. HTTP/2 cannot take a connection's window back, so what has
//! been reserved for it stays until the connection ends.

use crate::runtime::{Budget, Reservation};

/// What HTTP/2 grants every connection. It is enough for four narrow calls.
const FIRST_BYTES: usize = 65_535;
pub(super) const NARROW_BYTES: usize = FIRST_BYTES / 4;
const WIDE_BYTES: usize = 512 << 10;
/// The rest is for the call's task, and for buffers that are larger than their contents.
const COST_FACTOR: usize = 2;

pub(super) struct Windows {
    pub(super) connection_bytes: usize,
    pub(super) call_bytes: usize,
    reservations: Vec<Reservation>,
}

impl Windows {
    pub(super) fn new() -> Self {
        Self { connection_bytes: FIRST_BYTES, call_bytes: NARROW_BYTES, reservations: Vec::new() }
    }

    pub(super) fn is_wide(&self) -> bool {
        self.call_bytes == WIDE_BYTES
    }

    /// Gives `call_count` calls wide windows, if there is memory to spare.
    pub(super) fn widen(&mut self, call_count: usize, budget: &Budget) -> bool {
        self.cover(call_count, WIDE_BYTES, |bytes| budget.try_reserve_spare(bytes))
    }

    /// Makes room for one more call, by narrowing the windows if need be. The others have
    /// `unread_bytes` each, which can be more than a narrow window.
    pub(super) fn admit(
        &mut self,
        unread_bytes: impl Iterator<Item = usize> + Clone,
        budget: &Budget,
    ) -> bool {
        let narrow_count = unread_bytes.clone().map(|bytes| bytes.div_ceil(NARROW_BYTES).max(1));
        (self.is_wide() && self.widen(unread_bytes.count() + 1, budget))
            || self.cover(narrow_count.sum::<usize>() + 1, NARROW_BYTES, |bytes| {
                budget.try_reserve(bytes)
            })
    }

    fn cover(
        &mut self,
        call_count: usize,
        call_bytes: usize,
        reserve: impl FnOnce(usize) -> Option<Reservation>,
    ) -> bool {
        if let missing_bytes @ 1.. = (call_count * call_bytes).saturating_sub(self.connection_bytes)
        {
            let Some(reservation) = reserve(COST_FACTOR * missing_bytes) else { return false };
            self.reservations.push(reservation);
            self.connection_bytes += missing_bytes;
        }
        self.call_bytes = call_bytes;
        true
    }
}
