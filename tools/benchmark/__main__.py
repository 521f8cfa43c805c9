"""Compares eager, stock Inductor and this backend. Exits with 1 if our bits ever differ.

    python -m tools.benchmark                             # every part
    python -m tools.benchmark layers --threads 1 -k norm
    python -m tools.benchmark --load a/results.json b/results.json

It writes results.json, results.md and speed.svg after every row. The models are downloaded.
ONNX Runtime and OpenVINO take part in `runtimes` if the `peers` extra is installed.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from tools.benchmark import chart, compile_time, run_time, runtimes, table, traffic
from tools.benchmark.jobs import jobs_of
from tools.benchmark.results import Results, Row, this_machine
from tools.benchmark.sides import FROZEN, LABELS
from tools.benchmark.streams import STREAMS
from tools.benchmark.workloads import SUITES

PARTS = ("streams", *SUITES, "whole_jobs", "models", "runtimes", "compile", "growth")

# A name, the list that gets the row, and what measures it, given a way to show progress.
Step = tuple[str, list[Row], Callable[[run_time.Progress], Row]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("-k", default="", help="only rows whose name contains this")
    add("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    add(
        "--without",
        action="append",
        default=[],
        choices=("stock", "switches", "ours wrapped", *FROZEN, *runtimes.PEERS),
        help="a side",
    )
    add("--seconds", type=float, default=2.0, help="to time each row for (default: %(default)s)")
    add("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    add("--load", type=Path, nargs="+", metavar="JSON", help="merge earlier runs; measure nothing")
    return parser


def _steps(args: argparse.Namespace, results: Results, scratch: Path) -> Iterator[Step]:
    sides = [side for side in LABELS if side not in args.without]
    starts = compile_time.ColdStarts(scratch, args.threads, sides)
    fresh = {
        "compile": [(*subject, None) for subject in compile_time.SUBJECTS],
        "growth": [(*compile_time.GROWTH_SUBJECT, n) for n in compile_time.GROWTH_LAYERS],
    }
    for part in dict.fromkeys(args.parts or PARTS):
        if part in fresh:
            for suite, name, layers in fresh[part]:
                yield name, results.compile_time, partial(starts.measure, suite, name, layers)
        elif part == "streams":
            for name in STREAMS:
                yield name, results.streams, partial(traffic.measure, name, sides, args.threads)
        elif part == "runtimes":
            peers = [peer for peer in runtimes.installed_peers() if peer not in args.without]
            for name in runtimes.JOBS:
                yield name, results.runtimes, partial(runtimes.measure, name, peers, args.seconds)
        else:
            for job in jobs_of(part):
                yield (
                    job.name,
                    results.run_time,
                    partial(run_time.measure, job, sides, args.seconds),
                )


def _measure(steps: Sequence[Step], save: Callable[[], None]) -> None:
    start = time.monotonic()

    def show(label: str, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        print(f"{minutes:2}:{seconds:02} {label}: {text}", file=sys.stderr, flush=True)

    for number, (name, rows, measure) in enumerate(steps, 1):
        progress = partial(show, f"[{number}/{len(steps)}] {name}")
        rows.append(measure(progress))
        progress(table.one_line(rows[-1]))
        save()


def _save(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(results.to_json())
    (folder / "results.md").write_text(table.markdown(results), encoding="utf-8")
    if results.run_time:
        (folder / "speed.svg").write_text(chart.svg(results), encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    if args.load:
        try:
            results = Results.read(args.load)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        _save(results, args.out)
    else:
        torch.set_num_threads(args.threads)
        results = Results(this_machine())
        with tempfile.TemporaryDirectory(prefix="benchmark_") as scratch:
            steps = [step for step in _steps(args, results, Path(scratch)) if args.k in step[0]]
            if not steps:
                parser.error(f"no row's name contains {args.k!r}")
            _measure(steps, partial(_save, results, args.out))
    print(table.markdown(results))
    print(f"Saved in {args.out}", file=sys.stderr)
    judged = (*results.run_time, *results.streams, *results.runtimes)
    sides = (item for row in judged for item in row["sides"].items())
    return 0 if all(measured["exact"] for side, measured in sides if "ours" in side) else 1


if __name__ == "__main__":
    sys.exit(main())
