"""Running sums and products. ATen takes the elements in order, whatever the strides and threads."""

from __future__ import annotations

from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.probes import Sample, hard, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import cpp_bool
from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import CPP_TYPES, FLOATS, held
from inductor_safe.ir.expr import Expr, Scan
from inductor_safe.ir.nest import Domain, LoopKind
from inductor_safe.ir.sizes import hint, product

# A block is several whole rows, and past this length they leave the cache between two stages.
_LONGEST_ROW = 16384
_FEWEST_ROWS, _FEWEST_COLUMNS = 3, 8
ROWS_ABREAST = 8


def running(dtype: torch.dtype, *, multiplies: bool = False) -> str:
    """The C++ class that takes one element after another, in the type that ATen accumulates in."""
    total = torch.float64 if dtype == torch.float32 else held(dtype)
    return f"Running<{CPP_TYPES[total]}, {cpp_bool(multiplies)}>"


def _scan(call: Call, x: Operand, dim: int, *, multiplies: bool) -> Expr:
    layout = call.output
    dim %= max(layout.rank, 1)
    require(dim in layout.order, "the dimension has one element")
    outer, length = product(layout.sizes[:dim]), layout.sizes[dim]
    columns = product(layout.sizes[dim + 1 :])
    if columns == 1:
        require(hint(length, call.hints) <= _LONGEST_ROW, "the rows are long")
        # The gain along rows is in taking several at once while a slow step is under way.
        require(call.dtype.is_floating_point, "ATen's loop over integers is as fast")
        require(hint(outer, call.hints) >= _FEWEST_ROWS, "there are few rows")
        call.domain = Domain(LoopKind.ROWS, outer, length)
    else:
        require(hint(columns, call.hints) >= _FEWEST_COLUMNS, "there are few columns")
        call.domain = Domain(LoopKind.COLUMNS, outer, length, columns)
    require(hint(x.layout.strides[layout.order[-1]], call.hints) <= 4, "the rows are strided")
    values = call.read(x).wide
    return Scan(values.dtype, (values,), running(call.dtype, multiplies=multiplies), ROWS_ABREAST)


@reduction(
    aten.cumsum.default,
    dtypes=(*FLOATS, torch.int64),
    probes=[
        probe(hard(301, 7), 1, only=FLOATS),
        probe(Sample((17, 301), cancels_along=1), 1, only=FLOATS),
        probe(Sample((3, 67, 21), cancels_along=1), 1),
    ],
)
def cumsum(call: Call, x: Operand, dim: int, *, dtype: Any = None) -> Expr:
    return _scan(call, x, dim, multiplies=False)


@reduction(
    aten.cumprod.default,
    dtypes=(*FLOATS, torch.int64),
    probes=[
        *(probe(x, 1, only=FLOATS) for x in (hard(301, 7), ordinary(1001, 19))),
        probe(ordinary(3, 19, 301), 1),
    ],
)
def cumprod(call: Call, x: Operand, dim: int, *, dtype: Any = None) -> Expr:
    return _scan(call, x, dim, multiplies=True)
