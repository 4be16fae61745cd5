//! The consumer's state machine: where each partition stands, and what has been fetched for it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Message;
use crate::client::Error;
use crate::record::{Batch, InvalidBatch, Parts};
use crate::wire::{Name, v2};

/// With many partitions, a fetch brings this much of a few rather than a little of each.
const PARTITION_BYTES_MIN: usize = 1 << 20;

/// A topic and one of its partitions.
pub(super) type PartitionKey = (Name, u32);

#[derive(Debug)]
struct Cursor {
    /// The next offset for the caller.
    position: i64,
    /// The next offset to fetch. What lies between the two is buffered.
    fetch_offset: i64,
}

/// The records of one batch that the caller has not had yet.
#[derive(Debug)]
struct OpenBatch {
    key: PartitionKey,
    messages: std::vec::IntoIter<Message>,
    /// What comes after `messages`.
    parts: Parts,
    /// The offset after the last record that has been read from the parts.
    next_offset: i64,
    end_offset: i64,
}

impl OpenBatch {
    fn new(key: &PartitionKey, batch: &Batch, from: i64) -> Result<Self, InvalidBatch> {
        batch.verify_checksum()?;
        let (messages, end_offset) = (Default::default(), batch.header().end_offset());
        Ok(Self {
            key: key.clone(),
            messages,
            parts: batch.parts()?,
            next_offset: from,
            end_offset,
        })
    }

    /// Reads on until there is a message, and returns its offset.
    fn peek(&mut self) -> Result<Option<i64>, InvalidBatch> {
        while self.messages.len() == 0
            && let Some(body) = self.parts.next().transpose()?
        {
            let mut messages = Vec::with_capacity(self.record_count_guess(body.size_bytes()));
            for record in body.records() {
                let record = record?;
                if record.offset >= self.next_offset {
                    messages.push(Message::new(self.key.0.clone(), self.key.1, record, &body));
                }
            }
            self.next_offset =
                messages.last().map_or(self.next_offset, |last| last.offset.saturating_add(1));
            self.messages = messages.into_iter();
        }
        Ok(self.messages.as_slice().first().map(|message| message.offset))
    }

    fn record_count_guess(&self, size_bytes: usize) -> usize {
        const RECORD_BYTES_MIN: usize = 7;
        (self.end_offset.abs_diff(self.next_offset) as usize).min(size_bytes / RECORD_BYTES_MIN)
    }
}

/// Call [`Self::poll_fetch`] and [`Self::handle_reply`] in turn, and [`Self::take`] for the records.
#[derive(Debug, Default)]
pub(super) struct Assignment {
    cursors: BTreeMap<PartitionKey, Cursor>,
    /// What the fetch in flight asked for, in its order.
    in_flight: Option<Vec<(PartitionKey, i64)>>,
    /// A failure waits its turn, so that the records before it are delivered first.
    fetched: VecDeque<(PartitionKey, Result<Batch, Error>)>,
    open: Option<OpenBatch>,
    /// The next fetch lists this last. Only the first partition with records is sure to be served.
    served_first: Option<PartitionKey>,
}

impl Assignment {
    /// Assigns the partition, if it is not yet, and forgets what was fetched for it.
    pub(super) fn seek(&mut self, key: PartitionKey, offset: i64) {
        self.unassign(&key);
        self.cursors.insert(key, Cursor { position: offset, fetch_offset: offset });
    }

    pub(super) fn unassign(&mut self, key: &PartitionKey) {
        self.cursors.remove(key);
        self.fetched.retain(|(fetched, _)| fetched != key);
        self.open.take_if(|open| open.key == *key);
    }

    pub(super) fn position(&self, key: &PartitionKey) -> Option<i64> {
        self.cursors.get(key).map(|cursor| cursor.position)
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = (&str, u32, i64)> {
        self.cursors.iter().map(|((topic, number), cursor)| (&**topic, *number, cursor.position))
    }

    /// The next fetch, unless one is in flight or nothing is assigned.
    pub(super) fn poll_fetch(&mut self, bytes_max: usize, wait: Duration) -> Option<v2::Fetch> {
        if self.in_flight.is_some() || self.cursors.is_empty() {
            return None;
        }
        let mut wanted: Vec<_> =
            self.cursors.iter().map(|(key, cursor)| (key.clone(), cursor.fetch_offset)).collect();
        let served = wanted.partition_point(|(key, _)| Some(key) <= self.served_first.as_ref());
        wanted.rotate_left(served);

        let partition_bytes_max = (bytes_max / wanted.len()).max(PARTITION_BYTES_MIN);
        let fetch = v2::Fetch {
            wait_ms_max: wait.as_millis().try_into().unwrap_or(i32::MAX),
            bytes_max: bytes_max.try_into().unwrap_or(i32::MAX),
            partition_bytes_max: partition_bytes_max.try_into().unwrap_or(i32::MAX),
            topics: by_topic(&wanted),
        };
        self.in_flight = Some(wanted);
        Some(fetch)
    }

    /// Forgets the fetch in flight. Returns whether there was one.
    pub(super) fn abandon_fetch(&mut self) -> bool {
        self.in_flight.take().is_some()
    }

    /// Takes the reply to the fetch in flight. Fails if the fetch as a whole did, or if it brought
    /// nothing but reasons to try again.
    pub(super) fn handle_reply(&mut self, reply: v2::Fetched) -> Result<(), Error> {
        let wanted = self.in_flight.take().ok_or_else(Error::mismatched_reply)?;
        Error::check(&reply.status)?;
        let (mut served_first, mut setback) = (None, None);
        for part in reply.partitions {
            let asked = usize::try_from(part.index).ok().and_then(|index| wanted.get(index));
            let (key, offset) = asked.ok_or_else(Error::mismatched_reply)?;
            if part.status.is_ok() {
                served_first.get_or_insert(key);
            }
            // The partition may have been moved or unassigned since.
            let Some(cursor) = self.cursors.get_mut(key).filter(|c| c.fetch_offset == *offset)
            else {
                continue;
            };
            let split = Error::check(&part.status).and_then(|()| {
                for mut bytes in part.batches.0 {
                    while let Some(batch) = Batch::split(&mut bytes)? {
                        cursor.fetch_offset = cursor.fetch_offset.max(batch.header().end_offset());
                        self.fetched.push_back((key.clone(), Ok(batch)));
                    }
                }
                Ok(())
            });
            match split {
                Ok(()) => {}
                Err(error) if error.is_retriable() => setback = Some(error),
                Err(error) => self.fetched.push_back((key.clone(), Err(error))),
            }
        }
        if let Some(key) = served_first {
            self.served_first = Some(key.clone());
        }
        setback.filter(|_| self.fetched.is_empty()).map_or(Ok(()), Err)
    }

    /// Whether [`Self::take`] has something to work through.
    pub(super) fn has_fetched(&self) -> bool {
        self.open.is_some() || !self.fetched.is_empty()
    }

    /// Up to `records_max` fetched records. The positions move past them.
    pub(super) fn take(&mut self, records_max: usize) -> Result<Vec<Message>, Error> {
        let mut taken = Vec::new();
        while taken.len() < records_max {
            if let Some(open) = &mut self.open {
                taken.extend(open.messages.by_ref().take(records_max - taken.len()));
                // Compaction may have removed the batch's last records.
                let next = open.peek().unwrap_or_else(|cause| {
                    self.fetched.push_front((open.key.clone(), Err(cause.into())));
                    open.end_offset = open.next_offset;
                    None
                });
                if let Some(cursor) = self.cursors.get_mut(&open.key) {
                    cursor.position = cursor.position.max(next.unwrap_or(open.end_offset));
                }
                self.open.take_if(|_| next.is_none());
                continue;
            }
            let Some((key, batch)) = self.fetched.pop_front() else { break };
            let Some(offset) = self.position(&key) else { continue };
            match batch.and_then(|batch| Ok(OpenBatch::new(&key, &batch, offset)?)) {
                Ok(open) => self.open = Some(open),
                Err(cause) if taken.is_empty() => {
                    self.seek(key.clone(), offset);
                    let (topic, partition) = key;
                    return Err(Error::Unreadable {
                        topic,
                        partition,
                        offset,
                        cause: cause.into(),
                    });
                }
                Err(cause) => {
                    self.fetched.push_front((key, Err(cause)));
                    break;
                }
            }
        }
        Ok(taken)
    }
}

/// Positions as a request lists them, in the same order.
pub(super) fn by_topic(positions: &[(PartitionKey, i64)]) -> Vec<v2::TopicPositions> {
    let topics = positions.chunk_by(|(a, _), (b, _)| a.0 == b.0).map(|positions| {
        let partitions = positions
            .iter()
            .map(|&((_, number), at)| v2::Position { partition: number.cast_signed(), at });
        v2::TopicPositions { name: positions[0].0.0.clone(), partitions: partitions.collect() }
    });
    topics.collect()
}
