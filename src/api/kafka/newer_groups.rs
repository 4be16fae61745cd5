//! Refuses KIP-848 groups and share groups to librdkafka.
//!
//! Other clients report that a broker does not list these requests. librdkafka looks for another
//! coordinator instead, silently and for ever, so it alone is offered them.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse,
    ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse,
};

use super::Kafka;
use super::call::{Call, Refused};

pub(super) const KEYS: [ApiKey; 2] = [ApiKey::ConsumerGroupHeartbeat, ApiKey::ShareGroupHeartbeat];

impl Kafka<'_> {
    pub(super) async fn refuse_consumer_protocol(
        &self,
        call: &Call<'_>,
        _: ConsumerGroupHeartbeatRequest,
    ) -> Result<(), Refused> {
        let cause = "StreamFlow does not support KIP-848 groups: set group.protocol=classic";
        call.reply(
            &ConsumerGroupHeartbeatResponse::default()
                .with_error_code(ResponseError::UnsupportedVersion.code())
                .with_error_message(Some(cause.into())),
        )
    }

    pub(super) async fn refuse_share_group(
        &self,
        call: &Call<'_>,
        _: ShareGroupHeartbeatRequest,
    ) -> Result<(), Refused> {
        call.reply(
            &ShareGroupHeartbeatResponse::default()
                .with_error_code(ResponseError::UnsupportedVersion.code())
                .with_error_message(Some("StreamFlow does not support share groups".into())),
        )
    }
}
