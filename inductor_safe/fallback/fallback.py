"""The one way to leave a graph to eager: with a reason, and as loudly as the user asked for."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from inductor_safe.decisions import Cause, EagerGraph, Reason, SourceLine, record
from inductor_safe.errors import FallbackError
from inductor_safe.fallback.eager_graph import run_eagerly

# Nobody expects these, so they warn even where falling back is allowed.
_ALWAYS_WARN = (
    Cause.NOT_ON_CPU,
    Cause.COMPILE_FAILED,
    Cause.UNSUPPORTED_TORCH,
    Cause.UNSUPPORTED_PLATFORM,
)


class Fallback:
    """Runs one graph eagerly. Each reason is recorded, and warned of, once."""

    def __init__(self, graph: GraphModule, on_fallback: str, *, quiet: bool = False) -> None:
        self._graph, self._on_fallback, self._quiet = graph, on_fallback, quiet
        self._announced: set[EagerGraph] = set()

    @functools.cached_property
    def eager(self) -> Callable[..., Any]:
        return run_eagerly(self._graph)

    def reasons(self) -> list[EagerGraph]:
        return sorted(self._announced, key=str)

    def run(self, why: EagerGraph, *args: Any) -> Any:
        self.announce(why)
        return self.eager(*args)

    def announce(self, why: EagerGraph, warning: Warning | None = None) -> None:
        """`warning` is given in the place of the usual one, and always."""
        is_new = why not in self._announced
        if is_new:
            self._announced.add(why)
            record(why)
        if self._on_fallback == "raise":
            raise FallbackError(why)
        is_loud = warning or self._on_fallback == "warn" or why.reason.cause in _ALWAYS_WARN
        if is_new and is_loud and not self._quiet:
            warning = warning or RuntimeWarning(f"inductor_safe runs a graph eagerly: {why.reason}")
            if source := why.source:
                warnings.warn_explicit(warning, type(warning), source.file, source.line)
            else:
                warnings.warn(warning, stacklevel=1)


@dataclass(frozen=True)
class LeftToEager:
    """Stands in for a graph of which no call can be compiled."""

    fallback: Fallback
    why: EagerGraph

    def __call__(self, *args: Any) -> Any:
        return self.fallback.run(self.why, *args)

    def report_to(self, inspector: object) -> None:
        """It has no program to check."""

    def eager_runs(self) -> list[EagerGraph]:
        return [self.why]


def because(cause: Cause, detail: str, source: SourceLine | None = None) -> EagerGraph:
    return EagerGraph(Reason(cause, detail), source)
