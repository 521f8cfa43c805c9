"""What a run measured and where, as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from inductor_safe.build import toolchain

# Goes up when a key changes its meaning or goes away.
FORMAT = 1

Row = dict[str, Any]


def this_machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return {
        "cpu": named[1] if named else platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "capability": torch.backends.cpu.get_cpu_capability(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "compiler": toolchain.compiler_version(),
    }


@dataclass
class Results:
    machine: dict[str, Any]
    run_time: list[Row] = field(default_factory=list)
    compile_time: list[Row] = field(default_factory=list)
    streams: list[Row] = field(default_factory=list)
    runtimes: list[Row] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, paths: Sequence[Path]) -> Results:
        """The runs of one machine as one. A row that was measured again replaces the earlier."""
        runs = [json.loads(path.read_text()) for path in paths]
        for path, run in zip(paths, runs, strict=True):
            if run.get("format") != FORMAT:
                raise ValueError(f"{path} is not in format {FORMAT}")
            if run["machine"] != runs[0]["machine"]:
                raise ValueError(f"{path} and {paths[0]} differ in machine, versions or threads")

        def rows(kind: str) -> list[Row]:
            every = (row for run in runs for row in run.get(kind, ()))
            return list({(r["suite"], r["name"], r.get("layers")): r for r in every}.values())

        return cls(runs[0]["machine"], *(rows(kind.name) for kind in dataclasses.fields(cls)[1:]))

    def by_suite(self) -> dict[str, list[Row]]:
        suites: dict[str, list[Row]] = {}
        for row in self.run_time:
            suites.setdefault(row["suite"], []).append(row)
        return suites

    def setting(self) -> str:
        text = "{cpu} ({capability}), {threads} of {cores} cores, torch {torch}"
        return text.format(**self.machine)


def speedup(row: Row, side: str, over: Sequence[str] = ("eager",)) -> float:
    """How many times faster `side` is than the fastest of `over`."""
    sides = row["sides"]
    return min(sides[peer]["seconds"] for peer in over) / sides[side]["seconds"]
