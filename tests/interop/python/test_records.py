"""Records go in and come back."""

import time
from dataclasses import replace

from native_client import (
    Error,
    Fetched,
    Message,
    Metadata,
    Produced,
    encode_message,
    fetch,
    metadata,
    produce,
)


def numbered(count, start=0):
    """Messages of one size, each holding the offset that it should get."""
    return [Message(b"k%05d" % n, b"v%099d" % n, 1000 + n, n) for n in range(start, start + count)]


def test_the_bytes_on_the_wire(connect):
    client = connect()
    message = "0000001a 0000000000000000 0000000000000007 ffffffff 00000002 6869"
    exchanges = [
        (
            f"0000002f 0000 0001 00000001 74 00000002 00000001 {message}",
            "0000000e 0000 0001 0000 0000000000000000",
        ),
        (
            "0000001d 0001 0001 00000001 74 00000002 0000000000000000 0000000a 00001000",
            f"00000028 0001 0001 0000 00000001 {message}",
        ),
        ("00000008 0003 0001 ffffffff", "0000000f 0003 0001 0000 00000001 74 00000003"),
    ]
    with client.socket.makefile("rb") as replies:
        for request, reply in exchanges:
            client.socket.sendall(bytes.fromhex(request))
            assert replies.read(len(bytes.fromhex(reply))) == bytes.fromhex(reply)


def test_produce_returns_the_first_offset_and_fetch_starts_anywhere(client):
    messages = numbered(9)
    for start, end in [(0, 4), (4, 5), (5, 9)]:
        assert client.call(produce("t", 0, messages[start:end])) == Produced(Error.NONE, start)
    for offset in range(10):
        assert client.call(fetch("t", 0, offset)) == Fetched(Error.NONE, messages[offset:])


def test_partitions_and_topics_count_their_own_offsets(client):
    places = [(topic, partition) for topic in ("a", "A", "a.b_c-1") for partition in range(3)]
    for place in places:
        message = Message(None, repr(place).encode(), 1)
        assert client.call(produce(*place, [message])) == Produced(Error.NONE, 0)
    for place in places:
        assert client.call(fetch(*place, 0)).messages == [Message(None, repr(place).encode(), 1)]


def test_the_broker_assigns_offsets(client):
    client.call(produce("t", 0, [replace(m, offset=-77) for m in numbered(3)]))
    assert client.call(fetch("t", 0, 0)).messages == numbered(3)


def test_null_empty_and_binary_keys_and_values_stay_apart(client):
    samples = [None, b"", b"\0", b"\xff\xff\xff\xff", "żółć 🦀".encode(), bytes(range(256)) * 70]
    pairs = [(key, value) for key in samples for value in samples]
    messages = [Message(key, value, 5, n) for n, (key, value) in enumerate(pairs)]
    client.call(produce("t", 0, messages))
    assert client.call(fetch("t", 0, 0)).messages == messages


def test_timestamps_are_kept_in_any_order(client):
    stamps = [1_700_000_000_000, 1, 2**63 - 1, 1_600_000_000_000, -1, -(2**63)]
    client.call(produce("t", 0, [Message(None, b"", stamp) for stamp in stamps]))
    assert [m.timestamp_ms for m in client.call(fetch("t", 0, 0)).messages] == stamps


def test_timestamp_zero_means_now(client):
    before_ms = time.time_ns() // 1_000_000
    client.call(produce("t", 0, [Message(None, b"", 42), Message(None, b"", 0)]))
    after_ms = time.time_ns() // 1_000_000
    given, filled = client.call(fetch("t", 0, 0)).messages
    assert given.timestamp_ms == 42
    assert before_ms <= filled.timestamp_ms <= after_ms


def test_max_records(client):
    for start in (0, 10):
        client.call(produce("t", 0, numbered(10, start)))
    for limit in (1, 2, 7, 8, 17, 18, 2**31 - 1):
        assert client.call(fetch("t", 0, 3, records_max=limit)).messages == numbered(17, 3)[:limit]


def test_max_bytes(client):
    for start in range(0, 20, 2):
        client.call(produce("t", 0, numbered(2, start)))
    size = len(encode_message(numbered(1)[0]))
    for limit, count in [(2 * size, 2), (6 * size - 1, 5), (6 * size, 6), (2**31 - 1, 17)]:
        assert client.call(fetch("t", 0, 3, bytes_max=limit)).messages == numbered(count, 3)


def test_fetch_returns_one_message_even_above_max_bytes(client):
    messages = [Message(None, bytes(3 << 20), 1, n) for n in range(2)]
    client.call(produce("t", 0, messages))
    for limit in (0, 1, 1 << 20):
        assert client.call(fetch("t", 0, 0, bytes_max=limit)).messages == messages[:1]


def test_pipelined_replies_keep_request_order(client):
    # Slow requests (a topic to create, a write to flush) alternate with ones answered at once.
    script = []
    for n in range(300):
        script.append((produce("t", n % 3, numbered(1, n // 3)), Produced(Error.NONE, n // 3)))
        script.append((metadata("t"), Metadata(Error.NONE, [("t", 3)])))
        script.append((fetch("none", 0, 0), Fetched(Error.UNKNOWN_TOPIC_OR_PARTITION, [])))
    client.socket.sendall(b"".join(client.frame(request) for request, _ in script))
    for request, reply in script:
        assert client.receive(request) == reply
    for partition in range(3):
        assert client.call(fetch("t", partition, 0)).messages == numbered(100)


def test_a_request_may_arrive_a_byte_at_a_time(client):
    request = produce("t", 0, [Message(b"k", b"v")])
    for byte in client.frame(request):
        client.socket.sendall(bytes([byte]))
        time.sleep(0.001)
    assert client.receive(request) == Produced(Error.NONE, 0)


def test_only_produce_creates_a_topic(client):
    client.call(fetch("read", 0, 0))
    client.call(metadata("described"))
    assert client.call(metadata()) == Metadata(Error.NONE, [])
    for topic in ("one", "two"):
        client.call(produce(topic, 2, numbered(1)))
    assert client.call(metadata("one")) == Metadata(Error.NONE, [("one", 3)])
    assert sorted(client.call(metadata()).topics) == [("one", 3), ("two", 3)]


def test_topics_and_acknowledged_records_survive_sigkill(broker, connect):
    for start in range(0, 150, 50):
        for partition in range(3):
            reply = connect().call(produce("t", partition, numbered(50, start)))
            assert reply == Produced(Error.NONE, start)
        broker.kill_and_restart()
        client = connect()
        assert client.call(metadata()).topics == [("t", 3)]
        for partition in range(3):
            assert client.call(fetch("t", partition, 0)).messages == numbered(start + 50)
