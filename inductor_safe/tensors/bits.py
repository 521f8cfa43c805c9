"""Comparing tensors by their bits. All NaNs are one value; the two zeros differ."""

from __future__ import annotations

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether dtype, shape and every element agree. Strides are not compared."""
    if (a.dtype, a.layout, a.device, a.is_nested) != (b.dtype, b.layout, b.device, b.is_nested):
        return False
    if a.is_nested:
        rows_a, rows_b = a.unbind(), b.unbind()
        return len(rows_a) == len(rows_b) and all(map(same_bits, rows_a, rows_b))
    if a.shape != b.shape:
        return False
    if a.is_meta:
        return True
    if (inner := inner_tensors(a)) | (other := inner_tensors(b)):
        return inner.keys() == other.keys() and all(same_bits(inner[k], other[k]) for k in inner)
    if a.is_quantized and not same_bits(a.dequantize(), b.dequantize()):
        return False
    a, b = elements(a), elements(b)
    return torch.equal(as_integers(a), as_integers(b)) or not differing(a, b).any()


def copy_with_strides(tensor: Tensor) -> Tensor:
    """`clone` would close the gaps between elements. Pages that lie in gaps are never touched."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor.detach())


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that hold the values of a wrapper subclass, such as a quantised weight."""
    if tensor.is_nested or not hasattr(tensor, "__tensor_flatten__"):
        return {}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}


def elements(tensor: Tensor) -> Tensor:
    """The values as a dense real tensor. Complex numbers gain a last dimension of two."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_integers(values: Tensor) -> Tensor:
    """The bit patterns of a result of `elements`, as signed integers."""
    return values.view(_INTEGER_OF_SIZE[values.element_size()])


def differing(a: Tensor, b: Tensor) -> Tensor:
    """The mask of places at which two results of `elements` differ."""
    mask = as_integers(a) != as_integers(b)
    return mask & ~(a.isnan() & b.isnan()) if a.is_floating_point() else mask
