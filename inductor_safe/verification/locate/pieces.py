"""Cuts groups of ops out of a graph, as graphs of their own that are fed eager's values."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg

from inductor_safe.fallback.eager_graph import copy_node, eager_target
from inductor_safe.host.ambient import Ambient
from inductor_safe.verification.replay.effects import flatten, is_plain, is_uninitialised
from inductor_safe.verification.replay.graph_call import GraphCall
from inductor_safe.verification.replay.graphs import outputs_of
from inductor_safe.verification.replay.observation import (
    gradient_label,
    input_label,
    observe,
    output_label,
)
from inductor_safe.verification.replay.standins import StandIns

Group = tuple[Node, ...]
_Path = tuple[int, ...]


class Trace(Interpreter):
    """One eager run of a graph: what each op was fed, and the gradient that came back to it."""

    def __init__(self, graph: GraphModule, call: GraphCall) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.call = call
        self.fed: dict[Node, dict[Node, Any]] = {}
        self.ambient: dict[Node, Ambient] = {}
        self.results: dict[Node, list[_Path]] = {}
        self.gradients: dict[tuple[Node, _Path], Tensor] = {}
        observe(self.run, call)

    @property
    def ops(self) -> list[Node]:
        """The nodes that can be cut out, in the graph's order."""
        return list(self.fed)

    def run_node(self, n: Node) -> Any:
        if n.op not in ("call_function", "call_method"):
            return super().run_node(n)
        operands = {operand: self.env[operand] for operand in n.all_input_nodes}
        leaves = flatten(list(operands.values()))
        if not all(is_plain(leaf) or isinstance(leaf, GraphModule) for leaf in leaves):
            return self._evaluate(n)
        fed = {o: _preserved(v) if o.meta.get("written") else v for o, v in operands.items()}
        # An op that raises stays in the trace, so that a missing error can be located too.
        self.fed[n], self.ambient[n], self.results[n] = fed, Ambient.current(), []
        value = self._evaluate(n)
        results = _tensors_by_path(value)
        only_writes = value is None and any(operand.meta.get("written") for operand in operands)
        if (
            is_uninitialised(n)
            or not (results or only_writes)
            or not all(map(is_plain, results.values()))
        ):
            del self.fed[n]
            return value
        self.results[n] = list(results)
        for path, tensor in results.items():
            if tensor.requires_grad and self.call.backward:
                tensor.register_hook(functools.partial(_keep, self.gradients, (n, path)))
        return value

    def _evaluate(self, node: Node) -> Any:
        if eager_target(node) is node.target:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return eager_target(node)(*args, **kwargs)

    def unpacks(self, node: Node) -> bool:
        """Whether `node` only picks one of the several results of another op."""
        if node.target is not operator.getitem or not isinstance(node.args[0], Node):
            return False
        return not isinstance(self.fed[node][node.args[0]], Tensor)


def _keep(gradients: dict[Any, Tensor], key: Any, gradient: Tensor | None) -> None:
    if gradient is not None and is_plain(gradient):
        gradients[key] = gradient


def _preserved(value: Any) -> Any:
    def copy(leaf: Any) -> Any:
        return StandIns([leaf], {0}).values[0]

    return map_aggregate(value, copy)


def _tensors_by_path(value: Any, path: _Path = ()) -> dict[_Path, Tensor]:
    if isinstance(value, list | tuple):
        parts = [_tensors_by_path(item, (*path, i)) for i, item in enumerate(value)]
        return {key: tensor for part in parts for key, tensor in part.items()}
    return {path: value} if isinstance(value, Tensor) else {}


@dataclass(frozen=True)
class Piece:
    group: Group
    graph: GraphModule
    call: GraphCall

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        """Equal for pieces that one compilation serves, such as those of repeated layers."""
        places = {node: place for place, node in enumerate(self.graph.graph.nodes)}
        code = [
            (n.op, n.target, repr(map_arg((n.args, n.kwargs), lambda o: f"%{places[o]}")))
            for n in places
        ]
        inputs = [
            (t.dtype, t.shape, t.stride(), t.storage_offset(), t.requires_grad, t.is_leaf)
            for t in self.call.inputs
        ]
        return tuple(code), tuple(inputs), self.call.written, self.call.ambient


def cut(trace: Trace, group: Group) -> Piece:
    """The ops of `group` as a graph. A value that only the group uses stays inside it."""
    graph, copies = Graph(), dict[Node, Any]()
    inputs: list[Tensor] = []
    written: set[int] = set()

    def feed(leaf: Any, is_written: bool) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if is_written:
            written.add(len(inputs))
        inputs.append(StandIns([leaf], {0} if is_written else (), copy_cheap=False).values[0])
        return graph.placeholder(f"arg{len(inputs) - 1}")

    for node in group:
        for operand, value in trace.fed[node].items():
            if operand not in copies and operand not in group and not _is_module(value):
                is_written = operand.meta.get("written", False)
                copies[operand] = map_aggregate(
                    value, functools.partial(feed, is_written=is_written)
                )
    outputs, seeds = list[Node](), dict[int, Tensor]()
    for node in group:
        for operand in node.all_input_nodes:
            if operand not in copies:
                copies[operand] = graph.get_attr(str(operand.target))
        copies[node] = copy_node(graph, node, copies.__getitem__)
        if node.users and all(user in group for user in node.users):
            continue
        for path in trace.results[node]:
            if (node, path) in trace.gradients:
                seeds[len(outputs)] = trace.gradients[node, path]
            outputs.append(functools.reduce(functools.partial(_pick, graph), path, copies[node]))
    graph.output(tuple(outputs))
    names = [f"arg{i}" for i in range(len(inputs))]
    ambient, whole = trace.ambient[group[0]], trace.call
    call = GraphCall(
        inputs, names, frozenset(written), ambient, whole.generator, whole.backward, seeds
    )
    return Piece(group, GraphModule(trace.module, graph), call)


def _is_module(value: Any) -> bool:
    return isinstance(value, GraphModule)


def _pick(graph: Graph, sequence: Node, position: int) -> Node:
    return graph.call_function(operator.getitem, (sequence, position))


def side_by_side(pieces: Sequence[Piece], root: Any) -> GraphModule:
    """One graph that runs independent pieces, so that one compilation tests them all."""
    graph, copies, outputs = Graph(), dict[Node, Node](), list[Node]()
    holders = [n for piece in pieces for n in piece.graph.graph.find_nodes(op="placeholder")]
    for position, node in enumerate(holders):
        copies[node] = graph.placeholder(f"arg{position}")
    for piece in pieces:
        for node in piece.graph.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = copy_node(graph, node, copies.__getitem__)
        outputs += [copies[output] for output in outputs_of(piece.graph)]
    graph.output(tuple(outputs))
    return GraphModule(root, graph)


def joint_call(pieces: Sequence[Piece]) -> tuple[GraphCall, dict[str, int]]:
    """The call for `side_by_side`, and the piece to which each observed label belongs."""
    inputs: list[Any] = []
    written: set[int] = set()
    seeds: dict[int, Tensor | None] = {}
    owners: dict[str, int] = {}
    output_count = 0
    for number, piece in enumerate(pieces):
        written.update(len(inputs) + position for position in piece.call.written)
        for value in piece.call.inputs:
            name = f"arg{len(inputs)}"
            owners[input_label(name)] = owners[gradient_label(name)] = number
            inputs.append(value)
        for position in range(len(outputs_of(piece.graph))):
            owners[output_label(output_count)] = number
            if position in piece.call.seeds:
                seeds[output_count] = piece.call.seeds[position]
            output_count += 1
    names = [f"arg{i}" for i in range(len(inputs))]
    call = dataclasses.replace(
        pieces[0].call, inputs=inputs, names=names, written=frozenset(written), seeds=seeds
    )
    return call, owners
