"""exp, log, sqrt and their kin, and powers. Each calls the very routine that eager calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from inductor_safe.forms.approximations import ERF_REACH, scalar_erfinv, vector_erf
from inductor_safe.forms.arithmetic import rsqrt
from inductor_safe.forms.call import Call, Operand, Scalar, Symbolic, require
from inductor_safe.forms.primitives import (
    ieee_sqrt,
    is_nan,
    libm,
    mkl_math,
    trigonometric_reach,
    vector_math,
    where,
)
from inductor_safe.forms.probes import BINARY, UNARY, Probe, X, probe
from inductor_safe.forms.table import aten, form
from inductor_safe.forms.tails import by_position
from inductor_safe.ir.dtypes import FLOATS, FULL_FLOATS, NUMBERS
from inductor_safe.ir.expr import Expr, constant

_MKL_NAMES = {"log": "Ln", "erfinv": "ErfInv"}
_REACHES = {"erf": lambda _: ERF_REACH, **dict.fromkeys(("sin", "cos", "tan"), trigonometric_reach)}


def elementary(call: Call, name: str, x: Expr) -> Expr:
    """MKL's function for float32 and float64, else ATen's vector function, for every element."""
    if x.dtype in FULL_FLOATS and name not in ("expm1", "log1p"):
        from_mkl = mkl_math(_MKL_NAMES.get(name, name.capitalize()), x)
        if from_mkl is not None:
            return from_mkl
    if name == "sqrt":
        return ieee_sqrt(x)
    if name in ("erf", "erfinv"):
        return vector_erf(call, x) if name == "erf" else scalar_erfinv(call, x)
    return vector_math(call, name, x.wide).to(x.dtype)


def _elementary(op: Any) -> None:
    dtypes = FULL_FLOATS if op in (aten.erf, aten.erfinv) else FLOATS
    name, reach = op.__name__, _REACHES.get(op.__name__)
    enter = form(op.default, dtypes=dtypes, probes=UNARY, pays_alone=False, name=name, reach=reach)
    enter(lambda call, x: elementary(call, name, call.read(x)))


for _op in (
    *(aten.sqrt, aten.exp, aten.expm1, aten.log, aten.log2, aten.log10, aten.log1p),
    *(aten.sin, aten.cos, aten.tan, aten.asin, aten.acos, aten.atan, aten.tanh),
    *(aten.erf, aten.erfc, aten.erfinv),
):
    _elementary(_op)


def _vector_or_libm(op: Any, probes: Sequence[Probe]) -> None:
    @form(op.default, dtypes=FULL_FLOATS, probes=probes, pays_alone=False, name=op.__name__)
    def function(call: Call, *operands: Operand) -> Expr:
        values = [call.read(x) for x in operands]
        body, tail = vector_math(call, op.__name__, *values), libm(op.__name__, *values)
        return by_position(call, operands, body=body, tail=tail)


for _op in (aten.exp2, aten.sinh, aten.cosh, aten.atanh):
    _vector_or_libm(_op, UNARY)
for _op in (aten.atan2, aten.hypot):
    _vector_or_libm(_op, BINARY)


@form(aten.xlogy.Tensor, dtypes=FULL_FLOATS, probes=BINARY, pays_alone=False)
def xlogy(call: Call, a: Operand, b: Operand) -> Expr:
    x, y = call.read(a), call.read(b)
    return where(x.eq(0) & ~is_nan(y), 0, x * libm("log", y))


@form(
    aten.pow.Tensor_Scalar,
    dtypes=NUMBERS,
    probes=[probe(X, exponent) for exponent in (0, 1, 2, 3, 5)]
    + [probe(X, exponent, only=FLOATS) for exponent in (-1, -2, 0.5, -0.5, 1.7)],
)
def pow_(call: Call, a: Operand, exponent: Scalar) -> Expr:
    """ATen has a shortcut for each of a few exponents; float16 takes none but the first two."""
    require(not isinstance(exponent, Symbolic), "the exponent changes between calls")
    assert not isinstance(exponent, Symbolic)
    x = call.read(a)
    if exponent in (0, 1):
        return x if exponent else constant(1)
    if not call.dtype.is_floating_point:
        require(0 < exponent <= 16, "the exponent is large or negative")
        result = x
        for _ in range(int(exponent) - 1):
            result = result * x
        return result
    if call.dtype == torch.float16:
        require(exponent == 2, "ATen has no shortcut in float16")
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if exponent == 0.5:
        return elementary(call, "sqrt", x)
    if exponent == -0.5:
        return rsqrt(call, a)
    if exponent == -1:
        return 1 / x
    require(call.dtype in FULL_FLOATS, "the exponent has no shortcut")
    if exponent == -2:
        return 1 / (x * x)
    body = vector_math(call, "pow", x, call.scalar(exponent))
    tail = libm("pow", x.to(torch.float64), constant(float(exponent))).to(call.dtype)
    return by_position(call, (a,), body=body, tail=tail)


@form(aten.pow.Tensor_Tensor, dtypes=FULL_FLOATS, probes=BINARY, pays_alone=False)
def pow_of_tensors(call: Call, a: Operand, b: Operand) -> Expr:
    require(b.layout.numel != 1, "ATen may treat a single exponent as a number")
    x, y = call.read(a), call.read(b)
    return by_position(call, (a, b), body=vector_math(call, "pow", x, y), tail=libm("pow", x, y))


@form(aten.pow.Scalar, dtypes=FULL_FLOATS, probes=[probe(0.9, X), probe(1, X)], pays_alone=False)
def pow_of_number(call: Call, base: Scalar, b: Operand) -> Expr:
    require(not isinstance(base, Symbolic), "the base changes between calls")
    if base == 1:
        return constant(1)
    x, y = call.read(base), call.read(b)
    body, tail = vector_math(call, "pow", x, y), libm("pow", x, y)
    return by_position(call, (base, b), body=body, tail=tail)
