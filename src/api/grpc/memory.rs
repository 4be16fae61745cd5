//! What the gRPC connections on one core may hold.
//!
//! Bytes that a client may send unasked are covered by its [windows](super::windows). They leave a
//! window only against a reservation from the core's [`RequestMemory`].

use std::time::Duration;

use crate::api::connection::write_cost_bytes;
use crate::broker::{Broker, RequestMemory};
use crate::runtime::{self, Budget, Reservation};

const WINDOWS_PERCENT: usize = 8;
/// A message that has waited this long for its turn is probably in a crowd of stalled ones.
const TURN_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Memory {
    broker: Broker,
    shard: usize,
    /// Held for as long as a connection lasts, so nobody ever waits for it.
    pub(super) windows: Budget,
    /// The turn to receive a large message when there is no memory to spare.
    receiving: Budget,
    /// Lets overdue messages queue for that turn one at a time, so that a new one is not behind all.
    overdue: Budget,
    /// The turn to expand a message, whose size is known only afterwards.
    pub(super) expanding: Budget,
}

impl Memory {
    pub(super) fn new(broker: Broker, shard: usize) -> Self {
        let windows = Budget::new(broker.settings().shard_bytes / 100 * WINDOWS_PERCENT);
        let [receiving, overdue, expanding] = [1; 3].map(Budget::new);
        Self { broker, shard, windows, receiving, overdue, expanding }
    }

    pub(super) fn requests(&self) -> &RequestMemory {
        self.broker.memory(self.shard)
    }

    pub(super) fn is_contended(&self) -> bool {
        self.receiving.is_contended() || self.requests().is_contended()
    }

    /// For messages that have arrived.
    pub(super) async fn reserve(&self, size_bytes: usize) -> Reservation {
        self.requests().writes(size_bytes).reserve(write_cost_bytes(size_bytes)).await
    }

    pub(super) fn try_reserve(&self, size_bytes: usize) -> Option<Reservation> {
        self.requests().writes(size_bytes).try_reserve(write_cost_bytes(size_bytes))
    }

    /// For a message that has yet to arrive. Its client may stall, so beyond the spare half of the
    /// budget such messages take turns. A turn is to be held until the message is whole.
    pub(super) async fn reserve_ahead(
        &self,
        size_bytes: usize,
    ) -> (Reservation, Option<Reservation>) {
        let budget = self.requests().writes(size_bytes);
        if let Some(reservation) = budget.try_reserve_spare(write_cost_bytes(size_bytes)) {
            return (reservation, None);
        }
        let overdue_at = runtime::now() + TURN_PATIENCE;
        let turn = match runtime::timeout_at(overdue_at, self.receiving.reserve(1)).await {
            Some(turn) => turn,
            None => {
                let _first_overdue = self.overdue.reserve(1).await;
                self.receiving.reserve(1).await
            }
        };
        (self.reserve(size_bytes).await, Some(turn))
    }
}
