//! What members ask of a classic group.

use std::sync::Arc;

use tokio::sync::oneshot;
use uuid::Uuid;

use super::{ClassicJoin, ClassicJoined, ClassicSync, ClassicSynced, GroupError, Identity};
use crate::broker::Broker;
use crate::broker::error::Result;
use crate::runtime::{self, Reservation};

/// How much of a client's name goes into its member id.
const ID_PREFIX_BYTES_MAX: usize = 200;

impl Broker {
    /// Answers once the member has a place in a generation, which can take a rebalance timeout.
    pub async fn join_classic(
        &self,
        group: &str,
        request: ClassicJoin,
        reservation: Option<Reservation>,
    ) -> Result<ClassicJoined> {
        if group.is_empty() {
            return Err(GroupError::InvalidId("group").into());
        }
        self.wait_in_group(group, reservation, move |visit| {
            if !visit.membership.members().is_empty() {
                return Err(GroupError::OtherProtocol("the native").into());
            }
            let name = request.profile.instance.as_ref().unwrap_or(&request.profile.client_id);
            let (fresh_id, room, now) = (fresh_id(name), visit.room, visit.now);
            let (reply, answer) = oneshot::channel();
            visit.classic_mut().join(request, fresh_id, reply, room, now);
            Ok(answer)
        })
        .await
    }

    /// Answers once the leader's assignments are durable.
    pub async fn sync_classic(
        &self,
        group: &str,
        request: ClassicSync,
        reservation: Option<Reservation>,
    ) -> Result<ClassicSynced> {
        self.wait_in_group(group, reservation, move |visit| {
            let ((reply, answer), room, now) = (oneshot::channel(), visit.room, visit.now);
            visit.classic_mut().sync(request, reply, room, now);
            Ok(answer)
        })
        .await
    }

    /// Keeps a member in its group. [`GroupError::Rejoin`] does that too.
    pub async fn heartbeat_classic(
        &self,
        group: &str,
        identity: Identity,
        generation: i32,
    ) -> Result<()> {
        self.visit_group(group, move |visit| {
            let now = visit.now;
            Ok(visit.classic_mut().heartbeat(&identity, generation, now)?)
        })
        .await
    }

    /// Takes members out of their group. Returns each one's outcome.
    pub async fn leave_classic(
        &self,
        group: &str,
        leavers: Vec<Identity>,
    ) -> Result<Vec<Result<(), GroupError>>> {
        self.visit_group(group, move |visit| {
            let now = visit.now;
            Ok(visit.classic_mut().leave(&leavers, now))
        })
        .await
    }
}

/// Assignors order members by id, so it starts with the name, as in Kafka.
fn fresh_id(name: &str) -> Arc<str> {
    let prefix =
        name[..name.floor_char_boundary(ID_PREFIX_BYTES_MAX)].replace(char::is_control, "");
    format!("{prefix}-{}", Uuid::from_u64_pair(runtime::random(), runtime::random())).into()
}
