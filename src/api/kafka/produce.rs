//! Produce, and the ids of idempotent producers.

use std::cell::RefCell;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{
    InitProducerIdRequest, InitProducerIdResponse, ProduceRequest, ProduceResponse,
};

use super::Kafka;
use super::call::{Call, Header, Refused};
use super::errors::{Failure, Outcome, code_of};
use crate::api::causes::Causes;
use crate::api::connection::Outbox;
use crate::broker::{Appending, Appends, BrokerError};
use crate::runtime::{self, Reservation};

/// A larger request is stored a part at a time, so that it is not in memory twice.
const PART_BYTES_MAX: usize = 8 << 20;

/// A Produce request whose batches are on their way to the device.
pub(in crate::api) struct Producing {
    wants_reply: bool,
    /// Has an item for each batch, which its outcome completes.
    response: ProduceResponse,
    /// Set if the request is refused as a whole.
    refusal: Option<Failure>,
    stored: Vec<Result<i64, BrokerError>>,
    appending: Appending,
}

impl Kafka<'_> {
    pub(super) async fn produce(
        &self,
        header: Header,
        body: Bytes,
        reservation: Option<&Reservation>,
    ) -> Result<Producing, Refused> {
        if !(3..=13).contains(&header.version) {
            return Err(Refused::Unsupported { key: header.key as i16, version: header.version });
        }
        let request: ProduceRequest = header.decode(body)?;
        let refusal = match request.acks {
            _ if request.transactional_id.is_some_and(|id| !id.is_empty()) => {
                Some(self.no_transactions())
            }
            -1..=1 => None,
            _ => Some(Failure::Protocol(Code::InvalidRequiredAcks, "acks must be -1, 0 or 1")),
        };

        let catalog = self.broker.catalog();
        let count = request.topic_data.iter().map(|topic| topic.partition_data.len()).sum();
        let (mut appends, mut part_bytes) = (Appends::with_capacity(count), 0);
        let (mut stored, mut topics) = (Vec::new(), Vec::with_capacity(request.topic_data.len()));
        for data in request.topic_data {
            let topic = self.find_topic(&catalog, &data.name, data.topic_id);
            let mut partitions = Vec::with_capacity(data.partition_data.len());
            for partition in data.partition_data {
                let batch = partition.records.unwrap_or_default();
                if part_bytes >= PART_BYTES_MAX {
                    let part =
                        self.broker.append(std::mem::take(&mut appends), reservation.cloned());
                    stored.extend(part.durable().await);
                    part_bytes = 0;
                }
                part_bytes += batch.len();
                let mut append_time_ms = None;
                match &topic {
                    _ if refusal.is_some() => {}
                    Ok(topic) => {
                        append_time_ms = appends.admit(topic, partition.index, batch).await
                    }
                    Err(error) => appends.refuse(error.clone()),
                }
                partitions.push(
                    PartitionProduceResponse::default()
                        .with_index(partition.index)
                        .with_log_append_time_ms(append_time_ms.unwrap_or(-1)),
                );
            }
            topics.push(
                TopicProduceResponse::default()
                    .with_name(data.name)
                    .with_topic_id(data.topic_id)
                    .with_partition_responses(partitions),
            );
        }
        Ok(Producing {
            wants_reply: request.acks != 0,
            response: ProduceResponse::default().with_responses(topics),
            refusal,
            stored,
            appending: self.broker.append(appends, reservation.cloned()),
        })
    }

    /// Ids are drawn at random from 2⁶³, so nothing has to be stored or agreed to keep them apart.
    pub(super) async fn init_producer_id(
        &self,
        call: &Call<'_>,
        request: InitProducerIdRequest,
    ) -> Result<(), Refused> {
        let response = InitProducerIdResponse::default();
        call.reply(&match request.transactional_id {
            Some(_) => {
                response.with_error_code(self.no_transactions().code()).with_producer_epoch(-1)
            }
            None => response.with_producer_id(((runtime::random() >> 1) as i64).into()),
        })
    }

    pub(super) fn no_transactions(&self) -> Failure {
        // librdkafka retries every other code until its caller's timeout, and then hides the text.
        let code = match self.is_librdkafka.get() {
            true => Code::TransactionalIdAuthorizationFailed,
            false => Code::UnsupportedVersion,
        };
        Failure::Protocol(code, "StreamFlow does not support transactions: unset transactional.id")
    }
}

impl Producing {
    pub(super) async fn answer(
        mut self,
        header: Header,
        outbox: &RefCell<Outbox>,
    ) -> Result<(), Refused> {
        let mut outcomes = self.stored.into_iter().chain(self.appending.durable().await);
        if !self.wants_reply {
            // Closing the connection makes the client look the topic up again.
            return Ok(outcomes.try_for_each(|outcome| outcome.map(drop))?);
        }
        let mut causes = Causes::default();
        let topics = self.response.responses.iter_mut();
        for partition in topics.flat_map(|topic| &mut topic.partition_responses) {
            let outcome: Outcome<i64> = match &self.refusal {
                Some(refusal) => Err(refusal.clone()),
                None => outcomes.next().expect("each batch has an outcome").map_err(Into::into),
            };
            partition.error_code = code_of(&outcome);
            partition.error_message = causes.message(&outcome);
            if outcome.is_err() {
                partition.log_append_time_ms = -1;
            }
            partition.base_offset = outcome.unwrap_or(-1);
        }
        header.reply(outbox, &self.response)
    }
}
