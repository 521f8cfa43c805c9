"""Lets a product read int8 weights itself, where eager first converts them to floats."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from inductor_safe.forms.table import aten
from inductor_safe.ir.sizes import hint
from inductor_safe.kernels.matmul.quantized import WidenedMatMul
from inductor_safe.kernels.registry import microkernels
from inductor_safe.selection.tensors import Tensors
from inductor_safe.selection.tuned_calls import is_written

_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)


def widen_inside_products(graph: Graph) -> None:
    """Afterwards such a product is no valid call of ATen's, so it must run as a tuned call."""
    if not graph.find_nodes(op="call_function", target=aten._to_copy.default):
        return
    for conversion, views in list(_conversions(graph, Tensors(graph))):
        weights = conversion.all_input_nodes[0]
        conversion.replace_all_uses_with(weights)
        graph.erase_node(conversion)
        for view in views:
            base = view.all_input_nodes[0].meta["val"]
            with base.fake_mode:
                view.meta = view.meta | {"val": view.target(base, *view.args[1:])}  # type: ignore[operator]


def _conversions(graph: Graph, tensors: Tensors) -> Iterator[tuple[Node, list[Node]]]:
    """Each with the views between it and its one product."""
    for product in graph.nodes:
        is_flat = product.target in (aten.mm.default, aten.addmm.default)
        if not is_flat or not (match := WidenedMatMul.match(product)):
            continue
        left, node, bias = match.operands
        assert left and node
        views: list[Node] = []
        is_named_once = node is not left and node is not bias
        while node.target in _TRANSPOSES and len(node.users) == 1 and tensors.is_view(node):
            views.insert(0, node)
            node = node.all_input_nodes[0]
        if is_named_once and len(node.users) == 1 and _only_widens(node, tensors):
            layouts = [tensors.layout(x) for x in (left, node, bias) if x]
            dtype = node.meta["val"].dtype
            if all(x and x.dtype == dtype for x in layouts) and microkernels("widened", dtype):
                yield node, views


def _only_widens(node: Node, tensors: Tensors) -> bool:
    """Whether it converts a large int8 matrix that stays as it is, and keeps its layout."""
    if node.target is not aten._to_copy.default:
        return False
    weights = node.all_input_nodes[0]
    layout = tensors.layout(weights)
    keeps_layout = node.kwargs.get("memory_format") in (None, torch.preserve_format)
    if not layout or layout.dtype != torch.int8 or not keeps_layout or 1 in layout.sizes:
        return False
    is_large = hint(layout.numel, tensors.hints) >= WidenedMatMul.least_elements
    return is_large and not is_written(tensors.root(weights), tensors)
