"""Warm starts."""

import functools
import itertools

import pytest
import torch

from inductor_safe.capture import tracing
from inductor_safe.execution import cache
from inductor_safe.host import determinants
from tests.capture.checks import leaf
from tests.fusing import threads
from tools.comparison import compare

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A place for graphs alone. Kernels stay where they are, and need not be built again."""
    monkeypatch.setattr(cache, "_root", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def traces(monkeypatch):
    """One entry for each trace that is made."""
    made, run = [], tracing._Trace.run
    monkeypatch.setattr(tracing._Trace, "run", lambda *args: made.append(1) or run(*args))
    return made


def start(program, *shapes, **options):
    outcome = compare(lambda: (program, [(leaf(*shape),) for shape in shapes]), **options)
    assert outcome.difference is None
    return outcome.compiled_graphs


def program(x):
    return (x * 2 + 1).prod(0).sin(), x.T


def test_a_warm_start_traces_nothing_and_records_the_same_decisions(traces):
    cold = start(program, (3, 9), dynamic=True)
    traces.clear()
    assert start(program, (5, 7), dynamic=True) == cold
    assert not traces


def test_a_cached_forward_gets_a_backward_for_new_gradients(traces):
    start(program, (3, 9))
    traces.clear()
    start(program, (3, 9), seed=lambda _, output: torch.ones(()).expand(output.shape))
    assert len(traces) == 1


def test_the_two_zeros_are_different_programs():
    for zero in (0.0, -0.0):
        start(lambda x, zero=zero: x.detach() * zero, (9,))


def test_autocast_is_part_of_the_key():
    def product(x):
        return (x @ x.T).detach()

    for needs_gradient, is_on in itertools.product((True, False), (False, True)):
        x = torch.randn(3, 9, requires_grad=needs_gradient)
        with torch.autocast("cpu", enabled=is_on):
            assert compare(lambda x=x: (product, (x,))).difference is None


def test_another_environment_misses(traces, monkeypatch):
    start(program, (3, 9))
    traces.clear()
    monkeypatch.setattr(determinants, "fingerprint", lambda: "another machine")
    start(program, (3, 9))
    assert traces


def test_a_truncated_entry_is_replaced(folder, traces):
    start(program, (3, 9))
    for path in folder.rglob("*.pickle"):
        path.write_bytes(path.read_bytes()[:-9])
    for traced_again in (True, False):
        traces.clear()
        start(program, (3, 9))
        assert bool(traces) == traced_again


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setattr(cache, "_root", lambda: folder / "file")
    assert start(program, (3, 9))


def test_a_graph_that_calls_user_code_has_no_key():
    def key_of_a_call(function):
        graph = torch.fx.Graph()
        graph.output(graph.call_function(function, (graph.placeholder("x"),)))
        return cache.graph_key(torch.fx.GraphModule({}, graph))

    relu = torch.nn.functional.relu
    assert key_of_a_call(relu)
    assert key_of_a_call(program) is None
    assert key_of_a_call(functools.wraps(relu)(lambda x: x.sin())) is None


def test_other_strides_are_another_program():
    def flattened(x):
        return x.reshape(-1)[::2] * 2 + 1

    for x in (torch.randn(4, 6), torch.randn(6, 4).T):
        outcome = compare(lambda x=x: (flattened, (x,)))
        assert (outcome.difference, outcome.how_it_ran, outcome.declined) == (None, "fused", False)


def test_an_entry_serves_only_the_sizes_that_its_guard_allows():
    def first_columns(x):
        return x.detach()[:, :5] * 2 + 1

    for shape in [(3, 9), (3, 4)]:
        start(first_columns, shape, dynamic=True)


@pytest.mark.parametrize(("count", "freezing"), [(3, False), (2, True)])
def test_another_thread_count_or_engine_misses(count, freezing, traces):
    for threads_now, options in ((2, {}), (count, {"freezing": freezing})):
        traces.clear()
        torch.compiler.reset()
        with threads(threads_now):
            torch.compile(program, backend="inductor_safe", options=options)(torch.randn(3, 9))
        assert traces
