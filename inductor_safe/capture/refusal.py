"""Leaving a graph to eager, and saying why."""

from __future__ import annotations

import warnings

from inductor_safe.decisions import Cause, EagerGraph, Reason, SourceLine, record


class Untraceable(Exception):
    """The graph is valid, but no recording of it would behave as eager does."""

    source: SourceLine | None = None

    def record(self) -> None:
        record(EagerGraph(Reason(Cause.UNSAFE_TO_TRACE, str(self)), self.source))


def warn_eager(cause: Cause, detail: str) -> None:
    reason = Reason(cause, detail)
    record(EagerGraph(reason))
    warnings.warn(f"inductor_safe runs a graph eagerly: {reason}", RuntimeWarning, stacklevel=1)


def report_failure(error: Exception, raise_on_failure: bool) -> None:
    if raise_on_failure:
        raise error
    warn_eager(Cause.COMPILE_FAILED, summary(error))


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
