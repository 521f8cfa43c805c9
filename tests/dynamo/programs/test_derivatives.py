"""Custom derivatives, hooks, checkpoints and other uses of autograd around a compiled function."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from inductor_safe.decisions import EagerGraph, listening
from tests.capture.checks import compiled
from tests.dynamo.programs.harness import scenario
from tests.regressions.harness import case


@scenario("pytorch#193279")
def test_custom_backward_is_used_under_func_grad(wrap):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.round()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            return grad

    def loss(weight, x):
        return (Rounded.apply(weight) * x).sum()

    return wrap(lambda weight, x: torch.func.grad(loss)(weight, x))(*torch.randn(2, 9))


@scenario("pytorch#192985")
def test_custom_jvp_is_used_under_func_jvp(wrap):
    class Floored(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.floor()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def jvp(ctx, tangent):
            return tangent.clone()

    def fn(x, direction):
        return torch.func.jvp(lambda x: Floored.apply(x * 4), (x,), (direction,))

    return wrap(fn)(torch.randn(9), torch.randn(9))


@case("pytorch#118396")
def test_unmaterialized_gradient_arrives_as_none():
    class ValueAndLog(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x)
            return x * 2, x.log()

        @staticmethod
        def backward(ctx, of_value, of_log):
            (x,) = ctx.saved_tensors
            return of_value * 2 if of_log is None else of_value * 2 + of_log / x

    return lambda x: ValueAndLog.apply(x)[0] + 1, (torch.arange(5.0).requires_grad_(),)


@scenario()
def test_data_clamped_before_backward_gives_the_same_gradient(wrap):
    weight, x = torch.randn(9, requires_grad=True), torch.randn(9, requires_grad=True)
    loss = wrap(lambda weight, x: ((weight * x).sin() * x).sum())(weight, x)
    weight.data.clamp_(-0.1, 0.1)
    loss.backward()
    return weight.grad, x.grad


@scenario()
def test_backward_reads_data_assigned_after_the_forward_pass(wrap):
    weight, x = nn.Parameter(torch.randn(6)), torch.randn(4, 6, requires_grad=True)
    loss = wrap(lambda x: (x * weight).square().mean())(x)
    weight.data = weight.data.sign()
    loss.backward()
    return weight.grad, x.grad


@scenario("pytorch#166926")
def test_checkpoint_survives_a_recompilation_before_backward(wrap):
    pool = wrap(lambda x, p: x.clamp(min=1e-3).pow(p).mean(1).pow(1 / p))
    x = torch.randn(4, 6, requires_grad=True)
    pooled = [checkpoint(pool, x, p, use_reentrant=False) for p in (3.0, 4.0)]
    torch.cat(pooled).square().mean().backward()
    return x.grad


@scenario("pytorch#166926")
def test_checkpoint_gives_the_same_gradient_after_a_recompilation(wrap):
    focal = wrap(lambda x, gamma: (1 - x.sigmoid()) ** gamma * F.logsigmoid(x))
    x = torch.randn(4, 6, requires_grad=True)
    losses = [checkpoint(focal, x, gamma, use_reentrant=False) for gamma in (2.0, 1.5)]
    sum(loss.mean() for loss in losses).backward()
    return x.grad


@scenario("pytorch#91468")
def test_hook_on_a_returned_intermediate_sees_the_whole_gradient(wrap):
    def fn(x):
        features = x.tanh()
        return features, features.square().sum()

    x, seen = torch.randn(9, requires_grad=True), []
    features, loss = wrap(fn)(x)
    features.register_hook(lambda grad: seen.append(grad.clone()))
    (loss + features.sum()).backward()
    return seen, x.grad


@scenario("pytorch#91468")
def test_hook_registered_after_a_graph_break_scales_the_gradient(wrap):
    def fn(x):
        hidden = x.tanh()
        loss = hidden.square().sum()
        if loss > 0:
            hidden.register_hook(lambda grad: grad * 0.1)
        return loss

    x = torch.randn(9, requires_grad=True)
    wrap(fn)(x).backward()
    return x.grad


@scenario("pytorch#132929")
def test_one_output_has_a_gradient_with_respect_to_another(wrap):
    def fn(x, weight):
        features = (x @ weight).relu()
        return features, features.square().mean()

    features, score = wrap(fn)(torch.randn(3, 6), torch.randn(6, 4, requires_grad=True))
    return torch.autograd.grad(score, features)


@scenario("pytorch#91469")
def test_gradient_penalty_has_the_same_gradient(wrap):
    critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    x = torch.randn(32, 8, requires_grad=True)
    score = wrap(critic)(x).mean()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
    return x.grad, [p.grad for p in critic.parameters()]


@scenario()
def test_a_gradient_that_enters_a_graph_is_also_used_outside_it(wrap):
    x = torch.randn(999, requires_grad=True)
    a, b = wrap(lambda x: x.sin() * x)(x), x.cos() * x
    at_output, slope = torch.autograd.grad((a * b).sum(), [a, x], create_graph=True)
    return torch.autograd.grad(slope.square().sum() + at_output.sum(), x)


@pytest.mark.parametrize("unused", [0, 1])
def test_the_hook_of_an_unused_output_is_not_called(unused, caplog):
    @scenario()
    def test(wrap):
        x = torch.randn(5, requires_grad=True)
        outputs = wrap(lambda x: (x.sin(), x.cos()))(x)
        outputs[unused].register_hook(lambda gradient: gradient.clamp(-1, 1))
        return torch.autograd.grad(outputs[1 - unused].sum(), x)

    test(caplog)


def test_the_gradient_of_an_unrelated_output_needs_no_repetition():
    with listening() as heard:
        a, b = compiled(lambda x: (x.sin(), x.cos()))(torch.randn(5, requires_grad=True))
        torch.autograd.grad((a * b).sum(), [a, b])
    assert not [decision for decision in heard if isinstance(decision, EagerGraph)]


def test_a_function_is_compiled_again_after_a_call_under_a_mode():
    run, x = compiled(lambda x: x.sin()), torch.randn(5, requires_grad=True)
    with FlopCounterMode(display=False):
        run(x)
    assert "CompiledRegion" in run(x).grad_fn.name()


@scenario(may_skip_capture=True)
def test_a_checkpoint_has_a_mode_around_its_first_pass_only(wrap):
    block, x = wrap(lambda x: x.sin().exp() * x), torch.randn(5, requires_grad=True)
    with FlopCounterMode(display=False):
        y = checkpoint(block, x, use_reentrant=False)
    return torch.autograd.grad(y.sum(), x)
