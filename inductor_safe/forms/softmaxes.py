"""Softmax, its logarithm and their backward ops. ATen has a kernel for rows and one for columns."""

from __future__ import annotations

import math
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import libm, vector_math, where
from inductor_safe.forms.probes import DTYPE, ROWS, hard, ordinary, probe, tied
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Swept, cpp_bool
from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import CPP_TYPES, FLOATS, FULL_FLOATS, HALF_FLOATS
from inductor_safe.ir.expr import Apply, Choose, Expr
from inductor_safe.ir.index import POSITION, InTail
from inductor_safe.ir.nest import LoopKind
from inductor_safe.ir.sizes import exact_quotient

# The second is small enough to show whether ATen gives every thread a share.
_COLUMNS = [hard(7, 5, 63), ordinary(3, 21, 303)]
_ALONG = [*((x, -1) for x in ROWS), *((x, 1) for x in _COLUMNS)]


def _along(call: Call, x: Operand, dim: int) -> Swept:
    """These kernels work on a contiguous copy, so the operand's strides do not matter."""
    swept = Swept(call, x, [dim], in_order=True, whole_results=True)
    is_last = dim % x.layout.rank == x.layout.rank - 1
    require(is_last or swept.domain.sweep == LoopKind.COLUMNS, "the columns are few or strided")
    swept.require_room_to_spread()
    return swept


def _total(swept: Swept, values: Expr, *, scalar_tail: bool = False) -> Expr:
    if swept.domain.sweep == LoopKind.COLUMNS:
        return swept.sum_in_order(values)
    variant = swept.call.variant
    halves = cpp_bool(values.dtype == torch.float32 and variant.math != "libm")
    order = f"{variant.vector_bytes}, {halves}, {cpp_bool(scalar_tail)}"
    return swept.reduce(f"LaneSum<{CPP_TYPES[values.dtype]}, {order}>", values)


def _by_column(swept: Swept, *, body: Expr, tail: Expr, in_shares: bool) -> Expr:
    """`tail` for the columns that fill no vector, at the end of a row or of a thread's share."""
    domain, lanes = swept.domain, swept.call.variant.vector_bytes // swept.call.dtype.itemsize
    if not in_shares and exact_quotient(domain.columns, lanes) is not None:
        return body
    place = InTail(
        domain.result_of_element, domain.results, domain.columns, lanes, 0, not in_shares
    )
    return Choose(body.dtype, (tail, body), place)


def _less_peak(swept: Swept) -> tuple[Expr, Expr]:
    values = swept.read().wide
    peak = swept.spread(swept.extreme(values, largest=True, sign_matters=False))
    return values - peak, peak


@reduction(aten._softmax.default, dtypes=FLOATS, probes=[probe(x, d, False) for x, d in _ALONG])
def softmax(call: Call, x: Operand, dim: int, half_to_float: bool) -> Expr:
    swept = _along(call, x, dim)
    shifted, _ = _less_peak(swept)
    weights, is_half = vector_math(call, "exp", shifted), call.dtype in HALF_FLOATS
    if swept.domain.sweep == LoopKind.COLUMNS:
        require(not is_half, "a 16-bit column is rounded by position")
        weights = _by_column(swept, body=weights, tail=libm("exp", shifted), in_shares=True)
        return weights / swept.spread(_total(swept, weights))
    lanes = call.variant.vector_bytes // 4
    if is_half and exact_quotient(swept.length, lanes) is None:
        # Only the 16-bit kernel has a scalar tail.
        tail = InTail(POSITION, x.layout.numel, swept.length, lanes, None, True)
        weights = Choose(weights.dtype, (libm("exp", shifted), weights), tail)
    return weights * swept.spread(1 / _total(swept, weights, scalar_tail=is_half))


@reduction(aten._safe_softmax.default, dtypes=FLOATS, probes=[probe(x, d) for x, d in _ALONG])
def safe_softmax(call: Call, x: Operand, dim: int, dtype: Any = None) -> Expr:
    """Nothing but -inf gives zeros."""
    require(x.dtype == call.dtype, "the operand is cast")
    _, peak = _less_peak(_along(call, x, dim))
    return where(peak.eq(-math.inf), 0, softmax(call, x, dim, False))


@reduction(
    aten._log_softmax.default,
    dtypes=FLOATS,
    probes=[
        *(probe(x, d, False) for x, d in _ALONG),
        # The logarithm hides a last bit of most sums, so this has many tails of few terms.
        probe(ordinary(1003, 2, 23), 1, False, only=FULL_FLOATS),
        *(probe(tied("exponentials", 301, n), 1, False, only=HALF_FLOATS) for n in (13, 63, 199)),
    ],
)
def log_softmax(call: Call, x: Operand, dim: int, half_to_float: bool) -> Expr:
    swept = _along(call, x, dim)
    shifted, _ = _less_peak(swept)
    weights = vector_math(call, "exp", shifted)
    if swept.domain.sweep == LoopKind.COLUMNS:
        require(call.dtype in FULL_FLOATS, "no probe could show the order of a 16-bit column")
        weights = _by_column(swept, body=weights, tail=libm("exp", shifted), in_shares=False)
    if call.dtype in FULL_FLOATS:
        total = _total(swept, weights)
    else:
        order = f"{call.variant.vector_bytes}, {cpp_bool(call.variant.math != 'libm')}"
        total = swept.reduce(f"PairedLaneSum<{order}>", weights)
    # The total and its logarithm are each kept in the tensor's dtype.
    logarithm = vector_math(call, "log", total.to(call.dtype).wide)
    return shifted - swept.spread(logarithm.to(call.dtype).wide)


def _gradient_and_result(
    call: Call, grad: Operand, result: Operand, dim: int
) -> tuple[Swept, Expr, Expr]:
    require(grad.dtype == result.dtype == call.dtype, "an operand is cast")
    require(grad.layout.sizes == result.layout.sizes, "the operands have different shapes")
    swept = _along(call, result, dim)
    return swept, grad.at(swept.index), swept.read()


@reduction(
    aten._softmax_backward_data.default,
    dtypes=FULL_FLOATS,
    probes=[probe(x, x, -1, DTYPE) for x in (hard(301, 16), ordinary(67, 1008))],
)
def softmax_backward(call: Call, grad: Operand, result: Operand, dim: int, dtype: Any) -> Expr:
    swept, g, y = _gradient_and_result(call, grad, result, dim)
    require(swept.domain.sweep == LoopKind.ROWS, "the dimension is not the last")
    # Whether ATen fuses the products of a last, partial vector depends on how it splits the rows.
    lanes = call.variant.vector_bytes // call.dtype.itemsize
    require(exact_quotient(swept.length, lanes), "a row ends inside a vector")
    variant = call.variant
    if variant.fuses_operators and not variant.loose_chains and call.dtype == torch.float32:
        pairs = Apply(torch.int64, (g, y), "side_by_side({}, {})")
        total = swept.reduce(f"FusedLaneDot<{variant.vector_bytes}>", pairs, call.dtype)
    else:
        total = _total(swept, g * y)
    return (g - swept.spread(total)) * y


@reduction(
    aten._log_softmax_backward_data.default,
    dtypes=FULL_FLOATS,
    probes=[probe(x, x, d, DTYPE) for x, d in _ALONG],
)
def log_softmax_backward(call: Call, grad: Operand, result: Operand, dim: int, dtype: Any) -> Expr:
    swept, g, y = _gradient_and_result(call, grad, result, dim)
    chance, total = vector_math(call, "exp", y), swept.spread(_total(swept, g))
    body = call.vector_multiply_add(-chance, total, g)
    if swept.domain.sweep != LoopKind.COLUMNS:
        return body
    tail = call.multiply_add(-libm("exp", y), total, g)
    return _by_column(swept, body=body, tail=tail, in_shares=False)
