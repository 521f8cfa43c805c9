"""Losses that ATen computes for each element and then, if asked, sums or averages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe.forms.activations import log_of_sigmoid
from inductor_safe.forms.call import Call, Operand, Scalar, require
from inductor_safe.forms.primitives import where
from inductor_safe.forms.probes import Probe, X, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Swept
from inductor_safe.forms.table import aten, form
from inductor_safe.ir.dtypes import FULL_FLOATS
from inductor_safe.ir.expr import Expr

_NONE, _MEAN, _SUM = range(3)

Read = Callable[[Operand], Expr]


def _reduced(
    call: Call, operands: Sequence[Operand], how: int, loss: Callable[[Read], Expr]
) -> Expr:
    first = operands[0].layout
    for operand in operands:
        same = (operand.layout.sizes, operand.dtype) == (first.sizes, call.dtype)
        require(same and operand.layout.is_contiguous, "the operands are not laid out alike")
    if how == _NONE:
        return loss(call.read)
    swept = Swept(call, operands[0], None)
    total = swept.sum(loss(lambda x: call.read(x, index=swept.index)))
    return total / swept.count(call.dtype) if how == _MEAN else total


def _knee(call: Call, knee: Scalar) -> Expr:
    require(isinstance(knee, (int, float)), "ATen checks the sign of the knee")
    # Only then is half of it inexact, so that it shows whether ATen fuses that product.
    is_tiny = isinstance(knee, float) and 0 < knee < 2 * torch.finfo(call.dtype).tiny
    require(not is_tiny, "half of the knee is denormal")
    return call.read(knee)


def _probes(arguments: Callable[[Any, int], tuple[Any, ...]]) -> list[Probe]:
    cases = ((X, _NONE), (ordinary(3 * 32768 + 77), _MEAN), (ordinary(7, 301), _SUM))
    return [probe(*arguments(sample, how)) for sample, how in cases]


@reduction(aten.mse_loss.default, dtypes=FULL_FLOATS, probes=_probes(lambda x, how: (x, x, how)))
def mse_loss(call: Call, a: Operand, b: Operand, how: int = _MEAN) -> Expr:
    return _reduced(call, (a, b), how, lambda read: (read(a) - read(b)) * (read(a) - read(b)))


@form(aten.mse_loss_backward.default, dtypes=FULL_FLOATS, probes=[probe(X, X, X, _MEAN)])
def mse_loss_backward(call: Call, grad: Operand, a: Operand, b: Operand, how: int) -> Expr:
    count = a.layout.numel if how == _MEAN else 1
    require(isinstance(count, int), "the number of elements changes between calls")
    return call.read(2 / count) * (call.read(a) - call.read(b)) * call.read(grad)


@reduction(
    aten.smooth_l1_loss.default, dtypes=FULL_FLOATS, probes=_probes(lambda x, how: (x, x, how, 0.3))
)
def smooth_l1_loss(
    call: Call, a: Operand, b: Operand, how: int = _MEAN, beta: Scalar = 1.0
) -> Expr:
    knee = _knee(call, beta)

    def loss(read: Read) -> Expr:
        gap = abs(read(a) - read(b))
        return where(gap < knee, 0.5 * gap * gap / knee, gap - 0.5 * knee)

    return _reduced(call, (a, b), how, loss)


@reduction(
    aten.huber_loss.default, dtypes=FULL_FLOATS, probes=_probes(lambda x, how: (x, x, how, 0.3))
)
def huber_loss(call: Call, a: Operand, b: Operand, how: int = _MEAN, delta: Scalar = 1.0) -> Expr:
    knee = _knee(call, delta)

    def loss(read: Read) -> Expr:
        gap = abs(read(a) - read(b))
        return where(gap < knee, 0.5 * gap * gap, knee * (gap - 0.5 * knee))

    return _reduced(call, (a, b), how, loss)


@reduction(
    aten.binary_cross_entropy_with_logits.default,
    dtypes=FULL_FLOATS,
    probes=_probes(lambda x, how: (x, x, x if how == _SUM else None, None, how)),
)
def binary_cross_entropy_with_logits(
    call: Call,
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    positive_weight: Operand | None = None,
    how: int = _MEAN,
) -> Expr:
    require(positive_weight is None, "positives are weighted")

    def loss(read: Read) -> Expr:
        plain = (1 - read(target)) * read(logits) - log_of_sigmoid(call, read(logits))[0]
        return plain * read(weight) if weight else plain

    return _reduced(call, (logits, target, *([weight] if weight else [])), how, loss)
