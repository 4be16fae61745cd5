//! Counting what the cleaner does, from its own log.

use std::cell::RefCell;

use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Context, Layer};

use crate::world::Event;

thread_local! {
    /// Since this thread's seed last took them.
    pub static SEEN: RefCell<Vec<Event>> = RefCell::default();
}

pub struct CleaningSpy;

impl<S: tracing::Subscriber> Layer<S> for CleaningSpy {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut Self);
    }
}

impl Visit for CleaningSpy {
    fn record_u64(&mut self, field: &Field, value: u64) {
        let event = match (field.name(), value) {
            ("input_count", 2..) => Event::SegmentsMerged,
            ("window_count", 0) => Event::DeadSegmentDropped,
            ("window_count", 1) => Event::Rewrite,
            ("window_count", 2..) => Event::RewriteInWindows,
            ("copy_count", 1..) => Event::Compaction,
            ("spilled_bytes", 1..) => Event::SieveSpilled,
            _ => return,
        };
        SEEN.with_borrow_mut(|seen| seen.push(event));
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}
