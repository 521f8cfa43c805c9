"""Ways of using torch that call compiled code, or are called by it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.callers.checks import OURS, assert_same_when_compiled, maybe_compiled

TRAINING = ("forward", "backward")


class Block(nn.Module):
    def __init__(self, width=33):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + F.dropout(self.linear(x).relu() * x, 0.1) * 0.5


def train(model, forward, width=33):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(forward(torch.randn(7, width, requires_grad=True)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict(), torch.get_rng_state()


def test_blocks_compiled_one_by_one_share_their_graphs():
    def run(compiling):
        model = nn.Sequential(*(Block() for _ in range(4)))
        for block in model if compiling else ():
            block.compile(**OURS)
        return train(model, model)

    heard = assert_same_when_compiled(run, *TRAINING)
    assert [graph.role for graph in heard].count("forward") == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_activation_checkpointing(inside, reentrant):
    def run(compiling):
        model = Block()
        block = maybe_compiled(model, compiling and not inside)

        def forward(x):
            return checkpoint(block, x * 2, use_reentrant=reentrant) * x + x

        return train(model, maybe_compiled(forward, compiling and inside))

    without_gradients = ["inference"] if reentrant and not inside else []
    assert_same_when_compiled(run, *TRAINING, *without_gradients)


def loss(weight, x):
    return ((x * weight + 1).relu() * x).sum()


def per_sample_gradients(function):
    return torch.func.vmap(torch.func.grad(function), in_dims=(None, 0))


@pytest.mark.parametrize("transform", [torch.func.grad, per_sample_gradients, torch.func.jacrev])
def test_a_compiled_transform(transform):
    def run(compiling):
        return maybe_compiled(transform(loss), compiling)(torch.randn(33), torch.randn(7, 33))

    assert_same_when_compiled(run, "inference")


@pytest.mark.parametrize("transform", [torch.func.grad, per_sample_gradients])
def test_a_transform_of_a_compiled_function_runs_eagerly(transform):
    def run(compiling):
        return transform(maybe_compiled(loss, compiling))(torch.randn(33), torch.randn(7, 33))

    assert_same_when_compiled(run)


@torch.library.custom_op("callers::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * ctx.saved_tensors[0] * ctx.saved_tensors[0] * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class RoundStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * 4).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x * x + 1, lambda x: x / 3, (x,))


@pytest.mark.parametrize("middle", [cube, RoundStraightThrough.apply, branch])
def test_between_fused_ops(middle):
    def program(x):
        return middle(x * 2 + x) * x + x

    def run(compiling):
        function = maybe_compiled(program, compiling, fullgraph=True)
        x = torch.randn(99, requires_grad=True)
        results = [function(sign * x) for sign in (1, -1)]
        return results, [torch.autograd.grad(result.square().sum(), x) for result in results]

    assert_same_when_compiled(run, *TRAINING)
