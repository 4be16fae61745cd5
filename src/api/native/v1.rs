//! Versions 0 and 1, whose plain messages are turned into batches and back.

use std::cell::RefCell;
use std::time::Duration;

use bytes::Bytes;

use super::{Native, Refusal, decode};
use crate::api::connection::Outbox;
use crate::api::frames::fetch_for;
use crate::broker::{Appends, BrokerError, Fetch, FetchTarget, Topic};
use crate::record::{Batch, BatchBuilder, InvalidBatch, Record};
use crate::runtime::{self, Budget, Quota, Reservation};
use crate::wire::v1::{self, Message, Messages};
use crate::wire::{ErrorCode, Status};

/// A stored record can be this much larger than its message, when it is alone in its batch.
const RECORD_EXCESS_BYTES_MAX: usize = 64;
/// A message can be four times the size of its record, and the reply is built in one go.
const REPLY_BYTES_MAX: usize = 2 << 20;

impl Native<'_> {
    pub(super) async fn produce_v1(&self, payload: Bytes) -> Result<Appends, Status> {
        let request: v1::Produce = decode(payload)?;
        let mut builder = BatchBuilder::with_capacity(request.messages.encoded.len());
        let now_ms = runtime::unix_time_ms();
        request.messages.read(|Message { timestamp_ms, key, value, .. }| {
            builder.push(if timestamp_ms == 0 { now_ms } else { timestamp_ms }, key, value, &[]);
        })?;
        let batch = builder.finish(None);
        let batch = batch
            .ok_or_else(|| Status::new(ErrorCode::INVALID_MESSAGE, "there are no messages"))?;
        let topic = self.broker.topic_for_writing(&request.topic).await?;
        let mut appends = Appends::with_capacity(1);
        appends.push(&topic, request.partition, batch);
        Ok(appends)
    }

    pub(super) async fn fetch_v1(
        &self,
        request: v1::Fetch,
        outbox: &RefCell<Outbox>,
    ) -> Result<v1::Fetched, Status> {
        let partition =
            self.broker.catalog().topic(&request.topic)?.partition(request.partition)?;
        let (Ok(count_max), Ok(bytes_max)) =
            (usize::try_from(request.max_records), usize::try_from(request.max_bytes))
        else {
            return Err(Status::new(ErrorCode::INVALID_MESSAGE, "a limit is negative"));
        };
        let reply_bytes_max = bytes_max.min(REPLY_BYTES_MAX);
        let bytes_max =
            reply_bytes_max + (count_max * RECORD_EXCESS_BYTES_MAX).min(2 * reply_bytes_max);
        let targets = vec![FetchTarget { tag: 0, partition, offset: request.offset, bytes_max }];
        let mut fetch = Fetch { targets, bytes_min: 1, bytes_max, wait_max: Duration::ZERO };

        let mut reply = ReplyBuilder {
            offset: request.offset,
            count_max,
            bytes_max: reply_bytes_max,
            room_bytes: usize::MAX,
            ..Default::default()
        };
        let mut prepaid: Option<Reservation> = None;
        // Compaction can leave a batch with no records at or after the offset.
        while reply.count == 0 {
            let mut fetched = match prepaid {
                None => fetch_for(self.socket, self.broker, self.memory, fetch.clone()).await?,
                Some(_) => {
                    self.broker.fetch(fetch.clone(), &Budget::new(usize::MAX).into()).await?
                }
            };
            let Some((_, found)) = fetched.partitions.pop() else { break };
            let batches = found?.batches;
            if batches.is_empty() || count_max == 0 {
                break;
            }
            // The memory for compressed batches does not cover the messages that they expand to.
            if prepaid.is_none() && batches.iter().any(|bytes| Batch::any_compressed(bytes)) {
                let room = self.memory.replies.try_reserve_spare(reply_bytes_max);
                reply.room_bytes = if room.is_some() { reply_bytes_max } else { 0 };
                fetched.reservations.extend(room);
            }
            let stored_bytes = batches.iter().map(Bytes::len).sum();
            reply.add(batches).await.map_err(BrokerError::from)?;
            fetch.targets[0].offset = reply.offset;
            if reply.count > 0 {
                let reservations = fetched.reservations.into_iter().chain(prepaid.take());
                outbox.borrow_mut().reservations.extend(reservations);
            } else if let Some(first_bytes) = reply.lacking_bytes.take() {
                // Waiting for memory while holding some could deadlock, so the batches are read again.
                drop((fetched, prepaid));
                let sendable_bytes = self.socket.room_to_send().await.unwrap_or(0);
                reply.room_bytes = first_bytes.max(reply_bytes_max.min(sendable_bytes));
                fetch.bytes_max = stored_bytes;
                prepaid = Some(self.memory.replies.reserve(stored_bytes + reply.room_bytes).await);
            }
        }
        let messages = Messages { count: reply.count as i32, encoded: reply.encoded.into() };
        Ok(v1::Fetched { error: ErrorCode::NONE, messages })
    }

    pub(super) async fn metadata_v1(
        &self,
        request: v1::Metadata,
        outbox: &RefCell<Outbox>,
    ) -> v1::TopicSizes {
        let size = |topic: &Topic| v1::TopicSize {
            name: Some((*topic.name).into()),
            partition_count: topic.partition_count as i32,
        };
        let (error, topics) = match request.topic {
            None => (
                ErrorCode::NONE,
                self.catalog_to_list(outbox).await.topics().map(|topic| size(topic)).collect(),
            ),
            Some(name) => match self.broker.catalog().topic(&name) {
                Ok(topic) => (ErrorCode::NONE, vec![size(topic)]),
                Err(error) => (
                    Status::from(error).code,
                    vec![v1::TopicSize { name: Some(name), partition_count: 0 }],
                ),
            },
        };
        v1::TopicSizes { error, topics }
    }
}

#[derive(Default)]
struct ReplyBuilder {
    /// The next offset wanted.
    offset: i64,
    count_max: usize,
    bytes_max: usize,
    /// What there is memory for. Unlike `bytes_max`, it holds for the first message too.
    room_bytes: usize,
    /// The size of the first message, if there was no room for it.
    lacking_bytes: Option<usize>,
    count: usize,
    encoded: Vec<u8>,
}

impl ReplyBuilder {
    async fn add(&mut self, buffers: Vec<Bytes>) -> Result<(), InvalidBatch> {
        let mut quota = Quota::new(Batch::SCAN_BYTES_PER_YIELD);
        for mut buffer in buffers {
            while let Some(batch) = Batch::split(&mut buffer)? {
                let add = |record: Record<'_>| (!self.has_taken(record)).then_some(());
                if batch.scan(&mut quota, add).await?.is_some() {
                    return Ok(());
                }
                self.offset = batch.header().end_offset();
            }
        }
        Ok(())
    }

    /// Adds the record if it is wanted. Returns false if the reply is full.
    fn has_taken(&mut self, Record { offset, timestamp_ms, key, value, .. }: Record<'_>) -> bool {
        if offset < self.offset {
            return true;
        }
        let message = Message { offset, timestamp_ms, key, value };
        let size_bytes = self.encoded.len() + message.encoded_bytes();
        if self.count == self.count_max || (self.count > 0 && size_bytes > self.bytes_max) {
            return false;
        }
        if size_bytes > self.room_bytes {
            self.lacking_bytes = Some(size_bytes);
            return false;
        }
        message.encode(&mut self.encoded);
        self.count += 1;
        true
    }
}

pub(super) fn produced(
    mut outcomes: Vec<Result<i64, BrokerError>>,
) -> Result<v1::Produced, Status> {
    let offset = outcomes.pop().expect("the request had one batch")?;
    Ok(v1::Produced { error: ErrorCode::NONE, offset })
}

impl Refusal for v1::Produced {
    fn refusal(status: Status) -> Self {
        Self { error: status.code, offset: -1 }
    }
}

impl Refusal for v1::Fetched {
    fn refusal(status: Status) -> Self {
        Self { error: status.code, ..Self::default() }
    }
}

impl Refusal for v1::TopicSizes {
    fn refusal(status: Status) -> Self {
        Self { error: status.code, topics: vec![v1::TopicSize::default()] }
    }
}

impl Refusal for v1::Done {
    fn refusal(status: Status) -> Self {
        Self { error: status.code }
    }
}

impl Refusal for v1::Committed {
    fn refusal(status: Status) -> Self {
        Self { error: status.code, offset: -1 }
    }
}

impl Refusal for v1::Joined {
    fn refusal(status: Status) -> Self {
        Self { error: status.code, generation: -1, partitions: Vec::new() }
    }
}
