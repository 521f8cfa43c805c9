"""Tensors of a given layout and no particular content, for asking ATen what it would do."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import torch

_MOST_FILLED_BYTES = 1 << 22


def blank_tensor(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *, is_index: bool
) -> torch.Tensor:
    """Zero is a valid index. Divisors, and LAPACK's pivots, start at one.

    A large tensor that may hold zeros is made of pages that cost no memory until they are written.
    """
    span = max(1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True)), 0)
    if span * dtype.itemsize > _MOST_FILLED_BYTES and (is_index or dtype.is_floating_point):
        pages = mmap.mmap(-1, span * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(pages, dtype=dtype)
    else:
        memory = torch.full((span,), 0 if is_index else 1, dtype=dtype, device="cpu")
    return memory.as_strided(sizes, strides)
