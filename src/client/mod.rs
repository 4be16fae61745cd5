//! The client: a [`Producer`] and a [`Consumer`] on Tokio, over a pipelined [`Connection`].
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

mod connection;
mod consumer;
mod error;
mod link;
mod producer;

pub use connection::Connection;
pub use consumer::{Consumer, ConsumerConfig, Message, Seek};
pub use error::Error;
pub use producer::{Delivery, NewRecord, Producer, ProducerConfig, Receipt};
