"""Ops that ATen computes in one way on x86, in another with NEON, and in a third with SVE."""

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.host import environment
from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, fused, values

aten = torch.ops.aten
IS_ARM = environment.is_arm()
IS_NEON = IS_ARM and torch.backends.cpu.get_cpu_capability() != "SVE256"


def moderate(*shape):
    return values(*shape).fmod(9)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def test_activations_and_their_gradients():
    def fn(x, g):
        return (
            (x.erf(), (x / 9).erfinv(), x.tanh(), x.cos(), F.mish(x), tanh_gelu(x)),
            (aten.tanh_backward(g, x), aten.silu_backward(g, x), g.addcmul(x, x, value=0.3)),
            aten.gelu_backward(g, x, approximate="tanh"),
        )

    fused(fn, moderate(257, 263), values(257, 263))


def test_floats_of_every_size():
    def fn(x, small):
        return x.tanh(), x.erfinv(), aten.gelu_backward(small, x), small.erf(), tanh_gelu(small)

    x = torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32)
    fused(fn, x, x.fmod(9.25).nan_to_num(9.2))


def test_gelu_of_a_permuted_tensor():
    fused(lambda x: (F.gelu(x), tanh_gelu(x)), moderate(257, 263).t())


def test_norms_and_the_gradient_of_log_softmax():
    def fn(x, g, weight, bias):
        return (
            F.layer_norm(x, [88], weight, bias),
            aten.native_batch_norm(x, weight, bias, bias, weight.abs(), False, 0.1, 1e-5)[0],
            torch.linalg.vector_norm(x, dim=1),
            aten._log_softmax_backward_data(g, x, 1, x.dtype),
        )

    fused(fn, moderate(53, 88), values(53, 88), values(88), values(88))


def test_the_gradient_of_softmax():
    def fn(x, g):
        return aten._softmax_backward_data(g, x, 1, x.dtype)

    # Its form takes only rows of whole vectors, and the widest holds 16 floats.
    fused(fn, moderate(53, 176), values(53, 176))


@pytest.mark.parametrize(
    ("op", "declines"),
    [(torch.erf, IS_NEON), (tanh_gelu, IS_NEON), (torch.cos, IS_ARM), (torch.tanh, False)],
    ids=["erf", "gelu", "cos", "tanh"],
)
def test_a_large_value_may_change_the_bits_of_its_neighbours(op, declines):
    x = moderate(40003)
    program = Fused(op, x)
    program.check(x)
    x[::5] = 1000
    program.check(x, declines=declines)


def test_a_large_value_in_an_input_that_is_overwritten():
    def fn(x):
        x.mul_(2).cos_().add_(1)

    ours = moderate(40003)
    ours[-5000::5] = 1000
    eagers = ours.clone()
    torch.compile(fn, backend="inductor_safe", fullgraph=True)(ours)
    fn(eagers)
    assert_same_bits(ours, eagers)
