//! Shares of the memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes that tasks on any thread borrow from, first come first served.
#[derive(Debug)]
pub struct Budget {
    semaphore: Arc<Semaphore>,
    capacity_bytes: usize,
    waiting: AtomicUsize,
}

/// Borrowed bytes, which go back when this and its clones are dropped.
#[derive(Clone, Debug)]
pub struct Reservation {
    _permit: Arc<OwnedSemaphorePermit>,
}

impl Budget {
    /// A budget with nothing borrowed.
    pub fn new(capacity_bytes: usize) -> Self {
        let capacity_bytes = capacity_bytes.min(u32::MAX as usize);
        Self {
            semaphore: Arc::new(Semaphore::new(capacity_bytes)),
            capacity_bytes,
            waiting: AtomicUsize::new(0),
        }
    }

    /// A request for more than there is takes everything, rather than waiting for ever.
    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.capacity_bytes) as u32
    }

    /// Borrows `bytes` if they are free now.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let permit = self.semaphore.clone().try_acquire_many_owned(self.permits(bytes));
        permit.ok().map(|permit| Reservation { _permit: permit.into() })
    }

    /// Borrows `bytes` if that leaves half of the budget free. This is for a holder that a client
    /// can keep waiting: however many of those there are, the other half stays for the rest.
    pub fn try_reserve_spare(&self, bytes: usize) -> Option<Reservation> {
        let is_spare = self.semaphore.available_permits() >= bytes + self.capacity_bytes / 2;
        is_spare.then(|| self.try_reserve(bytes)).flatten()
    }

    /// Borrows `bytes`, waiting for them if need be. To avoid deadlock, the caller must hold no
    /// reservation from this budget that it would release only afterwards.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        if let Some(reservation) = self.try_reserve(bytes) {
            return reservation;
        }
        self.waiting.fetch_add(1, Relaxed);
        let _waiting = scopeguard::guard((), |()| {
            self.waiting.fetch_sub(1, Relaxed);
        });
        let permit = self.semaphore.clone().acquire_many_owned(self.permits(bytes)).await;
        Reservation { _permit: permit.expect("the semaphore is never closed").into() }
    }

    /// Whether somebody is waiting for bytes that others hold.
    pub fn is_contended(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }
}
