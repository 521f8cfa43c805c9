"""Keeps `fork` safe in a process where compiling or checking has started OpenMP's threads."""

from __future__ import annotations

import os

from inductor_safe.host import environment

_PAUSE = "omp_pause_resource_all"
_SOFTLY = 1


def release_threads_before_forks() -> None:
    """A child inherits the pool without its threads, and would wait for them for ever.

    The self-check runs ATen on large tensors where the program itself may never do so. OpenMP
    starts the pool again when it is next needed.
    """
    if environment.has_routine(_PAUSE):
        os.register_at_fork(before=lambda: environment.libtorch()[_PAUSE](_SOFTLY))
