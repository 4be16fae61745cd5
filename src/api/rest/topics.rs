//! `/api/topics`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::reply::{self, Room, put};
use super::request::{Name, Parsed};
use super::{Api, NODE_ID};
use crate::broker::{BrokerError, NewTopic, PartitionStatus, Topic, TopicChange};

/// A topic's details are made and sent this many partitions at a time.
const PARTITIONS_PER_PART: u32 = 256;

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/topics", get(list).post(create))
        .route("/topics/{topic}", get(describe).patch(alter).delete(delete))
        .route("/topics/{topic}/trim", post(trim))
}

/// The value of a topic setting, as the text that the broker parses.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct SettingValue(String);

impl TryFrom<Value> for SettingValue {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) => Ok(Self(text)),
            Value::Number(_) | Value::Bool(_) => Ok(Self(value.to_string())),
            _ => Err("expected a string, a number or a boolean"),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a topic, as an object")]
struct Creation {
    name: String,
    partitions: i64,
    replication_factor: i64,
    config: Option<BTreeMap<String, SettingValue>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "the changes, as an object")]
struct Alteration {
    partitions: Option<i64>,
    config: Option<BTreeMap<String, Option<SettingValue>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "what to delete, as an object")]
struct Trimming {
    partition: Option<i32>,
    before_offset: Option<i64>,
    /// Deleting everything is never what a missing field means.
    #[serde(default)]
    all: bool,
}

async fn list(State(api): State<Arc<Api>>) -> Result<Response> {
    let catalog = api.broker.catalog();
    // No name needs escaping, so each takes two quotes and a comma.
    let size_bytes = 2 + catalog.topics().map(|topic| topic.name.len() + 3).sum::<usize>();
    let room = Room::reserve(&api, size_bytes).await?;
    let mut out = Vec::with_capacity(size_bytes);
    put(&mut out, &Vec::from_iter(catalog.topics().map(|topic| &*topic.name)))?;
    Ok(reply::json(room.fill(out)))
}

async fn create(State(api): State<Arc<Api>>, Parsed(body): Parsed<Creation>) -> Result<Response> {
    let new = NewTopic {
        name: body.name,
        partition_count: body.partitions,
        replication_factor: body.replication_factor,
        config: body.config.into_iter().flatten().map(|(name, value)| (name, value.0)).collect(),
    };
    let topic = api.broker.create_topic(new).await?;
    let created = json!({
        "name": *topic.name,
        "partitionCount": topic.partition_count,
        "replicationFactor": topic.replication_factor,
        "partitions": [],
    });
    Ok((StatusCode::CREATED, Json(created)).into_response())
}

async fn describe(State(api): State<Arc<Api>>, Name(name): Name) -> Result<Response> {
    let topic = api.broker.catalog().topic(&name)?.clone();
    Details::reply(api, topic).await
}

async fn alter(
    State(api): State<Arc<Api>>,
    Name(name): Name,
    Parsed(body): Parsed<Alteration>,
) -> Result<Response> {
    let config = body.config.into_iter().flatten();
    let config = config.map(|(name, value)| (name, value.map(|value| value.0))).collect();
    let change = TopicChange { partition_count: body.partitions, config };
    let topic = api.broker.alter_topic(&name, change).await?;
    Details::reply(api, topic).await
}

async fn delete(State(api): State<Arc<Api>>, Name(name): Name) -> Result<StatusCode> {
    api.broker.delete_topic(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn trim(
    State(api): State<Arc<Api>>,
    Name(name): Name,
    Parsed(body): Parsed<Trimming>,
) -> Result<Response> {
    let topic = api.broker.catalog().topic(&name)?.clone();
    let partitions = match body {
        Trimming { partition: Some(partition), before_offset, all }
            if before_offset.is_some() != all =>
        {
            vec![(topic.partition(partition)?, before_offset)]
        }
        Trimming { partition: None, before_offset: None, all: true } => {
            topic.partitions().map(|partition| (partition, None)).collect()
        }
        _ => {
            let cause =
                "give `partition` with `beforeOffset`, or `all: true` with or without `partition`";
            return Err(ApiError::bad_request(cause));
        }
    };
    api.broker
        .delete_records(partitions)
        .await?
        .into_iter()
        .try_for_each(|start| start.map(drop))?;
    Details::reply(api, topic).await
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PartitionDetails {
    partition_id: u32,
    leader: i32,
    replicas: [i32; 1],
    isr: [i32; 1],
    log_size: u64,
    start_offset: i64,
    end_offset: i64,
}

/// Writes a topic's details in parts, so that its memory does not grow with the partitions.
struct Details {
    api: Arc<Api>,
    topic: Arc<Topic>,
    next_partition: u32,
    record_count: i64,
    size_bytes: u64,
}

impl Details {
    async fn reply(api: Arc<Api>, topic: Arc<Topic>) -> Result<Response> {
        let mut details = Self { api, topic, next_partition: 0, record_count: 0, size_bytes: 0 };
        let first = details.next_part().await?;
        if details.is_done() {
            return Ok(reply::json(first));
        }
        let rest = stream::try_unfold(details, async |mut details| {
            if details.is_done() {
                return Ok::<_, ApiError>(None);
            }
            Ok(Some((details.next_part().await?, details)))
        });
        Ok(reply::json(Body::from_stream(stream::iter([Ok(first)]).chain(rest))))
    }

    fn is_done(&self) -> bool {
        self.next_partition == self.topic.partition_count
    }

    async fn next_part(&mut self) -> Result<Bytes> {
        let (broker, topic) = (&self.api.broker, &self.topic);
        let numbers = (self.next_partition..topic.partition_count).take(PARTITIONS_PER_PART as _);
        let partitions = numbers.map(|number| topic.partition(number as i32));
        let statuses = broker.partition_statuses(partitions.collect::<Result<_, _>>()?).await?;
        // The partitions of a deleted topic would pass for empty ones.
        broker.catalog().topic_by_id(topic.id).ok_or(BrokerError::TopicDeleted)?;

        let mut out = Vec::new();
        if self.next_partition == 0 {
            self.put_start(&mut out)?;
        }
        statuses.into_iter().try_for_each(|status| self.put_partition(&mut out, status))?;
        if self.is_done() {
            let Self { record_count, size_bytes, .. } = self;
            let end = format!(r#"],"totalMessages":{record_count},"totalBytes":{size_bytes}}}"#);
            out.extend_from_slice(end.as_bytes());
        }
        Ok(Room::reserve(&self.api, out.len()).await?.fill(out))
    }

    fn put_start(&self, out: &mut Vec<u8>) -> Result<()> {
        let Topic { name, partition_count, replication_factor, config, .. } = &*self.topic;
        out.extend_from_slice(br#"{"name":"#);
        put(out, &&**name)?;
        out.extend_from_slice(br#","partitionCount":"#);
        put(out, partition_count)?;
        out.extend_from_slice(br#","replicationFactor":"#);
        put(out, replication_factor)?;
        out.extend_from_slice(br#","config":"#);
        put(out, &BTreeMap::from_iter(config.notable_values()))?;
        out.extend_from_slice(br#","partitions":["#);
        Ok(())
    }

    fn put_partition(&mut self, out: &mut Vec<u8>, status: PartitionStatus) -> Result<()> {
        let details = PartitionDetails {
            partition_id: self.next_partition,
            leader: NODE_ID,
            replicas: [NODE_ID],
            isr: [NODE_ID],
            log_size: status.size_bytes,
            start_offset: status.start_offset,
            end_offset: status.end_offset,
        };
        if self.next_partition > 0 {
            out.push(b',');
        }
        self.next_partition += 1;
        self.record_count =
            self.record_count.saturating_add(status.end_offset - status.start_offset);
        self.size_bytes += status.size_bytes;
        put(out, &details)
    }
}
