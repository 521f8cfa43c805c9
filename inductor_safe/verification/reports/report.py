"""What a check found, for people and for programs."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from inductor_safe.decisions import SourceLine
from inductor_safe.errors import InductorSafeError
from inductor_safe.verification.reports.repro import Repro
from inductor_safe.verification.values.difference import Difference, Kind

FORMAT_VERSION = 1

Status = Literal["agrees", "differs", "unverified"]

_MOST_SHOWN = 3
_COUNTS = "  Graphs: {compared} compiled and compared, {eager} ran eagerly, {unchecked} unchecked."


@dataclass(frozen=True)
class Culprit:
    """An op, or the smallest group of ops, that departs when it is fed eager's inputs.

    Repeats of the same lines are one culprit, and `difference` is the gravest among them.
    """

    ops: tuple[str, ...]
    sources: tuple[SourceLine, ...]
    modules: tuple[str, ...]
    direction: str
    occurrences: int
    difference: Difference

    def lines(self) -> list[str]:
        name = " + ".join(self.ops) + (" when fused" if len(self.ops) > 1 else "")
        times = f", {self.occurrences} times" if self.occurrences > 1 else ""
        details = [str(source) for source in self.sources]
        if self.modules:
            details.append(f"in {', '.join(shortened(self.modules))}")
        details += [self.difference.extent, self.difference.example]
        return [f"{name} ({self.direction}{times})", *_indented(details)]


@dataclass(frozen=True)
class GraphReport:
    """`variant` names the change to the graph's outputs that a difference needs, if any."""

    status: Status
    source: SourceLine | None
    variant: str | None = None
    differences: tuple[Difference, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    notes: tuple[str, ...] = ()
    eager_is_unsteady: bool = False
    repro: Repro | None = field(default=None, repr=False, compare=False)
    ran_eagerly: str | None = None  # why, if no call of it was compiled

    def lines(self) -> list[str]:
        place = f" at {self.source.file}:{self.source.line}" if self.source else ""
        verdict = {"agrees": "agrees with eager", "differs": "differs from eager"}
        if self.ran_eagerly:
            return [f"The graph{place} ran eagerly: {self.ran_eagerly}"]
        change = f" with {self.variant}" if self.variant else ""
        details = shortened([str(difference) for difference in self.differences])
        if self.culprits:
            details.append("Ops that depart when they are fed eager's inputs, gravest first:")
        for culprit in self.culprits:
            details += _indented(culprit.lines())
        title = f"The graph{place} {verdict.get(self.status, 'is unverified')}{change}"
        return [title, *_indented([*details, *self.notes])]


@dataclass(frozen=True, repr=False)
class Report:
    """`differences` are those of the whole call. `problem` is why nothing was shown."""

    backend: str
    graphs: tuple[GraphReport, ...]
    differences: tuple[Difference, ...] = ()
    problem: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def status(self) -> Status:
        if self.differences or any(graph.status == "differs" for graph in self.graphs):
            return "differs"
        return "unverified" if self.problem else "agrees"

    @property
    def ok(self) -> bool:
        return self.status == "agrees"

    @property
    def counts(self) -> dict[str, int]:
        """How many graphs were compiled and compared, ran eagerly, or were compiled unchecked."""
        eager = sum(graph.ran_eagerly is not None for graph in self.graphs)
        unchecked = sum(graph.status == "unverified" for graph in self.graphs) - eager
        compared = len(self.graphs) - eager - unchecked
        return {"compared": compared, "eager": eager, "unchecked": unchecked}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = {
            "agrees": "agrees with eager, bit for bit",
            "differs": "differs from eager",
            "unverified": "is unverified",
        }[self.status]
        statuses = [graph.status for graph in self.graphs]
        tally = [f"{len(statuses)} graph{'' if len(statuses) == 1 else 's'}"]
        if len(set(statuses)) > 1:
            words = {"agrees": "agreeing", "differs": "differing", "unverified": "unverified"}
            tally += [f"{statuses.count(s)} {word}" for s, word in words.items() if s in statuses]
        lines = [f"Backend {self.backend} {verdict} ({', '.join(tally)})."]
        lines += _indented(shortened([str(difference) for difference in self.differences]))
        if self.counts["compared"] < len(self.graphs):
            lines.append(_COUNTS.format(**self.counts))
        lines += _indented(filter(None, [self.problem, *self.notes]))
        for graph in sorted(self.graphs, key=_gravity):
            if graph.status != "agrees" or graph.notes:
                lines += ["", *graph.lines()]
        return "\n".join(lines)

    __repr__ = __str__

    def to_json(self) -> str:
        header = {
            "version": FORMAT_VERSION,
            "ok": self.ok,
            "status": self.status,
            "counts": self.counts,
            "torch": str(torch.__version__),
        }
        return json.dumps(header | _plain(self), indent=2, allow_nan=False)

    def save_repro(self, folder: str | os.PathLike[str]) -> Path:
        """Write a script and its tensors that show the gravest difference; return the script."""
        for graph in sorted(self.graphs, key=_gravity):
            if graph.repro:
                return graph.repro.save(Path(folder), self.backend, str(self))
        raise InductorSafeError("there is nothing to reproduce: no graph differs from eager")


def _gravity(graph: GraphReport) -> tuple[bool, tuple[int, int]]:
    found = [culprit.difference for culprit in graph.culprits] or graph.differences
    return not found, min((difference.gravity for difference in found), default=(0, 0))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.name.lower() if isinstance(value, Kind) else value


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def shortened(items: Sequence[str]) -> list[str]:
    if len(items) <= _MOST_SHOWN + 1:
        return list(items)
    return [*items[:_MOST_SHOWN], f"and {len(items) - _MOST_SHOWN} more"]
