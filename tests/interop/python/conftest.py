"""Starts the real broker for the tests. STREAMFLOW_BINARY names it; scripts/interop sets that."""

import json
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from native_client import Connection


class Broker:
    def __init__(self, binary, data_dir, cleanup):
        self.command = [binary, "serve", "--data-dir", data_dir]
        self.command += ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        self.cleanup = cleanup

    def start(self, *flags):
        # The settings of whoever runs the tests must not reach the broker.
        env = {name: text for name, text in os.environ.items() if "STREAMFLOW_" not in name}
        self.process = self.cleanup.enter_context(
            subprocess.Popen([*self.command, *flags], stdout=subprocess.PIPE, text=True, env=env)
        )
        self.cleanup.callback(self.process.kill)
        line = self.process.stdout.readline()
        ready = re.match(r"listening on 127\.0\.0\.1:(\d+), http on 127\.0\.0\.1:(\d+)", line)
        assert ready, f"the broker did not start: {line!r}"
        self.address = ("127.0.0.1", int(ready[1]))
        self.http_port = int(ready[2])

    def kill_and_restart(self, *flags):
        self.process.kill()
        self.process.wait()
        self.start(*flags)

    def rest(self, method, path, body=None):
        with closing(HTTPConnection("127.0.0.1", self.http_port, timeout=30)) as http:
            text = None if body is None else json.dumps(body)
            http.request(method, f"/api{path}", text, {"Content-Type": "application/json"})
            reply = http.getresponse()
            assert reply.status < 300, reply.read()

    def create_topic(self, name, partitions):
        topic = {"name": name, "partitions": partitions, "replicationFactor": 1}
        self.rest("POST", "/topics", topic)

    def connect(self, version=1):
        return self.cleanup.enter_context(closing(Connection(self.address, version)))


@pytest.fixture
def broker():
    binary = Path(os.environ["STREAMFLOW_BINARY"])
    with ExitStack() as cleanup:
        # Beside the binary, since the system's temporary directory is often a tmpfs.
        data_dir = cleanup.enter_context(tempfile.TemporaryDirectory(dir=binary.parent))
        broker = Broker(binary, data_dir, cleanup)
        broker.start()
        yield broker


@pytest.fixture(params=[0, 1], ids=["v0", "v1"])
def client(request, broker):
    return broker.connect(request.param)
