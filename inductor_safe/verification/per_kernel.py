"""The run-time check of a call that cannot be rehearsed: each kernel against its own ops."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from inductor_safe.decisions import CompiledGraph, SourceLine
from inductor_safe.fallback.inspection import MOST_COPIED_BYTES
from inductor_safe.verification.reports.report import Culprit, GraphReport
from inductor_safe.verification.values.difference import Difference, compare_values


class KernelByKernel:
    """The call itself is made once, by ATen. `settle` hears the verdict."""

    def __init__(
        self, why: str, source: SourceLine | None, settle: Callable[[GraphReport], bool]
    ) -> None:
        self._why, self._source, self._settle = why, source, settle
        self._differences: dict[str, Difference] = {}
        self._skipped: set[str] = set()

    def compare(self, kernel: str, actual: Tensor, expected: Tensor) -> None:
        if difference := compare_values(f"a result of {kernel}", actual, expected):
            self._differences.setdefault(kernel, difference)

    def skip(self, kernel: str) -> None:
        self._skipped.add(kernel)

    def finish(self, program: CompiledGraph) -> bool:
        notes = [f"It cannot safely run twice, so each kernel was compared alone: {self._why}."]
        notes += [
            f"{kernel} was not, since it writes to more than {MOST_COPIED_BYTES >> 20} MiB."
            for kernel in sorted(self._skipped)
        ]
        report = GraphReport(
            "differs" if self._differences else "unverified" if self._skipped else "agrees",
            self._source,
            differences=tuple(self._differences.values()),
            culprits=tuple(_culprit(program, *pair) for pair in self._differences.items()),
            notes=tuple(notes),
        )
        return self._settle(report)


def _culprit(program: CompiledGraph, name: str, difference: Difference) -> Culprit:
    """The name may list several kernels."""
    kernels = {kernel.name: kernel for kernel in program.kernels}
    ops = [op for part in name.split(", ") if part in kernels for op in kernels[part].ops]
    sources = tuple(dict.fromkeys(op.source for op in ops if op.source))
    direction = "backward" if program.role == "backward" else "forward"
    return Culprit(tuple(op.name for op in ops), sources, (), direction, 1, difference)
