"""A function that compiling does not make faster runs uncompiled. The clock is the test's own."""

import copy
import gc
import inspect
import io
import threading
import types

import pytest
import torch

from inductor_safe import decisions, toggle
from inductor_safe.dynamo import fastest
from inductor_safe.execution.dispatch import CapturedGraph
from inductor_safe.host import jobs, progress
from inductor_safe.testing import assert_same_bits

DEFAULTS = {"on_mismatch": "fallback"}


@pytest.fixture
def compiled_sizes(monkeypatch):
    """An eager call takes one tick. A compiled one takes two if it is small, and half otherwise."""
    sizes, now, real = [], [0.0], CapturedGraph.__call__

    def call(self, *args):
        sizes.append(max(x.numel() for x in args if torch.is_tensor(x)))
        now[0] += 1 if sizes[-1] < 1000 else -0.5
        return real(self, *args)

    def read():
        now[0] += 1
        return now[0]

    monkeypatch.setattr(CapturedGraph, "__call__", call)
    monkeypatch.setattr(fastest, "time", types.SimpleNamespace(perf_counter=read))
    return sizes


def count_and_scale(x, calls):
    calls += 1
    return x * 2 + 1


def test_each_range_of_sizes_takes_its_faster_way_and_no_call_is_repeated(compiled_sizes):
    run = torch.compile(count_and_scale, backend="inductor_safe", dynamic=True, options=DEFAULTS)
    calls, inputs = torch.zeros(()), (torch.randn(9), torch.randn(5000))
    with decisions.listening() as heard:
        for turn in range(100):
            if turn == 60:
                assert compiled_sizes.count(5000) == 57
                compiled_sizes.clear()
            for x in inputs:
                assert_same_bits(run(x, calls), x * 2 + 1)
    assert (compiled_sizes, calls) == ([5000] * 40, 200)
    assert [str(one) for one in heard[1:]] == [
        "graph runs eagerly: compiling does not make it faster "
        "(some calls of count_and_scale took 2.00 times eager's time)"
    ]
    for _ in range(300):  # It is tried again.
        run(inputs[0], calls)
    assert compiled_sizes.count(9) == 15


def test_it_stays_compiled_while_tuning_confirms_sizes(compiled_sizes, monkeypatch):
    run = torch.compile(count_and_scale, backend="inductor_safe", dynamic=True, options=DEFAULTS)
    calls, x = torch.zeros(()), torch.randn(9)
    run(x, calls)
    for _ in range(99):
        monkeypatch.setattr(fastest.tuner, "sizes_confirmed", fastest.tuner.sizes_confirmed + 1)
        run(x, calls)
    assert len(compiled_sizes) == 100
    for _ in range(100):
        run(x, calls)
    compiled_sizes.clear()
    run(x, calls)
    assert not compiled_sizes


@pytest.mark.parametrize(
    "case", ["on_mismatch", "on_fallback", "verify", "diff", "gradients", "checkpoint"]
)
def test_it_stays_compiled_where_faults_are_looked_for_or_gradients_follow(
    compiled_sizes, monkeypatch, case
):
    strict = {"on_mismatch": "raise", "on_fallback": "raise", "verify": "always"}
    options = DEFAULTS | ({case: strict[case]} if case in strict else {})
    monkeypatch.setenv(toggle.JOURNAL, "a run" if case == "diff" else "")
    run = torch.compile(lambda x: x * 2 + 1, backend="inductor_safe", options=options)
    x = torch.randn(9, requires_grad=case == "gradients")
    for _ in range(60):
        compiled_sizes.clear()
        if case == "checkpoint":
            torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False)
        else:
            run(x)
        assert compiled_sizes


@pytest.mark.parametrize("first_use", [0, 70])
def test_no_call_gets_the_bits_of_another_backend_that_the_trace_takes_in(
    compiled_sizes, first_use
):
    inner = torch.compile(lambda x: x * 3, backend=lambda *_: lambda x: (x,), fullgraph=True)
    outer = lambda x, is_used: (inner(x) if is_used else x * 3) + 1  # noqa: E731
    run, x = torch.compile(outer, backend="inductor_safe", options=DEFAULTS), torch.randn(9)
    for turn in range(80):
        assert_same_bits(run(x, turn >= first_use), x * 3 + 1)


def test_calls_under_another_stance_are_no_trial(compiled_sizes, monkeypatch):
    run = torch.compile(lambda x: x * 2 + 1, backend="inductor_safe", options=DEFAULTS)
    monkeypatch.delattr(fastest.Race, "note")
    with torch.compiler.set_stance("force_eager"):
        assert all(run(torch.ones(1)) == 3 for _ in range(60))


def test_the_compiled_function_looks_as_it_does_under_any_backend():
    run = torch.compile(count_and_scale, backend="inductor_safe")
    assert run.__wrapped__ is torch._dynamo.eval_frame.innermost_fn(run) is count_and_scale
    assert inspect.signature(run) == inspect.signature(count_and_scale)
    outer = torch.compile(lambda x: run(x, 1) + 1, backend="eager", fullgraph=True)
    assert outer(torch.ones(1)) == 4
    model = copy.deepcopy(torch.compile(torch.nn.Identity(), backend="inductor_safe"))
    assert model(torch.ones(1)) == 1


def test_a_changing_length_spares_the_compilation_for_a_changing_batch():
    run, thresholds = (
        torch.compile(lambda x: x * 2 + 1, backend="inductor_safe"),
        gc.get_threshold(),
    )
    with decisions.listening() as heard:
        for shape in ((4, 9), (4, 7), (3, 8)):
            assert_same_bits(run(x := torch.randn(shape)), x * 2 + 1)
    assert (len(heard), gc.get_threshold()) == (2, thresholds)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_start_shows_its_progress_on_a_terminal_alone(monkeypatch, is_terminal):
    screen, looked = io.StringIO(), threading.Event()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)

    def work():
        with jobs.stage("building kernels"):
            while not looked.wait(3 * jobs.SECONDS_BETWEEN_LOOKS):
                if "building" in screen.getvalue() or not is_terminal:
                    looked.set()

    jobs.run(work, "compiling a graph")
    shown = screen.getvalue()
    assert (
        shown.endswith("compiling a graph: building kernels\r\x1b[K") if is_terminal else not shown
    )
