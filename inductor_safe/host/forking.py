"""Keeps `fork` safe: a child inherits the locks and the pool of threads that it does not have."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from inductor_safe.host import environment

_PAUSE = "omp_pause_resource_all"
_SOFTLY = 1

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def lock() -> threading.RLock:
    """A lock that is free in a forked child, unless the thread that forked holds it."""
    return free_after_forks(threading.RLock())


def free_after_forks(lock: threading.RLock) -> threading.RLock:
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for each in list(_locks):
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # what `threading` and `logging` do to their own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


def release_threads_before_forks() -> None:
    """A child inherits the pool without its threads, and would wait for them for ever.

    Checks run ATen on large tensors where the program itself may never do so. OpenMP starts the
    pool again when it is next needed.
    """
    if environment.has_routine(_PAUSE):
        os.register_at_fork(before=lambda: environment.libtorch()[_PAUSE](_SOFTLY))
