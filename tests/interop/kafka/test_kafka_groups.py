"""Consumer groups, as their members see them."""

import pytest

from clients import CLIENTS

ALL = {0, 1, 2, 3}
RECENT = ["java", "librdkafka", "franz-go", "sarama"]
STRATEGY = "partition.assignment.strategy"
JAVA_ASSIGNORS = {"range": "RangeAssignor", "cooperative-sticky": "CooperativeStickyAssignor"}


@pytest.fixture(autouse=True)
def topic(broker):
    broker.create_topic("t", len(ALL))


@pytest.fixture
def join(start):
    def join(client, assignor=None, instance=None):
        if assignor and client == "java":
            assignor = f"org.apache.kafka.clients.consumer.{JAVA_ASSIGNORS[assignor]}"
        settings = {"group.id": "g", STRATEGY: assignor, "group.instance.id": instance}
        return start(client, "consume", {name: text for name, text in settings.items() if text})

    return join


def deliver(broker, value, *members):
    """Writes a record to each partition, and waits for the member that holds it to read it."""
    broker.rest("POST", "/topics/t/records", [{"partition": n, "value": value} for n in ALL])
    for member in members:
        member.wait_until(lambda member=member: partitions_read(member, value) == member.held())


def partitions_read(member, value):
    return {record["partition"] for record in member.records() if record["value"] == value}


def settle(*members):
    def is_fair():
        shares = [member.held() for member in members]
        return set().union(*shares) == ALL and len({len(share) for share in shares}) == 1

    members[-1].wait_until(lambda: is_fair() and sum(len(m.held()) for m in members) == len(ALL))


@pytest.mark.parametrize(
    ("client", "assignor"),
    [(client, None) for client in CLIENTS]
    + [("franz-go", "range")]
    + [(client, "cooperative-sticky") for client in RECENT],
)
def test_members_share_hand_over_and_resume(broker, join, client, assignor):
    first = join(client, assignor)
    settle(first)
    deliver(broker, "alone", first)

    second = join(client, assignor)
    settle(first, second)
    deliver(broker, "shared", first, second)
    if assignor == "cooperative-sticky":
        revoked = [n for event, value in first.events if event == "revoked" for n in value]
        assert sorted(revoked) == sorted(second.held())

    first.finish()
    settle(second)
    deliver(broker, "handed over", second)
    second.finish()
    group = broker.rest("GET", "/consumer-groups/g")
    assert (group["state"], [each["committedOffset"] for each in group["offsets"]]) == (
        "EMPTY",
        [3] * len(ALL),
    )

    broker.kill_and_restart()
    third = join(client, assignor)
    settle(third)
    deliver(broker, "resumed", third)
    records = first.records() + second.records() + third.records()
    places = sorted((record["partition"], record["offset"]) for record in records)
    assert places == [(partition, offset) for partition in sorted(ALL) for offset in range(4)]


@pytest.mark.parametrize("client", RECENT)
def test_a_static_member_returns_without_a_rebalance(broker, join, client):
    first = join(client, "range", "first")
    settle(first)
    second = join(client, "range", "second")
    settle(first, second)
    generation = broker.rest("GET", "/consumer-groups/g")["generationId"]

    second.kill()
    again = join(client, "range", "second")
    again.wait_until(lambda: again.held() == second.held())
    deliver(broker, "after", first, again)
    assert broker.rest("GET", "/consumer-groups/g")["generationId"] == generation


def test_different_clients_share_a_group(broker, join):
    members = [join(client, "range") for client in RECENT]
    settle(*members)
    deliver(broker, "mixed", *members)
