//! The ways in. An adapter decodes a request, calls the [`Broker`](crate::broker::Broker) and
//! encodes the answer, and holds no broker logic of its own.

mod connection;
mod frames;
mod listener;
mod native;
mod rest;

pub use listener::serve_binary;
pub use rest::{HTTP_CONNECTIONS_MAX, serve_http};
