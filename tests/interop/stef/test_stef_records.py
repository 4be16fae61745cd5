"""Random records, written under each of the writer's options, decode to the same values."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RECORDS = 200


def find_schema(name):
    if name != "otel":
        return HERE / "schemas" / f"{name}.stef"
    command = ["go", "list", "-m", "-f", "{{.Dir}}", "github.com/splunk/stef/go/otel"]
    return Path(subprocess.check_output(command, cwd=HERE / "go", text=True).strip()) / "otel.stef"


def canonical(lines):
    # As text, since == takes -0.0 for 0.0 and True for 1.
    return [json.dumps(json.loads(line), sort_keys=True) for line in lines.splitlines()]


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("name", "root", "stream_count"),
    [
        ("shop", "Order", 11),
        ("tree", "Tree", 11),
        ("wide", "Wide", 11),
        ("otel", "Metrics", 22),
        ("otel", "Spans", 22),
    ],
)
def test_random_records(programs, tmp_path, name, root, stream_count, seed):
    decoder = Path(os.environ["STREAMFLOW_BINARY"]).parent / "examples/stef"
    schema = find_schema(name)
    flags = [f"-seed={seed}", f"-count={RECORDS}"]
    subprocess.run([programs / "records", *flags, schema, root, tmp_path / root], check=True)
    streams = sorted(tmp_path.glob("*.bin"))
    assert len(streams) == stream_count
    for stream in streams:
        decoded = canonical(subprocess.check_output([decoder, schema, root, stream], timeout=60))
        expected = canonical(stream.with_suffix(".jsonl").read_bytes())
        assert len(decoded) == len(expected) == RECORDS, stream
        for number, (got, wanted) in enumerate(zip(decoded, expected, strict=True), 1):
            assert got == wanted, f"record {number} of {stream}"
