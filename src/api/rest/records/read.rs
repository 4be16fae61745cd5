//! Reading a page of one partition's records.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;

use crate::api::rest::error::{ApiError, Result};
use crate::api::rest::reply::{self, Room, put};
use crate::api::rest::request::Name;
use crate::api::rest::{Api, wait_for_memory};
use crate::broker::{BrokerError, Fetch, FetchTarget, PartitionRef};
use crate::decode::Format;
use crate::record::json::{Decoding, Fields, Stored};
use crate::record::{Batch, EXPANDED_BYTES_MAX};

const LIMIT_DEFAULT: u64 = 100;
const LIMIT_MAX: u64 = 10_000;
/// A page ends with the record that takes it past this size.
const PAGE_BYTES: usize = 4 << 20;
const BYTES_PER_FETCH: usize = 256 << 10;
/// The most JSON that one decoded value may take.
const DECODED_BYTES_MAX: usize = 16 << 20;
/// About how much longer it takes to decode bytes than to quote them.
const DECODING_COST_FACTOR: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Parameters {
    #[serde(default)]
    partition: i32,
    offset: Option<i64>,
    limit: Option<u64>,
    decode: Option<Format>,
}

pub(super) async fn read(
    State(api): State<Arc<Api>>,
    Name(name): Name,
    parameters: Result<Query<Parameters>, QueryRejection>,
) -> Result<Response> {
    let Query(Parameters { partition, offset, limit, decode }) =
        parameters.map_err(ApiError::bad_request)?;
    let count_max = limit.unwrap_or(LIMIT_DEFAULT);
    if !(1..=LIMIT_MAX).contains(&count_max) {
        let message = format!("limit must be from 1 to {LIMIT_MAX}, not {count_max}");
        return Err(ApiError::bad_request(message));
    }
    let source = api.broker.catalog().topic(&name)?.partition(partition)?;

    // A page's size is known only once it is made, and waiting for that much while holding batches
    // could deadlock. So it is reserved afterwards, and only one page at a time is without memory.
    let _only_page = wait_for_memory(api.page_maker.lock()).await?;
    let offset = match offset {
        Some(offset) => offset,
        None => api.broker.partition_statuses(vec![source]).await?[0].start_offset,
    };
    let decoding = decode.map(|format| Decoding { format, json_bytes_max: DECODED_BYTES_MAX });
    let page = Page {
        partition: partition as u32,
        offset,
        count: 0,
        count_max,
        decoding,
        json: vec![b'['],
    };
    let mut json = page.fill(&api, source).await?.json;
    json.push(b']');
    json.shrink_to_fit();
    Ok(reply::json(Room::reserve(&api, json.len()).await?.fill(json)))
}

struct Page {
    partition: u32,
    /// The next offset wanted.
    offset: i64,
    count: u64,
    count_max: u64,
    decoding: Option<Decoding>,
    /// An array that is not closed yet.
    json: Vec<u8>,
}

impl Page {
    fn is_full(&self) -> bool {
        self.count == self.count_max || self.json.len() >= PAGE_BYTES
    }

    /// Reads until the page is full or the partition ends.
    async fn fill(mut self, api: &Api, partition: PartitionRef) -> Result<Self> {
        while !self.is_full() {
            let (offset, bytes_max) = (self.offset, BYTES_PER_FETCH);
            let targets = vec![FetchTarget { tag: 0, partition, offset, bytes_max }];
            let fetch = Fetch { targets, bytes_min: 1, bytes_max, wait_max: Duration::ZERO };
            let mut fetched =
                wait_for_memory(api.broker.fetch(fetch, &api.memory().replies)).await??;
            let Some((_, found)) = fetched.partitions.pop() else { break };
            let found = found?;
            let size_bytes = match found.batches.iter().any(|bytes| Batch::any_compressed(bytes)) {
                true => EXPANDED_BYTES_MAX,
                false => found.batches.iter().map(Bytes::len).sum(),
            };
            let cost_factor = self.decoding.map_or(1, |_| DECODING_COST_FACTOR);
            let add = move || self.add(found.batches).map(|()| self);
            self = api.convert(size_bytes * cost_factor, add).await?;
            if size_bytes == 0 || self.offset >= found.status.end_offset {
                break;
            }
        }
        Ok(self)
    }

    fn add(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        let damaged = |error| ApiError::internal(BrokerError::InvalidBatch(error));
        for mut buffer in buffers {
            while let Some(batch) = Batch::split(&mut buffer).map_err(damaged)? {
                for body in batch.parts().map_err(damaged)? {
                    for record in body.map_err(damaged)?.records() {
                        let record = &record.map_err(damaged)?;
                        if self.is_full() {
                            return Ok(());
                        }
                        if record.offset >= self.offset {
                            self.json.extend((self.count > 0).then_some(b','));
                            let fields = Stored { partition: self.partition, record }.fields();
                            put(&mut self.json, &Fields { decoding: self.decoding, ..fields })?;
                            self.count += 1;
                        }
                    }
                }
                // Compaction can leave a batch with no records at or after the offset.
                self.offset = batch.header().end_offset();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::BatchBuilder;

    #[test]
    fn a_page_moves_past_a_batch_that_has_nothing_for_it() {
        let mut builder = BatchBuilder::default();
        (0..3).for_each(|_| builder.push(0, None, Some(b"v"), &[]));
        let compacted = builder.finish(None).unwrap().retain(|record| record.offset == 0);
        let mut page = Page {
            partition: 0,
            offset: 1,
            count: 0,
            count_max: 9,
            decoding: None,
            json: Vec::new(),
        };
        page.add(vec![compacted.unwrap().unwrap().bytes().clone()]).unwrap();
        assert_eq!((page.count, page.offset, page.is_full()), (0, 3, false));
    }
}
