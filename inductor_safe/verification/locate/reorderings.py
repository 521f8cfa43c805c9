"""The same computation with other outputs, which must not change a bit of any of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from inductor_safe.fallback.eager_graph import copy_node
from inductor_safe.verification.replay.effects import is_plain
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.graphs import outputs_of


@dataclass(frozen=True)
class Reordering:
    name: str
    graph: GraphModule
    call: GraphCall


class _Survey(Interpreter):
    """One eager run: which nodes are ordinary tensors, and which are numbers of what value."""

    def __init__(self, graph: GraphModule, call: GraphCall) -> None:
        super().__init__(graph)
        self.tensors: dict[Node, None] = {}
        self.numbers: dict[Node, Any] = {}
        with call.rehearsal():
            self.run(*call.stand_ins().values)

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor) and is_plain(value):
            self.tensors[n] = None
        elif n.op == "placeholder" or n.target == "item":
            self.numbers[n] = value
        return value


def reorderings(graph: GraphModule, call: GraphCall) -> Iterator[Reordering]:
    """Each holds for `call` alone: its sizes and numbers are built in."""
    survey = _Survey(graph, call)
    holders = graph.graph.find_nodes(op="placeholder")
    kept = [i for i, node in enumerate(holders) if node not in survey.numbers]
    call = dataclasses.replace(
        call,
        inputs=[call.inputs[i] for i in kept],
        names=[call.names[i] for i in kept],
        written=frozenset(new for new, old in enumerate(kept) if old in call.written),
    )

    def returning(outputs: Sequence[Node]) -> GraphModule:
        changed, copies = Graph(), dict(survey.numbers)
        for node in graph.graph.nodes:
            if node.op != "output" and node not in copies:
                copies[node] = copy_node(changed, node, copies.__getitem__)
        changed.output(tuple(copies[output] for output in outputs))
        return GraphModule(graph, changed)

    outputs = [output for output in outputs_of(graph) if output in survey.tensors]
    if len(outputs) > 1:
        yield Reordering("its outputs reversed", returning(outputs[::-1]), call)
    if len(outputs) > 2:
        yield Reordering("its outputs rotated", returning(outputs[1:] + outputs[:1]), call)
    if inner := [n for n in survey.tensors if n.op.startswith("call") and n not in outputs]:
        # Gradients into the intermediates would make it another computation.
        forward = dataclasses.replace(call, backward=False)
        yield Reordering("its intermediates returned", returning(outputs + inner), forward)
