"""The figures of every round, and their medians."""

from dataclasses import dataclass, field
from statistics import median

from .contestant import Contestant, Figures, Rows


@dataclass
class Entry:
    contestant: Contestant
    rounds: list[Figures] = field(default_factory=list)

    @property
    def medians(self) -> Figures:
        names = dict.fromkeys(name for figures in self.rounds for name in figures)
        return {name: median(self.values(name)) for name in names}

    def values(self, name: str) -> list[float]:
        return [figures[name] for figures in self.rounds if name in figures]


@dataclass
class Results:
    # By row, and then by contestant.
    rows: dict[str, dict[str, Entry]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, contestant: Contestant, rows: Rows) -> None:
        for row, figures in rows.items():
            entries = self.rows.setdefault(row, {})
            entries.setdefault(contestant.name, Entry(contestant)).rounds.append(figures)

    def medians(self, row: str, figure: str) -> dict[str, float]:
        """By contestant, for those that have the figure."""
        values = {name: entry.values(figure) for name, entry in self.rows.get(row, {}).items()}
        return {name: median(rounds) for name, rounds in values.items() if rounds}
