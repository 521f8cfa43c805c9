"""Keeps what autograd saves during a rehearsal from adding to a training step's peak memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from inductor_safe.decisions import log
from inductor_safe.host.collector import release_freed_memory
from inductor_safe.verification.replay.effects import is_plain

_SAMPLE_BYTES = _ALIGNMENT = 64
_FEWEST_BYTES = 1 << 16
# Of tensors that the real pass has not saved, this much stays in memory.
_MOST_OWN_BYTES = 16 << 20
_BYTES_BETWEEN_RELEASES = 32 << 20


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


def _memory_of(storage: UntypedStorage) -> Any:
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


def _read(file: IO[bytes], start: int, size: int) -> UntypedStorage:
    storage = UntypedStorage(size)
    file.seek(start)
    file.readinto(_memory_of(storage))  # type: ignore[attr-defined]
    return storage


class _Keeper:
    def __init__(self, held: Sequence[Any], files: contextlib.ExitStack) -> None:
        self._held = defaultdict(list)
        for storage in map(_large_storage, held):
            if storage is not None:
                self._held[_sample(storage)].append(storage)
        self._files, self._room, self._since_release = files, _MOST_OWN_BYTES, 0

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile())

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        own = _large_storage(tensor)
        self._since_release += 0 if own is None else own.nbytes()
        if self._since_release > _BYTES_BETWEEN_RELEASES:
            self._since_release = 0
            release_freed_memory()
        if own is None or (fetch := self._elsewhere(own)) is None:
            kept = tensor.detach()
            return lambda: kept
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        empty = functools.partial(torch.empty, 0, dtype=tensor.dtype, device="cpu")
        return lambda: empty().set_(fetch(), *layout)

    def _elsewhere(self, own: UntypedStorage) -> Callable[[], UntypedStorage] | None:
        if equal := [x for x in self._held.get(_sample(own), ()) if _are_equal(own, x)]:
            return lambda: equal[0]
        self._room -= own.nbytes()
        if self._room >= 0 or own.data_ptr() % _ALIGNMENT:
            return None
        try:
            start = self._file.seek(0, 2)
            self._file.write(_memory_of(own))
            self._file.flush()
        except OSError as error:
            log.debug("a rehearsal keeps a tensor in memory, since it cannot be written: %s", error)
            return None
        return functools.partial(_read, self._file, start, own.nbytes())


@contextlib.contextmanager
def saving_into(held: Sequence[Any]) -> Iterator[None]:
    """Autograd saves the memory of `held` where that has the same bytes, and the rest in a file."""
    with contextlib.ExitStack() as files:
        pack = _Keeper(held, files).pack
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch()):
            yield


def saving_nothing(run: Callable[..., Any]) -> Callable[..., Any]:
    """For a forward pass that no backward pass will follow."""

    def forward(*inputs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            return run(*inputs)

    return forward
