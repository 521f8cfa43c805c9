"""Pooling, resampling, and padding from the edges. ATen takes these one element at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from inductor_safe.forms.call import Call, Operand, require
from inductor_safe.forms.primitives import if_below, is_nan, where
from inductor_safe.forms.probes import Sample, hard, probe
from inductor_safe.forms.table import Access, aten, form
from inductor_safe.ir.dtypes import ALL, FLOATS
from inductor_safe.ir.expr import Expr, IndexValue, if_all_negative
from inductor_safe.ir.index import ZERO, Index
from inductor_safe.ir.sizes import exact_quotient, hint, surely_less

# Each element of a window is a load and a branch in the kernel.
_LARGEST_WINDOW = 16
_IMAGES = hard(2, 3, 11, 37)
_TIES = Sample((2, 3, 11, 37), values="small")

# An element of a window, and indices that are all negative where it lies inside the image.
Tap = tuple[tuple[Index, ...], list[Index]]


def _pair(numbers: Any) -> tuple[int, int]:
    numbers = numbers if isinstance(numbers, Sequence) else [numbers]
    require(all(isinstance(number, int) for number in numbers), "the window changes between calls")
    return numbers[0], numbers[-1]


def _window(call: Call, x: Operand, size: Any, stride: Any, padding: Any) -> Iterator[Tap]:
    """This result's elements, row by row."""
    size, stride, padding = _pair(size), _pair(stride or size), _pair(padding)
    require(size[0] * size[1] <= _LARGEST_WINDOW, "the window is large")
    for within in itertools.product(*map(range, size)):
        index, bounds = list(call.index), []
        for d in (-2, -1):
            shift, length = within[d] - padding[d], x.layout.sizes[d]
            index[d] = call.index[d] * stride[d] + shift
            bounds += [index[d] * -1 - 1] if shift < 0 else []
            last = (call.output.sizes[d] - 1) * stride[d] + shift
            bounds += [] if surely_less(last, length) else [index[d] - length]
        yield tuple(index), bounds


@form(
    aten.max_pool2d_with_indices.default,
    dtypes=FLOATS,
    probes=[probe(_IMAGES, [2, 2]), probe(_TIES, [3, 2], [2, 1], [1, 1], [1, 1], True)],
    access=Access.GATHER,
)
def max_pool(
    call: Call,
    x: Operand,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Expr, Expr]:
    """The first of the largest elements wins, or else the last NaN."""
    require(_pair(dilation) == (1, 1), "the window is dilated")
    taps = list(_window(call, x, size, stride, padding))
    places = [IndexValue(torch.int64, (), at[-2] * x.layout.sizes[-1] + at[-1]) for at, _ in taps]
    best = lowest = call.read(-torch.inf)
    place: Expr = places[-1]
    for (_, inside), here in zip(taps[::-1], places[::-1], strict=True):
        place = if_all_negative(inside, here, place)
    for (at, inside), here in zip(taps, places, strict=True):
        value = if_all_negative(inside, x.at(at), lowest)
        wins = (value > best) | is_nan(value)
        best, place = where(wins, value, best), where(wins, here, place)
    return best, place


@form(
    aten.avg_pool2d.default,
    dtypes=FLOATS,
    probes=[
        probe(_IMAGES, [2, 2]),
        probe(_IMAGES, [3, 3], [2, 1], [1, 1], False, False),
        probe(_IMAGES, [2, 3], [1, 1], [1, 0], False, True, 7),
    ],
    access=Access.GATHER,
)
def avg_pool(
    call: Call,
    x: Operand,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Any = None,
) -> Expr:
    require(not ceil_mode, "a window may reach past the padding")
    require(x.layout.is_contiguous, "ATen has another kernel for channels-last")
    require(1 not in x.layout.sizes[-3:], "the operand may count as channels-last")
    total = count = zero = call.wide(0)
    for at, inside in _window(call, x, size, stride, padding):
        total += if_all_negative(inside, x.at(at).wide, zero)
        count += if_all_negative([] if counts_padding else inside, zero.like(1), zero)
    mean = total / (count if divisor is None else call.read(divisor, total.dtype))
    return 0 + mean.to(call.dtype)  # ATen adds it to a result that it has cleared


@form(
    aten.upsample_nearest2d.default,
    dtypes=FLOATS,
    probes=[probe(_IMAGES, [22, 74], 2.0, 2.0), probe(_IMAGES, [11, 148])],
)
def upsample_nearest(call: Call, x: Operand, sizes: Any, *scales: Any) -> Expr:
    """ATen finds the source in float32, which is exact for a power of two."""
    index = list(call.index)
    for d, scale in zip((-2, -1), (*scales, None, None), strict=False):
        factor = exact_quotient(call.output.sizes[d], x.layout.sizes[d])
        require(factor in (1, 2, 4, 8) and scale in (None, factor), "the factor is no power of two")
        call.assume(call.output.sizes[d] <= 2**24, "a position is inexact in float32")
        index[d] //= factor
    return x.at(index)


@form(aten.pixel_shuffle.default, dtypes=ALL, probes=[probe(hard(2, 18, 5, 37), 3)])
def pixel_shuffle(call: Call, x: Operand, factor: Any) -> Expr:
    require(isinstance(factor, int), "the factor changes between calls")
    *batch, channel, row, column = call.index
    source = (channel * factor + row % factor) * factor + column % factor
    return x.at([*batch, source, row // factor, column // factor])


def _edge_pad(name: str, *ops: Any, mirrors: bool) -> None:
    probes = [probe(hard(3, 5, 37), [3, 11]), probe(_IMAGES, [1, 0, 2, 3], op=ops[1])]

    @form(*ops, dtypes=FLOATS, probes=probes, access=Access.GATHER, name=name)
    def pad(call: Call, x: Operand, amounts: Sequence[Any]) -> Expr:
        require(all(isinstance(n, int) and n >= 0 for n in amounts), "it crops, or amounts change")
        require(hint(x.layout.sizes[-1], call.hints) >= 16, "the rows are mostly edge")

        def read(index: list[Index], done: int) -> Expr:
            """`index` is final in its last `done` dimensions."""
            if 2 * done == len(amounts):
                return x.at(index)
            d, (before, after) = x.layout.rank - 1 - done, amounts[2 * done : 2 * done + 2]
            at, last = index[d] - before, x.layout.sizes[d] - 1
            if mirrors:
                call.assume(last >= max(before, after), "ATen refuses to mirror that much")

            def from_(place: Index) -> Expr:
                return read([*index[:d], place, *index[d + 1 :]], done + 1)

            value = from_(at)
            if after:
                beyond = at * -1 + 2 * last if mirrors else Index(constant=last)
                value = if_below(at, last + 1, value, from_(beyond))
            return if_below(at, 0, from_(at * -1 if mirrors else ZERO), value) if before else value

        return read(list(call.index), 0)


_edge_pad("reflect", aten.reflection_pad1d.default, aten.reflection_pad2d.default, mirrors=True)
_edge_pad(
    "replicate", aten.replication_pad1d.default, aten.replication_pad2d.default, mirrors=False
)
