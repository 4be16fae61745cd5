"""Runs StreamFlow and its peers through the same workloads, and writes a report."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import chart, kafka_tools, machine, report, streamflow
from .contestant import WORKLOADS, Contestant, Setup
from .peers import kafka, nats, restate
from .results import Results

ONLY_ON_REQUEST = ("streamflow-native",)


def parse_arguments() -> tuple[argparse.Namespace, list[Contestant]]:
    parser = argparse.ArgumentParser(prog="python3 -m perf", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (all)")
    add("--contestants", metavar="A,B", help="who runs (all but streamflow-native)")
    add("--rounds", type=int, default=3, help="runs to take the median of (3)")
    add("--duration", type=float, default=2, metavar="SECONDS", help="of a run (2)")
    add("--mebibytes-max", type=int, default=1024, metavar="N", help="ends a run sooner (1024)")
    add("--jit-max", type=float, default=20, metavar="SECONDS", help="of a JVM's warm-up (20)")
    add("--kafka-tools", action="store_true", help="make the load with Kafka's own tools")
    add("--binary", type=Path, help="the streamflow to use (a new release build)")
    add("--dir", type=Path, default=machine.INSTALLED, help="on the disk to measure (target/perf)")
    add("--output", type=Path, help="where to write the report (target/perf/results)")
    args = parser.parse_args()
    if min(args.rounds, args.mebibytes_max) < 1 or args.duration < 0.01:
        parser.error("--rounds and --mebibytes-max must be at least 1, and --duration 0.01")

    everyone = [c for module in (streamflow, kafka, nats, restate) for c in module.contestants()]
    known = {c.name: c for c in (kafka_tools.contestants() if args.kafka_tools else everyone)}
    names = [name for name in known if name not in ONLY_ON_REQUEST]
    names = args.contestants.split(",") if args.contestants else names
    offered = [w for w in WORKLOADS if any(c.supports(w) for c in known.values())]
    args.workloads = args.workloads or offered
    for given, choices in (names, list(known)), (args.workloads, offered):
        if unknown := [name for name in given if name not in choices]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(choices)}")
    chosen = [known[name] for name in dict.fromkeys(names)]
    return args, [c for c in chosen if any(map(c.supports, args.workloads))]


def race(workload: str, contestants: list[Contestant], rounds: int, results: Results) -> None:
    """The contestants take turns. One that fails drops out, and the report says so."""
    racing = [contestant for contestant in contestants if contestant.supports(workload)]

    @contextmanager
    def step(contestant: Contestant, what: str) -> Iterator[None]:
        label, start = f"{workload}, {contestant.name}, {what}", time.monotonic()
        try:
            yield
            machine.note(f"{label}: {time.monotonic() - start:.1f} s")
        except machine.Failure as failure:
            racing.remove(contestant)
            results.failures.append(f"{label}: {failure}")
            machine.note(results.failures[-1])

    for contestant in list(racing):
        with step(contestant, "preparation"):
            contestant.prepare(workload)
    for number in range(1, rounds + 1):
        for contestant in list(racing):
            with step(contestant, f"round {number} of {rounds}"):
                results.add(contestant, contestant.measure(workload))


def describe(args: argparse.Namespace) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    processor = models[0] if models else os.uname().machine
    load = "Kafka's own tools" if args.kafka_tools else f"runs of up to {args.duration:g} s"
    return (
        f"{processor}, {len(machine.CORES)} cores, Linux {os.uname().release}. "
        f"One core for the broker and one for the load. Medians of {args.rounds}, "
        f"with {load} and up to {args.mebibytes_max} MiB."
    )


def write_report(args: argparse.Namespace, results: Results, notes: list[str]) -> None:
    output = args.output or machine.INSTALLED / "results"
    output.mkdir(parents=True, exist_ok=True)
    stem, about = "kafka-tools" if args.kafka_tools else "peers", describe(args)
    markdown = report.markdown(results, about, notes)
    (output / f"{stem}.md").write_text(markdown)
    (output / f"{stem}.json").write_text(report.as_json(results, about, notes))
    (output / f"{stem}.svg").write_text(chart.svg(results))
    print(markdown, end="")
    machine.note(f"wrote {output / stem}.md, .json and .svg")


def main() -> int:
    args, contestants = parse_arguments()
    if len(machine.CORES) < 2:
        raise machine.Failure("two cores are needed: one for the broker and one for the load")
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    binary = args.binary.resolve() if args.binary else streamflow.build()
    args.dir.mkdir(parents=True, exist_ok=True)
    results = Results()
    with tempfile.TemporaryDirectory(prefix="run-", dir=args.dir) as scratch, ExitStack() as stack:
        directory, bytes_max = Path(scratch).resolve(), args.mebibytes_max << 20
        setup = Setup(binary, directory, args.duration, bytes_max, args.jit_max, stack)
        for contestant in contestants:
            contestant.install(setup)
        os.sync()
        try:
            for workload in args.workloads:
                race(workload, contestants, args.rounds, results)
        except KeyboardInterrupt:
            results.failures.append("The run was interrupted.")
        write_report(args, results, setup.notes)
    return 1 if results.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (machine.Failure, KeyboardInterrupt) as error:
        sys.exit(f"error: {str(error) or 'interrupted'}")
