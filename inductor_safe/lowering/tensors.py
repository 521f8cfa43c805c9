"""What the trace says about a graph's tensors: layouts, views, shared memory and symbols."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import ALL
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.sizes import Size, hint, tidy

# Views whose strides and offset follow from their base's. `as_strided` is not one of them.
_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default),
    *(aten.permute.default, aten.t.default, aten.transpose.int, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.unfold.default, aten.diagonal.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
}
_SPLITS = {
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
    *(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default),
}


def is_aten(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"


def schema_of(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def _changes_metadata(node: Node) -> bool:
    if not is_aten(node):
        return False
    resizes_out = any(a.kwarg_only and a.is_write for a in schema_of(node).arguments)
    return resizes_out or torch.Tag.inplace_view in getattr(node.target, "tags", ())


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def _expression(number: Any) -> Size:
    if isinstance(number, int):
        return number
    # Kernels assume every size is at least 2, so the guard in a contiguous stride can go.
    is_guard = lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and 1 in e.args  # noqa: E731
    return tidy(number.node.expr.replace(is_guard, lambda e: next(a for a in e.args if a != 1)))


class Tensors:
    def __init__(self, graph: Graph) -> None:
        self.hints: dict[sympy.Symbol, int] = {}
        # For each symbol, the placeholder that holds it, and how to get it from there.
        self.sources: dict[sympy.Symbol, tuple[Node, str]] = {}
        # A view can be put off until it is needed only if its base keeps its shape meanwhile.
        self.keeps_metadata = not any(map(_changes_metadata, graph.nodes))
        self._layouts: dict[Node, Layout | None] = {}
        self._is_view: dict[Node, bool] = {}
        for node in graph.find_nodes(op="placeholder"):
            self._bind_symbols(node)

    def _bind_symbols(self, node: Node) -> None:
        value = node.meta.get("val")
        numbers = [(value, "")]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers = [(size, f".size({d})") for d, size in enumerate(value.shape)]
            numbers += [(step, f".stride({d})") for d, step in enumerate(value.stride())]
        for number, access in numbers:
            if isinstance(number, torch.SymInt) and isinstance(number.node.hint, int):
                symbol = number.node.expr
                if symbol.is_Symbol and symbol not in self.sources:
                    self.sources[symbol], self.hints[symbol] = (node, access), number.node.hint

    def size(self, number: Any) -> Size | None:
        """An int or SymInt in terms of the inputs' symbols; None if it depends on data."""
        if not isinstance(number, (int, torch.SymInt)) or isinstance(number, bool):
            return None
        size = _expression(number)
        is_bound = isinstance(size, int) or size.free_symbols <= self.sources.keys()
        return size if is_bound else None

    def layout_of(self, value: Any, offset: Size = 0) -> Layout | None:
        """None for anything that a kernel cannot take."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return None
        if value.dtype not in ALL or value.device.type != "cpu" or value.is_neg():
            return None
        sizes, strides = (tuple(map(self.size, part)) for part in (value.shape, value.stride()))
        if None in sizes or None in strides or 0 in sizes:
            return None
        long = (d for d, size in enumerate(sizes) if size != 1)
        order = tuple(sorted(long, key=lambda d: -hint(strides[d], self.hints)))
        return Layout(value.dtype, sizes, strides, order, offset)

    def layout(self, node: Node) -> Layout | None:
        if node not in self._layouts:
            value, root = node.meta.get("val"), self.root(node)
            offset = 0 if root is node else self._offset(value, root.meta["val"])
            self._layouts[node] = None if offset is None else self.layout_of(value, offset)
        return self._layouts[node]

    def known_layout(self, node: Node) -> Layout:
        layout = self.layout(node)
        assert layout is not None, f"{node} was taken for a tensor that kernels handle"
        return layout

    def correct_layout(self, node: Node, layout: Layout) -> None:
        self._layouts[node] = layout

    def _offset(self, view: Any, base: torch.Tensor) -> Size | None:
        if not isinstance(view, torch.Tensor):
            return None
        gap = tidy(_expression(view.storage_offset()) - _expression(base.storage_offset()))
        return gap if isinstance(gap, int) or gap.free_symbols <= self.sources.keys() else None

    def is_view(self, node: Node) -> bool:
        """Whether `node` is a view that kernels read through, and that runs only if it must."""
        if node not in self._is_view:
            self._is_view[node] = self.keeps_metadata and self._looks_like_view(node)
        return self._is_view[node]

    def _looks_like_view(self, node: Node) -> bool:
        if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
            return False
        base = node.args[0]
        if node.target is operator.getitem:
            return base.target in _SPLITS and self.is_view(base)
        if not is_aten(node) or not (node.target in _VIEWS or node.target in _SPLITS):
            return False
        # With data-dependent arguments a view may raise, so it keeps its place.
        numbers = (other.meta.get("val") for other in node.all_input_nodes if other is not base)
        if self.layout(base) is None or any(self.size(number) is None for number in numbers):
            return False
        results = list(tensors_in(node.meta.get("val")))
        return bool(results) and self._storages(results) == self._storages([base.meta["val"]])

    def root(self, node: Node) -> Node:
        while self.is_view(node):
            node = node.args[0]  # type: ignore[assignment]
        return node

    def storages(self, node: Node) -> set[int]:
        """Identifies the memory of the tensors in `node`. Aliases of any kind share it."""
        return self._storages(tensors_in(node.meta.get("val")))

    def storage(self, node: Node) -> int:
        (storage,) = self.storages(node)
        return storage

    @staticmethod
    def _storages(values: Any) -> set[int]:
        strided = (v for v in values if v.layout == torch.strided and not v.is_nested)
        return {value.untyped_storage()._cdata for value in strided}

    def is_number(self, node: Node) -> bool:
        """Whether `node` computes a number without looking at any tensor's elements."""
        if node.op != "call_function":
            return False
        if node.target in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            return self.size(node.meta.get("val")) is not None
        module = getattr(node.target, "__module__", None)
        is_arithmetic = module in ("_operator", "operator", "math", "builtins", "torch")
        numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
        involved = (node, *node.all_input_nodes)
        return is_arithmetic and all(isinstance(n.meta.get("val"), numbers) for n in involved)

    def uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """Each op that takes `node` or a view of it, with the argument that it takes."""
        for user in node.users:
            if self.is_view(user):
                yield from self.uses(user)
            elif not self.is_number(user):
                yield user, node
