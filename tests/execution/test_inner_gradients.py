"""Backward passes that need eager's own nodes: watchers, second derivatives, separate passes."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from inductor_safe.decisions import EagerGraph
from tests.capture.checks import assert_same_in_both, compiled, leaf

pytestmark = pytest.mark.filterwarnings("error::inductor_safe.errors.LimitWarning")


def chain(x, weight):
    first = (x * weight).tanh()
    second = first * first + x.sin()
    return first, second, (second * first).sum(), second.exp().mean()


def eager_reasons(heard):
    return [decision.reason.detail for decision in heard if isinstance(decision, EagerGraph)]


@pytest.mark.parametrize("size", [99, 2**20 + 1])
@pytest.mark.parametrize("watched", [0, 1])
def test_a_hook_that_outlives_its_output_sees_and_changes_the_whole_gradient(watched, size):
    def run(wrap):
        program, seen = wrap(chain), []
        for _ in range(2):
            x, weight = leaf(size), leaf(size)
            outputs = program(x, weight)
            outputs[watched].register_hook(lambda g: seen.append(g.clone()) or g * 0.3)
            loss = outputs[2] + outputs[3] * outputs[0].sum() + outputs[0].cos().sum()
            del outputs
            loss.backward()
            seen.extend([x.grad, weight.grad])
        return seen

    assert eager_reasons(assert_same_in_both(run)) == [
        "the gradient of an output that feeds another is watched"
    ]


@pytest.mark.parametrize("used", [2, 3])
@pytest.mark.parametrize("how", ["retain_grad", "grad", "inputs", "checkpoint"])
def test_the_gradient_of_an_output_that_feeds_others(how, used):
    def run(wrap):
        x, weight, program = leaf(99), leaf(99), wrap(chain)
        if how == "checkpoint":
            outputs = checkpoint(program, x * 2, weight, use_reentrant=False)
        else:
            outputs = program(x, weight)
        if how in ("grad", "checkpoint"):
            return grad(outputs[used], [*outputs[:2], weight])
        if how == "retain_grad":
            outputs[0].retain_grad()
        outputs[used].backward(inputs=[outputs[0], x] if how == "inputs" else None)
        return outputs[0].grad, x.grad

    assert_same_in_both(run)


def test_unwatched_outputs_keep_the_compiled_backward_pass_and_leave_no_cycle():
    def run(wrap):
        x, weight = leaf(99), leaf(99)
        return grad(sum(output.sum() for output in wrap(chain)(x, weight)), [x, weight])

    assert [decision.role for decision in assert_same_in_both(run)] == ["forward", "backward"]
    gc.disable()
    try:
        program = compiled(chain)
        alive = [[weakref.ref(t) for t in program(leaf(99), leaf(99))] for _ in range(2)][-1]
        assert not any(output() is not None for output in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_physics_informed_loss_is_exact_from_the_first_step(checkpointed):
    def run(wrap):
        net = nn.Sequential(nn.Linear(2, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1))
        field, found = wrap(lambda x, t: net(torch.cat([x * x, t], 1))), []
        for _ in range(2):
            x, t = leaf(33, 1), leaf(33, 1)
            u = checkpoint(field, x, t, use_reentrant=False) if checkpointed else field(x, t)
            (u_t,) = grad(u.sum(), t, create_graph=True)
            (u_x,) = grad(u.sum(), x, create_graph=True)
            (u_xx,) = grad(u_x.sum(), x, create_graph=True)
            found += [u_xx, grad((u_t + u * u_x - u_xx).square().mean(), [*net.parameters(), x])]
        return found

    assert eager_reasons(assert_same_in_both(run)) == ["its backward pass is differentiated"]


def test_unrelated_outputs_have_backward_passes_of_their_own():
    def run(wrap):
        x, y = leaf(9), leaf(9)
        losses = wrap(lambda x, y: (x.sin().exp().sum(), y.cos().exp().sum()))(x, y)
        losses[0].backward()
        x.detach().zero_()
        losses[1].backward()
        with pytest.raises(RuntimeError, match="a second time"):
            losses[1].backward()
        return x.grad, y.grad

    assert not eager_reasons(assert_same_in_both(run))


def test_outputs_with_a_common_trunk_share_one_backward_pass():
    losses = compiled(lambda x: ((y := x.sin()).sum(), y.mean()))(leaf(9))
    losses[0].backward()
    with pytest.raises(RuntimeError, match="a second time"):
        losses[1].backward()


@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_a_write_to_what_only_an_unused_branch_saved(overwritten):
    def run(wrap):
        x, y = leaf(9), leaf(9) * 1
        program = wrap(
            lambda x, y: (x * ((z := y + 1).detach() * 2) * (y.detach() * 3), z, z.sin() + y.sin())
        )
        used, z, _ = program(x, y)
        (y if overwritten == "input" else z).detach().zero_()
        return grad(used.sum(), x)

    assert not eager_reasons(assert_same_in_both(run))


def test_a_weight_that_autocast_casts_and_that_is_used_twice_as_it_is():
    def run(wrap):
        weight = leaf(32, 32)
        with torch.autocast("cpu", torch.bfloat16):
            result = wrap(lambda w: ((w.sin() * w.exp()) @ w).float())(weight)
        return grad(result.square().sum(), weight)

    assert "autocast" in eager_reasons(assert_same_in_both(run))[0]


def test_a_checkpoint_frees_the_inputs_of_the_graphs_in_it():
    block, weight, between = compiled(lambda x, w: (x @ w).tanh() * 2), leaf(9, 9), []

    def blocks(x):
        between.append(weakref.ref((x := block(x, weight)).untyped_storage()))
        return block(x, weight)

    loss = checkpoint(blocks, leaf(9, 9), use_reentrant=False).sum()
    gc.collect()
    assert between[0]() is None
    loss.backward()


def test_a_large_buffer_that_a_step_writes_to_is_not_copied():
    step = compiled(lambda w, bank: (bank[0].add_(1), w.sin().sum())[1])
    bank = torch.zeros(2**10, 2**8)
    step(leaf(9), bank)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(leaf(9), bank).backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < bank.nbytes
