"""Input that eager refuses."""

import torch
import torch.nn.functional as F

from tests.regressions.harness import case


def _indices(bad):
    at = torch.randint(5, (37,))
    at[20] = bad
    return at


@case("pytorch#193757", raises=True, only_aten=True)
def test_binary_cross_entropy_refuses_a_target_above_one():
    """Targets outside [0, 1] were accepted."""
    return lambda p, t: F.binary_cross_entropy(p, t), (torch.rand(37), torch.rand(37) + 1)


@case("pytorch#194501", raises=True, only_aten=True)
def test_smooth_l1_refuses_a_negative_beta():
    """A negative beta was accepted."""
    return lambda a, b: F.smooth_l1_loss(a, b, beta=-0.5), (torch.rand(37), torch.rand(37))


@case("pytorch#193811", raises=True, only_aten=True)
def test_bilinear_resize_refuses_int32():
    """An int32 image was accepted."""
    return lambda x: F.interpolate(x, size=(4, 37), mode="bilinear"), (
        torch.ones(1, 2, 3, 8).int(),
    )


@case("pytorch#197807", raises=True, only_aten=True, no_graph_from="2.16")
def test_logcumsumexp_refuses_a_uint8_scalar():
    """A 0-d uint8 tensor skipped the dtype check."""
    return lambda x: x.logcumsumexp(0), (torch.tensor(3, dtype=torch.uint8),)


@case("pytorch#141865", raises=True, only_aten=True)
def test_linear_refuses_mixed_dtypes():
    """A tiny linear layer accepted half input with float32 weights (also #177630)."""
    return lambda x, w, b: F.linear(x, w, b), (
        torch.ones(1, 1).half(),
        torch.ones(1, 1),
        torch.ones(1),
    )


@case("pytorch#151918", raises=True, only_aten=True)
def test_embedding_refuses_a_negative_index():
    """Negative indices counted from the end (also #183608)."""
    return lambda at, table: F.embedding(at, table), (_indices(-3), torch.randn(5, 8))


@case("pytorch#135546", raises=True)
def test_cross_entropy_refuses_a_negative_class():
    """A class of -1 was accepted."""
    return lambda x, t: F.cross_entropy(x, t), (torch.randn(37, 5), _indices(-1))


@case("pytorch#195402", raises=True)
def test_bad_index_in_a_parallel_loop_raises():
    """An index out of range aborted the process once the loop ran on several threads."""
    return lambda x, at: (x * 2)[at], (torch.randn(5, 2048), _indices(5))


@case("pytorch#154420", raises=True, declines=True)
def test_integer_remainder_by_zero_raises():
    """An integer remainder by zero killed the process."""
    return lambda a, b: (a + 1) % (b + 1), (_indices(3), _indices(-1))
