"""Calls a graph whose inputs have been unwrapped. The run-time check sees the original ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from inductor_safe.decisions import EagerGraph
from inductor_safe.execution.dispatch import CapturedGraph
from inductor_safe.fallback.inspection import BackwardCall, Inspector, Outcome


class UnwrappingGraph:
    def __init__(
        self, captured: CapturedGraph, inner_of: Callable[[Sequence[Any]], Any], count: int
    ) -> None:
        self._captured, self._inner_of, self._count = captured, inner_of, count

    def __call__(self, *args: Any) -> Any:
        return self._captured(*args, *self._inner_of(args))

    def report_to(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._captured.report_to(self)

    def eager_runs(self) -> Sequence[EagerGraph]:
        return self._captured.eager_runs()

    def before_forward(self, inputs: Sequence[Any]) -> Outcome:
        outcome = self._inspector.before_forward(inputs[: self._count])
        if outcome.instead is None:
            return outcome
        return dataclasses.replace(outcome, instead=on_first(self._count, outcome.instead))

    def before_backward(self, call: Callable[[], BackwardCall | None]) -> Outcome:
        def shortened() -> BackwardCall | None:
            made = call()
            return made and dataclasses.replace(made, inputs=made.inputs[: self._count])

        return self._inspector.before_backward(shortened)


def on_first(count: int, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args[:count])
