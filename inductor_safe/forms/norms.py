"""Softmax and norms over the last dimensions, step for step as ATen's row kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, Scalar, require
from inductor_safe.forms.primitives import ieee_sqrt, vector_math, where
from inductor_safe.forms.probes import Sample, hard, ordinary, probe
from inductor_safe.forms.reductions import Dims, reduction
from inductor_safe.forms.sweeps import Swept, cpp_bool
from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import CPP_TYPES, FLOATS, FULL_FLOATS, HALF_FLOATS
from inductor_safe.ir.expr import Expr, Reduce

_ROWS = [hard(301, 7), ordinary(301, 3), ordinary(301, 63), ordinary(67, 1003)]


def _last_rows(call: Call, x: Operand, dims: Sequence[int]) -> Swept:
    """These kernels work on a contiguous copy, so the operand's strides do not matter."""
    rank = x.layout.rank
    is_last = rank > 0 and [d % rank for d in dims] == list(range(rank - len(dims), rank))
    require(is_last, "the dimension is not the last")
    return Swept(call, x, dims, in_order=True, whole_rows=True)


def _lane_sum(swept: Swept, values: Expr) -> Expr:
    variant = swept.call.variant
    halves = cpp_bool(values.dtype == torch.float32 and variant.math != "libm")
    return swept.reduce(
        f"LaneSum<{CPP_TYPES[values.dtype]}, {variant.vector_bytes}, {halves}>", values
    )


def _as_compiled(call: Call, x: Operand) -> str:
    variant = call.variant
    contraction = f"{cpp_bool(variant.fused)}, {cpp_bool(variant.loose_chains)}"
    return f"{CPP_TYPES[x.dtype]}, {variant.vector_bytes}, {contraction}"


def _exponentials(call: Call, x: Operand, dim: int) -> tuple[Swept, Expr, Expr, Expr]:
    """The rows, their peaks, each element less its peak, and the exponential of that."""
    swept = _last_rows(call, x, [dim])
    values = swept.read().wide
    peak = swept.extreme(values, largest=True, sign_matters=False)
    shifted = values - swept.spread(peak)
    return swept, peak, shifted, vector_math(call, "exp", shifted)


@reduction(aten._softmax.default, dtypes=FLOATS, probes=[probe(x, -1, False) for x in _ROWS])
def softmax(call: Call, x: Operand, dim: int, half_to_float: bool) -> Expr:
    swept, _, _, weights = _exponentials(call, x, dim)
    return weights * swept.spread(1 / _lane_sum(swept, weights))


@reduction(aten._safe_softmax.default, dtypes=FLOATS, probes=[probe(x, -1) for x in _ROWS])
def safe_softmax(call: Call, x: Operand, dim: int, dtype: Any = None) -> Expr:
    """A row of nothing but -inf gives zeros."""
    require(x.dtype == call.dtype, "the operand is cast")
    swept, peak, _, _ = _exponentials(call, x, dim)
    return where(swept.spread(peak).eq(-math.inf), 0, softmax(call, x, dim, False))


@reduction(
    aten._log_softmax.default, dtypes=FULL_FLOATS, probes=[probe(x, -1, False) for x in _ROWS]
)
def log_softmax(call: Call, x: Operand, dim: int, half_to_float: bool) -> Expr:
    swept, _, shifted, weights = _exponentials(call, x, dim)
    return shifted - swept.spread(vector_math(call, "log", _lane_sum(swept, weights)))


@reduction(
    aten.native_layer_norm.default,
    dtypes=FLOATS,
    probes=[
        probe(hard(301, 7), [7], None, None, 1e-5),
        probe(ordinary(301, 63), [63], ordinary(63), None, 1e-12),
        # With float32 parameters the statistics come out in float32, and show their last bits.
        probe(
            ordinary(301, 319), [319], *[Sample((319,), torch.float32)] * 2, 1e-5, only=HALF_FLOATS
        ),
        probe(ordinary(67, 2597), [2597], ordinary(2597), ordinary(2597), 1e-5),
    ],
)
def layer_norm(
    call: Call,
    x: Operand,
    shape: Sequence[Any],
    weight: Operand | None,
    bias: Operand | None,
    eps: Scalar,
) -> tuple[Expr, Expr, Expr]:
    swept = _last_rows(call, x, range(-len(shape), 0))
    values, moments = swept.read().wide, f"RowMoments<{_as_compiled(call, x)}>"
    mean, variance = (Reduce(values.dtype, (values,), moments, part, 2, False) for part in (0, 1))
    scale = 1 / ieee_sqrt(variance + call.read(eps, values.dtype))
    if call.dtype in FULL_FLOATS:
        normal = (values - swept.spread(mean)) * swept.spread(scale)
    else:
        normal = call.multiply_add(values, swept.spread(scale), swept.spread(-scale * mean))
    gain, shift = (
        call.read(default if given is None else given, values.dtype, swept.index)
        for given, default in ((weight, 1), (bias, 0))
    )
    return call.multiply_add(normal, gain, shift), mean, scale


@reduction(
    aten.linalg_vector_norm.default,
    dtypes=(*FULL_FLOATS, torch.bfloat16),
    probes=[probe(x, 2, [-1]) for x in _ROWS],
)
def euclidean_norm(
    call: Call,
    x: Operand,
    order: Scalar = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Expr:
    require(order == 2 and x.dtype == call.dtype, "it is another norm, or the operand is cast")
    swept = Swept(call, x, dims, whole_rows=True)
    swept.require_rows()
    return ieee_sqrt(swept.reduce(f"SquareSum<{_as_compiled(call, x)}>", swept.read()))
