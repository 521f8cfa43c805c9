"""What the trace says about a graph's tensors: layouts, views, shared memory and symbols."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from inductor_safe.compat.core import OpOverload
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
# A longer chain of views is cut by running one of them, which bounds every walk along a chain.
_LONGEST_CHAIN = 32


def is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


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
    return number if isinstance(number, int) else tidy(number.node.expr)


@functools.lru_cache(maxsize=8192)
def _has_float_arithmetic(size: Size) -> bool:
    """sympy regroups it: `int(n * 0.7 * 10)` becomes `int(7.0 * n)`, which is often one more."""
    parts = sympy.preorder_traversal(size)
    return any((part.is_Add or part.is_Mul) and not part.is_integer for part in parts)


def _step(number: Any, lengths: Iterable[Any]) -> Size:
    """A stride or an offset, as it is whenever none of `lengths` is 0.

    A contiguous stride is a product of `max(1, size)`. Any other `max` is the program's own.
    """
    if isinstance(number, int):
        return number
    sizes = set(map(_expression, lengths))

    def unguarded(part: Any) -> Any:
        if type(part).__name__ != "Max" or len(part.args) != 2 or 1 not in part.args:
            return part
        size = next(argument for argument in part.args if argument != 1)
        return size if size.is_positive or tidy(size) in sizes else part

    return tidy(sympy.bottom_up(number.node.expr, unguarded))


class Tensors:
    def __init__(self, graph: Graph) -> None:
        self.hints: dict[sympy.Symbol, int] = {}
        # For each symbol, the placeholder that holds it, and how to get it from there.
        self.sources: dict[sympy.Symbol, tuple[Node, str]] = {}
        # A view can be put off until it is needed only if its base keeps its shape meanwhile.
        self.keeps_metadata = not any(map(_changes_metadata, graph.nodes))
        self._layouts: dict[Node, Layout | None] = {}
        self._view_depth: dict[Node, int] = {}  # 0 for a node that is no view
        for node in graph.find_nodes(op="placeholder"):
            self._bind_symbols(node)
        for node in graph.nodes:  # in order, so that no question has to go back far
            self.is_view(node)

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
        """An int or SymInt in terms of the inputs' symbols; None if only the program can tell."""
        if not isinstance(number, (int, torch.SymInt)) or isinstance(number, bool):
            return None
        return self._if_known(_expression(number))

    def _if_known(self, size: Size) -> Size | None:
        if isinstance(size, int):
            return size
        is_known = size.free_symbols <= self.sources.keys() and not _has_float_arithmetic(size)
        return size if is_known else None

    def layout_of(self, value: Any, offset: Size = 0, lengths: Sequence[Any] = ()) -> Layout | None:
        """None for anything that a kernel cannot take."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return None
        if value.dtype not in ALL or value.device.type != "cpu" or value.is_neg():
            return None
        sizes = tuple(map(self.size, value.shape))
        lengths = (*value.shape, *lengths)
        strides = tuple(self._if_known(_step(stride, lengths)) for stride in value.stride())
        if None in sizes or None in strides or 0 in sizes:
            return None
        long = (d for d, size in enumerate(sizes) if size != 1)
        order = tuple(sorted(long, key=lambda d: -hint(strides[d], self.hints)))
        return Layout(value.dtype, sizes, strides, order, offset)

    def layout(self, node: Node) -> Layout | None:
        if node not in self._layouts:
            value, root = node.meta.get("val"), self.root(node)
            lengths = list(self._base_lengths(node))
            offset = 0 if root is node else self._offset(value, root.meta["val"], lengths)
            self._layouts[node] = None if offset is None else self.layout_of(value, offset, lengths)
        return self._layouts[node]

    def _base_lengths(self, node: Node) -> Iterator[Any]:
        """If one of these is 0, the view has no elements."""
        while self.is_view(node):
            node = node.all_input_nodes[0]
            if isinstance(base := node.meta["val"], torch.Tensor):
                yield from base.shape

    def known_layout(self, node: Node) -> Layout:
        layout = self.layout(node)
        assert layout is not None, f"{node} was taken for a tensor that kernels handle"
        return layout

    def correct_layout(self, node: Node, layout: Layout) -> None:
        self._layouts[node] = layout

    def _offset(self, view: Any, base: torch.Tensor, lengths: Sequence[Any]) -> Size | None:
        if not isinstance(view, torch.Tensor):
            return None
        gap = _step(view.storage_offset(), lengths) - _step(base.storage_offset(), lengths)
        return self._if_known(tidy(gap))

    def is_view(self, node: Node) -> bool:
        """Whether `node` is a view that kernels read through, and that runs only if it must."""
        if node not in self._view_depth:
            is_view = self.keeps_metadata and self._looks_like_view(node)
            base = node.all_input_nodes[0] if is_view else node
            depth = 1 + (self.is_view(base) and self._view_depth[base]) if is_view else 0
            is_cut = depth > _LONGEST_CHAIN and node.target is not operator.getitem
            self._view_depth[node] = 0 if is_cut else depth
        return self._view_depth[node] > 0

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
