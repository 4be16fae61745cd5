"""A client that asks for what is not served fails soon, and says why."""

import pytest

TRANSACTIONS = ("produce", {"transactional.id": "x"})
NEW_GROUPS = ("consume", {"group.id": "g", "group.protocol": "consumer"})
SHARE_GROUPS = ("share", {"group.id": "g"})


@pytest.mark.parametrize(
    ("client", "wish", "text"),
    [
        ("java", TRANSACTIONS, "StreamFlow does not support transactions"),
        ("librdkafka", TRANSACTIONS, "StreamFlow does not support transactions"),
        ("franz-go", TRANSACTIONS, "unable to initialize a producer ID"),
        ("java", NEW_GROUPS, "Set group.protocol=classic"),
        ("librdkafka", NEW_GROUPS, "ConsumerGroupHeartbeat fatal error: Broker: API version"),
        ("java", SHARE_GROUPS, "does not support the share group protocol"),
        ("librdkafka", SHARE_GROUPS, "ShareGroupHeartbeat fatal error: Broker: API version"),
        ("franz-go", SHARE_GROUPS, "broker is too old"),
    ],
)
def test_the_error_names_the_cause(broker, start, client, wish, text):
    broker.create_topic("t", 1)
    # A client that only retries gives up after a minute, or never.
    assert text in start(client, *wish).failure(within_s=25)


def test_franz_go_falls_back_to_a_classic_group(start, old_group):
    member = start("franz-go", "consume", {**NEW_GROUPS[1], "group.id": "old"}, topic="old")
    member.wait_until(lambda: [record["offset"] for record in member.records()] == [3, 4])
