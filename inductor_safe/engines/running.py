"""What the generated Python of either engine needs in order to run."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from inductor_safe.decisions import Op, SourceLine


def run_source(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """`names`, with what `source` defines. Tracebacks can show its lines."""
    file = f"<inductor_safe {hashlib.sha256(source.encode()).hexdigest()[:10]}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names


def view_or_copy(view: Callable[..., Any], tensor: torch.Tensor, sizes: Sequence[int]) -> Any:
    """A traced `reshape` is recorded as a view, which other strides than the traced ones forbid."""
    try:
        return view(tensor, sizes)
    except RuntimeError:
        return tensor.reshape(sizes)  # raises the same error if the sizes are to blame


def op_of(node: Node) -> Op:
    is_op = hasattr(node.target, "overloadpacket")
    name = str(node.target) if is_op else getattr(node.target, "__name__", str(node.target))
    return Op(name, SourceLine.of(node))
