"""What happens when a graph cannot be compiled."""

import warnings

import pytest
import torch

from inductor_safe.capture import recorder
from inductor_safe.decisions import Cause, EagerGraph, listening
from inductor_safe.errors import BuildError, FallbackError
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import backend_with, compiled, leaf
from tools.comparison import OpByOp

pytestmark = pytest.mark.quick


def failing_on(failing_role):
    def compile_aten(graph, role):
        if role == failing_role:
            raise BuildError("no compiler")
        return OpByOp(graph, role)

    return compile_aten


def program(x):
    return (torch.nn.functional.dropout(x, 0.3) * x + x.sin()).sum()


def two_steps(function):
    torch.manual_seed(0)
    x = leaf(99)
    for _ in range(2):
        function(x).backward()
    return x.grad, torch.get_rng_state()


def causes(heard):
    return [decision.reason.cause for decision in heard if isinstance(decision, EagerGraph)]


@pytest.mark.parametrize("role", ["forward", "backward"])
def test_a_failed_build_warns_once_and_gives_eager_bits(role):
    backend = backend_with(failing_on(role), raise_on_failure=False)
    with listening() as heard, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        actual = two_steps(torch.compile(program, backend=backend))
    assert_same_bits(actual, two_steps(program))
    assert [
        "BuildError: no compiler" in str(w.message) for w in caught if w.category is RuntimeWarning
    ] == [True]
    assert causes(heard) == [Cause.COMPILE_FAILED]


@pytest.mark.parametrize("role", ["forward", "backward"])
def test_a_failed_build_raises_on_request(role):
    with pytest.raises(BuildError):
        two_steps(torch.compile(program, backend=backend_with(failing_on(role))))


def test_a_slip_in_the_recorder_is_not_taken_for_an_op_that_cannot_be_traced(monkeypatch):
    monkeypatch.delattr(recorder, "_QUERIES")
    with pytest.raises(NameError, match="_QUERIES"):
        compiled(lambda x: x + 1)(torch.ones(3))


def test_a_tensor_off_the_cpu():
    with listening() as heard, pytest.warns(RuntimeWarning, match="not on the CPU"):
        assert compiled(lambda x: x + 1)(torch.ones(3, device="meta")).is_meta
    assert causes(heard) == [Cause.NOT_ON_CPU]


def test_ctrl_c_while_compiling_leaves_the_graph_compilable():
    interruptions = [KeyboardInterrupt()]

    def compile_aten(graph, role):
        if interruptions:
            raise interruptions.pop()
        return OpByOp(graph, role)

    function = torch.compile(program, backend=backend_with(compile_aten))
    with pytest.raises(KeyboardInterrupt):
        two_steps(function)
    with listening() as heard:
        assert_same_bits(two_steps(function), two_steps(program))
    assert [decision.role for decision in heard] == ["forward", "backward"]


def overlapping_write(x, y):
    return x.add_(y) * 2


@pytest.mark.parametrize(
    ("fn", "make", "reason"),
    [
        (overlapping_write, lambda: ((memory := torch.ones(8))[::2], memory[1::2]), "overlap"),
        (overlapping_write, lambda: (torch.ones(3), torch.ones(3, requires_grad=True)), "history"),
    ],
    ids=["in some calls", "in every call"],
)
def test_on_fallback(fn, make, reason):
    def under(on_fallback):
        torch.compiler.reset()
        return torch.compile(fn, backend="inductor_safe", options={"on_fallback": on_fallback})

    for on_fallback, count in (("allow", 0), ("warn", 1)):
        function = under(on_fallback)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            assert_same_bits([function(*make()) for _ in range(2)], [fn(*make())] * 2)
        assert [reason in str(w.message) for w in caught] == [True] * count
    function = under("raise")
    for _ in range(2):
        with pytest.raises(FallbackError, match=reason):
            function(*make())
