"""One thing changes between two processes. The warm cache must give what a cold one gives."""

import functools
import os
import random
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F

from inductor_safe import decisions, toggle
from inductor_safe.capture import tracing
from inductor_safe.host import overrides
from inductor_safe.tensors.bits import same_bits
from inductor_safe.testing import assert_same_bits
from tests.environment.runs import Machine

_kept = []


def program(x, weight, bias):
    mixed = F.linear(x.transpose(0, 1), weight, bias)
    return (torch.sign(mixed) * 2 + F.softsign(mixed).relu()) @ weight


def register(op, kernel, key):
    _kept.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _kept[-1].impl(op, kernel, key)


def a_backward(factor):
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x > 0).float() - (x < 0).float())
        backward = staticmethod(lambda ctx, gradient: gradient * factor)

    register("sign", StraightThrough.apply, "AutogradCPU")


def a_kernel(factor):
    """It is ATen's on every value of the self-check, and not on the program's."""
    register("relu", lambda x: x.clamp_min(0) * (factor if x.dim() == 3 else 1), "CPU")


def an_operator(factor):
    torch.Tensor.__matmul__ = lambda a, b: torch.matmul(a, b) * factor


def a_method_behind_a_function(factor):
    torch.Tensor.abs = lambda x: torch.abs(x) * factor


def a_method_for_another(_):
    torch.Tensor.abs = torch.Tensor.square


def a_variable(_):
    os.environ["TORCH_LINEAR_FLATTEN_3D"] = toggle.ENVIRONMENT_AT_IMPORT[
        "TORCH_LINEAR_FLATTEN_3D"
    ] = "1"


CHANGES = [
    a_backward,
    a_kernel,
    an_operator,
    a_method_behind_a_function,
    a_method_for_another,
    a_variable,
]


def step(function, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (9, 7, 600), (33, 600), (33,)
    args = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    result = function(*args)
    return [result, *torch.autograd.grad(result, args, result.detach())]


def after(change, factor, seed):
    """Whether the compiled step is eager's, the roles of its fused graphs, and eager's step."""
    if change:
        change(factor)
    with decisions.listening() as heard:
        actual = step(torch.compile(program, backend="inductor_safe"), seed)
    expected = step(program, seed)
    fused = [graph.role for graph in heard if getattr(graph, "kernels", None)]
    return all(map(same_bits, actual, expected)), fused, [t.detach().numpy() for t in expected]


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory, compiler):
    machine = Machine(tmp_path_factory.mktemp("unchanged"), compiler)
    exact, fused, results = machine.run(after, None, 0, 0)
    assert (exact, fused) == (True, ["forward", "backward"])
    return machine.cache, results


@pytest.mark.parametrize("change", CHANGES)
def test_a_warm_cache_follows(change, unchanged, empty):
    cache, before = unchanged
    shutil.copytree(cache, empty.cache, symlinks=True)
    factors = random.Random(change.__name__).sample(range(2, 9), 2)
    for factor in factors if change in (a_backward, an_operator) else factors[:1]:
        exact, fused, now = empty.run(after, change, factor, 0)
        assert any((a != b).any() for a, b in zip(before, now, strict=True)), "it changed nothing"
        assert (exact, fused) == (True, ["forward", "backward"])
        before = now


def with_compile_wrapped():
    original = torch.compile  # as Lightning does when it is imported
    torch.compile = functools.wraps(original)(lambda *args, **options: original(*args, **options))
    tracing.trace_forward = tracing.trace_backward = None
    return after(None, 0, 0)[:2]


def test_a_warm_cache_holds_under_a_wrapped_torch_compile(unchanged, empty):
    shutil.copytree(unchanged[0], empty.cache, symlinks=True)
    assert empty.run(with_compile_wrapped) == (True, ["forward", "backward"])
    assert not empty.builds()


def changed_after_the_first_call():
    compiled = torch.compile(program, backend="inductor_safe")
    step(compiled, 1)
    for change in (an_operator, a_kernel, a_backward):
        change(3)
        assert_same_bits(step(compiled, 1), step(program, 1))
    return True


def test_a_compiled_function_follows_too(unchanged, empty):
    shutil.copytree(unchanged[0], empty.cache, symlinks=True)
    assert empty.run(changed_after_the_first_call)


@pytest.mark.quick
def test_only_a_variable_that_aten_may_have_read_keeps_programs_off_the_disk(monkeypatch):
    monkeypatch.setenv("TORCH_LOGS", "+inductor_safe")
    assert overrides.unknowable() is None
    monkeypatch.setenv("MKL_CBWR", "a value that the process did not start with")
    assert overrides.unknowable() == "the environment"
