"""Each error that one node can give, in a reply of the usual shape."""

import struct
from dataclasses import replace

import pytest

from native_client import Error, Fetched, Message, Metadata, Produced, fetch, metadata, produce

ONE = [Message(b"key", b"value", 1)]
UNKNOWN = Error.UNKNOWN_TOPIC_OR_PARTITION


def test_offset_out_of_range(client):
    client.call(produce("t", 0, ONE))
    assert client.call(fetch("t", 0, 1)) == Fetched(Error.NONE, [])
    for offset in (2, 2**63 - 1, -1, -(2**63)):
        assert client.call(fetch("t", 0, offset)) == Fetched(Error.OFFSET_OUT_OF_RANGE, [])


def test_unknown_topic(client):
    assert client.call(fetch("none", 0, 0)) == Fetched(UNKNOWN, [])
    assert client.call(metadata("none")) == Metadata(UNKNOWN, [("none", 0)])


def test_unknown_partition(client):
    client.call(produce("t", 0, ONE))
    for partition in (3, 2**31 - 1, -1):
        assert client.call(produce("t", partition, ONE)) == Produced(UNKNOWN, -1)
        assert client.call(fetch("t", partition, 0)) == Fetched(UNKNOWN, [])


def test_no_topic_is_created_when_that_is_turned_off(broker, connect):
    broker.kill_and_restart("--auto-create-topics", "false")
    client = connect()
    assert client.call(produce("t", 0, ONE)) == Produced(UNKNOWN, -1)
    assert client.call(metadata()).topics == []


def test_a_bad_topic_name_creates_nothing(client):
    for name in ("a b", "a/b", "..", "ü", "x" * 1000):
        assert client.call(produce(name, 0, ONE)) == Produced(Error.INVALID_MESSAGE, -1)
    assert client.call(metadata()).topics == []


@pytest.mark.parametrize(
    ("position", "lie"),
    [(9, 2), (9, -1), (9, 2**31 - 1), (13, 31), (13, 33), (13, -1), (33, 99), (33, -2), (40, 6)],
)
def test_a_wrong_count_or_length_is_an_invalid_message(client, position, lie):
    # The count is at byte 9, and the lengths of message, key and value at 13, 33 and 40.
    request = produce("t", 0, ONE)
    payload = bytearray(request.payload)
    struct.pack_into(">i", payload, position, lie)
    reply = client.call(replace(request, payload=bytes(payload)))
    assert reply == Produced(Error.INVALID_MESSAGE, -1)
    assert client.call(request) == Produced(Error.NONE, 0)


def test_a_short_payload_is_an_invalid_message(client):
    for request, reply in [
        (produce("t", 0, ONE * 2), Produced(Error.INVALID_MESSAGE, -1)),
        (fetch("t", 0, 0), Fetched(Error.INVALID_MESSAGE, [])),
        (metadata("t"), Metadata(Error.INVALID_MESSAGE, [(None, 0)])),
    ]:
        for size in reversed(range(len(request.payload))):
            assert client.call(replace(request, payload=request.payload[:size])) == reply


def test_a_produce_without_messages_is_an_invalid_message(client):
    assert client.call(produce("t", 0, [])) == Produced(Error.INVALID_MESSAGE, -1)


def test_a_message_may_have_nearly_ten_mebibytes(client):
    large = Message(None, b"x" * ((10 << 20) - 100), 1)
    assert client.call(produce("t", 0, [large])) == Produced(Error.NONE, 0)
    assert client.call(fetch("t", 0, 0)).messages == [large]
    # The first is above the limit on a batch, and the second above that on a frame.
    for size in (10 << 20, 13 << 20):
        reply = client.call(produce("t", 0, [Message(None, bytes(size))]))
        assert reply == Produced(Error.INVALID_MESSAGE_SIZE, -1)


def test_storage_full_refuses_writes_and_still_serves_reads(broker, connect):
    connect().call(produce("t", 0, ONE))
    broker.kill_and_restart("--disk-reserve", "1000PB")
    client = connect()
    assert client.call(produce("t", 0, ONE)) == Produced(Error.STORAGE_FULL, -1)
    assert client.call(fetch("t", 0, 0)) == Fetched(Error.NONE, ONE)
