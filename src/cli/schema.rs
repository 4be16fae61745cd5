//! `streamflow schema`: registered schemas, through the REST API.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::builder::NonEmptyStringValueParser;
use ureq::http::Method;

use super::http::{Api, UNEXPECTED_REPLY};
use super::print_line;
use crate::broker::{SCHEMA_BYTES_MAX, SchemaError};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Register a STEF schema, or replace the one with that name
    Put {
        /// Letters, digits, dots, underscores and hyphens
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// A .stef file, or - for standard input
        file: PathBuf,
    },
    /// Print the name of every registered schema
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a schema's text
    Show {
        /// The schema's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// Print the REST API's JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete a schema. The records that were stored with it stay
    Delete {
        /// The schema's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
}

pub(super) fn run(Args { action, api }: Args) -> anyhow::Result<()> {
    match action {
        Action::Put { name, file } => {
            let text = read(&file).with_context(|| format!("cannot read {}", file.display()))?;
            ensure!(text.len() <= SCHEMA_BYTES_MAX, SchemaError::TooLarge);
            let reply = api.send(Method::PUT, &["schemas", &name], "text/plain", text)?;
            let roots: Vec<String> =
                serde_json::from_value(reply["roots"].clone()).context(UNEXPECTED_REPLY)?;
            print_line(format_args!("Registered schema {name}. Roots: {}.", roots.join(", ")))
        }
        Action::List { json } => api.print_names("schemas", json),
        Action::Show { name, json } => {
            let reply = api.call(Method::GET, &["schemas", &name], None)?;
            if json {
                return print_line(format_args!("{reply:#}"));
            }
            let text = reply["text"].as_str().context(UNEXPECTED_REPLY)?;
            print_line(text.strip_suffix('\n').unwrap_or(text))
        }
        Action::Delete { name } => {
            api.call(Method::DELETE, &["schemas", &name], None)?;
            print_line(format_args!("Deleted schema {name}."))
        }
    }
}

/// Reads no further than it takes to tell that the file is too large.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if file == "-" { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut text = Vec::new();
    input.take(SCHEMA_BYTES_MAX as u64 + 1).read_to_end(&mut text)?;
    Ok(text)
}
