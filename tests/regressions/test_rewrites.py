"""Graph patterns that Inductor swaps for others, and values baked into a graph."""

import torch

from tests.regressions.harness import case


def _qkv(*shape):
    return tuple(torch.randn(*shape) for _ in range(3))


@case("pytorch#196468")
def test_attention_softmax_keeps_its_axis():
    """Attention fusion ignored which axis the softmax was over."""
    return lambda q, k, v: (q @ k.transpose(-2, -1)).div(4.0).softmax(1) @ v, _qkv(2, 3, 5, 8)


@case("pytorch#195320")
def test_attention_keeps_an_unusual_key_permutation():
    """Attention fusion took any permutation of the keys for a transpose."""
    return lambda q, k, v: (q @ k.permute(1, 0, 2, 3)).mul(0.5).softmax(-1) @ v, _qkv(4, 4, 8, 8)


@case("pytorch#100318")
def test_attention_with_a_fully_masked_row():
    """Attention fusion changed what a fully masked row gives."""

    def fn(q, k, v, bias):
        return (q @ k.transpose(-2, -1) / 4.0 + bias).softmax(-1) @ v

    return fn, (*_qkv(2, 2, 8, 16), torch.full((8, 8), float("-inf")).triu())


@case("pytorch#161150")
def test_softmax_sees_a_product_that_overflows():
    """The scale was moved past softmax's maximum, which hid an overflow (also #163932)."""
    return lambda x, s: (x * s).softmax(1), (torch.randn(3, 37) * 1e25, torch.tensor([-1e20]))


@case("pytorch#167313")
def test_addmm_keeps_alpha_and_beta_before_an_activation():
    """Unfusing addmm dropped alpha and beta (reported for GPUs)."""
    args = tuple(torch.randint(-4, 5, s).float() for s in ((37,), (5, 3), (3, 37)))
    return lambda c, a, b: torch.addmm(c, a, b, alpha=0.25, beta=2).abs(), args


@case("pytorch#189518")
def test_cumsum_of_a_constant_keeps_its_dtype():
    """The closed form for a cumsum of a constant ignored dtype= (also #109925)."""
    return lambda x: x * torch.ones(2, 37, dtype=torch.bool).cumsum(1, dtype=x.dtype), (
        torch.ones(37).half(),
    )


@case("pytorch#194976")
def test_clamp_follows_a_changing_python_float():
    """A float argument that had turned dynamic kept a stale value."""

    def fn(x, bound):
        a, b = x.chunk(2, -1)
        return a.clamp(max=bound) * b.clamp(-bound, bound)

    return fn, [(torch.randn(2, 74) * 4, bound) for bound in (0.5, 1.5, 2.5, 3.5)]


@case("pytorch#178096", only_aten=True)
def test_batch_norm_next_to_convolutions():
    """Evaluation-mode batch norm next to a convolution drifted (reported for GPUs)."""
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(5), torch.nn.Conv2d(5, 7, 3)).eval()
    model[0].running_mean.normal_()
    model[0].running_var.uniform_(0.5, 2)
    return model.requires_grad_(False), (torch.randn(2, 5, 9, 11),)
