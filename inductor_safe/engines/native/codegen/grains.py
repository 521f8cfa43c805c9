"""From what size ATen splits an op over threads. Below it, a kernel must not start any."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from inductor_safe.forms.tails import ATEN_GRAIN

_VECTOR_MATH = ("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "tanh")
_TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan")
_BY_ROW = ("_softmax", "_safe_softmax", "_log_softmax", "native_layer_norm", "native_group_norm")
_GRAINS = {**dict.fromkeys((*_VECTOR_MATH, *_TRIGONOMETRY, *_BY_ROW), 2048), "gelu": 16384}


def most_on_one_thread(ops: Iterable[Node]) -> int:
    names = (getattr(op.target, "_opname", "") for op in ops)
    return min((_GRAINS.get(name, ATEN_GRAIN) for name in names), default=ATEN_GRAIN)
