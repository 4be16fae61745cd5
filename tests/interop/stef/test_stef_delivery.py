"""What the collector's exporter and the Go library send is what franz-go reads back.

The data is made up, unless STEF_METRICS_CAPTURE or STEF_SPANS_CAPTURE names a capture.
"""

import json
import os
from subprocess import PIPE, Popen

import pytest


@pytest.mark.parametrize("crash", [False, True], ids=["steady", "crash"])
@pytest.mark.parametrize("zstd", [False, True], ids=["plain", "zstd"])
@pytest.mark.parametrize("root", ["Metrics", "Spans"])
def test_delivery(broker, programs, root, zstd, crash):
    command = [programs / "deliver", f"-zstd={zstd}", f"-crash={crash}"]
    command += [f"-stef=127.0.0.1:{broker.stef_port}", f"-kafka={broker.bootstrap}", root]
    if capture := os.environ.get(f"STEF_{root.upper()}_CAPTURE"):
        command.append(capture)
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as sender:
        if crash:
            assert sender.stdout.readline() == "under way\n"
            broker.kill_and_restart()
        output, _ = sender.communicate("restarted\n")
    assert sender.returncode == 0
    print(root, output)
    report = json.loads(output)
    assert report["sent"] > 0
    assert (report["missing"], report["unexpected"]) == (0, 0)
    assert crash or report["duplicates"] == 0
