from pathlib import Path

import pytest


@pytest.fixture
def programs():
    """Where `run` has put the programs of go/."""
    return Path(__file__).parents[3] / "target/interop/stef"
