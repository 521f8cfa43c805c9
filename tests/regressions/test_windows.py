"""Pooling and resizing."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


@case("pytorch#198201", only_aten=True)
def test_nearest_resize_leaves_an_unchanged_axis_alone():
    """An axis whose size did not change was resampled."""
    return lambda x: F.interpolate(x, scale_factor=(1.2, 1.5)), (torch.randn(1, 2, 4, 38),)


@case("pytorch#93262", only_aten=True)
def test_bilinear_resize_of_floats():
    """Bilinear resizing sampled other pixels."""
    return lambda x: [F.interpolate(x, size=n, mode="bilinear") for n in (1, 19)], (
        torch.rand(1, 2, 7, 10),
    )


@case("pytorch#197434", only_aten=True)
def test_adaptive_max_pool_indices_of_a_transposed_input():
    """Pooling indices were wrong for a transposed input."""
    return lambda x: F.adaptive_max_pool2d(x, 2, return_indices=True), (
        torch.randn(1, 3, 12, 12).mT,
    )
