"""How the user hears that the program has met a limit of the promise."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from inductor_safe.decisions import SourceLine
from inductor_safe.errors import LimitWarning


@dataclass(frozen=True)
class Limit:
    what: str
    way_out: str
    source: SourceLine | None

    def warn(self) -> None:
        source = self.source or SourceLine("<compiled graph>", 0, "")
        message = f"inductor_safe may not give eager's result here: {self.what}. {self.way_out}."
        warnings.warn_explicit(message, LimitWarning, source.file, source.line)


def users_line(stack: Iterable[traceback.FrameSummary]) -> SourceLine | None:
    lines = [SourceLine(frame.filename, frame.lineno or 0, frame.line or "") for frame in stack]
    return SourceLine.innermost(lines)


def callers_line() -> SourceLine | None:
    return users_line(traceback.extract_stack())
