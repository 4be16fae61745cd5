//! When to give up on a client that sends a body or takes a reply slowly.

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const PERIOD: Duration = Duration::from_secs(1);
/// How many periods in a row a transfer may stand still.
const STILL_PERIODS_MAX: u32 = 30;
/// What a transfer must move in each period while others wait for what it holds.
const CONTENDED_BYTES_MIN: usize = 16 << 10;

/// Ticks at the end of each period.
pub(super) fn periods() -> Interval {
    let mut periods = interval_at(Instant::now() + PERIOD, PERIOD);
    periods.set_missed_tick_behavior(MissedTickBehavior::Delay);
    periods
}

#[derive(Default)]
pub(super) struct Pace {
    still_periods: u32,
}

impl Pace {
    /// Judges the period that has just ended.
    pub(super) fn is_too_slow(&mut self, moved_bytes: usize, others_wait: bool) -> bool {
        self.still_periods = if moved_bytes == 0 { self.still_periods + 1 } else { 0 };
        self.still_periods >= STILL_PERIODS_MAX
            || (others_wait && moved_bytes < CONTENDED_BYTES_MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_is_borne_until_others_wait() {
        let mut pace = Pace::default();
        assert!((0..100).all(|period| !pace.is_too_slow(period % 2, false)));
        assert!(!pace.is_too_slow(CONTENDED_BYTES_MIN, true));
        assert!(pace.is_too_slow(CONTENDED_BYTES_MIN - 1, true));
    }

    #[test]
    fn a_standstill_ends_even_if_nobody_waits() {
        let mut pace = Pace::default();
        assert_eq!((1..100).find(|_| pace.is_too_slow(0, false)), Some(STILL_PERIODS_MAX));
    }
}
