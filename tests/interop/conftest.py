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


class Broker:
    def __init__(self, binary, data_dir, cleanup):
        self.command = [binary, "serve", "--data-dir", data_dir]
        self.stef_port = 0
        self.address = ("127.0.0.1", 0)
        self.cleanup = cleanup

    @property
    def bootstrap(self):
        return "{}:{}".format(*self.address)

    def start(self, *flags):
        # The settings of whoever runs the tests must not reach the broker.
        env = {name: text for name, text in os.environ.items() if "STREAMFLOW_" not in name}
        # A restart keeps the ports, so that running clients find the broker again.
        flags += ("--listen", self.bootstrap, "--http", "127.0.0.1:0")
        flags += ("--stef", f"127.0.0.1:{self.stef_port}")
        self.process = self.cleanup.enter_context(
            subprocess.Popen([*self.command, *flags], stdout=subprocess.PIPE, text=True, env=env)
        )
        self.cleanup.callback(self.process.kill)
        line = self.process.stdout.readline()
        port = r"127\.0\.0\.1:(\d+)"
        ready = re.match(f"listening on {port}, http on {port}, stef on {port}", line)
        assert ready, f"the broker did not start: {line!r}"
        self.address = ("127.0.0.1", int(ready[1]))
        self.http_port = int(ready[2])
        self.stef_port = int(ready[3])

    def kill_and_restart(self, *flags):
        self.process.kill()
        self.process.wait()
        self.start(*flags)

    def rest(self, method, path, body=None):
        with closing(HTTPConnection("127.0.0.1", self.http_port, timeout=30)) as http:
            text = None if body is None else json.dumps(body)
            http.request(method, f"/api{path}", text, {"Content-Type": "application/json"})
            reply = http.getresponse()
            answer = reply.read()
            assert reply.status < 300, answer
            return json.loads(answer) if answer else None

    def create_topic(self, name, partitions):
        topic = {"name": name, "partitions": partitions, "replicationFactor": 1}
        self.rest("POST", "/topics", topic)


@pytest.fixture
def broker():
    binary = Path(os.environ["STREAMFLOW_BINARY"])
    with ExitStack() as cleanup:
        # Beside the binary, since the system's temporary directory is often a tmpfs.
        data_dir = cleanup.enter_context(tempfile.TemporaryDirectory(dir=binary.parent))
        broker = Broker(binary, data_dir, cleanup)
        broker.start()
        yield broker
