"""The addends of each input's gradient, in the order in which eager's engine adds them.

Floating-point addition is not associative, and an input may collect addends before and after a
compiled graph's. So the graph has one autograd edge per addend and leaves the adding to the engine.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from inductor_safe.compat.core import engine_run_backward

Target = tuple[Any, int]  # an autograd node and one of its input slots


def target_of(tensor: Tensor) -> Target:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


@dataclass(frozen=True)
class Edge:
    consumer: Any
    slot: int
    owner: int


class Tape:
    """The autograd nodes between `roots` and the inputs, whose targets are `owners`' keys."""

    def __init__(self, roots: Sequence[Tensor], owners: dict[Target, int]) -> None:
        self.roots, self.owners = roots, owners
        seen = {root.grad_fn for root in roots}
        pending: list[Any] = list(seen)
        while pending:
            for target in pending.pop().next_functions:
                if target[0] is not None and target not in owners and target[0] not in seen:
                    seen.add(target[0])
                    pending.append(target[0])
        # The engine runs the newest node first, and passes on a node's results from left to right.
        self.nodes: list[Any] = sorted(seen, key=lambda node: -node._sequence_nr())
        self.edges = [
            Edge(node, slot, owners[target])
            for node in self.nodes
            for slot, target in enumerate(node.next_functions)
            if target in owners
        ]

    def only_to(self, owner: int) -> Tape:
        part = copy.copy(self)
        part.edges = [edge for edge in self.edges if edge.owner == owner]
        return part

    def addends(
        self,
        inputs: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        *,
        create_graph: bool = False,
    ) -> list[Tensor | None]:
        """Run the backward pass, and return what travelled along each edge."""
        arrived = [pair for pair in zip(self.roots, gradients, strict=True) if pair[1] is not None]
        results: dict[int, Sequence[Tensor | None]] = {}

        def keep(key: int, passed_on: Sequence[Tensor | None], _: Any) -> None:
            results[key] = passed_on

        consumers = {edge.consumer for edge in self.edges}
        hooks = [node.register_hook(functools.partial(keep, id(node))) for node in consumers]
        if arrived and self.edges:
            # The C++ entry point takes gradients of data-dependent sizes without comparing them.
            engine_run_backward(
                tuple(root for root, _ in arrived),
                tuple(gradient for _, gradient in arrived),
                True,  # keep the graph
                create_graph,
                tuple(inputs[owner] for owner in {edge.owner for edge in self.edges}),
                True,  # allow unreachable inputs
                accumulate_grad=False,
            )
        for hook in hooks:
            hook.remove()
        return [
            results[id(edge.consumer)][edge.slot] if id(edge.consumer) in results else None
            for edge in self.edges
        ]
