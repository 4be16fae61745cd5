//! `/api/broker` and `/api/actuator`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{Api, NODE_ID, metrics};
use crate::api::HostPort;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/broker/info", get(broker_info))
        .route("/broker/health", get(broker_health))
        .route("/actuator/health", get(actuator_health))
        .route("/actuator/info", get(actuator_info))
        .route("/actuator/prometheus", get(metrics::scrape))
}

async fn broker_info(State(api): State<Arc<Api>>, headers: HeaderMap) -> Json<Value> {
    let catalog = api.broker.catalog();
    let reached = || HostPort { host: host(&api, &headers), port: api.node.listening.port() };
    let HostPort { host, port } = api.node.advertised.clone().unwrap_or_else(reached);
    Json(json!({
        "brokerId": NODE_ID,
        "host": host,
        "port": port,
        "version": VERSION,
        "uptimeMs": api.started.elapsed().as_millis() as u64,
        "topicCount": catalog.topics().len(),
        "partitionCount": catalog.partition_count(),
        "leaderCount": catalog.partition_count(),
        "replicaCount": catalog.partition_count(),
        "isController": true,
    }))
}

/// A broker that listens on every address is reached by the name that this client used.
fn host(api: &Api, headers: &HeaderMap) -> String {
    let address = api.node.listening.ip();
    let named = headers.get(header::HOST).filter(|_| address.is_unspecified());
    match named.and_then(|value| Authority::try_from(value.as_bytes()).ok()) {
        Some(authority) => authority.host().trim_matches(['[', ']']).to_owned(),
        None => address.to_string(),
    }
}

async fn broker_health(State(api): State<Arc<Api>>) -> (StatusCode, Json<Value>) {
    let (status, mut body) = actuator_health(State(api)).await;
    body["broker"] = json!(if status.is_success() { "CONNECTED" } else { "DISCONNECTED" });
    (status, body)
}

async fn actuator_health(State(api): State<Arc<Api>>) -> (StatusCode, Json<Value>) {
    match api.broker.health().await {
        Ok(()) => (StatusCode::OK, Json(json!({"status": "UP"}))),
        Err(error) => {
            let body = json!({"status": "DOWN", "message": error.to_string()});
            (StatusCode::SERVICE_UNAVAILABLE, Json(body))
        }
    }
}

async fn actuator_info() -> Json<Value> {
    let description = env!("CARGO_PKG_DESCRIPTION");
    Json(json!({"app": {"name": "StreamFlow", "description": description, "version": VERSION}}))
}
