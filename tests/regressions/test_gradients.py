"""Backward passes."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


def _leaf(*shape):
    return torch.randint(-9, 10, shape).float().requires_grad_()


@case("pytorch#198119", only_aten=True)
def test_average_pool_gradient_of_an_overhanging_window():
    """With ceil_mode, the last window's gradient was divided by too much."""
    return lambda x: F.avg_pool1d(x, 4, 4, ceil_mode=True), (_leaf(1, 2, 38),)


@case("pytorch#180164")
def test_slice_scatter_gradient_under_a_sum():
    """The base's gradient was zeroed (reported for GPUs; also #183898)."""
    return lambda x, y: x.slice_scatter(y, 1, 0, 3).sum(1), (_leaf(2, 7, 37), _leaf(2, 3, 37))


@case("pytorch#186799")
def test_amin_gradient_finds_a_recomputed_minimum():
    """Backward recomputed atan2 with other bits and lost track of the minimum."""
    return lambda a, b: a.atan2(b).amin(0), tuple(torch.randn(5, 37).requires_grad_() for _ in "ab")


@case("pytorch#186799")
def test_amax_gradient_of_a_half_sum_is_finite():
    """Backward compared an unrounded sum with its rounded maximum."""
    return lambda a, b: (a + b).amax(0), tuple(
        torch.randn(5, 37).half().requires_grad_() for _ in "ab"
    )


@case("pytorch#185472")
def test_hardtanh_gradient_at_a_bfloat16_bound():
    """The gradient at the rounded bound differed (reported for GPUs)."""
    return lambda x: F.hardtanh(x, -0.9, 0.9), (torch.full((37,), 0.9).bfloat16().requires_grad_(),)


@case("pytorch#136662")
def test_functional_gradient_through_column_updates():
    """torch.func.grad over in-place column updates was wrong."""

    def loss(x):
        out = torch.zeros_like(x)
        out[:, 0] += x[:, 2].abs()
        out[:, 1] += x[:, 2] * 3
        return out.sum()

    return lambda x: torch.func.grad(loss)(x), (torch.randn(37, 3),)


@case("pytorch#100348")
def test_a_result_and_its_detached_twin():
    """Returning a value with its detached twin detached both."""

    def fn(x):
        doubled = x * 2
        return doubled, doubled.detach()

    return fn, (_leaf(37),)
