//! Which offsets the consumer groups have committed.

use std::collections::BTreeMap;

use super::records::Key;

#[derive(Default)]
pub struct Commits {
    /// Every commit has a higher offset than any before it, so that each can be told apart.
    last_offset: i64,
    /// By group and partition.
    offsets: BTreeMap<(&'static str, Key), Offsets>,
}

#[derive(Default)]
struct Offsets {
    promised: Option<i64>,
    /// Those sent since the promised one.
    asked: Vec<i64>,
}

impl Commits {
    /// The offset to commit next.
    pub fn intend(&mut self, group: &'static str, key: Key) -> i64 {
        self.last_offset += 1;
        self.offsets.entry((group, key)).or_default().asked.push(self.last_offset);
        self.last_offset
    }

    /// The broker acknowledged or returned `offset`.
    pub fn show(&mut self, group: &'static str, key: Key, offset: Option<i64>) {
        let Offsets { promised, asked } = self.offsets.entry((group, key)).or_default();
        assert!(
            offset == *promised || offset.is_some_and(|offset| asked.contains(&offset)),
            "group {group} has {offset:?} for {key:?}, after {promised:?} and then {asked:?}"
        );
        *promised = offset;
        asked.retain(|&other| Some(other) > offset);
    }
}
