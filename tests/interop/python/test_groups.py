"""Committed offsets, and the way that partitions pass between the members of a group."""

import random
from dataclasses import replace

import pytest

from native_client import (
    Committed,
    Error,
    Joined,
    heartbeat,
    join_group,
    leave_group,
    offset_commit,
    offset_fetch,
)

ALL = list(range(6))
NO_OFFSET = Committed(Error.NONE, -1)
INVALID = Error.INVALID_MESSAGE
UNKNOWN = Error.UNKNOWN_TOPIC_OR_PARTITION


@pytest.fixture(autouse=True)
def topic(broker):
    broker.create_topic("t", len(ALL))


def join(client, member, topics=("t",)):
    joined = client.call(join_group("g", member, topics))
    assert joined.error == Error.NONE
    return joined


def beat(client, member):
    return client.call(heartbeat("g", member))


def settled_pair(client):
    join(client, "a")
    join(client, "b")
    return join(client, "a"), join(client, "b")


def test_an_offset_belongs_to_one_group_topic_and_partition(broker, client):
    broker.create_topic("u", 2)
    assert client.call(offset_fetch("g", "t", 1)) == NO_OFFSET
    for offset in (7, 2**63 - 1, 0, 3):
        assert client.call(offset_commit("g", "t", 1, offset)) == Error.NONE
        assert client.call(offset_fetch("g", "t", 1)) == Committed(Error.NONE, offset)
    for other in [("G", "t", 1), ("g", "u", 1), ("g", "t", 0)]:
        assert client.call(offset_fetch(*other)) == NO_OFFSET


def test_pipelined_commits_take_effect_in_order(client):
    requests = [offset_commit("g", "t", 0, offset) for offset in range(50, 0, -1)]
    requests.append(offset_fetch("g", "t", 0))
    for request in requests:
        client.send(request)
    replies = [client.receive(request) for request in requests]
    assert replies == [Error.NONE] * 50 + [Committed(Error.NONE, 1)]


def test_a_partition_moves_only_after_its_owner_has_rejoined(client):
    alone = join(client, "a")
    assert alone.partitions == ALL
    assert beat(client, "a") == Error.NONE

    waiting = join(client, "b")
    assert waiting.generation > alone.generation
    assert waiting.partitions == []
    # Hearing of the change is not yet letting go.
    assert beat(client, "a") == Error.REJOIN_GROUP
    assert join(client, "b") == waiting

    kept = join(client, "a")
    assert (kept.generation, len(kept.partitions)) == (waiting.generation, 3)
    assert beat(client, "b") == Error.REJOIN_GROUP
    assert sorted(kept.partitions + join(client, "b").partitions) == ALL
    assert (beat(client, "a"), beat(client, "b")) == (Error.NONE, Error.NONE)


def test_a_member_that_leaves_frees_its_partitions(client):
    _, before = settled_pair(client)
    assert client.call(leave_group("g", "a")) == Error.NONE
    assert beat(client, "a") == Error.UNKNOWN_MEMBER
    assert beat(client, "b") == Error.REJOIN_GROUP
    after = join(client, "b")
    assert after.generation > before.generation
    assert after.partitions == ALL


def test_a_newcomer_takes_only_its_share(client):
    before = settled_pair(client)
    join(client, "c")
    for member, old in zip("ab", before, strict=True):
        kept = join(client, member).partitions
        assert len(kept) == 2
        assert set(kept) < set(old.partitions)
    assert len(join(client, "c").partitions) == 2


def test_no_partition_is_ever_held_twice(client):
    dice, held = random.Random(1), {}
    for _ in range(200):
        member = dice.choice("abcde")
        if member in held and dice.random() < 0.3:
            assert client.call(leave_group("g", member)) == Error.NONE
            del held[member]
        else:
            held[member] = join(client, member).partitions
        taken = [partition for partitions in held.values() for partition in partitions]
        assert len(taken) == len(set(taken))

    for member in list(held) * 2:
        if beat(client, member) == Error.REJOIN_GROUP:
            held[member] = join(client, member).partitions
    assert sorted(partition for partitions in held.values() for partition in partitions) == ALL
    sizes = [len(partitions) for partitions in held.values()]
    assert max(sizes) - min(sizes) <= 1


def test_mixed_subscriptions_are_refused(broker, client):
    broker.create_topic("u", 2)
    assert join(client, "a", ["t", "u"]).partitions == ALL
    assert client.call(join_group("g", "b", ["t"])) == Joined(INVALID, -1, [])
    assert (beat(client, "a"), beat(client, "b")) == (Error.NONE, Error.UNKNOWN_MEMBER)
    assert join(client, "b", ["u", "t"]).partitions == []


def test_offsets_and_members_survive_a_kill(broker, connect):
    client = connect()
    pair = settled_pair(client)
    groups = [f"grüppe / {index}" for index in range(100)]
    for offset, group in enumerate(groups):
        assert client.call(offset_commit(group, "t", 5, offset)) == Error.NONE

    broker.kill_and_restart()
    client = connect()
    assert [client.call(offset_fetch(group, "t", 5)).offset for group in groups] == list(range(100))
    assert (beat(client, "a"), beat(client, "b")) == (Error.NONE, Error.NONE)
    assert (join(client, "a"), join(client, "b")) == pair


def test_a_kill_does_not_cut_a_hand_over_short(broker, connect):
    client = connect()
    join(client, "a")
    join(client, "b")

    broker.kill_and_restart()
    client = connect()
    assert join(client, "b").partitions == []
    assert beat(client, "a") == Error.REJOIN_GROUP
    assert sorted(join(client, "a").partitions + join(client, "b").partitions) == ALL


def test_a_topic_that_is_created_again_has_no_old_offsets(broker, connect):
    client = connect()
    for group in ("asked at once", "asked later"):
        assert client.call(offset_commit(group, "t", 0, 9)) == Error.NONE
    broker.rest("DELETE", "/topics/t")
    broker.create_topic("t", 1)
    assert client.call(offset_fetch("asked at once", "t", 0)) == NO_OFFSET
    broker.kill_and_restart()
    assert connect().call(offset_fetch("asked later", "t", 0)) == NO_OFFSET


def test_errors_keep_the_shape_of_their_replies(client):
    for place in [("none", 0), ("t", 6), ("t", -1)]:
        assert client.call(offset_commit("g", *place, 1)) == UNKNOWN
        assert client.call(offset_fetch("g", *place)) == Committed(UNKNOWN, -1)
    assert client.call(offset_commit("g", "t", 0, -1)) == INVALID
    assert client.call(offset_commit("", "t", 0, 1)) == INVALID
    assert client.call(offset_fetch("", "t", 0)) == Committed(INVALID, -1)
    assert client.call(join_group("g", "a", ["t", "none"])) == Joined(UNKNOWN, -1, [])
    for group, member, topics in [("", "a", ["t"]), ("g", "", ["t"]), ("g", "a", [])]:
        assert client.call(join_group(group, member, topics)) == Joined(INVALID, -1, [])
    assert beat(client, "a") == Error.UNKNOWN_MEMBER
    assert client.call(leave_group("g", "a")) == Error.UNKNOWN_MEMBER


def test_a_short_payload_is_an_invalid_message(client):
    for request, reply in [
        (offset_commit("g", "t", 0, 1), INVALID),
        (offset_fetch("g", "t", 0), Committed(INVALID, -1)),
        (join_group("g", "a", ["t"]), Joined(INVALID, -1, [])),
        (heartbeat("g", "a"), INVALID),
        (leave_group("g", "a"), INVALID),
    ]:
        for size in range(len(request.payload)):
            assert client.call(replace(request, payload=request.payload[:size])) == reply
    assert client.call(offset_fetch("g", "t", 0)) == NO_OFFSET
