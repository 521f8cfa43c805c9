"""One call of a graph, kept so that it can be made again and again with no visible effect."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from inductor_safe.compat.core import top_saved_tensors_default_hooks
from inductor_safe.host import generator
from inductor_safe.host.ambient import Ambient
from inductor_safe.verification.replay.standins import StandIns


@dataclass(frozen=True)
class GraphCall:
    """`seeds` maps an output to its incoming gradient, or to None where it gets none.

    An output that is not listed gets a fixed random gradient. With `from_loss`, where one of the
    outputs is a scalar, only that one does.
    """

    inputs: Sequence[Any]
    names: Sequence[str]
    written: frozenset[int]
    ambient: Ambient
    generator: Tensor
    backward: bool = True
    seeds: Mapping[int, Tensor | None] = field(default_factory=dict)
    from_loss: bool = False
    bases: frozenset[int] = frozenset()  # the outputs whose seed belongs to their base
    # Tensors that the real call has saved, which a rehearsal may save in the place of its own.
    held: Sequence[Any] = ()

    @classmethod
    def now(cls, graph: GraphModule, inputs: Sequence[Any]) -> GraphCall:
        holders = graph.graph.find_nodes(op="placeholder")
        written = frozenset(i for i, node in enumerate(holders) if node.meta["written"])
        names = [node.meta["input_name"] for node in holders]
        return cls(inputs, names, written, Ambient.current(), generator.in_use().get_state())

    def stand_ins(self) -> StandIns:
        return StandIns(self.inputs, self.written)

    def kept(self) -> GraphCall:
        """The same call, safe from the writes of the real one."""
        return dataclasses.replace(self, inputs=self.stand_ins().values)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Recreate the call's surroundings, and put the present ones back afterwards."""
        with (
            generator.drawing_from(self.generator),
            self.ambient.applied(),
            _no_saved_tensor_hooks(),
        ):
            yield


def _no_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    # A surrounding checkpoint counts what is saved, and must not see a rehearsal's tensors.
    if top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
