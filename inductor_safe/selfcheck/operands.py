"""The tensors of a probe: its values, in the layouts that reach each of ATen's loops."""

from __future__ import annotations

import functools
import math

import torch

from inductor_safe.forms.probes import Sample
from inductor_safe.selfcheck.samples import POINTWISE_LENGTH, cancelling, sample, tying

# Rows with gaps between them have a long tail at every width of vector that ATen has.
_ROW = 128 + 63
GAPPED_ROWS = POINTWISE_LENGTH // _ROW


def in_gapped_rows(values: torch.Tensor) -> torch.Tensor:
    rows = len(values) // _ROW
    gapped = values.new_zeros(rows, _ROW + 1)[:, :_ROW]
    return gapped.copy_(values[: rows * _ROW].view(rows, _ROW))


def strided(values: torch.Tensor) -> torch.Tensor:
    return values.new_zeros(*values.shape, 2)[..., 0].copy_(values)


def folded_below(reach: float, values: torch.Tensor) -> torch.Tensor:
    """With the same strides, and remainders in place of the values that are not below `reach`."""
    memory = values.as_strided((values.untyped_storage().nbytes() // values.itemsize,), (1,), 0)
    folded = memory.fmod(reach).nan_to_num(reach * 63 / 64)
    return folded.as_strided(values.shape, values.stride(), values.storage_offset())


@functools.lru_cache(maxsize=256)
def probe_tensor(spec: Sample, dtype: torch.dtype, operand: int, gapped: bool) -> torch.Tensor:
    if spec.shape is not None and spec.cancels_along is not None:
        return cancelling(spec.shape, spec.cancels_along, dtype, operand)
    if spec.shape is not None and spec.ties is not None:
        return tying(spec.shape, spec.ties, dtype, operand)
    if spec.shape is not None and spec.values == "loud_end":
        rows = sample("ordinary", dtype, math.prod(spec.shape), operand).view(spec.shape) / 64
        rows[..., -3:] *= 2**14
        return rows
    if spec.shape is not None:
        return sample(spec.values, dtype, math.prod(spec.shape), operand).view(spec.shape)
    values = sample(spec.values, dtype, POINTWISE_LENGTH, operand)
    return in_gapped_rows(values) if gapped or spec.gapped else values


def filling_rows(values: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
    """Gapped rows of one value each, which so meets every place in a vector and in its tail."""
    rows = values[picks.repeat(GAPPED_ROWS)[:GAPPED_ROWS]]
    return in_gapped_rows(rows.repeat_interleave(_ROW))
