"""A timeout reaches the caller at whichever line of a compiled call it strikes."""

import functools
import itertools
import signal
import sys

import pytest
import torch
from torch import nn

from inductor_safe.host import environment, interruptions
from inductor_safe.testing import assert_same_bits


class Timeout(TimeoutError, RuntimeError):
    """Of the two classes that an `except` is likeliest to take for an error of its own."""


def time_out(*_):
    raise Timeout


@pytest.fixture
def handler():
    before = signal.signal(signal.SIGUSR1, time_out)
    yield
    signal.signal(signal.SIGUSR1, before)


def lines_that_lose_it(call):
    """Makes `call` once for each line of ours that it runs, with a signal at that line."""
    struck, lost = set(), []
    # Dynamo drops what its guards raise, and a handler cannot strike while it is being replaced.
    left_out = (str(environment.PACKAGE / "dynamo" / "guard"), interruptions.__file__)

    def strike(frame, event, _):
        file = frame.f_code.co_filename
        if file.startswith(left_out):
            return None
        is_ours = file.startswith((str(environment.PACKAGE), "<inductor_safe"))
        if is_ours and event == "line" and (file, frame.f_lineno) not in struck:
            struck.add((file, frame.f_lineno))
            lost.append((file, frame.f_lineno))
            signal.raise_signal(signal.SIGUSR1)
        return strike if is_ours else None

    for _ in itertools.count():
        count, before = len(struck), sys.gettrace()
        sys.settrace(strike)
        try:
            call()
        except Timeout:
            lost.pop()
        finally:
            sys.settrace(before)
            torch.set_grad_enabled(True)  # a signal may strike inside a `finally`
        if len(struck) == count:
            assert count > 50
            return lost


@pytest.mark.parametrize("engine", ["native", "inductor"])
def test_no_line_of_a_training_step_swallows_it(handler, engine):
    layer, x = nn.Linear(512, 512), torch.randn(2, 3, 512)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    loss = lambda: (layer(x).relu() * 2).reshape(-1).cumsum(0)  # noqa: E731
    compile = functools.partial(torch.compile, backend="inductor_safe", options={"engine": engine})
    run, update = compile(loss), compile(lambda: optimizer.step())

    def step():
        optimizer.zero_grad()
        run().mean().backward()
        update()

    step()
    assert lines_that_lose_it(step) == []
    assert_same_bits(run(), loss())


def test_a_handler_is_recognised_after_it_has_removed_itself(handler):
    def once(message, number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise RuntimeError(message)

    signal.signal(signal.SIGUSR1, functools.partial(once, "too late"))
    for fail in (lambda: signal.raise_signal(signal.SIGUSR1), lambda: torch.ones(2).view(3)):
        with pytest.raises(RuntimeError) as raised:
            fail()
        assert interruptions.comes_from_a_handler(raised.value) == ("late" in str(raised.value))
