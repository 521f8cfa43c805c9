"""Operands of different dtypes, Python numbers, and one-element tensors."""

import itertools
import math

import pytest
import torch

from inductor_safe.ir.dtypes import ALL, HALF_FLOATS, short_name
from inductor_safe.selfcheck.samples import sample
from tests.fusing import compiled, fused, short_names


def hard(dtype, operand=0, count=1003):
    return sample("hard", dtype, count, operand)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.uint8], ids=short_name)
def test_comparisons_and_arithmetic_across_dtypes(dtype):
    def fn(x, *others):
        return [(x < y, x == y[5], x * y, x + y[7], x * y[9]) for y in others]

    fused(fn, hard(dtype), *(hard(other, 1) for other in ALL))


@pytest.mark.quick
def test_numbers_are_rounded_where_eager_rounds_them():
    numbers = (0.1, 3, 70000.0, 1e-8, -0.0, 2**24 + 1, math.inf)

    def fn(*tensors):
        pairs = itertools.product(tensors, numbers)
        return [(x + c, c - x, x * c, x / c, c / x, x > c, x == c) for x, c in pairs]

    fused(fn, *map(hard, HALF_FLOATS))


def test_integers_compare_with_numbers_outside_their_range():
    def fn(*tensors):
        return [(x == c, x < c) for x in tensors for c in (300, -1, 2**40, 0.5, True)]

    fused(fn, *map(hard, (torch.uint8, torch.int8, torch.int32, torch.bool)))


@pytest.mark.quick
def test_bool_casts_keep_nan_and_denormals_and_drop_both_zeros():
    x = torch.tensor([math.nan, 0.0, -0.0, 1e-45, -math.inf] * 7)
    fused(lambda x: (x.bool(), x.double().bool(), ~x.bool() | (x != 0)), x)
    assert x.bool()[:5].tolist() == [True, False, False, True, True]


@pytest.mark.parametrize("length", [1, 31, 32, 33, 200])
def test_logic_on_masks_alone(length):
    a, b = (hard(torch.bool, k, 5 * length).view(5, length) for k in range(2))
    fused(lambda a, b: (a & ~b) ^ b[:, :1] | a[0], a, b)


def test_a_number_that_does_not_fit_raises_as_in_eager():
    fn = torch.compile(lambda x: (x + 1).masked_fill(x > 0, 1e10) * 2, backend="inductor_safe")
    with pytest.raises(RuntimeError, match="overflow"):
        fn(torch.ones(9, dtype=torch.float16))


def test_ops_that_see_a_nans_sign_get_atens_nans():
    x = torch.tensor([0.0, math.inf, math.nan, -math.nan] * 9).bfloat16()
    graph = compiled(lambda x: (torch.signbit(x * 0 + 1), (x + 2).relu() * 3), x)
    assert short_names(call.op for call in graph.aten_calls) == ["mul", "add", "signbit"]
    assert [short_names(kernel.ops) for kernel in graph.kernels] == [["add", "relu", "mul"]]


def test_subtracting_with_an_alpha_of_zero_keeps_the_sign_of_zero():
    def fn(x, y):
        return [op(x, y, alpha=zero) for op in (torch.sub, torch.rsub) for zero in (0, 0.0, -0.0)]

    fused(fn, *(sample("zeros", torch.float32, 99, operand) for operand in (0, 1)))
