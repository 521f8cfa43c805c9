"""The family of `convolution`, with one to three axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.kernels.family import Match, Operands, Recipe, Stage, layouts, octave
from inductor_safe.kernels.orders import order_probes, steps
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import PIECES, Placement
from inductor_safe.kernels.plans import encode
from inductor_safe.kernels.registry import MICROKERNELS, Microkernel
from inductor_safe.kernels.sums import Rectangle, SumsOfProducts

_FEWEST_16_BIT_CHANNELS = 16
_FEWEST_LANES, _LEAST_SIDE, _MOST_TERMS_IN_A_PANEL = 16, 8, 2**15
_MOST_TERMS = 2**20  # so that a place in the planes fits 32 bits


class Window(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] = ()  # only a transposed one has any


def window_of(images: Node, weights: Node, args: Sequence[Any]) -> Window | None:
    """`args` are those of `convolution` from the stride on."""
    stride, padding, dilation, _, output_padding, groups = args
    steps, rank = (stride, padding, dilation, output_padding), weights.meta["val"].dim() - 2
    is_known = all(isinstance(x, int) for x in itertools.chain([groups], *steps))
    if not is_known or images.meta["val"].dim() != rank + 2:
        return None
    stride, padding, dilation, more = (tuple(x) * (rank if len(x) == 1 else 1) for x in steps)
    return Window(stride, padding, dilation, groups, more)


class Axis(NamedTuple):
    size: int = 1
    results: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    image_step: int = 0
    weight_step: int = 0
    is_flipped: bool = False
    spread: int = 1

    @property
    def is_pointwise(self) -> bool:
        is_plain = self.taps == self.stride == self.spread == 1 and not self.padding
        return is_plain and self.size == self.results

    def reads(self, pixel: Tensor, tap: Tensor) -> tuple[Tensor, Tensor]:
        """The place in the image, and whether there is one."""
        turn = self.taps - 1 - tap if self.is_flipped else tap
        place = pixel * self.stride + turn * self.dilation - self.padding
        nearest = (place // self.spread).clamp(0, self.size - 1)
        return nearest, nearest * self.spread == place


class Convolution(SumsOfProducts):
    """Its operands are the images, the weights and the bias. A row is an output channel."""

    family, weights = "conv", 1
    is_transposed: ClassVar[bool] = False

    @classmethod
    def match(cls, node: Node) -> Match | None:
        args: Any = node.args
        if node.target is not torch.ops.aten.convolution.default or len(args) != 9 or args[6]:
            return None
        window = window_of(args[0], args[1], args[3:])
        return window and Match(args[:3], window._replace(output_padding=()))

    @staticmethod
    def reference(options: Window, *operands: Any) -> Tensor:
        images, weights, bias = operands
        no_padding = (0,) * len(options.stride)
        return torch.convolution(images, weights, bias, *options[:3], False, no_padding, options[3])

    @functools.cached_property
    def axes(self) -> list[Axis]:
        images, weights, axes = self.first, self.second, []
        for d, (stride, padding, dilation) in enumerate(zip(*self.options[:3], strict=True), 2):
            size, taps = images.sizes[d], weights.sizes[d]
            results = (size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1
            places = (images.steps[d], weights.steps[d])
            axes.append(Axis(size, results, taps, stride, padding, dilation, *places))
        return axes

    @staticmethod
    def by_rows(weights: Tensor) -> Tensor:
        """A view that has the output channels first."""
        return weights

    @property
    def filters(self) -> Placement:
        """Of that view."""
        return self.second

    @property
    def rows(self) -> int:
        return self.filters.sizes[0] // self.options.groups

    @property
    def columns(self) -> int:
        return math.prod(axis.results for axis in self.axes)

    @property
    def channels(self) -> int:
        return self.filters.sizes[1]

    @property
    def taps(self) -> int:
        return math.prod(self.second.sizes[2:])

    @property
    def terms(self) -> int:
        return self.channels * self.taps

    @property
    def fits_blocks(self) -> bool:
        """Whether conv/sparse.h takes it, with copies of a bounded size."""
        if len(self.axes) > 2 or self.rows < _FEWEST_LANES:
            return False
        reach = math.prod((x.taps - 1) * x.dilation + _LEAST_SIDE * x.stride for x in self.axes)
        is_small = reach * max(self.channels, _FEWEST_LANES) <= _MOST_TERMS
        return is_small and self.terms <= _MOST_TERMS_IN_A_PANEL

    @property
    def packing(self) -> Hashable:
        return self.is_transposed, self.options.groups

    @property
    def work(self) -> int:
        return self.first.sizes[0] * self.columns * self.second.numel

    @property
    def range(self) -> Hashable:
        sizes = (octave(self.first.sizes[0]), octave(self.columns))
        return self.second.sizes, sizes, layouts(self.operands)

    @property
    def signed_operand(self) -> int:
        return 1

    @property
    def fewest_lines(self) -> int:
        pixels = self.first.sizes[0] * self.columns
        return min(self.filters.sizes[0], pixels, order_probes.SIGNED_LINES)

    @property
    def _hides_sums_of_taps(self) -> bool:
        """What is left of each tap is too small to show, in 16 bits, how the taps are added up.

        Every other probe therefore has an even image, against which any two terms can cancel.
        """
        return self.first.dtype.itemsize == 2 and self.taps > 1

    @property
    def rounds(self) -> int:
        return super().rounds * (2 if self._hides_sums_of_taps else 1)

    @property
    def adds_zeros(self) -> bool:
        return any(self.options.padding) or self.channels == 1 or self.fits_blocks

    @property
    def witness(self) -> Rectangle:
        """A corner is mostly padding."""
        middle = 0
        for axis in self.axes:
            middle = middle * axis.results + (axis.results - 1) // 2
        return super().witness._replace(column=middle, columns=min(8, self.columns - middle))

    def obstacle(self) -> str | None:
        images, weights, bias = self.first, self.second, self.operands[2]
        if images.dtype.itemsize == 2 and self.channels < _FEWEST_16_BIT_CHANNELS:
            return "a 16-bit sum over so few channels hides its order"
        if any(axis.results <= 0 for axis in self.axes):
            return "it has no results"
        if self.terms < 2:
            return "a sum of so few terms hides its order"
        if images.overlaps(0) or weights.overlaps(0) or (bias and bias.overlaps(0)):
            return "an operand's elements share memory"
        can_be_cut = images.sizes[0] >= PIECES and images.strides[0] == max(images.strides)
        if weights.is_large or (images.is_large and not can_be_cut):
            return "probing it would take a second copy of a large operand"
        return "its filter is too large" if self.terms > _MOST_TERMS else None

    def plan(self, recipe: Recipe, stage: Stage) -> bytes:
        images, weights, bias, out = self.first, self.filters, self.operands[2], recipe.results[0]
        depth, height, width = [Axis(), Axis(), *self.axes][-3:]
        has_no_gaps = height.image_step == width.size * width.image_step
        if height.is_pointwise and width.is_pointwise and has_no_gaps:  # one long row is quicker
            area = height.size * width.size
            height, width = Axis(), width._replace(size=area, results=area)
        pixel = next((step for step in out.steps[:1:-1] if step), 1)
        return encode(
            "conv/plan.h",
            "Plan",
            images=images.sizes[0],
            groups=self.options.groups,
            group_rows=self.rows,
            channels=self.channels,
            **self.region_of(stage),
            depth=depth._asdict(),
            height=height._asdict(),
            width=width._asdict(),
            image_step=images.strides[0],
            image_channel_step=images.strides[1],
            weight_row_step=weights.strides[0],
            weight_channel_step=weights.steps[1],
            bias_step=bias.strides[0] if bias else 0,
            out={"batch": out.strides[0], "row": out.strides[1], "column": pixel},
            channels_at_once=stage.order.channels_at_once,
            reverses_taps=stage.order.reverses_taps,
            order=steps.encoded(stage.order, self.terms, "terms", recipe.positive_zeros),
        )

    def probes(self, piece: int) -> Iterator[Operands]:
        """Channels cancel each other tap by tap, so padding hides no half of a pair."""
        images = self.first.zeros() if self.first.is_large else self.first.empty()
        weights, dtype = self.second.empty(), self.first.dtype
        own = images.tensor_split(PIECES)[piece] if self.is_in_pieces else images
        own, rows = own.unflatten(1, (self.options.groups, -1)), self.by_rows(weights)
        others = [x and x.zeros() for x in self.operands[3:]]
        places = torch.arange(sum(own.shape) - self.channels, device="cpu")
        for turn in itertools.count():
            if turn % 2 and self._hides_sums_of_taps:
                own.fill_(1 + turn % 64 / 64)
                signed = order_probes.lines(dtype, self.terms, turn, signed=True, alone=True)
                order_probes.repeat(rows, signed.view(-1, *rows.shape[1:]))
                yield images, weights, order_probes.bias(self.operands[2], turn), *others
                continue
            # A pixel's line follows the sum of its coordinates.
            plain = order_probes.lines(dtype, self.channels, turn, signed=False)[..., 0]
            table = plain[places % len(plain)].t().contiguous()
            own.copy_(table.as_strided(own.shape, (1, 1, len(places), *[1] * len(self.axes))))
            signed = order_probes.lines(dtype, self.channels, turn, signed=True, taps=self.taps)
            order_probes.repeat(rows, signed.view(-1, *rows.shape[1:]))
            yield images, weights, order_probes.bias(self.operands[2], turn), *others

    def matrices(self, out: Tensor) -> Tensor:
        return out.reshape(len(out), self.options.groups, self.rows, self.columns)

    def terms_at(self, operands: Operands, rows: Tensor, columns: Tensor) -> list[Tensor]:
        images, weights, bias = operands[:3]
        assert images is not None and weights is not None
        places, is_inside = [], torch.ones((), dtype=torch.bool, device="cpu")
        pixels = torch.unravel_index(columns, [axis.results for axis in self.axes])
        taps = torch.unravel_index(torch.arange(self.taps, device="cpu"), weights.shape[2:])
        for axis, pixel, tap in zip(self.axes, pixels, taps, strict=True):
            place, is_there = axis.reads(pixel[:, None], tap)
            places.append(place)
            is_inside = is_inside & is_there
        channels = torch.arange(self.channels, device="cpu")[:, None]
        read = images[0][(channels, *(place[:, None] for place in places))] * is_inside[:, None]
        terms = [self.by_rows(weights)[rows].flatten(1), read.flatten(1)]
        return terms if bias is None else [*terms, bias[rows]]

    def edge_kernel(self, region: Rectangle, order: Order) -> Microkernel | None:
        is_flat = len(self.axes) < 3 or self.axes[0].results == 1
        return MICROKERNELS["conv_direct"] if is_flat or region.columns == self.columns else None
