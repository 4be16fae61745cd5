//! `grpc.health.v1.Health`. Every service is as healthy as the broker.

use std::time::Duration;

use super::status::{Code, Status};
use super::{Call, service_names};
use crate::proto::health::health_check_response::ServingStatus;
use crate::proto::health::{
    HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse,
};
use crate::runtime;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn check(call: &Call) -> Result<(), Status> {
    let HealthCheckRequest { service } = call.requests.only().await?;
    match status(call, &service).await {
        ServingStatus::ServiceUnknown => {
            Err(Status::new(Code::NotFound, format!("there is no service {service:?}")))
        }
        status => call.responses.send(&response(status)).await,
    }
}

pub(super) async fn list(call: &Call) -> Result<(), Status> {
    let HealthListRequest {} = call.requests.only().await?;
    let response = response(status(call, "").await);
    let names = service_names().into_iter().chain([""]);
    let statuses = names.map(|name| (name.to_owned(), response)).collect();
    call.responses.send(&HealthListResponse { statuses }).await
}

pub(super) async fn watch(call: &Call) -> Result<(), Status> {
    let HealthCheckRequest { service } = call.requests.only().await?;
    let mut sent = None;
    loop {
        let is_last = *call.context.draining.borrow();
        let status = status(call, &service).await;
        if sent.replace(status) != Some(status) {
            call.responses.send(&response(status)).await?;
        }
        if is_last {
            return Err(Status::shutting_down());
        }
        runtime::timeout_at(runtime::now() + WATCH_INTERVAL, call.context.draining()).await;
    }
}

async fn status(call: &Call, service: &str) -> ServingStatus {
    if !service.is_empty() && !service_names().contains(service) {
        return ServingStatus::ServiceUnknown;
    }
    let is_draining = *call.context.draining.borrow();
    match !is_draining && call.broker().health().await.is_ok() {
        true => ServingStatus::Serving,
        false => ServingStatus::NotServing,
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}
