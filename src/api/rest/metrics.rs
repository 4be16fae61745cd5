//! `/api/actuator/prometheus`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;

use super::Api;
use super::error::{ApiError, Result};
use super::reply::Room;
use crate::broker::{GroupDescription, GroupOffset};

/// Half of the time that Prometheus gives a scrape by default.
const GROUPS_PATIENCE: Duration = Duration::from_secs(5);
const LAG: &str = "streamflow_consumer_group_lag";
/// Roughly what a group adds to the reply.
const GROUP_BYTES: usize = 128;

pub(super) async fn scrape(State(api): State<Arc<Api>>) -> Result<Response> {
    let (totals, catalog) = (api.broker.totals().await?, api.broker.catalog());
    let text = [
        total("topics", "gauge", "Topics that exist", catalog.topics().len() as u64),
        total("partitions", "gauge", "Partitions of all topics", catalog.partition_count()),
        total("messages", "counter", "Records written", totals.record_count),
        total("bytes", "counter", "Size of the batches written", totals.size_bytes),
    ]
    .concat();

    // The other metrics matter most when something is wrong, so they go out even without these.
    let whole = tokio::time::timeout(GROUPS_PATIENCE, with_groups(&api, text.clone())).await;
    let body = whole.map_err(ApiError::internal).flatten().unwrap_or_else(|error| {
        tracing::warn!("the metrics leave out the consumer groups: {error}");
        text.into()
    });
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body).into_response())
}

fn heading(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n")
}

fn total(subject: &str, kind: &str, help: &str, value: u64) -> String {
    let name = format!("streamflow_{subject}_total");
    format!("{}{name} {value}.0\n", heading(&name, kind, help))
}

async fn with_groups(api: &Api, mut text: String) -> Result<Bytes> {
    let _turn = api.group_reader.lock().await;
    let groups = api.broker.describe_groups().await?;
    let size_bytes = groups.len() * GROUP_BYTES;
    let job = move || {
        text +=
            &total("consumer_groups", "gauge", "Consumer groups that exist", groups.len() as u64);
        if !groups.is_empty() {
            text += &heading(LAG, "gauge", "Records of a topic that a group has yet to commit");
        }
        text.extend(groups.iter().flat_map(lag_lines));
        Ok(text)
    };
    let text = api.convert(size_bytes, job).await?;
    Ok(Room::reserve(api, text.len()).await?.fill(text.into_bytes()))
}

fn lag_lines(group: &GroupDescription) -> impl Iterator<Item = String> {
    // A topic's name has nothing to escape.
    let id = group.id.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    group.offsets.chunk_by(|left, right| left.topic.id == right.topic.id).map(move |offsets| {
        let lag: i64 = offsets.iter().map(GroupOffset::lag).sum();
        format!("{LAG}{{group=\"{id}\",topic=\"{}\"}} {lag}.0\n", offsets[0].topic.name)
    })
}
