"""Where two runs of one program part, and the report of `inductor-safe diff`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import operator
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from inductor_safe import settings
from inductor_safe.verification.audit import find_backend
from inductor_safe.verification.replay.digests import digest
from inductor_safe.verification.reports.report import Status, shortened
from inductor_safe.verification.runs.child import FinishedRun, Launcher
from inductor_safe.verification.runs.journal import workers_files
from inductor_safe.verification.runs.launching import UserProgram
from inductor_safe.verification.values.difference import Difference, Kind

FORMAT_VERSION = 1
_LAST_LINES = 20  # of the output of a run that failed


@dataclass(frozen=True)
class Divergence:
    """`call` counts the calls of compiled functions from 1. A backward pass follows that call."""

    position: int
    kind: str
    call: int
    function: str
    file: str | None
    line: int | None
    had_same_inputs: bool
    differences: tuple[Difference, ...]
    is_in_worker: bool = False

    def __str__(self) -> str:
        what = f"call {self.call}, of {self.function}"
        what = what if self.kind == "call" else f"the backward pass after call {self.call}"
        return f"{what}, at {self.file}:{self.line}{', in a worker process' * self.is_in_worker}"


Entry = dict[str, Any]


def _entries(*files: Path) -> Iterator[Entry]:
    for file in files:
        with file.open(encoding="utf-8") as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))


def _workers_entries(run: FinishedRun) -> Iterator[Entry]:
    return _entries(*workers_files(run.journal))


def first_divergence(expected: FinishedRun, actual: FinishedRun) -> Divergence | None:
    pairs = itertools.zip_longest(_entries(expected.journal), _entries(actual.journal))
    for position, (want, got) in enumerate(pairs):
        if (want is None and expected.failure) or (got is None and actual.failure):
            return None
        if found := _divergence(position, want, got):
            return found
    return None if expected.failure or actual.failure else _among_workers(expected, actual)


def _divergence(position: int, want: Any, got: Any) -> Divergence | None:
    """One of the entries may be None."""
    steps = [e and f"{e['kind']} {e['function']}".strip() for e in (want, got)]
    if steps[0] != steps[1]:
        texts = (step or "the end" for step in steps)
        found = [Difference("the next step", Kind.STRUCTURE, next(texts), next(texts))]
    else:
        labels = want["seen"] | got["seen"]
        pairs = ((k, want["seen"].get(k, "nothing"), got["seen"].get(k, "nothing")) for k in labels)
        found = [
            Difference(k, Kind.ERROR if k == "error" else Kind.BITS, a, b)
            for k, a, b in pairs
            if a != b
        ]
    if not found:
        return None
    place = [(want or got)[key] for key in ("kind", "call", "function", "file", "line")]
    same_inputs = steps[0] == steps[1] and want["given"] == got["given"]
    return Divergence(position, *place, same_inputs, tuple(found))  # type: ignore[call-arg]


def _unmatched(run: FinishedRun, other: FinishedRun) -> Iterator[Entry]:
    def outcome(entry: Entry) -> str:
        return digest(repr([entry["kind"], entry["function"], entry["seen"]]).encode())

    others = Counter(map(outcome, _workers_entries(other)))
    for entry in _workers_entries(run):
        others[outcome(entry)] -= 1
        if others[outcome(entry)] < 0:
            yield entry


def _among_workers(expected: FinishedRun, actual: FinishedRun) -> Divergence | None:
    """Which worker gets which task is chance, so their calls are compared in no order."""
    inputs = operator.itemgetter("kind", "function", "given")
    shared = set(map(inputs, _unmatched(expected, actual)))
    shared &= set(map(inputs, _unmatched(actual, expected)))
    key = next((inputs(e) for e in _unmatched(expected, actual) if inputs(e) in shared), None)
    want, got = (
        next((entry for entry in _unmatched(*runs) if key in (None, inputs(entry))), None)
        for runs in ((expected, actual), (actual, expected))
    )
    found = (want or got) and _divergence(0, want, got)
    return dataclasses.replace(found, is_in_worker=True) if found else None


def why_unrepeatable(launcher: Launcher, eager: FinishedRun, found: Divergence) -> str | None:
    """Run the program uncompiled once more, to see whether the divergence is its own doing."""
    if found.is_in_worker and not found.had_same_inputs:
        return f"The program's workers made other calls in the two runs, such as {found}."
    again = launcher.run("uncompiled again")
    own = first_divergence(eager, again)
    if own and (own.is_in_worker, own.position) <= (found.is_in_worker, found.position):
        return f"The program does not repeat itself even uncompiled: two runs part at {own}."
    if again.failure and not eager.failure:
        return f"The program does not repeat itself even uncompiled. {again.failure}"
    return None


@dataclass(frozen=True)
class RunReport:
    backend: str
    calls: int
    backward_passes: int
    divergence: Divergence | None = None
    problem: str | None = None

    @property
    def status(self) -> Status:
        return "differs" if self.divergence else "unverified" if self.problem else "agrees"

    def __str__(self) -> str:
        if self.problem:
            return f"Backend {self.backend} could not be compared with eager.\n  {self.problem}"
        if not self.divergence:
            compared = f"{self.calls} calls and {self.backward_passes} backward passes"
            return f"Backend {self.backend} gives eager's results, bit for bit, in {compared}."
        lines = shortened([str(difference) for difference in self.divergence.differences])
        if not self.divergence.had_same_inputs:
            lines.append("What it was given differed already, outside the compiled calls.")
        return "\n  ".join(
            [f"Backend {self.backend} parts from eager at {self.divergence}.", *lines]
        )

    def to_json(self) -> str:
        header = {"version": FORMAT_VERSION, "ok": self.status == "agrees", "status": self.status}
        facts = header | {"torch": str(torch.__version__)} | dataclasses.asdict(self)
        facts["parting"] = facts.pop("divergence")
        return json.dumps(facts, indent=2, default=lambda kind: kind.name.lower())


def diff_program(script: UserProgram, backend: str) -> RunReport:
    """`backend` replaces Inductor and this backend. Any other that the program names is kept."""
    settings.switch()
    settings.read()
    find_backend(backend)
    with tempfile.TemporaryDirectory(prefix="inductor-safe-") as folder:
        launcher = Launcher(script, Path(folder))
        eager = launcher.run("uncompiled")
        entries = _entries(eager.journal, *workers_files(eager.journal))
        kinds = Counter(entry["kind"] for entry in entries)
        report = functools.partial(RunReport, backend, kinds["call"], kinds["backward"])
        if eager.failure:
            output = eager.journal.with_suffix(".log").read_text(errors="replace")
            print(*output.splitlines()[-_LAST_LINES:], sep="\n", file=sys.stderr)
            return report(problem=eager.failure)
        if not kinds:
            return report(problem="Nothing was compiled: the program called no compiled function.")
        compiled = launcher.run("compiled", backend)
        if divergence := first_divergence(eager, compiled):
            why = why_unrepeatable(launcher, eager, divergence)
            return report(problem=why) if why else report(divergence)
        nothing = "Nothing was compiled: no graph was captured, or every graph ran eagerly."
        in_workers = (entry["has_compiled"] for entry in _workers_entries(compiled))
        has_compiled = compiled.has_compiled or any(in_workers)
        return report(problem=compiled.failure or (None if has_compiled else nothing))
