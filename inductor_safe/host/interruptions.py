"""Lets an exception from the program's own signal handler, such as a timeout, reach its caller.

Compiling catches errors in many places, torch's among them, and would take it for a failure of its
own. So it travels as Ctrl-C does, inside an exception that is no `Exception`.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_MOST_SIGACTION_BYTES = 512

_thread = threading.local()


class Interrupted(BaseException):
    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def delivered() -> Iterator[None]:
    """No `except Exception` inside the block sees an interruption. It is raised after the block."""
    if getattr(_thread, "is_inside", False):
        yield
        return
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _thread, "is_inside", False)
            _thread.is_inside = True
            if threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():
                    handler = signal.getsignal(number)
                    if callable(handler) and handler is not signal.default_int_handler:
                        stack.enter_context(_wrapped(number, handler))
            yield
    except Interrupted as interruption:
        raise interruption.error from interruption.error.__cause__


def as_interruption(error: BaseException) -> BaseException:
    """What to raise for an `error` that is known to come from outside."""
    is_carried = isinstance(error, Exception) and getattr(_thread, "is_inside", False)
    return Interrupted(error) if is_carried else error  # type: ignore[arg-type]


def comes_from_a_handler(error: BaseException) -> bool:
    """For an `except` on the path of every call, where `delivered` would cost too much.

    A handler that is no longer installed, or is no plain function, is known by its argument: the
    frame that it has interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) < 2:  # it was raised in C++
        return False
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(
        frame.f_code in handlers or any(_is_or_ends_in(x, caller) for x in frame.f_locals.values())
        for caller, frame in itertools.pairwise(frames)
    )


def _is_or_ends_in(argument: Any, last: Any) -> bool:
    return (argument[-1] if type(argument) is tuple and argument else argument) is last


@contextlib.contextmanager
def _wrapped(number: int, handler: Callable[..., Any]) -> Iterator[None]:
    def carry(*args: Any) -> None:
        try:
            handler(*args)
        except Exception as error:
            raise as_interruption(error) from error.__cause__

    try:
        _replace_handler(number, carry)
        yield
    finally:
        if signal.getsignal(number) is carry:
            _replace_handler(number, handler)


def _replace_handler(number: int, handler: Callable[..., Any]) -> None:
    """Only Python's part changes. `signal.signal` alone would reset flags such as SA_RESTART."""
    sigaction, action = ctypes.CDLL(None).sigaction, (ctypes.c_char * _MOST_SIGACTION_BYTES)()
    sigaction(number, None, action)
    signal.signal(number, handler)
    sigaction(number, action, None)
