"""The kernel that skips zeros gives the bits of the one that takes every term, or declines."""

import itertools
from dataclasses import replace

import pytest
import torch

from inductor_safe.kernels.conv.problem import Convolution, Window
from inductor_safe.kernels.family import Stage
from inductor_safe.kernels.orders.order import Blocking, Order
from inductor_safe.kernels.registry import MICROKERNELS
from inductor_safe.tensors.bits import same_bits
from tests.fusing import threads
from tests.kernels.planting import needs_avx2, problem_of, recipe_for, run
from tools.sweep_products import launched

pytestmark = needs_avx2

NAMES = ("conv_sparse", "conv_sparse_packed")
# Images, filters, stride, padding and dilation.
SHAPES = [
    ((2, 32, 19, 23), (70, 32, 3, 3), (1, 1), (1, 1), (1, 1)),
    ((5, 48, 4, 5), (16, 48, 5, 3), (2, 1), (4, 0), (1, 2)),
    ((1, 16, 3, 700), (33, 16, 2, 3), (1, 3), (0, 2), (1, 1)),
    ((1, 203, 17, 30), (130, 203, 1, 1), (1, 1), (0, 0), (1, 1)),
    ((2, 40, 9, 11), (50, 40, 1, 1), (2, 2), (0, 0), (1, 1)),
    ((2, 48, 20, 21), (3 * 70, 16, 3, 3), (1, 1), (1, 1), (1, 1)),
    ((1, 3, 30, 30), (20, 3, 7, 7), (2, 2), (3, 3), (1, 1)),
    ((2, 32, 500), (24, 32, 4), (2,), (5,), (3,)),
]
ORDERS = [
    Order(Blocking(144), channels_at_once=16, bias="first block"),
    Order(channels_at_once=32, bias="start"),
    Order(Blocking(80), bias="end"),
]


def check_sparse_convolutions():
    torch.manual_seed(0)
    for (images, filters, *window), is_last in itertools.product(SHAPES, (False, True)):
        given = [(torch.randn(images) - 0.8).relu(), torch.randn(filters), torch.randn(filters[0])]
        if is_last:
            given[:2] = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in given[:2])
        problem = problem_of(Convolution, *given, options=Window(*window, images[1] // filters[1]))
        for order in ORDERS:
            assert MICROKERNELS["conv_sparse"].applies(problem, order)
            expected = run(problem, given, order)
            for name in NAMES:
                actual = run(problem, given, Stage(name, order))
                assert same_bits(actual, expected), (name, images, is_last, order)


@pytest.mark.parametrize("count", [1, 5])
def test_skipping_zeros_changes_no_bit(count):
    with threads(count):
        check_sparse_convolutions()


def pointwise(images, weights, name):
    problem = problem_of(Convolution, images, weights, None, options=Window((1,), (0,), (1,), 1))
    return problem, recipe_for(problem, Stage(name, Order()))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("name", NAMES)
def test_a_weight_that_is_not_finite_is_declined_although_it_meets_only_zeros(name, value):
    images = torch.rand(1, 200, 9) + 1
    images[:, [0, 199]] = 0
    for place in ((0, 0), (69, 199)):
        weights = torch.rand(70, 200, 1)
        problem, recipe = pointwise(images, weights, name)
        assert launched(problem, recipe, (images, weights, None)) is not None
        weights[place] = value
        assert launched(problem, recipe, (images, weights, None)) is None


@pytest.mark.parametrize("value", [torch.nan, 1e-40])
@pytest.mark.parametrize("name", NAMES)
def test_a_nan_or_a_denormal_is_no_zero(name, value):
    images, weights = torch.zeros(1, 16, 9), torch.full((16, 16, 1), 1e30)
    images[0, 7] = value
    problem, _ = pointwise(images, weights, name)
    assert (run(problem, (images, weights, None), Stage(name, Order())) != 0).all()


@pytest.mark.parametrize("name", NAMES)
def test_a_sum_of_skipped_terms_is_in_doubt_until_eager_is_known_to_give_plus_zero(name):
    given = (torch.zeros(1, 16, 9), torch.randn(16, 16, 1), None)
    problem, recipe = pointwise(*given[:2], name)
    assert problem.adds_zeros and launched(problem, recipe, given) is None
    (zeros,) = launched(problem, replace(recipe, positive_zeros=True), given)
    assert same_bits(zeros, torch.zeros(1, 16, 9))
