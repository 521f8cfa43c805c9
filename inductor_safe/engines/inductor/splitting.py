"""Splits a form that reduces into Inductor's reductions and the loops around them.

Inductor's scheduler then fuses those again, where they go row by row.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from inductor_safe.compat.inductor import ir, ops
from inductor_safe.engines.inductor.buffers import contiguous
from inductor_safe.engines.inductor.operations import Described, OpKind, operation
from inductor_safe.ir.expr import Expr, Load, Reduce, Spread, cost, walk
from inductor_safe.ir.index import POSITION, Index
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.nest import Domain, Level, LoopKind, level_below, walk_levels
from inductor_safe.ir.sizes import Size, product

# From this cost on, a value is kept in a buffer rather than computed twice.
COSTLY = 16

# Stores an expression, given its layout, the layout that its position runs through, and the kind
# of loop. Returns the name to load it by.
Keep = Callable[..., str]


class ReductionSplitter:
    def __init__(self, domain: Domain, outputs: Sequence[Layout], keep: Keep) -> None:
        self.domain, self.outputs, self._keep = domain, outputs, keep
        self._down_columns = domain.sweep == LoopKind.COLUMNS
        if self._down_columns:
            self._results: tuple[Size, ...] = (domain.outer, domain.columns)
            self._elements: tuple[Size, ...] = (domain.outer, domain.length, domain.columns)
        else:
            self._results = _outer_sizes(domain, outputs)
            self._elements = (*self._results, domain.length)
        self._done: dict[tuple[Level, Expr], Expr] = {}

    def without_reductions(self, values: dict[int, Expr]) -> dict[int, Expr]:
        """The outputs' values by their numbers, each with loads in place of its reductions."""
        is_whole = {k: self.outputs[k].numel == self.domain.elements for k in values}
        roots = {k: (Level.ELEMENT if is_whole[k] else Level.RESULT, values[k]) for k in values}
        outside = set(walk([*values.values()], lambda x: () if isinstance(x, Reduce) else x.args))
        reduced = {x.args[0] for x in walk([*values.values()]) if isinstance(x, Reduce)}
        for level, part in walk_levels(roots.values()):
            operands = [self._done[level_below(level, part), operand] for operand in part.args]
            made = part.with_args(operands)
            if isinstance(made, Reduce):
                made = self._reduced(made)
            elif isinstance(made, Spread):
                made = self._spread(operands[0])
            elif level == Level.ELEMENT and part in reduced & outside and cost([made]) >= COSTLY:
                made = self._kept(made, self._elements, POSITION)
            self._done[level, part] = made
        return {k: self._done[root] for k, root in roots.items()}

    def _kept(self, value: Expr, sizes: Sequence[Size], at: Index) -> Load:
        layout = contiguous(value.dtype, sizes)
        return Load(value.dtype, (), self._keep(value, layout, layout, ir.Pointwise), at, ())

    def _spread(self, per_row: Expr) -> Expr:
        row = self.domain.result_of_element
        if isinstance(per_row, Load) and not per_row.args:
            return Load(per_row.dtype, (), per_row.buffer, per_row.index.at(row), ())
        return self._kept(per_row, self._results, row)

    def _reduced(self, reduce: Reduce) -> Load:
        (operand,) = reduce.args
        fields: dict[str, Any] = {
            "reduction_ranges": [sympy.sympify(self.domain.length)],
            "reduction_type": Described.of(f"{reduce.reducer}[{reduce.part}]", reduce),
            "src_dtype": operand.dtype,
            "reduction_hint": ir.ReductionHint.INNER,
        }
        # Inductor's variables are those of the results, and then the reduced one.
        elements = contiguous(operand.dtype, (*self._results, self.domain.length))
        loops: Any = ir.Reduction
        if self._down_columns:
            elements, loops = dataclasses.replace(elements, order=(0, 2, 1)), _column_reduction
        name = self._keep(
            operand, contiguous(reduce.dtype, self._results), elements, loops, **fields
        )
        return Load(reduce.dtype, (), name, POSITION, ())


def _column_reduction(inner_fn: Any, **fields: Any) -> Any:
    """ATen's order depends on the column and on the shape, so the loop is told of both."""
    (outer, columns), (length,) = fields["ranges"], fields["reduction_ranges"]

    def element(index: Sequence[Any], reduced: Sequence[Any]) -> Any:
        value, dtype = inner_fn(index, reduced), fields["src_dtype"]
        places = [ops.index_expr(n, torch.int64) for n in (index[1], outer, length, columns)]
        return operation(OpKind.COLUMN, dtype, "column", value, *places)

    return ir.Reduction(inner_fn=element, **fields)


def _outer_sizes(domain: Domain, outputs: Sequence[Layout]) -> tuple[Size, ...]:
    """The rows as the outputs count them, in which broadcast operands have simple indices."""
    for layout in reversed(outputs):
        sizes = tuple(size for size in layout.sizes if size != 1)
        for rank in range(len(sizes) + 1):
            if product(sizes[:rank]) == domain.results:
                return sizes[:rank]
    return (domain.results,)
