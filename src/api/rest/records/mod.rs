//! `/api/topics/{topic}/records`.

mod read;
mod write;

use std::sync::Arc;

use axum::Router;
use axum::routing::get;

use super::Api;

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new().route("/topics/{topic}/records", get(read::read).post(write::write))
}
