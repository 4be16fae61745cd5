//! Reading a schema from STEF's interface definition language.

use std::collections::BTreeMap;

use super::plan::{Plan, TOO_MANY_COLUMNS};
use super::{Definition, Field, Primitive, Schema, Shape, Type};

const IDL_BYTES_MAX: usize = 1 << 20;
const TYPES_MAX: usize = 1024;
const ROOTS_MAX: usize = 16;
/// A struct's changes are told by the bits of one word.
const FIELDS_MAX: usize = 64;
const CHOICES_MAX: usize = 255;
const ENUM_VALUES_MAX: usize = 4096;
const NAME_BYTES_MAX: usize = 255;

const PRIMITIVES: [(&str, Primitive); 6] = [
    ("bool", Primitive::Bool),
    ("int64", Primitive::Int64),
    ("uint64", Primitive::Uint64),
    ("float64", Primitive::Float64),
    ("string", Primitive::String),
    ("bytes", Primitive::Bytes),
];
const KEYWORDS: [&str; 8] =
    ["package", "struct", "oneof", "multimap", "enum", "root", "dict", "optional"];

/// Why some text is not a schema.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct IdlError {
    /// Counts from 1.
    pub line: usize,
    /// What is wrong there.
    pub cause: String,
}

type Result<T> = std::result::Result<T, IdlError>;

impl Schema {
    /// Parses and checks the text of a `.stef` file.
    pub fn parse(idl: &str) -> Result<Self> {
        if idl.len() > IDL_BYTES_MAX {
            return Err(IdlError { line: 1, cause: "a schema may have at most 1 MiB".to_owned() });
        }
        let rest = idl.trim_start_matches('\u{feff}');
        let mut parser =
            Parser { rest, token: "", line: 1, indexes: BTreeMap::new(), types: Vec::new() };
        parser.next();
        let package = parser.package()?;
        while !parser.token.is_empty() {
            parser.definition()?;
        }

        let (mut types, mut lines) = (Vec::new(), Vec::new());
        for (name, line, definition) in parser.types {
            types.push(
                definition.ok_or_else(|| IdlError {
                    line,
                    cause: format!("type {name} is not defined"),
                })?,
            );
            lines.push(line);
        }
        let schema = Self { package, types };
        if !(1..=ROOTS_MAX).contains(&schema.roots().count()) {
            let cause = format!("a schema must have 1 to {ROOTS_MAX} structs that are marked root");
            return Err(IdlError { line: 1, cause });
        }
        for (root, _) in schema.types.iter().enumerate().filter(|(_, it)| it.is_root()) {
            if Plan::new(&schema, root, None).is_err() {
                return Err(IdlError { line: lines[root], cause: TOO_MANY_COLUMNS.to_owned() });
            }
        }
        Ok(schema)
    }
}

struct Parser<'a> {
    rest: &'a str,
    /// A word, one other character, or nothing at the end.
    token: &'a str,
    line: usize,
    indexes: BTreeMap<&'a str, usize>,
    /// Each with the line that defines it or, until then, the first that names it.
    types: Vec<(&'a str, usize, Option<Definition>)>,
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

impl<'a> Parser<'a> {
    /// Moves to the next token, and returns the one before.
    fn next(&mut self) -> &'a str {
        let before = self.rest;
        self.rest = self.rest.trim_start();
        while self.rest.starts_with("//") {
            self.rest = self.rest.trim_start_matches(|it| it != '\n' && it != '\r').trim_start();
        }
        self.line += before[..before.len() - self.rest.len()].matches('\n').count();
        let word_bytes = self.rest.len() - self.rest.trim_start_matches(is_in_word).len();
        let token;
        (token, self.rest) =
            self.rest.split_at(word_bytes.max(self.rest.chars().next().map_or(0, char::len_utf8)));
        std::mem::replace(&mut self.token, token)
    }

    fn fail<T>(&self, cause: impl ToString) -> Result<T> {
        Err(IdlError { line: self.line, cause: cause.to_string() })
    }

    fn unexpected<T>(&self, wanted: &str) -> Result<T> {
        match &self.token[..self.token.floor_char_boundary(40)] {
            "" => self.fail(format!("expected {wanted}, but the text ends")),
            found => self.fail(format!("expected {wanted}, but found {found:?}")),
        }
    }

    fn accept(&mut self, token: &str) -> bool {
        self.token == token && !self.next().is_empty()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { self.unexpected(&format!("{token:?}")) }
    }

    fn name(&mut self, wanted: &str) -> Result<&'a str> {
        let is_taken =
            KEYWORDS.contains(&self.token) || PRIMITIVES.iter().any(|(it, _)| *it == self.token);
        if is_taken
            || !self.token.starts_with(char::is_alphabetic)
            || self.token.len() > NAME_BYTES_MAX
        {
            return self.unexpected(wanted);
        }
        Ok(self.next())
    }

    fn package(&mut self) -> Result<String> {
        self.expect("package")?;
        let mut package = self.name("the package's name")?.to_owned();
        while self.accept(".") {
            package.extend([".", self.name("the rest of the package's name")?]);
        }
        Ok(package)
    }

    /// The index of the type that the next word names.
    fn named_type(&mut self, wanted: &str) -> Result<usize> {
        let (line, name) = (self.line, self.name(wanted)?);
        let index = *self.indexes.entry(name).or_insert(self.types.len());
        if index == TYPES_MAX {
            return self.fail(format!("a schema may have at most {TYPES_MAX} types"));
        }
        if index == self.types.len() {
            self.types.push((name, line, None));
        }
        Ok(index)
    }

    fn definition(&mut self) -> Result<()> {
        if !matches!(self.token, "struct" | "oneof" | "multimap" | "enum") {
            return self.unexpected("struct, oneof, multimap or enum");
        }
        let (line, keyword) = (self.line, self.next());
        let index = self.named_type("the type's name")?;
        let (name, _, earlier) = &self.types[index];
        let name = name.to_string();
        if earlier.is_some() {
            return Err(IdlError { line, cause: format!("type {name} is defined twice") });
        }
        let (shape, fields) = match keyword {
            "struct" => (self.struct_modifiers()?, self.fields(FIELDS_MAX)?),
            "oneof" => (Shape::Oneof, self.fields(CHOICES_MAX)?),
            "multimap" => (Shape::Multimap, self.fields(FIELDS_MAX)?),
            _ => (Shape::Enum(self.enum_values()?), Vec::new()),
        };
        let definition = Definition { name, shape, fields };
        let names = || definition.fields.iter().map(|field| field.name.as_str());
        let cause = match definition.shape {
            Shape::Multimap if !names().eq(["key", "value"]) => {
                "a multimap has a key and then a value"
            }
            _ if definition.is_root() && definition.fields.is_empty() => "a root must have a field",
            _ => {
                (self.types[index].1, self.types[index].2) = (line, Some(definition));
                return Ok(());
            }
        };
        Err(IdlError { line, cause: cause.to_owned() })
    }

    fn struct_modifiers(&mut self) -> Result<Shape> {
        let is_root = self.accept("root");
        let dictionary = self.dictionary()?;
        Ok(Shape::Struct { is_root: is_root || self.accept("root"), dictionary })
    }

    fn dictionary(&mut self) -> Result<Option<String>> {
        if !self.accept("dict") {
            return Ok(None);
        }
        self.expect("(")?;
        let name = self.name("the dictionary's name")?;
        self.expect(")").map(|()| Some(name.to_owned()))
    }

    fn fields(&mut self, count_max: usize) -> Result<Vec<Field>> {
        self.expect("{")?;
        let mut fields = Vec::<Field>::new();
        while !self.accept("}") {
            if fields.iter().any(|field| field.name == self.token) {
                return self.fail(format!("field {} is defined twice", self.token));
            }
            if fields.len() == count_max {
                return self.fail(format!("this type may have at most {count_max} fields"));
            }
            fields.push(self.field()?);
        }
        Ok(fields)
    }

    fn field(&mut self) -> Result<Field> {
        let name = self.name("a field's name or \"}\"")?.to_owned();
        let is_array = self.accept("[");
        if is_array {
            self.expect("]")?;
        }
        let element = match PRIMITIVES.iter().find(|(word, _)| self.accept(word)) {
            Some((_, primitive)) => Type::Primitive(*primitive),
            None => Type::Named(self.named_type("the field's type")?),
        };
        let is_number = !matches!(
            element,
            Type::Named(_) | Type::Primitive(Primitive::String | Primitive::Bytes)
        );
        if is_number && self.token == "dict" {
            return self.fail("a number or a bool cannot have a dictionary");
        }
        let dictionary = self.dictionary()?;
        Ok(Field { name, element, is_array, is_optional: self.accept("optional"), dictionary })
    }

    fn enum_values(&mut self) -> Result<Vec<(String, u64)>> {
        self.expect("{")?;
        let mut values = Vec::new();
        while !self.accept("}") {
            if values.len() == ENUM_VALUES_MAX {
                return self.fail(format!("an enum may have at most {ENUM_VALUES_MAX} values"));
            }
            let name = self.name("a value's name or \"}\"")?.to_owned();
            self.expect("=")?;
            let Some(number) = number(self.token) else { return self.unexpected("a whole number") };
            self.next();
            values.push((name, number));
        }
        Ok(values)
    }
}

/// In Go's notation, where a leading zero alone means octal.
fn number(token: &str) -> Option<u64> {
    let digits = token.replace('_', "").to_ascii_lowercase();
    let prefixes = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8), ("", 10)];
    let split =
        |(prefix, radix)| Some((digits.strip_prefix(prefix).filter(|it| !it.is_empty())?, radix));
    let (digits, radix) = prefixes.into_iter().find_map(split)?;
    u64::from_str_radix(digits, radix).ok()
}
