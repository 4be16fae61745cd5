//! The schemas that users register. The catalog's log has their text, and memory has them parsed.

use std::sync::Arc;

use imbl::OrdMap;

use super::catalog::unreadable;
use super::error::{Result, excerpt};
use super::topic::is_name;
use super::{Broker, BrokerError, Catalog, Settings};
use crate::stef;

/// The most text that one schema may have.
pub const SCHEMA_BYTES_MAX: usize = 256 << 10;
const SCHEMAS_MAX: usize = 1000;

/// The first byte of a stored schema names the language of the rest.
const STEF_LANGUAGE: u8 = 1;

/// Why a schema cannot be registered, found or deleted.
#[derive(Debug, thiserror::Error)]
pub enum SchemaError {
    /// The name breaks the rules.
    #[error(
        "{0:?} is not a schema name: use 1 to 249 letters, digits, dots, underscores and hyphens, \
         other than \".\" and \"..\""
    )]
    InvalidName(Arc<str>),
    /// The text is above [`SCHEMA_BYTES_MAX`].
    #[error("a schema may have at most {} KiB of text", SCHEMA_BYTES_MAX >> 10)]
    TooLarge,
    /// The text is not a schema.
    #[error("the text is not a STEF schema: {0}")]
    Invalid(#[from] stef::IdlError),
    /// There is no such schema.
    #[error("schema {0:?} does not exist")]
    Unknown(Arc<str>),
    /// The change was not stored.
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

/// A schema that has been checked, and is ready to be registered.
#[derive(Clone, Debug)]
pub struct NewSchema {
    pub(super) name: Arc<str>,
    text: String,
    parsed: Arc<stef::Schema>,
}

impl NewSchema {
    /// Parses the text of a `.stef` file, which takes too long for a shard's thread.
    pub fn stef(name: &str, text: &str) -> Result<Self, SchemaError> {
        if !is_name(name) {
            return Err(SchemaError::InvalidName(excerpt(name)));
        }
        if text.len() > SCHEMA_BYTES_MAX {
            return Err(SchemaError::TooLarge);
        }
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let parsed = Arc::new(stef::Schema::parse(text)?);
        Ok(Self { name: name.into(), text: text.to_owned(), parsed })
    }

    /// The value of its record in the catalog's log.
    pub(super) fn encode(&self) -> Vec<u8> {
        [&[STEF_LANGUAGE], self.text.as_bytes()].concat()
    }
}

/// The catalog's schemas.
#[derive(Clone, Debug, Default)]
pub(super) struct Schemas {
    texts: OrdMap<Arc<str>, Arc<str>>,
    text_bytes: usize,
    /// Records do not fill this in, so that neither a shard nor a replay parses what it applies.
    stef: OrdMap<Arc<str>, Arc<stef::Schema>>,
}

impl Schemas {
    /// Takes in one record of the catalog's log.
    pub(super) fn apply(&mut self, name: &str, value: Option<&[u8]>) -> Result<()> {
        let text = value.map(decode).transpose()?;
        self.stef.remove(name);
        self.text_bytes -= self.texts.remove(name).map_or(0, |old| old.len());
        if let Some(text) = text {
            self.text_bytes += text.len();
            self.texts.insert(name.into(), text.into());
        }
        Ok(())
    }

    /// Adds the parsed form of a schema whose record has been applied.
    pub(super) fn adopt(&mut self, schema: NewSchema) {
        self.stef.insert(schema.name, schema.parsed);
    }

    /// Parses what a replay has left. A schema that fails is no reason to keep the topics offline.
    pub(super) fn parse_all(&mut self) {
        for (name, text) in &self.texts {
            match stef::Schema::parse(text) {
                Ok(parsed) => drop(self.stef.insert(name.clone(), Arc::new(parsed))),
                Err(error) => tracing::error!("schema {name:?} must be registered again: {error}"),
            }
        }
    }

    /// A replacement that is no larger always fits, even if `--memory` has been lowered.
    fn check_room(&self, new: &NewSchema, settings: &Settings) -> Result<()> {
        let old_bytes = self.texts.get(&new.name).map(|old| old.len());
        if old_bytes.is_none() && self.texts.len() >= SCHEMAS_MAX {
            return Err(BrokerError::NoRoom("the broker has its limit of 1000 schemas"));
        }
        let added_bytes = new.text.len().saturating_sub(old_bytes.unwrap_or(0));
        if added_bytes > settings.schema_text_bytes_max.saturating_sub(self.text_bytes) {
            return Err(BrokerError::NoRoom(
                "the memory for schemas is used up: delete some, or raise --memory",
            ));
        }
        Ok(())
    }
}

fn decode(value: &[u8]) -> Result<&str> {
    match value {
        [STEF_LANGUAGE, text @ ..] => str::from_utf8(text).map_err(unreadable),
        _ => Err(unreadable("it has a schema in an unknown language")),
    }
}

impl Catalog {
    /// The names of the registered schemas, in order.
    pub fn schema_names(&self) -> impl Iterator<Item = &str> {
        self.schemas.texts.keys().map(|name| &**name)
    }

    /// The text that a schema was registered with.
    pub fn schema_text(&self, name: &str) -> Result<&str, SchemaError> {
        let text = self.schemas.texts.get(name).map(|text| &**text);
        text.ok_or_else(|| SchemaError::Unknown(excerpt(name)))
    }

    /// The registered STEF schema with that name.
    pub fn stef_schema(&self, name: &str) -> Option<&Arc<stef::Schema>> {
        self.schemas.stef.get(name)
    }

    /// The registered STEF schemas, by name.
    pub fn stef_schemas(&self) -> impl Iterator<Item = (&str, &Arc<stef::Schema>)> {
        self.schemas.stef.iter().map(|(name, schema)| (&**name, schema))
    }
}

impl Broker {
    /// Registers a schema durably, in place of any of its name. Returns the catalog that results.
    pub async fn put_schema(&self, new: NewSchema) -> Result<Arc<Catalog>> {
        let catalog = self.change_catalog(|catalog, settings, change| {
            catalog.schemas.check_room(&new, settings)?;
            change.put_schema(new);
            Ok(())
        });
        catalog.await
    }

    /// Deletes a schema, durably.
    pub async fn delete_schema(&self, name: &str) -> Result<(), SchemaError> {
        self.catalog().schema_text(name)?;
        let name = name.to_owned();
        let catalog = self.change_catalog(move |_, _, change| {
            change.delete_schema(&name);
            Ok(())
        });
        Ok(catalog.await.map(drop)?)
    }
}
