"""Runs an unchanged program as `__main__`, and checks every graph that it compiles."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from inductor_safe import settings, toggle, verification
from inductor_safe.verification.audit import OURS, Auditor, print_progress
from inductor_safe.verification.replay.observation import describe_error
from inductor_safe.verification.reports.report import GraphReport, Report


def check_program(words: Sequence[str], *, is_module: bool, backend: str) -> Report:
    """`backend` replaces Inductor and this backend. Any other that the program names is kept."""
    settings.switch()
    depth = settings.read().verify
    verdicts: list[GraphReport] = []
    auditors: list[tuple[Any, Auditor]] = []

    def auditor_for(chosen: Any) -> Auditor:
        # Dynamo reuses compiled code only for the same backend object.
        if not any(known == chosen for known, _ in auditors):
            auditor = Auditor(
                chosen,
                verdicts,
                every_call=depth == "always",
                other_orders=depth == "order",
                progress=print_progress,
            )
            auditors.append((chosen, auditor))
        return next(auditor for known, auditor in auditors if known == chosen)

    def choose(asked: Any) -> Any:
        if toggle.is_stock(asked) or OURS in (asked, getattr(asked, "__name__", None)):
            return auditor_for(backend)
        return asked if _is_not_a_compiler(asked) else auditor_for(asked)

    auditor_for(backend)
    undo = toggle.reroute(choose)
    try:
        failure = _run(words, is_module)
    finally:
        undo()
    names = ", ".join(auditor.__name__ for _, auditor in auditors)
    return Report(names, tuple(verdicts), problem=failure or _why_nothing_was_checked(verdicts))


def _is_not_a_compiler(backend: Any) -> bool:
    """Torch compiles with "eager" to run `cond` and its kin, and `verify` checks for itself."""
    home = getattr(backend, "__module__", None) or ""
    is_internal = home.startswith(("torch._dynamo.backends.debugging", "torch._higher_order_ops"))
    return backend == "eager" or is_internal or home.startswith(f"{verification.__name__}.")


def _why_nothing_was_checked(verdicts: list[GraphReport]) -> str | None:
    if not verdicts:
        return "Nothing was compiled: the program ran no graph through torch.compile."
    if all(verdict.status == "unverified" for verdict in verdicts):
        return "None of the program's graphs could be checked."
    return None


def _run(words: Sequence[str], is_module: bool) -> str | None:
    """Run the program as Python would. Returns how it failed, if it did."""
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    start: Callable[..., Any] = runpy.run_module if is_module else runpy.run_path
    extra = {"alter_sys": True} if is_module else {}
    with _command_line(words, folder), _waiting_for_new_threads():
        try:
            start(
                words[0] if is_module else os.path.abspath(words[0]), run_name="__main__", **extra
            )
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                return f"The program failed: it exited with {leaving.code}."
        except Exception as error:
            traceback.print_exc()
            return f"The program failed: {describe_error(error)}"
    return None


@contextlib.contextmanager
def _command_line(words: Sequence[str], folder: str) -> Iterator[None]:
    saved = sys.argv, sys.path[:]
    sys.argv = list(words)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved


@contextlib.contextmanager
def _waiting_for_new_threads() -> Iterator[None]:
    """A program lasts until its last thread ends. Idle pool workers end only with Python."""
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        target = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
        if not thread.daemon and not str(target).startswith("concurrent.futures"):
            thread.join()
