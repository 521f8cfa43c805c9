"""Pooling and resampling, across windows, widths and layouts."""

import math

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.ir.dtypes import short_name
from tests.fusing import Fused, compiled, fused, threads, values

DTYPES = [torch.float32, torch.float64, torch.bfloat16]


def with_ties_and_specials(*shape, dtype):
    x = torch.randint(-2, 3, shape).to(dtype)
    for special, share in ((math.nan, 0.02), (-math.inf, 0.3), (math.inf, 0.02), (-0.0, 0.2)):
        x[torch.rand(shape) < share] = special
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_pooling_at_every_width(dtype):
    def fn(x):
        windows = ((2, 2, 0), (3, 2, 1), ((1, 3), 1, (0, 1)))
        maxima = [F.max_pool2d(x, *window, return_indices=True) for window in windows]
        means = [F.avg_pool2d(x, *window) for window in windows]
        return maxima, means, F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)

    program = Fused(fn, values(2, 3, 11, 37, dtype=dtype), dynamic=True)
    for width in (*range(4, 37), 131):
        with threads(1 + width % 4):
            shape = (2, 5, 4 + width % 7, width)
            program.check(values(*shape, dtype=dtype))
            program.check(with_ties_and_specials(*shape, dtype=dtype))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_windows_that_reach_past_the_edge(layout):
    def fn(x):
        options = {"ceil_mode": True, "return_indices": True}
        return F.max_pool2d(x, 3, 2, **options), F.max_pool2d(x[:, :, 1:], 2, 3, 1, **options)

    fused(fn, with_ties_and_specials(2, 19, 12, 38, dtype=torch.float32).to(memory_format=layout))


def test_a_mean_that_underflows_is_the_zero_that_aten_gives():
    x = torch.zeros(2, 2, 8, 40)
    x[..., ::2, ::2] = -1e-45
    fused(lambda x: F.avg_pool2d(x, 2), x)
    fused(
        lambda x: F.avg_pool2d(x * 1, 2),
        x.to(memory_format=torch.channels_last),
        aten_calls=["avg_pool2d"],
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_resampling(layout):
    def fn(x):
        grown = [torch.ops.aten.upsample_nearest2d(x + 1, [5 * k, 19 * k]) for k in (2, 4)]
        return grown, F.pixel_shuffle(x.relu(), 2) * 2

    fused(fn, values(2, 12, 5, 19).to(memory_format=layout))


def test_a_factor_that_float32_does_not_hold_is_left_to_aten():
    def fn(x):
        return torch.ops.aten.upsample_nearest2d(x + 1, [15, 57])

    fused(fn, values(2, 3, 5, 19), aten_calls=["upsample_nearest2d"])


@pytest.mark.parametrize("mode", ["reflection", "replication"])
def test_padding_from_the_edges(mode):
    one, two = (getattr(torch.ops.aten, f"{mode}_pad{rank}d") for rank in (1, 2))

    def fn(x):
        return two(x, [1, 2, 3, 0]) * 2, one(x[0], [0, 3]) + 1, two(x.transpose(2, 3), [1] * 4) * 3

    program = Fused(fn, values(2, 3, 19, 37), dynamic=True)
    for width in (4, 5, 8, 9, 17, 130):
        program.check(values(3, 2, 4 + width % 7, width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_batch_norm_with_running_statistics_in_each_layout(dtype):
    def fn(planes, pixels, rows, mean, variance, gain, shift):
        return [
            F.batch_norm(x * 2, mean, variance.abs(), *parameters).relu()
            for x in (planes, pixels, rows)
            for parameters in ((gain, shift), ())
        ]

    for channels, side in ((17, 9), (301, 6)):
        planes = values(3, channels, side, side + 2, dtype=dtype)
        pixels = planes.contiguous(memory_format=torch.channels_last)
        rows = values(side * 5, channels, dtype=dtype)
        statistics = [values(channels, dtype=dtype) for _ in range(4)]
        with threads(1 + side % 4):
            graph = compiled(fn, planes, pixels, rows, *statistics)
        assert graph.aten_calls == ()
