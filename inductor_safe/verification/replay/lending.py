"""Lets a rehearsal's backward pass use the tensors that the real forward pass has saved."""

from __future__ import annotations

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from inductor_safe.verification.replay.effects import is_plain

_SAMPLE_BYTES = _ALIGNMENT = 64
_FEWEST_BYTES = 1 << 16


def _sample(storage: UntypedStorage) -> tuple[int, int, bytes]:
    middle = ctypes.string_at(storage.data_ptr() + storage.nbytes() // 2, _SAMPLE_BYTES)
    return storage.nbytes(), storage.data_ptr() % _ALIGNMENT, middle


def _are_equal(a: UntypedStorage, b: UntypedStorage) -> bool:
    pointers = ctypes.c_void_p(a.data_ptr()), ctypes.c_void_p(b.data_ptr())
    return a is b or not ctypes.CDLL(None).memcmp(*pointers, ctypes.c_size_t(a.nbytes()))


def _large_storage(value: Any) -> UntypedStorage | None:
    if not isinstance(value, Tensor) or not is_plain(value) or value.is_conj() or value.is_neg():
        return None
    storage = value.untyped_storage()
    return storage if storage.nbytes() >= _FEWEST_BYTES else None


@contextlib.contextmanager
def saving_into(held: Sequence[Any]) -> Iterator[None]:
    """Where autograd saves bytes that one of `held` has too, it saves that memory instead."""
    storages = defaultdict(list)
    for storage in map(_large_storage, held):
        if storage is not None:
            storages[_sample(storage)].append(storage)

    def pack(tensor: Tensor) -> Tensor:
        if (own := _large_storage(tensor)) is not None:
            for other in storages.get(_sample(own), ()):
                if _are_equal(own, other):
                    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                    return tensor.detach().new_empty(0).set_(other, *layout)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        yield
