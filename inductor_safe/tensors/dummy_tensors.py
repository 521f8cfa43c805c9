"""Tensors of a given layout and no particular content, for asking ATen what it would do."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import torch

_MOST_FILLED_BYTES = 1 << 22


def dummy_tensor(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *, is_divisor: bool
) -> torch.Tensor:
    """Zero is a valid index. Divisors, and LAPACK's pivots, which are int32, start at one.

    A large tensor that may hold zeros is made of pages that cost no memory until they are written.
    """
    span = max(1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True)), 0)
    if span * dtype.itemsize > _MOST_FILLED_BYTES and (dtype.is_floating_point or not is_divisor):
        pages = mmap.mmap(-1, span * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(pages, dtype=dtype)
    else:
        is_index = dtype == torch.int64 and not is_divisor
        memory = torch.full((span,), 0 if is_index else 1, dtype=dtype, device="cpu")
    return memory.as_strided(sizes, strides)
