//! What `flatc` makes of `proto/*.fbs`. Run `scripts/generate` to refresh the other files here.
#![allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]

#[path = "catalog.rs"]
mod catalog_file;
#[path = "groups.rs"]
mod groups_file;
#[path = "ingest.rs"]
mod ingest_file;
#[path = "storage.rs"]
mod storage_file;

pub(crate) use catalog_file::catalog;
pub(crate) use groups_file::groups;
pub(crate) use ingest_file::ingest;
pub(crate) use storage_file::storage;
