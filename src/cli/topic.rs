//! `streamflow topic`: topics, through the REST API.

use std::collections::BTreeMap;

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, value_parser};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Method;

use super::http::{Api, UNEXPECTED_REPLY};
use super::print_line;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Create a topic
    Create {
        /// Letters, digits, dots, underscores and hyphens
        topic: String,
        /// How many partitions the topic has
        #[arg(short, long, value_name = "N", default_value_t = 3)]
        #[arg(value_parser = value_parser!(u32).range(1..))]
        partitions: u32,
        /// How many nodes keep each partition
        #[arg(long, value_name = "N", default_value_t = 1)]
        #[arg(value_parser = value_parser!(u32).range(1..))]
        replication_factor: u32,
        /// A topic setting, such as max.message.bytes=2000000; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
        config: Vec<(String, String)>,
    },
    /// Print the name of every topic
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show a topic's settings and partitions
    Describe {
        /// The topic's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        topic: String,
        /// Print the REST API's JSON
        #[arg(long)]
        json: bool,
    },
    /// Add partitions to a topic, or change its settings
    #[command(group = ArgGroup::new("change").required(true).multiple(true))]
    Alter {
        /// The topic's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        topic: String,
        /// How many partitions the topic is to have
        #[arg(short, long, value_name = "N", group = "change")]
        partitions: Option<u32>,
        /// A topic setting, such as retention.ms=604800000; may be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting, group = "change")]
        config: Vec<(String, String)>,
        /// A topic setting to put back to its default; may be repeated
        #[arg(long, value_name = "NAME", group = "change")]
        reset: Vec<String>,
    },
    /// Delete the oldest records of a topic, for good
    #[command(group = ArgGroup::new("extent").required(true))]
    Trim {
        /// The topic's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        topic: String,
        /// Only in this partition
        #[arg(short, long, value_name = "N")]
        partition: Option<u32>,
        /// Delete the records before this offset
        #[arg(long, value_name = "OFFSET", group = "extent", requires = "partition")]
        before: Option<u64>,
        /// Delete all records
        #[arg(long, group = "extent")]
        all: bool,
    },
    /// Delete a topic and all its records, for good
    Delete {
        /// The topic's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        topic: String,
    },
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

pub(super) fn run(Args { action, api }: Args) -> anyhow::Result<()> {
    match action {
        Action::Create { topic, partitions, replication_factor, config } => {
            let body = json!({
                "name": topic,
                "partitions": partitions,
                "replicationFactor": replication_factor,
                "config": BTreeMap::from_iter(config),
            });
            api.call(Method::POST, &["topics"], Some(body))?;
            print_line(format_args!("Created topic {topic}."))
        }
        Action::List { json } => api.print_names("topics", json),
        Action::Describe { topic, json } => {
            let reply = api.call(Method::GET, &["topics", &topic], None)?;
            if json {
                return print_line(format_args!("{reply:#}"));
            }
            Topic::deserialize(reply).context(UNEXPECTED_REPLY)?.print()
        }
        Action::Alter { topic, partitions, config, reset } => {
            let reset = reset.into_iter().map(|name| (name, None));
            let config = reset.chain(config.into_iter().map(|(name, value)| (name, Some(value))));
            let body = json!({"partitions": partitions, "config": BTreeMap::from_iter(config)});
            api.call(Method::PATCH, &["topics", &topic], Some(body))?;
            print_line(format_args!("Changed topic {topic}."))
        }
        Action::Trim { topic, partition, before, all } => {
            let body = json!({"partition": partition, "beforeOffset": before, "all": all});
            let reply = api.call(Method::POST, &["topics", &topic, "trim"], Some(body))?;
            Topic::deserialize(reply).context(UNEXPECTED_REPLY)?.print()
        }
        Action::Delete { topic } => {
            api.call(Method::DELETE, &["topics", &topic], None)?;
            print_line(format_args!("Deleted topic {topic}."))
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Topic {
    name: String,
    replication_factor: u32,
    total_messages: u64,
    total_bytes: u64,
    #[serde(default)]
    config: BTreeMap<String, Value>,
    partitions: Vec<Partition>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Partition {
    partition_id: u32,
    leader: i32,
    start_offset: i64,
    end_offset: i64,
    log_size: u64,
}

impl Topic {
    fn print(&self) -> anyhow::Result<()> {
        let mut lines = vec![
            format!("Topic:              {}", self.name),
            format!("Partitions:         {}", self.partitions.len()),
            format!("Replication factor: {}", self.replication_factor),
            format!("Records:            {}", self.total_messages),
            format!("Size:               {}", ByteSize(self.total_bytes)),
        ];
        for (name, value) in &self.config {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            lines.push(format!("Config:             {name}={value}"));
        }
        lines.push("\nPARTITION  LEADER         START           END        SIZE".to_owned());
        for Partition { partition_id, leader, start_offset, end_offset, log_size } in
            &self.partitions
        {
            let size = ByteSize(*log_size).to_string();
            lines.push(format!(
                "{partition_id:>9}  {leader:>6}  {start_offset:>12}  {end_offset:>12}  {size:>10}"
            ));
        }
        print_line(lines.join("\n"))
    }
}
