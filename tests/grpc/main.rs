//! gRPC and ingestion, from outside, with a client that chooses its own frames.

mod client;
#[path = "../common/mod.rs"]
mod common;
mod floods;
mod ingestion;
mod layer;
