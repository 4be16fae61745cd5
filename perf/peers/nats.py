"""NATS JetStream, started afresh for each run, and driven by the program in perf/nats-load."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .. import machine
from ..contestant import Contestant, Rows, Setup

MODULE = machine.ROOT / "perf/nats-load"
BINARIES = machine.INSTALLED / "nats"
STREAM_COUNTS = (1, 16, 64)
TRIAL_SECONDS_MAX = 0.3


class Layout(NamedTuple):
    streams: int
    publishing: str


@dataclass
class Nats(Contestant):
    layouts: dict[str, Layout] = field(default_factory=dict)

    def install(self, setup: Setup) -> None:
        self.setup = setup
        server = "github.com/nats-io/nats-server/v2"
        machine.run(["go", "build", "-C", MODULE, "-o", f"{BINARIES}/", ".", server])

    def shape(self, workload: str) -> dict[str, Any]:
        """Asks the generator, so that the workloads are defined in one place."""
        workload = "bulk" if workload == "replay" else workload
        options = "--against=ceiling", "--records-max=1", "--warmup=0s"
        return dict(self.setup.bench(workload, *options)[0]["shape"])

    def prepare(self, workload: str) -> None:
        """Tries each way to lay the partitions out and to publish, and keeps the best."""
        shape = self.shape(workload)
        counts = {min(count, shape["partitions"]) for count in STREAM_COUNTS}
        modes = ["async"]
        if shape["batch_records"] * shape["request_batches"] > 1:
            modes += ["fast", "atomic"] if self.is_durable else ["fast"]
        if workload == "replay":
            counts = {shape["partitions"]}
        seconds = min(self.setup.seconds, TRIAL_SECONDS_MAX)
        limits = [f"--duration={seconds}s", f"--warmup={seconds / 4}s"]

        def cost(layout: Layout) -> float:
            figures = self.run(shape, layout, limits)["write"]
            return figures["delivery_p99_us"] if shape["rate"] else -figures["records_per_second"]

        layouts = [Layout(count, mode) for count in sorted(counts) for mode in modes]
        best = self.layouts[workload] = min(layouts, key=cost)
        self.setup.notes.append(
            f"{self.name}, {workload}: streams: {best.streams}, publishing: {best.publishing}, "
            f"the best of {len(layouts)} trials."
        )

    def measure(self, workload: str) -> Rows:
        options = self.setup.limits(workload)
        options += self.setup.cache_options(workload, self.setup.directory / "nats")
        if workload == "replay":
            options.append(f"--replay-during={json.dumps(self.shape('latency'))}")
        rows = self.run(self.shape(workload), self.layouts[workload], options)
        return {workload if row == "write" else row: figures for row, figures in rows.items()}

    def run(self, shape: dict[str, Any], layout: Layout, options: list[str]) -> Rows:
        (port,) = machine.free_ports(1)
        address = f"{machine.LOOPBACK}:{port}"
        parent = self.setup.directory / "nats"
        parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as directory:
            jetstream = {"store_dir": directory}
            if self.is_durable:
                jetstream["sync_interval"] = "always"
            config = Path(directory, "server.conf")
            settings = {"listen": address, "jetstream": jetstream}
            config.write_text(json.dumps(settings, ensure_ascii=False))
            server = machine.pinned(machine.BROKER_CORE, [BINARIES / "nats-server", "-c", config])
            load = [
                f"--address={address}",
                f"--shape={json.dumps(shape)}",
                f"--streams={layout.streams}",
                f"--publishing={layout.publishing}",
            ]
            command: machine.Command = [BINARIES / "nats-load", *load, *options, "--", *server]
            output = machine.run(command, machine.LOAD_CORE)
        os.sync()
        return dict(json.loads(output))


def contestants() -> list[Contestant]:
    return [Nats("nats", is_durable=False), Nats("nats-sync", is_durable=True)]
