"""Keeps ATen's composite ops in their C++ form while we record. Other tracers see no change."""

from __future__ import annotations

import functools
from typing import Any

import torch

from inductor_safe.capture.folding import folds_batch
from inductor_safe.capture.recorder import is_recording
from inductor_safe.compat.core import DispatchKey, has_kernel_for
from inductor_safe.compat.dynamo import decompositions

# Their C++ needs concrete sizes, and their Python forms make the same ATen calls. That of
# `matmul` does so once it asks `folds_batch`.
_FAITHFUL_PYTHON_FORMS = frozenset({"matmul", "broadcast_tensors", "unsafe_chunk"})


def install() -> None:
    """The Python dispatcher, which symbolic sizes need, decomposes dropout, resizing and more."""

    def gated(op: Any, python_form: Any) -> Any:
        key = DispatchKey.CompositeImplicitAutograd
        if not has_kernel_for(op.name(), key):
            key = DispatchKey.Autograd

        @functools.wraps(python_form)
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if is_recording():
                return op._op_dk(key, *args, **kwargs)
            return python_form(*args, **kwargs)

        return kernel

    def should_fold(*args: Any, torchs: Any = decompositions.should_fold) -> bool:
        return folds_batch(*args) if is_recording() else torchs(*args)

    decompositions.should_fold = should_fold  # type: ignore[assignment]
    aten = torch.ops.aten
    for name in set(aten) - _FAITHFUL_PYTHON_FORMS:
        packet = getattr(aten, name)
        for op in [getattr(packet, overload) for overload in packet]:
            for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
                if key in op.py_kernels:
                    op.py_kernels[key] = gated(op, op.py_kernels[key])
                    op._dispatch_cache.clear()
