"""A client for versions 0 and 1 of the native protocol.

It shares nothing with the broker's codec, so that a mistake there cannot hide by being made
on both sides. Replies are parsed strictly: a missing or a spare byte is an error.
"""

import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

Reply = TypeVar("Reply")


class ApiKey(IntEnum):
    PRODUCE = 0
    FETCH = 1
    OFFSET_COMMIT = 2
    METADATA = 3
    OFFSET_FETCH = 4
    HEARTBEAT = 5
    JOIN_GROUP = 6
    LEAVE_GROUP = 7


class Error(IntEnum):
    NONE = 0
    UNKNOWN = 1
    OFFSET_OUT_OF_RANGE = 2
    INVALID_MESSAGE = 3
    UNKNOWN_TOPIC_OR_PARTITION = 4
    INVALID_MESSAGE_SIZE = 5
    LEADER_NOT_AVAILABLE = 6
    NOT_LEADER_FOR_PARTITION = 7
    REQUEST_TIMED_OUT = 8
    UNKNOWN_MEMBER = 9
    REJOIN_GROUP = 10
    NOT_AUTHORIZED = 11
    STORAGE_FULL = 12


class MalformedReply(Exception):
    """The broker's bytes do not follow the protocol."""


@dataclass(frozen=True)
class Message:
    key: bytes | None
    value: bytes | None
    timestamp_ms: int = 0  # 0 asks the broker for its own time.
    offset: int = 0  # The broker ignores it in a request.


@dataclass(frozen=True)
class Produced:
    error: Error
    offset: int


@dataclass(frozen=True)
class Fetched:
    error: Error
    messages: list[Message]


@dataclass(frozen=True)
class Metadata:
    error: Error
    topics: list[tuple[str | None, int]]


@dataclass(frozen=True)
class Committed:
    error: Error
    offset: int


@dataclass(frozen=True)
class Joined:
    error: Error
    generation: int
    partitions: list[int]


class Reader:
    """Takes big-endian fields from the front of a payload."""

    def __init__(self, payload: bytes) -> None:
        self._rest = memoryview(payload)

    def __len__(self) -> int:
        return len(self._rest)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self):
            raise MalformedReply(f"a field of {size} bytes where {len(self)} remain")
        field, self._rest = self._rest[:size], self._rest[size:]
        return bytes(field)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big", signed=True)

    def error(self) -> Error:
        return Error(self.integer(2))

    def count(self) -> int:
        count = self.integer(4)
        if count < 0:
            raise MalformedReply(f"a list of {count} items")
        return count

    def string(self) -> bytes | None:
        size = self.integer(4)
        return None if size == -1 else self.take(size)

    def message(self) -> Message:
        fields = Reader(self.take(self.integer(4)))
        offset, timestamp_ms = fields.integer(8), fields.integer(8)
        message = Message(fields.string(), fields.string(), timestamp_ms, offset)
        fields.expect_end()
        return message

    def expect_end(self) -> None:
        if len(self):
            raise MalformedReply(f"{len(self)} bytes after the last field")


@dataclass(frozen=True)
class Request(Generic[Reply]):
    """A request's payload, and the way to read its reply."""

    key: ApiKey
    payload: bytes
    parse: Callable[[Reader], Reply]


def encode_string(data: bytes | None) -> bytes:
    return struct.pack(">i", -1) if data is None else struct.pack(">i", len(data)) + data


def encode_names(*names: str) -> bytes:
    return b"".join(encode_string(name.encode()) for name in names)


def encode_message(message: Message) -> bytes:
    fixed = struct.pack(">qq", message.offset, message.timestamp_ms)
    return encode_string(fixed + encode_string(message.key) + encode_string(message.value))


def produce(topic: str, partition: int, messages: Sequence[Message]) -> Request[Produced]:
    def parse(reply: Reader) -> Produced:
        return Produced(reply.error(), reply.integer(8))

    head = encode_string(topic.encode()) + struct.pack(">ii", partition, len(messages))
    return Request(ApiKey.PRODUCE, head + b"".join(map(encode_message, messages)), parse)


def fetch(
    topic: str, partition: int, offset: int, records_max: int = 10_000, bytes_max: int = 1 << 20
) -> Request[Fetched]:
    def parse(reply: Reader) -> Fetched:
        return Fetched(reply.error(), [reply.message() for _ in range(reply.count())])

    position = struct.pack(">iqii", partition, offset, records_max, bytes_max)
    return Request(ApiKey.FETCH, encode_string(topic.encode()) + position, parse)


def metadata(topic: str | None = None) -> Request[Metadata]:
    """Asks for the partition count of one topic, or of all."""

    def parse(reply: Reader) -> Metadata:
        found = Metadata(reply.error(), [])
        while len(reply):
            name = reply.string()
            found.topics.append((None if name is None else name.decode(), reply.integer(4)))
        return found

    name = None if topic is None else topic.encode()
    return Request(ApiKey.METADATA, encode_string(name), parse)


def offset_commit(group: str, topic: str, partition: int, offset: int) -> Request[Error]:
    """Stores the next offset that the group will read."""
    payload = encode_names(group, topic) + struct.pack(">iq", partition, offset)
    return Request(ApiKey.OFFSET_COMMIT, payload, Reader.error)


def offset_fetch(group: str, topic: str, partition: int) -> Request[Committed]:
    def parse(reply: Reader) -> Committed:
        return Committed(reply.error(), reply.integer(8))

    payload = encode_names(group, topic) + struct.pack(">i", partition)
    return Request(ApiKey.OFFSET_FETCH, payload, parse)


def join_group(group: str, member: str, topics: Sequence[str]) -> Request[Joined]:
    def parse(reply: Reader) -> Joined:
        error, generation = reply.error(), reply.integer(4)
        return Joined(error, generation, [reply.integer(4) for _ in range(reply.count())])

    payload = encode_names(group, member) + struct.pack(">i", len(topics)) + encode_names(*topics)
    return Request(ApiKey.JOIN_GROUP, payload, parse)


def heartbeat(group: str, member: str) -> Request[Error]:
    return Request(ApiKey.HEARTBEAT, encode_names(group, member), Reader.error)


def leave_group(group: str, member: str) -> Request[Error]:
    return Request(ApiKey.LEAVE_GROUP, encode_names(group, member), Reader.error)


class Connection:
    """One connection. To pipeline, send several requests, then receive in the same order."""

    def __init__(self, address: tuple[str, int], version: int = 1, timeout_s: float = 30) -> None:
        self.version = version
        self.socket = socket.create_connection(address, timeout_s)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self.socket.makefile("rb")

    def close(self) -> None:
        self._replies.close()
        self.socket.close()

    def frame(self, request: Request[Reply]) -> bytes:
        return encode_string(struct.pack(">hh", request.key, self.version) + request.payload)

    def send(self, request: Request[Reply]) -> None:
        self.socket.sendall(self.frame(request))

    def receive(self, request: Request[Reply]) -> Reply:
        frame = Reader(self._read(Reader(self._read(4)).integer(4)))
        header = (frame.integer(2), frame.integer(2))
        if header != (request.key, self.version):
            raise MalformedReply(f"key and version {header} in the reply to {request.key.name}")
        reply = request.parse(frame)
        frame.expect_end()
        return reply

    def call(self, request: Request[Reply]) -> Reply:
        self.send(request)
        return self.receive(request)

    def _read(self, size: int) -> bytes:
        data = self._replies.read(size)
        if len(data) != size:
            raise ConnectionError("the broker closed the connection")
        return data
