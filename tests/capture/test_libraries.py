"""Installed libraries that ask whether they are being compiled."""

import importlib.util
import sys

import pytest
import torch

from inductor_safe.decisions import listening
from inductor_safe.testing import assert_same_bits
from tools.comparison import without_kernels

LIBRARY = """
import contextvars

import torch

CALLS = contextvars.ContextVar("calls")

def third(x):
    return x * (1 / 3) if torch.compiler.is_compiling() else x / 3

def checked(x):
    if not torch.compiler.is_compiling():
        CALLS.set(1)
    return x

def third_if_finite(x):
    return x / 3 if not torch.compiler.is_compiling() and x.isfinite().all() else x * (1 / 3)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    path = tmp_path / "site-packages" / "some_library.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("some_library", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "some_library", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_library_takes_eagers_branch_wherever_it_can_be_traced(library, fullgraph):
    def fn(x):
        return library.third(library.checked(library.third(library.checked(x))))

    x = torch.randn(999)
    with listening() as graphs:
        actual = torch.compile(fn, backend=without_kernels, fullgraph=fullgraph)(x)
    assert_same_bits(actual, fn(x))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "fullgraph", [False, pytest.param(True, marks=pytest.mark.xfail(raises=AssertionError))]
)
def test_a_branch_on_values_is_worth_a_graph_break(library, fullgraph):
    def fn(x):
        return library.third_if_finite(x + 1) * 2

    x = torch.randn(999)
    assert_same_bits(torch.compile(fn, backend=without_kernels, fullgraph=fullgraph)(x), fn(x))


def test_a_later_graph_break_does_not_change_the_answer(library):
    def fn(x):
        y = library.third(x)
        torch._dynamo.graph_break()
        return y + 1

    x = torch.randn(999)
    assert_same_bits(torch.compile(fn, backend=without_kernels)(x), fn(x))


def test_other_backends_hear_the_truth(library):
    x = torch.randn(999)
    torch.compile(lambda x: library.third(x), backend=without_kernels)(x)
    assert_same_bits(torch.compile(lambda x: library.third(x), backend="eager")(x), x * (1 / 3))
