"""The errors that users can meet. Imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inductor_safe.decisions import EagerGraph
    from inductor_safe.verification.reports.report import Report


class InductorSafeError(RuntimeError):
    """The base of every error that this package raises on its own account."""


class BuildError(InductorSafeError):
    """C++ kernels could not be built or loaded."""


class PackageError(InductorSafeError):
    """A package cannot be made with eager's bits, or would not give them on this machine."""


class SettingError(InductorSafeError, ValueError):
    """An option, a mode or an environment variable has a value that cannot be used."""


class UnsupportedTorchError(InductorSafeError):
    """The installed torch lacks a private name that this package needs."""


class FallbackError(InductorSafeError):
    """A graph would run eagerly under `on_fallback="raise"`. `decision` says why."""

    def __init__(self, decision: EagerGraph) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        where = f" at {self.decision.source}" if self.decision.source else ""
        return (
            f'a graph would run eagerly, and on_fallback is "raise": {self.decision.reason}{where}'
        )


class MismatchError(InductorSafeError):
    """Compiled code did not give eager's result. `report` says where and how."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class MismatchWarning(RuntimeWarning):
    """Compiled code did not give eager's result, so its graph now runs eagerly."""


class LimitWarning(RuntimeWarning):
    """The program has met a limit of the promise. The message names the way out."""
