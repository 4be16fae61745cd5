//! One call, as its handler sees it.

use std::cell::Cell;
use std::future::pending;
use std::rc::Rc;

use http::HeaderMap;

use super::Context;
use super::head::Head;
use super::inbox::Inbox;
use super::requests::Requests;
use super::responses::Responses;
use super::status::{Code, Status};
use crate::broker::Broker;
use crate::runtime;

pub(super) struct Call {
    pub(super) context: Context,
    /// The request's headers. They last only until the handler first waits.
    pub(super) metadata: Cell<HeaderMap>,
    pub(super) requests: Requests,
    pub(super) responses: Responses,
}

impl Call {
    pub(super) fn broker(&self) -> &Broker {
        &self.context.grpc.broker
    }

    /// Runs the method that `head` names, and ends the call with its status.
    pub(super) async fn run(
        context: Context,
        head: Head,
        metadata: HeaderMap,
        inbox: Rc<Inbox>,
        responses: Responses,
    ) {
        let Head { route, codec, timeout } = head;
        let (memory, message_bytes_max) = (context.memory.clone(), route.message_bytes_max);
        let requests = Requests { inbox, memory, codec, message_bytes_max };
        let call = Self { context, metadata: metadata.into(), requests, responses };
        let expired = async {
            match timeout {
                Some(timeout) => runtime::sleep(timeout).await,
                None => pending().await,
            }
        };
        let forget_metadata = async {
            call.metadata.take();
            pending().await
        };
        let outcome = tokio::select! {
            biased;
            () = call.responses.cancelled() => Err(Status::cancelled()),
            () = expired => Err(Status::new(Code::DeadlineExceeded, "grpc-timeout has passed")),
            outcome = (route.handler)(&call) => outcome,
            outcome = forget_metadata => outcome,
        };
        call.responses.finish(outcome);
    }
}
