"""Copies of tensors that start at the same place in a cache line as their originals."""

from __future__ import annotations

import torch
from torch import Tensor

# On some CPUs MKL's order of summation depends on where in a cache line an operand starts. Weights
# that are mapped from a file may start anywhere.
ALIGNMENT = 64


def _shift(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() % ALIGNMENT


def _shifted_storage(tensor: Tensor) -> torch.UntypedStorage:
    """A copy of the storage, after as many bytes as put it in the same place in a cache line."""
    source, shift = tensor.untyped_storage(), _shift(tensor)
    storage = torch.zeros(
        shift + source.nbytes(), dtype=torch.uint8, device="cpu"
    ).untyped_storage()
    storage[shift:].copy_(source)
    return storage


def _laid_out_like(tensor: Tensor, storage: torch.UntypedStorage, skipped: int = 0) -> Tensor:
    made = torch.empty(0, dtype=tensor.dtype, device="cpu")
    made.set_(storage, tensor.storage_offset() + skipped, tensor.shape, tensor.stride())
    return made.requires_grad_(tensor.requires_grad)


def placed_copy(tensor: Tensor) -> Tensor:
    """Of the tensor's own span alone, since its storage may hold a whole checkpoint."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    shift = tensor.data_ptr() % ALIGNMENT
    storage = torch.UntypedStorage(shift + span * tensor.itemsize)
    made = torch.empty(0, dtype=tensor.dtype, device="cpu")
    made.set_(storage[shift:] if shift else storage, 0, (span,), (1,))
    made.copy_(tensor.detach().as_strided((span,), (1,)))
    made.as_strided_(tensor.shape, tensor.stride())
    return made.requires_grad_(tensor.requires_grad)


def as_constant(tensor: Tensor) -> Tensor:
    """A package aligns each storage, so a weight that was not aligned gets an offset in its own."""
    skipped, rest = divmod(_shift(tensor), tensor.itemsize)
    return (
        _laid_out_like(tensor, _shifted_storage(tensor), skipped)
        if skipped and not rest
        else tensor
    )
