"""Whether eager's `matmul` takes a batch of matrices as one matrix, which adds in another order."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat.core import (
    TorchDispatchMode,
    guard_or_false,
)
from inductor_safe.host.plain_eager import plain_eager


def folds_batch(left: Tensor, right: Tensor, has_out: bool) -> bool:
    if not min(left.dim(), right.dim()) <= 2 < max(left.dim(), right.dim()):
        return False
    is_batch_left = left.dim() > right.dim()
    batch, other = (left, right) if is_batch_left else (right, left)
    if other.requires_grad and not has_out:
        return True
    if left.dim() == 2:
        return False
    rows = [*range(batch.dim() - 2), -2 if is_batch_left else -1]
    if _ignores_sizes_of_one():
        rows = [dim for dim in rows if not guard_or_false(batch.size(dim) == 1)]
    return guard_or_false(batch.numel() == 0) or all(
        guard_or_false(batch.stride(outer) == batch.stride(inner) * batch.size(inner))
        for outer, inner in itertools.pairwise(rows)
    )


@functools.cache
def _ignores_sizes_of_one() -> bool:
    """Releases of torch differ in this."""
    called = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.append(op)
            return op(*args, **kwargs or {})

    with torch.inference_mode(False), plain_eager(), Listening():
        matrix = torch.zeros(2, 2, device="cpu")
        torch.matmul(matrix[None].mT, matrix)
    return torch.ops.aten.mm.default in called
