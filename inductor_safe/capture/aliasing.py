"""Which nodes share memory, and which calls write to it, as their schemas tell."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from torch.fx import Node

from inductor_safe.capture.eager_calls import EagerCall
from inductor_safe.capture.recorder import written_arguments
from inductor_safe.compat.core import OpOverload

_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})


def writes(node: Node) -> list[Node]:
    if not isinstance(node.target, OpOverload):
        return []
    return written_arguments(node.target, node.args, node.kwargs)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    op = node.target
    return isinstance(op, OpOverload) and (op.is_view or op._opname in _UNDECLARED_VIEWS)


def source_of(node: Node) -> Node | None:
    """The operand whose memory `node`'s result lives in."""
    if is_view(node):
        return node.all_input_nodes[0]
    call, position = node.args if node.target is operator.getitem else (node, 0)
    if not isinstance(call, Node) or not isinstance(call.target, OpOverload):
        return None
    returns = call.target._schema.returns
    if (len(returns) == 1) != (call is node) or not isinstance(position, int):
        return None
    if position < len(returns) and returns[position].alias_info is not None:
        return writes(call)[position]
    return None


def owner_of(node: Node) -> Node:
    """The node that allocated `node`'s memory."""
    while source := source_of(node):
        node = source
    return node


class Memory:
    """The nodes of a graph, grouped by the allocation that they live in."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.position: dict[Node, int] = {}
        self.owner: dict[Node, Node] = {}
        self.members: dict[Node, list[Node]] = {}
        self.writers: dict[Node, list[Node]] = {}
        self._held: set[Node] = set()
        for position, node in enumerate(nodes):
            source = source_of(node)
            owner = self.owner[source] if source else node
            self.position[node], self.owner[node] = position, owner
            self.members.setdefault(owner, []).append(node)
            for written in writes(node):
                self.writers.setdefault(self.owner[written], []).append(node)
            if isinstance(node.target, EagerCall):
                self._held.update(self.owner[operand] for operand in node.all_input_nodes)
                self._held.update(node.users)

    def is_written(self, node: Node, *, after: Node | None = None) -> bool:
        writers = self.writers.get(self.owner[node], [])
        start = -1 if after is None else self.position[after]
        return any(self.position[writer] > start for writer in writers)

    def is_seen_outside(self, node: Node) -> bool:
        """Whether the caller, or eager's autograd, holds this memory too."""
        owner = self.owner[node]
        return owner.op != "call_function" or owner in self._held
