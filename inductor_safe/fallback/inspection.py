"""How the run-time check hears of each program's first real run, without knowing the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from inductor_safe.decisions import EagerGraph
from inductor_safe.host.ambient import Ambient


@dataclass(frozen=True)
class BackwardCall:
    """A forward call as it was made, and the gradients that have arrived for its outputs."""

    inputs: Sequence[Any]
    ambient: Ambient
    generator: Tensor | None  # None if the graph draws nothing
    seeds: Mapping[int, Tensor]
    bases: frozenset[int]  # the outputs whose seed belongs to the tensor that they are a view of


@dataclass(frozen=True)
class Outcome:
    is_settled: bool  # whether the program needs no more checks
    instead: Any = None  # what to use in the place of the program


class Inspector(Protocol):
    def before_forward(self, inputs: Sequence[Any], *, draws: bool) -> Outcome:
        """`instead` is a function to call with the inputs."""

    def before_backward(self, call: Callable[[], BackwardCall | None]) -> Outcome:
        """`instead` maps each input's position to its gradient."""


@runtime_checkable
class Inspectable(Protocol):
    """A compiled graph that holds several programs, and may leave some calls to eager."""

    def report_to(self, inspector: Inspector) -> None: ...

    def eager_runs(self) -> Sequence[EagerGraph]: ...
