import json
import unittest
from xml.etree import ElementTree

from . import chart, report, streamflow
from .peers import kafka, nats, restate
from .results import Results
from .targets import verdicts


def measured(row, figure, rounds_by_name):
    results = Results()
    for contestant in [
        c for module in (streamflow, kafka, nats, restate) for c in module.contestants()
    ]:
        for value in rounds_by_name.get(contestant.name, []):
            results.add(contestant, {row: {"megabytes_per_second": 1, figure: value}})
    return results


class Targets(unittest.TestCase):
    def test_the_median_is_held_against_the_best_durable_peer(self):
        speeds = {"streamflow": [1, 80, 900], "kafka": [70], "kafka-flush": [10], "nats-sync": [20]}
        (verdict,) = verdicts(measured("wide", "records_per_second", speeds))
        self.assertEqual((verdict.rival, verdict.ratio, verdict.is_met), ("nats-sync", 4, False))

    def test_only_a_target_beyond_the_ceiling_is_lowered(self):
        for ceiling, wanted in (100, 5), (90, 3.6):
            speeds = {"streamflow": [80], "nats-sync": [20], "ceiling": [ceiling]}
            (verdict,) = verdicts(measured("wide", "records_per_second", speeds))
            self.assertAlmostEqual(verdict.ratio_wanted, wanted)

    def test_a_lower_cost_is_better(self):
        costs = {"streamflow": [1], "kafka": [8], "nats": [2], "nats-sync": [0.5]}
        (verdict,) = verdicts(measured("bulk", "cpu_seconds_per_million_records", costs))
        self.assertEqual((verdict.rival, verdict.ratio, verdict.is_met), ("nats", 2, True))

    def test_ingestion_is_held_against_restate_and_a_fixed_cost(self):
        speeds = {"streamflow": [60], "restate": [10]}
        (verdict,) = verdicts(measured("ingest-keyed", "records_per_second", speeds))
        self.assertEqual((verdict.rival, verdict.ratio, verdict.is_met), ("restate", 6, True))
        costs = {"streamflow": [4]}
        (verdict,) = verdicts(measured("ingest", "cpu_seconds_per_million_records", costs))
        self.assertEqual((verdict.ratio, verdict.is_met), (0.5, False))

    def test_every_format_shows_the_figures(self):
        results = measured("wide", "records_per_second", {"streamflow": [12345], "nats": [7]})
        self.assertIn("| 12,345 |", report.markdown(results, "", []))
        self.assertIn("12,345", list(ElementTree.fromstring(chart.svg(results)).itertext()))
        rows = json.loads(report.as_json(results, "", []))["results"]
        self.assertEqual([row["median"]["records_per_second"] for row in rows], [12345, 7])
