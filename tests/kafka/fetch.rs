//! Fetch, and finding offsets.

use std::time::Duration;

use common::client::value;
use common::eventually;
use common::kafka::text;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, OffsetCommitRequest, OffsetForLeaderEpochRequest,
};
use serde_json::json;
use streamflow::record::BatchBuilder;

use super::*;

fn keyed(records: &[(i64, &str)]) -> Bytes {
    let mut builder = BatchBuilder::default();
    records.iter().for_each(|(time_ms, key)| {
        builder.push(*time_ms, Some(key.as_bytes()), Some(&[0; 100]), &[])
    });
    builder.finish(None).unwrap().bytes().clone()
}

#[test]
fn every_version_lists_every_partition_with_records_that_are_not_null() {
    let (_server, mut kafka) = start();
    kafka.append("t", 0, batch(&["a", "b", "c"])).unwrap();
    kafka.append("t", 0, batch(&[value(1, 100_000)])).unwrap();
    let mut request = fetch("t", [(0, 1), (1, 0), (1, 1), (9, 0)]).with_session_epoch(0);
    request.topics[0].topic_id = kafka.describe("t").unwrap().topic_id;
    for version in 4..=18 {
        let mut reply = kafka.call(version, &request);
        assert_eq!((reply.error_code, reply.session_id), (0, 0));
        let found = reply.responses.remove(0).partitions.into_iter().map(|partition| {
            assert_eq!(partition.last_stable_offset, partition.high_watermark);
            (outcome(partition.error_code, partition.high_watermark), record_offsets(&partition))
        });
        let expected = [
            (Ok(4), vec![0, 1, 2, 3]),
            (Ok(0), vec![]),
            (Err(Code::OffsetOutOfRange), vec![]),
            (Err(Code::UnknownTopicOrPartition), vec![]),
        ];
        assert_eq!(Vec::from_iter(found), expected, "version {version}");
    }
    let incremental = request.with_session_id(5).with_session_epoch(1);
    assert_eq!(kafka.call(12, &incremental).error_code, Code::FetchSessionIdNotFound.code());
}

#[test]
fn only_the_first_batch_may_exceed_the_limits() {
    let (_server, mut kafka) = start();
    let one = batch(&[value(1, 5000)]);
    kafka.call(9, &produce("t", [0, 0, 0, 1, 1].map(|partition| (partition, one.clone()))));
    let mut read = |bytes_max, partition_bytes_max| {
        let mut request = fetch("t", [(0, 0), (1, 0)]).with_max_bytes(bytes_max);
        request.topics[0]
            .partitions
            .iter_mut()
            .for_each(|p| p.partition_max_bytes = partition_bytes_max);
        Vec::from_iter(kafka.read(&request).iter().map(|partition| record_offsets(partition).len()))
    };
    assert_eq!(read(1, 1), [1, 0]);
    assert_eq!(read(100_000, 11_000), [2, 2]);
    assert_eq!(read(21_000, 100_000), [3, 1]);
}

#[test]
fn a_fetch_waits_until_its_partitions_together_have_min_bytes() {
    let (server, mut writer) = start();
    let mut reader = Kafka::connect(&server.address);
    let one = batch(&[value(1, 1000)]);
    writer.append("t", 0, one.clone()).unwrap();
    let request = fetch("t", [(0, 0), (1, 0)]).with_min_bytes(4 * one.len() as i32);
    assert_eq!(record_offsets(&reader.read(&request.clone().with_max_wait_ms(50))[0]), [0]);

    reader.send(12, &request.with_max_wait_ms(i32::MAX));
    for partition in [1, 0, 1] {
        std::thread::sleep(Duration::from_millis(50));
        writer.append("t", partition, one.clone()).unwrap();
    }
    let partitions = reader.receive::<FetchRequest>().responses.remove(0).partitions;
    assert_eq!(Vec::from_iter(partitions.iter().map(record_offsets)), [[0, 1], [0, 1]]);

    reader.send(12, &fetch("t", [(0, 2)]).with_min_bytes(100_000).with_max_wait_ms(i32::MAX));
    assert_eq!(server.request("DELETE", "/topics/t", "").0, 204);
    assert_ne!(reader.receive::<FetchRequest>().responses[0].partitions[0].error_code, 0);
}

#[test]
fn a_fetch_in_a_gap_left_by_compaction_reads_on_to_a_record() {
    let (server, mut kafka) = start();
    assert_eq!(
        server.rest("PATCH", "/topics/t", json!({"config": {"cleanup.policy": "compact"}})).0,
        200
    );
    // Times this far apart keep the batches in entries of their own.
    kafka.append("t", 0, keyed(&[(0, "kept"), (0, "k"), (0, "k")])).unwrap();
    kafka.append("t", 0, keyed(&[(1_000_000, "k")])).unwrap();
    eventually("compaction", || record_offsets(&kafka.read(&fetch("t", [(0, 0)]))[0]) == [0, 3]);
    let found = record_offsets(&kafka.read(&fetch("t", [(0, 1)]).with_max_bytes(1))[0]);
    assert_eq!(found.last(), Some(&3));
}

#[test]
fn offsets_are_found_by_time_also_where_the_producer_left_the_latest_unset() {
    let (_server, mut kafka) = start();
    let mut unset = keyed(&[(100, "a"), (300, "b")]).to_vec();
    unset[35..43].fill(0xff);
    let checksum = crc32c::crc32c(&unset[21..]);
    unset[17..21].copy_from_slice(&checksum.to_be_bytes());
    kafka.append("t", 0, unset.into()).unwrap();

    let wanted = [(0, -2), (0, -1), (0, 101), (0, 301), (7, -1)].map(|(index, time_ms)| {
        ListOffsetsPartition::default().with_partition_index(index).with_timestamp(time_ms)
    });
    let topic =
        ListOffsetsTopic::default().with_name(topic_name("t")).with_partitions(wanted.into());
    for version in 1..=6 {
        let mut reply =
            kafka.call(version, &ListOffsetsRequest::default().with_topics(vec![topic.clone()]));
        let found = reply
            .topics
            .remove(0)
            .partitions
            .into_iter()
            .map(|p| outcome(p.error_code, (p.offset, p.timestamp)));
        let expected = [
            Ok((0, -1)),
            Ok((2, -1)),
            Ok((1, 300)),
            Ok((-1, -1)),
            Err(Code::UnknownTopicOrPartition),
        ];
        assert_eq!(Vec::from_iter(found), expected);
    }
}

#[test]
fn leader_epochs_agree_between_metadata_batches_and_lookups() {
    let (_server, mut kafka) = start();
    kafka.append("t", 0, batch(&["a", "b"])).unwrap();
    let epoch = kafka.describe("t").unwrap().partitions[0].leader_epoch;
    let mut request = fetch("t", [(0, 0)]);
    request.topics[0].partitions[0].current_leader_epoch = epoch;
    assert_eq!(kafka.read(&request)[0].records.as_ref().unwrap()[12..16], epoch.to_be_bytes());
    request.topics[0].partitions[0].current_leader_epoch += 1;
    assert_eq!(kafka.read(&request)[0].error_code, Code::UnknownLeaderEpoch.code());

    let wanted = [epoch, epoch + 1]
        .map(|epoch| OffsetForLeaderPartition::default().with_leader_epoch(epoch));
    let topic =
        OffsetForLeaderTopic::default().with_topic(topic_name("t")).with_partitions(wanted.into());
    for version in 2..=4 {
        let mut reply = kafka.call(
            version,
            &OffsetForLeaderEpochRequest::default().with_topics(vec![topic.clone()]),
        );
        let ends = reply
            .topics
            .remove(0)
            .partitions
            .into_iter()
            .map(|end| (end.leader_epoch, end.end_offset));
        assert_eq!(Vec::from_iter(ends), [(epoch, 2), (-1, -1)]);
    }
}

#[test]
fn commits_can_be_read_in_kafkas_format_from_a_topic_that_nobody_can_change() {
    const NAME: &str = "__consumer_offsets";
    let (server, mut kafka) = start();
    let committed = OffsetCommitRequestPartition::default()
        .with_partition_index(1)
        .with_committed_offset(9)
        .with_committed_metadata(Some(text("m")));
    let committed = OffsetCommitRequestTopic::default()
        .with_name(topic_name("t"))
        .with_partitions(vec![committed]);
    kafka.call(
        8,
        &OffsetCommitRequest::default()
            .with_group_id(text("g").into())
            .with_topics(vec![committed]),
    );

    let topic = kafka.describe(NAME).unwrap();
    assert!(topic.is_internal);
    let partitions =
        kafka.read(&fetch(NAME, topic.partitions.iter().map(|it| (it.partition_index, 0))));
    let partition = partitions.into_iter().find(|partition| partition.high_watermark > 0).unwrap();
    let mut bytes = partition.records.unwrap();
    let batches = Vec::from_iter(std::iter::from_fn(|| Batch::split(&mut bytes).unwrap()));
    assert_eq!(batches.last().unwrap().header().end_offset(), partition.high_watermark);
    let body = batches[0].body().unwrap();
    let record = body.records().next().unwrap().unwrap();
    assert_eq!(record.key.unwrap(), b"\0\x01\0\x01g\0\x01t\0\0\0\x01");
    let value = [
        &b"\0\x03\0\0\0\0\0\0\0\x09\xff\xff\xff\xff\0\x01m"[..],
        &record.timestamp_ms.to_be_bytes(),
    ];
    assert_eq!(record.value.unwrap(), value.concat());

    let mut write = produce(NAME, [(0, keyed(&[(0, "k")]))]);
    write.topic_data[0].topic_id = topic.topic_id;
    for version in [12, 13] {
        assert_eq!(offsets(kafka.call(version, &write)), [Err(Code::InvalidTopicException)]);
    }
    assert!(server.connect().append(NAME, 0, keyed(&[(0, "k")])).is_err());
    assert_eq!(server.request("DELETE", &format!("/topics/{NAME}"), "").0, 404);
}
