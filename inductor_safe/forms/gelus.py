"""GELU: ATen's own kernels, and oneDNN's, which take the erf form of a contiguous tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from inductor_safe.forms.approximations import ERF_REACH, erf_by_series, vector_erf
from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import libm, where, within
from inductor_safe.forms.probes import BINARY, Probe, Sample, X, probe
from inductor_safe.forms.table import aten, form
from inductor_safe.forms.tails import AtenLoop, by_position, with_either_math
from inductor_safe.host import environment
from inductor_safe.ir.dtypes import FLOATS, HALF_FLOATS
from inductor_safe.ir.expr import Expr

_BETA = math.sqrt(2) * (2 / math.sqrt(math.pi)) * 0.5
_KAPPA = 0.044715
# oneDNN's value, one step below the nearest float.
_ONE_OVER_ROOT_PI = float.fromhex("0x1.20dd74p-1")
_TWO_OVER_ROOT_PI = float.fromhex("0x1.20dd76p0")  # and in its reference loop, the nearest
# With other instructions oneDNN has other approximations.
_HAS_ARMS_ONEDNN = environment.is_arm() and environment.onednn_takes(torch.float32)
_ONEDNN_DTYPES = (torch.float32,) if environment.onednn_register_bytes() or _HAS_ARMS_ONEDNN else ()
# On ARM, oneDNN takes the forward pass of the tanh form too.
_ONEDNN_KINDS = ("none", "tanh") if _HAS_ARMS_ONEDNN else ("none",)
# With NEON, one lane beyond this changes the last bit of oneDNN's exponential in the others.
_ONEDNN_TANH_REACH = 10
# Printed in the wrapper as it is named, and so asked on every call.
_ONEDNN_IS_ON = sympy.Eq(sympy.Symbol("_onednn_is_on()"), 1, evaluate=False)


def _tanh_term(x: Expr, loop: AtenLoop) -> Expr:
    return loop("tanh", _BETA * loop.multiply_add(x * x * x, _KAPPA, x))


def _gelu_probes() -> Iterator[Probe]:
    for kind in ("tanh", "none"):
        if kind in _ONEDNN_KINDS:
            yield probe(Sample(gapped=True), approximate=kind)
            yield probe(X, approximate=kind, only=(*HALF_FLOATS, torch.float64))
        else:
            yield probe(X, approximate=kind)


@form(
    aten.gelu.default,
    dtypes=FLOATS,
    probes=list(_gelu_probes()),
    pays_alone=False,
    reach=lambda _: math.floor(ERF_REACH * math.sqrt(2)),
)
def gelu(call: Call, a: Operand, *, approximate: str = "none") -> Expr:
    x = call.wide(a)
    is_permuted = a.layout.is_dense and not a.layout.is_contiguous
    if approximate in _ONEDNN_KINDS and environment.onednn_takes(call.dtype) and not is_permuted:
        has_gaps = sympy.Gt(a.layout.span - a.layout.numel, 0)
        call.assume(has_gaps, "ATen may hand the tensor to oneDNN")
    if approximate == "tanh":
        return with_either_math(call, (a,), lambda loop: 0.5 * x * (1 + _tanh_term(x, loop)), 16384)
    scaled = x * math.sqrt(0.5)
    body, tail = (x * 0.5 * (1 + erf) for erf in (vector_erf(call, scaled), libm("erf", scaled)))
    return by_position(call, (a,), body=body, tail=tail, all_threads_above=16384)


@form(
    aten.gelu_backward.default,
    dtypes=FLOATS,
    probes=[probe(X, X, approximate="tanh")],
    pays_alone=False,
)
def gelu_backward(call: Call, grad: Operand, a: Operand, *, approximate: str = "none") -> Expr:
    require(approximate == "tanh", "ATen may hand the erf form to oneDNN")

    def arithmetic(loop: AtenLoop) -> Expr:
        x = call.wide(a)
        tanh = _tanh_term(x, loop)
        inner_slope = _BETA * loop.multiply_add(3 * x.like(_KAPPA), x * x, 1)
        outer_slope = 0.5 * x * loop.multiply_add(-tanh, tanh, 1)
        return call.wide(grad) * loop.multiply_add(1 + tanh, 0.5, outer_slope * inner_slope)

    return with_either_math(call, (grad, a), arithmetic)


def _runs_onednns_vectors(*operands: Operand, approximate: Any = "none") -> bool:
    """A dimension of size one may have a stride of 0, for which oneDNN takes a scalar loop. Its
    cache then gives that loop to every later tensor of the same shape, whatever the strides."""
    layouts = (x.layout for x in operands)
    return (
        approximate in (_ONEDNN_KINDS if len(operands) == 1 else ("none",))
        and all(x.dtype in _ONEDNN_DTYPES for x in operands)
        and all(x.is_contiguous and 0 < len(x.order) == x.rank <= 6 for x in layouts)
        and len({x.layout.sizes for x in operands}) == 1
        and bool(torch.backends.mkldnn.enabled)
    )


def _onednn_exp(call: Call, x: Expr) -> Expr:
    names = {"x86": "onednn_exp", "neon": "neon_exp", "sve": "onednn_sve_exp"}
    return x.apply(f"{names[call.variant.vectors]}({{}})")


def _onednn_tanh_gelu(call: Call, x: Expr) -> Expr:
    is_neon = call.variant.vectors == "neon"
    x = within(_ONEDNN_TANH_REACH, x) if is_neon else x
    inner = call.multiply_add(x * x, _KAPPA, 1) * (x * _BETA)
    near_zero = inner * call.multiply_add(inner * inner, -1 / 3, 1)
    elsewhere = 1 - 2 / (_onednn_exp(call, inner + inner) + 1)
    tanh = where(abs(inner) <= 0.05 if is_neon else abs(inner) < 0.05, near_zero, elsewhere)
    return call.multiply_add(tanh, x, x) * 0.5


def _onednn_terms(call: Call, a: Operand) -> tuple[Expr, Expr, Expr]:
    """`x / sqrt(2)`, and `exp(-z * z)` and `erf(z)` of that."""
    scaled = call.read(a) * math.sqrt(0.5)
    bell = _onednn_exp(call, -(scaled * scaled))
    return scaled, bell, erf_by_series(call, scaled, bell)


@form(
    aten.gelu.default,
    dtypes=_ONEDNN_DTYPES,
    probes=[probe(X, approximate=kind) for kind in _ONEDNN_KINDS],
    pays_alone=False,
    when=_runs_onednns_vectors,
    reach=lambda _: _ONEDNN_TANH_REACH,
)
def onednn_gelu(call: Call, a: Operand, *, approximate: str = "none") -> Expr:
    call.assumptions.append(_ONEDNN_IS_ON)
    if approximate == "tanh":
        return _onednn_tanh_gelu(call, call.read(a))
    require(call.variant.vectors != "neon", "oneDNN hands it to Arm's Compute Library")
    if environment.onednn_register_bytes() == 64:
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
    call.assumptions.append(_ONEDNN_IS_ON)
    if call.variant.vectors == "neon":  # oneDNN has only its reference loop
        z = call.read(a) * math.sqrt(0.5)
        rise, bell = z * _TWO_OVER_ROOT_PI, libm("exp", -z * z)
        return call.read(grad) * 0.5 * call.multiply_add(rise, bell, 1 + libm("erf", z))
    scaled, bell, erf = _onednn_terms(call, a)
    slope = call.multiply_add(erf, 0.5, scaled * _ONE_OVER_ROOT_PI * bell + 0.5)
    return slope * call.read(grad)
