//! A record of any schema as JSON. `docs/stef.md` describes the form.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;

use super::plan::{Coding, Node};
use super::{DEPTH_MAX, Field, Invalid, Primitive, Schema, Shape, Type, Value};

pub(super) struct JsonWriter<'a> {
    pub(super) schema: &'a Schema,
    pub(super) nodes: &'a [Node],
    pub(super) out: &'a mut Vec<u8>,
    /// A small record can refer to a large value many times.
    pub(super) end_max: usize,
}

impl<'a> JsonWriter<'a> {
    pub(super) fn write(&mut self, index: u16, value: &Value, depth: usize) -> Result<(), Invalid> {
        if depth > 2 * DEPTH_MAX {
            return Err(Invalid::TOO_DEEP);
        }
        let node = &self.nodes[usize::from(index)];
        match node.coding {
            Coding::Bool => self.put(&(value.bits != 0)),
            Coding::Integer => self.integer(node.element, value.bits),
            Coding::Float => match f64::from_bits(value.bits) {
                f64::INFINITY => self.put("Infinity"),
                f64::NEG_INFINITY => self.put("-Infinity"),
                number if number.is_nan() => self.put("NaN"),
                number => self.put(&number),
            },
            Coding::Text => match (node.element, str::from_utf8(value.bytes())) {
                (Type::Primitive(Primitive::Bytes), _) => self.put(&STANDARD.encode(value.bytes())),
                (_, Ok(text)) => self.put(text),
                (_, Err(_)) => {
                    self.put(&serde_json::json!({"base64": STANDARD.encode(value.bytes())}))
                }
            },
            Coding::Struct | Coding::SharedStruct => {
                self.fields(node, value.resolved(), depth + 1)?
            }
            Coding::Oneof => self.oneof(node, value, depth + 1)?,
            Coding::Array => {
                self.list(*b"[]", &value.parts, |this, part| {
                    this.write(node.children[0], part, depth + 1)
                })?;
            }
            Coding::Multimap => self.list(*b"[]", value.parts.chunks(2), |this, pair| {
                let pair = node.children.iter().zip(pair);
                this.list(*b"[]", pair, |this, (child, part)| this.write(*child, part, depth + 1))
            })?,
        }
        if self.out.len() > self.end_max { Err(Invalid::TOO_LARGE) } else { Ok(()) }
    }

    fn put(&mut self, scalar: &(impl Serialize + ?Sized)) {
        serde_json::to_writer(&mut *self.out, scalar).expect("a scalar can be written to memory");
    }

    fn list<T>(
        &mut self,
        [open, close]: [u8; 2],
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        self.out.push(open);
        for (number, item) in items.into_iter().enumerate() {
            self.out.extend((number > 0).then_some(b','));
            write(self, item)?;
        }
        self.out.push(close);
        Ok(())
    }

    fn integer(&mut self, element: Type, bits: u64) {
        let schema = self.schema;
        let names = match element {
            Type::Primitive(Primitive::Int64) => return self.put(&(bits as i64)),
            Type::Named(index) if let Shape::Enum(names) = &schema.types[index].shape => &names[..],
            _ => &[],
        };
        match names.iter().find(|(_, number)| *number == bits) {
            Some((name, _)) => self.put(name),
            None => self.put(&bits),
        }
    }

    fn definitions(&self, node: &Node) -> &'a [Field] {
        match node.element {
            Type::Named(index) => &self.schema.types[index].fields,
            Type::Primitive(_) => &[],
        }
    }

    fn member(
        &mut self,
        field: &Field,
        child: u16,
        value: &Value,
        depth: usize,
    ) -> Result<(), Invalid> {
        self.put(&field.name);
        self.out.push(b':');
        self.write(child, value, depth)
    }

    fn fields(&mut self, node: &Node, value: &Value, depth: usize) -> Result<(), Invalid> {
        let mut presence = (0..64).map(|bit| value.bits >> bit & 1 == 1);
        let fields = self.definitions(node).iter().zip(&node.children).enumerate();
        let present =
            fields.filter(|(_, (field, _))| !field.is_optional || presence.next() == Some(true));
        self.list(*b"{}", present, |this, (number, (field, child))| {
            this.member(field, *child, value.part(number), depth)
        })
    }

    fn oneof(&mut self, node: &Node, value: &Value, depth: usize) -> Result<(), Invalid> {
        let mut choices = self.definitions(node).iter().zip(&node.children);
        let Some((field, &child)) =
            usize::from(value.choice).checked_sub(1).and_then(|it| choices.nth(it))
        else {
            self.put(&());
            return Ok(());
        };
        let chosen = if self.nodes[usize::from(child)].coding == Coding::Oneof {
            value.part(0)
        } else {
            value
        };
        self.list(*b"{}", [()], |this, ()| this.member(field, child, chosen, depth))
    }
}
