//! A root's tree of columns, as one sender writes it.
//!
//! A type that is used twice gets columns of its own each time, unless it is among its own
//! ancestors: then it shares theirs.

use std::collections::BTreeMap;

use super::labels::LabelPlan;
use super::{DEPTH_MAX, Field, Primitive, Schema, Shape, StefError, Type};

const COLUMNS_MAX: usize = 4096;
pub(super) const TOO_MANY_COLUMNS: &str = "a root may have 4,096 columns, nested 100 deep";

/// How a column is coded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coding {
    Bool,
    Integer,
    Float,
    Text,
    Struct,
    SharedStruct,
    Oneof,
    Array,
    Multimap,
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) coding: Coding,
    /// For an array, that of its elements.
    pub(super) element: Type,
    /// The nodes of the fields that the sender has.
    pub(super) children: Box<[u16]>,
    /// The size of a oneof's choice.
    pub(super) choice_bits: u8,
    /// A bit for each of those that is optional.
    pub(super) optional_mask: u64,
    pub(super) dictionary: Option<u16>,
    pub(super) labels: Option<LabelPlan>,
    /// The index after its last descendant.
    pub(super) end: u16,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Depth first, which is the order of the columns in a frame.
    pub(super) nodes: Vec<Node>,
    pub(super) dictionary_count: usize,
    /// Of each struct and oneof, in the order in which they are first met.
    pub(super) field_counts: Vec<usize>,
}

struct Planner<'a> {
    schema: &'a Schema,
    plan: Plan,
    senders_counts: Option<std::slice::Iter<'a, u64>>,
    counts_by_type: BTreeMap<usize, usize>,
    /// By name, and by the struct whose values it keeps.
    dictionaries: BTreeMap<(&'a str, Option<usize>), u16>,
    /// The type of each ancestor, whether it is an array of that, and its node.
    ancestors: Vec<(Type, bool, u16)>,
}

impl Plan {
    /// A sender with an earlier version of the schema has fewer fields, and lists how many.
    pub(super) fn new(
        schema: &Schema,
        root: usize,
        senders_counts: Option<&[u64]>,
    ) -> Result<Self, StefError> {
        let mut planner = Planner {
            schema,
            plan: Self::default(),
            senders_counts: senders_counts.map(<[u64]>::iter),
            counts_by_type: BTreeMap::new(),
            dictionaries: BTreeMap::new(),
            ancestors: Vec::new(),
        };
        planner.add(Type::Named(root), false, None)?;
        if planner.senders_counts.is_some_and(|left| left.len() > 0) {
            return Err(StefError::Incompatible("it has more structs".to_owned()));
        }
        if planner.plan.nodes[0].children.is_empty() {
            return Err(StefError::Incompatible("its root has no fields".to_owned()));
        }
        let nodes = &mut planner.plan.nodes;
        (0..nodes.len())
            .for_each(|index| nodes[index].labels = LabelPlan::of(&nodes[index], nodes));
        Ok(Self { dictionary_count: planner.dictionaries.len(), ..planner.plan })
    }
}

impl<'a> Planner<'a> {
    fn add(
        &mut self,
        element: Type,
        is_array: bool,
        dictionary: Option<&'a str>,
    ) -> Result<u16, StefError> {
        if let Some((.., node)) =
            self.ancestors.iter().find(|it| (it.0, it.1) == (element, is_array))
        {
            return Ok(*node);
        }
        if self.plan.nodes.len() == COLUMNS_MAX || self.ancestors.len() == DEPTH_MAX {
            return Err(StefError::Limit(TOO_MANY_COLUMNS));
        }
        let (coding, fields, kept_in) = match element {
            _ if is_array => (Coding::Array, &[][..], None),
            Type::Primitive(Primitive::Bool) => (Coding::Bool, &[][..], None),
            Type::Primitive(Primitive::Int64 | Primitive::Uint64) => {
                (Coding::Integer, &[][..], None)
            }
            Type::Primitive(Primitive::Float64) => (Coding::Float, &[][..], None),
            Type::Primitive(_) => (Coding::Text, &[][..], dictionary.map(|name| (name, None))),
            Type::Named(index) => match &self.schema.types[index].shape {
                Shape::Enum(_) => (Coding::Integer, &[][..], None),
                Shape::Multimap => (Coding::Multimap, &self.schema.types[index].fields[..], None),
                Shape::Oneof => (Coding::Oneof, self.senders_fields(index)?, None),
                Shape::Struct { dictionary: None, .. } => {
                    (Coding::Struct, self.senders_fields(index)?, None)
                }
                Shape::Struct { dictionary: Some(name), .. } => (
                    Coding::SharedStruct,
                    self.senders_fields(index)?,
                    Some((name.as_str(), Some(index))),
                ),
            },
        };
        let (index, next_dictionary) = (self.plan.nodes.len(), self.dictionaries.len() as u16);
        let optional = fields.iter().take(64).enumerate().filter(|(_, field)| field.is_optional);
        self.plan.nodes.push(Node {
            coding,
            element,
            children: Box::default(),
            choice_bits: (fields.len() + 1).ilog2() as u8 + 1,
            optional_mask: optional.fold(0, |mask, (bit, _)| mask | 1 << bit),
            dictionary: kept_in
                .map(|name| *self.dictionaries.entry(name).or_insert(next_dictionary)),
            labels: None,
            end: 0,
        });

        self.ancestors.push((element, is_array, index as u16));
        let children = match is_array {
            true => Box::from([self.add(element, false, dictionary)?]),
            false => {
                let add = |field: &'a Field| {
                    self.add(field.element, field.is_array, field.dictionary.as_deref())
                };
                fields.iter().map(add).collect::<Result<_, _>>()?
            }
        };
        self.ancestors.pop();
        let end = self.plan.nodes.len() as u16;
        (self.plan.nodes[index].children, self.plan.nodes[index].end) = (children, end);
        Ok(index as u16)
    }

    fn senders_fields(&mut self, index: usize) -> Result<&'a [Field], StefError> {
        let definition = &self.schema.types[index];
        if let Some(&count) = self.counts_by_type.get(&index) {
            return Ok(&definition.fields[..count]);
        }
        let (name, own_count) = (&definition.name, definition.fields.len());
        let count = match self.senders_counts.as_mut().map(Iterator::next) {
            None => own_count,
            Some(Some(&count)) if count <= own_count as u64 => count as usize,
            Some(Some(count)) => {
                return Err(StefError::Incompatible(format!(
                    "it has {count} fields in {name}, which has {own_count} here"
                )));
            }
            Some(None) => return Err(StefError::Incompatible(format!("it lacks {name}"))),
        };
        self.counts_by_type.insert(index, count);
        self.plan.field_counts.push(count);
        Ok(&definition.fields[..count])
    }
}
