"""Ordinary programs at the edges of autograd, NumPy and torch.compile's own wrappers."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError, checkpoint

from tests.dynamo.programs.harness import scenario


@scenario()
def test_autocast_across_a_log_line(wrap):
    def step(model, first, second):
        with torch.autocast("cpu", torch.bfloat16):
            one = model(first)
            log.append(one.float().mean().item())
            return (one.float() - model(second).float()).square().mean()

    model, log = nn.Sequential(nn.Linear(16, 16)), []
    model.forward = wrap(model.forward)
    wrap(step)(model, torch.randn(8, 16), torch.randn(8, 16)).backward()
    return model[0].weight.grad, log


@scenario()
def test_nothing_before_an_unused_head_is_run(wrap):
    class Logged(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, gain: x * gain)
        backward = staticmethod(lambda ctx, gradient: (log.append("function") or gradient, None))

    log, heads = [], wrap(lambda a, b, c: (a.sin(), b.cos() * c))
    a, b, c = (torch.randn(3, requires_grad=True) for _ in range(3))
    for used in (0, 1, 0):
        hidden = Logged.apply(b, 2)
        outputs = heads(a, hidden, c)
        hooks = [t.register_hook(lambda g: log.append(g.clamp(-1, 1))) for t in (a, b, c, hidden)]
        outputs[used].sum().backward()
        log.append([t.grad is None for t in (a, b, c)])
        for hook in hooks:
            hook.remove()
    return log, a.grad, b.grad, c.grad


@scenario()
def test_a_view_that_is_taken_without_gradients(wrap):
    def run(x):
        hidden = x.exp()
        with torch.no_grad():
            views = hidden.view(-1), x.T
        return hidden.sum(), *views

    x = torch.randn(2, 3, requires_grad=True)
    outputs = wrap(run)(x)
    sum(output.sum() for output in outputs).backward()
    return [output.requires_grad for output in outputs], x.grad


@scenario()
def test_a_copy_of_a_model_with_a_compiled_method(wrap):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    model.forward = wrap(model.forward)
    average = copy.deepcopy(model)
    nn.init.zeros_(average[0].weight)
    return model(x), average(x), wrap(lambda x: average(x) + 1)(x)


@scenario()
def test_a_copy_of_a_compiled_partial_or_callable_object(wrap):
    class Scaled:
        def __call__(self, x):
            return self.layer(x) * 2

    scaled, x = Scaled(), torch.randn(3)
    scaled.layer = layer = nn.Linear(3, 3)
    runs = wrap(scaled), wrap(functools.partial(nn.Linear.forward, layer))
    copies = copy.deepcopy(runs)
    nn.init.zeros_(layer.weight)
    return [run(x) for run in (*runs, *copies)]


@scenario()
def test_a_method_that_is_put_on_one_tensor(wrap):
    run, x = wrap(lambda x: x.sin() + 1), torch.ones(2)
    first = run(x)
    x.sin = x.cos
    return first, run(x)


@scenario(fullgraph=True)
def test_numbers_that_are_read_from_tensors(wrap):
    def run(x, step):
        gain = step.item() + step.add_(1).item()
        return nn.functional.leaky_relu(norm(x), gain) * gain

    norm, step = nn.BatchNorm1d(3, momentum=None), torch.tensor(0.5, dtype=torch.float64)
    results = [wrap(run)(torch.randn(4, 3), step) for _ in range(3)]
    choose = wrap(lambda x, level: x + 1 if level.item() > 2 else x * 3)
    return results, norm.running_var, [choose(torch.ones(1), torch.tensor(n)) for n in (1, 5, 2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_numpy_scalars_need_no_graph_break(dtype, caplog):
    @scenario(fullgraph=True)
    def test(wrap):
        def run(x, rate, half, count):
            fixed = -np.log(1e4) / np.sqrt(x.shape[-1]) * np.prod(x.shape)
            both = [(x * n, n * x, n - x, n / x, x**n, n < x) for n in (rate, half, count, fixed)]
            return both, x.clamp(max=rate), x[count - 1], fixed, half * 2, 1 if count else 0

        compiled, x = wrap(run), (torch.rand(9) * 9 + 1).to(dtype)
        return [compiled(x, np.float64(n / 7), np.float32(0.1), np.int64(2)) for n in range(1, 12)]

    test(caplog)


@scenario()
def test_numpy_arrays_are_pythons(wrap):
    def run(x, image, done):
        image /= 255
        return torch.from_numpy(image) * 2 + x / image.shape[0] * any(done), image

    compiled = wrap(run)
    images = [np.full(n, 255, np.float32) for n in (3, 1)]
    return [compiled(torch.ones(3), image, image > 255 * (len(image) > 1))[0] for image in images]


@scenario(dynamic=True)
def test_an_op_whose_fake_kernel_refuses(wrap):
    def experts(x, weights, offsets):
        return torch._grouped_mm(x * 2, weights.transpose(1, 2), offs=offsets).relu()

    run, weights = wrap(experts, fullgraph=True), torch.randn(2, 24, 32, requires_grad=True)
    results = []
    for rows in (16, 21):
        results.append(run(torch.randn(rows, 32), weights, torch.tensor([6, rows]).int()))
        results[-1].backward(torch.randn(rows, 24))
    return results, weights.grad


@scenario()
def test_gradients_are_reached_through_what_an_update_gives_back(wrap):
    @torch.no_grad()
    def update(weight, bias, gain):
        weight -= 0.1 * weight.grad
        weight.grad = None
        bias.sub_(bias.grad).grad.zero_()
        gain.float().grad = None

    weights = [nn.Parameter(torch.randn(3)) for _ in range(3)]
    sum(weight.square().sum() for weight in weights).backward()
    wrap(update)(*weights)
    return weights, [weight.grad for weight in weights]


@scenario(may_skip_capture=True)
def test_a_mode_that_a_function_leaves_switched_on(wrap):
    def start(mode, x):
        mode.__enter__()
        return x @ x

    x, seen = torch.ones(2, 2, requires_grad=True), []
    for mode in (torch.autocast("cpu"), torch.inference_mode()):
        seen.append(wrap(start)(mode, x))
        seen += [y := x @ x, y.is_inference(), y.requires_grad]
        wrap(lambda mode, x: (x + 1, mode.__exit__(None, None, None)))(mode, x)
        seen += [y := x @ x, y.is_inference(), y.requires_grad]
    return seen


@scenario(may_skip_capture=True)
def test_a_function_reads_an_unsaved_tensor_as_it_is_in_the_backward_pass(wrap):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bound):
            ctx.bound = bound
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.minimum(ctx.bound), None

    x, bound = torch.randn(9, requires_grad=True), torch.tensor(1.0)
    y = wrap(lambda x: Clipped.apply(x * 2, bound).square())(x)
    bound.fill_(0.25)
    return torch.autograd.grad(y.sum(), x)


@scenario()
def test_a_checkpoint_whose_list_has_grown_raises_eagers_error(wrap):
    def dense(x):
        features = [x]
        for _ in range(2):
            features.append(checkpoint(block, features, use_reentrant=False))
        return features[-1]

    def block(features):
        return layer(sum(features)).tanh()

    layer = nn.Linear(4, 4)
    with pytest.raises(CheckpointError):
        wrap(dense)(torch.ones(2, 4)).sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
def test_tensors_can_be_swapped_after_a_call(autocast):
    layer, x = nn.Linear(4, 4), torch.ones(2, 4)
    run = torch.compile(layer, backend="inductor_safe")
    with torch.autocast("cpu", enabled=autocast):
        run(x).sum().backward()
    torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.eye(4)))
    torch.utils.swap_tensors(x, torch.full((2, 4), 2.0))
    with torch.autocast("cpu", enabled=autocast):
        assert torch.equal(run(x), layer(x))


@scenario()
def test_hooks_on_weights_run_in_eagers_order(wrap):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    run = wrap(model)
    run(torch.ones(2, 4)).sum().backward()
    for weight in model.parameters():
        weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
    run(torch.ones(2, 4)).sum().backward()
    return [weight.grad for weight in model.parameters()]


class Damped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        (weight,) = ctx.saved_tensors
        return gradient if weight.grad is None else gradient - weight.grad


@scenario()
def test_a_function_reads_the_gradient_that_a_weight_has_so_far(wrap):
    weight, run = torch.randn(9, requires_grad=True), wrap(lambda w: Damped.apply(w).square())
    for _ in range(2):
        run(weight).sum().backward()
    return weight.grad


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_check_allows_for_weights_that_are_frozen_or_thawed_between_the_passes(is_frozen):
    layer, x = nn.Linear(4, 4).requires_grad_(not is_frozen), torch.ones(2, 4, requires_grad=True)
    y = torch.compile(layer, backend="inductor_safe", options={"verify": "first"})(x)
    layer.requires_grad_(is_frozen)
    y.sum().backward()
    assert layer.weight.grad is None


@scenario()
def test_a_loss_of_a_second_derivative_and_the_output(wrap):
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    x = torch.randn(9, 1, requires_grad=True)
    y = wrap(model)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    (curvature + y).square().sum().backward()
    return x.grad, [weight.grad.flatten() for weight in model.parameters()]


RAISING = {
    "histogram": lambda x: torch.histogram(x / 0, 3).hist,
    "unpooling": lambda x: nn.functional.max_unpool1d(x[None], x[None].long() - 9, 1),
    "nuclear norm": lambda x: torch.norm(x.view(2, 2) * torch.nan, "nuc"),
    "division in place": lambda x: x.long().__ifloordiv__(x.long() * 0),
    "division of a number": lambda x: 12 // (x.long() * 0),
    "division by a constant": lambda x: x.long() % 0,
    "negative power": lambda x: x.long() ** -1,
    "list of indices": lambda x: x[[0, 9]],
    "weighted covariance": lambda x: torch.cov(x, aweights=-x),
}


@pytest.mark.parametrize("size", [4, 1 << 17], ids=["copied", "too large to copy"])
@pytest.mark.parametrize("name", RAISING)
def test_any_op_may_raise_after_an_update(name, size, caplog):
    @scenario()
    def test(wrap):
        def step(total, x):
            total.add_(1)
            log.append("updated")
            return raising(x)

        log, total, raising = [], torch.zeros(size), RAISING[name]
        with pytest.raises((RuntimeError, IndexError)):
            wrap(step)(total, torch.ones(4))
        return total, log

    test(caplog)


@scenario()
def test_a_small_update_is_undone_whatever_raises(wrap):
    def step(total, x):
        total.add_(1)
        log.append("updated")
        return x.half().masked_fill(x > 0, -1e9)

    log, total = [], torch.zeros(4)
    with pytest.raises(RuntimeError, match="overflow"):
        wrap(step)(total, torch.ones(4))
    return total, log


@scenario()
def test_a_view_taken_without_gradients_stays_closed_to_them(wrap):
    def views(x):
        hidden = x + 1
        with torch.no_grad():
            closed = hidden.view(-1)
        return hidden, closed, hidden[0]

    hidden, closed, row = wrap(views)(torch.randn(2, 2))
    with pytest.raises(RuntimeError, match="created in no_grad mode"):
        closed += torch.ones(4, requires_grad=True)
    row += torch.ones(2, requires_grad=True)
    return hidden, hidden.requires_grad


@scenario()
def test_parts_of_a_weight_are_filled_without_gradients(wrap):
    def step(x):
        with torch.no_grad():
            first, second = bias.chunk(2)
            first.fill_(3)
            second.copy_(first)
        return (x * bias).sum()

    bias = torch.randn(4, requires_grad=True)
    return torch.autograd.grad(wrap(step)(torch.randn(4)), bias), bias


@scenario()
def test_hooks_on_unrelated_outputs_run_in_eagers_order(wrap):
    def heads(x):
        last = x.exp()
        return x.sin(), *(x * 2).chunk(2), last

    outputs, log = wrap(heads)(torch.randn(4, requires_grad=True)), []
    for index, output in enumerate(outputs):
        output.register_hook(lambda _, index=index: log.append(index))
    sum(output.sum() for output in outputs).backward()
    return log


@scenario()
def test_a_dispatch_mode_around_the_backward_pass_sees_eagers_ops(wrap):
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            return result.half().float() if op is torch.ops.aten.mul.Tensor else result

    x = torch.randn(9, requires_grad=True)
    loss = wrap(lambda x: ((x * 1.7).sin() * x).sum())(x)
    with Rounding():
        return torch.autograd.grad(loss, x)
