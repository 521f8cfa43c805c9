"""Tensors whose values depend only on position."""

from __future__ import annotations

from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, Scalar, Symbolic, require, size_of
from inductor_safe.forms.primitives import if_below
from inductor_safe.forms.probes import DTYPE, X, hard, probe
from inductor_safe.forms.table import Access, aten, form
from inductor_safe.ir.dtypes import ALL, FLOATS, FULL_FLOATS
from inductor_safe.ir.expr import Expr, IndexValue, constant


def require_plain(options: dict[str, Any]) -> None:
    """The dtype and memory format are already in the output's layout."""
    require(not options.get("pin_memory"), "the memory is pinned")


def _filled(name: str, value: int, *ops: Any) -> None:
    enter = form(*ops, dtypes=ALL, probes=[probe(X)], pays_alone=False, name=name)

    @enter
    def fill(call: Call, *_: Any, **options: Any) -> Expr:
        require_plain(options)
        return constant(value)


_filled("zeros", 0, aten.zeros_like.default, aten.zeros.default, aten.new_zeros.default)
_filled("ones", 1, aten.ones_like.default, aten.ones.default, aten.new_ones.default)


@form(
    aten.full_like.default,
    aten.full.default,
    aten.new_full.default,
    aten.fill.Scalar,
    aten.scalar_tensor.default,
    dtypes=ALL,
    probes=[probe(X, 1), probe(X, 0.1, only=FLOATS), probe(X, -0.0, only=FLOATS)],
    pays_alone=False,
)
def full(call: Call, *args: Any, **options: Any) -> Expr:
    require_plain(options)
    return call.scalar(args[-1])


@form(
    aten.arange.start_step,
    aten.arange.start,
    aten.arange.default,
    dtypes=(torch.int64, torch.int32, *FULL_FLOATS),
    probes=[probe(-7, 1000, 3, dtype=DTYPE)],
)
def arange(call: Call, *bounds: Scalar, **options: Any) -> Expr:
    """With whole numbers every step is exact, so ATen's own order of steps does not show."""
    require_plain(options)
    start, step = (0, 1) if len(bounds) == 1 else (bounds[0], (*bounds, 1)[2])
    whole = []
    for number in (start, step):
        if isinstance(number, Symbolic):
            require(number.dtype == torch.int64, "a bound is a changing float")
            whole.append(size_of(number))
        else:
            require(float(number).is_integer() and str(number) != "-0.0", "a bound is fractional")
            whole.append(int(number))
    first, stride = whole
    if call.dtype != torch.int64:
        reach = abs(first) + abs(stride) * call.output.numel
        call.assume(reach <= 2**24, "the range leaves the exact integers")
    lane = torch.int64 if call.dtype == torch.int64 else torch.int32
    return IndexValue(lane, (), call.index[0] * stride + first)


_TRIANGLES = [probe(hard(3, 19, 37)), probe(hard(37, 19), -3)]


@form(aten.tril.default, dtypes=ALL, probes=_TRIANGLES, access=Access.PIECEWISE)
def tril(call: Call, a: Operand, diagonal: int | Symbolic = 0) -> Expr:
    x = call.read(a)
    return if_below(call.index[-1] - call.index[-2], _diagonal(diagonal) + 1, x, x.like(0))


@form(aten.triu.default, dtypes=ALL, probes=_TRIANGLES, access=Access.PIECEWISE)
def triu(call: Call, a: Operand, diagonal: int | Symbolic = 0) -> Expr:
    x = call.read(a)
    return if_below(call.index[-1] - call.index[-2], _diagonal(diagonal), x.like(0), x)


def _diagonal(diagonal: int | Symbolic) -> Any:
    require(isinstance(diagonal, Symbolic) or abs(diagonal) < 2**60, "the diagonal is far away")
    return size_of(diagonal)
