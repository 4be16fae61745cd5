//! Changing one record into the next, from the columns of a frame.

use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::column::{Column, Fault, take_uvarint};
use super::plan::{Coding, Node, Plan};
use super::value::{Shared, Value};
use super::{DEPTH_MAX, MEMORY_BYTES_MAX, Primitive, StefError, Type};

/// Decoding a record cannot be interrupted, and this keeps it to a few milliseconds.
const RECORD_VALUES_MAX: usize = 1 << 18;
const MULTIMAP_PAIRS_MAX: u64 = 1023;
/// Memory is measured again once this much has been allocated, or half of what there was.
const UNMEASURED_BYTES_MIN: usize = 256 << 10;

const TOO_MANY: Fault = &StefError::Limit("a record may change at most 262,144 values");
const TOO_DEEP: Fault = &StefError::Limit("values may be nested at most 100 deep");
const TOO_WIDE: Fault = &StefError::Limit("a multimap may have at most 1,023 pairs");
const TOO_LARGE: Fault =
    &StefError::Limit("the dictionaries and the current record may take at most 32 MiB");
const BAD_REFERENCE: Fault =
    &StefError::Corrupt("a value refers to a dictionary entry that does not exist");
const BAD_CHOICE: Fault = &StefError::Corrupt("a oneof has a choice that the schema does not");
const BAD_SIZES: Fault = &StefError::Corrupt("a frame's columns do not fit in it");

/// All that a stream remembers from one record to the next.
pub(super) struct Decoder {
    pub(super) plan: Plan,
    pub(super) record: Value,
    columns: Vec<Column>,
    dictionaries: Vec<Vec<Value>>,
    measured_bytes: usize,
    /// Allocated since then. Some of it may have been freed.
    unmeasured_bytes: usize,
}

impl Decoder {
    pub(super) fn new(plan: Plan) -> Self {
        let columns = vec![Column::default(); plan.nodes.len()];
        let dictionaries = vec![Vec::new(); plan.dictionary_count];
        Self {
            plan,
            record: Value::default(),
            columns,
            dictionaries,
            measured_bytes: 0,
            unmeasured_bytes: 0,
        }
    }

    pub(super) fn restart_dictionaries(&mut self) {
        self.dictionaries.fill_with(Vec::new);
    }

    pub(super) fn restart_codecs(&mut self) {
        self.columns.fill(Column::default());
    }

    /// Finds the columns in a padded `frame` of `size_bytes`, and returns its number of records.
    pub(super) fn start_frame(&mut self, frame: &[u8], size_bytes: usize) -> Result<u64, Fault> {
        let mut rest = &frame[..size_bytes];
        let record_count = take_uvarint(&mut rest).ok_or(BAD_SIZES)?;
        let table_bytes =
            take_uvarint(&mut rest).filter(|&bytes| bytes <= rest.len() as u64).ok_or(BAD_SIZES)?;
        let (mut sizes, table_start) = (Column::default(), size_bytes - rest.len());
        let (mut start, mut skipped_until) = (table_start + table_bytes as usize, 0);
        sizes.point_at(table_start..start);
        for (index, (column, node)) in self.columns.iter_mut().zip(&self.plan.nodes).enumerate() {
            let length = if index < skipped_until { 0 } else { sizes.compact(frame)? as usize };
            if length == 0 {
                skipped_until = skipped_until.max(node.end.into());
            }
            if length > size_bytes - start {
                return Err(BAD_SIZES);
            }
            column.point_at(start..start + length);
            start += length;
        }
        Ok(record_count)
    }

    /// Returns how many values that took.
    #[inline]
    pub(super) fn next_record(&mut self, frame: &[u8]) -> Result<usize, Fault> {
        let mut pass = Pass {
            frame,
            nodes: &self.plan.nodes,
            columns: &mut self.columns,
            dictionaries: &mut self.dictionaries,
            values_left: RECORD_VALUES_MAX,
            allocated_bytes: 0,
        };
        match &self.plan.nodes[0] {
            root @ Node { coding: Coding::Struct, .. } => {
                pass.fields(0, root, &mut self.record, 1)?
            }
            _ => pass.part(0, &mut self.record, 0)?,
        }
        let mut value_count = RECORD_VALUES_MAX - pass.values_left;
        self.unmeasured_bytes += pass.allocated_bytes;
        if self.unmeasured_bytes > UNMEASURED_BYTES_MIN.max(self.measured_bytes / 2) {
            self.measure()?;
            value_count += self.measured_bytes / size_of::<Value>();
        }
        Ok(value_count)
    }

    /// A record can keep values from before the dictionaries restarted, so only a walk can tell.
    #[cold]
    fn measure(&mut self) -> Result<(), Fault> {
        let mut seen = FxHashSet::default();
        let values = self.dictionaries.iter().flatten().chain([&self.record]);
        let sizes = values.map(|value| size_of::<Value>() + value.heap_bytes(&mut seen));
        (self.measured_bytes, self.unmeasured_bytes) = (sizes.sum(), 0);
        if self.measured_bytes > MEMORY_BYTES_MAX { Err(TOO_LARGE) } else { Ok(()) }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.measured_bytes + self.unmeasured_bytes + self.columns.len() * 128
    }
}

/// The decoding of one record.
struct Pass<'a> {
    frame: &'a [u8],
    nodes: &'a [Node],
    columns: &'a mut [Column],
    dictionaries: &'a mut [Vec<Value>],
    values_left: usize,
    allocated_bytes: usize,
}

impl Pass<'_> {
    #[inline(always)]
    fn spend(&mut self, value_count: usize) -> Result<(), Fault> {
        self.values_left = self.values_left.checked_sub(value_count).ok_or(TOO_MANY)?;
        Ok(())
    }

    /// New parts start as zero. Each counts as a value.
    #[inline(always)]
    fn resize(&mut self, value: &mut Value, length: usize) -> Result<(), Fault> {
        self.spend(length)?;
        if value.parts.len() != length {
            self.change_length(&mut value.parts, length);
        }
        Ok(())
    }

    #[inline(never)]
    fn change_length(&mut self, parts: &mut Vec<Value>, length: usize) {
        let capacity = parts.capacity();
        parts.resize_with(length, Value::default);
        self.allocated_bytes += (parts.capacity() - capacity) * size_of::<Value>();
    }

    /// Inlined, so that each kind of parent has branches of its own for the processor to predict.
    #[inline(always)]
    fn value(&mut self, index: u16, value: &mut Value, depth: usize) -> Result<(), Fault> {
        let (mut index, frame) = (usize::from(index), self.frame);
        let mut node = &self.nodes[index];
        if node.coding == Coding::Oneof {
            let choice =
                self.columns[index].bits(frame, u32::from(node.choice_bits & 15))? as usize;
            if choice != usize::from(value.choice) {
                value.clear();
                value.choice = choice as u8;
            }
            let Some(chosen) = choice.checked_sub(1) else { return Ok(()) };
            index = (*node.children.get(chosen).ok_or(BAD_CHOICE)?).into();
            node = &self.nodes[index];
        }
        match node.coding {
            Coding::Text => self.text(index, node, value),
            Coding::Integer => self.columns[index].integer(frame).map(|bits| value.bits = bits),
            Coding::Float => self.columns[index].float(frame).map(|bits| value.bits = bits),
            Coding::Bool => self.columns[index].bits(frame, 1).map(|bits| value.bits = bits),
            _ if depth >= DEPTH_MAX => Err(TOO_DEEP),
            Coding::Struct => self.fields(index, node, value, depth + 1),
            Coding::SharedStruct => self.shared(index, node, value, depth + 1),
            Coding::Oneof => self.nested_oneof(index as u16, value, depth + 1),
            Coding::Array => self.array(index, node, value, depth + 1),
            Coding::Multimap => self.multimap(index, node, value, depth + 1),
        }
    }

    #[inline(always)]
    fn text(&mut self, index: usize, node: &Node, value: &mut Value) -> Result<(), Fault> {
        let length = self.columns[index].varint(self.frame)?;
        if length >= 0 {
            return self.new_text(index, node, value, length as usize);
        }
        let dictionary = &self.dictionaries[usize::from(node.dictionary.ok_or(BAD_REFERENCE)?)];
        let entry = dictionary.get(!length as usize).ok_or(BAD_REFERENCE)?;
        value.share_text(entry);
        Ok(())
    }

    #[inline(never)]
    fn new_text(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        length: usize,
    ) -> Result<(), Fault> {
        let bytes = self.columns[index].bytes(self.frame, length)?;
        match value.text.as_mut().and_then(Rc::get_mut) {
            Some(old) if old.len() == length => old.copy_from_slice(bytes),
            _ => {
                value.text = (length > 0).then(|| bytes.into());
                self.allocated_bytes += 16 + length;
            }
        }
        // A dictionary can serve both strings and bytes.
        let is_text =
            node.dictionary.is_some() || node.element == Type::Primitive(Primitive::String);
        value.is_utf8 = is_text && (bytes.is_ascii() || str::from_utf8(bytes).is_ok());
        if let Some(dictionary) = node.dictionary.filter(|_| length > 1) {
            let entry =
                Value { text: value.text.clone(), is_utf8: value.is_utf8, ..Value::default() };
            self.dictionaries[usize::from(dictionary)].push(entry);
            self.allocated_bytes += size_of::<Value>();
        }
        Ok(())
    }

    #[inline(never)]
    fn fields(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        depth: usize,
    ) -> Result<(), Fault> {
        let children = &*node.children;
        let mut changed = self.columns[index].bits(self.frame, children.len() as u32)?;
        self.resize(value, children.len())?;
        if node.optional_mask != 0 {
            changed = self.presence(index, node, value, changed)?;
        }
        let parts = &mut value.parts[..children.len()];
        while changed != 0 {
            let field = changed.trailing_zeros() as usize;
            changed &= changed - 1;
            self.value(children[field], &mut parts[field], depth)?;
        }
        Ok(())
    }

    /// Reads which optional fields a struct has, and returns those that are `changed` and there.
    #[inline(never)]
    fn presence(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        mut changed: u64,
    ) -> Result<u64, Fault> {
        let (mut optional, mut was_present) = (node.optional_mask, value.bits);
        value.bits = self.columns[index].bits(self.frame, optional.count_ones())?;
        let mut is_present = value.bits;
        while optional != 0 {
            let field = optional.trailing_zeros() as usize;
            if is_present & 1 == 0 {
                changed &= !(1 << field);
            } else if was_present & 1 == 0 && changed >> field & 1 == 1 {
                value.parts[field].clear();
            }
            (optional, is_present, was_present) =
                (optional & (optional - 1), is_present >> 1, was_present >> 1);
        }
        Ok(changed)
    }

    #[inline(always)]
    fn shared(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        depth: usize,
    ) -> Result<(), Fault> {
        let (column, dictionary) =
            (&mut self.columns[index], usize::from(node.dictionary.unwrap_or_default()));
        if column.bits(self.frame, 1)? == 1 {
            self.new_shared(index, node, value, depth)?;
            self.dictionaries[dictionary]
                .push(Value { shared: value.shared.clone(), ..Value::default() });
            return Ok(());
        }
        // Entries count from 1. Zero stands for none, which reads as the type's zero.
        value.shared = match (column.compact(self.frame)? as usize).checked_sub(1) {
            Some(entry) => {
                self.dictionaries[dictionary].get(entry).ok_or(BAD_REFERENCE)?.shared.clone()
            }
            None => None,
        };
        let height = value.shared.as_ref().map_or(0, |shared| shared.height);
        if depth + height > DEPTH_MAX + 2 { Err(TOO_DEEP) } else { Ok(()) }
    }

    /// A change to a copy of the value that was in this place before.
    #[inline(never)]
    fn new_shared(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        depth: usize,
    ) -> Result<(), Fault> {
        let copied_count = value.shared.as_ref().map_or(1, |shared| shared.value_count);
        self.spend(copied_count)?;
        // The Go library's copy forgets which optional fields were present.
        let mut copy = Value { parts: value.resolved().parts.clone(), ..Value::default() };
        self.fields(index, node, &mut copy, depth)?;
        self.allocated_bytes += (copied_count + 2) * size_of::<Value>();
        value.shared = Some(Rc::new(Shared::new(copy)));
        Ok(())
    }

    #[cold]
    fn nested_oneof(&mut self, child: u16, value: &mut Value, depth: usize) -> Result<(), Fault> {
        self.resize(value, 1)?;
        self.value(child, &mut value.parts[0], depth)
    }

    #[inline(never)]
    fn array(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        depth: usize,
    ) -> Result<(), Fault> {
        let length = self.columns[index].compact(self.frame)? as usize;
        self.resize(value, length)?;
        let child = node.children[0];
        value.parts.iter_mut().try_for_each(|element| self.value(child, element, depth))
    }

    #[inline(never)]
    fn multimap(
        &mut self,
        index: usize,
        node: &Node,
        value: &mut Value,
        depth: usize,
    ) -> Result<(), Fault> {
        let head = self.columns[index].uvarint(self.frame)?;
        if head & 1 == 0 {
            return self.some_values(node, head >> 1, value.parts.as_chunks_mut().0, depth);
        }
        if head >> 1 > MULTIMAP_PAIRS_MAX {
            return Err(TOO_WIDE);
        }
        self.resize(value, head as usize - 1)?;
        let mut pairs = value.parts.as_chunks_mut().0;
        loop {
            if let Some(plan) = node.labels {
                let mut count = 0;
                plan.read(self.frame, self.columns, self.dictionaries, |labels| {
                    count = pairs.iter_mut().map_while(|pair| labels.pair(pair)).count();
                })?;
                pairs = &mut pairs[count..];
            }
            let Some([key, value]) = pairs.split_off_first_mut() else { return Ok(()) };
            self.part(node.children[0], key, depth)?;
            self.part(node.children[1], value, depth)?;
        }
    }

    /// The values of the pairs that have a bit in `changed`.
    #[inline(always)]
    fn some_values(
        &mut self,
        node: &Node,
        mut changed: u64,
        pairs: &mut [[Value; 2]],
        depth: usize,
    ) -> Result<(), Fault> {
        changed &= (1 << pairs.len().min(63)) - 1;
        self.spend(pairs.len().min(63))?;
        loop {
            if let Some(plan) = node.labels {
                plan.read(self.frame, self.columns, self.dictionaries, |labels| {
                    while changed != 0
                        && labels.value(&mut pairs[changed.trailing_zeros() as usize][1]).is_some()
                    {
                        changed &= changed - 1;
                    }
                })?;
            }
            if changed == 0 {
                return Ok(());
            }
            self.part(node.children[1], &mut pairs[changed.trailing_zeros() as usize][1], depth)?;
            changed &= changed - 1;
        }
    }

    /// [`Self::value`], where a copy of it would only crowd a quicker path.
    #[inline(never)]
    fn part(&mut self, index: u16, value: &mut Value, depth: usize) -> Result<(), Fault> {
        self.value(index, value, depth)
    }
}
