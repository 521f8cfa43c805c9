"""On the CPU a foreach op is a loop over ordinary ops. Written out, those fuse like any other."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_safe.compat.core import has_kernel_for
from inductor_safe.forms.table import aten
from inductor_safe.selection.tensors import Tensors, is_aten, schema_of

_UNARY = ("abs", "exp", "log", "neg", "reciprocal", "rsqrt", "sigmoid", "sign", "sqrt", "tanh")
_PER_TENSOR = {
    **{name: getattr(aten, name).default for name in (*_UNARY, "addcdiv", "addcmul")},
    **{name: getattr(aten, name).Tensor for name in ("add", "div", "lerp", "mul", "sub")},
}


def expand(graph: Graph, tensors: Tensors) -> None:
    for node in list(graph.nodes):
        name = node.target.overloadpacket.__name__ if is_aten(node) else ""
        if name.startswith("_foreach_") and (calls := _calls(node, name, tensors)):
            with graph.inserting_before(node):
                _replace(graph, node, calls)


def _calls(
    node: Node, name: str, tensors: Tensors
) -> list[tuple[Any, tuple[Any, ...], Any]] | None:
    """The ordinary calls, if none of them would promote, broadcast or restride."""
    op = _PER_TENSOR.get(name.removeprefix("_foreach_").rstrip("_"))
    has_own_kernel = has_kernel_for(node.target.name(), "CPU")  # type: ignore[union-attr]
    if op is None or has_own_kernel or any(u.target is not operator.getitem for u in node.users):
        return None
    lists: list[Any] = [argument for argument in node.args if isinstance(argument, (list, tuple))]
    if len(set(map(len, lists))) != 1:
        return None
    calls = []
    for k in range(len(lists[0])):
        args: list[Any] = [x[k] if isinstance(x, (list, tuple)) else x for x in node.args]
        is_tensor = [isinstance(x, Node) and torch.is_tensor(x.meta.get("val")) for x in args]
        layouts = [tensors.layout(x) for x, yes in zip(args, is_tensor, strict=True) if yes]
        first = layouts[0]
        if not (first and first.is_dense and first.dtype.is_floating_point):
            return None
        for other in layouts[1:]:
            if not other or other.dtype != first.dtype or other.sizes not in (first.sizes, ()):
                return None
        if name == "_foreach_mul_" and not is_tensor[1] and first.dtype.itemsize == 2:
            return None  # `mul_.Scalar` rounds the number to 16 bits first, which `mul` does not
        kwargs = dict(node.kwargs)
        if op in (aten.addcdiv.default, aten.addcmul.default) and len(args) == 4:
            if is_tensor[3]:
                return None
            kwargs["value"] = args.pop()
        is_number_weight = op is aten.lerp.Tensor and not is_tensor[2]
        calls.append((aten.lerp.Scalar if is_number_weight else op, tuple(args), kwargs))
    written = set().union(*(tensors.storages(x) for x in lists[0]))
    read = (x for _, args, _ in calls for x in args[1:] if isinstance(x, Node))
    # In place, ATen refuses operands that overlap the target only in part.
    overlaps = schema_of(node).is_mutable and any(tensors.storages(x) & written for x in read)
    return None if overlaps else calls


def _replace(graph: Graph, node: Node, calls: list[tuple[Any, tuple[Any, ...], Any]]) -> None:
    results = []
    for k, (op, args, kwargs) in enumerate(calls):
        result, target = graph.call_function(op, args, kwargs), args[0].meta["val"]
        results.append(result)
        if schema_of(node).is_mutable:
            value = target.new_empty_strided(target.shape, target.stride())
            write = graph.call_function(aten.copy_.default, (args[0], result))
            write.meta = {**node.meta, "val": target}
        else:
            value = node.meta["val"][k]
        result.meta = {**node.meta, "val": value}
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    graph.erase_node(node)
