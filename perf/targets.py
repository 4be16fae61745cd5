"""How far ahead of its peers StreamFlow is meant to be."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .contestant import INGEST_ROWS, Contestant
from .results import Results

# What is enough where a target lies beyond the ceiling.
CEILING_SHARE = 0.8
INGESTED_RECORDS_PER_CPU_SECOND = 500_000


class Target(NamedTuple):
    title: str
    rows: tuple[str, ...]
    figure: str
    is_cost: bool
    factor: float
    is_rival: Callable[[Contestant], bool]
    has_ceiling: bool = True


class Verdict(NamedTuple):
    """Ratios say how many times better than the best rival, so more is always better."""

    target: str
    row: str
    rival: str
    ratio: float
    ratio_wanted: float
    ceiling_ratio: float | None
    is_met: bool


def is_durable(peer: Contestant) -> bool:
    return peer.is_durable


TARGETS = (
    Target(
        "Throughput for each CPU second, against non-durable peers",
        ("bulk", "wide", "chatty"),
        "cpu_seconds_per_million_records",
        True,
        2,
        lambda peer: not peer.is_durable,
    ),
    Target(
        "Throughput, against durable peers",
        ("wide", "chatty"),
        "records_per_second",
        False,
        5,
        is_durable,
    ),
    Target(
        "p99 until acknowledged, against durable peers",
        ("latency",),
        "ack_p99_us",
        True,
        2,
        is_durable,
    ),
    Target(
        "p99 until delivered, against durable peers",
        ("latency",),
        "delivery_p99_us",
        True,
        2,
        is_durable,
    ),
    Target(
        "Peak memory, against Kafka",
        ("bulk", "wide", "chatty", "latency", "fanout", "replay-all"),
        "peak_rss_megabytes",
        True,
        4,
        lambda peer: peer.name.startswith("kafka"),
        has_ceiling=False,
    ),
    Target(
        "Exactly-once ingestion, against Restate",
        tuple(INGEST_ROWS),
        "records_per_second",
        False,
        5,
        is_durable,
    ),
)


def verdicts(results: Results) -> Iterator[Verdict]:
    """One for each target that StreamFlow and its rival, if it has one, were measured for."""
    for target in TARGETS:
        for row in target.rows:
            medians = results.medians(row, target.figure)
            merit = {name: 1 / v if target.is_cost else v for name, v in medians.items()}
            entrants = [results.rows[row][name].contestant for name in merit]
            rivals = [c.name for c in entrants if c.is_peer and target.is_rival(c)]
            if "streamflow" not in merit or not rivals:
                continue
            rival = max(rivals, key=merit.__getitem__)
            ratio, wanted, ceiling = merit["streamflow"] / merit[rival], target.factor, None
            if target.has_ceiling and "ceiling" in merit:
                ceiling = merit["ceiling"] / merit[rival]
                if wanted > ceiling:
                    wanted = CEILING_SHARE * ceiling
            yield Verdict(target.title, row, rival, ratio, wanted, ceiling, ratio >= wanted)
    for row in INGEST_ROWS:
        if cost := results.medians(row, "cpu_seconds_per_million_records").get("streamflow"):
            title = f"Records for each CPU second, against {INGESTED_RECORDS_PER_CPU_SECOND:,}"
            ratio = 1e6 / cost / INGESTED_RECORDS_PER_CPU_SECOND
            yield Verdict(title, row, "-", ratio, 1, None, ratio >= 1)
