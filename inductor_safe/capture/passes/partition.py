"""Cuts one recording into a forward and a backward graph."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from inductor_safe.capture.aliasing import Memory, is_view, owner_of, writes
from inductor_safe.capture.eager_calls import EagerCall
from inductor_safe.capture.layouts import SYMBOLIC
from inductor_safe.capture.passes.mutation import remove_in_place_calls
from inductor_safe.capture.recorder import Recorder, is_random
from inductor_safe.capture.refusal import Untraceable
from inductor_safe.compat.core import OpOverload

aten = torch.ops.aten

# Cheaper to repeat inside a fused kernel than to store and load.
_CHEAP = frozenset(
    {"add", "sub", "rsub", "mul", "neg", "_to_copy", "eq", "ne", "lt", "le", "gt", "ge"}
)
_MATRIX_PRODUCTS = (aten.mm.default, aten.bmm.default)


def _is_scalar_arithmetic(node: Node) -> bool:
    return (
        node.op == "call_function"
        and isinstance(node.meta["val"], (*SYMBOLIC, int, float))
        and not isinstance(node.target, OpOverload | EagerCall)
        and node.target is not operator.getitem
    )


def _is_pure(node: Node) -> bool:
    op = node.target
    if op is operator.getitem:
        return _is_pure(node.all_input_nodes[0])
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not (writes(node) or is_random(op))
    )


def _cannot_be_noticed(node: Node) -> bool:
    """Any other unused call stays, since it may raise or draw."""
    if node.op == "get_attr" or node.target in (operator.getitem, aten.sym_size.int):
        return True
    if node.meta.get("only_for_backward"):
        return True
    return is_view(node) or _is_scalar_arithmetic(node) or node.target is aten.empty.memory_format


def live_nodes(nodes: Sequence[Node], results: Any, may_drop: Callable[[Node], bool]) -> list[Node]:
    needed: set[Node] = set()
    map_arg(results, lambda node: needed.add(node))
    kept = []
    for node in reversed(nodes):
        if node in needed or not may_drop(node):
            kept.append(node)
            needed.update(node.all_input_nodes)
    return kept[::-1]


def live_backward_nodes(nodes: Sequence[Node], addends: Sequence[Node | None]) -> list[Node]:
    """Without the sums of each input's addends, which the engine will make at run time."""
    return live_nodes(
        nodes, addends, lambda node: _cannot_be_noticed(node) or node.target is aten.add.Tensor
    )


def choose_saved(
    forward: Sequence[Node], backward: Sequence[Node], results: Any, outputs: Sequence[Node]
) -> list[Node]:
    """What eager would save, less what the backward pass had better compute again."""
    memory = Memory(forward)
    used: set[Node] = set()
    map_arg((results, [node.all_input_nodes for node in backward]), lambda node: used.add(node))
    returned = {memory.owner[node] for node in outputs}
    for node in reversed(forward):
        is_private = memory.owner[node] not in returned
        if node in used and is_private and _recomputed(node, used, memory, returned):
            used.remove(node)
            used.update(node.all_input_nodes)
    return [node for node in forward if node in used]


def _recomputed(node: Node, used: Collection[Node], memory: Memory, returned: set[Node]) -> bool:
    if node.op == "get_attr" or _is_scalar_arithmetic(node):
        return True
    if not isinstance(node.meta["val"], Tensor | tuple) or not can_recompute(node, memory):
        return False
    if node.meta.get("checkpointed"):
        return True
    operands = [n for n in node.all_input_nodes if isinstance(n.meta["val"], Tensor)]
    owners = [memory.owner[operand] for operand in operands]
    return (
        getattr(node.target, "_opname", None) in _CHEAP
        and all(operand in used for operand in operands)
        # The caller may write to an input or an output, which eager's saved result would not see.
        and not any(owner.op == "placeholder" or owner in returned for owner in owners)
        and all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users)
    )


def can_recompute(node: Node, memory: Memory) -> bool:
    if node.op == "get_attr" or _is_scalar_arithmetic(node) or is_view(node):
        return True
    return (
        _is_pure(node)
        and not memory.is_written(node)
        and not any(memory.is_written(operand, after=node) for operand in node.all_input_nodes)
    )


class _Extraction:
    def __init__(self, recorder: Recorder, inputs: Sequence[Node]) -> None:
        self.recorder = recorder
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        for node in inputs:
            self.copies[node] = self.graph.placeholder(node.name)
            self.copies[node].meta["val"] = node.meta["val"]

    def copy(self, node: Node) -> None:
        self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)

    def finish(self, results: Any) -> GraphModule:
        self.graph.output(map_arg(tuple(results), self.copies.__getitem__))
        with self.recorder.paused():
            remove_in_place_calls(self.graph, self.recorder.evaluate)
        constants = {
            node.target: self.recorder.constants[node.target]
            for node in self.graph.find_nodes(op="get_attr", sort=False)
        }
        return GraphModule(constants, self.graph)


def forward_graph(
    recorder: Recorder, inputs: Sequence[Node], nodes: Sequence[Node], results: Sequence[Any]
) -> GraphModule:
    extraction = _Extraction(recorder, inputs)
    for node in live_nodes(nodes, results, _cannot_be_noticed):
        if node.op != "placeholder":
            extraction.copy(node)
    return extraction.finish(results)


def backward_graph(
    recorder: Recorder,
    inputs: Sequence[Node],
    forward: Sequence[Node],
    nodes: Sequence[Node],
    results: Sequence[Node | None],
) -> GraphModule:
    """Forward values not among `inputs` are computed again, just before they are used."""
    extraction = _Extraction(recorder, inputs)
    memory = Memory(forward)

    def provide(wanted: Sequence[Node]) -> None:
        missing, pending = set(), list(wanted)
        while pending:
            node = pending.pop()
            if node not in extraction.copies and node not in missing:
                if not can_recompute(node, memory):
                    raise Untraceable(f"its backward pass needs {node.name}, which was not saved")
                missing.add(node)
                pending += node.all_input_nodes
        for node in sorted(missing, key=memory.position.__getitem__):
            extraction.copy(node)

    for node in nodes:
        provide(node.all_input_nodes)
        extraction.copy(node)
    provide([node for node in results if node is not None])
    module = extraction.finish(results)
    _release_from_bases(module.graph)
    module.recompile()
    return module


def _release_from_bases(graph: Graph) -> None:
    """The engine adds in place only to an addend that alone holds its memory, as no view does.

    A weight's addend is a view of a product. For a tied embedding, this saves a whole new table.
    """
    output = graph.output_node()
    results: Any = output.args[0]
    owners = Counter(owner_of(node) for node in results if node is not None)
    for addend in output.all_input_nodes:
        value, owner = addend.meta["val"], owner_of(addend)
        is_private = owner.target in _MATRIX_PRODUCTS and owner is not addend and owners[owner] == 1
        # A sum in place keeps the strides, which is eager's choice too unless a size is 1.
        if is_private and all(isinstance(size, int) and size > 1 for size in value.shape):
            with graph.inserting_before(output):
                released = graph.call_function(aten._unsafe_view.default, (addend, [*value.shape]))
            released.meta = dict(addend.meta)
            output.replace_input_with(addend, released)
