"""confluent-kafka, and so librdkafka, behind the commands that clients.py describes."""

from collections.abc import Callable

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    ShareConsumer,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    ResourceType,
)

from driver import Settings, emit, emit_record, rows, run, until_end_of_input


def check(error: KafkaError | None, _message: Message) -> None:
    if error:
        raise KafkaException(error)


def produce(topic: str, settings: Settings) -> None:
    producer = Producer(settings)
    if "transactional.id" in settings:
        producer.init_transactions()
    for key, value, headers in rows():
        producer.produce(topic, value, key, headers=headers, on_delivery=check)
        producer.poll(0)
    producer.flush()


def consume(topic: str, settings: Settings) -> None:
    def report(event: str) -> Callable[[Consumer, list[TopicPartition]], None]:
        return lambda _, partitions: emit(event, [each.partition for each in partitions])

    consumer = Consumer({**settings, "auto.offset.reset": "earliest"})
    consumer.subscribe([topic], on_assign=report("assigned"), on_revoke=report("revoked"))
    for _ in until_end_of_input():
        if (got := consumer.poll(0.1)) is not None:
            check(got.error(), got)
            emit_record(got.partition(), got.offset(), got.key(), got.value(), got.headers())
    consumer.close()


def share(topic: str, settings: Settings) -> None:
    with ShareConsumer(settings) as consumer:
        consumer.subscribe([topic])
        for _ in until_end_of_input():
            for got in consumer.poll(0.1):
                check(got.error(), got)
                emit_record(got.partition(), got.offset(), got.key(), got.value(), got.headers())


def admin(topic: str, settings: Settings) -> None:
    admin = AdminClient(settings)
    admin.create_topics([NewTopic(topic, 2, config={"retention.ms": "3600000"})])[topic].result()
    admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
    emit("partitions", len(admin.list_topics(topic).topics[topic].partitions))

    resource = ConfigResource(ResourceType.TOPIC, topic)
    emit("retention", admin.describe_configs([resource])[resource].result()["retention.ms"].value)
    change = ConfigEntry("retention.ms", "7200000", incremental_operation=AlterConfigOpType.SET)
    resource.add_incremental_config(change)
    admin.incremental_alter_configs([resource])[resource].result()

    emit("groups", [group.group_id for group in admin.list_consumer_groups().result().valid])
    emit("state", admin.describe_consumer_groups(["old"])["old"].result().state.name)
    offsets = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions("old")])["old"]
    emit("committed", offsets.result().topic_partitions[0].offset)
    admin.delete_consumer_groups(["old"])["old"].result()
    admin.delete_topics(["old"])["old"].result()


run(produce, consume, share, admin)
