"""Runs an unchanged program as `__main__`, in this process."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from inductor_safe import toggle
from inductor_safe.verification.audit import OURS
from inductor_safe.verification.replay.observation import describe_error


@dataclass(frozen=True)
class UserProgram:
    words: Sequence[str]  # the script or the module, and then its arguments
    is_module: bool

    def run(self) -> str | None:
        """Run it as Python would. Returns how it failed, if it did."""
        name = self.words[0] if self.is_module else os.path.abspath(self.words[0])
        folder = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(name))
        start: Callable[..., Any] = runpy.run_module if self.is_module else runpy.run_path
        extra = {"alter_sys": True} if self.is_module else {}
        try:
            with _command_line(self.words, folder), _orderly_exit(), _waiting_for_new_threads():
                start(name, run_name="__main__", **extra)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                return f"The program failed: it exited with {leaving.code}."
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            with contextlib.suppress(ValueError):  # The program may have closed standard error.
                traceback.print_exc()
            return f"The program failed: {describe_error(error)}"
        return None


def is_replaced(backend: Any) -> bool:
    """Whether `--backend` takes its place."""
    return toggle.is_stock(backend) or OURS in (backend, getattr(backend, "__name__", None))


@contextlib.contextmanager
def _command_line(words: Sequence[str], folder: str) -> Iterator[None]:
    saved = sys.argv, sys.path[:]
    sys.argv = list(words)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved


class _Abandoned(SystemExit):
    """The program has called `os._exit`, and so waits for none of its threads."""


@contextlib.contextmanager
def _orderly_exit() -> Iterator[None]:
    """`os._exit` would end this process with the program's status in the place of the verdict."""
    real_exit, owner = os._exit, (os.getpid(), threading.get_ident())

    def leave(status: int) -> Any:
        if (os.getpid(), threading.get_ident()) == owner:
            raise _Abandoned(status)
        if os.getpid() == owner[0]:
            print("inductor-safe: a thread ended the program before any verdict", file=sys.stderr)
            status = 2
        real_exit(status)

    os._exit = leave
    try:
        yield
    finally:
        os._exit = real_exit


@contextlib.contextmanager
def _waiting_for_new_threads() -> Iterator[None]:
    """A program lasts until its last thread ends. Idle pool workers end only with Python."""
    before, waits = set(threading.enumerate()), True
    try:
        yield
    except (_Abandoned, KeyboardInterrupt):
        waits = False
        raise
    finally:
        for thread in set(threading.enumerate()) - before if waits else ():
            home = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
            if not thread.daemon and not str(home).startswith("concurrent.futures"):
                thread.join()
