"""Normalising layers and vector norms, step for step as ATen's kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, Scalar, require
from inductor_safe.forms.primitives import ieee_sqrt, where
from inductor_safe.forms.probes import ROWS, Probe, Sample, Terms, hard, ordinary, probe, tied
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Dims, Swept, cpp_bool, short_row
from inductor_safe.forms.table import aten, form
from inductor_safe.ir.dtypes import CPP_TYPES, FLOATS, FULL_FLOATS, HALF_FLOATS
from inductor_safe.ir.expr import Expr, Reduce
from inductor_safe.ir.nest import Domain, LoopKind
from inductor_safe.ir.sizes import exact_quotient, hint, product

_TERMS: dict[int, Terms] = {1: "magnitudes", 2: "squares"}
_LONGEST_ABREAST = 2048  # four longer rows would not stay in the first cache


def _as_compiled(call: Call, x: Operand, fused: bool) -> str:
    variant = call.variant
    contraction = f"{cpp_bool(fused)}, {cpp_bool(variant.loose_chains)}"
    return f"{CPP_TYPES[x.dtype]}, {variant.vector_bytes}, {contraction}"


def _moments(call: Call, x: Operand, values: Expr) -> tuple[Expr, Expr]:
    reducer = f"RowMoments<{_as_compiled(call, x, call.variant.fused)}>"
    assert call.domain is not None
    abreast = 4 if hint(call.domain.length, call.hints) <= _LONGEST_ABREAST else 1
    mean = Reduce(values.dtype, (values,), reducer, 0, 2, False, abreast)
    return mean, mean.with_part(1)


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
    # The kernel works on a contiguous copy, so the operand's strides do not matter.
    swept = Swept(call, x, range(-len(shape), 0), in_order=True, whole_results=True)
    values = swept.read().wide
    mean, variance = _moments(call, x, values)
    scale = 1 / ieee_sqrt(variance + call.read(eps, values.dtype))
    gain, shift = (
        call.read(default if given is None else given, values.dtype, swept.index)
        for given, default in ((weight, 1), (bias, 0))
    )
    is_half = call.dtype in HALF_FLOATS
    # With both parameters, and in 16 bits, ATen has a vector loop. Else its loop is scalar.
    multiply_add = call.vector_multiply_add if is_half or (weight and bias) else call.multiply_add
    if is_half:
        normal = multiply_add(values, swept.spread(scale), swept.spread(-scale * mean))
    elif weight is None:  # the product with 1 is gone, so the one before it is fused
        normal, gain = values - swept.spread(mean), swept.spread(scale)
    else:
        normal = (values - swept.spread(mean)) * swept.spread(scale)
    return multiply_add(normal, gain, shift), mean, scale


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
    call.domain = Domain(LoopKind.ROWS, rows, length)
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
        # A matrix goes to the same kernel as channels-last images.
        probe(ordinary(37, 301), *[ordinary(301)] * 4, False, 0.1, 1e-5),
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
    layout, parameters = x.layout, filter(None, (weight, bias, mean, variance))
    last = [d for d in (0, *range(2, layout.rank), 1) if d in layout.order]
    has_channels_last = layout.rank in (2, 4, 5) and layout.is_dense_over(last) and 1 in last
    is_plain = has_channels_last or layout.is_contiguous
    require(is_plain and all(t.layout.is_contiguous for t in parameters), "ATen has another path")
    row = layout.sizes[1] if has_channels_last else layout.strides[1]
    require(hint(row, call.hints) >= 16, "the rows are short")
    spread = ieee_sqrt(_per_channel(call, variance, 0) + call.read(eps))
    gain = 1 / spread * _per_channel(call, weight, 1)
    shift = call.multiply_add(-_per_channel(call, mean, 0), gain, _per_channel(call, bias, 0))
    return call.vector_multiply_add(call.read(x), gain, shift)


def _vector_norm_probes() -> Iterator[Probe]:
    for order, terms in _TERMS.items():
        for x in (*ROWS, ordinary(3, 37, 301)):
            yield probe(x, order, [1], only=FULL_FLOATS)
        for shape in ((301, 63), (67, 1003), (3, 37, 301)):
            yield probe(tied(terms, *shape), order, [1], only=HALF_FLOATS)
    for shape in ((301, 63), (3, 37, 301)):
        yield probe(Sample(shape, values="faint"), 2, [1], only=(torch.bfloat16,))
    yield from (probe(hard(301, 37), order, [1]) for order in (math.inf, -math.inf))


@reduction(
    aten.linalg_vector_norm.default,
    aten.norm.ScalarOpt_dim,
    dtypes=FLOATS,
    probes=list(_vector_norm_probes()),
)
def vector_norm(
    call: Call,
    x: Operand,
    order: Scalar = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Expr:
    """Only the Euclidean norm of a contiguous row is vectorised, and not in float16."""
    require(order in (1, 2, math.inf, -math.inf), "it is another norm")
    require(x.dtype == call.dtype, "the operand is cast")
    if order == 2 and call.dtype in FULL_FLOATS and (terms := short_row(call, x, dims, 4)):
        total = terms[0] * terms[0]
        for term in terms[1:]:
            total = call.vector_multiply_add(term, term, total)
        return ieee_sqrt(total)
    swept = Swept(call, x, dims, whole_results=order in (1, 2))
    values = swept.read().wide
    if order not in (1, 2):
        return swept.extreme(abs(values), largest=order == math.inf, sign_matters=False)
    if order == 2 and swept.domain.sweep == LoopKind.ROWS and call.dtype != torch.float16:
        swept.require_rows()
        reducer = f"SquareSum<{_as_compiled(call, x, call.variant.fuses_operators)}>"
        return ieee_sqrt(swept.reduce(reducer, values))
    require(swept.kept, "ATen may split the one sum between threads")
    require(x.layout.is_dense, "the order of elements is unsure")
    if order == 1:
        return swept.sum_in_order(abs(values))
    require(call.variant.loose_chains, "ATen may fuse each square into the sum")
    return ieee_sqrt(swept.sum_in_order(values * values))
