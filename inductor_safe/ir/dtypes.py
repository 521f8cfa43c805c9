"""The dtypes that kernels handle, in the groups that forms name."""

from __future__ import annotations

import torch

FULL_FLOATS = (torch.float32, torch.float64)
HALF_FLOATS = (torch.bfloat16, torch.float16)
FLOATS = FULL_FLOATS + HALF_FLOATS
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMBERS = FLOATS + INTEGERS
BOOL = (torch.bool,)
ALL = NUMBERS + BOOL

CPP_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.float16: "Half",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "Bool",
}


def held(dtype: torch.dtype) -> torch.dtype:
    """The type of the vector lane that holds a value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
