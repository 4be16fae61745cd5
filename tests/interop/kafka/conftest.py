import json
import os

import pytest

from clients import Program, output_of


@pytest.fixture
def start(broker):
    def start(client, command, settings=(), topic="t"):
        settings = {"bootstrap.servers": broker.bootstrap, **dict(settings)}
        return Program(broker.cleanup, client, command, topic, settings)

    return start


@pytest.fixture
def stored(broker):
    """A topic's records, as `streamflow consume` prints them."""

    def stored(topic="t"):
        command = [os.environ["STREAMFLOW_BINARY"], "consume", topic, "--json"]
        lines = output_of(*command, "--broker", broker.bootstrap).splitlines()
        return [json.loads(line) for line in lines]

    return stored


@pytest.fixture
def old_group(broker):
    """The group "old", without members, at offset 3 of the 5 records of the topic "old"."""
    broker.create_topic("old", 1)
    records = [{"value": "x", "timestamp": 1_700_000_000_000 + n * 1000} for n in range(5)]
    broker.rest("POST", "/topics/old/records", records)
    broker.rest("POST", "/consumer-groups/old/reset", {"to": {"offset": 3}, "topic": "old"})
