"""Restate's server, started afresh for each run, and driven by `streamflow bench ingest`."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from tests.interop.grpc import restate

from .. import machine
from ..contestant import INGEST_ROWS, Contestant, Figures, Rows, Setup

TRIAL_SECONDS_MAX = 1.0
PROBED_KEY_COUNT = 100
PLAIN_SERVICE, KEYED_SERVICE = "Plain", "Keyed"
MANIFEST = {
    "protocolMode": "REQUEST_RESPONSE",
    "minProtocolVersion": 5,
    "maxProtocolVersion": 6,
    "services": [
        {"name": PLAIN_SERVICE, "ty": "SERVICE", "handlers": [{"name": "ingest"}]},
        {
            "name": KEYED_SERVICE,
            "ty": "VIRTUAL_OBJECT",
            "handlers": [{"name": "ingest", "ty": "EXCLUSIVE"}],
        },
    ],
}


class Arrangement(NamedTuple):
    """A way to keep Restate from running what it ingests. None bears on durability."""

    title: str
    settings: str
    options: tuple[str, ...] = ()


ONE_AT_A_TIME = "worker.invoker.concurrent-invocations-limit = 1"
TUNED = f"""
    {ONE_AT_A_TIME}
    default-num-partitions = 1
    ingress.ingestion-api.max-window-size = "1 MiB"
    ingress.ingestion.inflight-memory-budget = "4 MiB"
"""
ARRANGEMENTS = (
    Arrangement("a handler that never answers", ONE_AT_A_TIME),
    Arrangement("scheduled a day ahead", ONE_AT_A_TIME, ("--delay=1d",)),
    Arrangement("a handler that never answers, tuned", TUNED),
    Arrangement("scheduled a day ahead, tuned", TUNED, ("--delay=1d",)),
)


@contextmanager
def silent_deployment() -> Iterator[str]:
    """Serves the manifest at the URL that it yields, and holds each invocation unanswered."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("content-type", "application/vnd.restate.endpointmanifest.v3+json")
            self.end_headers()
            self.wfile.write(json.dumps(MANIFEST).encode())

        def do_POST(self) -> None:
            ended.wait()

        def log_message(self, format: str, *args: object) -> None:
            """Requests are not logged."""

    with ThreadingHTTPServer((machine.LOOPBACK, 0), Handler) as deployment:
        threading.Thread(target=deployment.serve_forever, daemon=True).start()
        try:
            yield f"http://{machine.LOOPBACK}:{deployment.server_port}"
        finally:
            ended.set()
            deployment.shutdown()


@dataclass
class Restate(Contestant):
    def supports(self, workload: str) -> bool:
        return workload == "ingest"

    def install(self, setup: Setup) -> None:
        self.setup, self.python = setup, restate.install()

    def prepare(self, workload: str) -> None:
        """Tries each arrangement without keys, and keeps the fastest."""
        milliseconds = round(min(self.setup.seconds, TRIAL_SECONDS_MAX) * 1000)
        limits = [f"--duration={milliseconds}ms", f"--warmup={milliseconds // 4}ms"]
        trials = [(self.run(each, limits)["records_per_second"], each) for each in ARRANGEMENTS]
        _, self.arrangement = max(trials, key=lambda trial: trial[0])
        rates = "; ".join(f"{each.title}: {rate:,.0f}" for rate, each in trials)
        self.setup.notes.append(
            f"{self.name}, {workload}: {self.arrangement.title}. Records/s in the trials: {rates}."
        )

    def measure(self, workload: str) -> Rows:
        common = self.setup.limits(workload)
        common += self.setup.cache_options(workload, self.setup.directory)
        return {row: self.run(self.arrangement, [*common, *o]) for row, o in INGEST_ROWS.items()}

    def run(self, arrangement: Arrangement, options: list[str]) -> Figures:
        service = KEYED_SERVICE if "--keyed" in options else PLAIN_SERVICE
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir=self.setup.directory))
            deployment = stack.enter_context(silent_deployment())
            cores = (machine.pinned(each, []) for each in (machine.BROKER_CORE, machine.LOAD_CORE))
            starting = restate.running(self.python, Path(directory), arrangement.settings, *cores)
            try:
                server = stack.enter_context(starting)
            except RuntimeError as error:
                raise machine.Failure(str(error)) from error
            await_ready(server, deployment)
            address = f"--address={machine.LOOPBACK}:{server.ingress_port}"
            load = f"--service={service}", *arrangement.options, *options
            (row,) = self.setup.bench("ingest", address, f"--pid={server.process.pid}", *load)
        os.sync()
        return dict(row["median"])


def await_ready(server: restate.Restate, deployment: str) -> None:
    """Registers the services, and waits until keys all over the partitions are taken."""
    registration = {"uri": deployment, "use_http_11": True}
    registers = partial(restate.post, server.admin_port, "/deployments", registration)
    machine.wait_until(registers, "Restate to register a service")
    for key in range(PROBED_KEY_COUNT):
        path = f"/{KEYED_SERVICE}/{key}/ingest/send?delay=1d"
        machine.wait_until(partial(restate.post, server.ingress_port, path, None), "Restate")


def contestants() -> list[Contestant]:
    return [Restate("restate", is_durable=True)]
