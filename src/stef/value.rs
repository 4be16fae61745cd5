//! A record, or any part of one.

use std::rc::Rc;

use rustc_hash::FxHashSet;

/// A value of any type. Only the schema says which, and the default is the zero of every type.
///
/// Each record is decoded over the one before, so this keeps its allocations where it can.
#[derive(Clone, Debug, Default)]
pub struct Value {
    /// A bool, a number, or a bit for each optional field that a struct has, in their order.
    pub(super) bits: u64,
    pub(super) text: Option<Rc<[u8]>>,
    pub(super) is_utf8: bool,
    /// A oneof's choice, from 1. What it has chosen is this same value or, if that is a oneof too,
    /// its only part.
    pub(super) choice: u8,
    /// A struct's fields, an array's elements, or a multimap's keys and values in turn.
    pub(super) parts: Vec<Value>,
    /// A struct from a dictionary.
    pub(super) shared: Option<Rc<Shared>>,
}

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) value: Value,
    /// How many values a copy makes.
    pub(super) value_count: usize,
    /// How deep it goes, through other shared values too.
    pub(super) height: usize,
}

impl Shared {
    pub(super) fn new(value: Value) -> Self {
        fn survey(value: &Value) -> (usize, usize) {
            let own = (1, value.shared.as_ref().map_or(1, |shared| shared.height));
            let parts = value.parts.iter().map(survey);
            parts.fold(own, |all, part| (all.0 + part.0, all.1.max(1 + part.1)))
        }
        let (value_count, height) = survey(&value);
        Self { value, value_count, height }
    }
}

/// What stands for a part that has never been written.
struct Zero(Value);

// SAFETY: its only instance holds no `Rc`, and nothing can change it.
unsafe impl Sync for Zero {}

static ZERO: Zero =
    Zero(Value { bits: 0, text: None, is_utf8: false, choice: 0, parts: Vec::new(), shared: None });

impl Value {
    /// Itself, or what it refers to in a dictionary.
    #[inline]
    pub(super) fn resolved(&self) -> &Self {
        self.shared.as_ref().map_or(self, |shared| &shared.value)
    }

    #[inline]
    pub(super) fn part(&self, index: usize) -> &Self {
        self.parts.get(index).unwrap_or(&ZERO.0)
    }

    /// The first fields of a struct.
    #[inline]
    pub(super) fn fields<const N: usize>(&self) -> [&Self; N] {
        std::array::from_fn(|index| self.part(index))
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        self.text.as_deref().unwrap_or_default()
    }

    /// `None` unless it is UTF-8.
    #[inline]
    pub(super) fn utf8(&self) -> Option<&[u8]> {
        (self.is_utf8 || self.text.is_none()).then(|| self.bytes())
    }

    #[inline]
    pub(super) fn is_same_shared(&self, other: &Self) -> bool {
        self.shared.as_ref().map(Rc::as_ptr) == other.shared.as_ref().map(Rc::as_ptr)
    }

    #[inline(always)]
    pub(super) fn share_text(&mut self, entry: &Self) {
        (self.text, self.is_utf8) = (entry.text.clone(), entry.is_utf8);
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        (self.bits, self.choice, self.text, self.shared) = (0, 0, None, None);
        self.parts.clear();
    }

    /// The memory behind it, with its share of each text. Shared values in `seen` are left out.
    pub(super) fn heap_bytes(&self, seen: &mut FxHashSet<*const Shared>) -> usize {
        let text_bytes =
            self.text.as_ref().map_or(0, |text| (16 + text.len()).div_ceil(Rc::strong_count(text)));
        let unseen = self.shared.as_ref().filter(|shared| seen.insert(Rc::as_ptr(shared)));
        let shared_bytes =
            unseen.map_or(0, |shared| 16 + size_of::<Shared>() + shared.value.heap_bytes(seen));
        let parts_bytes: usize = self.parts.iter().map(|part| part.heap_bytes(seen)).sum();
        text_bytes + shared_bytes + parts_bytes + self.parts.capacity() * size_of::<Self>()
    }
}
