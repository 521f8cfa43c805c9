"""One run of a program in a process of its own, so that nothing is left over from another."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inductor_safe import decisions, toggle
from inductor_safe.compat.dynamo import utils
from inductor_safe.verification.audit import OURS, print_progress
from inductor_safe.verification.runs.journal import Journal, seed_everything
from inductor_safe.verification.runs.launching import UserProgram, is_replaced

_SECONDS_BETWEEN_NEWS = 5

_until_exit = contextlib.ExitStack()


@dataclass(frozen=True)
class FinishedRun:
    journal: Path
    failure: str | None
    has_compiled: bool = False


@dataclass(frozen=True)
class Launcher:
    """It remembers the surroundings of the command, which the program may change."""

    script: UserProgram
    folder: Path
    start_in: str = field(default_factory=os.getcwd)
    variables: Mapping[str, str] = field(default_factory=os.environ.copy)

    def run(self, title: str, backend: str | None = None) -> FinishedRun:
        """With no `backend` nothing is compiled, and the program's output is not shown."""
        journal = self.folder / f"{title}.jsonl"
        orders = [list(self.script.words), self.script.is_module, backend, str(journal)]
        print_progress(f"running the program {title}")
        journal.touch()
        with journal.with_suffix(".log").open("w") as log, journal.open("rb") as entries:
            output = None if backend else log
            child = subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(orders)],
                cwd=self.start_in,
                env={"PYTHONHASHSEED": "0", **self.variables, toggle.JOURNAL: ""},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            count = 0
            try:
                while not _ends_soon(child):
                    count += sum(line.endswith(b"\n") for line in entries)
                    print_progress(f"{title}: {count} calls and backward passes so far")
            finally:
                child.kill()
        if not (ending := journal.with_suffix(".end")).exists():
            return FinishedRun(journal, f"The program died with status {child.returncode}.")
        return FinishedRun(journal, *json.loads(ending.read_text()))


def _ends_soon(child: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_BETWEEN_NEWS)
    return child.returncode is not None


@functools.cache
def join_run(orders: str) -> Callable[[Any], Any]:
    """Journal an interpreter that the program has started. The result chooses its backends."""
    journal, backend = json.loads(orders)
    _until_exit.enter_context(Journal(Path(journal), backend, is_workers=True).kept())
    return functools.partial(_choose, backend)


def _choose(backend: str | None, asked: Any) -> Any:
    """An uncompiled run names our backend, whose wrappers bind as the bare functions do."""
    return (backend or OURS) if is_replaced(asked) else asked


def _main(words: list[str], is_module: bool, backend: str | None, journal: str) -> None:
    toggle.reroute(functools.partial(_choose, backend))
    seed_everything()
    kept = Journal(Path(journal), backend).kept()
    with decisions.listening(all_threads=True) as heard, kept:
        failure = UserProgram(words, is_module).run()
    ran_eagerly = heard and all(isinstance(decision, decisions.EagerGraph) for decision in heard)
    has_compiled = bool(utils.counters["stats"]["unique_graphs"]) and not ran_eagerly
    Path(journal).with_suffix(".end").write_text(json.dumps([failure, has_compiled]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
