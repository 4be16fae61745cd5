//! The broker's modules that are fuzzed, compiled without the rest of the broker.

#[path = "../../src/stef/mod.rs"]
pub mod stef;
