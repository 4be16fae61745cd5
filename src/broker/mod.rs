//! Topics, and the shards that hold their partitions.
//!
//! Every protocol calls the same [`Broker`] handle, which works on any thread and sends one message
//! to each shard that a request involves. A partition belongs to one shard, and only that thread
//! touches it.

mod append;
mod bundle;
mod catalog;
mod check;
mod cleanup;
mod config;
mod controller;
mod error;
mod fetch;
mod groups;
mod handle;
mod ingest;
mod keys;
mod route;
mod schedule;
mod schemas;
mod settings;
mod shard;
mod startup;
mod status;
mod topic;

pub use append::{Appending, Appends};
pub use catalog::Catalog;
pub use check::{CheckReport, check};
pub use config::TopicConfig;
pub use controller::{NewTopic, TopicChange};
pub use error::BrokerError;
pub use fetch::{Fetch, FetchTarget, Fetched, FetchedPartition};
pub use groups::{
    COMMIT_METADATA_BYTES_MAX, ClassicJoin, ClassicJoined, ClassicSync, ClassicSynced, Commit,
    CommitRecord, Committer, GroupDescription, GroupError, GroupListing, GroupOffset, GroupState,
    GroupView, Identity, JoinGroup, Joined, MemberDescription, MemberView, OffsetReset, Profile,
    TopicPartitions,
};
pub use handle::Broker;
pub use ingest::{IngestProducer, IngestSession, Invocation, Round};
pub use keys::KeyHash;
pub use route::{LooseRecord, RoutedOutcomes, RoutedRecords};
pub use schemas::{NewSchema, SCHEMA_BYTES_MAX, SchemaError};
pub use settings::{RequestMemory, Settings, SettingsError};
pub use startup::ShardMain;
pub use status::{FoundOffset, OffsetQuery, Totals};
pub(crate) use topic::check_name as check_topic_name;
pub use topic::{PartitionRef, Topic};

pub use crate::storage::{LEADER_EPOCH, PartitionStatus};
