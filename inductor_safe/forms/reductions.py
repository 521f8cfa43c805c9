"""Sums, means, extremes and their positions."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import is_nan, where
from inductor_safe.forms.probes import DTYPE, Sample, hard, ordinary, probe, sum_along
from inductor_safe.forms.sweeps import Dims, Swept, cpp_bool, short_column, short_row
from inductor_safe.forms.table import Access, aten, form
from inductor_safe.forms.transcendentals import elementary
from inductor_safe.ir.dtypes import ALL, CPP_TYPES, FLOATS, FULL_FLOATS, NUMBERS, held
from inductor_safe.ir.expr import Expr
from inductor_safe.ir.nest import LoopKind

reduction = functools.partial(form, access=Access.REDUCTION)

# Rows shorter than a vector, with a tail, and with a cascade; long, few and short columns; a total
# over threads; a row from each layer.
SUM_PROBES = [
    sum_along(1, 67, 7),
    probe(ordinary(67, 3), [1]),
    sum_along(1, 67, 15),
    sum_along(1, 9, 2 * 16 * 128 + 93),
    sum_along(0, 16 * 4 * 5 + 3, 253),
    sum_along(1, 5, 1003, 3),
    sum_along(1, 3, 4, 253),
    sum_along(0, 7, 4800),
    sum_along(0, 3 * 32768 + 77),
    probe(ordinary(37, 33, 37), [0, 2]),
    probe(ordinary(37, 33, 7), [0, 2]),
]
# Integers are summed as int64 unless the call names a dtype.
_INT32_SUM_PROBES = [
    probe(hard(67, 301), [dim], dtype=DTYPE, only=(torch.int32,)) for dim in (0, 1)
]
_EXTREME_PROBES = [
    probe(hard(301, 37), [1]),
    probe(hard(5, 3001), [0]),
    probe(ordinary(70001), [0]),
]
_POSITION_PROBES = [
    probe(x, dim) for x in (hard(301, 37), Sample((67, 21), values="small")) for dim in (1, 0)
]


def _total(call: Call, x: Operand, dims: Dims, dtype: torch.dtype) -> tuple[Expr, Expr]:
    """The sum of the operand as `dtype`, and how many elements went into it."""
    if dtype.is_floating_point and (column := short_column(call, x, dims, dtype)):
        first, *others = (term.to(dtype).wide for term in column)
        return functools.reduce(operator.add, others, 0 + first), first.like(len(column))
    terms = short_row(call, x, dims, min(8, call.variant.vector_bytes // dtype.itemsize))
    if terms is None:
        swept = Swept(call, x, dims, in_layers=True)
        return swept.sum(swept.read(dtype)), swept.count(held(dtype))
    # Of four partial sums, the first also takes what is left over.
    first, *others = (term.to(dtype).wide for term in terms)
    in_order = others[3:] + others[:3] if len(terms) >= 4 else others
    return functools.reduce(operator.add, in_order, 0 + first), first.like(len(terms))


@reduction(
    aten.sum.dim_IntList,
    aten.sum.default,
    dtypes=(*FLOATS, torch.int32, torch.int64),
    probes=[*SUM_PROBES, *_INT32_SUM_PROBES],
)
def sum_(
    call: Call, x: Operand, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Expr:
    return _total(call, x, dims, call.dtype)[0]


@reduction(aten.mean.dim, aten.mean.default, dtypes=FLOATS, probes=SUM_PROBES)
def mean(
    call: Call, x: Operand, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Expr:
    """A 16-bit operand is first copied to float32, and so is summed in float32's order."""
    wide = held(call.dtype)
    require(call.dtype in (x.dtype, wide), "the operand is cast to a 16-bit dtype")
    total, count = _total(call, x, dims, wide)
    return total / count


@reduction(aten.nansum.default, dtypes=FULL_FLOATS, probes=[*SUM_PROBES, probe(hard(301, 37), [1])])
def nansum(
    call: Call, x: Operand, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Expr:
    require(x.dtype == call.dtype, "the operand is cast")
    swept = Swept(call, x, dims)
    # ATen would pass over a thread's total too, if infinities of both signs made it a NaN.
    require(swept.domain.sweep != LoopKind.TOTAL, "ATen splits the one sum between threads")
    return swept.sum(where(is_nan(swept.read()), 0, swept.read()))


@reduction(
    aten.count_nonzero.dim_IntList,
    aten.count_nonzero.default,
    dtypes=ALL,
    probes=[probe(Sample((67, 301), values="small"), dims) for dims in ([0], [1], [])],
    works_in="first",
)
def count_nonzero(call: Call, x: Operand, dims: Dims = None) -> Expr:
    swept = Swept(call, x, dims, in_layers=True)
    return swept.sum(swept.read(torch.bool).to(torch.int64))


def _extreme(name: str, largest: bool, *ops: Any) -> None:
    @reduction(*ops, dtypes=ALL, probes=_EXTREME_PROBES, name=name)
    def extreme(call: Call, x: Operand, dims: Dims = None, keepdim: bool = False) -> Expr:
        swept = Swept(call, x, dims)
        return swept.extreme(swept.read(), largest=largest)


_extreme("amax", True, aten.amax.default, aten.max.default)
_extreme("amin", False, aten.amin.default, aten.min.default)


@reduction(
    aten.aminmax.default, dtypes=NUMBERS, probes=[probe(hard(301, 37), dim=d) for d in (0, 1)]
)
def aminmax(
    call: Call, x: Operand, *, dim: int | None = None, keepdim: bool = False
) -> tuple[Expr, Expr]:
    swept = Swept(call, x, dim)
    return swept.extreme(swept.read(), largest=False), swept.extreme(swept.read(), largest=True)


def _truth(op: Any, largest: bool) -> None:
    probes = [
        probe(Sample(shape, values="small"), [d])
        for shape, d in (((301, 3), 1), ((301, 9), 1), ((3, 301), 0))
    ]
    ops = (op.dims, op.dim, op.default)

    @reduction(*ops, dtypes=ALL, probes=probes, works_in="first", name=op.__name__)
    def truth(call: Call, x: Operand, dims: Dims = None, keepdim: bool = False) -> Expr:
        require(dims is None or isinstance(dims, int) or dims, "no dimension is named")
        if terms := short_row(call, x, dims, 8):
            combine = operator.or_ if largest else operator.and_
            return functools.reduce(combine, (term.to(torch.bool) for term in terms))
        swept = Swept(call, x, dims)
        return swept.extreme(swept.read(torch.bool), largest=largest)


_truth(aten.any, True)
_truth(aten.all, False)


def _position(swept: Swept, largest: bool) -> Expr:
    swept.call.assume(swept.length < 2**31, "a position may not fit a lane")
    reducer = f"ExtremePosition<{CPP_TYPES[held(swept.call.dtype)]}, {cpp_bool(largest)}>"
    return swept.reduce(reducer, swept.read(), torch.int64)


def _positions(arg_op: Any, pair_op: Any, largest: bool) -> None:
    common: dict[str, Any] = {"dtypes": NUMBERS, "probes": _POSITION_PROBES, "works_in": "first"}

    @reduction(arg_op.default, name=arg_op.__name__, **common)
    def position(call: Call, x: Operand, dim: int | None = None, keepdim: bool = False) -> Expr:
        return _position(Swept(call, x, dim, in_order=True, whole_results=True), largest)

    @reduction(pair_op.dim, name=f"{pair_op.__name__}_and_position", **common)
    def pair(call: Call, x: Operand, dim: int, keepdim: bool = False) -> tuple[Expr, Expr]:
        swept = Swept(call, x, dim, in_order=True, whole_results=True)
        return swept.extreme(swept.read(), largest=largest), _position(swept, largest)


_positions(aten.argmax, aten.max, True)
_positions(aten.argmin, aten.min, False)


@reduction(
    aten.logsumexp.default,
    dtypes=FLOATS,
    probes=[probe(hard(301, 7), [1]), probe(ordinary(67, 1003), [1]), probe(hard(9, 301), [0])],
)
def logsumexp(call: Call, x: Operand, dims: Dims, keepdim: bool = False) -> Expr:
    """ATen composes it from amax, exp, sum and log. An infinite peak counts as 0."""
    swept = Swept(call, x, dims, whole_results=True)
    require(swept.kept, "ATen may split the one sum between threads")
    swept.require_room_to_spread()
    peak = swept.extreme(swept.read(), largest=True, sign_matters=False)
    peak = where(abs(peak).eq(math.inf), 0, peak)
    shifted = swept.read() - swept.spread(peak).to(call.dtype)
    total = swept.sum(elementary(call, "exp", shifted)).to(call.dtype)
    return elementary(call, "log", total) + peak.to(call.dtype)
