"""Tensors that behave like the caller's, so that a rehearsal leaves no trace on the real ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from inductor_safe.compat.core import neg_view
from inductor_safe.tensors.bits import inner_tensors
from inductor_safe.verification.replay.effects import storage_key

# BLAS picks its code path, and so its bits, by the address modulo a cache line.
_ALIGNMENT = 64
# Up to this size an input that is only read is copied too, which catches a stray write.
_CHEAP_BYTES = 1 << 22


class _Entry(torch.autograd.Function):
    """Gives a tensor a history that ends at `leaf`, without making it a view."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, boxed: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


class StandIns:
    """`values` keeps the originals' strides, alignment, aliasing and place in autograd.

    Memory is copied for the positions in `written`; parameters that are only read share theirs.
    A subclass that wraps other tensors stands for itself.
    `leaves` maps a position to the tensor at which its gradient arrives.
    """

    def __init__(
        self, originals: Sequence[Any], written: Collection[int], *, copy_cheap: bool = True
    ) -> None:
        tensors = {
            i: t for i, t in enumerate(originals) if isinstance(t, Tensor) and not inner_tensors(t)
        }
        self._written = {storage_key(t) for i, t in tensors.items() if i in written}
        self._holders = Counter(storage_key(t) for t in tensors.values())
        shared = {storage_key(t) for t in tensors.values() if not (copy_cheap and _is_cheap(t))}
        shared -= self._written
        storages = {storage_key(t): t.untyped_storage() for t in tensors.values()}
        self._copies = {key: _copy(s) for key, s in storages.items() if key not in shared}
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        self.values = list(originals)
        self.leaves: dict[int, Tensor] = {}
        for position, original in tensors.items():
            self.values[position], leaf = self._stand_in(original)
            if leaf.requires_grad:
                self.leaves[position] = leaf

    def _stand_in(self, original: Tensor) -> tuple[Tensor, Tensor]:
        if id(original) not in self._made:
            with torch.inference_mode(original.is_inference()), torch.enable_grad():
                self._made[id(original)] = self._build(original)
        return self._made[id(original)]

    def _build(self, original: Tensor) -> tuple[Tensor, Tensor]:
        key, base = storage_key(original), original._base
        layout = original.shape, original.stride(), original.storage_offset()
        if key in self._written and self._holders[key] > 1 and _is_simple_view(original):
            # A write through one alias reaches the history of the others by way of their base.
            assert base is not None
            new_base, leaf = self._stand_in(base)
            return new_base.as_strided(*layout), leaf
        tensor = original.detach()
        if key in self._copies:
            tensor = tensor.new_empty(0).set_(self._copies[key], layout[2], *layout[:2])
            tensor = tensor.conj() if original.is_conj() else tensor
            tensor = neg_view(tensor) if original.is_neg() else tensor
        if type(original) is torch.nn.Parameter:
            tensor = torch.nn.Parameter(tensor, original.requires_grad)
        if original.is_leaf:
            return tensor.requires_grad_(original.requires_grad), tensor
        leaf = original.detach().requires_grad_()
        return _Entry.apply(leaf, [tensor]), leaf


def _is_cheap(tensor: Tensor) -> bool:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return not is_parameter and tensor.untyped_storage().nbytes() <= _CHEAP_BYTES


def _is_simple_view(view: Tensor) -> bool:
    def traits(t: Tensor) -> tuple[Any, ...]:
        return t.dtype, t.requires_grad, t.is_conj(), t.is_neg(), storage_key(t)

    return view._base is not None and traits(view) == traits(view._base)


def _copy(storage: UntypedStorage) -> UntypedStorage:
    misalignment = storage.data_ptr() % _ALIGNMENT
    if not misalignment:
        return storage.clone()
    shifted = UntypedStorage(misalignment + storage.nbytes())[misalignment:]
    shifted.copy_(storage)
    return shifted
