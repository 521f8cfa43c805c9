"""Libraries, installed or not, that ask whether they are being compiled."""

import importlib.util
import sys

import pytest
import torch

from inductor_safe.decisions import listening
from inductor_safe.testing import assert_same_bits
from tools.comparison import without_kernels

pytestmark = pytest.mark.filterwarnings("error::inductor_safe.errors.LimitWarning")

LIBRARY = """
import contextvars
import warnings

import torch

CALLS = contextvars.ContextVar("calls")

def third(x):
    return x * (1 / 3) if torch.compiler.is_compiling() else x / 3

def checked(x):
    if not torch.compiler.is_compiling():
        CALLS.reset(CALLS.set(1))
    return x

def third_if_finite(x):
    return x / 3 if not torch.compiler.is_compiling() and x.isfinite().all() else x * (1 / 3)

def third_if(x, holds):
    return x / 3 if not torch.compiler.is_compiling() and holds(x) else x * (1 / 3)

def third_with_a_warning(x):
    if torch.compiler.is_compiling():
        return x * (1 / 3)
    warnings.warn("the slow path", PendingDeprecationWarning)
    return x / 3

def third_if_counted(x):
    if torch.compiler.is_compiling():
        return x * (1 / 3)
    CALLS.set(1)
    return x / 3

def is_tracing():
    return torch.compiler.is_compiling()

def third_in_a_skipped_frame(x):
    for _ in range(1):
        if x.sum() > 1e9:
            break
    return x * (1 / 3) if is_tracing() else x / 3

def third_by_asking_again(x):
    return third_in_a_helper(x) if is_tracing() else x / 3

def third_in_a_helper(x):
    return x * (1 / 3) if is_tracing() else x / 3

def is_captured(device):
    try:
        return device.is_current_stream_capturing()
    except RuntimeError:
        return False

def third_unless_captured(x):
    is_recorded = is_tracing() or is_captured(torch.cuda) or is_captured(torch.xpu)
    return x * (1 / 3) if is_recorded else x / 3

def pinned(x):
    if not is_tracing():
        torch._dynamo.mark_static_address(x)
    return x * 2

def validated(x):
    if not is_tracing() and len(x) != 3:
        raise ValueError("three rows")
    return x * 2

def third_and_counted(x):
    y = third(x) if torch.compiler.is_compiling() and torch.compiler.is_compiling() else x / 3
    y = y * 1.1 if torch.compiler.is_compiling() else y
    CALLS.set(1)
    return y
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    path = tmp_path / "vendored" / "some_library.py"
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


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_branch_on_values_gets_a_graph_break_or_a_guard(library, fullgraph):
    def fn(x):
        return library.third_if_finite(x + 1) * 2

    compiled, x = torch.compile(fn, backend=without_kernels, fullgraph=fullgraph), torch.randn(999)
    for x[0] in (0, torch.inf, 1):
        assert_same_bits(compiled(x), fn(x))


@pytest.mark.parametrize(
    "holds",
    [
        pytest.param(lambda x: torch.equal(x, x + 0), id="equal"),
        pytest.param(lambda x: 0 not in x.tolist(), id="tolist"),
        pytest.param(lambda x: len(x.nonzero()) > 4, id="nonzero"),
        pytest.param(lambda x: x.numpy().all(), id="numpy"),
    ],
)
def test_so_is_any_other_look_at_values(library, holds):
    def fn(x):
        return library.third_if(x + 1, holds) * 2

    x = torch.randn(99)
    assert_same_bits(torch.compile(fn, backend=without_kernels)(x), fn(x))


@pytest.mark.filterwarnings("ignore:the slow path")
@pytest.mark.parametrize(
    "how", ["", "_with_a_warning", "_and_counted", "_in_a_skipped_frame", "_by_asking_again"]
)
def test_other_graph_breaks_do_not_change_the_answer(library, how):
    third = getattr(library, f"third{how}")

    def fn(x):
        y = third(x)
        library.CALLS.set(2)
        return y + 1

    x = torch.randn(999)
    assert_same_bits(torch.compile(fn, backend=without_kernels)(x), fn(x))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the answer may change")
def test_asking_an_absent_accelerator_breaks_no_graph(library):
    def fn(x):
        return library.third_unless_captured(x + 1) * 2

    x = torch.randn(999)
    assert_same_bits(torch.compile(fn, backend=without_kernels, fullgraph=True)(x), fn(x))


def test_a_call_that_is_forbidden_in_graphs_stays_guarded(library):
    def fn(x):
        return library.third(library.pinned(library.third(x)))

    x = torch.randn(999)
    assert_same_bits(torch.compile(fn, backend=without_kernels)(x), fn(x))


def test_a_librarys_checks_still_raise(library):
    compiled = torch.compile(lambda x: library.validated(x + 1), backend=without_kernels)
    with pytest.raises(ValueError, match="three rows"):
        compiled(torch.randn(9))


def test_the_answer_holds_after_any_number_of_guards(library):
    exec(f"def fn(x):\n    return third({'checked(' * 30}x{')' * 30})", vars(library))
    x = torch.randn(999)
    assert_same_bits(torch.compile(library.fn, backend=without_kernels)(x), library.fn(x))


def test_a_question_that_guards_both_a_context_variable_and_arithmetic(library):
    x = torch.randn(999)
    compiled = torch.compile(lambda x: library.third_if_counted(x), backend=without_kernels)
    assert_same_bits(compiled(x), library.third_if_counted(x))


def test_other_backends_hear_the_truth(library):
    x = torch.randn(999)
    torch.compile(lambda x: library.third(x), backend=without_kernels)(x)
    assert_same_bits(torch.compile(lambda x: library.third(x), backend="eager")(x), x * (1 / 3))
