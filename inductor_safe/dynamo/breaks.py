"""Collects the graph breaks of a compilation, for `explain`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from inductor_safe.compat.core import TracingContext
from inductor_safe.compat.dynamo import InstructionTranslator, InstructionTranslatorBase
from inductor_safe.compat.stock import SkipFrame
from inductor_safe.decisions import GraphBreak
from inductor_safe.dynamo.patching import around, before
from inductor_safe.fallback.limits import users_line

_OURS = re.compile(r"inductor_safe leaves (.+) to Python", re.DOTALL)
_HINT = re.compile(r"^ *Hint: (.+)", re.MULTILINE)
_MOVE_IT = (
    "Do it outside the compiled function and pass the result in. Failing that, move it out of "
    "loops and `try` blocks, where a break costs the whole function."
)

_found: ContextVar[dict[GraphBreak, None] | None] = ContextVar("breaks", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[dict[GraphBreak, None]]:
    """Each break once, although Dynamo meets it again in every function that leads to it."""
    found: dict[GraphBreak, None] = {}
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def _note(error: Any) -> None:
    if (found := _found.get()) is not None:
        what = getattr(error, "gb_type", None) or str(error).partition("\n")[0]
        source = users_line(getattr(error, "real_stack", None) or TracingContext.extract_stack())
        if ours := _OURS.match(what):
            found[GraphBreak(ours[1], source, _MOVE_IT, is_ours=True)] = None
        else:
            hint = _HINT.search(str(error))
            found[GraphBreak(what, source, hint[1] if hint else _MOVE_IT, is_ours=False)] = None


def _note_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
    _note(exc)


def _note_skipped_frame(run: Any, translator: Any) -> Any:
    try:
        return run(translator)
    except SkipFrame as error:
        if _OURS.match(str(error)):
            _note(error)
        raise


PATCHES = (
    before(InstructionTranslatorBase, "log_graph_break", _note_break),
    around(InstructionTranslator, "run", _note_skipped_frame),
)
