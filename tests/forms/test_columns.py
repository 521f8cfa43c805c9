"""Reductions over outer dimensions: those whose elements use them, and those in layers."""

import math

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.ir.dtypes import FULL_FLOATS, short_name
from inductor_safe.selfcheck.samples import cancelling
from tests.fusing import Fused, fused, threads, values

aten = torch.ops.aten

COLUMNS = (2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67, 130, 1030, 2100)


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_softmax_of_columns_on_one_to_four_threads(dtype):
    def fn(x, grad):
        y = x * 0.5
        logs = y.log_softmax(1)
        back = aten._log_softmax_backward_data(grad, logs, 1, dtype)
        return y.softmax(1) + 1, logs, back, y.logsumexp(1)

    examples = [values(3, 5, 77, dtype=dtype) for _ in range(2)]
    program = Fused(fn, *examples, dynamic=True)
    assert len(program.kernels) == 1
    for count in (1, 2, 3, 4):
        with threads(count):
            for columns in COLUMNS:
                for outer, rows in ((2, 3), (3, 21), (5, 70), (2, 40000 // columns)):
                    program.check(*(values(outer, rows, columns, dtype=dtype) for _ in range(2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=short_name)
def test_elements_use_their_columns_results_in_the_same_kernel(dtype):
    def fn(x, gain):
        centred = x - x.mean(1, keepdim=True)
        scale = (centred * centred).sum(1, keepdim=True).sqrt()
        return centred / scale * gain, x == x.amax(1, keepdim=True)

    program = Fused(fn, values(3, 5, 77, dtype=dtype), values(5, 1, dtype=dtype), dynamic=True)
    assert len(program.kernels) == 1
    for count in (1, 2, 3, 4):
        with threads(count):
            for columns in COLUMNS:
                for outer, rows in ((2, 3), (3, 70), (2, 40000 // columns)):
                    x = cancelling((outer, rows, columns), 1, dtype)
                    program.check(x, values(rows, 1, dtype=dtype))


def test_long_columns_are_read_twice_rather_than_held():
    assert fused(lambda x: x - x.mean(0), values(2000, 40)) == [["mean"], ["sub"]]
    fused(lambda x: (x * 2).softmax(0), values(2000, 40), aten_calls=["_softmax"])


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_norms_of_columns_and_of_rows(dtype):
    def fn(x):
        orders = (1, 2, math.inf, -math.inf)
        return F.normalize(x, dim=1), [x.norm(order, dim) for order in orders for dim in (1, 2)]

    program = Fused(fn, values(3, 5, 77, dtype=dtype), dynamic=True)
    for count in (1, 3):
        with threads(count):
            for columns in (*COLUMNS, 40000):
                program.check(values(2, 9, columns, dtype=dtype))
            program.check(values(2, 40000, 9, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=short_name)
def test_positions_in_columns(dtype):
    def fn(x):
        return x.argmax(1), x.argmin(1), x.max(1), x.count_nonzero(1)

    program = Fused(fn, values(3, 5, 77, dtype=dtype), dynamic=True)
    for columns in COLUMNS:
        ties = torch.randint(-2, 3, (3, 19, columns)).to(dtype)
        if dtype.is_floating_point:
            for special in (math.nan, math.inf, -math.inf):
                ties[torch.rand(ties.shape) < 0.02] = special
        program.check(ties)


def test_nans_and_infinities_in_columns():
    x = values(4, 9, 37)
    x[torch.rand(x.shape) < 0.02], x[1, :, ::5], x[2, 3, ::7] = math.nan, -math.inf, math.inf

    def fn(x):
        norms = [x.norm(order, 1) for order in (1, 2, math.inf, -math.inf)]
        return x.softmax(1), x.log_softmax(1), aten._safe_softmax(x, 1), x.nansum(1), norms

    fused(fn, x)


@pytest.mark.parametrize("dtype", FULL_FLOATS, ids=short_name)
def test_sums_per_channel_on_one_to_four_threads(dtype):
    def fn(x):
        y = x * 2
        return y, y.sum((0, 2)), x.mean((0, 2), keepdim=True), (x > 0).sum((0, 2))

    program = Fused(fn, values(3, 5, 77, dtype=dtype), dynamic=True)
    assert len(program.kernels) == 1
    for count in (1, 2, 3, 4):
        with threads(count):
            for length in (*COLUMNS, 4, 5, 40000):
                for layers, channels in ((2, 2), (19, 3), (5, 67)):
                    program.check(values(layers, channels, length, dtype=dtype))


def test_sums_per_channel_in_other_layouts():
    def fn(x):
        turned = x.permute(1, 0, 2, 4, 3)
        return x.sum((0, 1, 4)), x.sum((0, 3, 4)), turned.sum((1, 3, 4)), x.bfloat16().mean((0, 4))

    fused(fn, values(3, 5, 7, 9, 37))


def test_a_16_bit_sum_per_channel_is_left_to_aten():
    fused(lambda x: (x + 1).sum((0, 2)), values(9, 5, 37, dtype=torch.half), aten_calls=["sum"])
