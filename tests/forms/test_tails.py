"""Ops whose bits depend on where ATen's vector loop ends."""

import pytest
import torch
import torch.nn.functional as F

from tests.fusing import Fused, fused, threads


def positional(x, y):
    zeros = (x * 0, y * 0)
    return (
        x.sigmoid(),
        F.silu(y),
        F.gelu(x, approximate="tanh"),
        x.abs() ** 1.7,
        torch.maximum(*zeros),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_width_on_one_to_four_threads(dtype):
    def halves(x):
        return x[:, :-1], x[:, 1:]

    def make(rows, width):
        return torch.randn(rows, width + 1, dtype=dtype) * 4

    program = Fused(lambda x: positional(*halves(x)), make(5, 77), dynamic=True)
    for width in range(2, 140):
        program.check(make(3, width))
    for count in (1, 2, 3, 4):
        with threads(count):
            for rows, width in ((2, 8193), (3, 10923), (701, 47), (2, 65551), (997, 133)):
                program.check(make(rows, width))


def test_the_tail_really_differs_from_the_body():
    x = torch.randn(4096) * 4
    is_vectorised = torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    assert torch.equal(x.sigmoid(), x.repeat_interleave(2)[::2].sigmoid()) != is_vectorised


@pytest.mark.quick
def test_position_is_the_ops_own_when_a_view_of_it_is_read():
    def fn(x):
        return x.sigmoid()[1:, 3:] * 2, F.silu(x).flip(1) + 1, (x + 1).sigmoid().t().contiguous()

    fused(fn, torch.randn(37, 101))


def test_broadcast_and_strided_operands_take_atens_other_loops():
    def fn(a, b):
        pairs = ((a, b[:, :1]), (a[:, :1], b), (a[:, ::2], b[:, ::2]), (a.t(), b.t()), (a, b[0]))
        return [torch.minimum(x, y) for x, y in pairs]

    fused(fn, *(torch.randn(45, 45) * 0 for _ in range(2)))


def test_bfloat16_tails():
    fused(
        lambda x, y: (x.rsqrt(), torch.add(x, y, alpha=0.3)),
        *torch.rand(2, 99, 63).bfloat16()[..., 1:],
    )
