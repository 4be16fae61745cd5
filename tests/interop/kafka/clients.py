"""Runs real Kafka clients, each behind a thin program that takes `COMMAND TOPIC SETTINGS`.

SETTINGS is a JSON object with the names of Kafka's settings. A program prints events, as JSON
objects with one field, and exits with an error at the client's first.

produce   Writes the records on standard input, which are JSON lines with `key`, `value` and
          `headers`, and exits once all are acknowledged.
consume   Reads for a group, from the earliest offset, until standard input ends, and then closes
          the consumer. Its events are `record`, `assigned` and `revoked`.
share     The same for a share group.
admin     Creates, grows and alters TOPIC, and describes and deletes the group and topic "old".
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import Any

HERE = Path(__file__).parent
BUILT = HERE.parents[2] / "target" / "interop"
PATIENCE_S = 60

# The options shorten the start, which is most of a JVM's life here.
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m"]
JAVA += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-classpath"]
JAVA.append(f"{BUILT}/java/classes:{(BUILT / 'java' / 'classpath').read_text()}")

CLIENTS = {
    "java": [*JAVA, "interop.Driver"],
    "librdkafka": [sys.executable, "-B", f"{HERE}/python/librdkafka.py"],
    "franz-go": [f"{BUILT}/franz"],
    "sarama": [f"{BUILT}/sarama"],
    "kafkajs": ["node", f"{BUILT}/node/kafkajs.js"],
    "kafka-python": [sys.executable, "-B", f"{HERE}/python/kafka_python.py"],
}


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE_S} s"
        time.sleep(0.05)


def output_of(*command: str, given: str = "") -> str:
    done = subprocess.run(
        command, check=False, input=given, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Program:
    """A running client. `cleanup` ends it, and prints its log for the report of a failure."""

    def __init__(
        self, cleanup: ExitStack, client: str, command: str, topic: str, settings: Mapping[str, str]
    ) -> None:
        self.name = f"{client} {command}"
        self.events: list[tuple[str, Any]] = []
        self._log = cleanup.enter_context(TemporaryFile("a+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [*CLIENTS[client], command, topic, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input = self._process.stdin
        self._reader = Thread(target=self._collect, args=[self._process.stdout], daemon=True)
        self._reader.start()
        cleanup.callback(lambda: print(f"== {self.name}\n{self.log()[-4000:]}"))
        cleanup.callback(self.kill)

    def _collect(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.events.extend(json.loads(line).items())

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def send(self, records: Iterable[object]) -> "Program":
        self._input.writelines(json.dumps(record) + "\n" for record in records)
        self._input.flush()
        return self

    def records(self) -> list[Any]:
        return [value for name, value in self.events if name == "record"]

    def held(self) -> set[int]:
        """The partitions that the client believes to be its own."""
        held: set[int] = set()
        for name, value in self.events:
            if name == "assigned":
                held.update(value)
            elif name == "revoked":
                held.difference_update(value)
        return held

    def wait_until(self, condition: Callable[[], object]) -> None:
        wait_until(lambda: condition() or not self._reader.is_alive())
        assert condition(), f"{self.name} ended early: {self.log()}"

    def finish(self) -> None:
        self._input.close()
        assert self._process.wait(PATIENCE_S) == 0, f"{self.name} failed: {self.log()}"
        self._reader.join()

    def failure(self, within_s: float) -> str:
        """The log of a program that fails by itself."""
        assert self._process.wait(within_s) != 0
        return self.log()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._input.close()
