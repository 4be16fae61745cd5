//! Any group in the terms of the classic protocol, which is how Kafka's tools ask about it.

use std::sync::Arc;

use bytes::Bytes;

use super::admin::check_exists;
use super::group::Visit;
use super::requests::by_topic;
use super::{GroupState, Identity, consumer_protocol};
use crate::broker::Broker;
use crate::broker::error::Result;

/// What a group with native members has for a protocol.
const NATIVE_PROTOCOL: &str = "streamflow";

/// A group, without its members.
#[derive(Clone, Debug)]
pub struct GroupListing {
    /// Its id.
    pub id: Arc<str>,
    /// What it is doing.
    pub state: GroupState,
    /// Empty for a group that has only offsets, and never had classic members.
    pub protocol_type: Arc<str>,
}

/// A group and its members.
#[derive(Clone, Debug)]
pub struct GroupView {
    /// What a list says of it.
    pub listing: GroupListing,
    /// Empty unless it is stable.
    pub protocol: Arc<str>,
    /// By id.
    pub members: Vec<MemberView>,
}

/// A member. In a classic group that is not stable, its payloads are empty.
#[derive(Clone, Debug, Default)]
pub struct MemberView {
    /// Who it is.
    pub identity: Identity,
    /// Empty for a native member.
    pub client_id: Arc<str>,
    /// Empty for a native member.
    pub client_host: Arc<str>,
    /// What it has asked for.
    pub metadata: Bytes,
    /// What it was given.
    pub assignment: Bytes,
}

impl Broker {
    /// Every group that has members or offsets, in order.
    pub async fn list_groups(&self) -> Result<Vec<GroupListing>> {
        let mut groups = self.map_groups(listing).await?;
        groups.sort_unstable_by(|left, right| left.id.cmp(&right.id));
        Ok(groups)
    }

    /// A group and its members.
    pub async fn view_group(&self, id: &str) -> Result<GroupView> {
        let owned_id: Arc<str> = id.into();
        self.visit_group(id, move |visit| {
            check_exists(&owned_id, visit)?;
            Ok(view(listing(&owned_id, visit), visit))
        })
        .await
    }

    /// Roughly the memory that a group takes, and so a copy of it.
    pub async fn group_size_bytes(&self, id: &str) -> Result<usize> {
        self.visit_group(id, |visit| Ok(visit.size_bytes)).await
    }
}

fn listing(id: &Arc<str>, visit: &Visit<'_>) -> GroupListing {
    let protocol_type = match visit.classic() {
        Some(classic) => classic.summary().protocol_type.clone(),
        None if visit.member_count() == 0 => Arc::default(),
        None => consumer_protocol::PROTOCOL_TYPE.into(),
    };
    GroupListing { id: id.clone(), state: visit.state(), protocol_type }
}

fn view(listing: GroupListing, visit: &Visit<'_>) -> GroupView {
    let is_stable = listing.state == GroupState::Stable;
    let Some(classic) = visit.classic() else {
        let members = visit.membership.members().iter().map(|(id, member)| {
            let topics = member.subscription.topics.iter().map(|name| &**name);
            let held = by_topic(visit.catalog, &member.held, |_| ());
            MemberView {
                identity: Identity { member: id.clone(), instance: None },
                metadata: consumer_protocol::write_subscription(topics),
                assignment: consumer_protocol::write_assignment(&held),
                ..MemberView::default()
            }
        });
        let protocol = if is_stable { NATIVE_PROTOCOL } else { "" }.into();
        return GroupView { listing, protocol, members: members.collect() };
    };
    let protocol = if is_stable { classic.summary().protocol.clone() } else { Arc::default() };
    let shown =
        |payload: Option<&Bytes>| payload.filter(|_| is_stable).cloned().unwrap_or_default();
    let members = classic.members().values().map(|member| MemberView {
        identity: Identity { member: member.id.clone(), instance: member.profile.instance.clone() },
        client_id: member.profile.client_id.clone(),
        client_host: member.profile.client_host.clone(),
        metadata: shown(member.profile.payload(&protocol)),
        assignment: shown(Some(&member.assignment)),
    });
    let members = members.collect();
    GroupView { listing, protocol, members }
}
