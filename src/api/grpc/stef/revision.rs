//! The two revisions of the protocol, which give the same field numbers different meanings.

use std::ops::RangeInclusive;

use bytes::Bytes;
use prost::Message;

use super::target::Root;
use crate::api::grpc::Status;
use crate::api::grpc::responses::Responses;
use crate::proto::stef::{
    StefClientMessage, StefDataResponse, StefDestinationCapabilities, StefDictionaryLimits,
    StefServerMessage, StefSilentClientMessage, StefSilentDataResponse, StefSilentServerMessage,
    StefidRange, stef_server_message, stef_silent_server_message,
};
use crate::stef::DICTIONARY_BYTES_ADVERTISED;

/// The silent revision lists bad records one by one, and a corrupt frame can claim any number.
const LISTED_IDS_MAX: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Revision {
    /// The client waits for the broker to speak first.
    Silent,
    /// The client begins by naming its root.
    Current,
}

impl Revision {
    /// What a call's first message shows: the revision, the root if it names one, and its bytes.
    pub(super) fn detect(first: Bytes) -> Result<(Self, Option<String>, Bytes), Status> {
        let silent = Self::Silent.stef_bytes(first.clone());
        // A STEF header happens to be a valid `first_message`, which has the same field number.
        if !silent.as_ref().is_ok_and(|bytes| bytes.starts_with(b"S"))
            && let Ok(StefClientMessage { first_message: Some(first), stef_bytes, .. }) =
                Message::decode(first)
        {
            let root = Some(first.root_struct_name).filter(|name| !name.is_empty());
            return Ok((Self::Current, root, stef_bytes));
        }
        let neither = "a stream must begin with a first_message, or with STEF bytes in field 1";
        let bytes = silent.map_err(|_| Status::new(super::Code::InvalidArgument, neither))?;
        Ok((Self::Silent, None, bytes))
    }

    pub(super) fn stef_bytes(self, message: Bytes) -> Result<Bytes, Status> {
        Ok(match self {
            Self::Silent => StefSilentClientMessage::decode(message)?.stef_bytes,
            Self::Current => StefClientMessage::decode(message)?.stef_bytes,
        })
    }

    /// Both revisions encode this message alike.
    pub(super) fn capabilities(self, root: &Root) -> StefServerMessage {
        let schema = match self {
            Self::Silent => root.schema.to_json(&root.name),
            Self::Current => root.schema.wire_schema(&root.name),
        };
        let capabilities = StefDestinationCapabilities {
            dictionary_limits: Some(StefDictionaryLimits {
                max_dict_bytes: DICTIONARY_BYTES_ADVERTISED,
            }),
            schema: schema.expect("the root was found in this schema").into(),
        };
        StefServerMessage {
            message: Some(stef_server_message::Message::Capabilities(capabilities)),
        }
    }

    pub(super) async fn respond(
        self,
        responses: &Responses,
        ack_record_id: u64,
        bad_ids: Vec<RangeInclusive<u64>>,
    ) -> Result<(), Status> {
        match self {
            Self::Silent => {
                let bad_data_record_ids =
                    bad_ids.into_iter().flatten().take(LISTED_IDS_MAX).collect();
                let response = StefSilentDataResponse { ack_record_id, bad_data_record_ids };
                let message = Some(stef_silent_server_message::Message::Response(response));
                responses.send(&StefSilentServerMessage { message }).await
            }
            Self::Current => {
                let range = |ids: RangeInclusive<u64>| StefidRange {
                    from_id: *ids.start(),
                    to_id: *ids.end(),
                };
                let bad_data_record_id_ranges = bad_ids.into_iter().map(range).collect();
                let response = StefDataResponse { ack_record_id, bad_data_record_id_ranges };
                let message = Some(stef_server_message::Message::Response(response));
                responses.send(&StefServerMessage { message }).await
            }
        }
    }
}
