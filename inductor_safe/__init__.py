"""`torch.compile` on CPU that gives eager's answer, bit for bit.

`import torch` imports this package, so names that need torch are loaded on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from inductor_safe.errors import LimitWarning, MismatchError

if TYPE_CHECKING:
    from inductor_safe import testing
    from inductor_safe.deployment import aoti_compile_and_package, aoti_load_package
    from inductor_safe.explanation import explain
    from inductor_safe.verification.per_function import verify

__all__ = [
    "LimitWarning",
    "MismatchError",
    "aoti_compile_and_package",
    "aoti_load_package",
    "explain",
    "testing",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "testing":
        import inductor_safe.testing

        return inductor_safe.testing
    if name == "explain":
        from inductor_safe.explanation import explain

        return explain
    if name == "verify":
        from inductor_safe.verification.per_function import verify

        return verify
    if name in ("aoti_compile_and_package", "aoti_load_package"):
        import inductor_safe.deployment

        return getattr(inductor_safe.deployment, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
