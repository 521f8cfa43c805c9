"""The results as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence

from tools.benchmark.results import Results, Row, speedup

PEERS = {"eager": ("eager",), "stock": ("stock",), "best": ("eager", "stock")}
_STARTS = {"cold": "start_up_seconds", "warm": "warm_seconds"}
_WITH_PEAKS = ("eager", "stock", "ours")

_RUN_TIME_KEY = """\
"Ours" is the native engine, and "ours wrapped" is `engine="inductor"`.
Times are medians, and ≠ marks bits that differ from eager's. "Switches" is stock Inductor with its
numerics switches on, and "best" the faster of eager and stock. Peak memory counts the tensors that
one call allocates. "Time / copy" is our time over that of a plain copy which moves as many bytes
as the inputs and results hold: near 1, a kernel is bound by bandwidth."""

_MODELS_KEY = "A training step is the loss and its gradients, with no optimizer."

_WHOLE_JOBS_KEY = """\
"Frozen" is stock with `freezing=True`, and "frozen vs best" compares this backend with that option
to the fastest of eager, stock and frozen stock."""

_STREAMS_KEY = """\
Speed is eager's time over the backend's, on the last two thirds of the requests, stalls included.
"Cold" is the time lost to eager on the first third with an empty cache, "warm" with a full one."""

_RUNTIMES_KEY = """\
Milliseconds for one call. "Best" is the fastest other side."""

_THREADS_KEY = "The time on one thread, over the time on all."

_COMPILE_TIME_KEY = """\
Seconds until the first call returns in a fresh process, ours with its default check. "Once" is
paid once on a machine and is in no other column: stock's header, and our self-check of the forms
that this program needs. A cold start has nothing else in its cache."""


def markdown(results: Results) -> str:
    blocks = [f"{results.setting()}, {results.machine['compiler']}."]
    if rows := results.streams:
        blocks += ["### Streams", _STREAMS_KEY, _table(map(_stream, [*rows, _all_streams(rows)]))]
    if rows := results.runtimes:
        ratios = {row["name"]: _runtime_speedup(row) for row in rows}
        blocks += ["### Runtimes", _RUNTIMES_KEY, _table(map(_runtime, rows))]
        blocks.append(f"Against best: {_mean_and_worst(ratios)}.")
        blocks += ["### Threads", _THREADS_KEY, _table(map(_scaling, rows))]
    if results.run_time:
        blocks.append(_RUN_TIME_KEY)
    for suite, rows in results.by_suite().items():
        blocks += [f"### {suite.replace('_', ' ').capitalize()}", _table(map(_run_time, rows))]
        blocks.append("\n".join(_summary(rows)))
        if suite == "models":
            blocks.append(_MODELS_KEY)
        if suite == "whole_jobs":
            blocks.append(_WHOLE_JOBS_KEY)
    if results.compile_time:
        rows = results.compile_time
        blocks += ["### Compile time", _COMPILE_TIME_KEY, _table(map(_compile_time, rows))]
        blocks += _growth(rows)
    return "\n\n".join(blocks) + "\n"


def one_line(row: Row) -> str:
    cells_of = {"streams": _stream, "runtimes": _runtime}.get(row["suite"], _run_time)
    cells = _compile_time(row) if "layers" in row else cells_of(row)
    return ", ".join(f"{head} {text}" for head, text in cells.items() if head)


def _table(rows: Iterable[dict[str, str]]) -> str:
    cells = list(rows)
    heads = list(dict.fromkeys(head for row in cells for head in row))
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)]]
    lines += [[row.get(head, "") for head in heads] for row in cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _peers(rows: Sequence[Row]) -> dict[str, tuple[str, ...]]:
    return {n: sides for n, sides in PEERS.items() if all({*sides} <= {*r["sides"]} for r in rows)}


def _milliseconds(measured: Row) -> str:
    return f"{measured['seconds'] * 1e3:.2f}{'' if measured['exact'] else ' ≠'}"


def _stream(row: Row) -> dict[str, str]:
    sides = row["sides"].items()
    speeds = {
        f"{side} speed": f"{x['speed']:.2f}x{'' if x['exact'] else ' ≠'}" for side, x in sides
    }
    starts = {
        f"{side} {kind}": f"{x[key]:.0f} s" for kind, key in _STARTS.items() for side, x in sides
    }
    return {"": row["name"]} | speeds | starts


def _all_streams(rows: Sequence[Row]) -> Row:
    sides = {}
    for side in (side for side in rows[0]["sides"] if all(side in row["sides"] for row in rows)):
        each = [row["sides"][side] for row in rows]
        sides[side] = {
            "speed": statistics.geometric_mean(x["speed"] for x in each),
            **{key: sum(x[key] for x in each) for key in _STARTS.values()},
            "exact": all(x["exact"] for x in each),
        }
    return {"name": "Geometric mean; total", "sides": sides}


def _runtime_speedup(row: Row) -> float:
    return speedup(row, "ours frozen", [side for side in row["sides"] if side != "ours frozen"])


def _runtime(row: Row) -> dict[str, str]:
    times = {side: _milliseconds(measured) for side, measured in row["sides"].items()}
    return {"": row["name"], **times, "vs best": f"{_runtime_speedup(row):.2f}x"}


def _scaling(row: Row) -> dict[str, str]:
    gains = {side: x["one_thread_seconds"] / x["seconds"] for side, x in row["sides"].items()}
    return {"": row["name"]} | {side: f"{gain:.2f}x" for side, gain in gains.items()}


def _frozen_speedup(row: Row) -> float:
    sides = row["sides"]
    peers = [side for side in ("eager", "stock", "frozen") if side in sides]
    return speedup(row, "ours frozen" if "ours frozen" in sides else "ours", peers)


def _run_time(row: Row) -> dict[str, str]:
    sides = row["sides"]
    cells = {"": row["name"]} | {f"{side} ms": _milliseconds(sides[side]) for side in sides}
    cells |= {f"vs {n}": f"{speedup(row, 'ours', over):.2f}x" for n, over in _peers([row]).items()}
    if "ours frozen" in sides:
        cells["frozen vs best"] = f"{_frozen_speedup(row):.2f}x"
    peaks = {side: sides[side]["peak_bytes"] / 2**20 for side in sides if side in _WITH_PEAKS}
    cells[f"peak MiB: {' / '.join(peaks)}"] = " / ".join(f"{peak:.1f}" for peak in peaks.values())
    if row["copy"]:
        cells["time / copy"] = f"{sides['ours']['seconds'] / row['copy']['seconds']:.1f}"
    return cells


def _mean_and_worst(ratios: dict[str, float]) -> str:
    worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
    return f"geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    for peer, over in _peers(rows).items():
        ratios = {row["name"]: speedup(row, "ours", over) for row in rows}
        yield f"- Against {peer}: {_mean_and_worst(ratios)}."
    if all("ours wrapped" in row["sides"] for row in rows):
        for peer, over in _peers(rows).items():
            ratios = {row["name"]: speedup(row, "ours wrapped", over) for row in rows}
            yield f"- Wrapped, against {peer}: {_mean_and_worst(ratios)}."
    if any("ours frozen" in row["sides"] for row in rows):
        ratios = {row["name"]: _frozen_speedup(row) for row in rows}
        yield f"- Against best, where both may freeze: {_mean_and_worst(ratios)}."
    verdicts: dict[str, list[bool]] = {}
    for row in rows:
        for side, measured in row["sides"].items():
            verdicts.setdefault(side, []).append(measured["exact"])
    counts = (f"{side} {sum(v)} of {len(v)}" for side, v in verdicts.items() if side != "eager")
    yield f"- Eager's bits: {', '.join(counts)}."
    for row in rows:
        yield from (f"- {row['name']}: {fallback}." for fallback in row["our_fallbacks"])


def _compile_time(row: Row) -> dict[str, str]:
    sides = row["sides"]
    cells = {"": row["name"] + (f", {row['layers']} layers" if row["layers"] else "")}
    for start in ("cold", "warm", "once"):
        seconds = {side: measured[f"{start}_seconds"] for side, measured in sides.items()}
        cells |= {f"{side} {start}": f"{value:.1f}" for side, value in seconds.items()}
        if "stock" in sides and start != "once":
            cells[f"{start} ratio"] = f"{seconds['ours'] / seconds['stock']:.2f}"
    return cells


def _growth(rows: Sequence[Row]) -> list[str]:
    cut = sorted((row for row in rows if row["layers"]), key=lambda row: row["layers"])
    if len(cut) < 2:
        return []
    small, large = cut[0], cut[-1]
    factors = [
        f"{measured['cold_seconds'] / small['sides'][side]['cold_seconds']:.1f} for {side}"
        for side, measured in large["sides"].items()
        if side in small["sides"]
    ]
    layers = large["layers"] / small["layers"]
    return [f"With {layers:g} times the layers, a cold start grows by {' and '.join(factors)}."]
