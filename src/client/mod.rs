//! The client: a [`Producer`], a [`Consumer`] and a [`GroupConsumer`] on Tokio, over a pipelined
//! [`Connection`]. [`ingest`] has the producers that speak gRPC.
//!
//! ```no_run
//! use std::time::Duration;
//! use streamflow::client::{Consumer, NewRecord, Producer, Seek};
//!
//! # async fn example() -> Result<(), streamflow::client::Error> {
//! let producer = Producer::connect("127.0.0.1:9092").await?;
//! producer.send("orders", NewRecord::new("2 teas").key("table 4")).await?;
//! producer.close().await?;
//!
//! let mut consumer = Consumer::connect("127.0.0.1:9092").await?;
//! consumer.assign_all("orders", Seek::Start).await?;
//! for message in consumer.poll(100, Duration::from_secs(1)).await? {
//!     println!("{}: {:?}", message.offset, message.value);
//! }
//! # Ok(()) }
//! ```

mod backoff;
mod connection;
mod consumer;
mod error;
pub mod ingest;
mod link;
mod producer;

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

pub use connection::Connection;
pub use consumer::{Consumer, ConsumerConfig, GroupConfig, GroupConsumer, Message, Seek};
pub use error::Error;
pub use producer::{Delivery, NewRecord, Producer, ProducerConfig, Receipt};

/// An id that no other client has. These keys come from the system, whereas an application can
/// seed `fastrand`.
fn random_id() -> u64 {
    RandomState::new().hash_one(SystemTime::now())
}
