"""Padding hides some terms of a convolution. Another order must show there all the same."""

from dataclasses import replace

import pytest
import torch

from inductor_safe.engines.native.products import tuning
from inductor_safe.engines.native.products.launch import Method
from inductor_safe.engines.native.products.problems import Placement, Problem, Window, by_aten
from inductor_safe.engines.native.products.recipes import Recipe, runner
from inductor_safe.engines.native.products.summation import Order
from inductor_safe.host import environment
from tests.engines.native.products.planting import plant_eager
from tools.sweep_products import finished

pytestmark = pytest.mark.skipif(environment.register_bytes() < 32, reason="the kernels need AVX2")


def padded_convolution(dtype, channels, kernel, padding):
    given = [torch.ones(shape) for shape in ((3, channels, *kernel), (1, channels, 6, 7))]
    window = Window((1, 1), padding, (1, 1), 1)
    problem = Problem(dtype, *map(Placement.of, given), None, window, False, 2, ())
    return problem, Placement.of(by_aten(window, *given, None))


@pytest.mark.parametrize(("channels", "kernel"), [(17, (3, 3)), (3, (5, 5))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_order_shows_at_the_border_of_a_convolution(monkeypatch, dtype, channels, kernel):
    problem, out = padded_convolution(dtype, channels, kernel, (kernel[0] // 2,) * 2)
    one_chain = Order((channels * problem.taps,))
    plant_eager(monkeypatch, problem, Recipe(out, Method(), one_chain))
    bench = tuning.ProductBench(problem, out)
    for rival in (replace(one_chain, channels_at_once=8), replace(one_chain, lanes=4)):
        assert finished(bench.wrong_results(runner(problem, Recipe(out, Method(), rival)))).all()


def test_a_16_bit_border_that_hides_its_order_is_left_to_aten():
    assert padded_convolution(torch.float16, 3, (3, 3), (0, 0))[0].obstacle() is None
    assert padded_convolution(torch.float16, 4, (3, 3), (1, 1))[0].obstacle() is None
    assert "so few terms" in padded_convolution(torch.float16, 3, (3, 3), (1, 1))[0].obstacle()
    assert "one channel" in padded_convolution(torch.float16, 1, (5, 5), (1, 1))[0].obstacle()
    assert padded_convolution(torch.float32, 1, (3, 3), (1, 1))[0].obstacle() is None
