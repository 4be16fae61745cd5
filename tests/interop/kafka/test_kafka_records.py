"""What one client writes, every other reads."""

import json
import socket
import struct
from itertools import chain

import pytest

from clients import CLIENTS, output_of, wait_until

# In the order of their numbers in a batch's attributes.
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


def samples(writer):
    # Some clients send a batch as it is unless compression makes it smaller.
    texts = [None, "", "żółć 🦀", "long " * 1000]
    # kafka-python refuses a record with neither a key nor a value.
    pairs = [(key, value) for key in texts for value in texts if (key, value) != (None, None)] * 3
    return [
        {"key": key, "value": value, "headers": [["id", f"{writer} {n}"], ["pad", "x" * 500]]}
        for n, (key, value) in enumerate(pairs)
    ]


def contents(records):
    rows = ([record["key"], record["value"], record["headers"]] for record in records)
    return sorted(rows, key=lambda row: row[2])


def in_place(records):
    return sorted(
        [record[field] for field in ("partition", "offset", "key", "value", "headers")]
        for record in records
    )


def with_header_pairs(records):
    return [
        {**record, "headers": [[each["key"], each["value"]] for each in record["headers"]]}
        for record in records
    ]


def stored_codecs(broker, partition):
    """The codec of each batch of the topic "t", from a Fetch of version 4."""
    request = struct.pack(">hhih iiiib", 1, 4, 0, -1, -1, 0, 0, 1 << 24, 0)
    request += struct.pack(">ihc iiqi", 1, 1, b"t", 1, partition, 0, 1 << 24)
    with socket.create_connection(broker.address, 30) as link, link.makefile("rb") as replies:
        link.sendall(struct.pack(">i", len(request)) + request)
        batches = replies.read(int.from_bytes(replies.read(4), "big"))[49:]
    while batches:
        size, attributes = struct.unpack_from(">8xi9xh", batches)
        yield CODECS[attributes & 7]
        batches = batches[12 + size :]


def kcat(broker, *flags, given=""):
    return output_of("kcat", "-b", broker.bootstrap, *flags, given=given)


@pytest.mark.parametrize("codec", CODECS)
def test_every_client_reads_what_every_client_wrote(broker, start, stored, codec):
    broker.create_topic("t", 3)
    clients = [name for name in CLIENTS if name != "kafkajs" or codec in ("none", "gzip")]
    written = []
    for name in clients:
        start(name, "produce", {"compression.type": codec}).send(samples(name)).finish()
        written += samples(name)
        found = {each for partition in range(3) for each in stored_codecs(broker, partition)}
        assert found == {codec}, name

    expected = with_header_pairs(stored())
    assert contents(expected) == contents(written)
    pages = [broker.rest("GET", f"/topics/t/records?partition={n}&limit=999") for n in range(3)]
    assert in_place(with_header_pairs(chain(*pages))) == in_place(expected)

    for reader in [start(name, "consume", {"group.id": name}) for name in clients]:
        reader.wait_until(lambda reader=reader: len(reader.records()) >= len(written))
        reader.finish()
        assert in_place(reader.records()) == in_place(expected), reader.name

    lines = kcat(broker, "-C", "-t", "t", "-e", "-J").splitlines()
    read = [(r["partition"], r["offset"], r["key"], r["payload"]) for r in map(json.loads, lines)]
    assert sorted(read) == [tuple(row[:4]) for row in in_place(expected)]


@pytest.mark.parametrize("client", CLIENTS)
def test_every_acks_value(broker, start, stored, client):
    broker.create_topic("t", 3)
    written = []
    for acks in ("0", "1", "all"):
        start(client, "produce", {"acks": acks}).send(samples(acks)).finish()
        written += samples(acks)
    wait_until(lambda: len(stored()) >= len(written))
    assert contents(with_header_pairs(stored())) == contents(written)


@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_reads_what_rest_wrote(broker, start, stored, client):
    records = [
        {**record, "headers": [{"key": key, "value": value} for key, value in record["headers"]]}
        for record in samples("rest")
    ]
    broker.rest("POST", "/topics/t/records", records)
    reader = start(client, "consume", {"group.id": "g"})
    reader.wait_until(lambda: len(reader.records()) >= len(records))
    assert in_place(reader.records()) == in_place(with_header_pairs(stored()))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("acks", ["0", "1", "all"])
def test_kcat_writes_to_a_new_topic(broker, stored, codec, acks):
    flags = ["-P", "-t", "t", "-p", "0", "-K:", "-Z", "-H", "pad=" + "x" * 500]
    kcat(broker, *flags, "-z", codec, "-X", f"acks={acks}", given="a:1\nb:\n:3\n")
    wait_until(lambda: len(stored()) >= 3)
    pad = [["pad", "x" * 500]]
    expected = [["a", "1", pad], ["b", None, pad], [None, "3", pad]]
    assert contents(with_header_pairs(stored())) == expected
    assert set(stored_codecs(broker, 0)) == {codec}


def test_kcat_lists_looks_up_and_resumes(broker, old_group):
    assert 'topic "old" with 1 partitions' in kcat(broker, "-L")
    assert kcat(broker, "-Q", "-t", "old:0:1700000001500") == "old [0] offset 2\n"
    assert kcat(broker, "-G", "old", "-e", "-f", "%o ", "old") == "3 4 "
    assert broker.rest("GET", "/consumer-groups/old")["lag"] == 0
