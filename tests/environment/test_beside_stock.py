"""Stock Inductor in the same process and cache, before us, after us and on other threads."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inductor_safe import decisions
from inductor_safe.tensors.bits import same_bits
from inductor_safe.testing import assert_same_bits
from tests.environment.runs import PATIENCE


def program(x, y):
    """Stock rounds to 16 bits once, where eager rounds after each op."""
    return (x * y + x) * y


def copy_of(function):
    """Dynamo keeps what it compiled with the code object."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


@pytest.fixture
def case():
    args = torch.randn(999).bfloat16(), torch.randn(999).bfloat16()
    answers = {"inductor_safe": program(*args), "inductor": torch.compile(program)(*args)}
    assert not same_bits(*answers.values())
    torch.compiler.reset()
    return args, answers


def test_neither_takes_what_the_other_compiled(case):
    args, answers = case
    for backend in ("inductor_safe", "inductor") * 2:
        assert_same_bits(torch.compile(program, backend=backend)(*args), answers[backend])


@pytest.mark.parametrize("verify", ["off", "first"])
def test_threads_that_compile_and_call_at_once(case, verify):
    args, answers = case
    options = {"verify": verify, "fx_graph_cache": False}

    def ours():
        return torch.compile(copy_of(program), backend="inductor_safe", options=options)

    work = [("inductor_safe", function) for function in (ours(), ours(), *[ours()] * 2)]
    work += [("inductor", torch.compile(copy_of(program))) for _ in range(2)]
    together = threading.Barrier(len(work))

    def call(function):
        together.wait(PATIENCE)
        return [function(*args) for _ in range(20)]

    with decisions.listening(all_threads=True) as heard, ThreadPoolExecutor(len(work)) as pool:
        results = list(pool.map(call, [function for _, function in work]))
    assert_same_bits(results, [[answers[backend]] * 20 for backend, _ in work])
    assert len(heard) >= 3
    assert all(isinstance(graph, decisions.CompiledGraph) and graph.kernels for graph in heard)
