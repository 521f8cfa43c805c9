"""The functions that ATen computes with formulas of its own, in place of a library's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from inductor_safe.forms.call import Call
from inductor_safe.forms.primitives import ieee_sqrt, libm, vector_math, where, within
from inductor_safe.ir.expr import Expr

# With NEON, one lane beyond 9.34 gives its whole vector another exponential.
ERF_REACH = 9.25

_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# The first guess at erfinv is a ratio of two polynomials.
_NEAR_ZERO = (
    (-0.140543331, 0.914624893, -1.645349621, 0.886226899),
    (0.012229801, -0.329097515, 1.442710462, -2.118377725, 1),
)
_NEAR_ONE = ((1.641345311, 3.429567803, -1.624906493, -1.970840454), (1.6370678, 3.5438892, 1))


def _polynomial(call: Call, x: Expr, highest_first: Sequence[float]) -> Expr:
    total = x.like(highest_first[0])
    for coefficient in highest_first[1:]:
        total = call.multiply_add(total, x, coefficient)
    return total


def _signed_as(size: Expr, x: Expr) -> Expr:
    return size.apply("flip_by_sign({}, {})", x)


def erf_by_series(call: Call, x: Expr, bell: Expr) -> Expr:
    """Abramowitz and Stegun's formula 7.1.26, given `exp(-x * x)`."""
    t = 1 / call.multiply_add(abs(x), 0.3275911, 1)
    return _signed_as(call.multiply_add(-bell * t, _polynomial(call, t, _ERF_SERIES), 1), x)


def vector_erf(call: Call, x: Expr) -> Expr:
    variant = call.variant
    if x.dtype != torch.float32 or variant.math == "libm" or variant.vectors == "sve":
        return vector_math(call, "erf", x)
    if variant.vectors == "neon":
        x = within(ERF_REACH, x)
        return erf_by_series(call, x, (-(x * x)).apply("neon_exp({})"))
    return erf_by_series(call, x, vector_math(call, "exp", -(x * x)))


def scalar_erfinv(call: Call, y: Expr) -> Expr:
    """A guess and two of Newton's steps. ATen's vector loop runs this on each lane."""
    size = abs(y)
    above, below = (_polynomial(call, y * y, terms) for terms in _NEAR_ZERO)
    near_zero = y * above / below
    depth = ieee_sqrt(-libm("log", (1 - size) / 2))
    above, below = (_polynomial(call, depth, terms) for terms in _NEAR_ONE)
    x = where(size <= 0.7, near_zero, _signed_as(abs(above), y) / below)
    for _ in range(2):
        x = x - (libm("erf", x) - y) / (2 / math.sqrt(math.pi) * libm("exp", -x * x))
    return where(size.eq(1), y * math.inf, x)  # beyond 1, the logarithm has made a NaN
