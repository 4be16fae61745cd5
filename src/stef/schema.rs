//! What a schema defines.

use std::sync::{Arc, LazyLock};

use super::column::put_uvarint;
use super::plan::Plan;

/// Types, all of whose references have been resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema {
    /// Dotted, as it was written.
    pub package: String,
    /// In the order in which they were first named.
    pub types: Vec<Definition>,
}

/// A type with a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Definition {
    /// Unique in its schema.
    pub name: String,
    /// What it is.
    pub shape: Shape,
    /// A struct's fields, a oneof's choices, or a multimap's `key` and `value`.
    pub fields: Vec<Field>,
}

/// The kinds of named type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    /// All of its fields.
    Struct {
        /// A stream's records can be of this type.
        is_root: bool,
        /// The dictionary that its values are kept in.
        dictionary: Option<String>,
    },
    /// One of its fields, or none.
    Oneof,
    /// A list of pairs.
    Multimap,
    /// A number, with names for some values.
    Enum(Vec<(String, u64)>),
}

/// A part of a [`Definition`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// Unique in its definition.
    pub name: String,
    /// Its type, or that of its elements.
    pub element: Type,
    /// Whether it is a list.
    pub is_array: bool,
    /// Whether a struct can lack it.
    pub is_optional: bool,
    /// The dictionary that its strings or bytes are kept in.
    pub dictionary: Option<String>,
}

/// What a field holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// A type of STEF's own.
    Primitive(Primitive),
    /// An index into [`Schema::types`].
    Named(usize),
}

/// The types of STEF's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the IDL's keywords")]
pub enum Primitive {
    Bool,
    Int64,
    Uint64,
    Float64,
    String,
    Bytes,
}

impl Schema {
    /// OpenTelemetry's schema, with the roots `Metrics` and `Spans`.
    pub fn otel() -> &'static Arc<Self> {
        static OTEL: LazyLock<Arc<Schema>> = LazyLock::new(|| {
            Schema::parse(include_str!("../../proto/otel.stef")).expect("it is tested").into()
        });
        &OTEL
    }

    /// The names of the structs that a stream can be of.
    pub fn roots(&self) -> impl Iterator<Item = &str> {
        self.types.iter().filter(|it| it.is_root()).map(|root| root.name.as_str())
    }

    pub(super) fn root(&self, name: &str) -> Option<usize> {
        self.types.iter().position(|it| it.is_root() && it.name == name)
    }

    /// How the handshake and a stream's header describe a root: by its structs' numbers of fields.
    pub fn wire_schema(&self, root: &str) -> Option<Vec<u8>> {
        let counts = Plan::new(self, self.root(root)?, None).ok()?.field_counts;
        let mut bytes = Vec::new();
        [counts.len()]
            .iter()
            .chain(&counts)
            .for_each(|&count| put_uvarint(&mut bytes, count as u64));
        Some(bytes)
    }
}

impl Definition {
    pub(super) fn is_root(&self) -> bool {
        matches!(self.shape, Shape::Struct { is_root: true, .. })
    }
}
