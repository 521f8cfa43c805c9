"""How the run-time check hears of each program's first real run, without knowing the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from inductor_safe.decisions import CompiledGraph, EagerGraph
from inductor_safe.host.ambient import Ambient

# No check copies more than this of what a graph or a kernel writes to.
MOST_COPIED_BYTES = 64 << 20


@dataclass(frozen=True)
class BackwardCall:
    """A forward call as it was made, and the gradients that have arrived for its outputs."""

    inputs: Sequence[Any]
    ambient: Ambient
    generator: Tensor | None  # None if the graph draws nothing
    seeds: Mapping[int, Tensor]
    bases: frozenset[int]  # the outputs whose seed belongs to the tensor that they are a view of
    saved: Sequence[Any]  # what the forward program has kept


class KernelComparison(Protocol):
    """Hears of a call that cannot be rehearsed as a whole, kernel by kernel."""

    def compare(self, kernel: str, actual: Tensor, expected: Tensor) -> None: ...

    def skip(self, kernel: str) -> None:
        """It writes to more than can be copied."""

    def finish(self, program: CompiledGraph) -> bool:
        """Whether the program needs no more checks."""


@dataclass(frozen=True)
class Outcome:
    is_settled: bool  # whether the program needs no more checks
    instead: Any = None  # what to use in the place of the program
    comparison: KernelComparison | None = None  # to run the program with
    # Takes the gradients that a backward program has made, by input.
    review: Callable[[Mapping[int, Tensor]], Outcome] | None = None


class Inspector(Protocol):
    def before_forward(self, inputs: Sequence[Any]) -> Outcome:
        """`instead` is a function to call with the inputs."""

    def before_backward(self, call: Callable[[], BackwardCall | None]) -> Outcome:
        """`instead` maps each input's position to its gradient."""


@runtime_checkable
class Inspectable(Protocol):
    """A compiled graph that holds several programs, and may leave some calls to eager."""

    def report_to(self, inspector: Inspector) -> None: ...

    def eager_runs(self) -> Sequence[EagerGraph]: ...
