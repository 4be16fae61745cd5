//! The ways in. An adapter decodes a request, calls the [`Broker`](crate::broker::Broker) and
//! encodes the answer, and holds no broker logic of its own.

mod causes;
mod connection;
mod dialect;
mod frames;
mod grpc;
mod kafka;
mod listener;
mod native;
mod node;
mod rest;

pub use grpc::{Grpc, StefTopics};
pub use listener::{Dealer, serve_binary};
pub use node::{HostPort, InvalidHostPort, Node};
pub use rest::{HTTP_CONNECTIONS_MAX, serve_http};
