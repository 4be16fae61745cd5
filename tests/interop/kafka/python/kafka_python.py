"""kafka-python behind the commands that clients.py describes."""

# mypy: disable-error-code="import-untyped"

from kafka import ConsumerRebalanceListener, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource, KafkaAdminClient, NewPartitions, NewTopic

from driver import Settings, emit, emit_record, rows, run, until_end_of_input


def keywords(settings: Settings) -> Settings:
    values = {"0": 0, "1": 1, "none": None}
    return {name.replace(".", "_"): values.get(text, text) for name, text in settings.items()}


def produce(topic: str, settings: Settings) -> None:
    producer = KafkaProducer(**keywords(settings))
    for sent in [producer.send(topic, value, key, headers) for key, value, headers in rows()]:
        sent.get()
    producer.close()


class Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        emit("assigned", [each.partition for each in assigned])

    def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        emit("revoked", [each.partition for each in revoked])


def consume(topic: str, settings: Settings) -> None:
    consumer = KafkaConsumer(**keywords(settings), auto_offset_reset="earliest")
    consumer.subscribe([topic], listener=Listener())
    for _ in until_end_of_input():
        for records in consumer.poll(100).values():
            for got in records:
                emit_record(got.partition, got.offset, got.key, got.value, got.headers)
    consumer.close()


def admin(topic: str, settings: Settings) -> None:
    admin = KafkaAdminClient(**keywords(settings))
    admin.create_topics([NewTopic(topic, 2, 1, topic_configs={"retention.ms": "3600000"})])
    admin.create_partitions({topic: NewPartitions(4)})
    emit("partitions", len(admin.describe_topics([topic])[0]["partitions"]))

    [reply] = admin.describe_configs([ConfigResource("topic", topic, {"retention.ms": None})])
    [(*_, [(_, retention, *_)])] = reply.resources
    emit("retention", retention)
    admin.alter_configs([ConfigResource("topic", topic, {"retention.ms": "7200000"})])

    emit("groups", [group for group, _ in admin.list_consumer_groups()])
    emit("state", admin.describe_consumer_groups(["old"])[0].state)
    emit("committed", admin.list_consumer_group_offsets("old")[TopicPartition("old", 0)].offset)
    admin.delete_consumer_groups(["old"])
    admin.delete_topics(["old"])


run(produce, consume, admin)
