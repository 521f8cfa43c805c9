"""Random numbers under one seed."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


@case("pytorch#142853")
def test_channel_dropout_draws_the_same_mask():
    """Channel dropout differed even with fallback_random."""
    return lambda x: F.dropout2d(x, 0.5), (torch.randn(2, 37, 3, 3),)


@case("pytorch#177652", only_aten=True)
def test_randn_like_of_a_transposed_tensor():
    """randn_like took the path for contiguous tensors and drew other numbers."""
    return lambda x: torch.randn_like(x), (torch.zeros(37, 3).T,)


@case("pytorch#143431")
def test_an_unused_draw_still_advances_the_generator():
    """A draw used only for its shape was removed."""
    return lambda x: x + torch.rand(torch.rand(37).shape), (torch.zeros(37),)


@case("pytorch#183249", only_aten=True)
def test_fractional_max_pool_draws_the_same_regions():
    """Fractional pooling chose other regions."""
    return lambda x: F.fractional_max_pool2d(x, 2, output_size=5), (torch.randn(1, 3, 13, 13),)
