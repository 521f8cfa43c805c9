"""Loops on bytes and on pairs of bfloat16, and the shuffles for a few channels."""

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.ir.dtypes import short_name
from tests.fusing import Fused, hard, values

LENGTHS = (2, 31, 32, 33, 63, 64, 65, 97, 300, 1025)


def text_of(program):
    return "".join(kernel.text for kernel in program.program.wrapper.kernels)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def test_uint8_wraps_and_compares_in_lanes_of_one_byte():
    def fn(a, b, keep):
        near = torch.maximum(a, b) - torch.minimum(a, b) < 140
        mixed = torch.where(near ^ keep, a * b + 200, ~a & b[:, :1]).clamp(3, 250)
        return mixed, (a + b).bool(), near + F.pad(-a, (1, 0), value=7)[:, :-1].roll(1, 1)

    def inputs(length):
        return pixels(9, length), pixels(9, length), pixels(length) > 99

    program = Fused(fn, *inputs(77), dynamic=True)
    assert "store_bytes(" in text_of(program) and "store(" not in text_of(program)
    for length in LENGTHS:
        program.check(*inputs(length))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a.int() + b > 200,
        lambda a, b: a.int() < 300,
        lambda a, b: (a.int() * b * 64).bool(),
        lambda a, b: a.to(torch.int8) < 5,
    ],
)
def test_a_value_that_needs_more_than_a_byte_keeps_its_lane(fn):
    program = Fused(fn, *(args := (pixels(999), pixels(999))))
    assert "_bytes" not in text_of(program)
    program.check(*args)


@pytest.mark.parametrize("in_place", [False, True])
def test_bfloat16_in_pairs(in_place):
    def fn(x, gate, scale):
        y = torch.where(x > gate, x * gate, x / 3).relu() * scale.float()[:, None]
        return x.copy_(y.bfloat16() + x) if in_place else y.bfloat16() - x

    def inputs(make, length):
        shapes = ((67, length), (length,), (67,))
        return [make(*shape, dtype=torch.bfloat16) for shape in shapes]

    program = Fused(fn, *inputs(values, 301), dynamic=True)
    assert "store_pairs(" in text_of(program)
    for length in LENGTHS:
        program.check(*inputs(values, length))
        program.check(*inputs(hard, length))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=short_name)
def test_values_for_each_channel_and_each_pixel(dtype):
    def fn(alpha, *images):
        return [x * alpha[:, None] + x[1] - x.flip(0) * x * x.roll(1, 0) for x in images]

    images = [(values(1001, channels) * 9).to(dtype) for channels in (2, 3, 5, 7)]
    program = Fused(fn, alpha := (values(1001) * 9).to(dtype), *images)
    assert all(f"load_periodic<7, {kind}," in text_of(program) for kind in ("true", "false"))
    program.check(alpha, *images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.uint8])
def test_channels_are_interleaved_by_shuffles(dtype):
    def fn(x):
        return [torch.stack([x + k for k in range(channels)], -1) for channels in (2, 3, 4)]

    program = Fused(fn, pixels(77).to(dtype), dynamic=True)
    assert all(f"store_every<{step}>" in text_of(program) for step in (2, 3, 4))
    for length in LENGTHS:
        program.check(pixels(length).to(dtype))
