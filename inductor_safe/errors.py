"""The errors that users can meet. Imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inductor_safe.verification.report import Report


class InductorSafeError(RuntimeError):
    """The base of every error that this package raises on its own account."""


class BuildError(InductorSafeError):
    """C++ kernels could not be built or loaded."""


class SettingError(InductorSafeError, ValueError):
    """An option, a mode or an environment variable has a value that cannot be used."""


class MismatchError(InductorSafeError):
    """Compiled code did not give eager's result. `report` says where and how."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class MismatchWarning(RuntimeWarning):
    """Compiled code did not give eager's result, so its graph now runs eagerly."""
