from contextlib import closing

import pytest

from native_client import Connection


@pytest.fixture
def connect(broker):
    def connect(version=1):
        return broker.cleanup.enter_context(closing(Connection(broker.address, version)))

    return connect


@pytest.fixture(params=[0, 1], ids=["v0", "v1"])
def client(request, connect):
    return connect(request.param)
