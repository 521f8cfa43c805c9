"""Decides when Python collects its garbage, and when `malloc` hands memory back."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator

from inductor_safe.host import forking

# A collection of the youngest generation is due after this many new objects, and a full one never.
_THRESHOLDS = 20_000, 10, 2**30

_lock = forking.lock()
_holders: list[object] = []
_programs_own: list[tuple[int, ...]] = []


@contextlib.contextmanager
def only_young_generations() -> Iterator[None]:
    """Full collections would take a tenth of a compilation's time.

    The program's thresholds come back when the last of the threads in such a block leaves.
    """
    holder = object()
    try:
        with _lock:
            if not _holders and gc.get_threshold()[0]:
                _programs_own[:] = [gc.get_threshold()]
                gc.set_threshold(*_THRESHOLDS)
            _holders.append(holder)
        yield
    finally:
        with _lock:
            _release([other for other in _holders if other is not holder])
        if not _holders:
            _collect_if_due()


def _collect_if_due() -> None:
    """A full collection that was put off would otherwise stall some later call.

    Python makes one only once its long-lived objects have grown by a quarter, and does not tell
    whether they have. So it is given the chance.
    """
    thresholds = gc.get_threshold()
    if thresholds[0] and gc.isenabled():
        gc.set_threshold(1, 0, 0)
        try:
            _ = [set[None]() for _ in range(8)]
        finally:
            gc.set_threshold(*thresholds)


def release_freed_memory() -> None:
    """glibc keeps freed pages, so that what a check has used would add to the program's peak."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _release(remaining: list[object]) -> None:
    _holders[:] = remaining
    if not remaining and _programs_own:
        thresholds = _programs_own.pop()
        if gc.get_threshold()[0] == _THRESHOLDS[0]:  # or the program has set others meanwhile
            gc.set_threshold(*thresholds)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _release([]))
