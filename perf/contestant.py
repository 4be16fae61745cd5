"""What every contestant is given, and what it must do."""

import json
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import machine

BROKER_WORKLOADS = ("bulk", "wide", "chatty", "latency", "fanout", "replay")
WORKLOADS = (*BROKER_WORKLOADS, "ingest")
# The rows of `ingest`, each with its options.
INGEST_ROWS = {
    "ingest": (),
    "ingest-keyed": ("--keyed",),
    "ingest-idempotent": ("--idempotent",),
}
# Far above what one core takes in small records, and so a bound for the file that primes memory.
SMALL_RECORD_BYTES_PER_SECOND_MAX = 150_000_000

# Numbers, under the names that `streamflow bench --json` gives them.
Figures = dict[str, float]
# The figures of one run, by row of the report. Only `replay` and `ingest` have more than one.
Rows = dict[str, Figures]


@dataclass
class Setup:
    binary: Path
    # Deleted at the end, with all that is in it.
    directory: Path
    seconds: float
    bytes_max: int
    jit_seconds_max: float
    # Stops whatever outlasts a run.
    stack: ExitStack
    # What a reader of the report should know about how a contestant was run.
    notes: list[str] = field(default_factory=list)

    def limits(self, workload: str) -> list[str]:
        """The options that end a run, which every load generator takes."""
        # The first write to a partition is slow in Kafka, and `wide` has a thousand.
        warmup_seconds = self.seconds / (2 if workload == "wide" else 4)
        return [
            f"--duration={round(self.seconds * 1000)}ms",
            f"--warmup={round(warmup_seconds * 1000)}ms",
            f"--bytes-max={self.run_bytes_max(workload)}",
        ]

    def run_bytes_max(self, workload: str) -> int:
        if workload in ("wide", "chatty", "latency"):
            return min(self.bytes_max, round(self.seconds * SMALL_RECORD_BYTES_PER_SECOND_MAX))
        return self.bytes_max

    def cache_options(self, workload: str, data: Path) -> list[str]:
        """The options that treat a broker that relies on the page cache fairly."""
        priming = machine.priming_command(self.directory, self.run_bytes_max(workload))
        return [f"--before-writing={priming}", f"--before-replay={machine.chilling_command(data)}"]

    def bench_command(self, workload: str, *options: str) -> machine.Command:
        return [self.binary, "bench", workload, "--json", "--dir", self.directory, *options]

    def bench(self, workload: str, *options: str) -> list[dict[str, Any]]:
        output = machine.run(self.bench_command(workload, *options))
        return list(json.loads(output)["results"])

    def measure(self, workload: str, *options: str) -> Rows:
        results = self.bench(workload, *self.limits(workload), *options)
        # Of the two yardsticks of `replay`, the slower comes last and stays.
        results.sort(key=lambda row: -row["median"]["megabytes_per_second"])
        return {row["workload"]: row["median"] for row in results}


@dataclass
class Contestant(ABC):
    name: str
    # Whether it acknowledges only what is on the device.
    is_durable: bool
    is_peer: bool = True

    def supports(self, workload: str) -> bool:
        return workload in BROKER_WORKLOADS

    @abstractmethod
    def install(self, setup: Setup) -> None:
        """Fetches and builds what it needs, before anything is measured."""

    @abstractmethod
    def prepare(self, workload: str) -> None:
        """Warms up or tunes, once before a workload's rounds."""

    @abstractmethod
    def measure(self, workload: str) -> Rows:
        """Makes one verified run, and leaves nothing that uses a core or the disk."""
