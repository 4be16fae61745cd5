//! The STEF destination, from outside.

#[path = "../grpc/client.rs"]
#[allow(dead_code, reason = "the rest is for ingestion")]
mod client;
#[path = "../common/mod.rs"]
mod common;
mod encoder;
mod exporter;
mod refusals;
mod streams;
