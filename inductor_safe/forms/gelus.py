"""GELU: ATen's own kernels, and oneDNN's, which take the erf form of a contiguous tensor."""

from __future__ import annotations

import math
from typing import Any

import sympy
import torch

from inductor_safe import environment
from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import libm, vector_math
from inductor_safe.forms.probes import BINARY, UNARY, Sample, X, probe
from inductor_safe.forms.table import aten, form
from inductor_safe.forms.tails import Math, by_position, with_either_math
from inductor_safe.ir.dtypes import FLOATS, HALF_FLOATS
from inductor_safe.ir.expr import Expr

_BETA = math.sqrt(2) * (2 / math.sqrt(math.pi)) * 0.5
_KAPPA = 0.044715
# oneDNN's value, one step below the nearest float.
_ONE_OVER_ROOT_PI = float.fromhex("0x1.20dd74p-1")
# With other instructions oneDNN has other approximations.
_ONEDNN_DTYPES = (torch.float32,) if environment.onednn_register_bytes() else ()
# Printed in the wrapper as it is named, and so asked on every call.
_ONEDNN_IS_ON = sympy.Eq(sympy.Symbol("_onednn_is_on()"), 1)


def _tanh_term(call: Call, x: Expr, function: Math) -> Expr:
    return function("tanh", _BETA * call.multiply_add(x * x * x, _KAPPA, x))


def _erf_by_series(call: Call, x: Expr, bell: Expr) -> Expr:
    """Abramowitz and Stegun's formula 7.1.26, given `exp(-x * x)`."""
    t = 1 / call.multiply_add(abs(x), 0.3275911, 1)
    series = x.like(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = call.multiply_add(series, t, coefficient)
    return call.multiply_add(-bell * t, series, 1).apply("flip_by_sign({}, {})", x)


def _vector_erf(call: Call, x: Expr) -> Expr:
    if x.dtype != torch.float32 or call.variant.math == "libm":
        return vector_math(call, "erf", x)
    return _erf_by_series(call, x, vector_math(call, "exp", -(x * x)))


@form(
    aten.gelu.default,
    dtypes=FLOATS,
    probes=[
        probe(X, approximate="tanh"),
        probe(Sample(gapped=True)),
        probe(X, only=(*HALF_FLOATS, torch.float64)),
    ],
    pays_alone=False,
)
def gelu(call: Call, a: Operand, *, approximate: str = "none") -> Expr:
    x = call.wide(a)
    if approximate == "tanh":
        return with_either_math(
            call, (a,), lambda function: 0.5 * x * (1 + _tanh_term(call, x, function)), 16384
        )
    is_permuted = a.layout.is_dense and not a.layout.is_contiguous
    if environment.onednn_takes(call.dtype) and not is_permuted:
        has_gaps = sympy.Gt(a.layout.span - a.layout.numel, 0)
        call.assume(has_gaps, "ATen may hand the tensor to oneDNN")
    scaled = x * math.sqrt(0.5)
    body, tail = (x * 0.5 * (1 + erf) for erf in (_vector_erf(call, scaled), libm("erf", scaled)))
    return by_position(call, (a,), body=body, tail=tail, all_threads_above=16384)


@form(
    aten.gelu_backward.default,
    dtypes=FLOATS,
    probes=[probe(X, X, approximate="tanh")],
    pays_alone=False,
)
def gelu_backward(call: Call, grad: Operand, a: Operand, *, approximate: str = "none") -> Expr:
    require(approximate == "tanh", "ATen may hand the erf form to oneDNN")

    def arithmetic(function: Math) -> Expr:
        x = call.wide(a)
        tanh = _tanh_term(call, x, function)
        inner_slope = _BETA * call.multiply_add(3 * x.like(_KAPPA), x * x, 1)
        outer_slope = 0.5 * x * call.multiply_add(-tanh, tanh, 1)
        return call.wide(grad) * call.multiply_add(1 + tanh, 0.5, outer_slope * inner_slope)

    return with_either_math(call, (grad, a), arithmetic)


def _runs_onednns_vectors(*operands: Operand, approximate: Any = "none") -> bool:
    """A dimension of size one may have a stride of 0, for which oneDNN takes a scalar loop. Its
    cache then gives that loop to every later tensor of the same shape, whatever the strides."""
    layouts = (x.layout for x in operands)
    return (
        approximate == "none"
        and all(x.dtype in _ONEDNN_DTYPES for x in operands)
        and all(x.is_contiguous and 0 < len(x.order) == x.rank <= 6 for x in layouts)
        and len({x.layout.sizes for x in operands}) == 1
        and bool(torch.backends.mkldnn.enabled)
    )


def _onednn_terms(call: Call, a: Operand) -> tuple[Expr, Expr, Expr]:
    """`x / sqrt(2)`, and `exp(-z * z)` and `erf(z)` of that."""
    call.assumptions.append(_ONEDNN_IS_ON)
    scaled = call.read(a) * math.sqrt(0.5)
    bell = (-(scaled * scaled)).apply("onednn_exp({})")
    return scaled, bell, _erf_by_series(call, scaled, bell)


@form(
    aten.gelu.default,
    dtypes=_ONEDNN_DTYPES,
    probes=UNARY,
    pays_alone=False,
    when=_runs_onednns_vectors,
)
def onednn_gelu(call: Call, a: Operand, *, approximate: str = "none") -> Expr:
    if environment.onednn_register_bytes() == 64:
        call.assumptions.append(_ONEDNN_IS_ON)
        x = call.read(a)
        return x * (x.apply("onednn_erf_by_pieces({})") + 1) * 0.5
    half, (_, _, erf) = call.read(a) * 0.5, _onednn_terms(call, a)
    return call.multiply_add(erf, half, half)


@form(
    aten.gelu_backward.default,
    dtypes=_ONEDNN_DTYPES,
    probes=BINARY,
    pays_alone=False,
    when=_runs_onednns_vectors,
)
def onednn_gelu_backward(
    call: Call, grad: Operand, a: Operand, *, approximate: str = "none"
) -> Expr:
    scaled, bell, erf = _onednn_terms(call, a)
    slope = call.multiply_add(erf, 0.5, scaled * _ONE_OVER_ROOT_PI * bell + 0.5)
    return slope * call.read(grad)
