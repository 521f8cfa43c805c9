"""How a trace says that it cannot be made."""

from __future__ import annotations

import traceback

from inductor_safe.decisions import Cause, EagerGraph, SourceLine
from inductor_safe.fallback.fallback import because

_SLIPS = (AssertionError, AttributeError, KeyError, NameError)


class Untraceable(Exception):
    """The graph is valid, but no recording of it would behave as eager does."""

    source: SourceLine | None = None

    @property
    def decision(self) -> EagerGraph:
        return because(Cause.UNSAFE_TO_TRACE, str(self), self.source)


def raise_if_our_fault(error: Exception) -> None:
    """For a handler of torch's refusals, which must not take a slip in this package for one."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, _SLIPS) and frame.f_globals.get("__name__", "").startswith(
        "inductor_safe."
    ):
        raise error


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
