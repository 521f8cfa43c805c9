"""The speed of stock Inductor and of this backend over eager's, as an SVG bar chart."""

from __future__ import annotations

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from tools.benchmark.results import Results, Row, speedup
from tools.benchmark.sides import LABELS

COLOURS = {"stock": "#d9822b", "ours": "#1f6fb2"}

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 800, 220, 70, 84, 30
BAR, ROW, HEADING = 10, 27, 24


def svg(results: Results) -> str:
    """The axis is logarithmic and bars start at eager, so that a loss shows as much as a gain."""
    ratios = [speedup(row, side) for row in results.run_time for side in _drawn(row)]
    low = min(-1, math.floor(math.log2(min(ratios))))
    high = max(1, math.ceil(math.log2(max(ratios))))

    def x_of(ratio: float) -> float:
        return LEFT + (math.log2(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    marks, y = [], TOP
    for suite, rows in results.by_suite().items():
        marks.append(_text(16, y + 14, suite.replace("_", " ").capitalize(), 'font-weight="bold"'))
        y += HEADING
        for row in rows:
            marks.append(_text(LEFT - 10, y + 14, row["name"], 'text-anchor="end"'))
            for k, side in enumerate(_drawn(row)):
                ratio, top = speedup(row, side), y + k * (BAR + 1)
                start, end = sorted((x_of(1), x_of(ratio)))
                marks.append(_bar(start, top, end - start, side, row["sides"][side]["exact"]))
                marks.append(_text(end + 4, top + BAR - 1, f"{ratio:.2f}", 'font-size="10"'))
            y += ROW

    grid = []
    for power in range(low, high + 1):
        x, colour = x_of(2**power), "#ddd" if power else "#333"
        grid.append(f'<path d="M{x:.1f} {TOP}V{y}" stroke="{colour}"/>')
        label = f"{2**power:g}x" if power else "eager"
        grid.append(_text(x, y + 16, label, 'text-anchor="middle"'))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + BOTTOM}" '
        f'viewBox="0 0 {WIDTH} {y + BOTTOM}" font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 26, "Speed over eager", 'font-size="16" font-weight="bold"'),
        _text(16, 45, results.setting(), 'fill="#666"'),
        *_legend(),
        *grid,
        *marks,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def _drawn(row: Row) -> list[str]:
    return [side for side in COLOURS if side in row["sides"]]


def _legend() -> Iterator[str]:
    entries = (("ours", True), ("stock", True), ("stock", False))
    for k, (side, exact) in enumerate(entries):
        x, bits = 16 + 240 * k, "eager's bits" if exact else "other bits"
        yield _bar(x, 60, 22, side, exact)
        yield _text(x + 28, 69, f"{LABELS[side]}, {bits}")


def _bar(x: float, y: float, width: float, side: str, exact: bool) -> str:
    paint = f'fill="{COLOURS[side] if exact else "white"}" stroke="{COLOURS[side]}"'
    return f'<rect x="{x:.1f}" y="{y + 0.5}" width="{width:.1f}" height="{BAR - 1}" {paint}/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
