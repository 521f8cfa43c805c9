"""Access to autocast's cache of weights.

Within one autocast region, eager casts a weight once. Every use shares that copy, so their
gradients are summed in low precision. A compiled graph takes the same copy as an input.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from inductor_safe.compat.core import TorchDispatchMode, top_saved_tensors_default_hooks


def is_cached_by_autocast(tensor: Tensor) -> bool:
    return tensor.is_leaf and not tensor._is_view()


class _FirstOperandOfProduct(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.mm.default:
            return func(*args, **(kwargs or {}))
        self.operands.append(args[0])
        return torch.empty(0, dtype=args[0].dtype)


def cached_casts(weights: Sequence[Tensor]) -> list[Tensor]:
    """The cache has no accessor, so this starts a product and keeps the operand autocast passes."""
    # A hook, such as a checkpoint's, must not see what the product saves.
    is_hooked = top_saved_tensors_default_hooks(False) is not None
    unseen = saved_tensors_hooks(Tensor.detach, Tensor.detach) if is_hooked else None
    with unseen or contextlib.nullcontext(), _FirstOperandOfProduct() as mode:
        for weight in weights:
            torch.mm(weight, weight)
    return mode.operands


class CastFinder:
    """`cached_casts` for one caller, without the search while the cache has not been cleared."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._sentinel = torch.zeros(0, dtype=torch.float32, device="cpu", requires_grad=True)
        self._found: tuple[Tensor | None, list[tuple[Any, Any]]] = (None, [])

    def __call__(self, weights: Sequence[Tensor]) -> list[Tensor]:
        (marker,) = cached_casts([self._sentinel])
        last_marker, pairs = self._found
        if marker is last_marker:
            casts = [
                cast() if was == now._cdata else None
                for (was, cast), now in zip(pairs, weights, strict=True)
            ]
            if all(cast is not None for cast in casts):
                return casts  # type: ignore[return-value]
        found = cached_casts(weights)
        # The cache's own key. A weak reference to a weight would stop `swap_tensors`.
        self._found = (
            marker,
            [(w._cdata, weakref.ref(c)) for w, c in zip(weights, found, strict=True)],
        )
        return found
