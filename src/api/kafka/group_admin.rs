//! Listing, describing and deleting groups, whichever protocol their members use.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::Kafka;
use super::call::{Call, Refused, text};
use super::errors::{Failure, coordinator_code};
use crate::api::causes::Causes;
use crate::broker::{BrokerError, GroupError, GroupState, GroupView};

const GROUPS_PER_REQUEST_MAX: usize = 100_000;
/// How many of a request's groups are with their coordinators at once.
const GROUPS_AT_ONCE: usize = 256;
/// Roughly what a group adds to a reply, besides its names and members.
const GROUP_BYTES: usize = 256;
const GROUP_TYPE: &str = "classic";
/// Read, delete and describe, which is all that can be done to a group.
const ALL_OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8;

pub(super) fn check_group_count(count: usize) -> Result<(), Refused> {
    (count <= GROUPS_PER_REQUEST_MAX).then_some(()).ok_or(Refused::TooManyItems)
}

/// What `serve` makes of each group, in order.
pub(super) async fn each_group<G, F: Future>(
    groups: impl IntoIterator<Item = G>,
    serve: impl FnMut(G) -> F,
) -> Vec<F::Output> {
    stream::iter(groups).map(serve).buffered(GROUPS_AT_ONCE).collect().await
}

fn distinct(mut ids: Vec<GroupId>) -> Result<Vec<GroupId>, Refused> {
    check_group_count(ids.len())?;
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(id.clone()));
    Ok(ids)
}

fn state_name(state: GroupState) -> &'static str {
    match state {
        GroupState::Empty => "Empty",
        GroupState::Rebalancing => "PreparingRebalance",
        GroupState::Assigning => "CompletingRebalance",
        GroupState::Stable => "Stable",
    }
}

/// An empty filter lets everything pass.
fn passes(filter: &[StrBytes], name: &str) -> bool {
    filter.is_empty() || filter.iter().any(|wanted| wanted.trim().eq_ignore_ascii_case(name))
}

impl Kafka<'_> {
    pub(super) async fn list_groups(
        &self,
        call: &Call<'_>,
        request: ListGroupsRequest,
    ) -> Result<(), Refused> {
        use GroupState::*;
        let mut states = vec![Empty, Rebalancing, Assigning, Stable];
        states.retain(|&state| passes(&request.states_filter, state_name(state)));
        states.retain(|_| passes(&request.types_filter, GROUP_TYPE));
        let outcome = self.broker.list_groups().await;
        let response = ListGroupsResponse::default().with_error_code(coordinator_code(&outcome));
        let mut groups = outcome.unwrap_or_default();
        groups.retain(|group| states.contains(&group.state));
        let sizes =
            groups.iter().map(|it| GROUP_BYTES + 2 * (it.id.len() + it.protocol_type.len()));
        self.reserve_group_reply(call, sizes.sum()).await;

        let groups = groups.into_iter().map(|group| {
            ListedGroup::default()
                .with_group_id(text(&group.id).into())
                .with_protocol_type(text(&group.protocol_type))
                .with_group_state(state_name(group.state).into())
                .with_group_type(GROUP_TYPE.into())
        });
        call.reply(&response.with_groups(groups.collect()))
    }

    pub(super) async fn describe_groups(
        &self,
        call: &Call<'_>,
        request: DescribeGroupsRequest,
    ) -> Result<(), Refused> {
        let ids = distinct(request.groups)?;
        let sizes = each_group(&ids, |id| self.broker.group_size_bytes(id)).await;
        let size_bytes = sizes.into_iter().map(|size| GROUP_BYTES + size.unwrap_or(0)).sum();
        self.reserve_group_reply(call, size_bytes).await;

        let views = each_group(&ids, |id| self.broker.view_group(id)).await;
        let mut causes = Causes::default();
        let groups = ids.iter().zip(views).map(|(id, view)| {
            let dead = DescribedGroup::default().with_group_state("Dead".into());
            let mut group = match view {
                Ok(view) => described(view),
                Err(BrokerError::Group(GroupError::UnknownGroup(_))) if call.version() < 6 => dead,
                Err(error) => {
                    let outcome = Err::<(), _>(Failure::from(error));
                    let message = causes.message(&outcome).filter(|_| call.version() >= 6);
                    dead.with_error_code(coordinator_code(&outcome)).with_error_message(message)
                }
            };
            if request.include_authorized_operations {
                group.authorized_operations = ALL_OPERATIONS;
            }
            group.with_group_id(id.clone())
        });
        call.reply(&DescribeGroupsResponse::default().with_groups(groups.collect()))
    }

    pub(super) async fn delete_groups(
        &self,
        call: &Call<'_>,
        request: DeleteGroupsRequest,
    ) -> Result<(), Refused> {
        let delete = async |id: GroupId| {
            let code = coordinator_code(&self.broker.delete_group(&id).await);
            DeletableGroupResult::default().with_group_id(id).with_error_code(code)
        };
        let results = each_group(distinct(request.groups_names)?, delete).await;
        call.reply(&DeleteGroupsResponse::default().with_results(results))
    }
}

fn described(view: GroupView) -> DescribedGroup {
    let members = view.members.into_iter().map(|member| {
        DescribedGroupMember::default()
            .with_member_id(text(&member.identity.member))
            .with_group_instance_id(member.identity.instance.as_deref().map(text))
            .with_client_id(text(&member.client_id))
            .with_client_host(text(&member.client_host))
            .with_member_metadata(member.metadata)
            .with_member_assignment(member.assignment)
    });
    DescribedGroup::default()
        .with_group_state(state_name(view.listing.state).into())
        .with_protocol_type(text(&view.listing.protocol_type))
        .with_protocol_data(text(&view.protocol))
        .with_members(members.collect())
}
