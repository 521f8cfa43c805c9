"""What the generated Python of either engine needs in order to run."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from inductor_safe.compat.kernels import RecordFunctionFast


def compiled_source(source: str) -> CodeType:
    """Tracebacks can show its lines."""
    file = f"<inductor_safe {hashlib.sha256(source.encode()).hexdigest()[:10]}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    return compile(source, file, "exec")


def run_source(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """`names`, with what `source` defines."""
    exec(compiled_source(source), names)
    return names


def as_event(name: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    with RecordFunctionFast(name):
        return kernel(*arguments)


def view_or_copy(view: Callable[..., Any], tensor: torch.Tensor, sizes: Sequence[int]) -> Any:
    """A traced `reshape` is recorded as a view, which other strides than the traced ones forbid."""
    try:
        return view(tensor, sizes)
    except RuntimeError:
        return tensor.reshape(sizes)  # raises the same error if the sizes are to blame
