//! `/api/schemas`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde::Serialize;

use super::Api;
use super::error::{ApiError, Result};
use super::reply::{self, Room, put};
use super::request::{Name, read_body};
use crate::broker::{Catalog, NewSchema, SCHEMA_BYTES_MAX};

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/schemas", get(list))
        .route("/schemas/{name}", get(describe).put(register).delete(delete))
}

#[derive(Serialize)]
struct Details<'a> {
    name: &'a str,
    format: &'static str,
    roots: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
}

impl<'a> Details<'a> {
    fn new(catalog: &'a Catalog, name: &'a str, text: Option<&'a str>) -> Self {
        let roots = catalog.stef_schema(name).into_iter().flat_map(|schema| schema.roots());
        Self { name, format: "stef", roots: roots.collect(), text }
    }
}

/// Makes the reply twice, so that a request that waits for memory holds none.
async fn reply(api: &Api, body: &impl Serialize) -> Result<Response> {
    let size_bytes = serde_json::to_vec(body).map_err(ApiError::internal)?.len();
    let room = Room::reserve(api, size_bytes).await?;
    let mut out = Vec::with_capacity(size_bytes);
    put(&mut out, body)?;
    Ok(reply::json(room.fill(out)))
}

async fn list(State(api): State<Arc<Api>>) -> Result<Response> {
    let catalog = api.broker.catalog();
    reply(&api, &Vec::from_iter(catalog.schema_names())).await
}

async fn describe(State(api): State<Arc<Api>>, Name(name): Name) -> Result<Response> {
    let catalog = api.broker.catalog();
    reply(&api, &Details::new(&catalog, &name, Some(catalog.schema_text(&name)?))).await
}

/// Any content type will do: a page on another site cannot make a browser send a PUT.
async fn register(
    State(api): State<Arc<Api>>,
    Name(name): Name,
    request: Request,
) -> Result<Response> {
    let (body, _reservation) = read_body(&api, request, SCHEMA_BYTES_MAX).await?;
    let text = String::from_utf8(body).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        ApiError::bad_request(format_args!("line {line} is not UTF-8: save the schema as UTF-8"))
    })?;
    // A parsed schema can be many times its text, so only one at a time is not yet counted.
    let only_schema = api.schema_writer.lock().await;
    let owned_name = name.clone();
    // Even a short text can take long, since each root is expanded into its columns.
    let parsing = tokio::task::spawn_blocking(move || NewSchema::stef(&owned_name, &text));
    let new = parsing.await.map_err(ApiError::internal)??;
    let is_new = api.broker.catalog().schema_text(&name).is_err();
    let catalog = api.broker.put_schema(new).await?;
    drop(only_schema);
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, reply(&api, &Details::new(&catalog, &name, None)).await?).into_response())
}

async fn delete(State(api): State<Arc<Api>>, Name(name): Name) -> Result<StatusCode> {
    api.broker.delete_schema(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
