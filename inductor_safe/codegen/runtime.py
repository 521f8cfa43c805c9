"""What a generated wrapper may name, besides its kernels and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe.codegen.pages import embedding_gradient, in_huge_pages
from inductor_safe.decisions import KernelDeclined, record


def _view_or_copy(view: Callable[..., Any], tensor: torch.Tensor, sizes: Sequence[int]) -> Any:
    """A traced `reshape` is recorded as a view, which other strides than the traced ones forbid."""
    try:
        return view(tensor, sizes)
    except RuntimeError:
        return tensor.reshape(sizes)  # raises the same error if the sizes are to blame


def namespace() -> dict[str, Any]:
    guards = torch._C._dynamo.guards
    return {
        "math": math,
        "torch": torch,
        "_declined": lambda kernel: record(KernelDeclined(kernel)),
        "_embedding_gradient": embedding_gradient,
        "_empty": guards._empty_strided_cpu,  # type: ignore[attr-defined]
        "_huge": in_huge_pages,
        "_onednn_is_on": torch._C._get_mkldnn_enabled,
        "_restride": guards._reinterpret_tensor,  # type: ignore[attr-defined]
        "_view_or_copy": _view_or_copy,
    }
