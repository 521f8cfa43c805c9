"""Activations and their backward ops. The 16-bit types compute in float32 and round once."""

from __future__ import annotations

import dataclasses
import math

import torch

from inductor_safe.forms.call import Call, Operand, Scalar, Symbolic, require
from inductor_safe.forms.comparisons import clamp, clamped
from inductor_safe.forms.primitives import larger_or_second, smaller_or_second, vector_math, where
from inductor_safe.forms.probes import BINARY, UNARY, X, hard, probe
from inductor_safe.forms.table import aten, form
from inductor_safe.forms.tails import (
    AtenLoop,
    Math,
    by_position,
    multiply_add_by_position,
    with_either_math,
)
from inductor_safe.ir.dtypes import FLOATS, FULL_FLOATS, NUMBERS
from inductor_safe.ir.expr import Expr, constant


@form(aten.relu.default, dtypes=NUMBERS, probes=UNARY)
def relu(call: Call, x: Operand) -> Expr:
    return clamp(call, x, 0)


@form(aten.threshold.default, dtypes=FLOATS, probes=[probe(X, 0.1, 0.3)])
def threshold(call: Call, x: Operand, limit: Scalar, value: Scalar) -> Expr:
    return where(call.wide(x) <= call.wide_scalar(limit), call.scalar(value), call.read(x))


@form(aten.threshold_backward.default, dtypes=FLOATS, probes=[probe(X, X, 0), probe(X, X, 0.1)])
def threshold_backward(call: Call, grad: Operand, x: Operand, limit: Scalar) -> Expr:
    return where(call.wide(x) <= call.wide_scalar(limit), 0, call.read(grad))


@form(aten.leaky_relu.default, dtypes=FLOATS, probes=[probe(X), probe(X, -0.3)])
def leaky_relu(call: Call, a: Operand, slope: Scalar = 0.01) -> Expr:
    x = call.wide(a)
    return where(x > 0, x, x * call.wide_scalar(slope))


@form(aten.leaky_relu_backward.default, dtypes=FLOATS, probes=[probe(X, X, 0.01, False)])
def leaky_relu_backward(
    call: Call, grad: Operand, x: Operand, slope: Scalar, is_result: bool
) -> Expr:
    require(not is_result or isinstance(slope, (int, float)), "ATen checks the slope's sign")
    return where(call.wide(x) > 0, call.wide(grad), call.wide(grad) * call.wide_scalar(slope))


@form(aten._prelu_kernel.default, dtypes=FLOATS, probes=BINARY)
def prelu(call: Call, a: Operand, slope: Operand) -> Expr:
    x = call.read(a)
    return where(x > 0, x, call.read(slope) * x)


@form(aten.hardtanh.default, dtypes=FLOATS, probes=[probe(X, 0, 6), probe(X, -0.1, 0.3)])
def hardtanh(call: Call, x: Operand, low: Scalar = -1, high: Scalar = 1) -> Expr:
    return clamp(call, x, low, high)


@form(aten.hardtanh_backward.default, dtypes=FLOATS, probes=[probe(X, X, -0.1, 0.3)])
def hardtanh_backward(call: Call, grad: Operand, a: Operand, low: Scalar, high: Scalar) -> Expr:
    """At a NaN the vector loop gives 0 and the scalar loop the gradient."""
    x, floor, ceiling = call.wide(a), call.wide_scalar(low), call.wide_scalar(high)
    body = where((x > floor) & (x < ceiling), call.read(grad), 0)
    tail = where((x <= floor) | (x >= ceiling), 0, call.read(grad))
    return by_position(call, (grad, a), body=body, tail=tail)


def _ramp(x: Expr) -> Expr:
    return clamped(x + 3, x.like(0), x.like(6))


@form(aten.hardsigmoid.default, dtypes=FLOATS, probes=UNARY)
def hardsigmoid(call: Call, x: Operand) -> Expr:
    return _ramp(call.wide(x)) / 6


@form(aten.hardsigmoid_backward.default, dtypes=FLOATS, probes=BINARY)
def hardsigmoid_backward(call: Call, grad: Operand, a: Operand) -> Expr:
    """The sixth is a float32 in every dtype."""
    x = call.wide(a)
    return where(
        (x > -3) & (x < 3), call.wide(grad) * constant(1 / 6).to(torch.float32).to(x.dtype), 0
    )


@form(aten.hardswish.default, dtypes=FLOATS, probes=UNARY)
def hardswish(call: Call, a: Operand) -> Expr:
    x = call.wide(a)
    return x * _ramp(x) / 6


@form(aten.hardswish_backward.default, dtypes=FLOATS, probes=BINARY)
def hardswish_backward(call: Call, grad: Operand, a: Operand) -> Expr:
    """At a NaN the vector loop gives NaN and the scalar loop the gradient."""
    g, x = call.wide(grad), call.wide(a)
    sloped = g * (x / 3 + 0.5)
    above = by_position(
        call, (grad, a), body=where(x >= 3, g, sloped), tail=where(x < 3, sloped, g)
    )
    return where(x <= -3, 0, above)


def _logistic(x: Expr, function: Math) -> Expr:
    return 1 / (1 + function("exp", -x))


@form(aten.sigmoid.default, dtypes=FLOATS, probes=UNARY)
def sigmoid(call: Call, x: Operand) -> Expr:
    return with_either_math(call, (x,), lambda function: _logistic(call.wide(x), function))


@form(aten.glu.default, dtypes=FLOATS, probes=[probe(hard(401, 2 * 191)), probe(hard(2, 40001), 0)])
def glu(call: Call, x: Operand, dim: int = -1) -> Expr:
    """ATen runs one loop over the two halves."""
    dim %= x.layout.rank
    sizes = call.output.sizes
    half = dataclasses.replace(
        x.layout, sizes=sizes, order=tuple(d for d in x.layout.order if sizes[d] != 1)
    )
    value = Operand(half, x.buffer, x.at)
    gate = Operand(
        half, x.buffer, lambda at: x.at([*at[:dim], at[dim] + sizes[dim], *at[dim + 1 :]])
    )
    return with_either_math(
        call,
        (value, gate),
        lambda function: call.wide(value) * _logistic(call.wide(gate), function),
    )


@form(aten.sigmoid_backward.default, dtypes=FLOATS, probes=BINARY)
def sigmoid_backward(call: Call, grad: Operand, y: Operand) -> Expr:
    read = call.read if call.dtype == torch.float16 else call.wide  # float16 rounds every step
    return read(grad) * (1 - read(y)) * read(y)


@form(aten.tanh_backward.default, dtypes=FLOATS, probes=BINARY)
def tanh_backward(call: Call, grad: Operand, result: Operand) -> Expr:
    call.require_moving(result)
    y = call.wide(result)
    return call.wide(grad) * multiply_add_by_position(call, (grad, result), -y, y, 1)


@form(aten.silu.default, dtypes=FLOATS, probes=UNARY)
def silu(call: Call, a: Operand) -> Expr:
    x = call.wide(a)
    return with_either_math(call, (a,), lambda function: x / (1 + function("exp", -x)))


@form(aten.silu_backward.default, dtypes=FLOATS, probes=BINARY)
def silu_backward(call: Call, grad: Operand, a: Operand) -> Expr:
    def arithmetic(loop: AtenLoop) -> Expr:
        x = call.wide(a)
        gate = _logistic(x, loop)
        return call.wide(grad) * gate * loop.multiply_add(x, 1 - gate, 1)

    return with_either_math(call, (grad, a), arithmetic)


@form(aten.elu.default, dtypes=FLOATS, probes=[probe(X), probe(X, 1.7, 1.1, 0.3)])
def elu(
    call: Call, a: Operand, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1
) -> Expr:
    x, gain = call.wide(a), call.wide_scalar(scale)

    def arithmetic(function: Math) -> Expr:
        curve = function("expm1", x * call.wide_scalar(input_scale))
        return where(x < 0, curve * (call.wide_scalar(alpha) * gain), x * gain)

    return with_either_math(call, (a,), arithmetic)


@form(aten.celu.default, dtypes=FLOATS, probes=[probe(X), probe(X, 1.7)])
def celu(call: Call, x: Operand, alpha: Scalar = 1.0) -> Expr:
    require(isinstance(alpha, (int, float)), "a changing alpha may be 0, which ATen refuses")
    assert not isinstance(alpha, Symbolic)
    return elu(call, x, alpha, 1.0, 1 / alpha)


@form(aten.hardshrink.default, dtypes=FLOATS, probes=[probe(X), probe(X, 0.1)])
def hardshrink(call: Call, x: Operand, limit: Scalar = 0.5) -> Expr:
    return where(abs(call.read(x)) <= call.scalar(limit), 0, call.read(x))


@form(aten.softplus.default, dtypes=FLOATS, probes=[probe(X), probe(X, 1.7, 5)])
def softplus(call: Call, a: Operand, beta: Scalar = 1, limit: Scalar = 20) -> Expr:
    x, sharpness = call.wide(a), call.wide_scalar(beta)

    def arithmetic(function: Math) -> Expr:
        curve = function("log1p", function("exp", x * sharpness)) / sharpness
        return where(x * sharpness > call.wide_scalar(limit), x, curve)

    return with_either_math(call, (a,), arithmetic)


@form(aten.softplus_backward.default, dtypes=FLOATS, probes=[probe(X, X, 1.7, 5)])
def softplus_backward(call: Call, grad: Operand, a: Operand, beta: Scalar, limit: Scalar) -> Expr:
    g, scaled = call.wide(grad), call.wide(a) * call.wide_scalar(beta)

    def arithmetic(function: Math) -> Expr:
        growth = function("exp", scaled)
        return where(scaled > call.wide_scalar(limit), g, g * growth / (growth + 1))

    return with_either_math(call, (grad, a), arithmetic)


@form(aten.mish.default, dtypes=FLOATS, probes=UNARY)
def mish(call: Call, a: Operand) -> Expr:
    x = call.wide(a)
    return with_either_math(
        call, (a,), lambda function: x * function("tanh", function("log1p", function("exp", x)))
    )


def log_of_sigmoid(call: Call, x: Expr) -> tuple[Expr, Expr]:
    """This kernel vectorises its tail too. The second output is for the backward."""
    decay = vector_math(call, "exp", -abs(x))
    return smaller_or_second(x, x.like(0)) - vector_math(call, "log1p", decay), decay


@form(aten.logaddexp.default, dtypes=FLOATS, probes=BINARY, pays_alone=False)
def logaddexp(call: Call, a: Operand, b: Operand) -> Expr:
    x, y = call.wide(a), call.wide(b)

    def arithmetic(function: Math) -> Expr:
        excess = function("log1p", function("exp", -abs(x - y)))
        return where(x.eq(y) & abs(x).eq(math.inf), x, larger_or_second(x, y) + excess)

    return with_either_math(call, (a, b), arithmetic)


@form(aten.log_sigmoid_forward.default, dtypes=FLOATS, probes=UNARY)
def log_sigmoid(call: Call, x: Operand) -> tuple[Expr, Expr]:
    return log_of_sigmoid(call, call.wide(x))


@form(aten.log_sigmoid_backward.default, dtypes=FULL_FLOATS, probes=[probe(X, X, X)])
def log_sigmoid_backward(call: Call, grad: Operand, a: Operand, buffer: Operand) -> Expr:
    decay = call.wide(buffer)
    share = decay / (1 + decay)
    return where(call.wide(a) < 0, 1 - share, 0 + share) * call.wide(grad)
