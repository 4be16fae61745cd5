"""A second opinion: Kafka's own ProducerPerformance and ConsumerPerformance make the load."""

import csv
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from . import machine
from .contestant import Contestant, Figures, Rows, Setup
from .peers import kafka

TOOL_HEAP = "-Xmx512M"
SUMMARY = re.compile(
    r"(?P<records>\d+) records sent, (?P<rate>[\d.]+) records/sec .* (?P<p50>\d+) ms 50th, "
    r".* (?P<p99>\d+) ms 99th, (?P<p999>\d+) ms 99.9th"
)


class Load(NamedTuple):
    partitions: int
    record_bytes: int
    # Turns --duration into a number of records, which is what the tools take.
    records_per_second: int
    options: str


LOADS = {
    "bulk": Load(16, 1024, 250_000, "--command-property acks=all batch.size=262144"),
    "wide": Load(
        1000,
        200,
        250_000,
        "--key-distribution random --record-key-range 1000000 "
        "--command-property acks=all linger.ms=1",
    ),
}


@dataclass
class Trial:
    """One topic, written and then read."""

    setup: Setup
    load: Load
    address: str
    pid: int

    def __post_init__(self) -> None:
        self.topic = f"bench-{uuid.uuid4().hex[:8]}"
        wanted = round(self.load.records_per_second * self.setup.seconds)
        self.records = max(1, min(wanted, self.setup.bytes_max // self.load.record_bytes))

    def tool(self, name: str, *options: str, cores: frozenset[int] = machine.LOAD_CORE) -> str:
        java = [*kafka.JAVA, TOOL_HEAP, "-Duser.language=en", f"org.apache.kafka.tools.{name}"]
        target = ["--bootstrap-server", self.address, "--topic", self.topic]
        return machine.run([*java, *target, *options], cores)

    def create(self, config: list[str]) -> None:
        options = ["--create", f"--partitions={self.load.partitions}"]
        options += [f"--config={setting}" for setting in config]
        self.tool("TopicCommand", *options, cores=machine.CORES)

    def delete(self) -> None:
        self.tool("TopicCommand", "--delete", cores=machine.CORES)

    def write_and_read(self, workload: str) -> Rows:
        return {f"{workload}-produce": self.produce(), f"{workload}-consume": self.consume()}

    def produce(self) -> Figures:
        cpu_before = machine.cpu_seconds(self.pid)
        sizes = [f"--num-records={self.records}", f"--record-size={self.load.record_bytes}"]
        options = ["--throughput=-1", *sizes, *self.load.options.split()]
        output = self.tool("ProducerPerformance", *options)
        summary = SUMMARY.search(output)
        if not summary:
            raise machine.Failure(f"ProducerPerformance gave no summary: {output[-2000:]}")
        latency = {f"ack_{name}_us": int(summary[name]) * 1e3 for name in ("p50", "p99", "p999")}
        return self.figures(int(summary["records"]), float(summary["rate"]), cpu_before) | latency

    def consume(self) -> Figures:
        cpu_before = machine.cpu_seconds(self.pid)
        output = self.tool(
            "ConsumerPerformance", f"--num-records={self.records}", "--timeout=60000"
        )
        lines = output[output.find("start.time") :].splitlines()
        *_, summary = csv.DictReader(lines, skipinitialspace=True)
        # This rate leaves out the time that it took to join the group.
        records, rate = int(summary["data.consumed.in.nMsg"]), float(summary["fetch.nMsg.sec"])
        return self.figures(records, rate, cpu_before)

    def figures(self, records: int, rate: float, cpu_before: float) -> Figures:
        if records != self.records:
            raise machine.Failure(f"the tool moved {records} records of {self.records}")
        cpu = machine.cpu_seconds(self.pid) - cpu_before
        return {
            "records": records,
            "records_per_second": rate,
            "megabytes_per_second": rate * self.load.record_bytes / 1e6,
            "cpu_seconds_per_gigabyte": cpu / (records * self.load.record_bytes) * 1e9,
            "cpu_seconds_per_million_records": cpu / records * 1e6,
            "peak_rss_megabytes": machine.peak_memory_megabytes(self.pid),
        }


class StreamFlow(Contestant):
    def supports(self, workload: str) -> bool:
        return workload in LOADS

    def install(self, setup: Setup) -> None:
        self.setup = setup
        kafka.install_jars()

    def prepare(self, workload: str) -> None:
        """It has nothing to warm up."""

    @contextmanager
    def serving(self, workload: str) -> Iterator[Trial]:
        (port,) = machine.free_ports(1)
        address = f"{machine.LOOPBACK}:{port}"
        with tempfile.TemporaryDirectory(dir=self.setup.directory) as directory:
            flags = [f"--data-dir={directory}/data", f"--listen={address}", "--cores=1"]
            flags += [f"--http={machine.LOOPBACK}:0", f"--stef={machine.LOOPBACK}:0"]
            log = Path(directory, "server.log")
            with machine.server([self.setup.binary, "serve", *flags], port, log) as server:
                yield Trial(self.setup, LOADS[workload], address, server.pid)
        os.sync()

    def measure(self, workload: str) -> Rows:
        with self.serving(workload) as trial:
            trial.create([])
            return trial.write_and_read(workload)


class Kafka(kafka.Kafka):
    def supports(self, workload: str) -> bool:
        return workload in LOADS

    def prepare(self, workload: str) -> None:
        # The generator gets the JIT through most of its work sooner than the tools would.
        super().prepare(workload)
        deadline = time.monotonic() + self.setup.jit_seconds_max
        with self.broker.compiling_freely():
            while True:
                start, jit_before = time.monotonic(), self.broker.jit_seconds()
                self.measure(workload)
                share = (self.broker.jit_seconds() - jit_before) / (time.monotonic() - start)
                if share < kafka.JIT_QUIET_SHARE or time.monotonic() > deadline:
                    break
        self.setup.notes.append(
            f"{self.name}, {workload}: in the last unmeasured run of the tools, "
            f"the JIT took {share:.0%} of a core."
        )

    def measure(self, workload: str) -> Rows:
        trial = Trial(self.setup, LOADS[workload], self.broker.address, self.broker.pid)
        with self.broker.running():
            trial.create(self.topic_config)
            try:
                self.broker.await_idle()
                written_bytes = trial.records * trial.load.record_bytes
                priming = machine.priming_command(self.setup.directory, written_bytes)
                machine.run(["sh", "-c", priming])
                return trial.write_and_read(workload)
            finally:
                trial.delete()


def contestants() -> list[Contestant]:
    peers = [Kafka(peer.name, peer.is_durable, shared=peer.shared) for peer in kafka.contestants()]
    return [StreamFlow("streamflow", is_durable=True, is_peer=False), *peers]
