//! `/api/consumer-groups`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use serde::{Deserialize, Serialize};

use super::Api;
use super::error::{ApiError, Result};
use super::reply::{self, Room, put};
use super::request::{Name, Parsed};
use crate::broker::{
    BrokerError, GroupDescription, GroupOffset, GroupState, MemberDescription, OffsetQuery,
    OffsetReset, PartitionRef, Topic,
};

/// Roughly what a group, a member or a partition adds to a reply.
const ITEM_BYTES: usize = 128;

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/consumer-groups", get(list))
        .route("/consumer-groups/{group}", get(describe).delete(delete))
        .route("/consumer-groups/{group}/reset", post(reset))
}

/// The reply that `write` makes, of about `item_count` items.
async fn reply_with(
    api: &Api,
    item_count: usize,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()> + Send + 'static,
) -> Result<Response> {
    let job = move || {
        let mut out = Vec::new();
        write(&mut out).map(|()| out)
    };
    let out = api.convert(item_count * ITEM_BYTES, job).await?;
    Ok(reply::json(Room::reserve(api, out.len()).await?.fill(out)))
}

async fn list(State(api): State<Arc<Api>>) -> Result<Response> {
    let _turn = api.group_reader.lock().await;
    let ids = api.broker.group_ids().await?;
    reply_with(&api, ids.len(), move |out| put(out, &Vec::from_iter(ids.iter().map(|id| &**id))))
        .await
}

async fn describe(State(api): State<Arc<Api>>, Name(id): Name) -> Result<Response> {
    let _turn = api.group_reader.lock().await;
    let group = api.broker.describe_group(&id).await?;
    let item_count = group.members.len() + group.offsets.len();
    reply_with(&api, item_count, move |out| put(out, &Details::of(&group))).await
}

async fn delete(State(api): State<Arc<Api>>, Name(id): Name) -> Result<StatusCode> {
    api.broker.delete_group(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Details<'a> {
    group_id: &'a str,
    state: &'static str,
    member_count: usize,
    members: Vec<&'a str>,
    partition_assignment: BTreeMap<&'a str, BTreeSet<u32>>,
    generation_id: i32,
    lag: i64,
    offsets: Vec<Progress<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress<'a> {
    topic: &'a str,
    partition: u32,
    committed_offset: Option<i64>,
    start_offset: i64,
    end_offset: i64,
    lag: i64,
    member: Option<&'a str>,
}

impl<'a> Details<'a> {
    fn of(group: &'a GroupDescription) -> Self {
        let holdings = |member: &'a MemberDescription| held(member).map(|key| (key, &*member.id));
        let holders: BTreeMap<_, _> = group.members.iter().flat_map(holdings).collect();
        let progress = |offset: &'a GroupOffset| Progress {
            topic: &offset.topic.name,
            partition: offset.partition,
            committed_offset: offset.committed,
            start_offset: offset.status.start_offset,
            end_offset: offset.status.end_offset,
            lag: offset.lag(),
            member: holders.get(&(&*offset.topic.name, offset.partition)).copied(),
        };
        let mut offsets: Vec<_> = group.offsets.iter().map(progress).collect();
        offsets.sort_by_key(|offset| (offset.topic, offset.partition));
        let numbers = |member| held(member).map(|(_, partition)| partition).collect();
        Self {
            group_id: &group.id,
            state: match group.state {
                GroupState::Empty => "EMPTY",
                GroupState::Rebalancing => "PREPARING_REBALANCE",
                GroupState::Assigning => "COMPLETING_REBALANCE",
                GroupState::Stable => "STABLE",
            },
            member_count: group.members.len(),
            members: group.members.iter().map(|member| &*member.id).collect(),
            partition_assignment: group.members.iter().map(|m| (&*m.id, numbers(m))).collect(),
            generation_id: group.generation,
            lag: offsets.iter().map(|offset| offset.lag).sum(),
            offsets,
        }
    }
}

fn held(member: &MemberDescription) -> impl Iterator<Item = (&str, u32)> {
    member.topics.iter().flat_map(|(topic, partitions)| {
        partitions.iter().map(move |&(partition, ())| (&**topic, partition))
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "the reset, as an object")]
struct Reset {
    to: Place,
    topic: Option<String>,
    partitions: Option<BTreeSet<i32>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Earliest,
    Latest,
    Offset(i64),
    Timestamp(i64),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Moved<'a> {
    topic: &'a str,
    partition: i32,
    committed_offset: i64,
}

/// A topic, and a number that may be one of its partitions'.
type Chosen = (Arc<Topic>, i32);

async fn reset(
    State(api): State<Arc<Api>>,
    Name(id): Name,
    Parsed(body): Parsed<Reset>,
) -> Result<Response> {
    let to = match body.to {
        Place::Earliest => OffsetReset::Query(OffsetQuery::Start),
        Place::Latest => OffsetReset::Query(OffsetQuery::End),
        Place::Timestamp(time_ms) => OffsetReset::Query(OffsetQuery::Time(time_ms)),
        Place::Offset(offset) => OffsetReset::Offset(offset),
    };
    let _turn = api.group_reader.lock().await;
    let chosen = choose(&api, &id, body).await?;
    let partitions = chosen.iter().map(|(topic, number)| topic.partition(*number));
    let partitions: Vec<_> = partitions.collect::<Result<_, _>>()?;
    let offsets = match api.broker.reset_offsets(&id, partitions.clone(), to).await {
        Ok(offsets) => offsets,
        Err(error) => return Err(explain(&api, error, &chosen, partitions).await),
    };
    reply_with(&api, offsets.len(), move |out| {
        let moved = chosen.iter().zip(offsets).map(|((topic, partition), committed_offset)| {
            Moved { topic: &topic.name, partition: *partition, committed_offset }
        });
        put(out, &Vec::from_iter(moved))
    })
    .await
}

/// The partitions that a reset is about, by topic and number.
async fn choose(api: &Api, id: &str, reset: Reset) -> Result<Vec<Chosen>> {
    let Some(name) = reset.topic else {
        if reset.partitions.is_some() {
            return Err(ApiError::bad_request("partitions needs a topic"));
        }
        let offsets = api.broker.describe_group(id).await?.offsets.into_iter();
        let mut all: Vec<_> = offsets.map(|at| (at.topic, at.partition as i32)).collect();
        all.sort_by(|left, right| (&left.0.name, left.1).cmp(&(&right.0.name, right.1)));
        return Ok(all);
    };
    let topic = api.broker.catalog().topic(&name)?.clone();
    let numbers = reset.partitions.unwrap_or_else(|| (0..topic.partition_count as i32).collect());
    if numbers.is_empty() {
        return Err(ApiError::bad_request("partitions is empty: leave it out to reset them all"));
    }
    Ok(numbers.into_iter().map(|number| (topic.clone(), number)).collect())
}

/// Adds, to an offset that is out of range, which of the partitions lacks it.
async fn explain(
    api: &Api,
    error: BrokerError,
    chosen: &[Chosen],
    partitions: Vec<PartitionRef>,
) -> ApiError {
    if let BrokerError::OffsetOutOfRange { range, .. } = &error
        && let Ok(statuses) = api.broker.partition_statuses(partitions).await
        && let Some(index) = statuses.iter().position(|s| (s.start_offset..s.end_offset) == *range)
    {
        let (topic, number) = &chosen[index];
        return ApiError::from(error).about(format!("partition {number} of {:?}", topic.name));
    }
    error.into()
}
