"""The errors that users can meet. Imports no torch."""


class InductorSafeError(RuntimeError):
    """The base of every error that this package raises on its own account."""


class BuildError(InductorSafeError):
    """C++ kernels could not be built or loaded."""
