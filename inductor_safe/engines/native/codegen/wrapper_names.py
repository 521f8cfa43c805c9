"""What a generated wrapper may name, besides its kernels and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_safe.compat.core import empty_strided_cpu, get_mkldnn_enabled, reinterpret_tensor
from inductor_safe.decisions import KernelDeclined, record
from inductor_safe.engines.native.codegen.pages import embedding_gradient, in_huge_pages


def _view_or_copy(view: Callable[..., Any], tensor: torch.Tensor, sizes: Sequence[int]) -> Any:
    """A traced `reshape` is recorded as a view, which other strides than the traced ones forbid."""
    try:
        return view(tensor, sizes)
    except RuntimeError:
        return tensor.reshape(sizes)  # raises the same error if the sizes are to blame


def namespace() -> dict[str, Any]:
    return {
        "math": math,
        "torch": torch,
        "_declined": lambda kernel: record(KernelDeclined(kernel)),
        "_embedding_gradient": embedding_gradient,
        "_empty": empty_strided_cpu,
        "_huge": in_huge_pages,
        "_onednn_is_on": get_mkldnn_enabled,
        "_restride": reinterpret_tensor,
        "_view_or_copy": _view_or_copy,
    }
