"""Restate's server with a small service, all on loopback. perf/ uses it too."""

import json
import os
import platform
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

VERSION = "1.8.1"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
INSTALLED = ROOT / "target/interop/restate"
# The wrapper, @restatedev/restate-server, adds only a launcher and a script that reports installs.
PACKAGE = "@restatedev/restate-server-linux-" + {"x86_64": "x64"}.get(platform.machine(), "arm64")
LOOPBACK = "127.0.0.1"
START_SECONDS_MAX = 120


@dataclass
class Restate:
    """Serves `orders/handle` and `sink/handle`, which take no key, and `carts/handle`."""

    process: "subprocess.Popen[bytes]"
    ingress_port: int
    admin_port: int
    calls_file: Path

    def calls(self) -> list[dict[str, Any]]:
        """The invocations of `orders` and `carts` that have run. Those of `sink` leave no trace."""
        return [json.loads(line) for line in self.calls_file.read_text().split("\n")[:-1]]


def install() -> Path:
    """Installs the server and the service's libraries, and returns the Python that has those."""
    options = "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"
    npm = ["npm", "install", f"--prefix={INSTALLED}", *options, f"{PACKAGE}@{VERSION}"]
    subprocess.run(npm, check=True)
    venv = subprocess.check_output([ROOT / "scripts/python-tools"], text=True).strip()
    return Path(venv, "bin/python")


@contextmanager
def running(
    python: Path,
    directory: Path,
    settings: str = "",
    server_prefix: Sequence[str] = (),
    service_prefix: Sequence[str] = (),
) -> Iterator[Restate]:
    """Starts a server that is ready for invocations, with its files in an empty `directory`.

    `settings` is TOML for the top of its configuration. A prefix is a command such as `taskset`.
    """
    node, ingress, admin, service = free_ports(4)
    config, calls_file = directory / "restate.toml", directory / "calls"
    config.write_text(f"""
        disable-telemetry = true
        listen-mode = "tcp"
        bind-ip = "{LOOPBACK}"
        advertised-host = "{LOOPBACK}"
        bind-port = {node}
        ingress.bind-address = "{LOOPBACK}:{ingress}"
        admin.bind-address = "{LOOPBACK}:{admin}"
        {settings}
    """)
    calls_file.touch()
    binary = INSTALLED / "node_modules" / PACKAGE / "bin/restate-server"
    program = python, "-B", HERE / "service/recorder.py", f"{LOOPBACK}:{service}", calls_file

    with ExitStack() as cleanup:
        log = cleanup.enter_context((directory / "log").open("w"))

        def start(*command: str | Path) -> "subprocess.Popen[bytes]":
            # Neither the caller's settings for Restate nor a proxy may send it anywhere else.
            env = {"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
            words = ["setpriv", "--pdeathsig=KILL", *command]
            process = subprocess.Popen(words, cwd=directory, env=env, stdout=log, stderr=log)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        processes = [start(*server_prefix, binary, "-c", config), start(*service_prefix, *program)]
        deadline = time.monotonic() + START_SECONDS_MAX
        deployment = {"uri": f"http://{LOOPBACK}:{service}"}
        for request in (admin, "/deployments", deployment), (ingress, "/sink/handle", None):
            while not post(*request):
                if time.monotonic() > deadline or any(p.poll() is not None for p in processes):
                    raise RuntimeError(f"no start: {Path(log.name).read_text()[-4000:]}")
                time.sleep(0.1)
        yield Restate(processes[0], ingress, admin, calls_file)


def post(port: int, path: str, body: object) -> bool:
    """Returns whether it succeeded."""
    with closing(HTTPConnection(LOOPBACK, port, timeout=30)) as http:
        try:
            http.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            return http.getresponse().status < 300
        except OSError:
            return False


def free_ports(count: int) -> list[int]:
    with ExitStack() as cleanup:
        bound = [cleanup.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in bound]
