"""Batch norm with the batch's own statistics, and its backward op, on contiguous images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sympy
import torch

from inductor_safe.forms.call import Call, Operand, Scalar, Symbolic, require
from inductor_safe.forms.norm_gradients import gradient_sums, per_result
from inductor_safe.forms.primitives import ieee_sqrt, size_value
from inductor_safe.forms.probes import Probe, Sample, hard, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.scans import ROWS_ABREAST, running
from inductor_safe.forms.sweeps import Swept
from inductor_safe.forms.table import aten
from inductor_safe.ir.dtypes import FULL_FLOATS
from inductor_safe.ir.expr import Expr, Reduce
from inductor_safe.ir.nest import Domain, LoopKind
from inductor_safe.ir.sizes import Size, hint, product

_FEWEST_PIXELS = 16
# Scratch holds a few whole images, which past this size leave the cache.
_MOST_PIXELS = 128 * 128

_spread = Swept.spread


def _by_channel(call: Call, training: bool, *images: Operand) -> Size:
    """Sets the sweep, and returns how many elements a channel has."""
    require(training, "it uses the running statistics")
    sizes = call.output.sizes
    for image in images:
        is_plain = image.layout.is_contiguous and image.layout.sizes == sizes
        require(is_plain and image.dtype == call.dtype, "ATen has another path")
    pixels = product(sizes[2:])
    require(sizes[1] != 1, "the operand may count as channels-last")
    require(hint(pixels, call.hints) >= _FEWEST_PIXELS, "the images are small")
    require(hint(pixels, call.hints) <= _MOST_PIXELS, "the images are large")
    call.domain = Domain(LoopKind.LAYERS, sizes[1], pixels, layers=sizes[0])
    return product((sizes[0], pixels))


def _parameter(call: Call, given: Operand | None, default: int) -> Expr:
    return per_result(call, given) if given else call.read(default)


def _sum_in_order(values: Expr) -> Expr:
    return Reduce(torch.float64, (values,), running(values.dtype), 0, 1, False, ROWS_ABREAST)


def _normalised(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
    eps: Scalar,
) -> tuple[Expr, Expr, Expr, Expr]:
    """The op's three results, and the unbiased variance."""
    count = _by_channel(call, training, x)
    is_positive = sympy.Gt(eps.value, 0) if isinstance(eps, Symbolic) else eps > 0
    call.assume(is_positive, "eps is not positive")
    values = call.read(x)
    mean = (_sum_in_order(values) / size_value(count).to(torch.float64)).to(call.dtype)
    deviation = values - _spread(mean)
    squares = _sum_in_order(deviation * deviation).to(call.dtype)
    variance, unbiased = (squares / size_value(n).to(call.dtype) for n in (count, count - 1))
    floor = variance.to(torch.float64) + call.read(eps, torch.float64)
    scale = (1 / ieee_sqrt(floor)).to(call.dtype)
    gain = scale * _parameter(call, weight, 1)
    shift = call.multiply_add(-mean, gain, _parameter(call, bias, 0))
    result = call.vector_multiply_add(values, _spread(gain), _spread(shift))
    return result, mean, scale, unbiased


# A sum in float64 shows its order in float32 only if the values cancel.
_CANCELLING = Sample((3, 67, 301), cancels_along=2)
# In float64, ATen's compiler fuses the squares of whichever elements its vector loop leaves over.
_TRAINED_IN = (torch.float32,)


@reduction(
    aten._native_batch_norm_legit.no_stats,
    dtypes=_TRAINED_IN,
    probes=[
        probe(_CANCELLING, None, None, True, 0.1, 1e-5),
        probe(ordinary(2, 301, 19), ordinary(301), ordinary(301), True, 0.1, 0.3),
    ],
)
def batch_norm_untracked(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Expr, ...]:
    return _normalised(call, x, weight, bias, training, eps)[:3]


@reduction(
    aten._native_batch_norm_legit_functional.default,
    dtypes=_TRAINED_IN,
    probes=[
        probe(_CANCELLING, None, None, ordinary(67), ordinary(67), True, 0.3, 1e-5),
        probe(ordinary(2, 301, 19), *[ordinary(301)] * 4, True, 0.1, 0.3),
    ],
)
def batch_norm_tracked(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_variance: Operand,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Expr, ...]:
    """Also gives the next running statistics. Only the variance's is summed in float64."""
    result, mean, scale, unbiased = _normalised(call, x, weight, bias, training, eps)
    rate, wide = call.read(momentum), torch.float64
    old_mean, old = ((1 - rate) * per_result(call, t) for t in (running_mean, running_variance))
    next_variance = rate.to(wide) * unbiased.to(wide) + old.to(wide)
    return result, mean, scale, rate * mean + old_mean, next_variance


def _backward_probes() -> Iterator[Probe]:
    for x, has_weight in ((ordinary(5, 67, 63), True), (hard(1, 301, 19), False)):
        vector = ordinary((x.shape or ())[1])
        weight, wanted = vector if has_weight else None, [True, has_weight, has_weight]
        yield probe(x, x, weight, None, None, vector, vector, True, 1e-5, wanted)


@reduction(
    aten.native_batch_norm_backward.default, dtypes=FULL_FLOATS, probes=list(_backward_probes())
)
def batch_norm_backward(
    call: Call,
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    running_mean: Operand | None,
    running_variance: Operand | None,
    mean: Operand | None,
    scale: Operand | None,
    training: bool,
    eps: Scalar,
    wanted: Sequence[bool],
) -> tuple[Expr, ...]:
    """Each image is summed in the tensor's dtype, and the images in float64."""
    require(all(wanted[: len(call.outputs)]), "a gradient is left out before one that is wanted")
    require(mean and scale, "it uses the running statistics")
    count, wide = size_value(_by_channel(call, training, grad, x)), torch.float64
    g, factor = call.read(grad), _parameter(call, scale, 1)
    deviation = call.read(x) - _spread(_parameter(call, mean, 0))
    total, along = gradient_sums(call, wide, g, deviation)
    slope = along.to(call.dtype) * factor * factor / count.to(call.dtype)
    centred = g - _spread((total / count.to(wide)).to(call.dtype))
    projected = call.vector_multiply_add(-deviation, _spread(slope), centred)
    result = projected * _spread(factor) * _spread(_parameter(call, weight, 1))
    return (result, along * factor.to(wide), total)[: len(call.outputs)]
