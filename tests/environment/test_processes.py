"""Processes that die, are interrupted, or share a cache."""

import os
import signal
import threading
import time

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from inductor_safe.build import library
from inductor_safe.capture import tracing
from inductor_safe.execution import building
from inductor_safe.selfcheck import store
from inductor_safe.verification.replay import graph_call
from tests.environment.runs import HEALTHY, PATIENCE, observed, plain_run, program


def test_a_process_killed_while_it_builds_and_holds_the_lock(empty):
    run = empty.start(FAULT="kill -KILL $PPID; exit 1")
    assert run.result() is None
    assert run.process.exitcode == -signal.SIGKILL
    assert empty.files("*.lock")
    assert empty.run(never_giving_up_on_the_lock) == HEALTHY


def never_giving_up_on_the_lock():
    store._LOCK_SECONDS = -1
    return plain_run()


def killed_at_its_rename(number):
    replace, count = os.replace, iter(range(number, -1, -1))

    def replace_or_die(*args, **options):
        if next(count) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*args, **options)

    os.replace = replace_or_die
    return plain_run()


@pytest.mark.parametrize("number", [1, 2], ids=["before the binary", "before its link"])
def test_a_process_killed_while_it_fills_the_cache(warm, number):
    warm.forget("*.so")
    assert warm.run(killed_at_its_rename, number) is None
    assert warm.run() == HEALTHY


def beside_a_holder_that_hangs():
    store._LOCK_SECONDS = 0.1
    held = threading.Event()

    def hold():
        with store.filelock.FileLock(store.path("native").with_suffix(".lock")):
            held.set()
            threading.Event().wait()

    threading.Thread(target=hold, daemon=True).start()
    assert held.wait(PATIENCE)
    return plain_run()


def test_a_lock_that_is_never_freed_is_not_waited_for(warm):
    warm.forget("*.json", "*.pickle")
    assert warm.run(beside_a_holder_that_hangs) == HEALTHY


def test_four_processes_on_one_empty_cache(empty):
    runs = [empty.start() for _ in range(4)]
    assert [run.result() for run in runs] == [HEALTHY] * 4
    empty.builds()
    assert empty.run() == HEALTHY
    assert not empty.builds()


def torch_state():
    return {
        "dynamo": torch._dynamo.config.enable_dynamo_decompositions,
        "numpy": torch._dynamo.config.trace_numpy,
        "inductor": torch._inductor.config.max_autotune,
        "gradients": torch.is_grad_enabled(),
        "modes": (_get_current_dispatch_mode_stack(), torch._C._len_torch_function_stack()),
        "keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "compiling": torch.compiler.is_compiling(),
        "threads": [thread.name for thread in threading.enumerate() if not thread.daemon],
    }


def ctrl_c_once(owner, name):
    original = getattr(owner, name)

    def interrupted(*args, **options):
        setattr(owner, name, original)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)  # on another thread, this work outlasts the interruption
        return original(*args, **options)

    setattr(owner, name, interrupted)


def timing_out_in(stage):
    """A `TimeoutError` is an `OSError`, which more places catch than any other."""

    def time_out(*_):
        raise TimeoutError("of the request")

    signal.signal(signal.SIGINT, time_out)
    ctrl_c_once(
        *{
            "dynamo": (torch._dynamo.output_graph.OutputGraph, "create_node"),
            "recording": (tracing._Trace, "_record_forward"),
            "building": (library, "_from_folder"),
            "backward": (building.Builder, "_backward"),
            "checking": (graph_call.GraphCall, "rehearsal"),
        }[stage]
    )
    compiled = torch.compile(program, backend="inductor_safe", options={"verify": "first"})
    first = observed(compiled)
    second = observed(compiled)
    assert signal.getsignal(signal.SIGINT) is time_out
    return first.error, first.warnings + second.warnings, second.exact, first.fused + second.fused


@pytest.mark.parametrize("stage", ["dynamo", "recording", "building", "backward", "checking"])
def test_a_timeout_reaches_the_caller_and_the_graph_compiles_later(warm, stage):
    warm.forget("*.pickle")
    assert warm.run(timing_out_in, stage) == (
        "TimeoutError: of the request",
        [],
        True,
        HEALTHY.fused,
    )


def interrupted_in(stage):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    before = torch_state()
    if stage == "dynamo":
        ctrl_c_once(torch._dynamo.output_graph.OutputGraph, "create_node")
    elif stage == "recording":
        ctrl_c_once(tracing._Trace, "_record_forward")
    else:
        # More output than a pipe holds, so that the signal comes while the build is waited for.
        os.environ["FAULT"] = 'echo $$ > "$TMPDIR/pid"; seq 99999; kill -INT $PPID; exec sleep 60'
    compiled = torch.compile(program, backend="inductor_safe", options={"max_autotune": True})
    error = observed(compiled).error
    changed = {name: value for name, value in torch_state().items() if value != before[name]}
    os.environ.pop("FAULT", None)
    return error, changed, observed(compiled)


@pytest.mark.parametrize("stage", ["dynamo", "recording", "building"])
def test_ctrl_c_leaves_nothing_active_and_the_next_call_works(warm, stage, tmp_path):
    warm.forget("*.pickle")
    if stage == "building":
        warm.forget("*.so", "*.json")
    assert warm.run(interrupted_in, stage) == ("KeyboardInterrupt: ", {}, HEALTHY)
    if stage == "building":
        with pytest.raises(ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), 0)
