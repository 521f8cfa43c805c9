"""Programs that depend on torch's or Python's state around a compiled call."""

import contextvars

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.dynamo.programs.harness import scenario


@scenario()
def test_self_attention_in_eval_mode_without_gradients(wrap):
    """Eager takes the module's fast path."""
    attention = nn.MultiheadAttention(64, 4, batch_first=True).eval()
    x = torch.randn(3, 17, 64)
    with torch.no_grad():
        return wrap(lambda x: attention(x, x, x, need_weights=False)[0] + x)(x)


@scenario()
def test_gradient_penalty_of_a_critic(wrap):
    critic = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
    x = torch.randn(24, 16, requires_grad=True)
    score = wrap(lambda x: critic(x).sum(1))(x)
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    (score.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
    return slope, [weight.grad for weight in critic.parameters()]


@scenario()
def test_create_graph_after_a_write_to_an_input_that_eager_does_not_save(wrap):
    x, shift = torch.randn(99, requires_grad=True), torch.randn(99)
    y = wrap(lambda x, shift: (x + shift).sin())(x, shift)
    shift.zero_()
    return torch.autograd.grad(y.sum(), x, create_graph=True)


@scenario()
def test_context_variable_read_by_an_allow_in_graph_function(wrap):
    """The value is the same on every call, so reading it only once would do."""
    factor = contextvars.ContextVar("factor", default=1.0)
    scale = torch.compiler.allow_in_graph(lambda x: x * factor.get())
    token = factor.set(3.0)
    try:
        return wrap(lambda x: scale(x) + 1)(torch.randn(99))
    finally:
        factor.reset(token)


@scenario()
def test_torch_function_mode_acts_once(wrap):
    class TwoMore(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result + 2 if func is torch.mm else result

    a, b = torch.full((1, 1), 20.0), torch.full((1, 1), 2.0)
    with TwoMore():
        return wrap(lambda a, b: torch.mm(a, b))(a, b)


@scenario()
def test_anomaly_detection_turned_on_after_the_first_step(wrap):
    """The square root's gradient has a NaN, which is masked before it reaches the input."""
    x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    loss = wrap(lambda x: (x.relu().sqrt() * (x > 0)).sum())
    loss(x).backward()
    with torch.autograd.detect_anomaly():
        try:
            loss(x).backward()
        except RuntimeError as error:
            return "the NaN is reported" if "nan values" in str(error) else str(error)
    return "nothing is reported"
