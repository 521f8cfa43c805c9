"""Transposed convolutions, and the gradient of a convolution's images."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

from inductor_safe.kernels import frozen
from inductor_safe.kernels.conv.problem import Convolution, Window
from inductor_safe.kernels.conv.transposed import InputGradient, TransposedConvolution
from inductor_safe.kernels.family import Stage
from inductor_safe.kernels.orders.order import Order
from inductor_safe.tensors.bits import same_bits
from tests.kernels.planting import (
    is_confirmed,
    needs_avx2,
    plant_eager,
    problem_of,
    recipe_for,
    run,
)
from tests.kernels.test_sites import ENGINES, check, compiled
from tests.tuning import counting_calls, never_wait
from tools.sweep_products import launched

pytestmark = needs_avx2

# Images, weights, stride, padding, dilation and output padding.
SHAPES = [
    ((2, 32, 9, 11), (32, 70, 3, 3), (1, 1), (1, 0), (1, 2), (0, 0)),
    ((4, 16, 5, 4), (16, 20, 4, 3), (2, 3), (1, 3), (1, 1), (1, 2)),
    ((1, 20, 7, 150), (20, 16, 1, 1), (2, 2), (0, 0), (1, 1), (1, 0)),
    ((1, 16, 3, 5), (16, 16, 1, 1), (1, 1), (0, 0), (2, 2), (1, 1)),
    ((2, 16, 300), (16, 33, 5), (3,), (7,), (2,), (1,)),
]


def whole_numbers(*sizes):
    """They have one sum in any order."""
    return torch.randint(1, 9, sizes).float()


def check_transposed_convolutions():
    for (images, weights, *steps, more), is_last in itertools.product(SHAPES, (False, True)):
        given = [whole_numbers(*images), whole_numbers(*weights), whole_numbers(weights[1])]
        if is_last:
            given[:2] = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in given[:2])
        problem = problem_of(TransposedConvolution, *given, options=Window(*steps, 1, more))
        order = Order(channels_at_once=16, reverses_taps=is_last, bias="start")
        for name in ("conv_sparse", "conv_sparse_packed"):
            actual = run(problem, given, Stage(name, order))
            assert same_bits(actual, problem.result_of(given)), (images, is_last, name)


def test_they_read_the_right_places():
    check_transposed_convolutions()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("reverses_taps", [False, True])
def test_the_turn_of_the_taps_is_found_and_another_is_refused(monkeypatch, stride, reverses_taps):
    window = Window((stride, stride), (1, 1), (1, 1), 1)
    given = (torch.ones(1, 32, 7, 7), torch.ones(32, 16, 5, 5), None)
    images = torch.ones(1, 16, *[6 * stride + 3] * 2)
    problem = problem_of(InputGradient, *given, images, options=window)
    order = Order(channels_at_once=16, reverses_taps=reverses_taps)
    plant_eager(monkeypatch, InputGradient, lambda _: [Stage("conv_sparse", order)])
    assert problem.trial([]).identify() == order
    assert is_confirmed(problem, order, "conv_sparse")
    for rival in (replace(order, reverses_taps=not reverses_taps), Order(channels_at_once=32)):
        assert not is_confirmed(problem, rival, "conv_sparse")


@pytest.mark.quick
def test_no_results_and_a_wide_spread_are_left_to_aten():
    given = (torch.ones(2, 32, 2, 9), torch.ones(32, 32, 3, 3), None)
    for stride, padding, words in ((1, 2, "no results"), (3, 0, "too many zeros")):
        window = Window((stride, stride), (padding, 0), (1, 1), 1, (0, 0))
        assert words in problem_of(TransposedConvolution, *given, options=window).obstacle()


def test_each_way_to_use_a_frozen_weight_has_a_packed_copy_of_its_own():
    weights, plain = whole_numbers(64, 16, 3, 3), Window((1, 1), (1, 1), (1, 1), 1)
    uses = [(Convolution, 16, plain), (Convolution, 32, plain._replace(groups=2))]
    uses += [(TransposedConvolution, 64, plain._replace(output_padding=(0, 0)))]
    for family, channels, window in uses * 2:
        given = (whole_numbers(1, channels, 6, 6), weights, None)
        problem = problem_of(family, *given, options=window)
        recipe = recipe_for(problem, Stage("conv_sparse_packed", Order()))
        assert same_bits(launched(problem, recipe, given)[0], problem.result_of(given))
    assert len(frozen.copies_of(weights)) == 3


@ENGINES
@pytest.mark.usefixtures("tuned")
def test_a_training_step_takes_both_while_sizes_change(engine, monkeypatch):
    never_wait(monkeypatch)
    layers = (nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(32, 16, 3, padding=1))
    model = nn.Sequential(*layers)
    run = compiled(model, dynamic=True, engine=engine)

    def step(run):
        y = run(x)
        return y, torch.autograd.grad((y * y).sum(), [x, *model.parameters()])

    for side in (14, 17):
        x = torch.randn(2, 16, side, side + 1, requires_grad=True)
        for _ in range(2):
            check(lambda: step(run), lambda: step(model))
        with counting_calls() as calls:
            step(run)
        assert len(calls.ours) == 3 and not calls.atens
