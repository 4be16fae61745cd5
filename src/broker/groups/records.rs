//! The records of a groups' log. The latest for each key counts, and a null value deletes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use flatbuffers::{FlatBufferBuilder, WIPOffset};

use super::Commit;
use super::classic::{self, Profile, Seat, Summary};
use super::membership::{Member, Subscription};
use super::offsets::Offsets;
use crate::generated::groups as stored;
use crate::record::{BatchBuilder, Record, ValidBatch};
use crate::storage::PartitionKey;

/// A change larger than this is stored as several batches.
const BATCH_BYTES_MAX: usize = 1 << 20;

/// A key is one of these bytes, the length of the group's id, that id, and what the kind adds.
const GROUP_KEY: u8 = b'g';
const MEMBER_KEY: u8 = b'm';
const OFFSET_KEY: u8 = b'o';
const CLASSIC_GROUP_KEY: u8 = b'c';
const DYNAMIC_MEMBER_KEY: u8 = b'd';
const STATIC_MEMBER_KEY: u8 = b's';

/// The records that one request adds to a log.
pub(super) struct Changes {
    group: Arc<str>,
    time_ms: i64,
    value: FlatBufferBuilder<'static>,
    builder: BatchBuilder,
    batches: Vec<ValidBatch>,
    is_empty: bool,
}

impl Changes {
    pub(super) fn new(group: Arc<str>, time_ms: i64) -> Self {
        Self {
            group,
            time_ms,
            value: FlatBufferBuilder::new(),
            builder: BatchBuilder::default(),
            batches: Vec::new(),
            is_empty: true,
        }
    }

    pub(super) fn group(&self) -> &str {
        &self.group
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.batches.len() * BATCH_BYTES_MAX + self.builder.batch_bytes()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.is_empty
    }

    fn push<T>(&mut self, kind: u8, subject: &[u8], value: Option<WIPOffset<T>>) {
        self.is_empty = false;
        let [high, low] = (self.group.len() as u16).to_be_bytes();
        let key = [&[kind, high, low], self.group.as_bytes(), subject].concat();
        value.into_iter().for_each(|root| self.value.finish_minimal(root));
        let value = value.map(|_| self.value.finished_data());
        self.builder.push(self.time_ms, Some(&key), value, &[]);
        self.value.reset();
        if self.builder.batch_bytes() >= BATCH_BYTES_MAX {
            self.batches.extend(std::mem::take(&mut self.builder).finish(None));
        }
    }

    pub(super) fn generation(&mut self, generation: Option<i32>) {
        let fields = generation.map(|generation| stored::GroupArgs { generation });
        let value = fields.map(|fields| stored::Group::create(&mut self.value, &fields));
        self.push(GROUP_KEY, &[], value);
    }

    pub(super) fn member(&mut self, id: &str, member: Option<&Member>) {
        let value = member.map(|Member { subscription, generation, held, .. }| {
            let builder = &mut self.value;
            let topics: Vec<_> =
                subscription.topics.iter().map(|name| builder.create_string(name)).collect();
            let held = held.iter().map(|key| stored::Partition::new(key.topic, key.partition));
            let fields = stored::MemberArgs {
                generation: *generation,
                session_timeout_ms: subscription.session_timeout.as_millis() as u32,
                by_number: subscription.by_number,
                topics: Some(builder.create_vector(&topics)),
                held: Some(builder.create_vector_from_iter(held)),
            };
            stored::Member::create(builder, &fields)
        });
        self.push(MEMBER_KEY, id.as_bytes(), value);
    }

    pub(super) fn summary(&mut self, summary: Option<&Summary>) {
        let value = summary.map(|summary| {
            let builder = &mut self.value;
            let fields = stored::ClassicGroupArgs {
                generation: summary.generation,
                is_stable: summary.is_stable,
                protocol_type: Some(builder.create_string(&summary.protocol_type)),
                protocol: Some(builder.create_string(&summary.protocol)),
                leader: Some(builder.create_string(&summary.leader)),
            };
            stored::ClassicGroup::create(builder, &fields)
        });
        self.push(CLASSIC_GROUP_KEY, &[], value);
    }

    pub(super) fn classic_member(&mut self, seat: &Seat, member: Option<&classic::Member>) {
        let value = member.map(|classic::Member { id, profile, assignment, .. }| {
            let builder = &mut self.value;
            let protocols = profile.protocols.iter().map(|(name, payload)| {
                let fields = stored::ProtocolArgs {
                    name: Some(builder.create_string(name)),
                    payload: Some(builder.create_vector(payload)),
                };
                stored::Protocol::create(builder, &fields)
            });
            let protocols: Vec<_> = protocols.collect();
            let fields = stored::ClassicMemberArgs {
                id: Some(builder.create_string(id)),
                client_id: Some(builder.create_string(&profile.client_id)),
                client_host: Some(builder.create_string(&profile.client_host)),
                session_timeout_ms: profile.session_timeout.as_millis() as u32,
                rebalance_timeout_ms: profile.rebalance_timeout.as_millis() as u32,
                protocols: Some(builder.create_vector(&protocols)),
                assignment: Some(builder.create_vector(assignment)),
            };
            stored::ClassicMember::create(builder, &fields)
        });
        match seat {
            Seat::Dynamic(id) => self.push(DYNAMIC_MEMBER_KEY, id.as_bytes(), value),
            Seat::Static(instance) => self.push(STATIC_MEMBER_KEY, instance.as_bytes(), value),
        }
    }

    pub(super) fn offset(&mut self, key: PartitionKey, commit: Option<&Commit>) {
        let value = commit.map(|&Commit { offset, leader_epoch, ref metadata }| {
            let metadata = (!metadata.is_empty()).then(|| self.value.create_string(metadata));
            let fields = stored::OffsetArgs { offset, leader_epoch, metadata };
            stored::Offset::create(&mut self.value, &fields)
        });
        let mut subject = [0; 8];
        let mut fields = &mut subject[..];
        fields.put_u32(key.topic);
        fields.put_u32(key.partition);
        self.push(OFFSET_KEY, &subject, value);
    }

    pub(super) fn finish(mut self) -> Vec<ValidBatch> {
        self.batches.extend(self.builder.finish(None));
        self.batches
    }
}

/// A record of the groups' topic that stores or deletes an offset.
#[derive(Debug)]
pub struct CommitRecord<'a> {
    /// Whose offset it is.
    pub group: &'a str,
    /// The topic may have been deleted since.
    pub topic_id: u32,
    /// The partition.
    pub partition: u32,
    /// `None` deletes the offset.
    pub commit: Option<Commit>,
}

impl<'a> CommitRecord<'a> {
    /// `None` for a record of another kind.
    pub fn decode(record: &Record<'a>) -> Option<Self> {
        let (_, group, subject) =
            split_key(record.key?).filter(|(kind, ..)| *kind == OFFSET_KEY)?;
        let (key, commit) = decode_offset(subject, record.value)?;
        Some(Self { group, topic_id: key.topic, partition: key.partition, commit })
    }
}

/// A group as its records describe it.
#[derive(Default)]
pub(super) struct StoredGroup {
    pub(super) generation: Option<i32>,
    pub(super) members: BTreeMap<Arc<str>, Member>,
    pub(super) summary: Option<Summary>,
    pub(super) classic_members: BTreeMap<Seat, classic::Member>,
    pub(super) offsets: Offsets,
}

impl StoredGroup {
    fn is_empty(&self) -> bool {
        self.generation.is_none()
            && self.members.is_empty()
            && self.summary.is_none()
            && self.classic_members.is_empty()
            && self.offsets.commits().is_empty()
    }
}

/// Takes in one record. `None` if it cannot be understood.
pub(super) fn apply(
    groups: &mut BTreeMap<Arc<str>, StoredGroup>,
    key: &[u8],
    value: Option<&[u8]>,
    now: Duration,
) -> Option<()> {
    let (kind, id, subject) = split_key(key)?;
    let group = groups.entry(id.into()).or_default();
    match kind {
        GROUP_KEY => {
            let stored = value.map(flatbuffers::root::<stored::Group<'_>>).transpose().ok()?;
            group.generation = stored.map(|stored| stored.generation());
        }
        MEMBER_KEY => {
            let stored = value.map(flatbuffers::root::<stored::Member<'_>>).transpose().ok()?;
            let member = stored.map(|stored| decode_member(stored, now));
            set(&mut group.members, str::from_utf8(subject).ok()?.into(), member);
        }
        OFFSET_KEY => {
            let (key, commit) = decode_offset(subject, value)?;
            group.offsets.set(key, commit);
        }
        CLASSIC_GROUP_KEY => {
            let stored = value.map(flatbuffers::root::<stored::ClassicGroup<'_>>);
            group.summary = stored.transpose().ok()?.map(decode_summary);
        }
        DYNAMIC_MEMBER_KEY | STATIC_MEMBER_KEY => {
            let stored = value.map(flatbuffers::root::<stored::ClassicMember<'_>>);
            let name: Arc<str> = str::from_utf8(subject).ok()?.into();
            let instance = (kind == STATIC_MEMBER_KEY).then(|| name.clone());
            let seat = instance.clone().map_or(Seat::Dynamic(name), Seat::Static);
            let member = stored.transpose().ok()?.map(|it| decode_classic_member(it, instance));
            set(&mut group.classic_members, seat, member);
        }
        _ => return None,
    }
    if group.is_empty() {
        groups.remove(id);
    }
    Some(())
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

fn decode_member(stored: stored::Member<'_>, now: Duration) -> Member {
    let subscription = Subscription {
        topics: stored.topics().iter().map(Into::into).collect(),
        session_timeout: Duration::from_millis(stored.session_timeout_ms().into()),
        by_number: stored.by_number(),
    };
    let held = stored
        .held()
        .iter()
        .map(|key| PartitionKey { topic: key.topic(), partition: key.partition() });
    Member::new(subscription, stored.generation(), held.collect(), now)
}

/// A key's kind, its group's id, and the rest.
fn split_key(key: &[u8]) -> Option<(u8, &str, &[u8])> {
    let (&[kind, high, low], rest) = key.split_first_chunk()?;
    let (id, subject) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())?;
    Some((kind, str::from_utf8(id).ok()?, subject))
}

fn decode_offset(
    mut subject: &[u8],
    value: Option<&[u8]>,
) -> Option<(PartitionKey, Option<Commit>)> {
    let key =
        PartitionKey { topic: subject.try_get_u32().ok()?, partition: subject.try_get_u32().ok()? };
    let stored = value.map(flatbuffers::root::<stored::Offset<'_>>).transpose().ok()?;
    let commit = stored.map(|stored| Commit {
        offset: stored.offset(),
        leader_epoch: stored.leader_epoch(),
        metadata: stored.metadata().map(Into::into).unwrap_or_default(),
    });
    Some((key, commit))
}

fn decode_summary(stored: stored::ClassicGroup<'_>) -> Summary {
    Summary {
        generation: stored.generation(),
        is_stable: stored.is_stable(),
        protocol_type: stored.protocol_type().into(),
        protocol: stored.protocol().into(),
        leader: stored.leader().into(),
    }
}

fn decode_classic_member(
    stored: stored::ClassicMember<'_>,
    instance: Option<Arc<str>>,
) -> classic::Member {
    let protocols = stored.protocols().iter().map(|protocol| {
        (protocol.name().into(), Bytes::copy_from_slice(protocol.payload().bytes()))
    });
    let profile = Profile {
        instance,
        client_id: stored.client_id().into(),
        client_host: stored.client_host().into(),
        session_timeout: Duration::from_millis(stored.session_timeout_ms().into()),
        rebalance_timeout: Duration::from_millis(stored.rebalance_timeout_ms().into()),
        protocols: protocols.collect(),
    };
    let assignment = Bytes::copy_from_slice(stored.assignment().bytes());
    classic::Member::new(stored.id().into(), profile, assignment)
}
