//! The records of a groups' log. The latest for each key counts, and a null value deletes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut};
use flatbuffers::{FlatBufferBuilder, WIPOffset};

use super::membership::{Member, Subscription};
use crate::generated::groups as stored;
use crate::record::{BatchBuilder, ValidBatch};
use crate::storage::PartitionKey;

/// A change larger than this is stored as several batches.
const BATCH_BYTES_MAX: usize = 1 << 20;

/// A key is one of these bytes, the length of the group's id, that id, and what the kind adds.
const GROUP_KEY: u8 = b'g';
const MEMBER_KEY: u8 = b'm';
const OFFSET_KEY: u8 = b'o';

/// The records that one request adds to a log.
pub(super) struct Changes {
    group: Arc<str>,
    time_ms: i64,
    value: FlatBufferBuilder<'static>,
    builder: BatchBuilder,
    batches: Vec<ValidBatch>,
}

impl Changes {
    pub(super) fn new(group: Arc<str>, time_ms: i64) -> Self {
        Self {
            group,
            time_ms,
            value: FlatBufferBuilder::new(),
            builder: BatchBuilder::default(),
            batches: Vec::new(),
        }
    }

    fn push<T>(&mut self, kind: u8, subject: &[u8], value: Option<WIPOffset<T>>) {
        let key = [&[kind, self.group.len() as u8], self.group.as_bytes(), subject].concat();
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

    pub(super) fn offset(&mut self, key: PartitionKey, offset: Option<i64>) {
        let value = offset
            .map(|offset| stored::Offset::create(&mut self.value, &stored::OffsetArgs { offset }));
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

/// A group as its records describe it.
#[derive(Default)]
pub(super) struct StoredGroup {
    pub(super) generation: Option<i32>,
    pub(super) members: BTreeMap<Arc<str>, Member>,
    pub(super) offsets: BTreeMap<PartitionKey, i64>,
}

/// Takes in one record. `None` if it cannot be understood.
pub(super) fn apply(
    groups: &mut BTreeMap<Arc<str>, StoredGroup>,
    key: &[u8],
    value: Option<&[u8]>,
    now: Duration,
) -> Option<()> {
    let (&[kind, id_bytes], rest) = key.split_first_chunk()?;
    let (id, mut subject) = rest.split_at_checked(id_bytes.into())?;
    let id = str::from_utf8(id).ok()?;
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
            let stored = value.map(flatbuffers::root::<stored::Offset<'_>>).transpose().ok()?;
            let key = PartitionKey {
                topic: subject.try_get_u32().ok()?,
                partition: subject.try_get_u32().ok()?,
            };
            set(&mut group.offsets, key, stored.map(|stored| stored.offset()));
        }
        _ => return None,
    }
    if group.generation.is_none() && group.members.is_empty() && group.offsets.is_empty() {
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
