"""Comparisons, logic on masks, and ops that pick one of their operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from inductor_safe.forms.call import Argument, Call, Operand, Scalar, require
from inductor_safe.forms.primitives import is_nan, larger_or_second, smaller_or_second, where
from inductor_safe.forms.probes import BINARY, MASK, UNARY, ZEROS, X, probe
from inductor_safe.forms.table import aten, form
from inductor_safe.forms.tails import by_position, signs_from_zeros
from inductor_safe.host import environment
from inductor_safe.ir.dtypes import ALL, FLOATS, NUMBERS
from inductor_safe.ir.expr import Constant, Expr, constant

Binary = Callable[[Expr, Expr], Expr]


def _comparison(op: Any, compare: Binary) -> None:
    """Both sides are cast to the promoted dtype first, a number too."""
    probes = [probe(X, X), probe(X, 0.1, op=op.Scalar, only=FLOATS), probe(X, 1, op=op.Scalar)]
    enter = form(
        op.Tensor, op.Scalar, dtypes=ALL, probes=probes, works_in="promoted", name=op.__name__
    )
    enter(lambda call, a, b: compare(call.read(a), call.read(b)))


_comparison(aten.eq, Expr.eq)
_comparison(aten.ne, Expr.ne)
_comparison(aten.lt, lambda a, b: a < b)
_comparison(aten.le, lambda a, b: a <= b)
_comparison(aten.gt, lambda a, b: a > b)
_comparison(aten.ge, lambda a, b: a >= b)


def _logical(op: Any, combine: Binary) -> None:
    enter = form(op.default, dtypes=ALL, probes=BINARY, works_in="promoted", name=op.__name__)
    enter(lambda call, a, b: combine(call.read(a).to(torch.bool), call.read(b).to(torch.bool)))


_logical(aten.logical_and, lambda a, b: a & b)
_logical(aten.logical_or, lambda a, b: a | b)
_logical(aten.logical_xor, lambda a, b: a ^ b)


def _predicate(op: Any, dtypes: tuple[torch.dtype, ...], test: Callable[[Expr], Expr]) -> None:
    enter = form(op.default, dtypes=dtypes, probes=UNARY, works_in="first", name=op.__name__)
    enter(lambda call, x: test(call.read(x)))


_predicate(aten.logical_not, ALL, lambda x: ~x.to(torch.bool))
_predicate(aten.isnan, ALL, is_nan)
_predicate(aten.isinf, FLOATS, lambda x: abs(x.wide).eq(math.inf))
_predicate(aten.isposinf, FLOATS, lambda x: x.eq(math.inf))
_predicate(aten.isneginf, FLOATS, lambda x: x.eq(-math.inf))


@form(aten.where.self, dtypes=ALL, probes=[probe(MASK, X, X)], name="where")
def where_(call: Call, mask: Operand, a: Operand, b: Operand) -> Expr:
    require(mask.dtype == torch.bool, "the condition is not bool")
    return where(call.read(mask, torch.bool), call.read(a), call.read(b))


@form(
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    dtypes=ALL,
    probes=[probe(X, MASK, 1), probe(X, MASK, 0.1, only=FLOATS)],
)
def masked_fill(call: Call, x: Operand, mask: Operand, value: Argument) -> Expr:
    # ATen raises if a value of another dtype does not fit, which only the value itself can tell.
    require(not isinstance(value, Operand) or value.dtype == call.dtype, "the value is cast")
    return where(call.read(mask, torch.bool), call.scalar(value), call.read(x))


@form(aten.nan_to_num.default, dtypes=FLOATS, probes=[probe(X), probe(X, 0.1, 3.3, -1e30)])
def nan_to_num(
    call: Call,
    a: Operand,
    nan: Scalar | None = None,
    posinf: Scalar | None = None,
    neginf: Scalar | None = None,
) -> Expr:
    x, limits = call.read(a), torch.finfo(call.dtype)
    finite = where(is_nan(x), call.read(0.0 if nan is None else nan), x)
    finite = where(x.eq(math.inf), call.read(limits.max if posinf is None else posinf), finite)
    return where(x.eq(-math.inf), call.read(limits.min if neginf is None else neginf), finite)


def _in_vectors(pick: Binary, a: Expr, b: Expr) -> Expr:
    """On x86 the vector instruction gives `b` for two zeros. On ARM it takes -0 to be below +0."""
    if not (environment.is_arm() and a.dtype.is_floating_point):
        return pick(a, b)
    of_zeros = a + b if pick is larger_or_second else -(-a - b)
    return where(a.eq(0) & b.eq(0), of_zeros, pick(a, b))


def _always_takes_the_first_zero(op: Any) -> bool:
    """In torch 2.16 the vector loop settles a tie as the scalar loop does."""
    return signs_from_zeros(op) == ([False, False], [True, True])


def _extreme(call: Call, a: Operand, b: Operand, pick: Binary) -> Expr:
    """Between zeros of opposite sign the scalar loop takes `a`, unlike the vector loop."""
    x, y = call.read(a), call.read(b)
    if not call.dtype.is_floating_point:
        return pick(x, y)
    body, tail = where(is_nan(x), x, _in_vectors(pick, x, y)), where(is_nan(y), y, pick(y, x))
    if _always_takes_the_first_zero(aten.maximum if pick is larger_or_second else aten.minimum):
        return tail
    return by_position(call, (a, b), body=body, tail=tail)


_TIES = [probe(X, X), probe(ZEROS, ZEROS, only=FLOATS)]


@form(aten.maximum.default, aten.clamp_min.Tensor, dtypes=ALL, probes=_TIES)
def maximum(call: Call, a: Operand, b: Operand) -> Expr:
    return _extreme(call, a, b, larger_or_second)


@form(aten.minimum.default, aten.clamp_max.Tensor, dtypes=ALL, probes=_TIES)
def minimum(call: Call, a: Operand, b: Operand) -> Expr:
    return _extreme(call, a, b, smaller_or_second)


@form(
    aten.clamp.Tensor,
    dtypes=NUMBERS,
    probes=[probe(X, X, X), probe(ZEROS, ZEROS, ZEROS), probe(ZEROS, ZEROS), probe(X, None, X)],
)
def clamp_between_tensors(
    call: Call, a: Operand, low: Operand | None = None, high: Operand | None = None
) -> Expr:
    if low is None or high is None:
        bound = low or high
        assert bound is not None
        return _extreme(call, a, bound, larger_or_second if low else smaller_or_second)
    x, floor, ceiling = call.read(a), call.read(low), call.read(high)
    body = _in_vectors(smaller_or_second, _in_vectors(larger_or_second, x, floor), ceiling)
    if not call.dtype.is_floating_point:
        return body
    tail = smaller_or_second(ceiling, larger_or_second(floor, x))
    any_nan = is_nan(x) | is_nan(floor) | is_nan(ceiling)
    if _always_takes_the_first_zero(aten.clamp):
        return where(any_nan, math.nan, tail)
    return where(any_nan, math.nan, by_position(call, (a, low, high), body=body, tail=tail))


def clamped(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    """A NaN stays, and so does the sign of a zero that equals a bound."""
    x = x if low is None else larger_or_second(low, x)
    return x if high is None else smaller_or_second(high, x)


@form(
    aten.clamp.default,
    dtypes=NUMBERS,
    probes=[probe(X, 0, 3), probe(X, None, 0), probe(X, -0.1, 0.3, only=FLOATS)],
)
def clamp(call: Call, a: Operand, low: Scalar | None = None, high: Scalar | None = None) -> Expr:
    bounds = [None if bound is None else call.scalar(bound) for bound in (low, high)]
    result = clamped(call.read(a), *bounds)
    if environment.is_arm() and call.dtype.is_floating_point:
        body = call.read(a)
        for pick, bound in zip((larger_or_second, smaller_or_second), bounds, strict=True):
            body = body if bound is None else _in_vectors(pick, bound, body)
        result = by_position(call, (a,), body=body, tail=result)
    for bound in bounds:  # a NaN bound makes every element NaN
        if bound is not None and call.dtype.is_floating_point:
            if not isinstance(bound, Constant):
                result = where(is_nan(bound), bound, result)
            elif math.isnan(bound.value):
                return constant(math.nan)
    return result


@form(aten.clamp_min.default, dtypes=NUMBERS, probes=[probe(X, 0), probe(X, 0.1, only=FLOATS)])
def clamp_min(call: Call, a: Operand, low: Scalar) -> Expr:
    return clamp(call, a, low, None)


@form(aten.clamp_max.default, dtypes=NUMBERS, probes=[probe(X, 0), probe(X, 0.1, only=FLOATS)])
def clamp_max(call: Call, a: Operand, high: Scalar) -> Expr:
    return clamp(call, a, None, high)
