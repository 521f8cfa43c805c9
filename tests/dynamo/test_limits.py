"""The limits in docs/promise.md. Each gives one warning, at the user's line, and has a way out."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from inductor_safe import LimitWarning
from inductor_safe.decisions import CompiledGraph, listening
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import compiled, leaf

LIMITS = []


def limit(warning, *, outcome=None, way_out=None, since=None):
    """`outcome` is what the compiled program gives, or None for eager's result up to rounding.

    `way_out` holds the arguments with which it is exact and still compiled.
    """

    def enter(program):
        is_mended = since is not None and torch.__version__ >= since
        marks = [pytest.mark.skip(reason="this torch has mended it")] * is_mended
        LIMITS.append(
            pytest.param(program, warning, outcome, way_out, id=program.__name__, marks=marks)
        )

    return enter


MAY_BREAK = {"fullgraph": False}


@limit("may add up in another order")
def second_derivative_through_a_saved_output(wrap):
    x = leaf(999)
    y = wrap(lambda x: (x.sin() * x).exp())(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (slope.square() + y * y).sum().backward()
    return x.grad


@limit("an input has been overwritten", outcome="RuntimeError")
def second_derivative_after_a_write_to_a_large_input(wrap):
    x, shift = leaf(9999), torch.randn(9999)
    y = wrap(lambda x, shift: (x + shift).sin())(x, shift)
    shift.zero_()
    return torch.autograd.grad(y.sum(), x, create_graph=True)


@limit("an input has been overwritten")
def mode_around_a_backward_pass_after_a_large_write(wrap):
    weight, state = leaf(70000), torch.ones(70000)
    y = wrap(lambda: ((weight * state.clone()).sum(), state.mul_(0.5))[0])()
    with FlopCounterMode(display=False):
        return torch.autograd.grad(y, weight)[0]


@limit("reaches Python state", outcome=[3.0], way_out=MAY_BREAK)
def state_that_changes_under_a_checkpoint(wrap, fullgraph=True):
    def shifted(x):
        return checkpoint(lambda t: (t + shifts[0]) * (t - 1), x, use_reentrant=False)

    shifts, x = [2.0], torch.ones(1, requires_grad=True)
    y = wrap(shifted, fullgraph=fullgraph)(x)
    shifts[0] = 5.0
    return torch.autograd.grad(y, x)[0].tolist()


@limit("is told yes", outcome=[3.0], way_out=MAY_BREAK)
def question_whose_eager_branch_needs_a_break(wrap, fullgraph=True):
    def program(x):
        if torch.compiler.is_compiling():
            return x * 3
        torch._dynamo.graph_break()
        return x * 2

    return wrap(program, fullgraph=fullgraph)(torch.ones(1)).tolist()


@limit("read only once", outcome=[2.0], way_out=MAY_BREAK)
def state_behind_an_untraceable_function(wrap, fullgraph=True):
    factors = [2]
    scale = torch.compiler.allow_in_graph(
        lambda x: (torch._dynamo.graph_break(), x * factors[-1])[1]
    )
    program = wrap(lambda x: scale(x) + 0, fullgraph=fullgraph)
    program(torch.ones(1))
    factors.append(3)
    return program(torch.ones(1)).tolist()


@limit("NumPy calls", way_out=MAY_BREAK)
def numpy_call(wrap, fullgraph=True):
    values = np.random.default_rng(0).standard_normal((99, 999), dtype=np.float32)
    return wrap(lambda x: x * torch.from_numpy(values.sum(0)), fullgraph=fullgraph)(torch.ones(1))


@limit("class of its own", outcome="TorchRuntimeError", way_out=MAY_BREAK)
def error_found_while_tracing(wrap, fullgraph=True):
    return wrap(lambda x: (x * 2).add(x[1:]), fullgraph=fullgraph)(torch.ones(3))


@limit("use_reentrant=True", outcome=True, way_out=MAY_BREAK)
def reentrant_checkpoint(wrap, fullgraph=True):
    weight = leaf(3)
    program = wrap(
        lambda x: checkpoint(lambda t: t * weight, x + 1, use_reentrant=True), fullgraph=fullgraph
    )
    return program(torch.ones(3)).requires_grad


@limit("arithmetic on floats", outcome=[2.0], way_out=MAY_BREAK)
def branch_on_floats_that_cancel(wrap, fullgraph=True):
    def gain(a, b):
        return 1 if a + b - a == b else 3

    program = wrap(lambda x, a, b: x * 2 * gain(a, b), dynamic=True, fullgraph=fullgraph)
    return program(torch.ones(1), 0.3, 1e-9).tolist()


@limit("`min` or `max`", outcome=True, way_out=MAY_BREAK)
def builtin_max(wrap, fullgraph=True):
    program = wrap(lambda a, b: max(a * 2, b), fullgraph=fullgraph)
    return bool(program(torch.ones(()), torch.tensor(torch.nan)).isnan())


@limit("torch.backends", way_out=MAY_BREAK)
def backend_attribute(wrap, fullgraph=True):
    def gelu(x):
        torch.backends.mkldnn.enabled = False
        y = torch.nn.functional.gelu(x)
        torch.backends.mkldnn.enabled = True
        return y

    return wrap(lambda x: gelu(x * 2), fullgraph=fullgraph)(torch.randn(999))


def outcome_of(program, wrap, **arguments):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            found = program(wrap, **arguments)
        except (RuntimeError, AssertionError) as error:
            found = type(error).__name__
    return found, [warning for warning in warned if warning.category is LimitWarning]


def uncompiled(function, **_):
    return function


@pytest.mark.parametrize(("program", "warning", "outcome", "way_out"), LIMITS)
def test_a_limit_is_loud_and_has_a_way_out(program, warning, outcome, way_out):
    expected, _ = outcome_of(program, uncompiled)
    actual, warned = outcome_of(program, compiled)
    lines, first = inspect.getsourcelines(program)
    told = [found for found in warned if warning in str(found.message)]
    assert told
    assert len({found.lineno for found in told}) == len(warned)
    assert all(w.filename == __file__ and first < w.lineno <= first + len(lines) for w in told)
    if outcome is None:
        torch.testing.assert_close(
            actual, expected, rtol=0.05, atol=0.05 * expected.abs().max().item()
        )
    else:
        assert actual == outcome != expected
    if way_out:
        torch.compiler.reset()
        with listening() as heard:
            actual, warned = outcome_of(program, compiled, **way_out)
        assert_same_bits(actual, outcome_of(program, uncompiled, **way_out)[0])
        assert not warned
        assert any(isinstance(decision, CompiledGraph) for decision in heard)
