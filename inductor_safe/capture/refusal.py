"""How a trace says that it cannot be made."""

from __future__ import annotations

from inductor_safe.decisions import Cause, EagerGraph, SourceLine
from inductor_safe.fallback.fallback import because


class Untraceable(Exception):
    """The graph is valid, but no recording of it would behave as eager does."""

    source: SourceLine | None = None

    @property
    def decision(self) -> EagerGraph:
        return because(Cause.UNSAFE_TO_TRACE, str(self), self.source)


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
