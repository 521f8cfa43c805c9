"""The limits in docs/promise.md. Each fails when compiled, and passes with the way out."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from inductor_safe.testing import assert_same_bits
from tests.capture.checks import compiled, leaf


def second_derivative(wrap):
    x = leaf(999)
    y = wrap(lambda x: x.sin().exp() * x)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (slope.square() + y).sum().backward()
    return x.grad


def gradient_between_two_outputs(wrap):
    hidden, loss = wrap(lambda x: ((y := x.sin()), y.square().sum()))(leaf(9))
    return torch.autograd.grad(loss, hidden, allow_unused=True)


def separate_backward_passes_through_one_graph(wrap):
    x, y = leaf(9), leaf(9)
    for loss in wrap(lambda x, y: (x.sin().sum(), y.sin().sum()))(x, y):
        loss.backward()
    return x.grad, y.grad


def write_to_what_an_unused_branch_saved(wrap):
    x, y = leaf(9), leaf(9) * 1
    used, _ = wrap(lambda x, y: (x * (y.detach() * 2), y.sin()))(x, y)
    y.detach().zero_()
    used.sum().backward()
    return x.grad


def weight_used_as_it_is_and_cast_by_autocast(wrap):
    weight = leaf(32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        result = wrap(lambda w: ((w.sin() * w.exp()) @ w).float())(weight)
    result.square().sum().backward()
    return weight.grad


def code_that_asks_whether_it_is_compiled(wrap):
    return wrap(lambda x: x + torch.compiler.is_compiling())(torch.ones(3))


def numpy_under_fullgraph(wrap):
    values = np.random.default_rng(0).standard_normal((99, 999), dtype=np.float32)
    return wrap(lambda a: torch.from_numpy(a.sum(0)), fullgraph=True)(values)


def error_class_under_fullgraph(wrap):
    try:
        wrap(lambda x: x + x[1:], fullgraph=True)(torch.ones(3))
    except Exception as error:
        return type(error).__name__


def unused_index_out_of_range(wrap):
    try:
        wrap(lambda x, at: (x[at], x + 1)[1])(torch.ones(3), torch.tensor([5]))
    except IndexError:
        return "refused"


def weight_shared_across_a_break_in_the_functions_own_autocast(wrap):
    def program(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = x @ weight
            torch._dynamo.graph_break()
            return hidden @ weight

    weight = leaf(32, 32)
    wrap(program)(torch.randn(8, 32), weight).float().square().sum().backward()
    return weight.grad


def float64_scalar_read_twice_under_fullgraph(wrap):
    program = wrap(lambda x, step: x * step.item() + step.add_(1).item(), fullgraph=True)
    return program(torch.ones(3), torch.tensor(0.5, dtype=torch.float64))


def hook_before_an_unused_output(wrap):
    x, y, fired = leaf(9), leaf(9), []
    y.register_hook(fired.append)
    wrap(lambda x, y: (x.sin(), y.sin()))(x, y)[0].sum().backward()
    return fired


def error_caught_inside_the_function(wrap):
    def program(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x

    return wrap(program)(-torch.eye(3))


def python_state_behind_allow_in_graph(wrap):
    factors = [2]
    scale = torch.compiler.allow_in_graph(lambda x: x * factors[-1])
    program = wrap(lambda x: scale(x))
    program(torch.ones(3))
    factors.append(3)
    return program(torch.ones(3))


def reentrant_checkpoint_under_fullgraph(wrap):
    weight = leaf(3)
    program = wrap(
        lambda x: checkpoint(lambda t: t * weight, x, use_reentrant=True), fullgraph=True
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        return program(torch.ones(3)).requires_grad


def branch_on_floats_that_cancel(wrap):
    program = wrap(lambda x, a, b: x + 1 if a + b - a == b else x, dynamic=True)
    return program(torch.ones(1), 0.3, 1e-9)


def builtin_max_under_fullgraph(wrap):
    return wrap(lambda a, b: max(a, b), fullgraph=True)(torch.ones(()), torch.tensor(torch.nan))


def backend_attribute_under_fullgraph(wrap):
    def fn(x):
        torch.backends.mkldnn.enabled = False
        y = torch.nn.functional.gelu(x)
        torch.backends.mkldnn.enabled = True
        return y

    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    return wrap(fn, fullgraph=True)(torch.randn(999))


LIMITS = [
    branch_on_floats_that_cancel,
    builtin_max_under_fullgraph,
    hook_before_an_unused_output,
    error_caught_inside_the_function,
    python_state_behind_allow_in_graph,
    reentrant_checkpoint_under_fullgraph,
    float64_scalar_read_twice_under_fullgraph,
    weight_shared_across_a_break_in_the_functions_own_autocast,
    unused_index_out_of_range,
    second_derivative,
    gradient_between_two_outputs,
    separate_backward_passes_through_one_graph,
    write_to_what_an_unused_branch_saved,
    weight_used_as_it_is_and_cast_by_autocast,
    code_that_asks_whether_it_is_compiled,
    numpy_under_fullgraph,
    error_class_under_fullgraph,
    backend_attribute_under_fullgraph,
]


def check(limit, context):
    torch.manual_seed(0)
    expected = limit(lambda function, **_: function)
    torch.manual_seed(0)
    with context():
        assert_same_bits(limit(compiled), expected)


@pytest.mark.parametrize("limit", LIMITS)
def test_compiled(limit, request):
    if limit is not float64_scalar_read_twice_under_fullgraph or torch.__version__ < "2.14":
        request.applymarker(pytest.mark.xfail(strict=True, raises=(AssertionError, RuntimeError)))
    check(limit, contextlib.nullcontext)


@pytest.mark.parametrize("limit", LIMITS)
def test_forced_to_eager(limit):
    check(limit, lambda: torch.compiler.set_stance("force_eager"))
