"""Short texts that stand for values, and are equal only if the values have the same bits."""

from __future__ import annotations

import ctypes
import enum
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from inductor_safe.tensors.bits import elements, inner_tensors
from inductor_safe.verification.replay.effects import is_plain
from inductor_safe.verification.replay.state import reachable
from inductor_safe.verification.values.difference import significant_strides
from inductor_safe.verification.values.nesting import Outline

_SHOWN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, Outline, torch.dtype)
_MOST_SHOWN_ELEMENTS = 4
_MOST_SHOWN_CHARACTERS = 80


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return _describe_tensor(value)
    if _is_array(value):
        return f"numpy {value.dtype}{list(value.shape)} {digest(value.tobytes())}"
    text = repr(value) if isinstance(value, _SHOWN) else f"a {type(value).__name__}"
    return text if len(text) <= _MOST_SHOWN_CHARACTERS else f"text {digest(text.encode())}"


def state_of(roots: Mapping[str, Any]) -> dict[str, str]:
    """Every tensor, number and text that can be reached from `roots`.

    Each is read anew, since a write through `.data` or NumPy leaves a tensor's version alone.
    """
    state: dict[str, str] = {}
    for label, value in reachable(roots, with_scalars=True):
        is_data = isinstance(value, (Tensor, *_SHOWN)) or _is_array(value)
        if is_data and "dynamo_" not in label:
            while label in state:
                label += "'"
            state[label] = describe(value)
    return state


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and not value.dtype.hasobject


def _describe_tensor(tensor: Tensor) -> str:
    if inner := inner_tensors(tensor):
        return describe(repr([_describe_tensor(part) for part in inner.values()]))
    is_readable = is_plain(tensor) or (
        type(tensor) is Tensor and (tensor.is_sparse or tensor.is_cuda or tensor.is_quantized)
    )
    if not is_readable or torch.nn.parameter.is_lazy(tensor):
        return f"a {type(tensor).__name__}"
    values = elements(tensor.detach()).cpu()
    if values.is_floating_point() and values.element_size() > 1 and values.sum().isnan():
        values = torch.where(values.isnan(), torch.nan, values)  # All NaNs count as one value.
    values = values.contiguous()
    if values.numel() <= _MOST_SHOWN_ELEMENTS:
        content = repr(values.tolist())
    else:
        content = digest((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
    strides = f" with strides {significant_strides(tensor)}" * (not tensor.is_contiguous())
    return f"{tensor.dtype}{list(tensor.shape)}{strides} {content}"
