"""What another backend has compiled never runs in our calls, and still runs in its own."""

import subprocess
import sys
import textwrap

import pytest
import torch

from inductor_safe.testing import assert_same_bits


def tripling(graph, inputs):
    return lambda *args: tuple(3 * result for result in graph(*args))


def double(x):
    return x * 2


def outer(x, tag):
    return double(x + len(tag))


@pytest.mark.parametrize("spender", ["inductor_safe", tripling], ids=["ours", "theirs"])
def test_past_the_recompile_limit(spender):
    x, theirs = torch.ones(()), torch.compile(double, backend=tripling)
    theirs(x)
    with torch._dynamo.config.patch(recompile_limit=2):
        for tag in "abc":
            torch.compile(outer, backend=spender)(x, tag)
        assert_same_bits(torch.compile(outer, backend="inductor_safe")(x, "d"), outer(x, "d"))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert theirs(x) == 6


def test_a_function_of_theirs_inside_ours_is_compiled_once():
    graphs = []
    inner = torch.compile(lambda x: x * 2, backend=lambda g, _: graphs.append(g) or tripling(g, _))
    hidden = torch.compiler.disable(lambda x: inner(x))
    ours = torch.compile(lambda x: hidden(x + 1), backend="inductor_safe")
    assert [ours(torch.ones(())).item() for _ in range(3)] == [12.0] * 3
    assert len(graphs) == 1


def test_code_that_was_compiled_before_the_backend_was_loaded():
    program = """
        import torch
        double, x = lambda x: x * 2, torch.ones(())
        theirs = torch.compile(double, backend=lambda graph, inputs: lambda x: (x * 3,))
        theirs(x)
        ours = torch.compile(double, backend="inductor_safe")
        with torch.compiler.set_stance("eager_on_recompile"):
            assert (ours(x), theirs(x)) == (2, 3)
        """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)
