"""Turns elementwise in-place calls into functional ones, so that they can fuse.

Every other write stays the ATen call that eager makes, on the very memory that eager writes to.
That is right for any view and any overlap, which general functionalization is not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from inductor_safe.capture.aliasing import Memory, is_view, source_of, writes
from inductor_safe.compat.core import (
    OpOverload,
    is_non_overlapping_and_dense_or_false,
    statically_known_true,
    sym_eq,
)

aten = torch.ops.aten

# Into a slice, only these are worth a twin: any other may stay an ATen call, and then cost a copy.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "clamp", "relu"})
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})

Evaluate = Callable[[OpOverload, Any, Any], Any]


def remove_in_place_calls(graph: Graph, evaluate: Evaluate) -> None:
    memory = Memory(graph.nodes)
    moved: set[Node] = set()
    for node in list(graph.nodes):
        if _fills_where_true(node, memory):
            target, (mask,), value = node.args[:3]
            node.target, node.args = aten.masked_fill_.Tensor, (target, mask, value)
        functional = _functional_op(node.target) if isinstance(node.target, OpOverload) else None
        if functional is None or not _is_plain_update(node, functional, memory, evaluate):
            continue
        node.target = functional
        if _has_gaps(node.all_input_nodes[0]) or _write_can_be_seen(node, memory):
            _write_back(node, memory)
        else:
            moved.add(node)
    _move_aliases(graph, moved)


def _fills_where_true(node: Node, memory: Memory) -> bool:
    """Whether this is `x[mask] = number`, which ATen hands to `masked_fill_` too."""
    if node.target is not aten.index_put_.default or any(node.args[3:]) or node.kwargs:
        return False
    picks: Any = node.args[1]
    if len(picks) != 1 or len({memory.owner[x] for x in node.all_input_nodes}) != 3:
        return False
    target, mask, value = (operand.meta["val"] for operand in node.all_input_nodes)
    return (
        (mask.dtype, mask.dim(), value.dtype, value.dim())
        == (torch.bool, target.dim(), target.dtype, 0)
        and statically_known_true(sym_eq(tuple(mask.shape), tuple(target.shape)))
        and not _has_gaps(node.all_input_nodes[0])
    )


def _has_gaps(node: Node) -> bool:
    return not is_non_overlapping_and_dense_or_false(node.meta["val"])


def _is_sliced_from_dense(tensor: Tensor) -> bool:
    """Whether the dimensions nest, outermost first, so that a loop meets each element once."""
    reach = 0
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not statically_known_true(size == 1) and not statically_known_true(stride > reach):
            return False
        reach += (size - 1) * stride
    return True


def _move_aliases(graph: Graph, moved: set[Node]) -> None:
    """Fake values must share a storage exactly where real ones do."""
    for node in graph.nodes:
        source = source_of(node)
        if source is None or source not in moved:
            continue
        moved.add(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
        node.meta["val"] = node.target(*args, **kwargs) if is_view(node) else source.meta["val"]


@functools.cache
def _functional_op(op: OpOverload) -> OpOverload | None:
    if op.namespace != "aten" or not op._opname.endswith("_"):
        return None
    packet = getattr(aten, op._opname[:-1], None)
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        is_pointwise = torch.Tag.pointwise in twin.tags or twin is aten.masked_fill.Tensor
        if _parameters(twin) == _parameters(op) and is_pointwise:
            return None if torch.Tag.nondeterministic_seeded in twin.tags else twin
    return None


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in op._schema.arguments]


def _is_plain_update(node: Node, twin: OpOverload, memory: Memory, evaluate: Evaluate) -> bool:
    """Whether the twin walks the elements as the in-place call does, and refuses what it does."""
    target, *others = node.all_input_nodes
    if any(memory.owner[other] is memory.owner[target] for other in others):
        return False
    before: Tensor = target.meta["val"]
    if before.is_conj() or before.is_neg():
        return False
    if node.target is aten.mul_.Scalar and before.dtype.itemsize == 2:
        return False  # it rounds the number to 16 bits first, which its twin does not
    is_division = twin._opname in _DIVISIONS and isinstance(node.args[1], Node)
    if is_division and not before.is_floating_point():
        return False  # at a zero divisor it raises, with the elements before it written
    # Rows with gaps between them are rows to the twin's loop too, though its result has no gaps.
    has_gaps = _has_gaps(target)
    if has_gaps and not (twin._opname in _ARITHMETIC and _is_sliced_from_dense(before)):
        return False
    after = evaluate(twin, *map_arg((node.args, node.kwargs), lambda n: n.meta["val"]))
    if (after.dtype, after.dim()) != (before.dtype, before.dim()):
        return False
    compared = [(*x.shape, *(() if has_gaps else x.stride())) for x in (after, before)]
    if not statically_known_true(sym_eq(*compared)):
        return False
    node.meta["val"] = after
    return True


def _write_can_be_seen(node: Node, memory: Memory) -> bool:
    members = memory.members[memory.owner[node]]
    if memory.is_seen_outside(node) or any(m.target is aten.as_strided.default for m in members):
        return True
    here = memory.position[node]
    return any(
        memory.position[user] > here
        for member in members
        if memory.position[member] < here
        for user in member.users
    )


def _write_back(node: Node, memory: Memory) -> None:
    """Follow `node` with a `copy_` into the tensor that it used to update."""
    owner, here = memory.owner[node], memory.position[node]
    target = node.all_input_nodes[0]
    has_gaps = _has_gaps(target)  # then a reader's bits may depend on which of the two it takes
    if not has_gaps and _is_overwritten_unread(target, node, memory):
        earlier = target
        target, value = earlier.all_input_nodes
        node.replace_input_with(earlier, value)
        node.graph.erase_node(earlier)
    later_writes = [memory.position[w] for w in memory.writers[owner] if memory.position[w] > here]
    next_write = min(later_writes, default=len(memory.position))

    readers = list(node.users)
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(aten.copy_.default, (target, node))
    copy.meta.update(node.meta, val=target.meta["val"], writes_back=True)
    memory.position[copy], memory.owner[copy] = here, owner
    memory.members[owner].append(copy)
    for user in readers:
        only_reads = isinstance(user.target, OpOverload) and not is_view(user) and not writes(user)
        if has_gaps or not (only_reads and memory.position[user] < next_write):
            user.replace_input_with(node, copy)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _may_raise(node: Node) -> bool:
    if node.op != "call_function" or node.meta.get("writes_back") or is_view(node):
        return False
    # Of the elementwise ops, only those on integers look at values: they refuse to divide by zero.
    is_float = isinstance(node.meta["val"], Tensor) and node.meta["val"].is_floating_point()
    return not (is_float and torch.Tag.pointwise in getattr(node.target, "tags", ()))


def _is_overwritten_unread(copy: Node, update: Node, memory: Memory) -> bool:
    if not copy.meta.get("writes_back") or list(copy.users) != [update]:
        return False
    start, end = memory.position[copy], memory.position[update]
    if any(map(_may_raise, _between(copy, update))):
        return False  # The caller who catches the error sees the earlier write.
    return not any(
        start < memory.position[user] < end
        for member in memory.members[memory.owner[copy]]
        if member is not copy.args[1]
        for user in member.users
    )
