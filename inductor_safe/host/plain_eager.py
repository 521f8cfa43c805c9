"""A thread's state in which ATen can be asked about itself, whatever the caller has turned on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from inductor_safe.compat.core import (
    DisableFuncTorch,
    DisablePythonDispatcher,
    DisableTorchFunction,
    disable_current_modes,
)
from inductor_safe.host import environment
from inductor_safe.host.ambient import AUTOCAST_OFF

_ENOUGH_FOR_THREADS = 1 << 16


def flushes_denormals() -> bool:
    smallest = 5e-324
    return smallest * 2 == 0


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """Real tensors, no modes, no autocast, no gradients, and denormals kept."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_current_modes())
        stack.enter_context(DisableTorchFunction())
        stack.enter_context(DisableFuncTorch())
        stack.enter_context(DisablePythonDispatcher())
        stack.enter_context(AUTOCAST_OFF.applied())
        stack.enter_context(torch.no_grad())
        if flushes_denormals():
            # OpenMP's threads keep the setting that they start with, which must be the program's.
            torch.ones(_ENOUGH_FOR_THREADS, dtype=torch.uint8, device="cpu")
            torch.set_flush_denormal(False)
            stack.callback(torch.set_flush_denormal, True)
        yield


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """For the calling thread alone, where `torch.set_num_threads` would reach every other."""
    if not environment.has_routine("omp_set_num_threads"):
        yield  # torch's own pool cannot be resized once it has run
        return
    before, libtorch = torch.get_num_threads(), environment.libtorch()
    set_for_mkl = getattr(libtorch, environment.MKL_THREADS, int)
    libtorch.omp_set_num_threads(1)
    before_for_mkl = set_for_mkl(1)
    try:
        yield
    finally:
        set_for_mkl(before_for_mkl)
        libtorch.omp_set_num_threads(before)
