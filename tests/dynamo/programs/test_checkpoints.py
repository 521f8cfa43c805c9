"""A checkpoint runs its function's Python again, with the state of the backward pass."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts

from tests.capture.checks import compiled, leaf
from tests.dynamo.programs.harness import scenario


class Gated(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return F.dropout((super().forward(x) * self.scale).relu()) * x * self.mask


def around_it(wrap, body):
    body = wrap(lambda x, body=body: body(x))
    return lambda x: checkpoint(body, x, use_reentrant=False)


def inside_it(wrap, body):
    return wrap(lambda x: checkpoint(body, x, use_reentrant=False))


@pytest.fixture(params=[around_it, inside_it])
def checkpointed(request):
    return request.param


def test_state_changes_between_the_passes(checkpointed, caplog):
    @scenario()
    def test(wrap):
        layer, x = Gated(8, 8), leaf(3, 8)
        run = checkpointed(wrap, layer)
        for step in range(2):  # The scale is a constant of the graph, and then an argument.
            layer.scale, layer.mask = 1.0 + step, torch.rand(8)
            first = run(x)
            layer.scale, layer.mask = 0.5 + step, torch.rand(8)
            (first + run(x)).sum().backward()
        return x.grad, layer.weight.grad

    test(caplog)


def test_a_recomputation_stops_among_the_effects(checkpointed, caplog):
    @scenario(may_skip_capture=True)
    def test(wrap):
        def logs(x):
            log.append("before")
            y = x.sin().sin()
            log.append("after")
            return y

        def counts(x):
            y = x.sin().sin()
            count.add_(1)
            return y

        def breaks(x):
            y = x.sin()
            torch.compiler.disable(log.append)("between")
            return y + 1

        log, count, x = [], torch.zeros(()), leaf(3)
        for body in (logs, counts, breaks):
            checkpointed(wrap, body)(x).sum().backward()
        return log, count, x.grad

    test(caplog)


def test_calls_of_several_sizes_share_a_cast_weight(checkpointed, caplog):
    @scenario()
    def test(wrap):
        layer = nn.Linear(16, 16)
        run = checkpointed(wrap, lambda x: layer(layer(x).relu()))
        with torch.autocast("cpu", torch.bfloat16):
            loss = sum(run(torch.randn(rows, 16)).float().square().sum() for rows in (2, 2, 3))
        loss.backward()
        return layer.weight.grad

    test(caplog)


def test_a_recomputation_that_saves_other_tensors_raises_as_in_eager(checkpointed):
    for wrap in (lambda function: function, compiled):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))
        loss = checkpointed(wrap, model)(leaf(2, 4)).sum()
        model.eval()
        with pytest.raises(CheckpointError):
            loss.backward()


@pytest.mark.parametrize("whole", [True, False], ids=["around", "inside"])
def test_a_selective_checkpoint_keeps_what_its_policy_names(whole, caplog):
    @scenario()
    def test(wrap):
        def block(x):
            return torch.nn.functional.dropout(layer(x), 0.2).exp()

        def step(x):
            return checkpoint(body, x * 2, use_reentrant=False, context_fn=contexts)

        layer, kept = torch.nn.Linear(4, 4), [torch.ops.aten.addmm.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, kept)
        body, run = (block, wrap(step)) if whole else (wrap(block), step)
        losses = [run(torch.randn(rows, 4)).sum() for rows in (3, 3, 4)]
        return losses, torch.autograd.grad(losses, layer.weight)

    test(caplog)


@scenario()
def test_the_contexts_of_a_checkpoint_are_entered(wrap):
    @contextlib.contextmanager
    def logged(name):
        log.append(name)
        yield

    def step(x):
        return checkpoint(torch.sin, x * 2, use_reentrant=False, context_fn=contexts)

    def contexts():
        return logged("forward"), logged("recomputation")

    log, x = [], torch.ones(3, requires_grad=True)
    return torch.autograd.grad(wrap(step)(x).sum(), x), log
