//! What the members of a classic group send.
//!
//! Whatever the coordinator keeps is copied, so that it does not hold on to the request's buffer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::Kafka;
use super::call::{Call, Refused, text};
use super::errors::coordinator_code;
use crate::broker::{BrokerError, ClassicJoin, ClassicSync, GroupError, Identity, Profile};

/// A longer one is cut short.
const CLIENT_ID_BYTES_MAX: usize = 1024;
/// Well above the members that a group can have.
const LISTED_MEMBERS_MAX: usize = 1 << 16;
/// Roughly what a member adds to a reply, besides its payload.
const MEMBER_BYTES: usize = 512;
/// A reply up to this size does not wait for memory, so that a rebalance is not held up by fetches.
const SMALL_REPLY_BYTES: usize = 16 << 10;

fn owned(text: &StrBytes) -> Arc<str> {
    text.as_str().into()
}

/// Some clients send an empty instance id for none.
pub(super) fn identity(member: &StrBytes, instance: &Option<StrBytes>) -> Identity {
    let instance = instance.as_ref().filter(|instance| !instance.is_empty());
    Identity { member: owned(member), instance: instance.map(owned) }
}

fn check_count(count: usize) -> Result<(), Refused> {
    (count <= LISTED_MEMBERS_MAX).then_some(()).ok_or(Refused::TooManyItems)
}

impl Kafka<'_> {
    pub(super) async fn reserve_group_reply(&self, call: &Call<'_>, size_bytes: usize) {
        if size_bytes > SMALL_REPLY_BYTES {
            self.reserve_reply(call, size_bytes).await;
        }
    }

    pub(super) async fn join_group(
        &self,
        call: &Call<'_>,
        request: JoinGroupRequest,
    ) -> Result<(), Refused> {
        check_count(request.protocols.len())?;
        let (group, join) = (owned(&request.group_id), self.read_join(call, request));
        let (member, protocol_type) = (join.member.clone(), join.protocol_type.clone());
        let reservation = call.outbox.borrow_mut().request.take();
        let outcome = self.broker.join_classic(&group, join, reservation).await;

        let response = JoinGroupResponse::default().with_error_code(coordinator_code(&outcome));
        let joined = match outcome {
            Ok(joined) => joined,
            Err(error) => {
                let member = match error {
                    BrokerError::Group(GroupError::ConfirmId(id)) => id,
                    _ => member,
                };
                let protocol = (call.version() < 7).then(StrBytes::new);
                let response = response.with_member_id(text(&member));
                return call.reply(&response.with_protocol_name(protocol));
            }
        };
        let sizes = joined.members.iter().map(|(_, payload)| MEMBER_BYTES + payload.len());
        self.reserve_group_reply(call, sizes.sum()).await;
        let members = joined.members.into_iter().map(|(identity, payload)| {
            JoinGroupResponseMember::default()
                .with_member_id(text(&identity.member))
                .with_group_instance_id(identity.instance.as_deref().map(text))
                .with_metadata(payload)
        });
        let response = response
            .with_generation_id(joined.generation)
            .with_protocol_type(Some(text(&protocol_type)))
            .with_protocol_name(Some(text(&joined.protocol)))
            .with_leader(text(&joined.leader))
            .with_skip_assignment(joined.skip_assignment)
            .with_member_id(text(&joined.member));
        call.reply(&response.with_members(members.collect()))
    }

    fn read_join(&self, call: &Call<'_>, request: JoinGroupRequest) -> ClassicJoin {
        let Identity { member, instance } =
            identity(&request.member_id, &request.group_instance_id);
        let duration = |time_ms: i32| u64::try_from(time_ms).ok().map(Duration::from_millis);
        let session_timeout = duration(request.session_timeout_ms).unwrap_or_default();
        let rebalance_timeout = duration(request.rebalance_timeout_ms).filter(|it| !it.is_zero());
        let protocols = request.protocols.iter();
        let client_id = call.client_id.as_str();
        let profile = Profile {
            instance,
            client_id: client_id[..client_id.floor_char_boundary(CLIENT_ID_BYTES_MAX)].into(),
            client_host: format!("/{}", self.peer.ip().to_canonical()).into(),
            session_timeout,
            rebalance_timeout: rebalance_timeout.unwrap_or(session_timeout),
            protocols: protocols
                .map(|protocol| (owned(&protocol.name), Bytes::copy_from_slice(&protocol.metadata)))
                .collect(),
        };
        ClassicJoin {
            member,
            protocol_type: owned(&request.protocol_type),
            profile,
            can_confirm_id: call.version() >= 4,
            can_skip_assignment: call.version() >= 9,
        }
    }

    pub(super) async fn sync_group(
        &self,
        call: &Call<'_>,
        request: SyncGroupRequest,
    ) -> Result<(), Refused> {
        check_count(request.assignments.len())?;
        let assignments = request.assignments.iter();
        let sync = ClassicSync {
            identity: identity(&request.member_id, &request.group_instance_id),
            generation: request.generation_id,
            protocol_type: request.protocol_type.as_ref().map(owned),
            protocol: request.protocol_name.as_ref().map(owned),
            assignments: assignments
                .map(|share| (owned(&share.member_id), Bytes::copy_from_slice(&share.assignment)))
                .collect(),
        };
        let group = owned(&request.group_id);
        drop(request);
        let reservation = call.outbox.borrow_mut().request.take();
        let outcome = self.broker.sync_classic(&group, sync, reservation).await;
        let response = SyncGroupResponse::default().with_error_code(coordinator_code(&outcome));
        let Ok(synced) = outcome else { return call.reply(&response) };
        self.reserve_group_reply(call, synced.assignment.len()).await;
        let response = response
            .with_protocol_type(Some(text(&synced.protocol_type)))
            .with_protocol_name(Some(text(&synced.protocol)));
        call.reply(&response.with_assignment(synced.assignment))
    }

    pub(super) async fn heartbeat(
        &self,
        call: &Call<'_>,
        request: HeartbeatRequest,
    ) -> Result<(), Refused> {
        let identity = identity(&request.member_id, &request.group_instance_id);
        let outcome =
            self.broker.heartbeat_classic(&request.group_id, identity, request.generation_id).await;
        call.reply(&HeartbeatResponse::default().with_error_code(coordinator_code(&outcome)))
    }

    pub(super) async fn leave_group(
        &self,
        call: &Call<'_>,
        request: LeaveGroupRequest,
    ) -> Result<(), Refused> {
        check_count(request.members.len())?;
        let listed =
            request.members.iter().map(|it| identity(&it.member_id, &it.group_instance_id));
        let leavers = match call.version() {
            ..3 => vec![identity(&request.member_id, &None)],
            _ => listed.collect(),
        };
        let outcome = self.broker.leave_classic(&request.group_id, leavers).await;
        let response = LeaveGroupResponse::default().with_error_code(coordinator_code(&outcome));
        let mut codes = outcome
            .into_iter()
            .flatten()
            .map(|outcome| coordinator_code(&outcome.map_err(BrokerError::from)));
        if call.version() < 3 {
            let code = codes.next().unwrap_or(response.error_code);
            return call.reply(&response.with_error_code(code));
        }
        let members = request.members.into_iter().zip(codes).map(|(member, code)| {
            MemberResponse::default()
                .with_member_id(member.member_id)
                .with_group_instance_id(member.group_instance_id)
                .with_error_code(code)
        });
        call.reply(&response.with_members(members.collect()))
    }
}
