"""How a reduction goes through its operand: by rows, by columns, or all at once."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import size_value
from inductor_safe.forms.tails import ATEN_GRAIN
from inductor_safe.ir.dtypes import CPP_TYPES, held
from inductor_safe.ir.expr import Expr, Reduce, Spread
from inductor_safe.ir.index import POSITION, Index, position_among
from inductor_safe.ir.nest import DEEPEST_STRIP, Domain, LoopKind
from inductor_safe.ir.sizes import exact_quotient, hint, product, surely_less

Dims = int | Sequence[int] | None

# With fewer columns than this a row does not fill a vector, and ATen's scalar loop is as fast.
_FEWEST_COLUMNS = 8


def _partition(x: Operand, dims: Dims, order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The reduced dimensions in the given order, and the kept ones in the order of the result."""
    rank = x.layout.rank
    named = {d % max(rank, 1) for d in ([dims] if isinstance(dims, int) else dims or range(rank))}
    reduced = [d for d in order if d in named]
    require(reduced, "nothing is reduced")
    return reduced, sorted(d for d in order if d not in named)


def short_row(call: Call, x: Operand, dims: Dims, limit: int) -> list[Expr] | None:
    """This result's elements, if they are contiguous and fewer than `limit`.

    Written out one by one they make a pointwise op, whose vectors go across the rows.
    """
    layout = x.layout
    reduced, kept = _partition(x, dims, layout.order)
    length = product(layout.sizes[d] for d in reduced)
    if not (isinstance(length, int) and length < limit and kept):
        return None
    if not (layout.is_dense and layout.is_dense_over(reduced)):
        return None
    start = position_among(call.output.numel) * length
    return [x.at(layout.split(start + k, kept + reduced)) for k in range(length)]


def short_column(call: Call, x: Operand, dims: Dims, dtype: torch.dtype) -> list[Expr] | None:
    """This result's elements, if they lie in a few rows and ATen sums them in order."""
    layout, order = x.layout, list(x.layout.order)
    reduced, kept = _partition(x, dims, order)
    outer, inner = order[: order.index(reduced[0])], order[order.index(reduced[-1]) + 1 :]
    length, columns = (product(layout.sizes[d] for d in part) for part in (reduced, inner))
    if not (layout.is_dense and outer + inner == kept and isinstance(length, int)):
        return None
    # The columns that ATen's groups of four vectors leave over have four partial sums. Its threads
    # part at multiples of 128 bytes, so they split no group that is at most so long.
    group, per_line = 4 * call.variant.vector_bytes, 128 // held(dtype).itemsize
    is_in_groups = group <= 128 and exact_quotient(columns, per_line) is not None
    if hint(columns, call.hints) < _FEWEST_COLUMNS or length > (8 if is_in_groups else 4):
        return None
    position = position_among(call.output.numel)
    of_result = layout.split(position, kept)
    places = (layout.split(Index(constant=k), reduced) for k in range(length))
    return [x.at(tuple(map(operator.add, of_result, place))) for place in places]


class Swept:
    """An operand whose `dims` are being reduced. Results come in the order of a contiguous tensor.

    `in_order` visits the reduced dimensions by index and not as they lie in memory.
    `whole_results` keeps each result on one thread, where elements can use it.
    `in_layers` allows reduced dimensions on both sides of the kept ones, which only sums can take.
    """

    def __init__(
        self,
        call: Call,
        x: Operand,
        dims: Dims,
        *,
        in_order: bool = False,
        whole_results: bool = False,
        in_layers: bool = False,
    ) -> None:
        self.call, self.x, layout = call, x, x.layout
        order = sorted(layout.order) if in_order else list(layout.order)
        self.reduced, self.kept = _partition(x, dims, order)
        self.length = product(layout.sizes[d] for d in self.reduced)
        results = product(layout.sizes[d] for d in self.kept)

        outer, inner = (
            order[: order.index(self.reduced[0])],
            order[order.index(self.reduced[-1]) + 1 :],
        )
        is_sandwich = inner and outer + inner == self.kept and layout.strides[inner[-1]] == 1
        columns = product(layout.sizes[d] for d in inner)
        is_wide = hint(columns, call.hints) >= _FEWEST_COLUMNS
        self._has_few_columns = bool(is_sandwich) and columns in (2, 3)
        if is_sandwich and (is_wide or not whole_results) and not self._has_few_columns:
            counts = (product(layout.sizes[d] for d in outer), self.length, columns)
            self.domain = Domain(LoopKind.COLUMNS, *counts)
            require(is_wide or hint(layout.numel, call.hints) <= 1024, "there are few columns")
            self.index = layout.split(POSITION, order)
        elif in_layers and layout.is_dense and (layers := self._dims_above_kept(order)):
            length = product(layout.sizes[d] for d in self.reduced[len(layers) :])
            count = product(layout.sizes[d] for d in layers)
            self.domain = Domain(LoopKind.LAYERS, results, length, layers=count)
            self.index = layout.split(POSITION, order)
        else:
            is_short = isinstance(self.length, int) and self.length <= ATEN_GRAIN
            is_total = results == 1 and not (whole_results or is_short)
            self.domain = Domain(
                LoopKind.TOTAL if is_total else LoopKind.ROWS, results, self.length
            )
            self.index = layout.split(POSITION, self.kept + self.reduced)
            is_strided = hint(layout.strides[self.reduced[-1]], call.hints) > 4
            require(not is_strided or hint(self.length, call.hints) <= 64, "the rows are strided")
        call.domain = self.domain

    def _dims_above_kept(self, order: list[int]) -> list[int]:
        """The outer reduced dimensions, if the kept ones follow them and reduced ones follow."""
        first = order.index(self.kept[0]) if self.kept else 0
        last = first + len(self.kept)
        return order[:first] if order[first:last] == self.kept and last < len(order) else []

    def read(self, dtype: torch.dtype | None = None) -> Expr:
        return self.x.at(self.index).to(dtype or self.call.dtype)

    def count(self, dtype: torch.dtype) -> Expr:
        return size_value(self.length).to(dtype)

    def require_rows(self) -> None:
        """That ATen sees one contiguous run per result."""
        layout = self.x.layout
        require(layout.is_dense_over(self.reduced), "the reduced dimensions are not contiguous")
        apart = (surely_less(self.length - 1, layout.strides[d]) for d in self.kept)
        require(layout.is_dense or all(apart), "the rows overlap")

    def require_room_to_spread(self) -> None:
        is_deep = hint(self.length, self.call.hints) > DEEPEST_STRIP
        require(self.domain.sweep == LoopKind.ROWS or not is_deep, "the columns are long")

    def reduce(self, reducer: str, values: Expr, dtype: torch.dtype | None = None) -> Expr:
        values = values.to(held(values.dtype))
        return Reduce(dtype or values.dtype, (values,), reducer, 0, 1, False, 1)

    def sum(self, values: Expr) -> Expr:
        """In the order of ATen's `sum` on a tensor of `values` laid out like the operand."""
        stored = CPP_TYPES[values.dtype]
        if not values.dtype.is_floating_point:
            return self.reduce(f"IntegerSum<{CPP_TYPES[held(values.dtype)]}>", values)
        width = self.call.variant.vector_bytes
        if self.domain.sweep == LoopKind.COLUMNS or self._has_few_columns:
            require(self.x.layout.is_dense, "the columns are not contiguous")
        elif self.domain.sweep == LoopKind.LAYERS:
            require(values.dtype == held(values.dtype), "ATen may round after each layer")
        else:
            self.require_rows()
        if self._has_few_columns:  # ATen sums each of them as a row, with no vectors
            require(width >= 4 * values.dtype.itemsize, "the columns may fill a vector")
            stored, width = CPP_TYPES[held(values.dtype)], held(values.dtype).itemsize
        return self.reduce(f"CascadeSum<{stored}, {width}>", values)

    def sum_in_order(self, values: Expr) -> Expr:
        """One element after another, as ATen's scalar loops add."""
        reducer = f"SumInOrder<{CPP_TYPES[values.dtype]}>"
        return Reduce(values.dtype, (values,), reducer, 0, 1, False, 8)

    def extreme(self, values: Expr, *, largest: bool, sign_matters: bool = True) -> Expr:
        lanes = values.to(held(values.dtype))
        may_tie = sign_matters and values.dtype.is_floating_point
        reducer = f"Extreme<{CPP_TYPES[lanes.dtype]}, {cpp_bool(largest)}, {cpp_bool(may_tie)}>"
        return Reduce(lanes.dtype, (lanes,), reducer, 0, 1, may_tie, 1)

    @staticmethod
    def spread(per_result: Expr) -> Expr:
        return Spread(per_result.dtype, (per_result,))


def cpp_bool(value: bool) -> str:
    return "true" if value else "false"
