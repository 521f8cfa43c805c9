"""Copies, casts, and ops that only move elements. Views need no form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from inductor_safe.forms.call import Call, Operand, Scalar, Symbolic, require, size_of
from inductor_safe.forms.fills import require_plain
from inductor_safe.forms.primitives import if_below
from inductor_safe.forms.probes import UNARY, X, hard, probe
from inductor_safe.forms.table import Access, aten, form
from inductor_safe.ir.dtypes import ALL, FLOATS
from inductor_safe.ir.expr import Expr, if_all_negative
from inductor_safe.ir.index import Index
from inductor_safe.ir.sizes import Size, hint, tidy

Whole = int | Symbolic

# Each piece is a branch in the kernel.
_MOST_PIECES = 8
_BOX = hard(5, 7, 37)


@form(
    aten._to_copy.default,
    dtypes=ALL,
    probes=[probe(X, dtype=dtype) for dtype in ALL],
    works_in="first",
)
def cast(call: Call, x: Operand, **options: Any) -> Expr:
    require_plain(options)
    return call.read(x)


@form(aten.clone.default, aten.lift_fresh_copy.default, dtypes=ALL, probes=UNARY, pays_alone=False)
def clone(call: Call, x: Operand, *, memory_format: Any = None) -> Expr:
    return call.read(x)


@form(aten.copy.default, dtypes=ALL, probes=[probe(X, X)], pays_alone=False)
def copy(call: Call, target: Operand, source: Operand, non_blocking: bool = False) -> Expr:
    return call.read(source)


@form(aten.copy_.default, dtypes=ALL, probes=[probe(X, X)], access=Access.WRITE, pays_alone=False)
def write(call: Call, target: Operand, source: Operand, non_blocking: bool = False) -> Expr:
    require(target.layout.is_overlap_free, "elements of the target may share memory")
    require(isinstance(source, Operand), "the source is a number")
    require(source.layout.rank <= target.layout.rank, "the source has more dimensions")
    return call.read(source)


@form(
    aten.fill_.Scalar,
    aten.zero_.default,
    dtypes=ALL,
    probes=[probe(X, 1)],
    access=Access.WRITE,
    pays_alone=False,
)
def write_number(call: Call, target: Operand, value: Scalar = 0) -> Expr:
    require(target.layout.is_overlap_free, "elements of the target may share memory")
    return call.scalar(value)


def _replaced(index: Sequence[Index], dim: int, at: Index) -> list[Index]:
    return [*index[:dim], at, *index[dim + 1 :]]


@form(
    aten.cat.default,
    dtypes=ALL,
    probes=[probe([_BOX, hard(5, 7, 21), hard(5, 7, 1)], -1), probe([hard(99, 1)] * 2, 1)],
    access=Access.PIECEWISE,
    pays_alone=False,
)
def cat(call: Call, pieces: Sequence[Operand], dim: int = 0) -> Expr:
    require(len(pieces) <= _MOST_PIECES, "there are many pieces")
    dim %= call.output.rank
    end, result = call.output.sizes[dim], None
    for piece in reversed(pieces):
        start = tidy(end - piece.layout.sizes[dim])
        value = piece.at(_replaced(call.index, dim, call.index[dim] - start)).to(call.dtype)
        result = value if result is None else if_below(call.index[dim], end, value, result)
        end = start
    assert result is not None
    return result


@form(
    aten.stack.default,
    dtypes=ALL,
    probes=[probe([_BOX] * 3, 1), probe([_BOX] * 2, -1)],
    access=Access.PIECEWISE,
    pays_alone=False,
)
def stack(call: Call, pieces: Sequence[Operand], dim: int = 0) -> Expr:
    require(len(pieces) <= _MOST_PIECES, "there are many pieces")
    dim %= call.output.rank
    within = call.index[:dim] + call.index[dim + 1 :]
    values = [piece.at(within).to(call.dtype) for piece in pieces]
    result = values.pop()
    while values:
        result = if_below(call.index[dim], len(values), values.pop(), result)
    return result


def _within(call: Call, dim: int, start: Size, length: Size) -> list[Index]:
    """Indices that are all negative for `length` places from `start` along a dimension."""
    at, end = call.index[dim], tidy(start + length)
    after_start = [] if start == 0 else [at * -1 + (start - 1)]
    return after_start + ([] if end == call.output.sizes[dim] else [at - end])


@form(
    aten.constant_pad_nd.default,
    dtypes=ALL,
    probes=[probe(_BOX, [3, 11, -1, 2], 1), probe(_BOX, [9, 0], 0.1, only=FLOATS)],
    access=Access.PIECEWISE,
)
def pad(call: Call, x: Operand, amounts: Sequence[Whole], value: Scalar = 0) -> Expr:
    before = {x.layout.rank - 1 - k: size_of(amount) for k, amount in enumerate(amounts[::2])}
    result = x.at([at - before.get(d, 0) for d, at in enumerate(call.index)])
    bounds = [gap for d, at in before.items() for gap in _within(call, d, at, x.layout.sizes[d])]
    return if_all_negative(bounds, result, call.scalar(value))


def _placed(
    call: Call, base: Expr, source: Operand, box: Sequence[tuple[Size, int | None]]
) -> Expr:
    """`source` over `base`. Per dimension: its start, and its step or None if it is selected."""
    pairs = zip(call.index, box, strict=True)
    result = source.at([(at - start) // step for at, (start, step) in pairs if step]).to(call.dtype)
    lengths, bounds = iter(source.layout.sizes), []
    for d, (start, step) in enumerate(box):
        reach = (next(lengths) - 1) * step + 1 if step else 1
        bounds += [*_within(call, d, start, reach), (call.index[d] - start) % (step or 1) - 1]
    return if_all_negative(bounds, result, base)


def _box(call: Call, dim: int, start: Whole | None, step: Whole | None) -> list[tuple[Size, Any]]:
    require(not isinstance(step, Symbolic), "the step changes between calls")
    size, first = call.output.sizes[dim], size_of(start or 0)
    if hint(first, call.hints) < 0:
        call.assume(sympy.Lt(first, 0), "the start changes sign")
        first = tidy(first + size)
    call.assume(sympy.Ge(first, 0), "the start is before the first element")
    call.assume(sympy.Lt(first, size), "the start is past the last element")
    return [
        (first, step) if d == dim % call.output.rank else (0, 1) for d in range(call.output.rank)
    ]


@form(
    aten.slice_scatter.default,
    dtypes=ALL,
    probes=[probe(_BOX, hard(5, 7, 20), 2, 3, 23), probe(_BOX, hard(5, 7, 12), -1, -35, 99, 3)],
    access=Access.PIECEWISE,
)
def slice_scatter(
    call: Call,
    base: Operand,
    source: Operand,
    dim: int = 0,
    start: Whole | None = None,
    end: Whole | None = None,
    step: Whole = 1,
) -> Expr:
    return _placed(call, call.read(base), source, _box(call, dim, start, step))


@form(
    aten.select_scatter.default,
    dtypes=ALL,
    probes=[probe(_BOX, hard(5, 37), 1, -2)],
    access=Access.PIECEWISE,
)
def select_scatter(call: Call, base: Operand, source: Operand, dim: int, at: Whole) -> Expr:
    return _placed(call, call.read(base), source, _box(call, dim, at, None))


@form(
    aten.slice_backward.default,
    dtypes=FLOATS,
    probes=[probe(hard(5, 7, 10), [5, 7, 37], 2, 3, 23, 2)],
    access=Access.PIECEWISE,
)
def slice_backward(
    call: Call, grad: Operand, sizes: Any, dim: int, start: Whole, end: Whole, step: Whole
) -> Expr:
    return _placed(call, call.read(0), grad, _box(call, dim, start, step))


@form(
    aten.select_backward.default,
    dtypes=FLOATS,
    probes=[probe(hard(5, 37), [5, 7, 37], 1, 3)],
    access=Access.PIECEWISE,
)
def select_backward(call: Call, grad: Operand, sizes: Any, dim: int, at: Whole) -> Expr:
    return _placed(call, call.read(0), grad, _box(call, dim, at, None))


def with_box_written(
    base: torch.Tensor, source: torch.Tensor, box: Sequence[tuple[int, int | None]]
) -> torch.Tensor:
    """A write into a box of a tensor, as an op that leaves the tensor alone."""
    lengths = iter(source.shape)
    where = (slice(at, at + next(lengths) * step, step) if step else at for at, step in box)
    result = base.clone()
    result[tuple(where)].copy_(source)
    return result


@form(
    with_box_written,
    dtypes=ALL,
    probes=[probe(_BOX, hard(3, 11), [(1, 1), (2, None), (3, 3)])],
    access=Access.PIECEWISE,
)
def write_box(call: Call, base: Operand, source: Operand, box: Any) -> Expr:
    return _placed(call, call.read(base), source, box)


@form(aten.flip.default, dtypes=ALL, probes=[probe(_BOX, [0, -1])], pays_alone=False)
def flip(call: Call, x: Operand, dims: Sequence[int]) -> Expr:
    flipped = {dim % max(x.layout.rank, 1) for dim in dims}
    mirrored = (at * -1 + (size - 1) for at, size in zip(call.index, x.layout.sizes, strict=True))
    return x.at([at if d in flipped else call.index[d] for d, at in enumerate(mirrored)])


@form(
    aten.roll.default,
    dtypes=ALL,
    probes=[probe(_BOX, [2, -11], [0, 2]), probe(_BOX, [100])],
    pays_alone=False,
)
def roll(call: Call, x: Operand, shifts: Sequence[Whole], dims: Sequence[int] = ()) -> Expr:
    layout, index = x.layout, list(call.index)
    if not dims:  # the flattened tensor rolls
        require(call.output.is_contiguous, "the output is not contiguous")
        position = (call.output.offset_of(index) - size_of(shifts[0])) % layout.numel
        return x.at(layout.split(position, sorted(layout.order)))
    for shift, dim in zip(shifts, dims, strict=True):
        index[dim] = (index[dim] - size_of(shift)) % layout.sizes[dim]
    return x.at(index)


@form(aten.repeat.default, dtypes=ALL, probes=[probe(_BOX, [2, 1, 3, 2])])
def repeat(call: Call, x: Operand, times: Sequence[Whole]) -> Expr:
    added = call.output.rank - x.layout.rank
    triples = zip(call.index[added:], x.layout.sizes, times[added:], strict=True)
    return x.at([at if count == 1 else at % size for at, size, count in triples])
