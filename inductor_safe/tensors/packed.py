"""Calls of `torch.ao`'s dynamic linear ops, whose weights are packed into an opaque object."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from inductor_safe.compat.core import FakeTensor

PACKED_LINEAR_OPS = frozenset(
    f"quantized::linear{relu}_dynamic{half}" for relu in ("", "_relu") for half in ("", "_fp16")
)

_features: dict[int, int] = {}


def features_of(packed: Any) -> int | None:
    """The length of a row of the results. Such an object never changes, so it is asked once."""
    if id(packed) not in _features:
        is_script = isinstance(packed, torch.ScriptObject)
        if not (is_script and packed._type().qualified_name().endswith(".LinearPackedParamsBase")):
            return None
        _features[id(packed)] = len(packed.unpack()[0])
        weakref.finalize(packed, _features.pop, id(packed), None)
    return _features[id(packed)]


def packed_linear(
    name: str, features: int, x: Tensor, packed: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """The op `quantized::<name>`, which has no fake kernel of its own."""
    if isinstance(x, FakeTensor):
        return x.new_empty((*x.shape[:-1], features), dtype=torch.float32)
    return getattr(torch.ops.quantized, name)._op(x, packed, *args, **kwargs)
