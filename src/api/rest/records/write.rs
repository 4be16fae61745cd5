//! Writing a JSON array of records.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::api::rest::Api;
use crate::api::rest::error::{ApiError, Result};
use crate::api::rest::reply::{self, Room, put};
use crate::api::rest::request::{JsonBody, Name};
use crate::broker::{BrokerError, LooseRecord, RoutedRecords};
use crate::record::HEADERS_MAX;
use crate::record::json::NewRecord;

/// The largest record fits, as base64.
const BODY_BYTES_MAX: usize = 16 << 20;
const RECORDS_MAX: usize = 100_000;
/// The longest that one record's part of the reply can be.
const RECEIPT_BYTES_MAX: usize = 56;
/// What it takes to follow a batch to its shard and back.
const BATCH_COST_BYTES: usize = 384;

pub(super) async fn write(
    State(api): State<Arc<Api>>,
    Name(name): Name,
    request: Request,
) -> Result<Response> {
    let body = Arc::new(JsonBody::read(&api, request, BODY_BYTES_MAX).await?);
    let (size_bytes, reservation) = (body.size_bytes(), body.reservation.clone());

    let (checked, is_new) = (body.clone(), api.broker.catalog().topic(&name).is_err());
    let check = move || {
        for_each_record(&checked, check_counts)?;
        // A request that is no list of records must not leave a topic behind.
        if is_new { for_each_record(&checked, |_, _: NewRecord| Ok(())) } else { Ok(()) }
    };
    api.convert(size_bytes, check).await?;

    let mut records = RoutedRecords::new(api.broker.topic_for_writing(&name).await?);
    let route =
        move || for_each_record(&body, |_, record| route(&mut records, &record)).map(|()| records);
    let records = api.convert(size_bytes, route).await?;

    // Reserved first, so that nothing can withhold the reply once records are stored.
    let reply_bytes = records.record_count() * RECEIPT_BYTES_MAX;
    let room = Room::reserve(&api, reply_bytes + records.batch_count() * BATCH_COST_BYTES).await?;
    let outcomes = api.broker.append_routed(records, Some(reservation)).await;
    let mut out = Vec::with_capacity(reply_bytes);
    let status = put_outcomes(&mut out, outcomes.records())?;
    Ok((status, reply::json(room.fill(out))).into_response())
}

/// A record's lists, which are counted without being kept: parsed, they are many times their text.
#[derive(Deserialize)]
#[serde(expecting = "a record, as an object")]
struct Counts {
    headers: Option<Vec<IgnoredAny>>,
}

fn check_counts(index: usize, record: Counts) -> Result<()> {
    if index >= RECORDS_MAX {
        return Err(ApiError::too_large(format_args!("a request may have {RECORDS_MAX} records")));
    }
    if record.headers.is_some_and(|headers| headers.len() > HEADERS_MAX) {
        return Err(ApiError::too_large(format_args!("a record may have {HEADERS_MAX} headers")));
    }
    Ok(())
}

fn route(records: &mut RoutedRecords, record: &NewRecord) -> Result<()> {
    let partition = record.partition.map(i32::try_from).transpose();
    Ok(records.push(LooseRecord {
        partition: partition.map_err(|error| ApiError::bad_request(error).about("`partition`"))?,
        timestamp_ms: record.timestamp_ms,
        key: record.key.as_deref(),
        value: record.value.as_deref(),
        headers: &record.headers(),
    })?)
}

/// Parses the body's array one element at a time, and gives each to `take` with its index.
fn for_each_record<T: DeserializeOwned>(
    body: &JsonBody,
    take: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    body.parse(EachRecord { take, element: PhantomData })?
}

struct EachRecord<T, F> {
    take: F,
    element: PhantomData<T>,
}

impl<'de, T: DeserializeOwned, F: FnMut(usize, T) -> Result<()>> DeserializeSeed<'de>
    for EachRecord<T, F>
{
    type Value = Result<()>;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_seq(self)
    }
}

impl<'de, T: DeserializeOwned, F: FnMut(usize, T) -> Result<()>> Visitor<'de> for EachRecord<T, F> {
    type Value = Result<()>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array of records")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut index = 0;
        while let Some(record) = array.next_element()? {
            if let Err(error) = (self.take)(index, record) {
                // An array that is left half read is a syntax error.
                IgnoredAny.visit_seq(array)?;
                return Ok(Err(error.about(format_args!("in [{index}]"))));
            }
            index += 1;
        }
        Ok(Ok(()))
    }
}

type Outcome<'a> = (i32, Result<i64, &'a BrokerError>);

/// What became of one record.
#[derive(Serialize)]
#[serde(untagged)]
enum Receipt {
    Stored { partition: i32, offset: i64 },
    Failed { partition: i32, stored: &'static str },
}

struct Receipts<I>(I);

impl<'a, I: Iterator<Item = Outcome<'a>> + Clone> Serialize for Receipts<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone().map(|(partition, outcome)| match outcome {
            Ok(offset) => Receipt::Stored { partition, offset },
            Err(BrokerError::Storage(_) | BrokerError::ShuttingDown) => {
                Receipt::Failed { partition, stored: "unknown" }
            }
            Err(_) => Receipt::Failed { partition, stored: "no" },
        }))
    }
}

#[derive(Serialize)]
struct Failure<R> {
    #[serde(flatten)]
    error: ApiError,
    records: R,
}

/// Writes the reply, and returns its status, which is that of the first record that failed.
fn put_outcomes<'a>(
    out: &mut Vec<u8>,
    outcomes: impl Iterator<Item = Outcome<'a>> + Clone,
) -> Result<StatusCode> {
    let Some(cause) = outcomes.clone().find_map(|(_, outcome)| outcome.err()) else {
        return put(out, &Receipts(outcomes)).map(|()| StatusCode::OK);
    };
    let stored_count = outcomes.clone().filter(|(_, outcome)| outcome.is_ok()).count();
    let count = outcomes.clone().count();
    let error = ApiError::from(cause.clone()).about(format_args!(
        "{stored_count} of {count} records are known to be stored, as `records` shows"
    ));
    let status = error.status;
    put(out, &Failure { error, records: Receipts(outcomes) }).map(|()| status)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_partial_failure_says_what_became_of_each_record() {
        let (full, stopping) = (BrokerError::StorageFull, BrokerError::ShuttingDown);
        let outcomes = [(0, Ok(7)), (1, Err(&full)), (0, Ok(8)), (2, Err(&stopping))];
        let mut out = Vec::new();
        assert_eq!(put_outcomes(&mut out, outcomes.into_iter()).unwrap(), 507);

        let reply: Value = serde_json::from_slice(&out).unwrap();
        let message = reply["message"].as_str().unwrap();
        assert!(message.starts_with("2 of 4 records") && message.contains("nearly full"));
        let records = json!([
            {"partition": 0, "offset": 7},
            {"partition": 1, "stored": "no"},
            {"partition": 0, "offset": 8},
            {"partition": 2, "stored": "unknown"},
        ]);
        assert_eq!((&reply["status"], &reply["records"]), (&json!(507), &records));
    }
}
