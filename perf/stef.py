"""Times StreamFlow's STEF decoder beside the Go library's, on one core. See README.md."""

import argparse
import json
import sys
from pathlib import Path

from . import machine

LOAD = machine.INSTALLED / "bin/stef-load"
STEPS = {"decode_ns": "decode", "otlp_ns": "to OTLP"}


def build() -> Path:
    """Builds both programs, and returns StreamFlow's."""
    machine.note("building")
    machine.run(["go", "build", "-C", "perf/stef-load", "-o", LOAD, "."])
    bench = ["cargo", "bench", "--locked", "--bench=stef", "--no-run", "--message-format=json"]
    messages = map(json.loads, machine.run(bench).splitlines())
    built = (message for message in messages if message.get("executable"))
    return next(Path(it["executable"]) for it in built if it["target"]["name"] == "stef")


def compare(bench: Path, root: str, file: Path) -> None:
    go = json.loads(machine.run([LOAD, "time", root, file], machine.BROKER_CORE))
    own = json.loads(machine.run([bench, root, file], machine.BROKER_CORE))
    if go["records"] != own["records"]:
        raise machine.Failure(f"{file}: Go read {go['records']} records, we {own['records']}")
    for key, step in STEPS.items():
        theirs, ratio = (f"{go[key]:.1f}", f"{go[key] / own[key]:.2f}") if key in go else ("", "")
        print(f"| {file.name} | {own['records']} | {step} | {theirs} | {own[key]:.1f} | {ratio} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m perf.stef", description=__doc__)
    for root in ("metrics", "spans"):
        parser.add_argument(f"--{root}", nargs="+", type=Path, default=[], metavar="FILE")
    arguments = parser.parse_args()
    streams = [("Metrics", file) for file in arguments.metrics]
    streams += [("Spans", file) for file in arguments.spans]
    try:
        bench = build()
        if streams:
            print("| Stream | Records | Step | Go, ns | StreamFlow, ns | Times as fast |")
            print("|---|---|---|---|---|---|")
        for root, file in streams:
            compare(bench, root, file.resolve())
    except machine.Failure as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
