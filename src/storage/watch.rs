//! Waiting for partitions to grow.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use slab::Slab;
use tokio::sync::Notify;

use super::PartitionKey;

#[derive(Default)]
pub(super) struct Watchers(RefCell<FxHashMap<PartitionKey, Slab<Rc<Notify>>>>);

impl Watchers {
    /// Completes when [`Self::wake`] is next called for one of `keys`.
    pub(super) async fn changed(&self, keys: impl Iterator<Item = PartitionKey>) {
        let notify = Rc::new(Notify::new());
        let register =
            |key| (key, self.0.borrow_mut().entry(key).or_default().insert(notify.clone()));
        let _registered = scopeguard::guard(keys.map(register).collect::<Vec<_>>(), |slots| {
            for (key, slot) in slots {
                if let Entry::Occupied(mut watchers) = self.0.borrow_mut().entry(key) {
                    watchers.get_mut().remove(slot);
                    if watchers.get().is_empty() {
                        watchers.remove();
                    }
                }
            }
        });
        notify.notified().await;
    }

    pub(super) fn wake(&self, key: PartitionKey) {
        if let Some(watchers) = self.0.borrow().get(&key) {
            watchers.iter().for_each(|(_, notify)| notify.notify_one());
        }
    }

    pub(super) fn wake_where(&self, matches: impl Fn(PartitionKey) -> bool) {
        let keys: Vec<_> = self.0.borrow().keys().copied().filter(|key| matches(*key)).collect();
        keys.into_iter().for_each(|key| self.wake(key));
    }
}
