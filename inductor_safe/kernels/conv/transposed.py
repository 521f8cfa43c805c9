"""Transposed convolutions, of which the gradient of a convolution's images is one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_safe.kernels.conv.problem import Axis, Convolution, Window, window_of
from inductor_safe.kernels.family import Match
from inductor_safe.kernels.orders.candidates import by_channels
from inductor_safe.kernels.orders.order import Order
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.sums import Rectangle

aten = torch.ops.aten

ONLY_IMAGES = (True, False, False)
_MOST_SPREAD = 4


class TransposedConvolution(Convolution):
    is_transposed = True

    @classmethod
    def match(cls, node: Node) -> Match | None:
        args: Any = node.args
        if node.target is not aten.convolution.default or len(args) != 9 or not args[6]:
            return None
        return _ungrouped(args[:3], window_of(args[0], args[1], args[3:]))

    @staticmethod
    def takes(dtypes: Sequence[torch.dtype]) -> bool:
        return set(dtypes) == {torch.float32}

    @staticmethod
    def reference(options: Window, *operands: Any) -> Any:
        return aten.convolution(*operands, *options[:3], True, options.output_padding, 1)

    @staticmethod
    def by_rows(weights: Tensor) -> Tensor:
        return weights.transpose(0, 1)

    @functools.cached_property
    def filters(self) -> Placement:
        sizes, strides = ((x[1], x[0], *x[2:]) for x in (self.second.sizes, self.second.strides))
        return self.second._replace(sizes=sizes, strides=strides)

    @functools.cached_property
    def axes(self) -> list[Axis]:
        images, weights, axes = self.first, self.second, []
        for d, (stride, padding, dilation) in enumerate(zip(*self.options[:3], strict=True), 2):
            size, taps = images.sizes[d], weights.sizes[d]
            reach = (taps - 1) * dilation
            results = self._length(d, (size - 1) * stride + reach + 1 - 2 * padding)
            places = (images.steps[d], weights.steps[d])
            axes.append(
                Axis(size, results, taps, 1, reach - padding, dilation, *places, True, stride)
            )
        return axes

    def _length(self, dimension: int, least: int) -> int:
        return least + self.options.output_padding[dimension - 2]

    @property
    def work(self) -> int:
        return self.first.sizes[0] * math.prod(self.first.sizes[2:]) * self.second.numel

    def obstacle(self) -> str | None:
        if not self.fits_blocks:
            return "it is transposed, and has three axes, few output channels or a large filter"
        if math.prod(self.options.stride) > _MOST_SPREAD:
            return "it is transposed, and its stride would put too many zeros between the pixels"
        return super().obstacle()

    def candidates(self) -> Iterator[Order]:
        """Where a pixel meets one tap, all are alike, and one in whole vectors can skip zeros."""
        forwards = sorted(by_channels(self.terms, self.taps), key=lambda x: x.channels_at_once % 16)
        backwards = (replace(order, reverses_taps=True) for order in forwards)
        return itertools.chain(forwards, backwards, super().candidates())

    def edge_kernel(self, region: Rectangle, order: Order) -> None:
        return None


class InputGradient(TransposedConvolution):
    """The operands are the results' gradient, the weights, no bias, and the images.

    Only the layout of the images matters. `selection/input_gradients.py` makes such calls.
    """

    returns_tuple = True

    @classmethod
    def match(cls, node: Node) -> Match | None:
        args: Any = node.args
        if node.target is not aten.convolution_backward.default or len(args) != 11 or args[7]:
            return None
        window = window_of(args[1], args[2], args[4:10])
        if not window or tuple(args[10]) != ONLY_IMAGES:
            return None
        return _ungrouped((args[0], args[2], None, args[1]), window._replace(output_padding=()))

    @staticmethod
    def reference(options: Window, *operands: Any) -> Any:
        gradient, weights, _, images = operands
        window = (*options[:3], False, (0,) * len(options.stride), 1)
        return aten.convolution_backward(gradient, images, weights, None, *window, ONLY_IMAGES)[:1]

    def _length(self, dimension: int, least: int) -> int:
        assert self.operands[3]
        return self.operands[3].sizes[dimension]


def _ungrouped(operands: tuple[Node | None, ...], window: Window | None) -> Match | None:
    return Match(operands, window) if window and window.groups == 1 else None
