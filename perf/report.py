"""The results as Markdown and as JSON."""

import json
import math
from collections.abc import Iterable, Sequence

from .results import Entry, Results
from .targets import verdicts

# A heading, the name of a figure, and what to divide it by.
COLUMNS = (
    ("MB/s", "megabytes_per_second", 1),
    ("records/s", "records_per_second", 1),
    ("spread %", "spread_percent", 1),
    ("% of ceiling", "percent_of_ceiling", 1),
    ("CPU s/GB", "cpu_seconds_per_gigabyte", 1),
    ("CPU s/M records", "cpu_seconds_per_million_records", 1),
    ("broker CPU %", "cpu_percent", 1),
    ("load CPU %", "load_cpu_percent", 1),
    ("peak RSS MB", "peak_rss_megabytes", 1),
)
QUANTILES = {"p50": "p50", "p90": "p90", "p99": "p99", "p99.9": "p999"}
LATENCY_COLUMNS = tuple(
    (f"{kind} {heading}", f"{kind}_{name}_us", 1000)
    for kind in ("ack", "delivery")
    for heading, name in QUANTILES.items()
)


def number(value: float | None) -> str:
    """At least three significant digits, and no exponent."""
    if not value:
        return "-" if value is None else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def table(labels: Sequence[str], headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(labels) + ["---:"] * len(headings)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ([*labels, *headings], rule, *rows))


def compared(entry: Entry, ceiling: Entry | None) -> dict[str, float]:
    figures, speeds = entry.medians, entry.values("megabytes_per_second")
    speed = figures["megabytes_per_second"]
    if len(speeds) > 1:
        figures["spread_percent"] = (max(speeds) - min(speeds)) / speed * 100
    if ceiling and ceiling is not entry:
        figures["percent_of_ceiling"] = speed / ceiling.medians["megabytes_per_second"] * 100
    return figures


def figures_table(results: Results, columns: Sequence[tuple[str, str, int]]) -> str:
    lines = [
        ([row, name, "yes" if entry.contestant.is_durable else "no"], figures)
        for row, entries in results.rows.items()
        for name, entry in entries.items()
        for figures in [compared(entry, entries.get("ceiling"))]
        if any(column[1] in figures for column in columns)
    ]
    shown = [column for column in columns if any(column[1] in figures for _, figures in lines)]
    rows = (
        labels + [number(figures[n] / unit if n in figures else None) for _, n, unit in shown]
        for labels, figures in lines
    )
    return table(["Workload", "Contestant", "Durable"], [column[0] for column in shown], rows)


def markdown(results: Results, about: str, notes: list[str]) -> str:
    targets = [
        [v.target, v.row, v.rival]
        + [number(ratio) for ratio in (v.ratio, v.ratio_wanted, v.ceiling_ratio)]
        + ["yes" if v.is_met else "**no**"]
        for v in verdicts(results)
    ]
    headings = ["Times better", "Wanted", "The ceiling is", "Met"]
    sections = {
        "Failures": "\n".join(f"- {' '.join(failure.split())}" for failure in results.failures),
        "Targets": table(["Target", "Workload", "Best peer"], headings, targets) if targets else "",
        "Throughput and cost": figures_table(results, COLUMNS),
        "Latency in milliseconds": figures_table(results, LATENCY_COLUMNS),
        "Notes": "\n".join(f"- {note}" for note in notes),
    }
    parts = [f"## {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(["# StreamFlow and its peers", about, *parts]) + "\n"


def as_json(results: Results, about: str, notes: list[str]) -> str:
    rows = [
        {
            "workload": row,
            "contestant": name,
            "durable": entry.contestant.is_durable,
            "median": compared(entry, entries.get("ceiling")),
            "rounds": entry.rounds,
        }
        for row, entries in results.rows.items()
        for name, entry in entries.items()
    ]
    report = {
        "about": about,
        "failures": results.failures,
        "targets": [verdict._asdict() for verdict in verdicts(results)],
        "results": rows,
        "notes": notes,
    }
    return json.dumps(report, indent=2) + "\n"
