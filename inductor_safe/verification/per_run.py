"""Runs an unchanged program as `__main__`, and checks its graphs and its compiled functions."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from inductor_safe import settings, toggle, verification
from inductor_safe.verification.audit import Auditor, print_progress
from inductor_safe.verification.reports.report import GraphReport, Report
from inductor_safe.verification.runs.child import FinishedRun, Launcher
from inductor_safe.verification.runs.divergence import first_divergence, why_unrepeatable
from inductor_safe.verification.runs.journal import Journal, seed_everything
from inductor_safe.verification.runs.launching import UserProgram, is_replaced

_ONLY_GRAPHS = (
    "Only the graphs of this process were judged. To compare the Python around them too, "
    "--whole-run runs the program again."
)


def check_program(script: UserProgram, backend: str, *, whole_run: bool = False) -> Report:
    """`backend` replaces Inductor and this backend. Any other that the program names is kept.

    With `whole_run`, a program whose graphs agree runs again, uncompiled, to compare its functions.
    """
    if not whole_run:
        report = _check_graphs(script, backend, contextlib.nullcontext())
        return dataclasses.replace(report, notes=(_ONLY_GRAPHS,)) if report.ok else report
    with tempfile.TemporaryDirectory(prefix="inductor-safe-") as folder:
        launcher, compiled = (
            Launcher(script, Path(folder)),
            FinishedRun(Path(folder, "first"), None),
        )
        seed_everything()
        report = _check_graphs(script, backend, Journal(compiled.journal, backend).kept())
        return _with_functions(report, launcher, compiled) if report.ok else report


def _with_functions(report: Report, launcher: Launcher, compiled: FinishedRun) -> Report:
    eager = launcher.run("uncompiled")
    divergence = first_divergence(eager, compiled)
    why = eager.failure and f"On a second run: {eager.failure}"
    if divergence and not divergence.had_same_inputs:
        why = f"On a second run, the program had other inputs for {divergence}."
    elif divergence and not (why := why_unrepeatable(launcher, eager, divergence)):
        note = f"No graph differs on its own, but the program parts from eager at {divergence}."
        return dataclasses.replace(report, differences=divergence.differences, notes=(note,))
    notes = (f"{why} From there on, only graphs were compared.",) if why else ()
    return dataclasses.replace(report, notes=notes)


def _check_graphs(script: UserProgram, backend: str, journal: Any) -> Report:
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
        if is_replaced(asked):
            return auditor_for(backend)
        return asked if _is_not_a_compiler(asked) else auditor_for(asked)

    auditor_for(backend)
    undo = toggle.reroute(choose)
    try:
        with journal:
            failure = script.run()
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
