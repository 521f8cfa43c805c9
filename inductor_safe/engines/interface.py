"""What an engine is: a recorded graph goes in, and a callable comes out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torch.fx import GraphModule

from inductor_safe.decisions import CompiledGraph, Role
from inductor_safe.fallback.inspection import KernelComparison


class Program(Protocol):
    """Gives what running the graph op by op gives. If it can be pickled, it is cached on disk."""

    @property
    def decisions(self) -> CompiledGraph: ...

    def __call__(self, args: list[Any], /) -> Sequence[Any]:
        """Empties `args`, so that each input can be freed after its last use."""

    def run_comparing(self, args: list[Any], comparison: KernelComparison) -> Sequence[Any]:
        """The same call, made by ATen. Each kernel runs beside it, and has no effect."""


class Engine(Protocol):
    @property
    def key(self) -> str | None:
        """Covers all that a program depends on besides its graph and `determinants.fingerprint`.

        None means that the engine's programs must not be cached.
        """

    def compile(self, graph: GraphModule, role: Role) -> Program:
        """Every node has its fake value in `meta["val"]`. The graph is left as it was."""
