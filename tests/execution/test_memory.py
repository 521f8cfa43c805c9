"""A training step holds no more memory than eager's, and less where that changes no bit."""

import pytest
import torch
import torch.nn.functional as F

from inductor_safe.testing import assert_same_bits
from tests.capture.checks import assert_same_in_both, leaf
from tools.benchmark.memory import peak_bytes


def peaks(loss, *args):
    """Eager's and ours, for steps that give the same gradients."""
    weights = [arg for arg in args if arg.requires_grad]

    def step(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(*args), weights)

    ours = torch.compile(loss, backend="inductor_safe")
    assert_same_bits(step(ours), step(loss))
    return peak_bytes(lambda: step(loss)), peak_bytes(lambda: step(ours))


def test_the_gradients_of_a_tied_embedding_are_added_in_place():
    def loss(table, tokens):
        return F.cross_entropy(F.linear(F.embedding(tokens, table).tanh(), table), tokens)

    table = leaf(4500, 256)
    eager, ours = peaks(loss, table, torch.tensor([5, 4000, 5]))
    assert ours < 2.1 * table.nbytes < 2.9 * table.nbytes < eager


def test_dropout_is_saved_as_a_mask():
    def loss(x):
        for _ in range(12):
            x = F.dropout(x, 0.1).cumsum(0)
        return x.sum()

    eager, ours = peaks(loss, leaf(5, 2000))
    assert ours < eager / 2


def test_a_gradient_that_arrives_is_freed_after_its_last_use():
    def widen(x):
        return x.expand(200, -1).cumsum(0).cumsum(0).cumsum(0)

    x, scale = leaf(1, 1000), torch.randn(200, 1000)
    loss = {f: (f(x) * scale).sum() for f in (widen, torch.compile(widen, backend="inductor_safe"))}
    steps = [lambda y=y: torch.autograd.grad(y, x, retain_graph=True) for y in loss.values()]
    assert_same_bits(steps[1](), steps[0]())
    assert peak_bytes(steps[1]) < 3.5 * scale.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("chance", [0.1, 0.9, 1 - 1e-6])
def test_dropouts_gradients(dtype, chance):
    def loss(x):
        turned = F.dropout(x.transpose(0, 2), chance).sum(1)
        return (F.dropout(x, chance) * F.dropout1d(x, chance)).sum(1) + turned.T

    def run(wrap):
        x = leaf(6, 5, 37, dtype=dtype)
        result = wrap(loss)(x)
        return result, torch.autograd.grad(result, x, torch.randn(37, 6, dtype=dtype).T)

    assert_same_in_both(run)


def test_the_gradients_of_two_weights_never_share_memory():
    def run(wrap):
        a, b, c, x = leaf(5, 7), leaf(5, 7), leaf(5, 7), torch.randn(3, 7)
        step = wrap(lambda: (F.linear(x, a + b) * F.linear(x, c)).sum())
        step().backward()
        step().backward()
        return a.grad, b.grad, c.grad

    assert_same_in_both(run)
