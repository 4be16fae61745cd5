//! Topics, their settings, and directories.

use std::collections::BTreeMap;

use common::kafka::text;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::*;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use super::*;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

fn new_topic(
    name: &str,
    partitions: i32,
    factor: i16,
    settings: &[(&str, &str)],
) -> CreatableTopic {
    let setting = |(name, value): &(&str, &str)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(factor)
        .with_configs(settings.iter().map(setting).collect())
}

impl Kafka {
    fn create(&mut self, version: i16, topic: CreatableTopic) -> Result<(), Code> {
        outcome(
            self.call(version, &CreateTopicsRequest::default().with_topics(vec![topic])).topics[0]
                .error_code,
            (),
        )
    }

    /// Each setting's value, and whether it is the default.
    fn settings(
        &mut self,
        version: i16,
        kind: i8,
        name: &str,
    ) -> Result<BTreeMap<String, (String, bool)>, Code> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let request = DescribeConfigsRequest::default()
            .with_resources(vec![resource.with_configuration_keys(None)]);
        let result = self.call(version, &request).results.remove(0);
        let settings = result
            .configs
            .into_iter()
            .map(|s| (s.name.to_string(), (s.value.unwrap().to_string(), s.config_source == 5)));
        outcome(result.error_code, settings.collect())
    }

    fn overrides(&mut self) -> Vec<String> {
        let settings = self.settings(4, TOPIC, "t").unwrap().into_iter();
        settings
            .filter(|(_, (_, is_default))| !is_default)
            .map(|(name, (value, _))| format!("{name}={value}"))
            .collect()
    }
}

#[test]
fn topics_are_created_in_every_version_or_refused_by_cause() {
    let (_server, mut kafka) = start();
    for version in 2..=7 {
        let name = format!("v{version}");
        assert_eq!(kafka.create(version, new_topic(&name, 5, 1, &[])), Ok(()));
        assert_eq!(kafka.describe(&name).unwrap().partitions.len(), 5);
    }
    let assigned = |node| {
        let one = CreatableReplicaAssignment::default().with_broker_ids(vec![BrokerId(node)]);
        new_topic("assigned", -1, -1, &[]).with_assignments(vec![one])
    };
    for (topic, expected) in [
        (new_topic("t", 1, 1, &[]), Err(Code::TopicAlreadyExists)),
        (new_topic("a b", 1, 1, &[]), Err(Code::InvalidTopicException)),
        (new_topic("a", 0, 1, &[]), Err(Code::InvalidPartitions)),
        (new_topic("a", 1, 3, &[]), Err(Code::InvalidReplicationFactor)),
        (new_topic("a", 1, 1, &[("retention.ms", "soon")]), Err(Code::InvalidConfig)),
        (assigned(1), Err(Code::InvalidReplicaAssignment)),
        (assigned(0), Ok(())),
    ] {
        assert_eq!(kafka.create(7, topic), expected);
    }
}

#[test]
fn the_settings_of_streams_and_connect_are_accepted_and_all_come_back() {
    let (_server, mut kafka) = start();
    let settings = [
        ("cleanup.policy", "compact,delete"),
        ("retention.ms", "-1"),
        ("segment.bytes", "52428800"),
        ("message.timestamp.type", "CreateTime"),
        ("min.insync.replicas", "2"),
        ("flush.messages", "1"),
        ("flush.ms", "0"),
    ];
    let request =
        CreateTopicsRequest::default().with_topics(vec![new_topic("s", -1, -1, &settings)]);
    assert_eq!(kafka.call(7, &request.clone().with_validate_only(true)).topics[0].error_code, 0);
    assert_eq!(kafka.describe("s"), Err(Code::UnknownTopicOrPartition));
    let created = kafka.call(7, &request).topics.remove(0);
    assert_eq!((created.num_partitions, created.replication_factor), (3, 1));
    assert_eq!(created.topic_id, kafka.describe("s").unwrap().topic_id);
    for version in 1..=4 {
        let described = kafka.settings(version, TOPIC, "s").unwrap();
        assert_eq!(described.len(), created.configs.as_ref().unwrap().len());
        settings
            .iter()
            .for_each(|(name, value)| assert_eq!(described[*name], (value.to_string(), false)));
        assert!(described["max.message.bytes"].1);
        assert_eq!(kafka.settings(version, BROKER, "0").unwrap()["num.partitions"].0, "3");
    }
    assert_eq!(kafka.settings(4, TOPIC, "missing"), Err(Code::UnknownTopicOrPartition));
}

#[test]
fn settings_are_edited_or_replaced() {
    let (_server, mut kafka) = start();
    let edit = |kind, edits: &[(i8, &str, &str)]| {
        use incremental_alter_configs_request::*;
        let edits = edits.iter().map(|(operation, name, value)| {
            AlterableConfig::default()
                .with_config_operation(*operation)
                .with_name(text(name))
                .with_value(Some(text(value)))
        });
        let resource =
            AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text("t"));
        IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource.with_configs(edits.collect())])
    };
    kafka.call(0, &edit(TOPIC, &[(0, "retention.ms", "5000"), (2, "cleanup.policy", "compact")]));
    assert_eq!(kafka.overrides(), ["cleanup.policy=compact,delete", "retention.ms=5000"]);
    kafka.call(1, &edit(TOPIC, &[(1, "retention.ms", ""), (3, "cleanup.policy", "delete")]));
    kafka.call(1, &edit(TOPIC, &[(0, "retention.ms", "1")]).with_validate_only(true));
    let refused = kafka.call(1, &edit(TOPIC, &[(0, "retention.ms", "1"), (0, "unknown", "1")]));
    assert_eq!(refused.responses[0].error_code, Code::InvalidConfig.code());
    assert_eq!(
        kafka.call(1, &edit(BROKER, &[])).responses[0].error_code,
        Code::InvalidRequest.code()
    );
    assert_eq!(kafka.overrides(), ["cleanup.policy=compact"]);

    use alter_configs_request::*;
    let setting =
        AlterableConfig::default().with_name(text("retention.bytes")).with_value(Some(text("9")));
    let resource =
        AlterConfigsResource::default().with_resource_type(TOPIC).with_resource_name(text("t"));
    let request =
        AlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![setting])]);
    (0..=2)
        .for_each(|version| assert_eq!(kafka.call(version, &request).responses[0].error_code, 0));
    assert_eq!(kafka.overrides(), ["retention.bytes=9"]);
}

#[test]
fn topics_grow_and_are_deleted_by_name_or_id() {
    let (server, mut kafka) = start();
    let refused = Err(Code::InvalidPartitions);
    for (version, (count, expected)) in
        (0..).zip([(3, Ok(())), (3, refused), (1, refused), (4, Ok(()))])
    {
        let topic = CreatePartitionsTopic::default().with_name(topic_name("t")).with_count(count);
        let reply =
            kafka.call(version, &CreatePartitionsRequest::default().with_topics(vec![topic]));
        assert_eq!(outcome(reply.results[0].error_code, ()), expected);
    }
    let topic = kafka.describe("t").unwrap();
    assert_eq!(topic.partitions.len(), 4);

    let by_id = DeleteTopicsRequest::default()
        .with_topics(vec![DeleteTopicState::default().with_topic_id(topic.topic_id)]);
    assert_eq!(kafka.call(6, &by_id).responses[0].name, Some(topic_name("t")));
    assert_eq!(kafka.call(6, &by_id).responses[0].error_code, Code::UnknownTopicId.code());
    for version in 1..=5 {
        server.create_topic("t", 1);
        let reply = kafka.call(
            version,
            &DeleteTopicsRequest::default().with_topic_names(vec![topic_name("t"); 2]),
        );
        let outcomes = reply.responses.iter().map(|result| outcome(result.error_code, ()));
        assert_eq!(Vec::from_iter(outcomes), [Ok(()), Err(Code::UnknownTopicOrPartition)]);
    }
}

#[test]
fn deleted_records_leave_the_partition_and_its_directory() {
    let (server, mut kafka) = start();
    let one = batch(&["a"]);
    kafka.call(9, &produce("t", [0, 0, 0].map(|partition| (partition, one.clone()))));
    for (version, (offset, expected)) in
        (0..).zip([(1, Ok(1)), (4, Err(Code::OffsetOutOfRange)), (2, Ok(2))])
    {
        let partition = DeleteRecordsPartition::default().with_offset(offset);
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name("t"))
            .with_partitions(vec![partition]);
        let reply = kafka.call(version, &DeleteRecordsRequest::default().with_topics(vec![topic]));
        let result = &reply.topics[0].partitions[0];
        assert_eq!(outcome(result.error_code, result.low_watermark), expected);
    }
    assert_eq!(kafka.read(&fetch("t", [(0, 2)]))[0].log_start_offset, 2);
    for version in 1..=4 {
        let directory = kafka
            .call(version, &DescribeLogDirsRequest::default().with_topics(None))
            .results
            .remove(0);
        assert_eq!(directory.log_dir.as_str(), server.data_dir().to_str().unwrap());
        let sizes = directory.topics[0].partitions.iter().map(|partition| partition.partition_size);
        assert_eq!(Vec::from_iter(sizes), [one.len() as i64, 0]);
        assert!(version < 4 || (1..=directory.total_bytes).contains(&directory.usable_bytes));
    }
}
