"""What the Python clients share of the commands that clients.py describes."""

import json
import sys
from collections.abc import Callable, Iterator
from threading import Thread
from typing import Any

Settings = dict[str, Any]
Headers = list[tuple[str, Any]]


def run(*commands: Callable[[str, Settings], None]) -> None:
    name, topic, settings = sys.argv[1:]
    {command.__name__: command for command in commands}[name](topic, json.loads(settings))


def emit(name: str, value: object) -> None:
    print(json.dumps({name: value}, default=bytes.decode), flush=True)


def emit_record(
    partition: object, offset: object, key: object, value: object, headers: object
) -> None:
    place = {"partition": partition, "offset": offset}
    emit("record", {**place, "key": key, "value": value, "headers": headers})


def rows() -> Iterator[tuple[bytes | None, bytes | None, Headers]]:
    def encode(text: str | None) -> bytes | None:
        return None if text is None else text.encode()

    for row in map(json.loads, sys.stdin):
        headers = [(name, encode(value)) for name, value in row["headers"]]
        yield encode(row["key"]), encode(row["value"]), headers


def until_end_of_input() -> Iterator[None]:
    reader = Thread(target=sys.stdin.read, daemon=True)
    reader.start()
    while reader.is_alive():
        yield
