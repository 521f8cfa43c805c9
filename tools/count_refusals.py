"""Runs a program with a gate that only counts, and lists what it would have left to Python.

    python -m tools.count_refusals train.py --its-own-flags
    python -m tools.count_refusals -m pytest -m models tests/models

The program's results are not exact in this mode. The exit status is 1 if anything is listed.
"""

from __future__ import annotations

import collections
import contextlib
import runpy
import sys
from unittest import mock

import inductor_safe.backend  # noqa: F401 (installs the gate)
from inductor_safe.dynamo import gate
from inductor_safe.dynamo.gate import values
from inductor_safe.dynamo.remedies import current_translator

REFUSALS: collections.Counter[str] = collections.Counter()


def count(what: str) -> None:
    translator = current_translator()
    REFUSALS[f"{what} at {translator.f_code.co_filename}:{translator.lineno}"] += 1


def admit_all(is_listed):
    return lambda value: is_listed(value) or count(f"a `{type(value).__qualname__}`") or True


def main() -> int:
    is_module = sys.argv[1:2] == ["-m"]
    if len(sys.argv) < 2 + is_module:
        sys.exit(__doc__)
    sys.argv = sys.argv[1 + is_module :]
    with contextlib.ExitStack() as stack, contextlib.suppress(SystemExit):
        stack.enter_context(mock.patch.object(values, "_is_listed", admit_all(values._is_listed)))
        for module in vars(gate).values():
            for remedy in {"leave_to_python", "leave_frame_to_python"} & set(dir(module)):
                stack.enter_context(mock.patch.object(module, remedy, count))
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    for what, times in REFUSALS.most_common():
        print(f"{times:6} {what}")
    return int(bool(REFUSALS))


if __name__ == "__main__":
    sys.exit(main())
