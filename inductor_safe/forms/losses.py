"""Losses that ATen computes for each element and then sums or averages, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe.forms.activations import log_of_sigmoid
from inductor_safe.forms.call import Call, Operand, Scalar, require
from inductor_safe.forms.primitives import checked, size_value, where
from inductor_safe.forms.probes import Probe, X, indices, ordinary, probe
from inductor_safe.forms.reductions import reduction
from inductor_safe.forms.sweeps import Swept
from inductor_safe.forms.table import aten, form
from inductor_safe.ir.dtypes import FULL_FLOATS
from inductor_safe.ir.expr import Expr, IndexValue
from inductor_safe.ir.index import ZERO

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


def _classified(how: int, *, weighted: bool) -> Probe:
    grad, weight = ordinary(*[67] * (how == _NONE)), ordinary(37) if weighted else None
    return probe(grad, ordinary(67, 37), indices(67), weight, how, 2, ordinary())


@form(
    aten.nll_loss_backward.default,
    dtypes=FULL_FLOATS,
    probes=[_classified(how, weighted=w) for how in (_NONE, _MEAN, _SUM) for w in (False, True)],
    pays_alone=False,
)
def nll_loss_backward(
    call: Call,
    grad: Operand,
    scores: Operand,
    target: Operand,
    weight: Operand | None,
    how: int,
    ignored: Scalar,
    total_weight: Operand,
) -> Expr:
    """Zeros, but for each row's class."""
    require(scores.layout.rank == 2 and target.layout.rank == 1, "there is no batch")
    require(target.dtype == torch.int64 and grad.dtype == call.dtype, "an operand is cast")
    (row, column), classes = call.index, scores.layout.sizes[1]
    call.assume(classes < 2**31, "there are very many classes")
    label = target.at([row])
    skipped = label.eq(call.read(ignored, torch.int64))
    known = skipped | ((label >= 0) & (label < size_value(classes)))
    is_hit = checked(known, label, 0).to(torch.int32).eq(IndexValue(torch.int32, (), column))
    slope = -(grad.at([row]) if how == _NONE else _only_element(grad))
    slope = slope / _only_element(total_weight) if how == _MEAN else slope
    return where(is_hit & ~skipped, slope * weight.at([column]) if weight else slope, 0)


def _only_element(x: Operand) -> Expr:
    return x.at([ZERO] * x.layout.rank)
