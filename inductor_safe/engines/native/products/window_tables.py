"""The tables that tell a convolution's kernel where each tap reads. See product_plan.h."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_safe.engines.native.products.problems import SPARE_PLACES, Problem, Window
from inductor_safe.host.plain_eager import plain_eager


def tables(problem: Problem, lanes: int) -> tuple[Tensor, Tensor]:
    """The places and the runs."""
    assert problem.window
    images, window = problem.right, problem.window._replace(groups=1)
    return _tables(images.sizes[2:], images.strides[2:], problem.left.sizes[2:], window, lanes)


@functools.lru_cache(maxsize=64)
def _tables(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    kernel: tuple[int, ...],
    window: Window,
    lanes: int,
) -> tuple[Tensor, Tensor]:
    with plain_eager():
        offsets = torch.zeros((), dtype=torch.int32, device="cpu")
        for size, stride in zip(sizes, strides, strict=True):
            offsets = offsets[..., None] + _count(size) * stride
        end = int(offsets.max()) + 1
        offsets = F.pad(offsets, [side for side in window.padding[::-1] for _ in "ab"], value=-1)
        for d, (taps, gap) in enumerate(zip(kernel, window.dilation, strict=True)):
            offsets = offsets.unfold(d, (taps - 1) * gap + 1, window.stride[d])[..., ::gap]
        rank = len(sizes)
        by_tap = offsets.permute(*range(rank, 2 * rank), *range(rank))
        places = F.pad(by_tap.reshape(math.prod(kernel), -1), (0, SPARE_PLACES), value=-1)
        return places.contiguous(), _runs(places, lanes, end)


def _runs(places: Tensor, lanes: int, end: int) -> Tensor:
    vectors = places.unfold(1, lanes, lanes).transpose(0, 1)
    is_inside, starts = vectors >= 0, vectors - _count(lanes)
    start = torch.where(is_inside, starts, -lanes).amax(-1, keepdim=True)
    is_run = ((starts == start) | ~is_inside).all(-1, keepdim=True) & (start + lanes <= end)
    inside = (is_inside * 2 ** _count(lanes)).sum(-1, keepdim=True)
    return torch.cat([torch.where(is_run, start, -1), inside], -1).int().contiguous()


def _count(length: int) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device="cpu")
