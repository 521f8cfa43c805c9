"""Softmax and norms over the last dimensions, step for step as ATen's row kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, Scalar, require
from inductor_safe.forms.primitives import ieee_sqrt, libm, vector_math, where
from inductor_safe.forms.probes import Probe, Sample, hard, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Dims, Swept, cpp_bool, short_row
from inductor_safe.forms.table import aten, form
from inductor_safe.ir.dtypes import CPP_TYPES, FLOATS, FULL_FLOATS, HALF_FLOATS
from inductor_safe.ir.expr import Choose, Expr, Reduce
from inductor_safe.ir.index import POSITION, InTail
from inductor_safe.ir.nest import Domain, Sweep
from inductor_safe.ir.sizes import exact_quotient, hint, product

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
    scalar_tail = cpp_bool(swept.call.dtype in HALF_FLOATS)
    order = f"{variant.vector_bytes}, {halves}, {scalar_tail}"
    return swept.reduce(f"LaneSum<{CPP_TYPES[values.dtype]}, {order}>", values)


def _as_compiled(call: Call, x: Operand) -> str:
    variant = call.variant
    contraction = f"{cpp_bool(variant.fused)}, {cpp_bool(variant.loose_chains)}"
    return f"{CPP_TYPES[x.dtype]}, {variant.vector_bytes}, {contraction}"


def _moments(call: Call, x: Operand, values: Expr) -> tuple[Expr, Expr]:
    reducer = f"RowMoments<{_as_compiled(call, x)}>"
    mean = Reduce(values.dtype, (values,), reducer, 0, 2, False, 1)
    return mean, mean.with_part(1)


def _exponentials(call: Call, x: Operand, dim: int) -> tuple[Swept, Expr, Expr, Expr]:
    """The rows, their peaks, each element less its peak, and the exponential of that."""
    swept = _last_rows(call, x, [dim])
    values = swept.read().wide
    peak = swept.extreme(values, largest=True, sign_matters=False)
    shifted = values - swept.spread(peak)
    weights, lanes = vector_math(call, "exp", shifted), call.variant.vector_bytes // 4
    if call.dtype in HALF_FLOATS and exact_quotient(swept.length, lanes) is None:
        # Only the 16-bit kernel has a scalar tail.
        tail = InTail(POSITION, x.layout.numel, swept.length, lanes, None, True)
        weights = Choose(weights.dtype, (libm("exp", shifted), weights), tail)
    return swept, peak, shifted, weights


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


def _layer_norm_probes() -> Iterator[Probe]:
    """ATen's compiler made its own copy of the loops for each of these cases."""
    yield probe(hard(301, 7), [7], None, None, 1e-5)
    for weight, bias in ((ordinary(63), None), (None, ordinary(63)), (ordinary(63),) * 2):
        yield probe(ordinary(301, 63), [63], weight, bias, 1e-12)
    for rows, length in ((301, 319), (40, 4096 + 31), (16, 65536 + 31)):
        x = Sample((rows, length), values="loud_end")
        yield probe(x, [length], None, None, 1e-5, only=FULL_FLOATS)
        # With float32 parameters the statistics come out in float32, and show their last bits.
        gain = Sample((length,), torch.float32, "ordinary")
        yield probe(x, [length], gain, gain, 1e-5, only=HALF_FLOATS)


@reduction(aten.native_layer_norm.default, dtypes=FLOATS, probes=list(_layer_norm_probes()))
def layer_norm(
    call: Call,
    x: Operand,
    shape: Sequence[Any],
    weight: Operand | None,
    bias: Operand | None,
    eps: Scalar,
) -> tuple[Expr, Expr, Expr]:
    swept = _last_rows(call, x, range(-len(shape), 0))
    values = swept.read().wide
    mean, variance = _moments(call, x, values)
    scale = 1 / ieee_sqrt(variance + call.read(eps, values.dtype))
    gain, shift = (
        call.read(default if given is None else given, values.dtype, swept.index)
        for given, default in ((weight, 1), (bias, 0))
    )
    if call.dtype in HALF_FLOATS:
        normal = call.multiply_add(values, swept.spread(scale), swept.spread(-scale * mean))
    elif weight is None:  # the product with 1 is gone, so the one before it is fused
        normal, gain = values - swept.spread(mean), swept.spread(scale)
    else:
        normal = (values - swept.spread(mean)) * swept.spread(scale)
    return call.multiply_add(normal, gain, shift), mean, scale


_IMAGES = ordinary(3, 10, 7, 9)


@reduction(
    aten.native_group_norm.default,
    dtypes=FULL_FLOATS,
    probes=[
        probe(_IMAGES, None, None, 3, 10, 63, 5, 1e-5),
        probe(_IMAGES, ordinary(10), None, 3, 10, 63, 5, 1e-5),
        probe(_IMAGES, None, ordinary(10), 3, 10, 63, 5, 1e-5),
        probe(Sample((9, 5, 4103), values="loud_end"), *[ordinary(5)] * 2, 9, 5, 4103, 5, 1e-5),
    ],
)
def group_norm(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    batch: Any,
    channels: Any,
    pixels: Any,
    groups: Any,
    eps: Scalar,
) -> tuple[Expr, Expr, Expr]:
    layout, rows = x.layout, call.outputs[1].numel
    length = exact_quotient(layout.numel, rows)
    require(layout.is_contiguous and length not in (None, 1), "the groups are not rows")
    # ATen has another algorithm for channels-last, and tells it by strides that move no element.
    is_either = layout.rank in (4, 5) and 1 in (layout.sizes[1], product(layout.sizes[2:]))
    require(not is_either, "the operand may count as channels-last")
    call.domain = Domain(Sweep.ROWS, rows, length)
    values = call.read(x)
    mean, variance = _moments(call, x, values)
    # Only here does eps stay a double.
    floor = where(variance < 0, 0, variance).to(torch.float64) + call.read(eps, torch.float64)
    scale = (1 / ieee_sqrt(floor)).to(call.dtype)
    if weight is None and bias is None:
        return (values - Swept.spread(mean)) * Swept.spread(scale), mean, scale
    gain = Swept.spread(scale) * _per_channel(call, weight, 1)
    shift = call.multiply_add(-gain, Swept.spread(mean), _per_channel(call, bias, 0))
    return call.multiply_add(gain, values, shift), mean, scale


def _per_channel(call: Call, given: Operand | None, default: int) -> Expr:
    require(given is None or given.layout.rank == 1, "a parameter is not a vector")
    return call.read(default if given is None else given, index=call.index[1:2])


@form(
    aten.native_batch_norm.default,
    dtypes=FULL_FLOATS,
    probes=[
        probe(_IMAGES, None, None, ordinary(10), Sample((10,), values="small"), False, 0.1, 1e-5),
        probe(ordinary(2, 301, 37), *[ordinary(301)] * 4, False, 0.1, 1e-5),
    ],
    pays_alone=False,
)
def batch_norm(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Expr:
    """With running statistics, each channel is one multiply-add."""
    require(not training and mean and variance, "it computes the batch's statistics")
    tensors = filter(None, (x, weight, bias, mean, variance))
    require(all(t.layout.is_contiguous for t in tensors), "ATen takes another path for strides")
    require(hint(x.layout.strides[1], call.hints) >= 32, "a channel has few pixels")
    spread = ieee_sqrt(_per_channel(call, variance, 0) + call.read(eps))
    gain = 1 / spread * _per_channel(call, weight, 1)
    shift = call.multiply_add(-_per_channel(call, mean, 0), gain, _per_channel(call, bias, 0))
    return call.multiply_add(call.read(x), gain, shift)


@reduction(
    aten.linalg_vector_norm.default,
    aten.norm.ScalarOpt_dim,
    dtypes=FULL_FLOATS,  # no probe could show the order of a 16-bit norm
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
    if terms := short_row(call, x, dims, 4):
        total = terms[0] * terms[0]
        for term in terms[1:]:
            total = call.multiply_add(term, term, total)
        return ieee_sqrt(total)
    swept = Swept(call, x, dims, whole_rows=True)
    swept.require_rows()
    return ieee_sqrt(swept.reduce(f"SquareSum<{_as_compiled(call, x)}>", swept.read()))
