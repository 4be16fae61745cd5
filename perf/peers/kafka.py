"""Apache Kafka in KRaft mode: one JVM, which is held stopped between its runs."""

import base64
import os
import shutil
import signal
import subprocess
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import machine
from ..contestant import Contestant, Rows, Setup

POM = machine.ROOT / "perf/kafka-jars/pom.xml"
JARS = machine.INSTALLED / "kafka"
# As kafka-run-class.sh and kafka-server-start.sh have them.
JAVA = [
    "java",
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-Djava.awt.headless=true",
    f"--class-path={JARS}/*",
]
BROKER_HEAP = ["-Xmx1G", "-Xms1G"]
# The JIT is quiet once it takes less than this share of a core for that long.
JIT_QUIET_SHARE, JIT_QUIET_SECONDS = 0.05, 2.0
WARMUP_BYTES_MAX = "4GiB"

PROPERTIES = """\
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://{address},CONTROLLER://{controller}
advertised.listeners=PLAINTEXT://{address}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{controller}
log.dirs={data}
offsets.topic.replication.factor=1
# Being held stopped must not fence the broker.
broker.session.timeout.ms=86400000
# Deleted topics go at once, and not a minute later in another run.
log.segment.delete.delay.ms=500
log.initial.task.delay.ms=500
"""


def install_jars() -> None:
    installed = JARS / POM.name
    if not installed.exists() or installed.read_text() != POM.read_text():
        machine.note("installing Kafka")
        shutil.rmtree(JARS, ignore_errors=True)
        copy = ["dependency:copy-dependencies", f"-DoutputDirectory={JARS}"]
        machine.run(["mvn", "--batch-mode", "--quiet", "--file", POM, *copy])
        shutil.copy(POM, installed)


class Broker:
    def __init__(self, setup: Setup) -> None:
        install_jars()
        port, controller_port = machine.free_ports(2)
        self.address = f"{machine.LOOPBACK}:{port}"
        self.data = setup.directory / "kafka"
        controller = f"{machine.LOOPBACK}:{controller_port}"
        config = setup.directory / "kafka.properties"
        config.write_text(
            PROPERTIES.format(address=self.address, controller=controller, data=self.data)
        )
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        storage = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}"]
        machine.run([*JAVA, *storage, "--config", config])
        command: machine.Command = [*JAVA, *BROKER_HEAP, "kafka.Kafka", config]
        started = machine.server(command, port, setup.directory / "kafka.log")
        self.process = setup.stack.enter_context(started)
        self.pid = self.process.pid
        self.await_idle()
        self.process.send_signal(signal.SIGSTOP)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Lets it run, and then waits until its topics are gone and its pages are clean."""
        self.process.send_signal(signal.SIGCONT)
        try:
            machine.reset_peak_memory(self.pid)
            yield
            machine.wait_until(lambda: not any(self.data.glob("bench-*")), "Kafka to delete topics")
        finally:
            self.process.send_signal(signal.SIGSTOP)
            os.sync()

    def await_idle(self) -> None:
        def is_idle() -> bool:
            before = machine.cpu_seconds(self.pid)
            time.sleep(0.5)
            return machine.cpu_seconds(self.pid) - before < 0.05

        machine.wait_until(is_idle, "Kafka to go idle")

    def compilers(self) -> dict[int, float]:
        """The CPU seconds of each thread of the JIT."""
        seconds = {}
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if "CompilerThre" in (task / "comm").read_text():
                    ticks = (task / "stat").read_text().rpartition(")")[2].split()[11:13]
                    seconds[int(task.name)] = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        return seconds

    def jit_seconds(self) -> float:
        return sum(self.compilers().values())

    @contextmanager
    def compiling_freely(self) -> Iterator[None]:
        """Lets the JIT use every core. On the broker's own it would need minutes."""

        def pin(cores: frozenset[int]) -> None:
            for thread in self.compilers():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, cores)

        pin(machine.CORES)
        try:
            yield
        finally:
            pin(machine.BROKER_CORE)


@dataclass
class Kafka(Contestant):
    # Durability is a setting of the topic, so both contestants use the broker in this list.
    shared: list[Broker] = field(default_factory=list)

    @property
    def topic_config(self) -> list[str]:
        return ["flush.messages=1"] if self.is_durable else []

    def install(self, setup: Setup) -> None:
        if not self.shared:
            self.shared.append(Broker(setup))
        self.setup, self.broker = setup, self.shared[0]
        self.options = [
            "--protocol=kafka",
            f"--address={self.broker.address}",
            f"--pid={self.broker.pid}",
            *(f"--topic-config={setting}" for setting in self.topic_config),
        ]

    def prepare(self, workload: str) -> None:
        # A replay's own writes are over too soon. These use the same code, and so do their reads.
        for load in ("fanout", "latency") if workload == "replay" else (workload,):
            with self.broker.running(), self.broker.compiling_freely():
                seconds, share = self.warm_up(load)
            self.setup.notes.append(
                f"{self.name}, {workload}: warmed up with `{load}` for {seconds:.0f} s, "
                f"at the end of which the JIT took {share:.0%} of a core."
            )

    def warm_up(self, workload: str) -> tuple[float, float]:
        """Writes until the JIT is quiet. Returns how long that took, and the JIT's last share."""
        # The seconds under load so far, and the JIT's seconds in them.
        marks = [(0.0, 0.0)]
        while True:
            for seconds, jit_seconds in (ticks := self.load_ticks(workload)):
                now, jit = marks[-1][0] + seconds, marks[-1][1] + jit_seconds
                earlier = [mark for mark in marks if mark[0] <= now - JIT_QUIET_SECONDS]
                since, jit_since = (earlier or marks[:1])[-1]
                share = (jit - jit_since) / (now - since)
                marks.append((now, jit))
                if earlier and share < JIT_QUIET_SHARE or now >= self.setup.jit_seconds_max:
                    ticks.close()
                    return now, share

    def load_ticks(self, workload: str) -> Generator[tuple[float, float], None, None]:
        """Runs a load. Yields the length of each stretch of it, and the JIT's seconds in that."""
        limits = ["--warmup=0s", "--duration=1h", f"--bytes-max={WARMUP_BYTES_MAX}"]
        command = self.setup.bench_command(workload, *self.options, *limits, "--progress=200ms")
        with machine.child(command, machine.CORES, subprocess.DEVNULL, subprocess.PIPE) as load:
            last, said = None, []
            try:
                for line in load.stderr or ():
                    if "records/s" not in line:
                        said.append(line)
                        continue
                    mark = time.monotonic(), self.broker.jit_seconds()
                    if last:
                        yield mark[0] - last[0], mark[1] - last[1]
                    last = mark
                if load.wait() != 0:
                    raise machine.Failure(f"the warm-up failed: {''.join(said)}")
            finally:
                # It deletes its topic when it is interrupted.
                load.terminate()
                load.wait()

    def measure(self, workload: str) -> Rows:
        caches = self.setup.cache_options(workload, self.broker.data)
        with self.broker.running():
            return self.setup.measure(workload, *self.options, *caches)


def contestants() -> list[Kafka]:
    shared: list[Broker] = []
    return [
        Kafka("kafka", is_durable=False, shared=shared),
        Kafka("kafka-flush", is_durable=True, shared=shared),
    ]
