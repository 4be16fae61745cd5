"""The results as an SVG chart: for each workload, a panel of speed and a panel of CPU time."""

from collections.abc import Iterator
from html import escape

from .contestant import Contestant
from .report import number
from .results import Results

PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH_MAX, LINE_HEIGHT, MARGIN = 450, 115, 250, 20, 20
COLOURS = {
    "StreamFlow, durable": "#0b6bcb",
    "peer, durable": "#c2570c",
    "peer, not durable": "#f2bd94",
    "ceiling": "#9aa0a6",
}


def kind(contestant: Contestant) -> str:
    if contestant.is_peer:
        return "peer, durable" if contestant.is_durable else "peer, not durable"
    return "ceiling" if contestant.name == "ceiling" else "StreamFlow, durable"


def panels(row: str) -> list[tuple[str, str, int]]:
    """Each has a title, the name of a figure, and what to divide it by."""
    if row == "latency":
        speed = ("p99 until delivered, ms (less is better)", "delivery_p99_us", 1000)
    elif row.startswith(("wide", "chatty", "ingest")):
        speed = ("records/s", "records_per_second", 1)
    else:
        cost = ("CPU seconds for a GB (less is better)", "cpu_seconds_per_gigabyte", 1)
        return [("MB/s", "megabytes_per_second", 1), cost]
    return [
        speed,
        (
            "CPU seconds for a million records (less is better)",
            "cpu_seconds_per_million_records",
            1,
        ),
    ]


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 12:.0f}" {attributes}>{escape(content)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="15" fill="{colour}"/>'


def panel(results: Results, row: str, column: int, y: int) -> Iterator[str]:
    title, figure, unit = panels(row)[column]
    values, x = results.medians(row, figure), MARGIN + column * PANEL_WIDTH
    yield text(x, y, f"{row}: {title}", 'font-weight="bold"')
    for name, entry in results.rows[row].items():
        y += LINE_HEIGHT
        if name in values:
            width = values[name] / max(values.values()) * BAR_WIDTH_MAX
            yield text(x + LABEL_WIDTH - 6, y, name, 'text-anchor="end"')
            yield bar(x + LABEL_WIDTH, y, width, COLOURS[kind(entry.contestant)])
            yield text(x + LABEL_WIDTH + width + 6, y, number(values[name] / unit))


def svg(results: Results) -> str:
    shapes = []
    for index, (label, colour) in enumerate(COLOURS.items()):
        x = MARGIN + index * 170
        shapes += [bar(x, MARGIN, 15, colour), text(x + 21, MARGIN, label)]
    y = MARGIN + 2 * LINE_HEIGHT
    for row, entries in results.rows.items():
        shapes += [shape for column in (0, 1) for shape in panel(results, row, column, y)]
        y += (len(entries) + 2) * LINE_HEIGHT
    size = f'viewBox="0 0 {2 * PANEL_WIDTH + MARGIN} {y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, background, *shapes, "</svg>\n"])
