//! Fetch. Its reply is written by hand, so that stored batches reach the socket without a copy.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;

use super::Kafka;
use super::call::{Body, Call, Refused};
use super::errors::{Outcome, check_epoch, code_of};
use super::offsets_topic::Converter;
use crate::api::frames::fetch_for;
use crate::broker::{Fetch, FetchTarget, FetchedPartition, PartitionStatus};
use crate::runtime::Quota;

const PARTITIONS_PER_YIELD: usize = 2048;
/// A large request holds memory while it waits, however few partitions it has.
const LARGE_FETCH_WAIT_MS_MAX: i32 = 1000;

impl Kafka<'_> {
    pub(super) async fn fetch(
        &self,
        call: &Call<'_>,
        request: FetchRequest,
    ) -> Result<(), Refused> {
        // No session is ever opened, which keeps clients on requests that list every partition.
        if request.session_id != 0 && request.session_epoch > 0 {
            return start_reply(call, Code::FetchSessionIdNotFound.code(), 0).send();
        }
        let catalog = self.broker.catalog();
        let (mut targets, mut found) = (Vec::new(), Vec::new());
        for wanted in &request.topics {
            let topic = self.find_readable(&catalog, &wanted.topic, wanted.topic_id);
            for wanted in &wanted.partitions {
                let tag = targets.len() + found.len();
                let target = |wanted: &FetchPartition| {
                    check_epoch(wanted.current_leader_epoch)?;
                    let partition = topic.clone()?.partition(wanted.partition)?;
                    let bytes_max = wanted.partition_max_bytes.max(0) as usize;
                    Outcome::Ok(FetchTarget {
                        tag,
                        partition,
                        offset: wanted.fetch_offset,
                        bytes_max,
                    })
                };
                match target(wanted) {
                    Ok(target) => targets.push(target),
                    Err(failure) => found.push((tag, Err(failure))),
                }
            }
        }
        let wait_ms_max = match call.outbox.borrow().request {
            _ if !found.is_empty() || request.min_bytes <= 0 => 0,
            Some(_) => LARGE_FETCH_WAIT_MS_MAX,
            None => i32::MAX,
        };
        let fetch = Fetch {
            targets,
            bytes_min: request.min_bytes.max(0) as usize,
            bytes_max: request.max_bytes.max(0) as usize,
            wait_max: Duration::from_millis(request.max_wait_ms.clamp(0, wait_ms_max) as u64),
        };
        let fetched = fetch_for(self.socket, self.broker, self.memory, fetch).await?;
        call.outbox.borrow_mut().reservations.extend(fetched.reservations);
        found.extend(
            fetched.partitions.into_iter().map(|(tag, found)| (tag, found.map_err(Into::into))),
        );
        found.sort_by_key(|(tag, _)| *tag);

        let (mut found, mut quota) = (found.into_iter(), Quota::new(PARTITIONS_PER_YIELD));
        let mut converter = Converter::new(&catalog);
        let mut body = start_reply(call, 0, request.topics.len());
        for topic in &request.topics {
            match call.version() {
                13.. => body.put(topic.topic_id),
                _ => body.put_text(&topic.topic),
            }
            body.put_length(topic.partitions.len());
            let known = self.find_readable(&catalog, &topic.topic, topic.topic_id);
            let is_internal = known.is_ok_and(|topic| topic.is_internal());
            for (wanted, (_, mut found)) in topic.partitions.iter().zip(&mut found) {
                if let (true, Ok(FetchedPartition { batches, .. })) = (is_internal, &mut found) {
                    *batches = vec![
                        converter.convert(std::mem::take(batches), wanted.fetch_offset).await?,
                    ];
                }
                put_partition(&mut body, call.version(), wanted.partition, found);
                quota.spend(1).await;
            }
            body.put_end();
        }
        body.send()
    }
}

fn start_reply<'a>(call: &'a Call<'_>, error_code: i16, topic_count: usize) -> Body<'a> {
    let (mut body, throttle_time_ms, session_id) = (call.body(), 0i32, 0i32);
    body.put(throttle_time_ms.to_be_bytes());
    if call.version() >= 7 {
        body.put(error_code.to_be_bytes());
        body.put(session_id.to_be_bytes());
    }
    body.put_length(topic_count);
    body
}

fn put_partition(body: &mut Body<'_>, version: i16, index: i32, found: Outcome<FetchedPartition>) {
    body.put(index.to_be_bytes());
    body.put(code_of(&found).to_be_bytes());
    let FetchedPartition { status, batches } = found.unwrap_or_else(|_| FetchedPartition {
        status: PartitionStatus { start_offset: -1, end_offset: -1, size_bytes: 0 },
        batches: Vec::new(),
    });
    // Without transactions, the high watermark is also the last stable offset.
    body.put(status.end_offset.to_be_bytes());
    body.put(status.end_offset.to_be_bytes());
    if version >= 5 {
        body.put(status.start_offset.to_be_bytes());
    }
    let (aborted_transaction_count, preferred_replica) = (0, -1i32);
    body.put_length(aborted_transaction_count);
    if version >= 11 {
        body.put(preferred_replica.to_be_bytes());
    }
    // Never null, which librdkafka cannot read.
    body.put_length(batches.iter().map(Bytes::len).sum());
    batches.iter().for_each(|batches| body.chunks.share(batches));
    body.put_end();
}
