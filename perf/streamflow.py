"""StreamFlow and the ceiling, which `streamflow bench` starts afresh for each run."""

import json
from dataclasses import dataclass
from pathlib import Path

from . import machine
from .contestant import INGEST_ROWS, Contestant, Rows, Setup


def build() -> Path:
    machine.note("building StreamFlow")
    output = machine.run(["cargo", "build", "--release", "--locked", "--message-format=json"])
    messages = map(json.loads, output.splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


@dataclass
class Own(Contestant):
    against: str = "broker"
    protocol: str = "kafka"

    def supports(self, workload: str) -> bool:
        return self.name == "streamflow" if workload == "ingest" else super().supports(workload)

    def install(self, setup: Setup) -> None:
        self.setup = setup

    def prepare(self, workload: str) -> None:
        """Neither has anything to warm up or to tune."""

    def measure(self, workload: str) -> Rows:
        if workload == "ingest":
            return {r: self.setup.measure(workload, *o)[workload] for r, o in INGEST_ROWS.items()}
        options = f"--against={self.against}", f"--protocol={self.protocol}"
        rows = self.setup.measure(workload, *options)
        if "replay" in rows:
            return {"replay-one": rows["replay"], "replay-all": rows["replay"]}
        return dict(sorted(rows.items(), reverse=True))


def contestants() -> list[Contestant]:
    return [
        Own("ceiling", is_durable=True, is_peer=False, against="ceiling"),
        Own("streamflow", is_durable=True, is_peer=False),
        Own("streamflow-native", is_durable=True, is_peer=False, protocol="native"),
    ]
