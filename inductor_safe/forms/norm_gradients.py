"""The backward op of layer norm, and the sums that it shares with that of batch norm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import size_value
from inductor_safe.forms.probes import Probe, hard, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Swept, cpp_bool
from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import CPP_TYPES, FULL_FLOATS
from inductor_safe.ir.expr import ColumnSum, Expr, Reduce
from inductor_safe.ir.index import position_among
from inductor_safe.ir.sizes import hint

# A shorter row does not fill a vector, whose lanes must each add to a column of their own.
_SHORTEST_ROW = 8


def gradient_sums(call: Call, dtype: torch.dtype, *operands: Expr) -> tuple[Expr, Expr]:
    """Along each row, of `g` and of `g * x`. A third operand multiplies the terms of both."""
    variant = call.variant
    halves = call.dtype == torch.float32 and variant.math != "libm"
    order = f"{CPP_TYPES[call.dtype]}, {variant.vector_bytes}, {cpp_bool(halves)}"
    contraction = f"{cpp_bool(variant.fuses_operators)}, {cpp_bool(variant.loose_chains)}"
    total = Reduce(dtype, operands, f"GradientSums<{order}, {contraction}>", 0, 2, False, 2)
    return total, total.with_part(1)


def per_result(call: Call, given: Operand) -> Expr:
    """An operand with one element for each result of the sweep."""
    layout = given.layout
    assert call.domain is not None
    require(layout.is_contiguous and given.dtype == call.dtype, "a parameter is strided or cast")
    require(layout.numel == call.domain.results, "a parameter has another size")
    return given.at(layout.split(position_among(layout.numel), layout.order))


def _layer_norm_probes() -> Iterator[Probe]:
    for x in (hard(301, 11), ordinary(67, 63), ordinary(9, 1003)):
        rows, length = x.shape or ()
        statistic, weight = ordinary(rows, 1), ordinary(length)
        yield probe(x, x, [length], statistic, statistic, weight, weight, [True] * 3)
        if length < 100:
            yield probe(x, x, [length], statistic, statistic, weight, None, [True, False, False])
            yield probe(x, x, [length], statistic, statistic, None, None, [True, False, False])


@reduction(
    aten.native_layer_norm_backward.default, dtypes=FULL_FLOATS, probes=list(_layer_norm_probes())
)
def layer_norm_backward(
    call: Call,
    grad: Operand,
    x: Operand,
    shape: Sequence[Any],
    mean: Operand,
    scale: Operand,
    weight: Operand | None,
    bias: Operand | None,
    wanted: Sequence[bool],
) -> tuple[Expr, ...]:
    require(sum(wanted) == len(call.outputs), "a gradient is left out before one that is wanted")
    require(all(t.dtype == call.dtype for t in (grad, x, weight or x)), "an operand is cast")
    require(grad.layout.sizes == x.layout.sizes, "the operands have different shapes")
    # The kernel works on contiguous copies, so the operands' strides do not matter.
    swept = Swept(call, x, range(-len(shape), 0), in_order=True, whole_results=True)
    require(hint(swept.length, call.hints) >= _SHORTEST_ROW, "the rows are short")
    spread, g, values = swept.spread, grad.at(swept.index), swept.read()
    centre, factor = per_result(call, mean), per_result(call, scale)
    gains = [call.read(weight, index=swept.index)] if weight else []
    total, along = gradient_sums(call, call.dtype, g, values, *gains)
    direct = spread(factor) * g * gains[0] if gains else spread(factor) * g
    share = 1 / size_value(swept.length).to(call.dtype)
    slope = call.multiply_add(total, centre, -along) * factor * factor * factor * share
    offset = call.multiply_add(-slope, centre, -(total * factor * share))
    normal = call.vector_multiply_add(spread(factor), values, spread(-factor * centre))
    return (
        call.vector_multiply_add(spread(slope), values, direct) + spread(offset),
        ColumnSum(call.dtype, (g, normal), call.variant.fuses_operators),
        ColumnSum(call.dtype, (g,), False),
    )[: len(call.outputs)]
