"""With default settings, second derivatives have eager's bits from the first call on."""

import warnings

import pytest
import torch
from torch import nn

from inductor_safe import LimitWarning
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import leaf

DEFAULTS = {"verify": "first", "on_mismatch": "fallback"}


def with_defaults(function):
    return torch.compile(function, backend="inductor_safe", options=DEFAULTS)


def is_compiled(output):
    return "CompiledRegion" in output.grad_fn.name()


def saved_output(wrap):
    x = leaf(999)
    y = wrap(lambda x: (x.sin() * x).exp())(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (slope.square() + y * y).sum().backward()
    return x.grad


def saved_factor(wrap):
    x = leaf(9, 9)
    y = wrap(lambda x: torch.linalg.qr(x * 2).Q)(x)
    (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    (slope.square() + y * y).sum().backward()
    return x.grad


def saved_slice(wrap):
    x = leaf(9)
    y = wrap(lambda x: (y := x * 0.3, y[:4].exp_())[0])(x)
    (slope,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def input_made_from_another(wrap):
    x = leaf(999)
    run = wrap(lambda a, b: a.sin() * b + a * a.cos())
    y = run(x, x.tanh()) + run(x, x.exp())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (slope.square() + y * y).sum().backward()
    return x.grad


def hooked_input(wrap):
    x = leaf(999)
    x.register_hook(lambda gradient: gradient * 0.3)
    y = wrap(lambda x: x.sin() * x + x.cos())(x)
    (slope,) = torch.autograd.grad((y + x * x).sum(), x, create_graph=True)
    (slope.square() + y * y).sum().backward()
    return x.grad


def gradient_penalty(wrap):
    critic = nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 5), nn.Sigmoid())
    run, optimizer = wrap(critic), torch.optim.SGD(critic.parameters(), 0.1)
    for _ in range(3):
        x = leaf(17, 9)
        scores = run(x)
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        (slope.square().sum() + (scores * scores).sum() + scores.mean()).backward()
        optimizer.step()
    return list(critic.parameters())


@pytest.mark.parametrize(
    "program",
    [
        saved_output,
        saved_factor,
        saved_slice,
        input_made_from_another,
        hooked_input,
        gradient_penalty,
    ],
)
def test_the_first_second_derivative_is_eagers(program):
    expected = program(lambda function: function)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LimitWarning)
        assert_same_bits(program(with_defaults), expected)


def test_an_input_may_be_a_view_that_was_taken_without_gradients():
    weight, x = leaf(9), leaf(3)
    with torch.no_grad():
        part = weight[:3]
    with_defaults(lambda part, x: (part * x).sum())(part, x).backward()
    assert weight.grad is None
    assert_same_bits(x.grad, part.detach())


def test_a_graph_is_compiled_once_its_backward_pass_was_plain():
    run, x = with_defaults(lambda x: (x * 2).exp()), leaf(9)
    first, second = run(x), run(x)
    assert not is_compiled(first)
    assert not is_compiled(second)
    first.sum().backward()
    assert is_compiled(run(x))


def test_a_graph_is_compiled_once_a_result_was_dropped():
    run, x = with_defaults(lambda x: (x * 2).exp()), leaf(9)
    assert [is_compiled(run(x)) for _ in range(2)] == [False, True]


def test_a_graph_whose_results_are_all_kept_is_compiled_in_the_end():
    run, x = with_defaults(lambda x: (x * 2).exp()), leaf(9)
    assert is_compiled([run(x) for _ in range(65)][-1])


def test_a_graph_whose_repetition_is_exact_does_not_wait():
    assert is_compiled(with_defaults(nn.Sequential(nn.Tanh(), nn.LayerNorm(9)))(leaf(9)))
