//! A schema as JSON, which is how the first revision of the handshake describes it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{Definition, Field, Primitive, Schema, Shape, Type};

impl Schema {
    /// Describes a root and the types that it uses. `None` unless the schema has that root.
    pub fn to_json(&self, root: &str) -> Option<Vec<u8>> {
        let (mut structs, mut multimaps) = (Map::new(), Map::new());
        let (mut waiting, mut seen) = (vec![self.root(root)?], BTreeSet::new());
        while let Some(index) = waiting.pop() {
            if !seen.insert(index) {
                continue;
            }
            let Definition { name, shape, fields } = &self.types[index];
            waiting.extend(fields.iter().filter_map(|field| match field.element {
                Type::Named(index) => Some(index),
                Type::Primitive(_) => None,
            }));
            match shape {
                Shape::Enum(_) => {}
                Shape::Multimap => {
                    let part = |index| json!({"type": self.describe_type(&fields[index])});
                    multimaps.insert(name.clone(), json!({"key": part(0), "value": part(1)}));
                }
                _ => drop(structs.insert(name.clone(), self.describe_struct(shape, fields))),
            }
        }
        Some(json!({"structs": structs, "multimaps": multimaps, "main": root}).to_string().into())
    }

    fn describe_struct(&self, shape: &Shape, fields: &[Field]) -> Value {
        let describe_field = |field: &Field| {
            let mut described = self.describe_type(field);
            described["name"] = json!(field.name);
            set_flag(&mut described, "optional", field.is_optional);
            described
        };
        let mut described = json!({"fields": Vec::from_iter(fields.iter().map(describe_field))});
        set_flag(&mut described, "oneof", *shape == Shape::Oneof);
        if let Shape::Struct { is_root, dictionary } = shape {
            set_flag(&mut described, "root", *is_root);
            dictionary.iter().for_each(|name| described["dict"] = json!(name));
        }
        described
    }

    fn describe_type(&self, field: &Field) -> Value {
        let primitive = |primitive| json!({"primitive": number(primitive)});
        let mut element = match field.element {
            Type::Primitive(it) => primitive(it),
            Type::Named(index) => match &self.types[index] {
                // That revision has no enums.
                Definition { shape: Shape::Enum(_), .. } => primitive(Primitive::Uint64),
                Definition { shape: Shape::Multimap, name, .. } => json!({"multimap": name}),
                Definition { name, .. } => json!({"struct": name}),
            },
        };
        field.dictionary.iter().for_each(|name| element["dict"] = json!(name));
        if field.is_array { json!({"array": element}) } else { element }
    }
}

/// A flag that is off is left out.
fn set_flag(object: &mut Value, name: &str, is_on: bool) {
    if is_on {
        object[name] = true.into();
    }
}

fn number(primitive: Primitive) -> u8 {
    match primitive {
        Primitive::Int64 => 0,
        Primitive::Uint64 => 1,
        Primitive::Float64 => 2,
        Primitive::Bool => 3,
        Primitive::String => 4,
        Primitive::Bytes => 5,
    }
}
