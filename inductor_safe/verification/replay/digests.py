"""Short texts that stand for values, and are equal only if the values have the same bits."""

from __future__ import annotations

import array
import ctypes
import datetime
import enum
import hashlib
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from inductor_safe.tensors.bits import elements, inner_tensors
from inductor_safe.verification.replay.effects import is_plain
from inductor_safe.verification.replay.state import reachable
from inductor_safe.verification.values.difference import significant_strides
from inductor_safe.verification.values.nesting import Outline, leaves

# Their `repr` has all of their value.
_SHOWN = (
    *(type(None), numbers.Number, str, bytes, bytearray, array.array, range, enum.Enum, Outline),
    *(datetime.date, datetime.time, datetime.timedelta, torch.dtype, torch.device, torch.layout),
)
_MOST_SHOWN_ELEMENTS = 4
_MOST_SHOWN_CHARACTERS = 80


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return _describe_tensor(value)
    if _is_array(value):
        return f"numpy {value.dtype}{list(value.shape)} {digest(value.tobytes())}"
    if isinstance(value, set | frozenset):
        value = Outline(f"{type(value).__name__} of {sorted(map(_describe_whole, value))}")
    text = repr(value) if isinstance(value, _SHOWN) else f"a {type(value).__name__}"
    return text if len(text) <= _MOST_SHOWN_CHARACTERS else f"text {digest(text.encode())}"


def _describe_whole(value: Any) -> str:
    return " ".join(describe(leaf) for _, leaf in leaves("", value))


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
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
    return is_numpys and not value.dtype.hasobject


def _describe_tensor(tensor: Tensor) -> str:
    if inner := inner_tensors(tensor):
        return describe(repr([_describe_tensor(part) for part in inner.values()]))
    if tensor.is_nested:
        return describe(repr([_describe_tensor(row) for row in tensor.unbind()]))
    is_apart = tensor.layout != torch.strided or tensor.is_cuda or tensor.is_quantized
    is_readable = is_plain(tensor) or (type(tensor) in (Tensor, torch.nn.Parameter) and is_apart)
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
    has_gaps = tensor.layout == torch.strided and not tensor.is_contiguous()
    strides = f" with strides {significant_strides(tensor)}" * has_gaps
    return f"{tensor.dtype}{list(tensor.shape)}{strides} {content}"
