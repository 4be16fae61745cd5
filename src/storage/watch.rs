//! Waiting for partitions to grow.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::Notify;

use super::PartitionKey;

#[derive(Default)]
pub(super) struct Watchers {
    /// By partition, and by a number for each wait.
    waiting: RefCell<BTreeMap<(PartitionKey, u64), Rc<Notify>>>,
    wait_count: Cell<u64>,
}

impl Watchers {
    /// Completes when one of `keys` is next woken.
    pub(super) async fn changed(&self, keys: impl Iterator<Item = PartitionKey> + Clone) {
        let (notify, wait) =
            (Rc::new(Notify::new()), self.wait_count.replace(self.wait_count.get() + 1));
        self.waiting.borrow_mut().extend(keys.clone().map(|key| ((key, wait), notify.clone())));
        let _registered = scopeguard::guard(keys, |keys| {
            let mut waiting = self.waiting.borrow_mut();
            keys.for_each(|key| drop(waiting.remove(&(key, wait))));
        });
        notify.notified().await;
    }

    pub(super) fn wake(&self, key: PartitionKey) {
        let mut waiting = self.waiting.borrow_mut();
        if !waiting.is_empty() {
            let woken = waiting.extract_if((key, 0)..=(key, u64::MAX), |_, _| true);
            woken.for_each(|(_, notify)| notify.notify_one());
        }
    }

    pub(super) fn wake_where(&self, matches: impl Fn(PartitionKey) -> bool) {
        let mut waiting = self.waiting.borrow_mut();
        let woken = waiting.extract_if(.., |(key, _), _| matches(*key));
        woken.for_each(|(_, notify)| notify.notify_one());
    }
}
