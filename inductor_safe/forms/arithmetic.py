"""Arithmetic, rounding, small powers and bit operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from inductor_safe.forms.call import Argument, Call, Operand, Scalar
from inductor_safe.forms.primitives import checked, ieee_sqrt, rounded, where
from inductor_safe.forms.probes import BINARY, NONZERO, SMALL, UNARY, ZEROS, X, probe
from inductor_safe.forms.table import aten, form
from inductor_safe.forms.tails import by_position, multiply_add_by_position
from inductor_safe.ir.dtypes import ALL, BOOL, FLOATS, FULL_FLOATS, HALF_FLOATS, INTEGERS, NUMBERS
from inductor_safe.ir.expr import Constant, Expr

_SCALED_SUMS = [
    probe(X, X),
    probe(X, 0.1, only=FLOATS),
    probe(X, X, alpha=0.3, only=FLOATS),
    probe(X, 0.7, alpha=0.3, only=HALF_FLOATS),
    probe(X, X, alpha=3, only=INTEGERS),
]


def _scaled_sum(call: Call, a: Argument, b: Argument, alpha: Scalar, negate: bool) -> Expr:
    """`a + alpha * b`. A number is rounded to the tensor's dtype first, and so is alpha."""
    x, y = call.read(a), call.read(b)
    if call.dtype == torch.bool:
        return x | (y & call.scalar(alpha))
    if alpha == 1:
        return x - y if negate else x + y
    scale = call.scalar(alpha)
    if negate:  # ATen negates alpha as it was given, and a whole zero has no sign
        scale = -scale if call.is_float(alpha) else 0 - scale
    body = call.multiply_add(y.wide, scale.wide, x.wide).to(call.dtype)
    if call.dtype in HALF_FLOATS:  # the scalar loop rounds the product too
        tail = x + scale * y
        return by_position(call, (a, b), body=body if call.variant.fused else tail, tail=tail)
    if call.dtype.is_floating_point:
        call.require_moving(b)
    return body


@form(aten.add.Tensor, aten.add.Scalar, dtypes=ALL, probes=_SCALED_SUMS)
def add(call: Call, a: Argument, b: Argument, alpha: Scalar = 1) -> Expr:
    return _scaled_sum(call, a, b, alpha, negate=False)


@form(aten.sub.Tensor, aten.sub.Scalar, dtypes=NUMBERS, probes=_SCALED_SUMS)
def sub(call: Call, a: Argument, b: Argument, alpha: Scalar = 1) -> Expr:
    return _scaled_sum(call, a, b, alpha, negate=True)


@form(
    aten.rsub.Scalar,
    aten.rsub.Tensor,
    dtypes=NUMBERS,
    probes=[probe(X, 3), probe(X, 0.1, only=FLOATS), probe(X, 0.1, 0.3, only=FLOATS)],
)
def rsub(call: Call, a: Argument, b: Argument, alpha: Scalar = 1) -> Expr:
    return _scaled_sum(call, b, a, alpha, negate=True)


def _factor(call: Call, b: Argument) -> Expr:
    """A second operand of one element is not rounded to a 16-bit dtype."""
    is_single = not isinstance(b, Operand) or b.layout.numel == 1
    return call.read(b, torch.float32) if is_single and call.dtype in HALF_FLOATS else call.wide(b)


_PRODUCTS = [probe(X, X), probe(X, 0.3, only=FLOATS)]


@form(aten.mul.Tensor, aten.mul.Scalar, dtypes=ALL, probes=_PRODUCTS)
def mul(call: Call, a: Argument, b: Argument) -> Expr:
    if call.dtype == torch.bool:
        return call.read(a) & call.read(b)
    return call.wide(a) * _factor(call, b)


@form(aten.div.Tensor, aten.div.Scalar, dtypes=FLOATS, probes=_PRODUCTS)
def div(call: Call, a: Argument, b: Argument) -> Expr:
    return call.wide(a) / _factor(call, b)


def _divided(call: Call, a: Argument, b: Argument) -> tuple[Expr, Expr, Expr]:
    """C's quotient and remainder of integers, and the divisor."""
    x, y = call.read(a), call.read(b)
    if not (isinstance(y, Constant) and y.value not in (0, -1)):
        # ATen raises on zero, and the hardware traps on the lowest value over -1.
        overflows = x.eq(torch.iinfo(call.dtype).min) & y.eq(-1)
        y = checked(y.ne(0) & ~overflows, y, 1)
    return x / y, x.apply("{} % {}", y), y


def _floor_quotient(call: Call, a: Argument, b: Argument) -> Expr:
    quotient, rest, divisor = _divided(call, a, b)
    return where(rest.ne(0) & ((rest < 0) ^ (divisor < 0)), quotient - 1, quotient)


_QUOTIENTS = [probe(X, NONZERO), probe(X, 7)]


@form(
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    dtypes=INTEGERS,
    probes=[probe(X, NONZERO, rounding_mode=mode) for mode in ("floor", "trunc")],
)
def div_rounding(call: Call, a: Argument, b: Argument, *, rounding_mode: str) -> Expr:
    return _floor_quotient(call, a, b) if rounding_mode == "floor" else _divided(call, a, b)[0]


@form(aten.floor_divide.default, aten.floor_divide.Scalar, dtypes=INTEGERS, probes=_QUOTIENTS)
def floor_divide(call: Call, a: Argument, b: Argument) -> Expr:
    return _floor_quotient(call, a, b)


@form(aten.remainder.Tensor, aten.remainder.Scalar, dtypes=INTEGERS, probes=_QUOTIENTS[:1])
def remainder(call: Call, a: Argument, b: Argument) -> Expr:
    _, rest, divisor = _divided(call, a, b)
    return where(rest.ne(0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)


@form(aten.fmod.Tensor, aten.fmod.Scalar, dtypes=INTEGERS, probes=_QUOTIENTS[:1])
def fmod(call: Call, a: Argument, b: Argument) -> Expr:
    return _divided(call, a, b)[1]


def _unary(op: Any, dtypes: tuple[torch.dtype, ...], arithmetic: Callable[[Expr], Expr]) -> None:
    enter = form(op.default, dtypes=dtypes, probes=UNARY, name=op.__name__)
    enter(lambda call, x: arithmetic(call.read(x)))


def _rounding(direction: str) -> Callable[[Expr], Expr]:
    return lambda x: rounded(x, direction) if x.dtype.is_floating_point else x


def _sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)  # so NaN and -0 give 0


_unary(aten.neg, NUMBERS, lambda x: -x)
_unary(aten.abs, NUMBERS, abs)
_unary(aten.sign, NUMBERS, _sign)
_unary(aten.sgn, NUMBERS, _sign)
_unary(aten.reciprocal, FLOATS, lambda x: 1 / x)
_unary(aten.floor, NUMBERS, _rounding("down"))
_unary(aten.ceil, NUMBERS, _rounding("up"))
_unary(aten.trunc, NUMBERS, _rounding("toward_zero"))
_unary(aten.round, NUMBERS, _rounding("to_even"))
_unary(aten.frac, FLOATS, lambda x: x - rounded(x, "toward_zero"))
_unary(aten.bitwise_not, INTEGERS + BOOL, lambda x: ~x)


@form(aten.rsqrt.default, dtypes=FLOATS, probes=UNARY)
def rsqrt(call: Call, a: Operand) -> Expr:
    x = call.read(a)
    body = 1 / ieee_sqrt(x.wide)
    if call.dtype in FULL_FLOATS:
        return body
    tail = 1 / ieee_sqrt(x)  # the scalar loop rounds the root
    return by_position(call, (a,), body=body.to(call.dtype), tail=tail)


_TRIPLES = [probe(X, X, X), probe(X, X, X, value=3), probe(X, X, X, value=0.3, only=FLOATS)]


@form(aten.addcmul.default, dtypes=NUMBERS, probes=_TRIPLES)
def addcmul(call: Call, a: Operand, b: Operand, c: Operand, *, value: Scalar = 1) -> Expr:
    scaled = call.wide(b) if value == 1 else call.wide_scalar(value) * call.wide(b)
    return multiply_add_by_position(call, (a, b, c), scaled, call.wide(c), call.wide(a))


@form(aten.addcdiv.default, dtypes=FLOATS, probes=_TRIPLES)
def addcdiv(call: Call, a: Operand, b: Operand, c: Operand, *, value: Scalar = 1) -> Expr:
    return call.wide(a) + call.wide_scalar(value) * call.wide(b) / call.wide(c)


@form(
    aten.lerp.Scalar,
    aten.lerp.Tensor,
    dtypes=FLOATS,
    probes=[
        probe(X, X, 0.1),
        probe(X, X, 0.7),
        probe(ZEROS, ZEROS, 1),
        probe(X, X, X, op=aten.lerp.Tensor),
    ],
)
def lerp(call: Call, a: Operand, b: Operand, weight: Argument) -> Expr:
    """Goes from the nearer end. At a weight of 1 the two loops multiply by opposite zeros."""
    start, end = call.wide(a), call.wide(b)
    w = call.wide(weight) if isinstance(weight, Operand) else call.wide_scalar(weight)
    if isinstance(w, Constant) and w.value != 1:
        factor, base = (w, start) if abs(w.value) < 0.5 else (w - 1, end)
    else:
        operands = (a, b, weight) if isinstance(weight, Operand) else (a, b)
        beyond = by_position(call, operands, body=w - 1, tail=-(1 - w))
        factor, base = where(abs(w) < 0.5, w, beyond), where(abs(w) < 0.5, start, end)
    return call.multiply_add(factor, end - start, base)


def _bitwise(op: Any, arithmetic: Callable[[Expr, Expr], Expr]) -> None:
    enter = form(op.Tensor, op.Scalar, dtypes=INTEGERS + BOOL, probes=BINARY, name=op.__name__)
    enter(lambda call, a, b: arithmetic(call.read(a), call.read(b)))


_bitwise(aten.bitwise_and, lambda a, b: a & b)
_bitwise(aten.bitwise_or, lambda a, b: a | b)
_bitwise(aten.bitwise_xor, lambda a, b: a ^ b)

_SHIFTS = [probe(X, X), probe(X, SMALL)]


@form(
    aten.bitwise_left_shift.Tensor,
    aten.bitwise_left_shift.Tensor_Scalar,
    aten.__lshift__.Tensor,
    aten.__lshift__.Scalar,
    dtypes=INTEGERS,
    probes=_SHIFTS,
)
def left_shift(call: Call, a: Operand, b: Argument) -> Expr:
    """A count that is negative or too large gives 0."""
    count = call.read(b)
    fits = (count >= 0) & (count < 8 * call.dtype.itemsize)
    return where(fits, call.read(a).apply("{} << {}", where(fits, count, 0)), 0)


@form(
    aten.bitwise_right_shift.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar,
    aten.__rshift__.Tensor,
    aten.__rshift__.Scalar,
    dtypes=INTEGERS,
    probes=_SHIFTS,
)
def right_shift(call: Call, a: Operand, b: Argument) -> Expr:
    """A count that is negative or too large shifts out all but the sign."""
    count, most = call.read(b), 8 * call.dtype.itemsize - call.dtype.is_signed
    return call.read(a).apply("{} >> {}", where((count >= 0) & (count < most), count, most))
