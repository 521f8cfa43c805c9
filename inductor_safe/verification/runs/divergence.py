"""Where two runs of one program part, and the report of `inductor-safe diff`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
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
from inductor_safe.verification.reports.report import Status, shortened
from inductor_safe.verification.runs.child import FinishedRun, Launcher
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

    def __str__(self) -> str:
        what = f"call {self.call}, of {self.function}"
        what = what if self.kind == "call" else f"the backward pass after call {self.call}"
        return f"{what}, at {self.file}:{self.line}"


def _entries(run: FinishedRun) -> Iterator[dict[str, Any]]:
    with run.journal.open(encoding="utf-8") as lines:
        yield from (json.loads(line) for line in lines if line.endswith("\n"))


def first_divergence(expected: FinishedRun, actual: FinishedRun) -> Divergence | None:
    for position, (want, got) in enumerate(
        itertools.zip_longest(*map(_entries, (expected, actual)))
    ):
        if (want is None and expected.failure) or (got is None and actual.failure):
            break
        steps = [e and f"{e['kind']} {e['function']}".strip() for e in (want, got)]
        if steps[0] != steps[1]:
            texts = (step or "the end" for step in steps)
            found = [Difference("the next step", Kind.STRUCTURE, next(texts), next(texts))]
        else:
            labels = want["seen"] | got["seen"]
            pairs = (
                (k, want["seen"].get(k, "nothing"), got["seen"].get(k, "nothing")) for k in labels
            )
            found = [
                Difference(k, Kind.ERROR if k == "error" else Kind.BITS, a, b)
                for k, a, b in pairs
                if a != b
            ]
        if found:
            place = [(want or got)[key] for key in ("kind", "call", "function", "file", "line")]
            same_inputs = steps[0] == steps[1] and want["given"] == got["given"]
            return Divergence(position, *place, same_inputs, tuple(found))  # type: ignore[call-arg]
    return None


def why_unrepeatable(launcher: Launcher, eager: FinishedRun, divergence: Divergence) -> str | None:
    """Run the program uncompiled once more, to see whether the divergence is its own doing."""
    again = launcher.run("uncompiled again")
    own = first_divergence(eager, again)
    if own is not None and own.position <= divergence.position:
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
        return json.dumps(facts, indent=2, default=lambda kind: kind.name.lower())


def diff_program(script: UserProgram, backend: str) -> RunReport:
    """`backend` replaces Inductor and this backend. Any other that the program names is kept."""
    settings.switch()
    settings.read()
    find_backend(backend)
    with tempfile.TemporaryDirectory(prefix="inductor-safe-") as folder:
        launcher = Launcher(script, Path(folder))
        eager = launcher.run("uncompiled")
        kinds = Counter(entry["kind"] for entry in _entries(eager))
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
        return report(problem=compiled.failure or (None if compiled.has_compiled else nothing))
