"""Lets the pieces of a `cat` be computed straight into its result, where it cannot take them in."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node, map_arg

from inductor_safe.engines.native.lowering.inlining import Inlining
from inductor_safe.forms import Access
from inductor_safe.forms.table import aten


def write_pieces_in_place(graph: Graph, inlining: Inlining) -> bool:
    """Rewrites such a `cat` as one write for each piece. Returns whether it found any."""
    found = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.cat.default)
        if _would_be_copied(node, inlining)
    ]
    for node in found:
        _rewrite(graph, node, inlining)
    return bool(found)


def _would_be_copied(node: Node, inlining: Inlining) -> bool:
    """Whether every piece is a pointwise result that would be stored only for this copy."""
    selection, tensors = inlining.selection, inlining.tensors
    result, pieces = tensors.layout(node), node.all_input_nodes
    if not (result and result.is_contiguous and isinstance(result.numel, int)):
        return False
    for piece in pieces:
        choice = selection.choices.get(piece)
        if not choice or choice.form.access != Access.POINTWISE or choice.may_decline:
            return False
        layout = choice.outputs[0]
        is_alike = layout.is_contiguous and layout.dtype == result.dtype
        if not is_alike or piece in inlining.inlined or len(piece.users) > 1:
            return False
    given: Any = node.args[0]
    # ATen's `cat` picks the strides of a dimension of size 1 by the pieces' memory format.
    return len(given) == len(pieces) > 1 and 1 not in result.sizes[1:]


def _rewrite(graph: Graph, node: Node, inlining: Inlining) -> None:
    def emit(op: Any, *args: Any, value: Any = None, **options: Any) -> Node:
        made = graph.call_function(op, args, options)
        values: Any = map_arg(args, lambda operand: operand.meta["val"])
        made.meta = {**node.meta, "val": op(*values) if value is None else value}
        return made

    layout, pieces = inlining.tensors.known_layout(node), node.all_input_nodes
    dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    with graph.inserting_before(min(pieces)):
        options = {"dtype": layout.dtype, "device": node.meta["val"].device}
        result = emit(aten.empty.memory_format, [*layout.sizes], value=node.meta["val"], **options)
    start = 0
    for piece in pieces:
        end = start + piece.meta["val"].shape[dim]
        with graph.inserting_before(piece.next):
            target = emit(aten.slice.Tensor, result, dim, start, end)
            emit(aten.copy_.default, target, piece, value=target.meta["val"])
        start = end
    node.replace_all_uses_with(result)
    graph.erase_node(node)
