import json
import os
import subprocess

import pytest

import ingest


@pytest.fixture
def channel(broker):
    with ingest.connect(broker.http_port) as channel:
        yield channel


@pytest.fixture
def stored(broker):
    """A topic's records, as `streamflow consume` prints them."""

    def stored(topic):
        command = [os.environ["STREAMFLOW_BINARY"], "consume", topic, "--json"]
        lines = subprocess.check_output([*command, "--broker", broker.bootstrap], timeout=60)
        return [json.loads(line) for line in lines.splitlines()]

    return stored
