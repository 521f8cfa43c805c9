"""What the self-check needs of an engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch.fx import Graph

from inductor_safe.forms.variants import Variant


class Draft(Protocol):
    """The code for one graph of probes, not yet built."""

    # They follow from the code, so two variants with the same names need one trial.
    kernel_names: tuple[str, ...]
    refusals: list[str]  # why ops were left to ATen

    def program(self) -> Callable[[list[Any]], Any]: ...


class Bench(Protocol):
    name: str  # verdicts are kept under it

    def draft(self, graph: Graph, variant: Variant) -> Draft:
        """Fuse every op of `graph` that has a form, in `variant`, whether or not that pays."""

    def build(self, drafts: Sequence[Any]) -> None:
        """Prepare many drafts at once, where that is quicker than one at a time."""
