"""`torch.compile` on CPU that gives eager's answer, bit for bit.

`import torch` imports this package, so names that need torch are loaded on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from inductor_safe.errors import MismatchError

if TYPE_CHECKING:
    from inductor_safe import testing
    from inductor_safe.verification.explain import explain
    from inductor_safe.verification.verify import verify

__all__ = ["MismatchError", "explain", "testing", "verify"]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module(f"{__name__}.testing")
    if name in ("explain", "verify"):
        return getattr(importlib.import_module(f"{__name__}.verification.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
