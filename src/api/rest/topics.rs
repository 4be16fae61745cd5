//! `/api/topics`.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;

use super::error::ApiError;
use crate::broker::{Broker, NewTopic};

pub(super) fn routes() -> Router<Broker> {
    Router::new().route("/topics", post(create))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CreateTopic {
    name: String,
    partitions: i64,
    replication_factor: i64,
    #[serde(default)]
    config: BTreeMap<String, String>,
}

async fn create(
    State(broker): State<Broker>,
    Json(body): Json<CreateTopic>,
) -> Result<StatusCode, ApiError> {
    let CreateTopic { name, partitions, replication_factor, config } = body;
    broker
        .create_topic(NewTopic { name, partition_count: partitions, replication_factor, config })
        .await?;
    Ok(StatusCode::CREATED)
}
