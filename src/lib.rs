//! StreamFlow is an event broker whose every acknowledgement means "on the device".
//!
//! With `default-features = false` this crate is the client alone.

pub mod client;
pub mod proto;
pub mod record;
pub mod wire;

#[cfg(feature = "server")]
pub mod api;
#[cfg(feature = "server")]
pub mod broker;
#[cfg(feature = "server")]
mod decode;
#[cfg(feature = "server")]
mod generated;
#[cfg(feature = "server")]
pub mod runtime;
#[cfg(feature = "server")]
pub mod stef;
#[cfg(feature = "server")]
pub mod storage;

#[cfg(feature = "server")]
pub mod bench;
#[cfg(feature = "server")]
pub mod cli;

#[cfg(test)]
mod testing;
